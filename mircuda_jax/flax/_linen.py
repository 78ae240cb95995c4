"""Our layer for Flax linen."""

import jax
import jax.numpy as jnp
from flax import linen

from mircuda_jax._layers import linear
from mircuda_jax._quantized_array import QuantizedArray
from mircuda_jax._recipes import RecipeLike
from mircuda_jax.flax._hooks import Activation, KeepQuantized, activated, check_layer, is_foreign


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
        check_layer(self.recipe, self.activation, hook)
        if is_foreign(hook):
            return activated(super().__call__(inputs), self.activation)
        # `param` would compare the shapes of a quantized kernel's leaves with the initializer's.
        kernel = linen.meta.unbox(self.get_variable("params", "kernel"))
        shape = jnp.shape(inputs)[-1], self.features
        if not isinstance(kernel, QuantizedArray):
            kernel = self.param("kernel", self.kernel_init, shape, self.param_dtype)
        elif kernel.shape != shape:
            raise ValueError(f"this layer needs a kernel of shape {shape}, not {kernel.shape}")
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
        return activated(y, self.activation) if is_module else y
