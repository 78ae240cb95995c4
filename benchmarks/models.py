"""Whole models against plain JAX. `python -m benchmarks` runs the races; this looks inside them.

`profile` lists where each contender's time goes. `first-call` times compilation in new processes,
with the kernel cache empty and then filled.
"""

import argparse
import collections
import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import mircuda_jax as mx
from benchmarks import llama
from benchmarks.harness.clock import Thunk
from benchmarks.harness.contenders import Race, jitted, normal
from benchmarks.products import shapes


def training(blocks: int, sequences: int, tokens: int, attention: str = "cudnn") -> Race:
    """The loss and every gradient, the input's too. There is no optimizer."""
    arrays = llama.random_blocks(llama.TRAINING, blocks), normal(sequences, tokens, llama.WIDTH)

    def step(loss: Callable[..., jax.Array]) -> Thunk:
        return jitted(
            jax.value_and_grad(functools.partial(loss, attention=attention), (0, 1)), *arrays
        )

    ours = {name or "bf16": step(mx.accelerate(llama.loss, recipe=name)) for name in (None, "fp8")}
    return Race(ours, {"plain JAX": step(llama.loss)})


def decoding(blocks: int, tokens: int) -> Race:
    x, plain = normal(tokens, llama.WIDTH), llama.random_blocks(llama.SERVING, blocks)
    quantize = jax.jit(
        functools.partial(jax.tree.map, lambda w: mx.quantize_weight(w) if w.ndim == 2 else w)
    )
    stack = jax.jit(lambda layers: jax.tree.map(lambda *ws: jnp.stack(ws), *layers))

    def contenders(name: str, dot: Callable[..., jax.Array], layers: Any) -> dict[str, Thunk]:
        block = functools.partial(llama.decode, dot)

        def loop(x: jax.Array, layers: Any) -> jax.Array:
            return functools.reduce(block, layers, x)

        def scan(x: jax.Array, layers: Any) -> jax.Array:
            return jax.lax.scan(lambda h, w: (block(h, w), None), x, layers)[0]

        return {
            f"{name} loop": jitted(loop, x, layers),
            f"{name} scan": jitted(scan, x, stack(layers)),
        }

    ours = contenders("fp8", mx.dot, list(map(quantize, plain)))
    return Race(ours, contenders("plain JAX", jnp.dot, plain))


SUITES: dict[str, tuple[Callable[..., Race], list[shapes.Shape]]] = {
    "model-train": (training, [(2, 2, 4096)]),
    "model-train-xla-attention": (functools.partial(training, attention="xla"), [(1, 4, 2048)]),
    "model-decode": (decoding, [(8, 16)]),
}


def _contenders(suite: str) -> dict[str, Any]:
    build, (shape,) = SUITES[suite]
    race = build(*shape)
    return {**race.ours, **race.rivals}


def print_profile(label: str, thunk: Thunk) -> None:
    """The GPU time of one call, kernel by kernel."""
    jax.block_until_ready(thunk())
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(thunk())
        (trace,) = Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(trace))
    times = collections.defaultdict(list)
    for plane in profile.planes:
        for line in plane.lines if plane.name.startswith("/device:GPU") else ():
            for event in line.events if line.name.startswith("Stream") else ():
                times[event.name[:70]].append(event.duration_ns / 1000)
    print(f"\n### {label}\n\n| Kernel | Launches | Microseconds |\n|---|---|---|")
    for name, each in sorted(times.items(), key=lambda item: -sum(item[1])):
        print(f"| {name} | {len(each)} | {sum(each):.1f} |")


def _first_call(suite: str, label: str) -> float:
    thunk = _contenders(suite)[label]
    jax.block_until_ready(thunk.args)
    start = time.perf_counter()
    jax.block_until_ready(thunk())
    return time.perf_counter() - start


def print_first_calls(suite: str, label: str) -> None:
    """This process must leave the GPU to its children."""
    context, seconds = multiprocessing.get_context("spawn"), []
    with tempfile.TemporaryDirectory() as cache:
        # The driver keeps a cache of its own, which would make a cold start look warm.
        os.environ.update(MIRCUDA_JAX_CACHE_DIR=cache, CUDA_CACHE_DISABLE="1")
        for _ in range(2):
            with ProcessPoolExecutor(1, context) as process:
                seconds.append(process.submit(_first_call, suite, label).result())
    print(f"{suite}, {label}: first call {seconds[0]:.1f} s cold, {seconds[1]:.1f} s warm")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("job", choices=["profile", "first-call"])
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("contenders", nargs="+", help="columns of the suite's table, such as fp8")
    arguments = parser.parse_args()
    if arguments.job == "first-call":
        for label in arguments.contenders:
            print_first_calls(arguments.suite, label)
        return
    contenders = _contenders(arguments.suite)
    if unknown := [label for label in arguments.contenders if label not in contenders]:
        parser.error(f"unknown contender {unknown[0]}: choose from {', '.join(contenders)}")
    for label in arguments.contenders:
        print_profile(label, contenders[label])


if __name__ == "__main__":
    main()
