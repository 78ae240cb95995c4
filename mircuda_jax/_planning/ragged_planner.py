"""Chooses the tiling of a ragged product. The sizes are unknown, so it plans for typical ones."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import ClassVar, Literal

from mircuda_jax._planning import costs as _costs
from mircuda_jax._planning import planner as _planner
from mircuda_jax._planning.device import Device
from mircuda_jax._planning.plans import (
    BLOCK_BYTES,
    BYTES,
    Fields,
    HopperPlan,
    Problem,
    ceil_div,
    round_up,
)

Axis = Literal["along_rows", "along_depth"]

_QUEUE_BYTES = 256  # see ffi/kernels/schedule/group_scheduler.cuh


@dataclasses.dataclass(frozen=True)
class RaggedPlan(HopperPlan):
    """For ffi/kernels/families/ragged.cuh."""

    family: ClassVar[str] = "ragged"

    ragged: Axis = "along_rows"

    def shared_bytes(self, problem: Problem) -> int:
        return round_up(self.unrounded_bytes(problem) + _QUEUE_BYTES, 1024)

    def constants(self, problem: Problem) -> Fields:
        return {**super().constants(problem), "ragged": self.ragged}

    def __str__(self) -> str:
        return f"ragged {self.ragged.replace('_', ' ')}, {super().__str__()}"


@functools.lru_cache(maxsize=4096)
def choose_plan(
    problem: Problem, groups: int, axis: Axis, device: Device, max_sms: int | None = None
) -> RaggedPlan:
    """For a problem whose M or K, by `axis`, counts the tokens of all its groups."""
    if max_sms is not None:
        device = Device(device.capability, min(device.multiprocessors, max_sms))
    plans = candidates(problem, groups, axis, device)
    return min(plans, key=lambda plan: microseconds(problem, groups, plan, device))


def candidates(problem: Problem, groups: int, axis: Axis, device: Device) -> Iterator[RaggedPlan]:
    for dense in _planner.hopper_plans(problem, device):
        plan = RaggedPlan(**{**vars(dense), "head_start": 0}, ragged=axis)
        is_short = axis == "along_depth" and problem.k_blocks <= 8 * groups
        if is_short and problem.is_fp8 and plan.store_buffers == 1:
            # So short a sum gains more from room for its stores than from another stage.
            plan = dataclasses.replace(plan, store_buffers=4)
        yield _planner.deepest(plan, problem)


def microseconds(problem: Problem, groups: int, plan: RaggedPlan, device: Device) -> float:
    m, n, k, element = problem.m, problem.n, problem.k, problem.b.bytes
    columns, result = ceil_div(n, plan.tile_n), m * n * BYTES[problem.result]
    if plan.ragged == "along_rows":
        busy = _busy_groups(groups, m)
        tiles = max(busy, m / plan.tile_m + (groups > 1) * busy / 2) * columns
        blocks: float = problem.k_blocks
        moved = (m + busy * n) * k * element + result / 2
    else:
        tiles = groups * round_up(ceil_div(m, plan.tile_m), plan.cluster_m) * columns
        blocks = k * element / BLOCK_BYTES / groups + 1 / 2
        moved = (m + n) * k * element + groups * result
    # A group with one row of tiles has nothing to share.
    shares = plan.ragged == "along_depth" or m / groups > plan.tile_m
    return _costs.hopper_tiles(problem, plan, device, round(tiles), blocks, moved, shares)


def _busy_groups(groups: int, tokens: int) -> float:
    """How many groups have a token, if each token picks one at random."""
    return groups * (1 - (1 - 1 / groups) ** tokens)
