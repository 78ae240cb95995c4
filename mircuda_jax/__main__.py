"""`python -m mircuda_jax`: runs LLM-sized products beside `jnp.dot`, checks them and times them."""

import argparse
import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mircuda_jax as mx
from mircuda_jax import _precompile
from mircuda_jax._planning.device import cuda_device

# (M, N, K): three of Llama-3-8B's projections in training, and one in decoding.
GPU_SHAPES = [(8192, 6144, 4096), (8192, 28672, 4096), (8192, 4096, 14336), (16, 28672, 4096)]
CPU_SHAPES = [(256, 384, 512), (16, 1024, 512)]

# The most that any checked row may be off by, relative to the float64 product of the inputs.
BF16_ERROR, FP8_ERROR = 0.005, 0.05


def seconds_per_call(call: Callable[[], jax.Array], calls: int = 20) -> float:
    """The best of a few bursts on the wall clock; launches overlap the previous call's work."""

    def burst() -> float:
        start = time.perf_counter()
        jax.block_until_ready([call() for _ in range(calls)])
        return (time.perf_counter() - start) / calls

    return min(burst() for _ in range(3))


def check_shape(m: int, n: int, k: int) -> bool:
    """Prints a line for each way to multiply; true if all of them were right."""
    keys = jax.random.split(jax.random.key(0, impl="rbg"))
    x = jax.random.normal(keys[0], (m, k), jnp.bfloat16)
    w = jax.random.normal(keys[1], (k, n), jnp.bfloat16)
    rows = np.unique(np.linspace(0, m - 1, 16, dtype=int))
    exact = np.asarray(x[rows], np.float64) @ np.asarray(w, np.float64)
    ways: list[tuple[str, Callable[..., jax.Array], Any, float]] = [
        ("jnp.dot, bf16", jnp.dot, w, BF16_ERROR),
        ("mx.dot, bf16", mx.dot, w, BF16_ERROR),
        ('mx.dot, recipe="fp8"', functools.partial(mx.dot, recipe="fp8"), w, FP8_ERROR),
        ("mx.dot, FP8 weights", mx.dot, mx.quantize_weight(w), FP8_ERROR),
    ]
    print(f"\n{m} x {n} x {k}")
    passed = True
    for name, function, weight, limit in ways:
        call = functools.partial(jax.jit(function), x, weight)
        difference = np.asarray(call()[rows], np.float64) - exact
        error = np.max(np.linalg.norm(difference, axis=1) / np.linalg.norm(exact, axis=1))
        seconds = seconds_per_call(call)
        passed &= bool(error <= limit)
        print(
            f"  {name:<21}{seconds * 1e6:8.0f} us {2 * m * n * k / seconds / 1e12:8.2f} TFLOP/s"
            f"  error {error:.1e} {'ok' if error <= limit else 'FAILED'}"
            f"  {mx.explain(function, x, weight)[0].kernel or 'XLA'}",
            flush=True,
        )
    return passed


def check_products() -> int:
    print(f"mircuda_jax {mx.__version__}, jax {jax.__version__}, on {jax.devices()[0].device_kind}")
    has_gpu = cuda_device() is not None
    if not has_gpu:
        print("JAX sees no CUDA GPU, so small products run through XLA, quantized in the same way.")
        print("If this machine has one, install JAX's backend for it: pip install 'jax[cuda13]'")
    passed = all([check_shape(*shape) for shape in (GPU_SHAPES if has_gpu else CPU_SHAPES)])
    print("\nAll checks passed." if passed else "\nSome checks FAILED.")
    return 0 if passed else 1


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m mircuda_jax", description=__doc__)
    commands = parser.add_subparsers(dest="command")
    purpose = "fill the kernel cache for these shapes, in several processes"
    _precompile.add_arguments(commands.add_parser("precompile", help=purpose, description=purpose))
    arguments = parser.parse_args()
    if arguments.command is None:
        return check_products()
    try:
        _precompile.run(arguments)
    except (OSError, RuntimeError) as error:
        parser.exit(1, f"Could not fill the kernel cache: {error}\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
