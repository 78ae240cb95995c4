"""Few-rows products of the same tokens as one custom call: its plan, and the call itself."""

import dataclasses
from collections.abc import Sequence

import jax

from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._cuda.choice import Choice, choose_for_whole
from mircuda_jax._cuda.problems import NoKernel
from mircuda_jax._cuda.product import Stack, kernel_call
from mircuda_jax._cuda.runtime import call_kernel
from mircuda_jax._planning import costs
from mircuda_jax._planning.device import Device
from mircuda_jax._planning.packed import packed_microseconds, packed_plans
from mircuda_jax._planning.planner import few_rows_plans
from mircuda_jax._planning.plans import FewRowsPlan, PackedPlan, Plan
from mircuda_jax._planning.problems import Problem, round_up

MOST_PRODUCTS = 4  # see ffi/kernels/arguments.h
_MOST_PACKED_ROWS = 128
_SHARED_SLOTS = "a", "a_scales"


@dataclasses.dataclass(frozen=True)
class JointChoice:
    """Each product's problem with the plan of all, and the microseconds that one launch saves."""

    each: tuple[Choice, ...]
    saving: float


def choose_joint(products: Sequence[Inputs], spec: Spec) -> JointChoice | None:
    """For merged operands. `None` if one launch cannot run them."""
    options, device = spec.options, spec.options.target()
    if not device.is_hopper or options.batch_invariant or options.max_sms is not None:
        return None
    if not 2 <= len(products) <= MOST_PRODUCTS or len(set(map(jax.tree.structure, products))) > 1:
        return None
    if any(x.is_empty or x.groups or x.batch or len(x.weights) > 1 for x in products):
        return None
    try:
        alone = [choose_for_whole(x, spec, None) for x in products]
    except NoKernel:
        return None
    if any(choice.in_slabs for choice in alone):
        return None
    whole = _as_one([choice.problem for choice in alone])
    if whole is None or whole.true_f32 or (spec.epilogue and not whole.fusion):
        return None
    times = _times(whole, device, options.plan)
    if not times:
        return None
    plan = min(times, key=times.__getitem__)
    apart = sum(choice.microseconds for choice in alone)
    each = tuple(dataclasses.replace(choice, plan=plan) for choice in alone)
    return JointChoice(each, apart - times[plan])


def _times(whole: Problem, device: Device, forced: Plan | None) -> dict[Plan, float]:
    """For each few-rows plan."""
    if not whole.packing:
        plans = [forced] if forced else few_rows_plans(whole, device)
        return {
            x: costs.microseconds(whole, x, device) for x in plans if isinstance(x, FewRowsPlan)
        }
    if whole.m > _MOST_PACKED_ROWS:
        return {}
    packed = [forced] if isinstance(forced, PackedPlan) else packed_plans(whole, device, "few_rows")
    return {x: packed_microseconds(whole, x, device) for x in packed if x.schedule == "few_rows"}


def _as_one(problems: Sequence[Problem]) -> Problem | None:
    """The problem with all their columns, if they differ in nothing else that the kernel knows."""
    if problems[0].packing and len({x.aligned_result for x in problems}) > 1:
        return None
    n = sum(round_up(problem.n, 64) for problem in problems)  # no tile has two products' columns
    first, *others = {dataclasses.replace(x, n=n, scales_in_runs=False) for x in problems}
    return None if others else first


def call_side_by_side(
    products: Sequence[Inputs], spec: Spec, joint: JointChoice, stacks: Sequence[Stack | None]
) -> list[jax.Array]:
    """Each product's results in turn. Only the first one's tokens are read."""
    each = zip(products, joint.each, stacks, strict=True)
    calls = [kernel_call(inputs, spec, choice, [stack]) for inputs, choice, stack in each]
    first = calls[0]
    operands = {name: x for name, x in first.operands.items() if name in _SHARED_SLOTS}
    results: dict[str, jax.ShapeDtypeStruct] = {}
    for i, call in enumerate(calls):
        assert (call.constants, call.settings) == (first.constants, first.settings)
        operands |= {f"p{i}_{k}": x for k, x in call.operands.items() if k not in _SHARED_SLOTS}
        results |= {f"p{i}_{name}": x for name, x in call.results.items()}
    constants = {**first.constants, "products": len(calls)}
    family = "packed_side_by_side" if joint.each[0].problem.packing else "side_by_side"
    time = sum(choice.microseconds for choice in joint.each) - joint.saving
    ys = call_kernel(family, constants, first.settings, operands, results, microseconds=time)
    own = [{name: ys[f"p{i}_{name}"] for name in call.results} for i, call in enumerate(calls)]
    return [y for call, buffers in zip(calls, own, strict=True) for y in call.finish(buffers)]
