"""The layer as plain JAX around ragged products, all of which JAX can transform.

It serves forward mode, higher derivatives, a gating that has no steps, and the matrices that are
no `Operand`: those that a 4-bit or weight-only recipe has yet to quantize, or whose contraction is
reordered or padded. Its only scatters, in derivatives, are permutations, so its bits too are the
same on every run.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mircuda_jax._core.groups import Groups
from mircuda_jax._core.operands import Axes, Operand, weight_format
from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._decoded_dot import decoded_ragged_dot
from mircuda_jax._experts.formats import token_format
from mircuda_jax._experts.layer import MATRICES, STACK, Layer
from mircuda_jax._jax.avals import mesh_of, with_auto_axes
from mircuda_jax._jax.tracers import varying_alike
from mircuda_jax._primitives.product import product
from mircuda_jax._recipes import Recipe

_ROWS = Axes(batch=(), free=(0,), contracted=(1,))


def composite(
    layer: Layer, gating: Callable[..., Any], recipes: Sequence[Recipe | None], spec: Spec
) -> jax.Array:
    """`spec` is that of a product with no recipe, and `recipes` has one for each of `MATRICES`."""

    def run(layer: Layer) -> jax.Array:
        by_name = dict(zip(MATRICES, recipes, strict=True))
        return _flat(layer.with_flat_tokens(), gating, by_name, spec).reshape(layer.x.shape)

    x = jax.typeof(layer.x)
    mesh = mesh_of([jax.typeof(leaf) for leaf in jax.tree.leaves(layer)])
    like = x.update(sharding=jax.NamedSharding(mesh, x.sharding.spec))
    return with_auto_axes(run, like, x.sharding.spec)(layer)


def _permuted(x: jax.Array, order: jax.Array) -> jax.Array:
    return x.at[order].get(mode="promise_in_bounds", unique_indices=True)


def _flat(layer: Layer, gating: Any, recipes: dict[str, Any], spec: Spec) -> jax.Array:
    (tokens, k), count = layer.experts.shape, layer.expert_count
    is_ours = (layer.experts >= 0) & (layer.experts < count)
    keys = jnp.where(is_ours, layer.experts, count).ravel()
    slots, is_live = jnp.argsort(keys), jnp.sort(keys)[:, None] < count
    sizes = (keys == jnp.arange(count)[:, None]).sum(1, dtype=np.int32)
    groups = Groups(sizes, None, tokens * k)
    wide = jnp.promote_types(spec.dtype, np.float32)

    def multiply(a: Operand, b: Operand, spec: Spec) -> jax.Array:
        return product(varying_alike(Inputs(a, (b,), groups)), spec)[0]

    def by_matrix(x: jax.Array, b: Any, recipe: Recipe | None) -> jax.Array:
        if not isinstance(b, Operand):
            pair, own = varying_alike(((x, b), groups))
            return decoded_ragged_dot(pair, (_ROWS, STACK), own, spec.replace(recipe=recipe))
        if recipe is None:
            return multiply(Operand(x), b.replace(values=b.values.astype(spec.dtype)), spec)
        a = Operand(x, format=token_format(recipe))
        how = spec.replace(recipe=recipe, precision=None if a.format else spec.precision)
        return multiply(a, b.replace(format=b.format or weight_format(recipe)), how)

    def linear(x: jax.Array, name: str) -> jax.Array:
        y = by_matrix(x, layer.matrix(name), recipes[name])
        if (bias := layer.bias(name)) is None:
            return y.astype(wide)
        ones, stack = jnp.ones((tokens * k, 1), spec.dtype), bias[:, None].astype(spec.dtype)
        return y.astype(wide) + multiply(Operand(ones), Operand(stack, k_major=False), spec)

    @jax.checkpoint  # so that the backward pass gathers the tokens again
    def first(x: jax.Array) -> list[jax.Array]:
        rows = _permuted(jnp.repeat(x, k, axis=0), slots)
        return [linear(rows, name) for name in layer.first]

    # A gating that has parameters must not learn from dead rows, nor take their NaN.
    before = [jnp.where(is_live, y, 1) for y in first(layer.x)]
    h = jnp.asarray(gating(*before))
    if h.shape != before[0].shape:
        raise ValueError(
            f"the activation or gating must keep its operands' shape {before[0].shape}, and gave"
            f" {h.shape}"
        )
    rows = linear(h.astype(spec.dtype), "down")
    y = _permuted(rows, jnp.argsort(slots)).reshape(tokens, k, rows.shape[1])
    weights = jnp.where(is_ours, layer.weights, 0).astype(wide)
    return (weights[:, :, None] * y).sum(1).astype(spec.dtype)
