"""Chooses how a product runs on CUDA. Only shapes and types are read."""

import dataclasses

import jax

from mircuda_jax._core import steps
from mircuda_jax._core.layer import is_layer
from mircuda_jax._core.operands import Operand
from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._core.tail import Tail
from mircuda_jax._cuda.problems import DTYPES, TYPES, NoKernel, problem_for
from mircuda_jax._options import Options
from mircuda_jax._planning.planner import choose_plan, choose_ragged_plan
from mircuda_jax._planning.plans import Axis, Fusion, Plan, PortablePlan, Problem, RaggedPlan, Side
from mircuda_jax._xla.product import accumulator_type, tile_height

_THIN = 16  # with N or K up to this, most of a tile is padding, and XLA is level or faster


class FasterInXla(NoKernel):
    """A kernel could run the product, but XLA does it better. That is a choice, not a fallback."""


@dataclasses.dataclass(frozen=True)
class Choice:
    """A problem and its plan. If the problem has no `fusion`, XLA applies any epilogue.

    Where the ragged kernel cannot run, the product `loops` over each group's tiles, and the
    problem is that of one tile.
    """

    problem: Problem
    plan: Plan
    unfused: str | None = None  # why there is no fusion
    loops: bool = False

    def __str__(self) -> str:
        problem = self.problem
        types = "x".join(dict.fromkeys((problem.a.type, problem.b.type)))
        types = "tf32" if types == "f32" and getattr(self.plan, "tensor_cores", True) else types
        scaling = "" if problem.scaling == "unscaled" else " " + problem.scaling.replace("_", "-")
        text = f"{self.plan}, {types}{scaling}"
        if self.loops:
            return f"a loop over the groups' tiles, each {text}"
        if problem.fusion:
            return f"{text}, fused{' and gated' if problem.fusion.gated else ''}"
        return f"{text}; unfused: {self.unfused}" if self.unfused else text


def choose(inputs: Inputs, spec: Spec) -> Choice:
    """For merged operands. Raises `NoKernel` if XLA must run the product."""
    problem = problem_for(inputs, spec)
    if inputs.groups is not None:
        return _ragged(problem, inputs, spec)
    if spec.epilogue is None:
        return _planned(problem, spec.options)
    unfused = "the kernel's sums are integers"
    if not is_layer(spec.epilogue, len(inputs.weights), spec.dtype):
        unfused = "the tail is not a layer's"
    elif problem.result != "s32":
        fused = _planned(_fused(problem, inputs, spec.epilogue), spec.options)
        if not isinstance(fused.plan, PortablePlan):
            return fused
        unfused = "the portable kernels have no epilogue"
    return dataclasses.replace(_planned(problem, spec.options), unfused=unfused)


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


def _planned(problem: Problem, options: Options) -> Choice:
    how = options.target(), options.batch_invariant, options.max_sms
    return Choice(problem, options.plan or choose_plan(problem, *how))


def _fused(problem: Problem, inputs: Inputs, epilogue: Tail) -> Problem:
    bias, residual = (None if x is None else TYPES[x.dtype] for x in inputs.extras)
    fusion = Fusion(
        steps.as_text(epilogue.steps),
        steps.instructions(epilogue.steps),
        gated=len(inputs.weights) == 2,
        bias=bias,
        residual=residual,
        keeps_products=len(epilogue.outputs) > 1,
        batched=bool(inputs.batch),
    )
    dtype = epilogue.result_types(inputs.domain)[0].dtype
    return dataclasses.replace(problem, result=TYPES[dtype], fusion=fusion)


def _ragged(problem: Problem, inputs: Inputs, spec: Spec) -> Choice:
    options, device, groups = spec.options, spec.options.target(), inputs.groups
    assert groups is not None
    if problem.true_f32 or not device.is_hopper:
        return dataclasses.replace(_of_one_tile(problem, inputs, spec), loops=True)
    axis: Axis = "along_depth" if inputs.groups_divide_depth else "along_rows"
    plan = options.plan
    if not (isinstance(plan, RaggedPlan) and plan.ragged == axis):
        plan = choose_ragged_plan(problem, groups.count, axis, device, options.max_sms)
    return Choice(problem, plan)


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
