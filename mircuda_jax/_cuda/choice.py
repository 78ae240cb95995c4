"""Chooses how a product runs on CUDA. Only shapes and types are read."""

import dataclasses

import jax
import numpy as np

from mircuda_jax._core.operands import Operand
from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._cuda.epilogue import why_unfused, with_tail
from mircuda_jax._cuda.packed import can_transpose_in_registers, why_not_decoded
from mircuda_jax._cuda.problems import DTYPES, NoKernel, gains_from_transposed_scales, problem_for
from mircuda_jax._planning import costs
from mircuda_jax._planning.packed import choose_packed_plan, packed_microseconds
from mircuda_jax._planning.planner import choose_plan, choose_ragged_plan, hopper_plans, runs_tail
from mircuda_jax._planning.plans import PackedPlan, Plan, RaggedPlan
from mircuda_jax._planning.problems import PLAIN_F32, Axis, Problem, Side
from mircuda_jax._xla.product import accumulator_type, tile_height
from mircuda_jax._xla.slabs import LARGE_SLABS, slab_rows

_THIN = 16  # with N or K up to this, most of a tile is padding, and XLA is level or faster


class FasterInXla(NoKernel):
    """A kernel could run the product, but XLA does it better. That is a choice, not a fallback."""


@dataclasses.dataclass(frozen=True)
class Choice:
    """A problem and its plan. If the problem has no `fusion`, any tail runs after the kernel.

    Where the ragged kernel cannot run, the product `loops` over each group's tiles, and the
    problem is that of one tile. Where none decodes the weight, it is widened `in_slabs`, and the
    problem is that of one slab.
    """

    problem: Problem
    plan: Plan
    microseconds: float  # the planner's estimate for one call of the kernel, on the whole device
    unfused: str | None = None  # why there is no fusion
    loops: bool = False
    in_slabs: str | None = None  # why no kernel decodes the weight

    def __str__(self) -> str:
        problem = self.problem
        types = "x".join(dict.fromkeys((problem.a.type, problem.b.type)))
        types = "tf32" if types == "f32" and getattr(self.plan, "tensor_cores", True) else types
        scaling = "" if problem.scaling == "unscaled" else " " + problem.scaling.replace("_", "-")
        text = f"{self.plan}, {types}{scaling}"
        if self.in_slabs:
            each = dataclasses.replace(self, in_slabs=None)
            return f"a loop over slabs of the weight ({self.in_slabs}), each {each}"
        if problem.packing == PLAIN_F32:
            text += ", with the weight transposed in registers"
        elif problem.packing:
            text += f" by {problem.packing}, decoded in registers"
        if self.loops:
            return f"a loop over the groups' tiles, each {text}"
        if problem.fusion:
            return f"{text}, fused{' and gated' if problem.fusion.gated else ''}"
        return f"{text}; unfused: {self.unfused}" if self.unfused else text


def choose(inputs: Inputs, spec: Spec) -> Choice:
    """For merged operands. Raises `NoKernel` if XLA must run the product."""
    if inputs.is_decoded and (reason := why_not_decoded(inputs, spec)):
        return _in_slabs(inputs, spec, reason)
    problem = problem_for(inputs, spec)
    if spec.epilogue is None:
        return _planned(problem, inputs, spec)
    unfused = why_unfused(problem, inputs, spec.epilogue, spec.options)
    if unfused is None:
        fused = with_tail(problem, inputs, spec.epilogue)
        if fused.packing and fused.fusion and not fused.fusion.only_stores:
            unfused = "a kernel that decodes its weights only stores"
        elif not _has_plan(fused, inputs, spec):
            unfused = "no tile leaves it enough registers"
        elif runs_tail(fused, (choice := _planned(fused, inputs, spec)).plan):
            return choice
        else:
            unfused = f"it cannot run in {choice.plan}"
    return dataclasses.replace(_planned(problem, inputs, spec.bare), unfused=unfused)


def choose_for_whole(inputs: Inputs, spec: Spec, obstacle: str | None) -> Choice:
    """As `choose`, for a product that is not a device's shard, and so may be left to XLA."""
    if obstacle:
        raise NoKernel(obstacle)
    choice, options = choose(inputs, spec), spec.options
    is_plain = spec.recipe is None and inputs.groups is None
    is_free = not (options.plan or options.batch_invariant)
    if is_plain and is_free and min(choice.problem.n, choice.problem.k) <= _THIN:
        raise FasterInXla(f"it is thin (N or K is at most {_THIN}), which XLA does better")
    return choice


def _has_plan(problem: Problem, inputs: Inputs, spec: Spec) -> bool:
    if problem.packing:
        return _packed_plan(problem, inputs, spec) is not None
    return any(hopper_plans(problem, spec.options.target()))


def _group_count(inputs: Inputs) -> int | None:
    return inputs.groups.count if inputs.groups else None


def _packed_plan(problem: Problem, inputs: Inputs, spec: Spec) -> PackedPlan | None:
    options, groups = spec.options, _group_count(inputs)
    if isinstance(options.plan, PackedPlan) and (options.plan.schedule == "ragged") == bool(groups):
        return options.plan
    device = options.target().limited_to(options.max_sms)
    is_persistent = options.batch_invariant or options.max_sms is not None
    return choose_packed_plan(problem, device, groups, is_persistent)


def _planned(problem: Problem, inputs: Inputs, spec: Spec) -> Choice:
    if problem.packing:
        packed = _packed(problem, inputs, spec)
        assert packed is not None
        return packed
    direct, forced = None, spec.options.plan
    if can_transpose_in_registers(problem, inputs, spec):
        as_stored = dataclasses.replace(problem, b=Side("f32", k_major=False), packing=PLAIN_F32)
        direct = _packed(as_stored, inputs, spec)
    if direct and direct.plan == forced:
        return direct
    usual = (choose_ragged if inputs.groups else _dense)(problem, inputs, spec)
    if direct is None or forced:
        return usual
    copy = costs.pass_microseconds(2 * sum(4 * x.values.size for x in inputs.weights))
    return direct if direct.microseconds < usual.microseconds + copy else usual


def _packed(problem: Problem, inputs: Inputs, spec: Spec) -> Choice | None:
    if (plan := _packed_plan(problem, inputs, spec)) is None:
        return None
    time = packed_microseconds(problem, plan, spec.options.target(), _group_count(inputs))
    return Choice(problem, plan, time)


def _dense(problem: Problem, inputs: Inputs, spec: Spec) -> Choice:
    options, device = spec.options, spec.options.target()

    def planned(problem: Problem) -> Choice:
        limits = options.batch_invariant, options.max_sms
        plan = options.plan or choose_plan(problem, device, *limits)
        return Choice(problem, plan, costs.microseconds(problem, plan, device))

    usual = planned(problem)
    if not gains_from_transposed_scales(problem, inputs.tokens):
        return usual
    in_runs = planned(dataclasses.replace(problem, scales_in_runs=True))
    time = in_runs.microseconds + costs.pass_microseconds(2 * 4 * problem.m * problem.k_blocks)
    return in_runs if time < usual.microseconds else usual


def choose_ragged(problem: Problem, inputs: Inputs, spec: Spec) -> Choice:
    options, device, groups = spec.options, spec.options.target(), inputs.groups
    assert groups is not None
    if problem.true_f32 or not device.is_hopper:
        return dataclasses.replace(_of_one_tile(problem, inputs, spec), loops=True)
    axis: Axis = "along_depth" if inputs.groups_divide_depth else "along_rows"
    plan = options.plan
    if not (isinstance(plan, RaggedPlan) and plan.ragged == axis):
        plan = choose_ragged_plan(problem, groups.count, axis, device, options.max_sms)
    time = costs.ragged_microseconds(problem, groups.count, plan, device)
    return Choice(problem, plan, time)


def slab_spec(spec: Spec) -> Spec:
    """For the plain product of widened tokens and one widened slab."""
    options = dataclasses.replace(spec.options, plan=None)
    return spec.bare.replace(recipe=None, options=options, is_unguarded=False)


def widened_tokens_type(tokens: Operand, spec: Spec) -> np.dtype:
    if tokens.format is None:
        return tokens.values.dtype
    return spec.dtype if spec.dtype.itemsize == 2 else np.dtype(np.float32)


def _in_slabs(inputs: Inputs, spec: Spec, reason: str) -> Choice:
    a, b = inputs.tokens, inputs.weight
    assert b.format is not None
    rows = slab_rows(b, LARGE_SLABS)
    shape = (*b.batch, rows, b.depth) if b.k_major else (*b.batch, b.depth, rows)
    slab = Operand(
        jax.ShapeDtypeStruct(shape, b.format.stands_for or np.float32), k_major=b.k_major
    )
    tokens = Operand(jax.ShapeDtypeStruct(a.shape, widened_tokens_type(a, spec)), k_major=a.k_major)
    choice = choose(Inputs(tokens, (slab,), inputs.groups), slab_spec(spec))
    unfused = "the weight is widened a slab at a time" if spec.epilogue else None
    time = choice.microseconds * b.rows / rows
    return dataclasses.replace(choice, microseconds=time, unfused=unfused, in_slabs=reason)


def _of_one_tile(problem: Problem, inputs: Inputs, spec: Spec) -> Choice:
    """For the dense products that `loop_over_groups` makes."""
    assert inputs.groups is not None
    height = tile_height(inputs.groups)

    def matrix(side: Side, rows: int, depth: int, k_major: bool) -> Operand:
        shape = (rows, depth) if k_major else (depth, rows)
        return Operand(jax.ShapeDtypeStruct(shape, DTYPES[side.type]), k_major=k_major)

    if inputs.groups_divide_depth:
        a = matrix(problem.a, problem.m, height, False)
        b = matrix(problem.b, problem.n, height, False)
        spec = spec.replace(dtype=accumulator_type(spec.dtype))
    else:
        a = matrix(problem.a, height, problem.k, True)
        b = matrix(problem.b, problem.n, problem.k, inputs.weight.k_major)
    return choose(Inputs(a, (b,)), spec)
