"""Bare products of merged operands.

A ragged product loops over tiles of rows, so that nothing has the size of groups by rows and one
group's NaN cannot reach another.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import dtypes, lax

from mircuda_jax._core.groups import Groups
from mircuda_jax._core.operands import Operand
from mircuda_jax._core.product import Inputs
from mircuda_jax._core.quantization import quantized
from mircuda_jax._xla.quantizer import quantize_in_xla, widened
from mircuda_jax._xla.slabs import SMALL_SLABS, loop_over_slabs

# Multiplies two unquantized matrices, to a result of the given type.
Dense = Callable[[Operand, Operand, np.dtype], jax.Array]


def multiply_in_xla(inputs: Inputs, dtype: np.dtype, precision: Any) -> jax.Array:
    if inputs.is_empty:
        return jnp.zeros_like(inputs.tokens.values, dtype, inputs.result_shape)
    if inputs.is_decoded:
        return _multiply_decoded(inputs, dtype, precision)
    if inputs.groups is None:
        return _dot(*_unquantized(inputs, np.float32), dtype, precision)
    dense = functools.partial(_widened_dot, precision=precision)
    return loop_over_groups(inputs, dtype, dense, np.float32)


def _multiply_decoded(inputs: Inputs, dtype: np.dtype, precision: Any) -> jax.Array:
    """A ragged product widens only the experts that have rows."""

    def of_slab(a: Operand, slab: Operand, dtype: np.dtype) -> jax.Array:
        return _dot(a, widened(slab, np.float32), np.dtype(np.float32), precision).astype(dtype)

    def dense(a: Operand, b: Operand, dtype: np.dtype) -> jax.Array:
        multiply = functools.partial(of_slab, a, dtype=dtype)
        return loop_over_slabs(Inputs(a, (b,)), dtype, multiply, SMALL_SLABS)

    a = widened(quantized(inputs.tokens, quantize_in_xla, inputs.groups), np.float32)
    b = inputs.weight
    if b.values.dtype.itemsize == 1:  # a CPU would widen all of the FP8 values that a loop carries
        b = b.replace(values=b.values.view(np.uint8))
    if inputs.groups is None:
        return dense(a, b, dtype)
    return loop_over_groups(inputs.with_operands([a, b]), dtype, dense, np.float32)


def _unquantized(inputs: Inputs, wide: Any) -> tuple[Operand, Operand]:
    """The two operands as they are, or else what they stand for once quantized, as `wide`."""
    a, b, groups, by_depth = *inputs.operands, inputs.groups, inputs.groups_divide_depth
    if a.format is None:
        return a.gathered(), b.gathered()
    a = quantized(a, quantize_in_xla, groups, by_depth)
    b = quantized(b, quantize_in_xla, groups if by_depth else None, by_depth)
    return widened(a.gathered(), wide, groups), widened(b.gathered(), wide, groups)


def accumulator_type(dtype: np.dtype) -> np.dtype:
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if is_narrow else dtype


def _dot(a: Operand, b: Operand, dtype: np.dtype, precision: Any) -> jax.Array:
    batch = a.batch or b.batch
    lhs, rhs = (x.values if x.batch else lax.broadcast(x.values, batch) for x in (a, b))
    axes = tuple(range(len(batch)))
    numbers: Any = tuple((len(batch) + x.k_major,) for x in (a, b)), (axes, axes)
    return lax.dot_general(lhs, rhs, numbers, precision, dtype)


def _widened_dot(a: Operand, b: Operand, dtype: np.dtype, precision: Any) -> jax.Array:
    """XLA's CPU backend may sum narrow floats as they are, and fails on sliced 4-bit integers."""
    total = accumulator_type(dtype)
    a, b = (widened(x, accumulator_type(x.values.dtype)) for x in (a, b))
    a, b = (widened(x, total) if dtypes.itemsize_bits(x.values.dtype) < 8 else x for x in (a, b))
    return _dot(a, b, total, precision).astype(dtype)


def tile_height(groups: Groups) -> int:
    """About a group's rows, so that few tiles are mostly padding."""
    if not isinstance(groups.rows, int):
        return groups.rows
    return min(groups.rows, 1024, max(16, 1 << (groups.rows // groups.count).bit_length()))


def loop_over_groups(inputs: Inputs, dtype: np.dtype, dense: Dense, wide: Any) -> jax.Array:
    """Multiplies tile by tile with `dense`. Quantized operands are first widened to `wide`."""
    (a, b), groups = _unquantized(inputs, wide), inputs.groups
    assert groups is not None
    height = tile_height(groups)
    tiles = groups.tiles(height)
    total = accumulator_type(dtype) if inputs.groups_divide_depth else dtype

    def step(i: jax.Array, result: jax.Array) -> jax.Array:
        start, group = jnp.minimum(tiles.begin[i], groups.rows - height), tiles.group[i]
        row = (start + jnp.arange(height))[:, None]
        is_ours = (tiles.begin[i] <= row) & (row < tiles.end[i])

        def cut(x: jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(x, start, height)

        if inputs.groups_divide_depth:
            tokens = (cut(x.laid(False).values) for x in (a, b))
            left, right = (Operand(jnp.where(is_ours, x, np.zeros((), x.dtype))).T for x in tokens)
            y = result[group] + dense(left, right, total)
            return lax.dynamic_update_index_in_dim(result, y, group, 0)
        y = dense(Operand(cut(a.laid(True).values)), jax.tree.map(lambda x: x[group], b), total)
        return lax.dynamic_update_slice_in_dim(result, jnp.where(is_ours, y, cut(result)), start, 0)

    zeros = jnp.zeros_like(a.values, total, inputs.result_shape)
    return lax.fori_loop(0, tiles.filled, step, zeros).astype(dtype)
