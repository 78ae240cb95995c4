"""Random operands, references in NumPy and float64, and row-by-row comparison."""

import contextlib
import functools
import os
import re
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import mircuda_jax as mx
from mircuda_jax import _ffi
from mircuda_jax._planning.device import cuda_device
from support import interpreter

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
E4M3, E5M2, INT8 = jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int8

ON_HOPPER = cuda_device() is not None and cuda_device().is_hopper

alone = pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="needs a quiet machine")

# Compiler options that put even one of our calls in a CUDA graph, or none.
GRAPHS = {"xla_gpu_graph_min_graph_size": 1}
STREAM = {"xla_gpu_enable_command_buffer": ""}

# Each preset's storage, activation block and weight block.
RECIPES = {
    "fp8": (E4M3, (1, 128), (128, 128)),
    "fp8_rowwise": (E4M3, (1, None), (None, 1)),
    "fp8_tensorwise": (E4M3, (None, None), (None, None)),
    "int8": (INT8, (1, None), (None, 1)),
}

# A row's relative error from rounding the result, with room for tf32 and for FP8's short sums.
TOLERANCE = {np.dtype(BF16): 5e-3, np.dtype(F16): 1e-3, np.dtype(F32): 1e-3}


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


def assert_rows_close(actual, expected, tolerance=None):
    """Every row by itself, so that one bad tile or scale cannot hide in an average."""
    assert actual.shape == expected.shape
    tolerance = TOLERANCE[actual.dtype] if tolerance is None else tolerance
    actual, expected = np.atleast_1d(f64(actual), f64(expected))
    if not expected.size:
        return
    errors = np.linalg.norm(actual - expected, axis=-1)
    norms = np.linalg.norm(expected, axis=-1)
    if expected.shape[-1] < 16:  # a short row may be small by cancellation
        norms = np.maximum(norms, 2 * np.sqrt(np.mean(norms**2)))
    bad = ~(errors <= tolerance * norms)
    assert not bad.any(), (
        f"rows {np.argwhere(bad)[:5].tolist()} are off by {errors[bad][:5] / norms[bad][:5]}"
    )


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    as_bytes = [np.ascontiguousarray(x).view(np.uint8) for x in (actual, expected)]
    np.testing.assert_array_equal(*as_bytes)


def spread(scales, block, shape):
    for axis, extent in enumerate(block, len(shape) - len(block)):
        scales = scales.take(np.arange(shape[axis]) // (extent or shape[axis]), axis)
    return scales


def numpy_quantize(x, block, storage=E4M3, power_of_two=False):
    """The values and scales that the documentation promises."""
    x = np.asarray(x).astype(np.float32)
    tiny = np.finfo(np.float32).smallest_normal
    maxima = np.abs(x)
    for axis, extent in enumerate(block, x.ndim - len(block)):
        maxima = np.maximum.reduceat(
            maxima, np.arange(0, x.shape[axis], extent or x.shape[axis]), axis
        )
    largest = np.float32(127 if storage == INT8 else ml_dtypes.finfo(storage).max)
    with np.errstate(all="ignore"):
        scales = maxima / largest
        scales[scales < tiny] = 0
        if power_of_two:
            scales = np.exp2(np.ceil(np.log2(f64(scales)))).astype(np.float32)
        each = spread(scales, block, x.shape)
        values = np.where(np.abs(x) < tiny, x * 0, x) / each
        values = np.where(np.isfinite(each) & (each > 0), values, 0).clip(-largest, largest)
    return (np.rint(values) if storage == INT8 else values).astype(storage), scales


def rounded(x, block, storage=E4M3, power_of_two=False):
    """What `x` stands for once quantized, in float64."""
    values, scales = numpy_quantize(x, block, storage, power_of_two)
    return f64(values) * spread(f64(scales), block, values.shape)


def dequantized(q):
    return f64(q.values) * spread(f64(q.scales), q.block, q.shape)


def recipe_product(x, w, recipe):
    storage, activation_block, weight_block = RECIPES[recipe]
    return rounded(x, activation_block, storage) @ rounded(w, weight_block, storage)


def training_step(recipe):
    """A dense product and both gradients. The cotangent is `g`, or else the product itself."""

    def step(x, w, g=None):
        y, pull_back = jax.vjp(functools.partial(mx.dot, recipe=recipe), x, w)
        return y, *pull_back(y if g is None else g)

    return step


def lower_for_cuda(function, *args):
    """The StableHLO for a GPU, which needs none."""
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def kernels(function, *args):
    """The description of each kernel that a function calls on a GPU."""
    return re.findall(r'kernel = "(v\d+ [^"]*)"', lower_for_cuda(function, *args))


def families(function, *args):
    return [kernel.split()[1] for kernel in kernels(function, *args)]


@contextlib.contextmanager
def launching(*names):
    """Where kernels run or are interpreted, fails unless the block launches each family."""
    is_interpreted = interpreter.is_interpreting()
    launch_counts = interpreter.launch_counts if is_interpreted else _ffi.launch_counts
    before = launch_counts()
    yield
    after = launch_counts()
    for name in names if ON_HOPPER or is_interpreted else ():
        assert after.get(name, 0) > before.get(name, 0), f"no {name} kernel ran"


def start_python(code, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return output.strip()
