"""Rounds weights to 4-bit codes and widens them again, with the same bits on any backend."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mircuda_jax._core.operands import Operand, block_count
from mircuda_jax._core.packing import unpack
from mircuda_jax._recipes import E4M3, INT4, Recipe
from mircuda_jax._xla.blocks import bits_of, divide, floats_of, flush_subnormals, round_to, spread

_TINY = np.float32(2.0**-126)
_E2M1_LEVELS = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0


class Codes(NamedTuple):
    """A 4-bit weight, unpacked: `W[n, order[j]] = (level[n, j] - zero) * scale * tensor_scale`.

    Attributes:
        codes: uint8 `[..., N, K]`, below 16: unsigned integers, or e2m1's bits.
        scales: `[..., N, groups]`: f16, bf16, f32, e4m3, or e8m0's bits as uint8.
        zero_points: uint8, as the scales lie. Without them, the zero of an integer is 8.
        tensor_scale: f32 `[...]`.
        order: int32 `[..., K]`: the column of the weight that each column of codes is.
    """

    codes: Any
    scales: Any
    zero_points: Any = None
    tensor_scale: Any = None
    order: Any = None


def widen_packed(x: Operand, dtype: Any) -> jax.Array:
    """What a packed operand stands for, lying as its words do: computed in f32, and rounded."""
    x = x if x.k_major else x.T
    assert x.format is not None and x.format.packing is not None
    codes, group = unpack(x.values, x.format.packing), x.format.depth

    def each(of_groups: jax.Array) -> jax.Array:
        by_rows = jnp.moveaxis(of_groups, len(x.batch), -1)
        return spread(by_rows, codes.ndim - 1, group, codes.shape[-1])

    if x.format.storage != INT4:
        levels = _e2m1_levels(codes)
    elif x.zero_points is None:
        levels = codes.astype(np.float32) - 8
    else:
        levels = codes.astype(np.float32) - each(x.zero_points.astype(np.float32))
    if x.scales.dtype == np.uint8:  # 2^-127 is subnormal, and would be flushed
        levels = jnp.where(each(x.scales) == 0, levels * 0.5, levels)
    wide = levels * each(_scale_values(x.scales))
    if x.tensor_scale is not None:
        wide *= lax.broadcast_in_dim(
            x.tensor_scale.astype(np.float32), wide.shape, range(len(x.batch))
        )
    return wide.astype(dtype)


def _e2m1_levels(codes: jax.Array) -> jax.Array:
    wide = codes.astype(np.uint32)
    index = wide & 7
    magnitude = jnp.where(index < 2, index * np.uint32(126 << 23), (index + 252) << 22)
    return floats_of(magnitude | (wide >> 3) << 31)


def _scale_values(scales: jax.Array) -> jax.Array:
    if scales.dtype != np.uint8:
        return scales.astype(np.float32)
    return jnp.where(
        scales == 255, np.nan, floats_of(jnp.maximum(scales, 1).astype(np.uint32) << 23)
    )


def round_to_codes(w: jax.Array, recipe: Recipe, row_axes: int = 1) -> Codes:
    """Rounds `[..., N, K]` to nearest. A group with a NaN or an infinity becomes all NaN."""
    *lead, depth = w.shape
    count = block_count(depth, recipe.weight_block[0])
    length = depth if count == 1 else recipe.weight_block[0] or 1
    w = jnp.pad(w, [(0, 0)] * len(lead) + [(0, count * length - depth)])
    w = w.reshape(*lead, count, length)
    is_finite = jnp.isfinite(w).all(-1, keepdims=True)

    # The extremes are found in the weight's own type, or XLA would store a copy in f32.
    extremes = (f(w, -1, keepdims=True, initial=0) for f in (jnp.min, jnp.max))
    wide = (flush_subnormals(y.astype(np.float32)) for y in (w, *extremes))
    x, low, high = (jnp.where(is_finite, y, 0) for y in wide)
    dtype = w.dtype if w.dtype.itemsize == 2 else np.dtype(np.float32)
    if recipe.storage == INT4:
        parts = _to_integers(x, low, high, recipe, dtype)
    else:
        parts = _to_e2m1(x, jnp.maximum(high, -low), recipe, dtype, row_axes)
    nan = np.array(255 if parts.scales.dtype == np.uint8 else np.nan, parts.scales.dtype)
    return parts._replace(
        codes=parts.codes.reshape(*lead, count * length)[..., :depth],
        scales=jnp.where(is_finite, parts.scales, nan)[..., 0],
        zero_points=None if parts.zero_points is None else parts.zero_points[..., 0],
    )


def _over(x: jax.Array, constant: float) -> jax.Array:
    return divide(x, jnp.full_like(x, constant))


def _rounded_up(scales: jax.Array, dtype: np.dtype, power_of_two: bool = False) -> jax.Array:
    """The next positive number that `dtype` holds, as f32, so that no value is clipped."""
    info = jnp.finfo(dtype)
    least = max(float(info.smallest_subnormal), float(_TINY))
    dropped = np.uint32((1 << (23 if power_of_two else 23 - info.nmant)) - 1)
    scales = jnp.maximum(scales, np.float32(least))
    if info.smallest_normal > _TINY:
        subnormal = jnp.ceil(scales * np.float32(1 / least)) * np.float32(least)
        scales = jnp.where(scales < np.float32(info.smallest_normal), subnormal, scales)
    return floats_of(bits_of(scales) + dropped & ~dropped)


def _overflows(levels: jax.Array, scales: jax.Array, dtype: np.dtype) -> jax.Array:
    """Such a level gives way to the one below, as rounding must not make an infinity."""
    return jnp.abs(levels) * scales > np.float32(jnp.finfo(dtype).max)


def _to_integers(
    x: jax.Array, low: jax.Array, high: jax.Array, recipe: Recipe, dtype: np.dtype
) -> Codes:
    """Zero is always a level. Scales have the weight's type, in which the kernels multiply."""
    if recipe.zero_points:
        scales = _over(high * 0.5 - low * 0.5, 7.5)
    else:
        scales = jnp.maximum(_over(high, 7), low * -0.125)
    scales = _rounded_up(scales, dtype, recipe.power_of_two_scales)
    zero: Any = jnp.clip(jnp.round(divide(-low, scales)), 0, 15) if recipe.zero_points else 8
    levels = jnp.clip(jnp.round(divide(x, scales)), -zero, 15 - zero)
    levels = jnp.where(_overflows(levels, scales, dtype), levels - jnp.sign(levels), levels)
    zero_points = zero.astype(np.uint8) if recipe.zero_points else None
    return Codes((levels + zero).astype(np.uint8), scales.astype(dtype), zero_points)


def _to_e2m1(
    x: jax.Array, maxima: jax.Array, recipe: Recipe, dtype: np.dtype, row_axes: int
) -> Codes:
    tensor_scale = None
    if recipe.power_of_two_scales:
        scales = _rounded_up(_over(maxima, 6), np.dtype(np.float32), True)
        stored, factor = (bits_of(scales) >> 23).astype(np.uint8), jnp.ones_like(scales)
    else:
        matrix = tuple(range(x.ndim - 2 - row_axes, x.ndim))
        factor = _tensor_scale(maxima.max(matrix, keepdims=True, initial=0))
        exact = jnp.minimum(_over(divide(maxima, factor), 6), 448)
        # Subnormal scales are so far apart that the nearest could clip a third off a value.
        stored = round_to(jnp.where(exact < 2.0**-6, _rounded_up(exact, E4M3), exact), E4M3)
        scales, tensor_scale = stored.astype(np.float32), factor.squeeze(matrix)
    size = jnp.abs(divide(divide(x, factor), scales))
    index = jnp.zeros_like(size, np.uint8)
    for i in range(1, 8):  # ties go to the even code
        middle = (_E2M1_LEVELS[i - 1] + _E2M1_LEVELS[i]) / 2
        index += (size > middle if i % 2 else size >= middle).astype(np.uint8)
    index = jnp.where(_overflows(_e2m1_levels(index) * scales, factor, dtype), index - 1, index)
    return Codes(jnp.where((x < 0) & (index > 0), index + 8, index), stored, None, tensor_scale)


def _tensor_scale(largest: jax.Array) -> jax.Array:
    """Maps the largest value to 6 * 448. Files hold its reciprocal, so it has an exact one."""
    inverse = divide(jnp.full_like(largest, 6 * 448), jnp.where(largest > 0, largest, 6 * 448))
    return divide(jnp.ones_like(largest), jnp.minimum(inverse, np.float32(2.0**126)))
