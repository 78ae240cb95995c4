"""Quantizes and widens merged operands, with or without groups."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mircuda_jax._core.groups import PADDING, Groups
from mircuda_jax._core.operands import Format, Operand
from mircuda_jax._core.quantization import Copies, Quantization, padded_format, unit_of
from mircuda_jax._xla.blocks import block_maxima, dequantize_blocks, quantize_blocks
from mircuda_jax._xla.four_bits import widen_packed


def quantize_in_xla(request: Quantization) -> Copies:
    request, groups = request.replace(operand=request.operand.gathered()), request.groups
    if groups is None:
        straight, transposed = (
            format and copy_of(x, format, maxima).scales_laid(request.scales_k_major)
            for (x, format), maxima in zip(request.sides, request.maxima, strict=True)
        )
        return straight, transposed
    x, straight, transposed = request.operand.laid(True).values, None, None
    if format := request.straight:
        live = jnp.where(groups.is_live()[:, None], x, 0)
        straight = copy_by_rows(live, format, row_maxima(live, groups, format)).scales_laid(False)
    if format := request.transposed:
        maxima = unit_maxima(x, groups, format.depth, format.rows)
        transposed = padded_copy(groups.pad(x), format, maxima)
    return straight, transposed


def copy_of(x: Operand, format: Format, maxima: jax.Array | None = None) -> Operand:
    """A K-major quantized copy, whose scales lie as the operand's values did."""
    block = x.replace(format=format).block
    values, scales = quantize_blocks(x.values, block, format.storage, format.power_of_two, maxima)
    return Operand(values, scales, format, x.k_major, x.k_major).laid(True)


def copy_by_rows(tokens: jax.Array, format: Format, maxima: jax.Array) -> Operand:
    """The straight copy of tokens in groups, from their `row_maxima`."""
    return copy_of(Operand(tokens), dataclasses.replace(format, rows=1), maxima)


def padded_copy(padded: jax.Array, format: Format, maxima: jax.Array) -> Operand:
    """The transposed copy of tokens whose groups have been padded, from their `unit_maxima`."""
    return copy_of(Operand(padded).T, padded_format(format), maxima).replace(is_padded=True)


def unit_maxima(
    x: jax.Array, groups: Groups, tokens: int | None, channels: int | None
) -> jax.Array:
    """For each unit of padded rows, the maxima of the `tokens` by `channels` blocks around it."""
    return across_units(block_maxima(groups.pad(x), (unit_of(tokens), channels)), groups, tokens)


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
        return block_maxima(x, (1, format.depth))
    return groups.unpad(unit_maxima(x, groups, format.rows, format.depth), unit_of(format.rows))


def widened(x: Operand, dtype: Any, groups: Groups | None = None) -> Operand:
    """What an operand stands for, without any padding. A pending one is taken at face value."""
    if x.picks:
        return widened(x.replace(picks=None), dtype, groups).replace(picks=x.picks)
    if not x.is_quantized:
        return x.replace(values=x.values.astype(dtype), format=None)
    if x.is_packed:
        return Operand(widen_packed(x, dtype), k_major=x.k_major)
    values = dequantize_blocks(x.values, x.scales_laid(x.k_major).scales, x.block, dtype)
    wide = Operand(values, k_major=x.k_major)
    return Operand(groups.unpad(wide.laid(False).values)).T if groups and x.is_padded else wide
