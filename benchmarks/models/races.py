"""Llama-3-8B's blocks against plain JAX, as suites of `python -m benchmarks`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import mircuda_jax as mx
from benchmarks.harness.clock import Thunk
from benchmarks.harness.contenders import Race, jitted, normal
from benchmarks.models import llama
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
