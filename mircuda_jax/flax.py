"""Flax layers on our kernels. Flax is optional, so import this as `mircuda_jax.flax`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax import lax

from mircuda_jax._layers import linear
from mircuda_jax._products import dot_general
from mircuda_jax._quantized_array import QuantizedArray
from mircuda_jax._quantized_layers import KeepQuantized, QuantizedDot, quantize_model
from mircuda_jax._recipes import RecipeLike, as_recipe

__all__ = ["Dense", "Linear", "quantize_model"]

Activation = Callable[[jax.Array], jax.Array]


class Linear(nnx.Linear):
    """`nnx.Linear`, with the same arguments and parameters, as one call of `mircuda_jax.linear`.

    Args:
        recipe: how to quantize the product and its gradients.
        activation: applied after the bias; inside the kernel if it is elementwise.

    Example:
        >>> layer = Linear(4096, 14336, recipe="fp8", activation=jax.nn.gelu, rngs=rngs)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        recipe: RecipeLike = None,
        activation: Activation | None = None,
        **keywords: Any,
    ) -> None:
        _check(recipe, activation, keywords.get("dot_general"))
        super().__init__(in_features, out_features, **keywords)
        self.recipe = recipe
        self.activation = activation

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        if _is_foreign(self.dot_general):
            return _activated(super().__call__(inputs, out_sharding), self.activation)
        bias = None if self.bias is None else self.bias[...]
        promote = KeepQuantized.of(self.promote_dtype)
        return linear(
            *promote((inputs, self.kernel[...], bias), dtype=self.dtype),
            activation=self.activation,
            recipe=None if isinstance(self.dot_general, QuantizedDot) else self.recipe,
            precision=self.precision,
            preferred_element_type=self.preferred_element_type,
            out_sharding=out_sharding,
        )


class Dense(linen.Dense):
    """`linen.Dense`, with the same arguments and parameters, as one call of `mircuda_jax.linear`.

    The kernel among the parameters may be replaced by a `QuantizedArray`.

    Attributes:
        recipe: how to quantize the product and its gradients.
        activation: applied after the bias; inside the kernel if it is elementwise.
    """

    recipe: RecipeLike = None
    activation: Activation | None = None

    @linen.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        hook = self.dot_general_cls or self.dot_general
        _check(self.recipe, self.activation, hook)
        if _is_foreign(hook):
            return _activated(super().__call__(inputs), self.activation)
        # `param` would compare the shapes of a quantized kernel's leaves with the initializer's.
        kernel = linen.meta.unbox(self.get_variable("params", "kernel"))
        if not isinstance(kernel, QuantizedArray):
            shape = jnp.shape(inputs)[-1], self.features
            kernel = self.param("kernel", self.kernel_init, shape, self.param_dtype)
        bias = None
        if self.use_bias:
            bias = self.param("bias", self.bias_init, (self.features,), self.param_dtype)
        promote = KeepQuantized(lambda arrays, dtype: self.promote_dtype(*arrays, dtype=dtype))
        # `linear` traces its activation, and a module cannot make its parameters in that trace.
        is_module = isinstance(self.activation, linen.Module)
        y = linear(
            *promote((inputs, kernel, bias), dtype=self.dtype),
            activation=None if is_module else self.activation,
            recipe=self.recipe,
            precision=self.precision,
        )
        return _activated(y, self.activation) if is_module else y


def _is_foreign(hook: Any) -> bool:
    """Whether the user gave the layer a `dot_general` of their own, which must then be called."""
    return hook not in (None, lax.dot_general, dot_general) and not isinstance(hook, QuantizedDot)


def _activated(y: jax.Array, activation: Activation | None) -> jax.Array:
    return y if activation is None else activation(y)


def _check(recipe: RecipeLike, activation: Any, hook: Any) -> None:
    if as_recipe(recipe) is not None and _is_foreign(hook):
        raise ValueError("a layer takes a recipe or a dot_general of its own, not both")
    if activation is not None and not callable(activation):
        raise TypeError(f"activation must be a function or None, not {activation!r}")
