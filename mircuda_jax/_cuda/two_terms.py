"""The sum of two ragged products that are alike, as one kernel that takes their K in turn."""

import dataclasses
from collections.abc import Sequence

import jax

from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._cuda.choice import Choice, choose, choose_ragged
from mircuda_jax._cuda.problems import NoKernel
from mircuda_jax._cuda.product import kernel_call
from mircuda_jax._cuda.runtime import call_kernel
from mircuda_jax._planning.plans import RaggedPlan


def choose_for_sum(terms: Sequence[Inputs], spec: Spec) -> Choice | None:
    """For two bare products of the same groups of rows. `None` if one kernel cannot add them."""
    try:
        one, other = (choose(x, spec) for x in terms)
    except NoKernel:
        return None
    problem = one.problem
    if one != other or not isinstance(one.plan, RaggedPlan) or one.in_slabs:
        return None
    if problem.scaling != "unscaled" or problem.a.gathered:
        return None
    both = choose_ragged(dataclasses.replace(problem, k=2 * problem.k), terms[0], spec)
    return dataclasses.replace(both, problem=problem)


def call_sum(terms: Sequence[Inputs], spec: Spec, choice: Choice) -> jax.Array:
    call, other = (kernel_call(x, spec, choice, [None]) for x in terms)
    operands = call.operands | {f"second_{name}": other.operands[name] for name in ("a", "b")}
    constants = {**call.constants, "two_terms": True}
    ys = call_kernel(
        "ragged", constants, call.settings, operands, call.results, microseconds=choice.microseconds
    )
    return call.finish(ys)[0]
