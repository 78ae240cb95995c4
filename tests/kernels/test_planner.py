"""What holds of every plan, whichever one the cost model prefers."""

import dataclasses
import itertools
import math
import random
import time

import pytest

from mircuda_jax._planning import costs as _costs
from mircuda_jax._planning.device import H100, Device
from mircuda_jax._planning.planner import candidates, choose_plan, choose_ragged_plan
from mircuda_jax._planning.plans import BULK, SHORT, SIMT, WIDE, FewRowsPlan, HopperPlan, SplitPlan
from mircuda_jax._planning.problems import BYTES, Fusion, Problem, Side, ceil_div

KIB = 1024
MULTIPROCESSORS = [1, 2, 77, 78, 114, 132]

on_every_hopper = pytest.mark.parametrize(
    "device", [Device(90, count) for count in MULTIPROCESSORS], ids=MULTIPROCESSORS
)
plan_afresh = choose_plan.__wrapped__


def random_problem(random_):
    """Any problem that a lowering can pose, with sizes from 1 up, and often round ones."""

    def size():
        return int(2 ** random_.uniform(0, 9)) * random_.choice([1, 1, 8, 128])

    sizes = random_.choice([1, 1, 1, 3, 64, 65537]), size(), size(), size()
    type = random_.choice(["bf16", "bf16", "f16", "f32", "e4m3", "e4m3", "e4m3", "e5m2", "s8"])
    result = random_.choice(["bf16", "f16", "f32"])
    if type in ("bf16", "f16"):
        a, b = (Side(type, k_major=random_.random() < 0.6) for _ in range(2))
        return Problem(*sizes, a, b, result)

    scalings = {"f32": [], "s8": ["outer_scaled"]}.get(
        type, ["block_scaled", "block_scaled", "column_scaled", "outer_scaled"]
    )
    scaling = random_.choice(["unscaled", *scalings])
    if type == "s8" and scaling == "unscaled":
        result = "s32"
    can_be_raw = scaling in ("block_scaled", "column_scaled")
    raw_tokens = random_.choice([None, "bf16", "f32"]) if can_be_raw else None
    in_boxes = scaling == "block_scaled" and not raw_tokens and ceil_div(sizes[3], 128) % 4 == 0
    scales = {
        "raw_tokens": raw_tokens,
        "scales_in_runs": can_be_raw and sizes[1] % 4 == 0 and not in_boxes,
        "scales_in_boxes": in_boxes,
    }
    return Problem(*sizes, Side(type), Side(type), result, scaling, **scales)


def perhaps_fused(problem, random_):
    if problem.result == "s32" or random_.random() < 0.7:
        return problem
    gated, keeps = random_.random() < 0.5, random_.random() < 0.5
    tiles = () if gated else random_.choice([(), (2,), (4,), (2, 2)])
    stores = (BYTES[problem.result],) * (1 + keeps)
    fusion = Fusion(4, gated, batched=problem.batch > 1, tiles=tiles, stores=stores)
    return dataclasses.replace(problem, fusion=fusion)


def problems(count, seed=0):
    random_ = random.Random(seed)
    return [perhaps_fused(random_problem(random_), random_) for _ in range(count)]


def assert_can_run(problem, plan, device):
    context = problem, plan
    assert plan.family == "portable" or plan.shared_bytes(problem) <= 227 * KIB, context
    assert plan.stages >= 2, context
    if isinstance(plan, HopperPlan):
        assert plan.cluster_m <= min(2, device.multiprocessors), context
        assert plan.cluster_m <= ceil_div(problem.m, plan.tile_m), context
        # A weight's part of a tile is whole warps of columns, or whole panels if it is transposed.
        # Only a dense product of one 16-bit weight can do with less.
        columns, step = plan.tile_n / problem.weights, 32 if problem.b.k_major else 64
        if plan.family == "hopper" and problem.b.bytes == 2 and problem.weights == 1:
            step = 32 if problem.fusion else 16
        assert columns % step == 0, context
        # No warpgroup, and no such step of columns, lies wholly outside the result.
        assert plan.tile_m - 64 < problem.m and columns - 64 < problem.n, context
        # The sums leave a thread of two warpgroups 104 of its registers, and one of three 64.
        assert plan.tile_n // 2 <= (96 if plan.tile_m == 192 else 128), context
        assert plan.band >= 1, context
        assert problem.scales_in_runs or not plan.bulk_scales, context
        assert (problem.scales_in_boxes and plan.stages <= 4) or not plan.boxed_scales, context
    if isinstance(plan, SplitPlan):
        assert (plan.split_tiles + plan.helpers) * plan.cluster_m <= device.multiprocessors, context
        assert plan.helpers >= 1 and 1 <= plan.split_tiles <= plan.tiles(problem), context
        assert 0 < plan.pieces * plan.piece_blocks < problem.k_blocks, context
        assert plan.piece_blocks % 4 == 0 or not plan.boxed_scales, context
        assert 4 * math.prod(plan.workspace) <= 64 * 2**20, context
    if isinstance(plan, FewRowsPlan):
        assert problem.a.k_major and problem.m <= plan.tile_m, context
        assert 1 <= plan.split <= min(8, problem.k_blocks), context
        # Each resident block gives 1 KiB of the multiprocessor's shared memory to the system.
        assert plan.resident * (plan.shared_bytes(problem) + KIB) <= 228 * KIB, context
        assert problem.raw_tokens or not plan.quantizes, context


@on_every_hopper
def test_every_candidate_can_run_and_has_a_cost(device):
    for problem in problems(100, seed=device.multiprocessors):
        plans = list(candidates(problem, device))
        assert plans, problem
        for plan in plans:
            assert_can_run(problem, plan, device)
            assert 0 < _costs.microseconds(problem, plan, device) < math.inf, (problem, plan)


@on_every_hopper
def test_a_split_fits_the_device(device):
    """The blocks that share a sum form a cluster, and so must all be resident."""
    for problem in problems(100):
        plan = choose_plan(problem, device)
        assert_can_run(problem, plan, device)
        if isinstance(plan, FewRowsPlan):
            assert plan.split <= device.multiprocessors * plan.resident, (problem, plan)


@on_every_hopper
def test_the_choice_is_a_candidate_and_depends_on_nothing_else(device):
    sample = problems(30)
    chosen = {problem: plan_afresh(problem, device) for problem in sample}
    for problem in reversed(sample):
        assert plan_afresh(dataclasses.replace(problem), device) == chosen[problem]
        assert chosen[problem] in candidates(problem, device)


@on_every_hopper
def test_batch_invariance_takes_the_hopper_family(device):
    for problem in problems(100):
        plan = choose_plan(problem, device, batch_invariant=True)
        assert plan.family == "hopper", problem
        assert_can_run(problem, plan, device)


@pytest.mark.parametrize("max_sms", [*MULTIPROCESSORS, 1000])
def test_a_limit_on_multiprocessors_takes_the_hopper_family(max_sms):
    for problem in problems(100):
        plan = choose_plan(problem, H100, max_sms=max_sms)
        assert plan.family == "hopper", problem
        assert_can_run(problem, plan, Device(90, max_sms))


@pytest.mark.parametrize("capability", [80, 86, 89])
def test_older_cards_reach_each_portable_kernel(capability):
    chosen = set()
    for problem in problems(1000):
        if problem.a.bytes > 1:
            chosen.add(choose_plan(problem, Device(capability, 108)))
    assert chosen == {SHORT, BULK, WIDE, SIMT}


@pytest.mark.parametrize("device", [H100, Device(80, 108)], ids=["sm_90", "sm_80"])
def test_true_f32_stays_off_the_tensor_cores(device):
    for problem in problems(200):
        if problem.a.type == "f32":
            assert choose_plan(dataclasses.replace(problem, true_f32=True), device) == SIMT


@pytest.mark.parametrize("sizes", [(768, 768, 32768), (256, 256, 65536), (768, 3072, 16384)])
def test_a_long_sum_with_few_tiles_is_split(sizes):
    sides = Side("bf16", k_major=False), Side("bf16", k_major=False)
    assert isinstance(choose_plan(Problem(1, *sizes, *sides, "bf16"), H100), SplitPlan)


@pytest.mark.parametrize("axis", ["along_rows", "along_depth"])
@pytest.mark.parametrize("max_sms", [None, 1])
def test_ragged_plans_can_run(axis, max_sms):
    for problem in problems(100):
        problem = dataclasses.replace(problem, batch=1, fusion=None)
        plan = choose_ragged_plan(problem, 8, axis, H100, max_sms)
        assert (plan.family, plan.ragged) == ("ragged", axis)
        assert_can_run(problem, plan, H100.limited_to(max_sms))


@pytest.mark.parametrize(
    ("sizes", "k_major"),
    [
        *itertools.product([(1024, 2560, 2560), (768, 4304, 1152)], [False, True]),
        # Not K-major, tiles of 176 columns would cross lines of L2, so this shape gets 192.
        ((512, 11008, 2048), True),
    ],
)
def test_a_tile_is_as_narrow_as_fills_the_last_wave(sizes, k_major):
    problem = Problem(1, *sizes, Side("bf16"), Side("bf16", k_major), "bf16")
    plan = choose_plan(problem, H100)
    waves = ceil_div(plan.tiles(problem) * plan.cluster_m, H100.multiprocessors)
    assert sizes[0] * sizes[1] > 0.9 * waves * H100.multiprocessors * plan.tile_m * plan.tile_n


def test_planning_is_quick():
    sample = problems(200)
    start = time.thread_time()
    for problem in sample:
        plan_afresh(problem, H100)
    assert (time.thread_time() - start) / len(sample) < 0.01
