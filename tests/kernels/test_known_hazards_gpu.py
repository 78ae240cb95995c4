"""Inputs on which other libraries' kernels have gone wrong. Needs a Hopper GPU."""

import functools
import math
import re
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    GRAPHS,
    alone,
    assert_rows_close,
    assert_same_bits,
    f64,
    launching,
    normal,
)
from support.ragged import assert_all_close, expected_step, spans, step

import mircuda_jax as mx
from mircuda_jax import _options
from mircuda_jax._planning import planner as _planner
from mircuda_jax._planning.device import H100, Device
from mircuda_jax._planning.plans import Problem, Side

pytestmark = pytest.mark.gpu
some_recipes = pytest.mark.parametrize("recipe", [None, "fp8"])


def signs(rng, *shape):
    """-1, 0 and 1, which every recipe keeps exactly."""
    return rng.integers(-1, 2, shape, np.int8)


@some_recipes
@pytest.mark.parametrize(("k", "n", "tokens"), [(1536, 256, 2048), (512, 1024, 147456)])
def test_weight_gradients_of_few_tiles_and_many_tokens(rng, recipe, k, n, tokens):
    x, g = signs(rng, tokens, k), signs(rng, tokens, n)

    @jax.jit
    def weight_gradient(x, g):
        product = functools.partial(mx.dot, x.astype(BF16), recipe=recipe)
        return jax.vjp(product, jnp.ones((k, n), BF16))[1](g.astype(BF16))[0]

    # Such sums are exact in f32. The stride leaves no tile of 64 rows unchecked.
    rows = slice(k - 1, None, -7)
    expected = x[:, rows].astype(np.float32).T @ g.astype(np.float32)
    assert_rows_close(np.asarray(weight_gradient(x, g))[rows], expected)


@some_recipes
def test_the_weight_gradient_of_wide_experts(rng, recipe):
    sizes = [700, 0, 129, 1219]
    x, w, g = normal(rng, 2048, 2048), normal(rng, 4, 2048, 768), normal(rng, 2048, 768)
    results = step(recipe=recipe)(x, w, g, np.array(sizes, np.int32))
    assert_all_close(results, expected_step(x, w, g, spans(sizes, 2048), recipe))


@pytest.mark.parametrize("tile", [(128, 256, 2), (128, 96, 1), (64, 128, 2)], ids=str)
def test_tiles_that_span_blocks_take_each_blocks_scale(tile):
    problem = Problem(1, 256, 256, 128, Side("e4m3"), Side("e4m3"), "bf16", "block_scaled")
    plans = _planner.hopper_plans(problem, H100)
    (plan,) = (plan for plan in plans if (plan.tile_m, plan.tile_n, plan.cluster_m) == tile)
    a = mx.QuantizedArray(jnp.ones((256, 128), E4M3), jnp.array([[2.0], [4.0]]), (128, 128))
    b = mx.QuantizedArray(jnp.ones((256, 128), E4M3), jnp.array([[1.0], [2.0]]), (128, 128))
    with _options.override(plan=plan), launching("hopper"):
        y = f64(mx.dot(a, b.T))
    np.testing.assert_array_equal(y, np.kron([[256, 512], [512, 1024]], np.ones((128, 128))))


@pytest.mark.parametrize("multiprocessors", [1, 2, 77, 78, 114, 132])
def test_a_plan_for_another_number_of_multiprocessors(rng, multiprocessors):
    x, w = (signs(rng, 2048, 2048).astype(np.float32) for _ in range(2))
    with _options.override(device=Device(90, multiprocessors)):
        y = mx.dot(x.astype(BF16), w.astype(BF16), preferred_element_type=F32)
    np.testing.assert_array_equal(y, x @ w)


def grids(folder):
    """How many blocks each kernel in a profile was launched with."""
    (trace,) = folder.rglob("*.xplane.pb")
    details = [
        str(dict(event.stats).get("kernel_details"))
        for plane in jax.profiler.ProfileData.from_file(str(trace)).planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
        if "mircuda" in event.name
    ]
    found = (re.search(r"grid:(\d+),(\d+),(\d+)", text) for text in details)
    return [math.prod(map(int, grid.groups())) for grid in found if grid]


@alone
@pytest.mark.parametrize("max_sms", [1, 77])
def test_the_grid_stays_within_max_sms(tmp_path, max_sms):
    x, experts = jnp.ones((2048, 2048), BF16), jnp.ones((2, 2048, 2048), BF16)

    @functools.partial(jax.jit, compiler_options={"xla_gpu_enable_command_buffer": ""})
    def both(x, experts):
        return mx.dot(x, x), mx.ragged_dot(x, experts, [1000, 1048])

    with mx.options(max_sms=max_sms):
        jax.block_until_ready(both(x, experts))
        with jax.profiler.trace(str(tmp_path)):
            jax.block_until_ready(both(x, experts))
    found = grids(tmp_path)
    assert len(found) == 2 and max(found) <= max_sms


def test_kernels_that_are_first_used_inside_a_cuda_graph(rng):
    """The types are unusual, so that no earlier test has loaded these kernels."""
    arguments = [normal(rng, *shape, dtype=F16) for shape in [(600, 256), (4, 256, 384)]]
    arguments.append(jnp.array([130, 0, 7, 400]))

    def program(x, w, sizes):
        tokens = mx.quantize(x, storage=E5M2)
        y, pull_back = jax.vjp(lambda w: mx.ragged_dot(tokens, w, sizes), w)
        return y, *pull_back(y)

    graphed = jax.jit(program, compiler_options=GRAPHS)
    with launching("captured"):
        runs = jax.block_until_ready([graphed(*arguments) for _ in range(3)])
    plain = jax.jit(program, compiler_options={"xla_gpu_enable_command_buffer": ""})(*arguments)
    assert all(np.isfinite(f64(result)).all() and f64(result).any() for result in plain)
    for results in runs:
        jax.tree.map(assert_same_bits, results, plain)


@alone
def test_ragged_time_follows_the_live_rows():
    x, w = jnp.ones((65536, 8192), BF16), jnp.ones((8, 8192, 2048), BF16)
    product = jax.jit(mx.ragged_dot)

    def seconds(rows):
        sizes, times = jnp.full(8, rows // 8, np.int32), []
        for _ in range(10):
            start = time.perf_counter()
            product(x, w, sizes).block_until_ready()
            times.append(time.perf_counter() - start)
        return min(times)

    assert seconds(512) < seconds(65536) / 2
