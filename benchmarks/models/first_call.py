"""Times a step's first call in new processes, with the kernel cache empty and then full."""

import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import jax

from benchmarks.harness.clock import Thunk
from benchmarks.models import races


def fresh_thunk(name: str, label: str) -> Thunk:
    """A contender that is not yet compiled, on arguments that are ready."""
    config = races.config_of(name)
    contenders = races.contenders(name, config)
    if label not in contenders:
        sys.exit(f"unknown contender {label}: choose from {', '.join(contenders)}")
    arguments = jax.block_until_ready(races.arguments_of(name, config))
    return races.thunk_of(contenders[label], contenders[label].jitted(), arguments)


def _first_call(name: str, label: str) -> float:
    thunk = fresh_thunk(name, label)
    start = time.perf_counter()
    jax.block_until_ready(thunk())
    return time.perf_counter() - start


def print_first_calls(name: str, label: str) -> None:
    """This process must leave the GPU to its children."""
    context, seconds = multiprocessing.get_context("spawn"), []
    with tempfile.TemporaryDirectory() as cache:
        # The driver keeps a cache of its own, which would make a cold start look warm.
        os.environ.update(MIRCUDA_JAX_CACHE_DIR=cache, CUDA_CACHE_DISABLE="1")
        for _ in range(2):
            with ProcessPoolExecutor(1, context) as process:
                seconds.append(process.submit(_first_call, name, label).result())
    print(f"{name}, {label}: first call {seconds[0]:.1f} s cold, {seconds[1]:.1f} s warm")
