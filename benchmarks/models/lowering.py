"""The CPU time to trace a decoder of unrolled layers and lower it for CUDA, which needs no GPU."""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

import mircuda_jax as mx
from benchmarks.models import races, transformers

STEPS: dict[str, Callable[[Any], Any]] = {
    "loss": lambda loss: loss,
    "accelerate(loss)": mx.accelerate,
    "grad(loss)": jax.grad,
    "fuse(grad(accelerate(loss)))": lambda loss: mx.fuse(jax.grad(mx.accelerate(loss))),
    "the same in FP8": lambda loss: mx.fuse(jax.grad(mx.accelerate(loss, recipe="fp8"))),
}


def seconds_to_lower(step: Callable[[Any], Any], layers: int) -> float:
    config = dataclasses.replace(races.CONFIGS["decoder-2048"], layers=1, attention="xla")
    (layer,), *others = jax.eval_shape(lambda: transformers.decoder_arguments(config))
    jitted = jax.jit(step(functools.partial(transformers.decoder_loss, config)))
    start = time.process_time()
    jitted.trace([layer] * layers, *others).lower(lowering_platforms=("cuda",))
    return time.process_time() - start


def run(depths: Sequence[int]) -> None:
    """A model of two layers goes first, so that no figure includes what happens only once."""
    print(f"| Step | {' | '.join(f'{depth} layers' for depth in depths)} |")
    print("|---" * (1 + len(depths)) + "|")
    for name, step in STEPS.items():
        _, *seconds = (seconds_to_lower(step, layers) for layers in (2, *depths))
        print(f"| {name} | {' | '.join(f'{x:.2f} s' for x in seconds)} |", flush=True)
