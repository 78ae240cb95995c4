"""`linear_cross_entropy` and both gradients against Optax on f32 logits, by the wall clock.

Operands are bf16. With `reduction="none"`, each token's loss has a weight of its own. Ours is also
compared with Optax for its error, so that a wrong result cannot win.
"""

import functools
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import optax

import mircuda_jax as mx
from benchmarks.harness import wall_clock
from benchmarks.harness.clock import Thunk
from mircuda_jax._loss import chunks

ROUNDS = 5


class Shape(NamedTuple):
    """If `is_tied`, the weight is a table `[V, K]`."""

    tokens: int
    width: int
    vocabulary: int
    is_tied: bool


SHAPES = Shape(8192, 4096, 128256, False), Shape(8192, 2048, 256000, True)
TINY = (Shape(128, 64, 256, True),)


def _arguments(shape: Shape) -> list[jax.Array]:
    keys = jax.random.split(jax.random.key(0), 4)
    x = jax.random.normal(keys[0], (shape.tokens, shape.width), jnp.bfloat16)
    sides = (shape.vocabulary, shape.width) if shape.is_tied else (shape.width, shape.vocabulary)
    w = jax.random.normal(keys[1], sides, jnp.bfloat16) * shape.width**-0.5
    labels = jax.random.randint(keys[2], (shape.tokens,), 0, shape.vocabulary)
    return [x, w, labels, jax.random.uniform(keys[3], (shape.tokens,))]


def _optax(x: jax.Array, w: jax.Array, labels: jax.Array, reduction: str) -> jax.Array:
    losses = optax.softmax_cross_entropy_with_integer_labels((x @ w).astype(jnp.float32), labels)
    return losses.mean() if reduction == "mean" else losses


def _lower(function: Any, shape: Shape, reduction: str, chunk: int | None = None) -> Any:
    def loss(x: jax.Array, w: jax.Array, labels: jax.Array, weights: jax.Array) -> jax.Array:
        losses = function(x, w.T if shape.is_tied else w, labels, reduction=reduction)
        return losses if reduction == "mean" else (losses * weights).sum()

    chunk_tokens = chunks.chunk_tokens if chunk is None else lambda *_: chunk
    with mock.patch.object(chunks, "chunk_tokens", chunk_tokens):
        jax.clear_caches()  # the chunk's size is no part of `jit`'s key
        types = jax.eval_shape(functools.partial(_arguments, shape))
        return jax.jit(jax.value_and_grad(loss, (0, 1))).lower(*types)


@jax.jit
def difference(ours: Any, theirs: Any) -> jax.Array:
    """The largest relative difference among the loss and its gradients."""

    def relative(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        return jnp.sqrt(((a - b) ** 2).sum() / (b**2).sum())

    return jnp.stack(jax.tree.leaves(jax.tree.map(relative, ours, theirs))).max()


def run(chunk_sizes: Sequence[int], tiny: bool) -> dict[str, Thunk]:
    """Prints the table, and returns every contender."""
    shapes, lowered, contenders = TINY if tiny else SHAPES, {}, {}
    with mx.options(fallback="error"):
        for shape in shapes:
            for reduction in "mean", "none":
                sides = lowered[shape, reduction] = {"Optax": _lower(_optax, shape, reduction)}
                for chunk in None, *chunk_sizes:
                    name = f"chunks of {chunk}" if chunk else "ours"
                    sides[name] = _lower(mx.linear_cross_entropy, shape, reduction, chunk)

    def compile_all(names: Sequence[Any]) -> None:
        for case, name in names:
            lowered[case][name] = lowered[case][name].compile()

    # XLA tunes Optax's products on the GPU, so those compile in turn, and nothing runs meanwhile.
    theirs = [(case, "Optax") for case in lowered]
    ours = [[(case, name)] for case in lowered for name in lowered[case] if name != "Optax"]
    with ThreadPoolExecutor(1 + len(ours)) as threads:
        list(threads.map(compile_all, [theirs, *ours]))

    print(f"{jax.devices()[0].device_kind}\n")
    print("| Shape | Reduction | Contender | ms | speed-up | temporaries | share | difference |")
    print("| --- " * 8 + "|")
    arguments = {shape: jax.jit(_arguments, static_argnums=0)(shape) for shape in shapes}
    for (shape, reduction), sides in lowered.items():
        thunks = [functools.partial(side, *arguments[shape]) for side in sides.values()]
        times = wall_clock.race(thunks, ROUNDS, from_rest=True)
        memory = [side.memory_analysis().temp_size_in_bytes for side in sides.values()]
        sizes = "x".join(map(str, shape[:3])) + (", tied" if shape.is_tied else "")
        for name, thunk, seconds, size in zip(sides, thunks, times, memory, strict=True):
            speedup = statistics.median(a / b for a, b in zip(times[0], seconds, strict=True))
            print(
                f"| {sizes} | {reduction} | {name} | {statistics.median(seconds) * 1e3:.2f}"
                f" | {speedup:.3f} | {size >> 20} MiB | {size / memory[0]:.3f}"
                f" | {float(difference(thunk(), thunks[0]())):.4f} |",
                flush=True,
            )
            contenders[f"{sizes}, {reduction}, {name}"] = thunk
    return contenders
