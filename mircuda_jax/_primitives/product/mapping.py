"""The product's rule for `vmap`. Each mapped entry gets the scales that it would have had alone.

More tokens for the same weights are more rows: one product, and one weight gradient. Otherwise a
dense product gains a batch axis, and a ragged one becomes a loop.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import batching

from mircuda_jax._core.operands import Operand, covers
from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._jax.avals import spec_entries, with_auto_axes, with_axis
from mircuda_jax._jax.transforms import one_at_a_time
from mircuda_jax._primitives.product.derivatives import unfused
from mircuda_jax._primitives.product.primitive import product, product_p


def unfused_scope(reason: object) -> Any:
    """A context that marks a layer's products, in profiles and for `explain`."""
    return jax.named_scope(f"unfused[{reason}]")


def batch(leaves: Any, axes: Any, *, tree: Any, spec: Spec) -> Any:
    inputs, mapped = tree.unflatten(leaves), tree.unflatten(axes)
    leaf, axis = next((x, axis) for x, axis in zip(leaves, axes, strict=True) if axis is not None)
    like, size = jax.typeof(leaf), leaf.shape[axis]
    names = spec_entries(like)[axis]
    if inputs.groups is not None:
        in_front = functools.partial(_ragged, axes, tree, spec.replace(sharding=None), size)
        typed = spec.sharding and with_axis(spec.sharding, 0, names).spec
        return [(with_auto_axes(in_front, like, typed) if typed else in_front)(*leaves)], [0]

    if _is_mapped(mapped.operands):
        inputs, position = _dense(inputs, mapped, size)
        sharding = spec.sharding
        if sharding is None and names is not None:
            sharding = like.sharding.update(spec=jax.P(*[None] * (len(inputs.result_shape) - 1)))
        spec = spec.replace(sharding=sharding and with_axis(sharding, position, names))
        results = product(inputs, spec)
        return results, [position] * len(results)

    with unfused_scope("vmap shares its products"):
        apart: Any = functools.partial(unfused, tree=tree, spec=spec)
        results = jax.vmap(apart, tuple(axes))(*leaves)
    return results, [0] * len(results)


def _is_mapped(axes: Any) -> bool:
    return bool(jax.tree.leaves(axes))


def _in_front(part: Any, axes: Any, size: int) -> Any:
    """With each leaf's mapped axis first. A leaf that has none is broadcast."""
    return jax.tree.map(lambda x, axis: batching.bdim_at_front(x, axis, size), part, axes)


def _dense(inputs: Inputs, mapped: Inputs, size: int) -> tuple[Inputs, int]:
    """The inputs of all entries together, and where their result has the mapped axis."""
    tokens_mapped, weights_mapped = _is_mapped(mapped.tokens), _is_mapped(mapped.weights)
    tokens = _in_front(inputs.tokens, mapped.tokens, size) if tokens_mapped else inputs.tokens
    weights = _in_front(inputs.weights, mapped.weights, size) if weights_mapped else inputs.weights
    batch = (tokens.batch[1:] if tokens_mapped else tokens.batch) or (
        weights[0].batch[1:] if weights_mapped else weights[0].batch
    )
    bias, residual = inputs.extras or (None, None)
    bias_axis, residual_axis = mapped.extras or (None, None)
    residual = _in_front(residual, residual_axis, size)

    def with_every_batch_axis(part: Any, rank: int, is_mapped: bool) -> Any:
        """A part with none serves the whole batch. `rank` is how many it has."""
        if rank in (0, 1 + len(batch)):
            return part
        if is_mapped:
            return jax.tree.map(
                lambda x: jnp.moveaxis(lax.broadcast(x, batch), len(batch), 0), part
            )
        return jax.tree.map(lambda x: lax.broadcast(x, (size,)), part)

    tokens = with_every_batch_axis(tokens, len(tokens.batch), tokens_mapped)
    bias_mapped = _is_mapped(bias_axis)
    if not (weights_mapped or bias_mapped) and (taller := _as_more_rows(tokens)):
        residual = None if residual is None else jnp.moveaxis(residual, 0, len(batch))
        return inputs._replace(tokens=taller, extras=inputs.extras and (bias, residual)), len(batch)
    weights = with_every_batch_axis(weights, len(weights[0].batch), weights_mapped)
    if bias is not None:
        bias = _in_front(bias, bias_axis, size) if bias_mapped else bias
        bias = with_every_batch_axis(bias, bias.ndim - 1, bias_mapped)
    return Inputs(tokens, weights, None, inputs.extras and (bias, residual)), 0


def _rearranged(x: Operand, function: Callable[[jax.Array], jax.Array], row_axes: int) -> Operand:
    """With `function` applied to its K-major values and scales, and to its source's."""
    own = jax.tree.map(function, x.replace(source=None).laid(True).scales_laid(True))
    source = x.source and _rearranged(x.source, function, row_axes)
    return own.replace(row_axes=row_axes, source=source)


def _as_more_rows(a: Operand) -> Operand | None:
    """Makes the leading axis the first of the rows, unless a block would then span two entries."""
    if a.format is not None:
        block = a.rows if covers(a.format.rows, a.rows) else a.format.rows
        if not block or a.rows % block:
            return None
        a = a.replace(format=dataclasses.replace(a.format, rows=block))
    position = len(a.batch) - 1
    return _rearranged(a, lambda x: jnp.moveaxis(x, 0, position), a.row_axes + 1)


def _ragged(axes: Any, tree: Any, spec: Spec, size: int, *leaves: jax.Array) -> jax.Array:
    """The result, with the mapped axis first."""
    inputs, mapped = tree.unflatten(leaves), tree.unflatten(axes)
    a, (b,), groups, *_ = inputs
    has_own_scales = a.format is None or a.format.rows == 1
    if _is_mapped(mapped[1:]) or inputs.groups_divide_depth or not has_own_scales:
        bind = functools.partial(product_p.bind, tree=tree, spec=spec)
        return one_at_a_time(bind, leaves, axes)[0]
    a = _in_front(a, mapped.tokens, size)
    taller = _rearranged(a, lambda x: lax.collapse(x.swapaxes(0, 1), 0, 2), 1)
    (y,) = product(Inputs(taller, (b,), groups.repeated(size)), spec)
    return y.reshape(a.rows, size, b.rows).swapaxes(0, 1)
