"""For `explain`: the products of one of our own equations, and the kernel that runs each."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from mircuda_jax._core.operands import Operand, swapped_axes
from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._cuda.choice import Choice, choose_for_whole
from mircuda_jax._cuda.problems import NoKernel
from mircuda_jax._cuda.product import copies_made
from mircuda_jax._experts.primitives import backward_p, forward_p, tangent_p
from mircuda_jax._experts.rules import evaluate_tangent
from mircuda_jax._fusion.notes import Note
from mircuda_jax._jax.avals import spans_devices, types_of
from mircuda_jax._jax.producers import lies_swapped
from mircuda_jax._models.experts import Step, steps_of
from mircuda_jax._models.flow import Program, Value
from mircuda_jax._models.listing import Product
from mircuda_jax._models.programs import Site
from mircuda_jax._planning.device import cuda_device
from mircuda_jax._primitives.plain_dot import as_product, obstacle_of, plain_dot_p
from mircuda_jax._primitives.product import product_p, tangents
from mircuda_jax._primitives.product.lowering import matrix_types
from mircuda_jax._recipes import name_of
from mircuda_jax._sharding.partitioning import obstacle

_SIDES = "the left operand", "the right operand", "the second weight"
_TANGENTS: dict[core.Primitive, Callable[..., Any]] = {
    tangents.tangent_product_p: tangents.evaluate,
    tangent_p: evaluate_tangent,
}


def our_products(value: Value, site: Site) -> list[Product]:
    """The products of a value's equation, if its primitive is one of ours."""
    equation = value.equation
    if equation.primitive in (forward_p, backward_p):
        return [p for step in steps_of(value) for p in _of_experts(step, equation, site)]
    if evaluate := _TANGENTS.get(equation.primitive):
        types = types_of(equation.invars)
        traced = jax.make_jaxpr(lambda *xs: evaluate(*xs, **equation.params))(*types)
        return [p for x in Program(traced.jaxpr, site).equations for p in our_products(x, site)]
    if equation.primitive not in (plain_dot_p, product_p):
        return []
    shapes, spec = as_product(equation)
    flips, reordered = zip(*map(_layout, shapes.operands, _memory_orders(value)), strict=True)
    matrices = matrix_types(shapes.without_sources(), flips)
    verdict, scope = _verdict(equation, matrices, spec, reordered, _layer_text), site.scope
    if mark := re.search(r"/?unfused\[(.*?)\]", scope):  # see `unfused_scope`
        scope, reasons = scope.replace(mark[0], "").lstrip("/"), [verdict.get("reason")]
        verdict["reason"] = "; ".join(filter(None, [*reasons, f"unfused: {mark[1]}"]))
    return _listed(matrices, shapes.batch, spec, scope, site, verdict)


def _of_experts(step: Step, equation: core.JaxprEqn, site: Site) -> list[Product]:
    verdict = _verdict(equation, step.inputs, step.spec, (), lambda *_: step.fused)
    verdict["copies"] = *step.copies, *verdict.get("copies", ())
    verdict["why_no_recipe"] = step.why_no_recipe
    scope = "/".join(filter(None, [site.scope, "moe", step.name]))
    return _listed(step.inputs, (), step.spec, scope, site, verdict)


def _listed(
    matrices: Inputs, batch: Any, spec: Spec, scope: str, site: Site, verdict: dict[str, Any]
) -> list[Product]:
    a, b, groups = matrices.tokens, matrices.weight, matrices.groups
    k = groups.rows if groups and matrices.groups_divide_depth else a.depth  # without any padding
    sizes = a.rows, b.rows, k, () if groups else batch
    facts = {"recipe": name_of(spec.recipe), "groups": groups and groups.count, **verdict}
    return [Product(*sizes, scope, site.source, **facts)] * len(matrices.weights)


def _verdict(
    equation: core.JaxprEqn,
    matrices: Inputs,
    spec: Spec,
    reordered: Sequence[bool],
    tail_text: Callable[[Inputs, Spec], str],
) -> dict[str, Any]:
    """The kernel and the copies that it needs, or the reason for none."""
    if matrices.is_empty:
        return {"reason": "it is empty"}
    types = types_of([*equation.invars, *equation.outvars])
    is_split, why = spans_devices(types), obstacle_of(equation.primitive, equation.params)
    try:
        choice = choose_for_whole(matrices, spec, why or (obstacle(types) if is_split else None))
    except NoKernel as reason:
        return {"reason": str(reason)}
    first = [(side, "transposed") for side, is_copied in enumerate(reordered) if is_copied]
    made = dict.fromkeys([*first, *copies_made(matrices, choice)])
    copies = tuple(f"{_SIDES[side]} is {what}" for side, what in made)
    fused = tail_text(matrices, spec) if choice.problem.fusion else None
    return {**_kernel(choice, spec, is_split), "copies": copies, "fused": fused}


def _kernel(choice: Choice, spec: Spec, is_split: bool) -> dict[str, Any]:
    kernel = str(choice)
    if is_split:
        kernel += " if whole; each device plans for its own shard"
        kernel += ", and the tail follows the sum over a split K" if choice.problem.fusion else ""
    if spec.options.device is None and cuda_device() is None:
        return {"kernel": None, "reason": f"there is no CUDA device (an H100 would run {kernel})"}
    return {"kernel": kernel, "reason": None}


def _layer_text(matrices: Inputs, spec: Spec) -> str:
    """What `linear` or `gated_linear` put into a kernel."""
    bias, residual = (x is not None for x in matrices.extras)
    parts = {"a second product": matrices.weights[1:], "the bias": bias}
    parts |= {"the activation": spec.activation, "the residual": residual}
    return ", ".join(name for name, is_there in parts.items() if is_there)


def with_note(product: Product, note: Note, value: Value) -> Product:
    """A product as `fuse` leaves it."""
    fused = "; ".join(filter(None, [product.fused, *note.fused])) or None
    product = dataclasses.replace(product, fused=fused, why_not_fused=note.why_not)
    if note.kernel is None:
        return product
    is_split = spans_devices([x.aval for x in value.inputs])
    return dataclasses.replace(product, **_kernel(*note.kernel, is_split))


def _memory_orders(product: Value) -> Sequence[Operand]:
    """The operands, in which each array's place holds its axes from major to minor."""
    orders = [list(range(x.aval.ndim)) for x in product.inputs]
    for x, order in zip(product.inputs, orders, strict=True):
        for transpose in reversed(x.origin({"transpose"})[:-1]):
            order[:] = map(transpose.parameters["permutation"].index, order)
    if product.equation.primitive is product_p:
        return product.parameters["tree"].unflatten(orders).operands
    arranged = []
    for x, axes, order in zip(product.inputs, product.axes, orders, strict=True):
        groups = axes.groups(axes.is_k_major(x.aval.shape, range(x.aval.ndim)))
        arranged.append(Operand(list(map(sum(groups, ()).index, order))))
    return arranged


def _layout(x: Operand, order: Operand) -> tuple[bool, bool]:
    """Whether an operand lies swapped in memory, and whether its axes do not merge as they lie."""
    shape, ranks = x.values.shape, x.ranks(x.k_major)
    is_swapped = lies_swapped(shape, order.values, ranks)
    if x.source and order.source:  # its quantizer reads that
        return is_swapped, _layout(x.source, order.source)[1]
    merging = swapped_axes(len(shape), *ranks) if is_swapped else range(len(shape))
    actual, wanted = ([i for i in axes if shape[i] != 1] for axes in (order.values, merging))
    return is_swapped, actual != wanted
