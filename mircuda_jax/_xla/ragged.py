"""Ragged products and the quantization of their tokens in plain JAX.

Each group is quantized as it would be alone. Products loop over tiles of rows, so that nothing has
the size of groups by rows and one group's NaN cannot reach another.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mircuda_jax._core.groups import PADDING, Groups, is_along_rows, ragged_shape
from mircuda_jax._core.operands import Format, Operand, block_count
from mircuda_jax._xla import dense as _reference

# Multiplies two unquantized matrices, to a result of the given type.
Dense = Callable[[Operand, Operand, np.dtype], jax.Array]


def straight_format(format: Format) -> Format:
    """How tokens are stored. A block of them starts with its group, so each row has a scale."""
    return dataclasses.replace(format, rows=1)


def padded_format(format: Format) -> Format:
    """How transposed tokens are stored: a longer block repeats its scale in each tile."""
    return dataclasses.replace(format, depth=unit_of(format.depth))


def unit_of(tokens: int | None) -> int:
    return math.gcd(tokens or PADDING, PADDING)


def unit_maxima(
    x: jax.Array, groups: Groups, tokens: int | None, channels: int | None
) -> jax.Array:
    """For each unit of padded rows, the maxima of the `tokens` by `channels` blocks around it."""
    maxima = _reference.block_maxima(groups.pad(x), (unit_of(tokens), channels))
    return across_units(maxima, groups, tokens)


def across_units(maxima: jax.Array, groups: Groups, tokens: int | None) -> jax.Array:
    """From each unit's own maxima, those of the block of `tokens` rows that it lies in."""
    unit = unit_of(tokens)
    if tokens == unit:
        return maxima
    tiles = groups.tiles()
    firsts = tiles.begin - groups.edges()[tiles.group]
    offsets = firsts[:, None] + jnp.arange(0, PADDING, unit)[None]
    starts_block = (offsets % tokens if tokens else offsets) == 0
    block = jnp.cumsum(starts_block.reshape(-1)) - 1
    # As integers, magnitudes keep their order and their NaN.
    bits = lax.bitcast_convert_type(maxima, np.uint32)
    largest = jax.ops.segment_max(bits, block, maxima.shape[0], indices_are_sorted=True)
    return lax.bitcast_convert_type(largest[block], np.float32)


def row_maxima(x: jax.Array, groups: Groups, format: Format) -> jax.Array:
    """For each row, the maxima of the blocks that it lies in."""
    if format.rows == 1:
        return _reference.block_maxima(x, (1, format.depth))
    return groups.unpad(unit_maxima(x, groups, format.rows, format.depth), unit_of(format.rows))


def copy_types(
    x: Any, groups: Groups, forward: Format | None, backward: Format | None
) -> tuple[Any, Any]:
    """The shapes and types of the copies that `quantize` makes."""

    def copy(format: Format, rows: int, depth: int, is_padded: bool) -> Operand:
        scale_shape = block_count(depth, format.depth), block_count(rows, format.rows)
        values = jax.ShapeDtypeStruct((rows, depth), format.storage)
        scales = jax.ShapeDtypeStruct(scale_shape, np.float32)
        return Operand(values, scales, format, True, False, is_padded)

    return (
        forward and copy(straight_format(forward), x.shape[0], x.shape[1], False),
        backward and copy(padded_format(backward), x.shape[1], groups.padded_rows, True),
    )


def quantize(
    x: jax.Array, groups: Groups, forward: Format | None, backward: Format | None
) -> tuple[Any, Any]:
    """A copy of the tokens `x` in `forward`, and a padded one of their transpose in `backward`."""
    straight, transposed = copy_types(x, groups, forward, backward)
    if forward:
        live = jnp.where(groups.is_live()[:, None], x, 0)
        maxima, block = row_maxima(live, groups, forward), (1, forward.depth)
        values, scales = _reference.quantize_blocks(
            live, block, forward.storage, forward.power_of_two, maxima
        )
        straight = straight.replace(values=values, scales=scales.T)
    if backward:
        maxima = unit_maxima(x, groups, backward.depth, backward.rows)
        block = unit_of(backward.depth), backward.rows
        values, scales = _reference.quantize_blocks(
            groups.pad(x), block, backward.storage, backward.power_of_two, maxima
        )
        transposed = transposed.replace(values=values.T, scales=scales)
    return straight, transposed


def quantize_pending(
    tokens: Operand, groups: Groups, along_rows: bool, quantizer: Callable[..., Any] = quantize
) -> Operand:
    """An operand that the groups divide, quantized if it is pending."""
    if tokens.format is None or tokens.is_quantized:
        return tokens
    if along_rows:
        return quantizer(tokens.laid(True).values, groups, tokens.format, None)[0]
    return quantizer(tokens.laid(False).values, groups, None, tokens.format)[1]


def widened(operand: Operand, groups: Groups, dtype: Any) -> Operand:
    """What an operand stands for, without its padding. If it has groups, it is not pending."""
    wide = _reference.dequantize(operand, dtype)
    if not operand.is_padded:
        return wide
    return Operand(groups.unpad(wide.laid(False).values), k_major=False)


def tile_height(groups: Groups) -> int:
    """About a group's rows, so that few tiles are mostly padding."""
    if not isinstance(groups.rows, int):
        return groups.rows
    return min(groups.rows, 1024, max(16, 1 << (groups.rows // groups.count).bit_length()))


def accumulator_type(dtype: np.dtype) -> np.dtype:
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if is_narrow else dtype


def xla_dot(a: Operand, b: Operand, dtype: np.dtype, precision: Any) -> jax.Array:
    """A `Dense`. Narrow floats are widened, because XLA's CPU backend may sum them as they are."""
    pair = [x.values.astype(accumulator_type(x.values.dtype)) for x in (a, b)]
    numbers, total = _reference.dimension_numbers(a, b), accumulator_type(dtype)
    # It also fails to compile a product of sliced 4-bit integers.
    pair = [x.astype(total) if jax.dtypes.itemsize_bits(x.dtype) < 8 else x for x in pair]
    return lax.dot_general(pair[0], pair[1], numbers, precision, total).astype(dtype)


def product(
    a: Operand, b: Operand, groups: Groups, dtype: np.dtype, dense: Dense, wide: Any = np.float32
) -> jax.Array:
    """Multiplies tile by tile with `dense`. Quantized operands are first widened to `wide`."""
    along_rows, shape = is_along_rows(b), ragged_shape(a, b, groups)
    if 0 in (*shape, a.depth, groups.count):
        return jnp.zeros_like(a.values, dtype, shape)
    if a.format is not None:
        a = quantize_pending(a, groups, along_rows)
        b = b if along_rows else quantize_pending(b, groups, along_rows)
        a, b = widened(a, groups, wide), widened(b, groups, wide)
    height = tile_height(groups)
    tiles = groups.tiles(height)
    total = dtype if along_rows else accumulator_type(dtype)

    def step(i: jax.Array, result: jax.Array) -> jax.Array:
        start, group = jnp.minimum(tiles.begin[i], groups.rows - height), tiles.group[i]
        row = (start + jnp.arange(height))[:, None]
        is_ours = (tiles.begin[i] <= row) & (row < tiles.end[i])

        def cut(x: jax.Array, others: Any) -> jax.Array:
            return jnp.where(is_ours, lax.dynamic_slice_in_dim(x, start, height), others)

        if along_rows:
            tokens = Operand(lax.dynamic_slice_in_dim(a.laid(True).values, start, height))
            y = dense(tokens, b.replace(values=b.values[group]), total)
            y = jnp.where(is_ours, y, lax.dynamic_slice_in_dim(result, start, height))
            return lax.dynamic_update_slice_in_dim(result, y, start, 0)
        left, right = (
            Operand(cut(x.laid(False).values, np.zeros((), x.values.dtype)), k_major=False)
            for x in (a, b)
        )
        y = result[group] + dense(left, right, total)
        return lax.dynamic_update_index_in_dim(result, y, group, 0)

    zeros = jnp.zeros_like(a.values, total, shape)
    return lax.fori_loop(0, tiles.filled, step, zeros).astype(dtype)
