"""Products whose weights are decoded in registers: four bits, and the weight-only recipes.

As a program, this times the plans that the planner ranks first, beside its estimates.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mircuda_jax as mx
from benchmarks.harness import peers
from benchmarks.harness.clock import Thunk, race
from benchmarks.harness.contenders import Race, jitted, normal
from benchmarks.products import shapes
from benchmarks.products.ragged import routing
from mircuda_jax import _options
from mircuda_jax._cuda.compiling import compiling_together
from mircuda_jax._planning.packed import packed_microseconds, packed_plans
from mircuda_jax._planning.plans import PackedPlan
from mircuda_jax._planning.problems import Packing, Problem, Side


@functools.cache
def _weight(recipe: str, *shape: int) -> Any:
    """Random leaves, since quantizing would take longer than the race."""
    like = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    rng = np.random.default_rng(0)

    def leaf(x: Any) -> jax.Array:
        if x.dtype == np.uint32:
            return jnp.asarray(rng.integers(0, 2**32, x.shape, np.uint32))
        if x.dtype == np.uint8:  # zero points, or powers of two
            return jnp.full(x.shape, 8 if recipe == "int4" else 120, np.uint8)
        if x.size == np.prod(shape):  # of 8 bits, and never NaN
            return jnp.asarray((rng.integers(0, 256, x.shape, np.uint8) & 0xF7).view(x.dtype))
        return jnp.full(x.shape, 2.0**-6, x.dtype)

    return jax.tree.map(leaf, jax.eval_shape(lambda w: mx.quantize_weight(w, recipe), like))


@functools.cache
def _read_floor(recipe: str, n: int, k: int) -> Thunk:
    """XLA's sum of as many bytes as the weight has."""
    size = sum(x.nbytes for x in jax.tree.leaves(_weight(recipe, k, n)))
    return jitted(jnp.sum, jnp.ones(size // 4, jnp.float32))


def _ours(recipe: str, m: int, n: int, k: int) -> Thunk:
    return jitted(mx.dot, normal(m, k), _weight(recipe, k, n))


def int4(m: int, n: int, k: int) -> Race:
    """The speed-up is over PyTorch's own int4 product and cuBLAS in bf16."""
    rivals = {**peers.int4(m, n, k), **peers.bf16(m, n, k)}
    floor = {"read floor": _read_floor("int4", n, k)}
    return Race({"int4": _ours("int4", m, n, k)}, rivals, floor)


def against_floor(recipes: tuple[str, ...], m: int, n: int, k: int) -> Race:
    """The floor is that of the first recipe."""
    ours = {recipe: _ours(recipe, m, n, k) for recipe in recipes}
    return Race(ours, {"read floor": _read_floor(recipes[0], n, k)})


def large(m: int, n: int, k: int) -> Race:
    """`int4_fp8` quantizes its tokens, unless they come ready as the peers' do."""
    ours = {recipe: _ours(recipe, m, n, k) for recipe in ("int4", "mxfp4", "int4_fp8")}
    ready = mx.quantize(normal(m, k), (1, None))
    ours["int4_fp8, tokens ready"] = jitted(mx.dot, ready, _weight("int4_fp8", k, n))
    rivals = peers.bf16(m, n, k) or {"jnp.dot": jitted(jnp.dot, normal(m, k), normal(k, n))}
    return Race(ours, rivals)


def experts(groups: int, m: int, n: int, k: int) -> Race:
    x, sizes = normal(m, k), jnp.asarray(routing(groups, m))
    ours = jitted(mx.ragged_dot, x, _weight("mxfp4", groups, k, n), sizes)
    return Race({"mxfp4": ours}, {"bf16": jitted(mx.ragged_dot, x, normal(groups, k, n), sizes)})


SUITES: dict[str, Any] = {
    "int4-decode": (int4, shapes.PACKED_DECODE),
    "int4-batch": (int4, shapes.PACKED_BATCH),
    "fp4-decode": (functools.partial(against_floor, ("mxfp4", "nvfp4")), shapes.PACKED_DECODE),
    "8-bit-weights-decode": (
        functools.partial(against_floor, ("int8_weights", "fp8_weights")),
        shapes.PACKED_DECODE,
    ),
    "4-bit-large": (large, shapes.PACKED_LARGE),
    "4-bit-experts": (experts, shapes.PACKED_EXPERTS),
}

_PLANS_TIMED = 6


def _best_plans(m: int, n: int, k: int) -> list[tuple[PackedPlan, float]]:
    """For int4, each with its estimate."""
    device, side = _options.current().target(), Side("bf16")
    problem = Problem(1, m, n, k, side, side, "bf16", packing=Packing("u4", "bf16", 128, True))
    plans = [
        *packed_plans(problem, device, "few_rows"),
        *packed_plans(problem, device, "persistent"),
    ]
    estimates = [(x, packed_microseconds(problem, x, device)) for x in plans]
    return sorted(estimates, key=lambda pair: pair[1])[:_PLANS_TIMED]


def main() -> None:
    thunks = {}
    with compiling_together(_options.current().target()):
        for m, n, k in shapes.with_rows([16, 128], shapes.PACKED):
            arguments = normal(m, k), _weight("int4", k, n)
            for plan, estimate in _best_plans(m, n, k):
                with _options.override(plan=plan):
                    program = jax.jit(lambda x, w: mx.dot(x, w)).lower(*arguments).compile()
                label = f"{m}x{n}x{k}, {plan}, {plan.resident} resident, estimated {estimate:.1f}"
                thunks[label] = functools.partial(program, *arguments)
    for label, time in race(thunks, rounds=7).items():
        print(f"{time:6.1f} us  {label}")


if __name__ == "__main__":
    main()
