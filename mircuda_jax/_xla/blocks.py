"""Quantizes and dequantizes plain arrays, block by block.

The bytes are those of our kernels, on any backend. XLA's own f32 division, FP8 conversion and
maximum each differ between backends, so none of them is relied on.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mircuda_jax._core.operands import block_count, covers

_SIGN, _EXPONENT, _MANTISSA = np.uint32(1 << 31), np.uint32(0x7F800000), np.uint32(0x007FFFFF)


def bits_of(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, np.uint32)


def floats_of(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, np.float32)


def flush_subnormals(x: jax.Array) -> jax.Array:
    bits = bits_of(x)
    return floats_of(jnp.where(bits & _EXPONENT == 0, bits & _SIGN, bits))


def divide(x: jax.Array, y: jax.Array) -> jax.Array:
    """The correctly rounded f32 quotient: f64 has bits enough to hide the reciprocal's error."""
    one = jnp.ones_like(y)
    with jax.enable_x64():
        reciprocal = one.astype(np.float64) / y.astype(np.float64)
        return (x.astype(np.float64) * reciprocal).astype(np.float32)


def _largest(storage: np.dtype) -> float:
    return 127.0 if storage == np.int8 else float(jnp.finfo(storage).max)


def round_to(x: jax.Array, storage: np.dtype) -> jax.Array:
    """Rounds to nearest even in f32, which leaves the conversion nothing to round."""
    if storage == np.int8:
        return jnp.round(x).astype(storage)
    info = jnp.finfo(storage)
    binade = jnp.maximum(floats_of(bits_of(x) & _EXPONENT), np.float32(info.smallest_normal))
    step = binade * np.float32(info.eps)
    inverse_step = floats_of(np.uint32(254 << 23) - bits_of(step))
    return (jnp.round(x * inverse_step) * step).astype(storage)


def spread(scales: jax.Array, axis: int, times: int | None, size: int) -> jax.Array:
    """Repeats each scale along an axis, to `size` in all. `None` repeats the only one."""
    if times == 1:
        return scales
    repeated = jnp.repeat(scales, times if times and not covers(times, size) else size, axis)
    return lax.slice_in_dim(repeated, 0, size, axis=axis)


def block_maxima(x: jax.Array, block: tuple[int | None, ...]) -> jax.Array:
    """The largest magnitude in each block of the trailing axes, NaN if the block has one."""
    magnitudes = bits_of(x.astype(np.float32)) & ~_SIGN
    leading = x.ndim - len(block)
    shape, padding = list(x.shape[:leading]), [(0, 0)] * leading
    for size, extent in zip(x.shape[leading:], block, strict=True):
        count = block_count(size, extent)
        length = size if extent is None or count == 1 else extent
        shape += [count, length]
        padding.append((0, count * length - size))
    blocks = jnp.pad(magnitudes, padding).reshape(shape)
    return floats_of(blocks.max(tuple(range(leading + 1, len(shape), 2)), initial=0))


def scales_of(maxima: jax.Array, storage: np.dtype, power_of_two: bool) -> jax.Array:
    scales = flush_subnormals(divide(maxima, jnp.full_like(maxima, _largest(storage))))
    if power_of_two:
        rounded = floats_of(bits_of(scales) + _MANTISSA & _EXPONENT)
        scales = jnp.where(jnp.isfinite(scales), rounded, scales)
    return scales


def scaled_down(x: jax.Array, each: jax.Array, storage: np.dtype) -> jax.Array:
    """The quantized values, given the scale of each."""
    largest = _largest(storage)
    quotients = divide(flush_subnormals(x.astype(np.float32)), each)
    usable = (each > 0) & jnp.isfinite(each)
    return round_to(jnp.where(usable, jnp.clip(quotients, -largest, largest), 0), storage)


def quantize_blocks(
    x: jax.Array,
    block: tuple[int | None, ...],
    storage: np.dtype,
    power_of_two: bool,
    maxima: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The values and scales of `x`, with blocks on its trailing axes, given any known `maxima`."""
    scales = scales_of(block_maxima(x, block) if maxima is None else maxima, storage, power_of_two)
    return scaled_down(x, spread_blocks(scales, block, x.shape), storage), scales


def spread_blocks(
    scales: jax.Array, block: tuple[int | None, ...], shape: tuple[int, ...]
) -> jax.Array:
    """The scale of every value."""
    for axis, extent in enumerate(block, len(shape) - len(block)):
        scales = spread(scales, axis, extent, shape[axis])
    return scales


def dequantize_blocks(
    values: jax.Array, scales: jax.Array, block: tuple[int | None, ...], dtype: Any
) -> jax.Array:
    """`values * scales`. Rounding up must not turn a number near the largest into infinity."""
    wide, each = values.astype(np.float32), spread_blocks(scales, block, values.shape)
    largest = float(jnp.finfo(jnp.bfloat16 if dtype == jnp.bfloat16 else np.float32).max)
    is_finite = jnp.isfinite(wide) & jnp.isfinite(each)
    return jnp.where(is_finite, jnp.clip(wide * each, -largest, largest), wide * each).astype(dtype)
