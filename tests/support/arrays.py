"""Element types, and random operands."""

import jax
import jax.numpy as jnp
import numpy as np

import mircuda_jax as mx

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
E4M3, E5M2, INT8 = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int8


def spec(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype)


def normal(rng, *shape, dtype=BF16):
    return jnp.asarray(rng.standard_normal(shape, np.float32).astype(dtype))


def uneven(rng, *shape, dtype=BF16):
    """Random values whose size changes from row to row and from block to block."""
    x = rng.standard_normal(shape, np.float32)
    x *= rng.uniform(0.5, 2, (*shape[:-1], 1))
    for axis in range(max(0, len(shape) - 2), len(shape)):
        sizes = np.repeat(rng.uniform(0.25, 4, -(-shape[axis] // 128)), 128)[: shape[axis]]
        x *= sizes.reshape(-1, *[1] * (len(shape) - 1 - axis))
    return jnp.asarray(x.astype(dtype))


def signs(rng, *shape):
    """-1, 0 and 1, which every recipe keeps exactly."""
    return rng.integers(-1, 2, shape, np.int8)


def f64(x):
    return np.asarray(x).astype(np.float64)


def stored(rng, shape, block, storage=E4M3, dtype=BF16):
    """An array as a checkpoint would hold it, with a different scale in every block."""
    full = (1,) * (len(shape) - len(block)) + block
    counts = [-(-size // (extent or size)) for size, extent in zip(shape, full, strict=True)]
    values = (normal(rng, *shape, dtype=F32) * 20).astype(storage)
    return mx.QuantizedArray(values, rng.uniform(0.01, 0.1, counts), block, dtype)
