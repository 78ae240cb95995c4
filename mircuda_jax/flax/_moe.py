"""A mixture-of-experts layer for Flax NNX, with its router."""

import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from mircuda_jax._experts.moe import moe
from mircuda_jax._recipes import RecipeLike, as_recipe


class Routes(NamedTuple):
    """Each token's `[..., top_k]` experts and their weights, and its `[..., E]` probabilities."""

    experts: jax.Array
    weights: jax.Array
    probabilities: jax.Array

    def loads(self) -> jax.Array:
        """`[E]`: each expert's share of all slots."""
        count = self.probabilities.shape[-1]
        is_chosen = self.experts[..., None] == jnp.arange(count)
        return is_chosen.mean(range(self.experts.ndim), np.float32)

    def balancing_loss(self) -> jax.Array:
        """The Switch Transformer's: 1 if the loads are even, and up to `E / top_k` if not."""
        means = self.probabilities.mean(range(self.probabilities.ndim - 1))
        return len(means) * (self.loads() * means).sum()


class MoE(nnx.Module):
    """Sends each token through `top_k` of `experts` SwiGLU layers, with `mircuda_jax.moe`.

    The router is a matrix and a softmax, in f32. The chosen experts' probabilities are scaled to a
    sum of 1, unless there is only one: a constant weight would give the router no gradient.

    Args:
        features: the width of a token.
        hidden: the hidden width of each expert.
        recipe: how to quantize the experts' products and their gradients.
        dtype: of those products and of the result; by default, the tokens'.
        param_dtype: of the parameters `router`, `w_gate`, `w_up` and `w_down`.

    Example:
        >>> layer = MoE(2048, 768, experts=128, top_k=8, rngs=rngs)
        >>> routes = layer.route(x)
        >>> y, penalty = layer(x, routes), routes.balancing_loss()  # or just layer(x)
    """

    def __init__(
        self,
        features: int,
        hidden: int,
        experts: int,
        top_k: int,
        *,
        recipe: RecipeLike = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = np.float32,
        rngs: nnx.Rngs,
    ) -> None:
        sizes = {"features": features, "hidden": hidden, "experts": experts, "top_k": top_k}
        for name, size in sizes.items():
            if not isinstance(size, numbers.Integral) or size < 1:
                raise ValueError(f"{name} must be a positive integer, not {size!r}")
        if top_k > experts:
            raise ValueError(f"top_k={top_k} is more than the {experts} experts")
        as_recipe(recipe)

        def parameter(*shape: int) -> nnx.Param[jax.Array]:
            each = jax.nn.initializers.lecun_normal(batch_axis=range(len(shape) - 2))
            return nnx.Param(each(rngs.params(), shape, param_dtype))

        self.features, self.top_k, self.recipe, self.dtype = features, int(top_k), recipe, dtype
        self.router = parameter(features, experts)
        self.w_gate = parameter(experts, features, hidden)
        self.w_up = parameter(experts, features, hidden)
        self.w_down = parameter(experts, hidden, features)

    def route(self, x: jax.Array) -> Routes:
        if jnp.shape(x)[-1:] != (self.features,):
            raise ValueError(f"x must be [..., {self.features}], not {jnp.shape(x)}")
        x, router = jnp.asarray(x, np.float32), self.router[...].astype(np.float32)
        probabilities = jax.nn.softmax(jnp.matmul(x, router, precision="highest"))
        weights, experts = lax.top_k(probabilities, self.top_k)
        if self.top_k > 1:
            weights /= weights.sum(-1, keepdims=True)
        return Routes(experts, weights, probabilities)

    def __call__(self, x: jax.Array, routes: Routes | None = None) -> jax.Array:
        experts, weights, _ = self.route(x) if routes is None else routes
        matrices = self.w_gate[...], self.w_up[...], self.w_down[...]
        return moe(jnp.asarray(x, self.dtype), *matrices, experts, weights, recipe=self.recipe)
