"""Whole models against plain JAX. `python -m benchmarks` runs the races of Llama's blocks.

`no-harm` times unmodified models with and without `accelerate`, and `loss` times
`linear_cross_entropy` against Optax. `profile` lists where a contender's time goes. `first-call`
times compilation in new processes, with the kernel cache empty, then full.
"""

import argparse
import collections
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax

from benchmarks.harness.clock import Thunk
from benchmarks.models.races import SUITES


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
    jobs = parser.add_subparsers(dest="job", required=True)
    for name in "profile", "first-call":
        job = jobs.add_parser(name)
        job.add_argument("suite", choices=SUITES)
        job.add_argument("contenders", nargs="+", help="columns of the suite's table, such as fp8")
    of_models, of_loss = jobs.add_parser("no-harm"), jobs.add_parser("loss")
    of_models.add_argument("models", nargs="*", help="by default all")
    of_loss.add_argument("--chunks", type=int, nargs="+", default=[], help="other sizes, in tokens")
    for job in of_models, of_loss:
        job.add_argument("--tiny", action="store_true", help="at sizes that only show that it runs")
        job.add_argument("--profile", action="store_true", help="also list each side's kernels")
    arguments = parser.parse_args()
    if arguments.job == "loss":
        from benchmarks.models import loss  # which needs Optax

        thunks = loss.run(arguments.chunks, arguments.tiny)
        for label in thunks if arguments.profile else ():
            print_profile(label, thunks[label])
        return
    if arguments.job == "no-harm":
        from benchmarks.models import no_harm  # which needs Flax and Equinox

        if unknown := [name for name in arguments.models if name not in no_harm.MODELS]:
            parser.error(f"unknown model {unknown[0]}: choose from {', '.join(no_harm.MODELS)}")
        thunks = no_harm.run(arguments.models or list(no_harm.MODELS), arguments.tiny)
        for label in thunks if arguments.profile else ():
            print_profile(label, thunks[label])
        return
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
