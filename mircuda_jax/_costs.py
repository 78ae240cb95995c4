"""How long a plan takes on a Hopper GPU, starting from a cold L2.

A kernel is bound by the slowest of a few resources, and `_bound` blends them. The rates were fitted
to an H100's timings of the candidate plans of about 70 problems. They are effective rates, not the
hardware's own: only the order of the plans matters.
"""

import dataclasses
import math
from typing import Any

from mircuda_jax._device import Device
from mircuda_jax._plans import (
    ALIGNMENT,
    BLOCK_BYTES,
    BYTES,
    FewRowsPlan,
    HopperPlan,
    Plan,
    PortablePlan,
    Problem,
    ceil_div,
)


@dataclasses.dataclass(frozen=True)
class Rates:
    """Microseconds. A block is 128 bytes of K; a full tile is 128 x 256."""

    launch: float = 2.5
    cluster: float = 0.35  # to start a cluster that shares loads
    split: float = 0.2  # for a cluster that splits K to add its sums
    dram_per_mb: float = 0.36
    l2_per_mb: float = 0.0028  # reads from L2 draw power, which the clock then lacks
    load_per_mb: float = 7.5  # into one multiprocessor
    straddling_line: float = 0.0026  # more, for TMA to fetch a line that starts inside a sector
    tile_block: float = 0.565  # the tensor cores' time for one block of a full tile
    shared_per_row: float = 0.00044  # to move a row of a block through shared memory
    block_latency: float = 0.12  # the least that a warpgroup spends on a block
    promotion: float = 0.15  # for one block of a full tile
    column_promotion: float = 0.34  # the same with a scale for each column
    block_scales: float = 0.018  # to fetch a block's row scales
    run_scale: float = 0.0027  # to fetch the scale of one more run of a tile's columns
    unhidden: float = 1.3  # how much of a block's promotion shows if no other warpgroup hides it
    multicast_block: float = 0.04  # blocks that share loads wait for one another
    tile_latency: float = 0.0046
    tile_store: float = 1.6  # of a full tile
    tail_instruction: float = 0.12  # one of a fused layer's, for each element of a full tile
    narrow_store: float = 0.13  # the share that is added if it is stored 64 bytes a row at a time
    load_latency: float = 0.29  # which the stages must cover
    stream_latency: float = 0.2  # the same from DRAM, in the few-rows kernel
    token_sum: float = (
        0.018  # to send, add and store one token's 64 results, in the few-rows kernel
    )
    quantize_latency: float = 0.12  # what quantizing adds to a block's latency
    token_quantize: float = 0.015  # for one token's block


_H100 = Rates()
_MB = 1e6
_FULL_TILE = 128 * 256


def microseconds(problem: Problem, plan: Plan, device: Device, rates: Rates = _H100) -> float:
    if isinstance(plan, PortablePlan):
        return _simt(problem, plan, device, rates)
    kernel: Any = _hopper if isinstance(plan, HopperPlan) else _few_rows
    quantizes = isinstance(plan, FewRowsPlan) and plan.quantizes
    # Tokens that the kernel does not quantize, and rows that need padding, cost a kernel more.
    before = (problem.raw_tokens is not None and not quantizes) + problem.unaligned_operands
    return (1 + before * 0.7) * rates.launch + kernel(problem, plan, device, rates)


def _bound(*times: float) -> float:
    """A maximum with round corners: resources that are nearly as busy hinder one another."""
    return float(sum(time**6 for time in times) ** (1 / 6))


def _dram_bytes(problem: Problem) -> float:
    inputs = (problem.m + problem.weight_rows) * problem.k * problem.b.bytes
    result = problem.m * problem.n * BYTES[problem.result] * problem.results
    return problem.batch * (inputs + result / 2)  # L2 absorbs some writes


def _promotion(problem: Problem, by_column: bool, rates: Rates) -> float:
    if not problem.is_fp8:
        return 0.0
    return rates.column_promotion if by_column else rates.promotion


def _hopper(problem: Problem, plan: HopperPlan, device: Device, rates: Rates) -> float:
    cluster = plan.cluster_m * plan.cluster_n
    rows = ceil_div(problem.m, plan.tile_m * plan.cluster_m)
    columns = ceil_div(problem.weight_rows, plan.tile_n * plan.cluster_n)
    tiles = problem.batch * rows * columns * cluster
    moved = _dram_bytes(problem)
    return hopper_tiles(problem, plan, device, tiles, problem.k_blocks, moved, rates=rates)


def hopper_tiles(
    problem: Problem,
    plan: HopperPlan,
    device: Device,
    tiles: int,
    blocks: float,
    dram_bytes: float,
    shares: bool = True,
    rates: Rates = _H100,
) -> float:
    """The time for `tiles` tiles of `blocks` blocks each. A cluster usually `shares` its loads."""
    cluster = plan.cluster_m * plan.cluster_n
    waves = ceil_div(tiles, device.multiprocessors // cluster * cluster)

    area, groups = plan.tile_m * plan.tile_n / _FULL_TILE, plan.tile_m // 64
    promotion = _promotion(problem, problem.scaling == "column_scaled", rates)
    # With registers for one set of partial sums, only a second warpgroup can hide the adding.
    is_exposed = groups == 1 and plan.tile_n > 128
    stage_rows = plan.tile_m + plan.tile_n
    fetched = plan.tile_m / plan.cluster_n, plan.tile_n / (plan.cluster_m if shares else 1)
    pairs = zip(fetched, problem.pitches, strict=True)
    straddling = sum(lines for lines, pitch in pairs if pitch % 32 == ALIGNMENT)
    block = _bound(
        area * (rates.tile_block + promotion * (1 + rates.unhidden * is_exposed)),
        (groups * (64 + plan.tile_n) + stage_rows) * rates.shared_per_row,
        stage_rows * BLOCK_BYTES / _MB * rates.load_per_mb + straddling * rates.straddling_line,
        rates.block_latency + rates.multicast_block * (cluster > 1),
        rates.load_latency / plan.stages,
    )
    if problem.scaling in ("block_scaled", "column_scaled"):
        block += rates.block_scales
    if problem.scaling == "block_scaled":
        block += plan.tile_n // math.gcd(plan.tile_n, 128) * rates.run_scale
    has_narrow_stores = plan.tile_n // problem.weights * BYTES[problem.result] % 128 > 0
    store = rates.tile_store * (1 + has_narrow_stores * rates.narrow_store)
    tail = problem.fusion.instructions * rates.tail_instruction if problem.fusion else 0
    ending = area / problem.weights * (store * problem.results + tail)
    tile = blocks * block + rates.tile_latency + ending
    l2 = tiles * blocks * sum(fetched) * BLOCK_BYTES / _MB * rates.l2_per_mb
    dram = dram_bytes / _MB * rates.dram_per_mb
    return rates.cluster * (cluster > 1) + _bound(waves * tile, dram) + l2


def _few_rows(problem: Problem, plan: FewRowsPlan, device: Device, rates: Rates) -> float:
    blocks = problem.batch * ceil_div(problem.weight_rows, plan.tile_n) * plan.split
    # A cluster lies within one group of 16 or 18 multiprocessors, so large ones leave some idle.
    usable = device.multiprocessors * (1.0 if plan.split <= 2 else 0.85)
    share = ceil_div(blocks, max(1, int(usable)))
    waves = ceil_div(share, plan.resident)

    area = plan.tile_m * plan.tile_n / _FULL_TILE
    promotion = _promotion(problem, problem.scaling != "outer_scaled", rates)
    stage_rows = plan.tile_m * (2 if plan.quantizes else 1) + plan.tile_n
    block = _bound(
        share * area * (rates.tile_block + promotion * (1 + rates.unhidden)),
        share * stage_rows * BLOCK_BYTES / _MB * rates.load_per_mb,
        share * plan.quantizes * plan.tile_m * rates.token_quantize,
        waves * (rates.block_latency + area * promotion + plan.quantizes * rates.quantize_latency),
        waves * rates.stream_latency / plan.stages,
    )
    sums = share * plan.tile_m * plan.tile_n / 64 * rates.token_sum
    ends = waves * (rates.tile_latency + rates.split * (plan.split > 1)) + sums
    dram = _dram_bytes(problem) / _MB * rates.dram_per_mb
    return ends + _bound(ceil_div(problem.k_blocks, plan.split) * block, dram)


def _simt(problem: Problem, plan: PortablePlan, device: Device, rates: Rates) -> float:
    """Each step of K waits for one load; several blocks share a multiprocessor."""
    tiles = problem.batch * ceil_div(problem.m, plan.tile_m) * ceil_div(problem.n, plan.tile_n)
    steps = ceil_div(problem.k, plan.tile_k) + 2
    return rates.launch + steps * 0.6 * max(1, tiles / device.multiprocessors / 2)
