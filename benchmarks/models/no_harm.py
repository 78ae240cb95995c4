"""Each model of `styles.py` under `jax.jit`, with and without `accelerate`, by the wall clock.

The two take turns, in bursts that keep the GPU busy. A speed-up is the median over pairs of bursts.
"""

import functools
import math
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mircuda_jax as mx
from benchmarks.harness import wall_clock
from benchmarks.harness.clock import Thunk
from benchmarks.models.styles import MODELS, Size

TINY = Size(width=256, hidden=256, vocabulary=256, sequences=1, context=32, decoded=2, layers=1)
ROUNDS = 16


@functools.cache
def _template(shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    """Random values that keep activations near 1. A prime count of them repeats, to save time."""
    values = np.random.default_rng(0).standard_normal(1000003, np.float32)
    if jnp.issubdtype(dtype, jnp.integer):
        values = np.abs(values * 30).clip(0, 127)
    else:
        values /= math.sqrt(shape[-1])
    return jax.device_put(np.resize(values.astype(dtype), shape))


def _prepare(name: str, size: Size) -> tuple[list[Any], list[Any], str]:
    """Both sides lowered, their abstract arguments, and how many products `accelerate` takes."""
    step, arguments = MODELS[name](size)
    leaves, tree = jax.tree.flatten(arguments)

    def flat(wrap: Any, *arrays: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(step(wrap, *tree.unflatten(arrays)))

    sides = [functools.partial(flat, wrap) for wrap in (lambda f: f, mx.accelerate)]
    products = mx.explain(sides[1], *leaves)
    taken = sum(bool(p.kernel) or "an H100 would run" in (p.reason or "") for p in products)
    return [jax.jit(side).lower(*leaves) for side in sides], leaves, f"{taken} of {len(products)}"


def _compile(lowered: Sequence[Any]) -> list[Any]:
    """One after the other, so that the second finds what XLA tuned for the first."""
    return [side.compile() for side in lowered]


def run(names: Sequence[str], tiny: bool) -> dict[str, Thunk]:
    """Prints the table, and returns every contender."""
    start, jobs, contenders = time.perf_counter(), {}, {}
    with ThreadPoolExecutor(len(names)) as threads, mx.options(fallback="error"):
        for name in names:
            lowered, leaves, taken = _prepare(name, TINY if tiny else Size())
            jobs[name] = threads.submit(_compile, lowered), leaves, taken
    print(f"{jax.devices()[0].device_kind}; compiled in {time.perf_counter() - start:.0f} s\n")
    print("| Model | Products taken | jax.jit | accelerate | speed-up | quartiles | temporaries |")
    print("| --- " * 7 + "|")
    for name, (job, leaves, taken) in jobs.items():
        arrays = [_template(x.shape, x.dtype).copy() for x in leaves]  # L2 must not hold them all
        thunks = [functools.partial(side, *arrays) for side in job.result()]
        plain, ours = wall_clock.race(thunks, 2 if tiny else ROUNDS)
        low, middle, high = statistics.quantiles([a / b for a, b in zip(plain, ours, strict=True)])
        times = " | ".join(f"{statistics.median(x) * 1e6:.0f} us" for x in (plain, ours))
        memory = [side.memory_analysis().temp_size_in_bytes >> 20 for side in job.result()]
        print(
            f"| {name} | {taken} | {times} | {middle:.3f} | {low:.3f} to {high:.3f}"
            f" | {memory[0]} and {memory[1]} MiB |",
            flush=True,
        )
        contenders |= {f"{name}, jax.jit": thunks[0], f"{name}, accelerate": thunks[1]}
    return contenders
