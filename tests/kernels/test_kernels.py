"""Each kernel, forced through every tiling that the planner can choose. Needs a Hopper GPU."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    BF16,
    E4M3,
    F16,
    F32,
    INT8,
    assert_rows_close,
    assert_same_bits,
    dequantized,
    f64,
    launching,
    normal,
    rounded,
    uneven,
)

import mircuda_jax as mx
from mircuda_jax import _options
from mircuda_jax._planning import planner as _planner
from mircuda_jax._planning.device import H100, Device
from mircuda_jax._planning.plans import BULK, SHORT, SIMT, WIDE, FewRowsPlan, HopperPlan, SplitPlan
from mircuda_jax._planning.problems import Problem, Side

pytestmark = pytest.mark.gpu


def run(plan, function, *args):
    """Runs a product with this plan, on memory that the same product has just filled with NaN."""
    with _options.override(plan=plan), launching(plan.family):
        jitted = jax.jit(lambda *args: function(*args))
        spoiled = jax.tree.map(lambda x: x if x.dtype == INT8 else jnp.full_like(x, np.nan), args)
        jitted(*spoiled).block_until_ready().delete()
        return jitted(*args).block_until_ready()


def case(kind, rng, m, n, k):
    """A problem, with a function, its arguments and its float64 result."""
    x, w = uneven(rng, m, k), uneven(rng, k, n)
    if kind in ("nn", "nt", "tn"):
        sides = Side("bf16", kind[0] == "n"), Side("bf16", kind[1] == "t")
        problem, expected = Problem(1, m, n, k, *sides, "bf16"), f64(x) @ f64(w)
        subscripts = {"nn": "mk,kn", "nt": "mk,nk", "tn": "km,kn"}[kind] + "->mn"
        arguments = x.T if kind == "tn" else x, w.T if kind == "nt" else w
        return problem, lambda x, w: mx.einsum(subscripts, x, w), arguments, expected
    recipe, scaling = {
        "block": (mx.Recipe(), "block_scaled"),
        "raw": (mx.Recipe(), "block_scaled"),
        "column": (mx.Recipe(weight_block=(128, 1)), "column_scaled"),
        "outer": (mx.Recipe(activation_block=(1, None), weight_block=(None, 1)), "outer_scaled"),
        "int8": (mx.Recipe(INT8, None, (1, None), (None, 1)), "outer_scaled"),
    }[kind]
    side, weight = Side("s8" if kind == "int8" else "e4m3"), mx.quantize_weight(w, recipe)
    problem = dataclasses.replace(
        Problem(1, m, n, k, side, side, "bf16", scaling),
        raw_tokens="bf16" if kind == "raw" else None,
        scales_in_runs=scaling != "outer_scaled" and m % 4 == n % 4 == 0,
    )
    expected = rounded(x, recipe.activation_block, recipe.storage) @ dequantized(weight)
    tokens = x if kind == "raw" else mx.quantize(x, recipe.activation_block, storage=recipe.storage)
    return problem, mx.dot, (tokens, weight), expected


@pytest.mark.parametrize(
    ("kind", "tile_m"),
    [
        *itertools.product(["nn", "nt", "tn", "int8"], [64, 128, 192]),
        *itertools.product(["block", "column", "outer"], [64, 128]),
    ],
)
def test_every_hopper_tile(rng, kind, tile_m):
    """Odd tile counts and ragged edges; few multiprocessors, so that each block loops."""
    problem, function, arguments, expected = case(kind, rng, 840, 680, 1168)
    plans = [plan for plan in _planner.hopper_plans(problem, H100) if plan.tile_m == tile_m]
    # Each width with one cluster shape, in rotation.
    widths = sorted({plan.tile_n for plan in plans})
    for turn, width in enumerate(widths):
        choices = [plan for plan in plans if plan.tile_n == width]
        plan = dataclasses.replace(choices[turn % len(choices)], band=2)
        with mx.options(max_sms=6):
            assert_rows_close(run(plan, function, *arguments), expected)
    assert widths


@pytest.mark.parametrize("kind", ["block", "column"])
@pytest.mark.parametrize(("m", "n"), [(844, 684), (100, 36)])
def test_scales_that_tma_loads_give_the_same_bits(rng, kind, m, n):
    """The last tiles overhang the scales."""
    _, function, arguments, expected = case(kind, rng, m, n, 1168)
    plan = HopperPlan(128, 256, 4, cluster_m=2, store_buffers=1)
    with mx.options(max_sms=4):
        in_bulk = run(dataclasses.replace(plan, bulk_scales=True), function, *arguments)
        assert_same_bits(in_bulk, run(plan, function, *arguments))
    assert_rows_close(in_bulk, expected)


@pytest.mark.parametrize(("m", "n", "k"), [(841, 684, 1536), (67, 300, 512), (333, 200, 912)])
@pytest.mark.parametrize(("tile_n", "stages"), [(160, 4), (192, 3), (224, 4), (256, 4)])
def test_scales_in_boxes_give_the_same_bits(rng, m, n, k, tile_n, stages):
    _, function, arguments, expected = case("block", rng, m, n, k)
    plan = HopperPlan(128, tile_n, stages, cluster_m=1 + (m > 128))
    boxed = dataclasses.replace(plan, boxed_scales=True)
    with mx.options(max_sms=4):
        result = run(boxed, function, *arguments)
        assert_same_bits(result, run(plan, function, *arguments))
    assert_rows_close(result, expected)
    if k > 1024:
        assert_rows_close(run(SplitPlan.of(boxed, 5, 3, 2, 4), function, *arguments), expected)


@pytest.mark.parametrize("kind", ["nn", "nt", "tn", "block", "column", "outer", "int8"])
def test_every_split_tile(rng, kind):
    """With whole tiles first or none, helpers that take several turns or none, and moved tiles."""
    problem, function, arguments, expected = case(kind, rng, 840, 680, 1424)
    plans = list(_planner.hopper_plans(problem, H100))
    for turn, tile in enumerate(_planner.SPLIT_TILES, len(kind)):
        plan = [plan for plan in plans if (plan.tile_m, plan.tile_n) == tile][turn % 2]
        plan = dataclasses.replace(plan, band=2)
        everything = min(plan.tiles(problem), 32)
        for numbers in (5, 2, 1, 3), (everything, 31, 2, 5), (1, 7, 5, 1):
            assert_rows_close(run(SplitPlan.of(plan, *numbers), function, *arguments), expected)


@pytest.mark.parametrize(("dtype", "n"), [(BF16, 331), (F32, 328), (F16, 40)])
def test_a_split_batch_with_other_results(rng, dtype, n):
    x, w = uneven(rng, 3, 270, 1000, dtype=dtype), uneven(rng, 3, 1000, n, dtype=dtype)
    plan = SplitPlan.of(HopperPlan(128, 128, 4, cluster_m=2, head_start=2), 5, 4, 2, 3)
    assert_rows_close(run(plan, mx.matmul, x, w), f64(x) @ f64(w))


def test_a_device_too_small_for_a_split_takes_whole_tiles(rng):
    _, function, arguments, _ = case("nn", rng, 840, 680, 1168)
    plan = HopperPlan(128, 128, 4, cluster_m=2)
    with mx.options(max_sms=6):
        whole = run(plan, function, *arguments)
        assert_same_bits(run(SplitPlan.of(plan, 5, 2, 1, 3), function, *arguments), whole)


@pytest.mark.parametrize("kind", ["nn", "block", "int8"])
@pytest.mark.parametrize("m", [1, 27, 100])
def test_fewer_rows_than_a_hopper_tile(rng, kind, m):
    _, function, arguments, expected = case(kind, rng, m, 328, 1168)
    assert_rows_close(run(HopperPlan(128, 128, 4), function, *arguments), expected)


@pytest.mark.parametrize("kind", ["nn", "nt", "block", "raw", "column", "outer", "int8"])
@pytest.mark.parametrize("m", [1, 13, 27, 50, 100])
def test_every_few_rows_tile(rng, kind, m):
    problem, function, arguments, expected = case(kind, rng, m, 328, 3344)
    plans = list(_planner.few_rows_plans(problem, H100))
    for plan in plans[m % 3 :: 3]:
        assert_rows_close(run(dataclasses.replace(plan, stages=4), function, *arguments), expected)
    assert plans


def test_quantizing_inside_the_kernel_gives_the_same_bits(rng):
    x, q = uneven(rng, 16, 1024), mx.quantize_weight(uneven(rng, 1024, 256))
    inside = run(FewRowsPlan(16, 64, 4, split=2, quantizes=True), mx.dot, x, q)
    assert_same_bits(inside, run(FewRowsPlan(16, 64, 4, split=2), mx.dot, mx.quantize(x), q))


@pytest.mark.parametrize("plan", [SHORT, BULK, WIDE, SIMT], ids=lambda plan: plan.name)
@pytest.mark.parametrize(
    ("dtype", "subscripts", "result"),
    [(BF16, "bmk,bkn->bmn", BF16), (F16, "bmk,bnk->bmn", F32), (F32, "bmk,bkn->bmn", F32)],
)
def test_portable_kernels(rng, plan, dtype, subscripts, result):
    sizes = dict(b=3, m=1101, n=203, k=331)
    x, w = (normal(rng, *map(sizes.get, axes), dtype=dtype) for axes in subscripts[:7].split(","))
    with _options.override(device=Device(80, 108)):
        y = run(plan, lambda x, w: mx.einsum(subscripts, x, w, preferred_element_type=result), x, w)
    assert_rows_close(y, np.einsum(subscripts, f64(x), f64(w), optimize=True))


@pytest.mark.parametrize("m", [5, 200])
@pytest.mark.parametrize("recipe", [None, "fp8"])
def test_what_an_ampere_card_would_run(rng, m, recipe):
    x, w, g = normal(rng, m, 1024), normal(rng, 1024, 520), normal(rng, m, 520)
    with _options.override(device=Device(80, 108)), launching("portable"):
        y, pull_back = jax.vjp(lambda x, w: mx.dot(x, w, recipe=recipe), x, w)
        results = jax.block_until_ready((y, *pull_back(g)))
    expected = f64(x) @ f64(w), f64(g) @ f64(w).T, f64(x).T @ f64(g)
    for actual, wanted in zip(results, expected, strict=True):
        assert_rows_close(actual, wanted, 0.1 if recipe else None)


@pytest.mark.parametrize("max_sms", [1, 2, 77, 78, 114, 132, 1000])
def test_any_number_of_multiprocessors(rng, max_sms):
    """With one, the cluster of two cannot be scheduled and the runtime falls back to a smaller."""
    x, w = normal(rng, 2048, 512), normal(rng, 512, 2048)
    expected = mx.dot(x, w)
    with mx.options(max_sms=max_sms):
        assert_same_bits(mx.dot(x, w), expected)
        assert_same_bits(run(HopperPlan(128, 256, 4, cluster_m=2), mx.dot, x, w), expected)


@pytest.mark.parametrize("kind", ["nn", "tn", "column"])
@pytest.mark.parametrize("cluster", [4, 8])
def test_other_clusters(rng, kind, cluster):
    _, function, arguments, expected = case(kind, rng, 840, 680, 1168)
    plan = HopperPlan(128, 128, 4, cluster)
    assert_rows_close(run(plan, function, *arguments), expected)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (HopperPlan(128, 128, 4, cluster_m=16), "1 to 8 blocks"),
        (HopperPlan(128, 256, 8), "bytes of shared memory"),
        (HopperPlan(128, 72, 4), "NVRTC_ERROR_COMPILATION"),
        (FewRowsPlan(64, 64, 4, split=8), "a block of K for each split"),
        (SplitPlan.of(HopperPlan(64, 64, 8), 1, 1, 1, 1), "the split does not fit"),
    ],
)
def test_impossible_plans_are_refused(rng, plan, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        run(plan, mx.dot, normal(rng, 64, 64), normal(rng, 64, 64))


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
