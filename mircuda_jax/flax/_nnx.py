"""Our layer for Flax NNX."""

from typing import Any

import jax
from flax import nnx

from mircuda_jax._layers import linear
from mircuda_jax._recipes import RecipeLike
from mircuda_jax.flax._hooks import (
    Activation,
    KeepQuantized,
    QuantizedDot,
    activated,
    check_layer,
    is_foreign,
)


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
        check_layer(recipe, activation, keywords.get("dot_general"))
        super().__init__(in_features, out_features, **keywords)
        self.recipe = recipe
        self.activation = activation

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        if is_foreign(self.dot_general):
            return activated(super().__call__(inputs, out_sharding), self.activation)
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
