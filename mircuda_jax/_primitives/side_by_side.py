"""The primitive for few-rows products that share their tokens, such as a decoder's q, k and v.

Its operands are the leaves of a tuple of `Inputs`, whose structure is the parameter `tree`. One
`Spec` holds for all, and the results are each product's in turn. Only `fuse` emits it, while
lowering, so it has no rule for derivatives or for `vmap`.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._cuda.side_by_side import JointChoice, call_side_by_side, choose_joint
from mircuda_jax._jax.avals import Aval, shapes_of
from mircuda_jax._jax.equations import through_jit
from mircuda_jax._jax.lowering import is_partitioned, lowering_platforms
from mircuda_jax._primitives.platforms import lower_by_platform
from mircuda_jax._primitives.product import lowering, primitive

side_by_side_p = core.Primitive("mircuda_side_by_side")
side_by_side_p.multiple_results = True


def pays(inputs: Sequence[Inputs], spec: Spec) -> bool:
    """Whether one launch can run these products, and should be faster. They hold only types."""
    shapes = [jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), x) for x in inputs]
    joint = choose_joint([lowering.matrix_types(x.without_sources()) for x in shapes], spec)
    return joint is not None and joint.saving > 0


def _result_types(*avals: Aval, tree: Any, spec: Spec) -> list[Aval]:
    each = map(jax.tree.flatten, tree.unflatten(avals))
    return [y for xs, own in each for y in primitive.result_types(*xs, tree=own, spec=spec)]


def _lower(context: mlir.LoweringRuleContext, *values: Any, tree: Any, spec: Spec) -> Any:
    if is_partitioned(context) or tuple(lowering_platforms(context)) != ("cuda",):
        return _lower_each(context, values, tree, spec)
    products = [x.without_sources() for x in tree.unflatten(values)]
    types = [x.without_sources() for x in tree.unflatten(context.avals_in)]
    shapes = [x.without_sources() for x in tree.unflatten(shapes_of(context.avals_in))]
    flips = tuple(map(lowering.transposed_in_memory, products))
    matrices = list(map(lowering.matrix_types, shapes, flips))
    joint = choose_joint(matrices, spec)
    if joint is None or any(x.tokens != products[0].tokens for x in products):
        return _lower_each(context, values, tree, spec)

    each = zip(products, matrices, joint.each, strict=True)
    found = [stack for x in each for stack in lowering.find_stacks(*x, context.avals_in[0])]
    stack_values, stack_types = zip(*found, strict=True)
    leaves, tree = jax.tree.flatten((products, stack_values))
    context = context.replace(avals_in=jax.tree.leaves((types, stack_types)))
    spec = spec.replace(activation=None)
    return lower_by_platform(context, leaves, _in_one_launch, tree, flips, spec, joint)


def _in_one_launch(
    on_cuda: bool, tree: Any, flips: Any, spec: Spec, joint: JointChoice, *arrays: jax.Array
) -> list[jax.Array]:
    products, stacks = tree.unflatten(arrays)
    return call_side_by_side(list(map(Inputs.matrices, products, flips)), spec, joint, stacks)


def _lower_each(
    context: mlir.LoweringRuleContext, values: Sequence[Any], tree: Any, spec: Spec
) -> list[Any]:
    results: list[Any] = []
    for inputs, types in zip(tree.unflatten(values), tree.unflatten(context.avals_in), strict=True):
        avals, own = jax.tree.flatten(types)
        avals_out = primitive.result_types(*avals, tree=own, spec=spec)
        of_one = context.replace(avals_in=avals, avals_out=avals_out)
        results += lowering.lower_product(of_one, *jax.tree.leaves(inputs), tree=own, spec=spec)
    return results


side_by_side_p.def_abstract_eval(_result_types)
side_by_side_p.def_impl(through_jit(side_by_side_p))
mlir.register_lowering(side_by_side_p, _lower, cacheable=False)
