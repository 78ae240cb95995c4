"""`moe` against the same layer written by hand, on `lax.ragged_dot` and on `mx.ragged_dot`.

Operands are bf16. Times are the GPU's busy time on a cold L2, and memory is the temporaries that
XLA plans. Each result is compared with the first contender's, so that a wrong one cannot win.
"""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import mircuda_jax as mx
from benchmarks.harness import clock, wall_clock
from benchmarks.harness.clock import Thunk
from benchmarks.models.loss import difference

ROUNDS = 7
MOST_EXPERTS_IN_XLA = 16  # `lax.ragged_dot` multiplies every row by every expert


class Case(NamedTuple):
    """The `work` is `forward`, `gradients`, or a training `step` of two layers with routers."""

    work: str
    tokens: int
    width: int
    hidden: int
    experts: int
    top: int


CASES = {
    "decode": Case("forward", 16, 2048, 768, 128, 8),
    "forward": Case("forward", 16384, 2048, 768, 128, 8),
    "gradients": Case("gradients", 16384, 2048, 768, 128, 8),
    "narrow": Case("gradients", 24576, 1536, 256, 128, 8),
    "wide": Case("gradients", 8192, 4096, 14336, 8, 2),
    "step": Case("step", 8192, 2048, 1024, 16, 4),
}


def by_hand(ragged_dot: Any, x: Any, gate: Any, up: Any, down: Any, chosen: Any, p: Any) -> Any:
    order = jnp.argsort(chosen.ravel())
    sizes, rows = jnp.bincount(chosen.ravel(), length=len(up)), x[order // chosen.shape[1]]
    h = jax.nn.silu(ragged_dot(rows, gate, sizes)) * ragged_dot(rows, up, sizes)
    y = ragged_dot(h, down, sizes).at[jnp.argsort(order)].get(unique_indices=True)
    return (y.reshape(*chosen.shape, -1) * p[..., None]).sum(1).astype(x.dtype)


LAYERS: dict[str, Callable[..., jax.Array]] = {
    "by hand, mx.ragged_dot": functools.partial(by_hand, mx.ragged_dot),
    "by hand, lax.ragged_dot": functools.partial(by_hand, lax.ragged_dot),
    "moe": mx.moe,
    "moe, fp8": functools.partial(mx.moe, recipe="fp8"),
}


def _route(x: jax.Array, router: jax.Array, top: int) -> tuple[jax.Array, jax.Array]:
    scores, chosen = lax.top_k(jnp.dot(x, router, preferred_element_type=jnp.float32), top)
    return chosen, jax.nn.softmax(scores)


def arguments(case: Case) -> tuple[Any, ...]:
    """The tokens, a gradient, each layer's router and matrices, and the first one's routes."""
    keys = iter(jax.random.split(jax.random.key(0, impl="rbg"), 10))

    def matrix(*shape: int) -> jax.Array:
        return jax.random.normal(next(keys), shape, jnp.bfloat16) * shape[-2] ** -0.5

    _, tokens, width, hidden, count, top = case
    shapes = (width, count), (count, width, hidden), (count, width, hidden), (count, hidden, width)
    layers = [[matrix(*shape) for shape in shapes] for _ in range(2 if case.work == "step" else 1)]
    x, dy = (jax.random.normal(next(keys), (tokens, width), jnp.bfloat16) for _ in range(2))
    return x, dy, layers, _route(x, layers[0][0], top)


def work(case: Case, layer: Any, x: jax.Array, dy: jax.Array, layers: Any, routes: Any) -> Any:
    def alone(x: jax.Array, matrices: Sequence[jax.Array], p: jax.Array) -> Any:
        return layer(x, *matrices, routes[0], p)

    def loss(layers: Any) -> jax.Array:
        y = x
        for router, *matrices in layers:
            y += layer(y, *matrices, *_route(y, router, case.top))
        return ((y - dy).astype(jnp.float32) ** 2).mean()

    if case.work == "forward":
        return alone(x, layers[0][1:], routes[1])
    if case.work == "gradients":
        y, pull_back = jax.vjp(alone, x, layers[0][1:], routes[1])
        return y, pull_back(dy)
    value, gradients = jax.value_and_grad(loss)(layers)
    return value, jax.tree.map(lambda w, g: w - g, layers, gradients)


def _lowered(case: Case) -> dict[str, Any]:
    types = jax.eval_shape(functools.partial(arguments, case))
    names = [x for x in LAYERS if "lax" not in x or case.experts <= MOST_EXPERTS_IN_XLA]
    return {x: jax.jit(functools.partial(work, case, LAYERS[x])).lower(*types) for x in names}


def _microseconds(thunks: dict[str, Thunk]) -> dict[str, float]:
    if jax.default_backend() == "gpu":
        return clock.race(thunks, ROUNDS)
    times = wall_clock.race([*thunks.values()], 1, from_rest=True)
    return {name: seconds[0] * 1e6 for name, seconds in zip(thunks, times, strict=True)}


def run(names: Sequence[str], tiny: bool) -> dict[str, Thunk]:
    """Prints the table, and returns the last case's contenders."""
    cases = [Case(CASES[x].work, 32, 64, 32, 4, 2) if tiny else CASES[x] for x in names]
    with mx.options(fallback="error"):
        lowered = list(map(_lowered, cases))
    with ThreadPoolExecutor(16) as threads:
        jobs = [{name: threads.submit(x.compile) for name, x in each.items()} for each in lowered]

    print(f"{jax.devices()[0].device_kind}\n")
    print("| Work | Shape | Contender | us | speed-up | temporaries | difference |")
    print("| --- " * 7 + "|")
    thunks: dict[str, Thunk] = {}
    for case, sides in zip(cases, jobs, strict=True):
        given = jax.jit(arguments, static_argnums=0)(case)
        thunks = {name: functools.partial(job.result(), *given) for name, job in sides.items()}
        times, first = _microseconds(thunks), next(iter(thunks))
        for name, thunk in thunks.items():
            size = sides[name].result().memory_analysis().temp_size_in_bytes
            print(
                f"| {case.work} | {'x'.join(map(str, case[1:]))} | {name} | {times[name]:.0f}"
                f" | {times[first] / times[name]:.2f} | {size >> 20} MiB"
                f" | {float(difference(thunk(), thunks[first]())):.4f} |",
                flush=True,
            )
    return thunks
