"""Widens some rows of a quantized array and no others, as an embedding needs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mircuda_jax._core.packing import NIBBLES, RUN, pack
from mircuda_jax._core.pieces import whole_axes
from mircuda_jax._packed_array import PackedArray
from mircuda_jax._quantized_array import QuantizedArray
from mircuda_jax._reshaped_array import as_viewed, matrix_rank, opened, stack_rank
from mircuda_jax._xla.blocks import dequantize_blocks
from mircuda_jax._xla.four_bits import widen_packed


def has_rows(array: QuantizedArray, axis: int) -> bool:
    """Whether `take_rows` can index an axis. It must be one of the stored array's."""
    matrix, axes = opened(array)
    if len(axes[axis]) != 1 or axes[axis] not in whole_axes(matrix.shape):
        return False
    if axis < stack_rank(array) or not isinstance(matrix, PackedArray):
        return True
    return matrix_rank(matrix) == 2 and (matrix.order is None or matrix.ndim == 2)


def take_rows(array: QuantizedArray, axis: int, rows: jax.Array) -> jax.Array:
    """`jnp.take(array.dequantize(), rows, axis)` for int32 `[n]` rows, which are in bounds."""
    matrix, axes = opened(array)
    (piece,) = axes[axis]
    stored = matrix.transpose(np.argsort(matrix.stored_axes).tolist())
    wide = _take_stored(stored, matrix.stored_axes[piece.axis], rows)
    taken = (*axes[:axis], (piece._replace(size=len(rows)),), *axes[axis + 1 :])
    return as_viewed(wide.transpose(matrix.stored_axes), taken)


def _take(x: Any, rows: jax.Array, axis: int) -> jax.Array:
    return jnp.take(x, rows, axis, mode="clip")


def _take_stored(array: QuantizedArray, axis: int, rows: jax.Array) -> jax.Array:
    array.check()
    if axis < stack_rank(array):
        return jax.tree.map(lambda leaf: _take(leaf, rows, axis), array).dequantize()
    if isinstance(array, PackedArray):
        return _packed_rows(array, rows) if axis == array.ndim - 2 else _packed_columns(array, rows)
    block = list(array.full_block)
    blocks, block[axis] = rows // (block[axis] or array.shape[axis]), 1
    values, scales = _take(array.values, rows, axis), _take(array.scales, blocks, axis)
    return dequantize_blocks(values, scales.astype(np.float32), tuple(block), array.dtype)


def _packed_rows(array: PackedArray, rows: jax.Array) -> jax.Array:
    leaves, layout = array.tree_flatten()
    axes = {"codes": -2, "scales": -1, "zero_points": -1}
    pairs = zip(layout.parts, leaves, strict=True)
    taken = [_take(x, rows, axes[name]) if name in axes else x for name, x in pairs]
    return array.tree_unflatten(layout, taken).dequantize()


def _packed_columns(array: PackedArray, columns: jax.Array) -> jax.Array:
    """Picks one nibble from each row's words, and packs those again, each in a group of its own."""
    if array.order is not None:
        columns = _take(jnp.argsort(array.order), columns, 0).astype(np.int32)
    x, count = array.operand, len(columns)
    assert x.format is not None and x.format.packing is not None
    columns, nibbles = jnp.pad(columns, (0, -count % RUN)), np.array(NIBBLES[x.format.packing])
    a, word, b = jnp.unravel_index(columns % RUN, (len(nibbles), 4, nibbles.shape[1]))
    shifts = 4 * jnp.asarray(nibbles, np.uint32)[a, b]
    words = _take(x.values, columns // RUN * 4 + word, -1)
    codes = words >> jnp.broadcast_to(shifts, words.shape) & 15
    groups = columns // (x.format.depth or array.depth)
    taken = x.replace(
        values=pack(codes, x.format.packing),
        scales=_take(x.scales, groups, -2),
        zero_points=None if x.zero_points is None else _take(x.zero_points, groups, -2),
        format=dataclasses.replace(x.format, depth=1),
    )
    return widen_packed(taken, array.dtype)[..., :count]
