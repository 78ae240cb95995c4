"""For `explain`: the products of one of our own equations, and the kernel that runs each."""

import re
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend import core

from mircuda_jax._core.operands import split_axes
from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._cuda.choice import choose_for_whole
from mircuda_jax._cuda.problems import NoKernel
from mircuda_jax._cuda.product import copies_made
from mircuda_jax._jax.avals import spans_devices, types_of
from mircuda_jax._models.listing import Product
from mircuda_jax._models.programs import Site
from mircuda_jax._planning.device import cuda_device
from mircuda_jax._primitives.plain_dot import as_product, obstacle_of, plain_dot_p
from mircuda_jax._primitives.product import product_p, tangents
from mircuda_jax._primitives.product.lowering import matrix_types
from mircuda_jax._recipes import name_of
from mircuda_jax._sharding.partitioning import obstacle

_SIDES = "the left operand", "the right operand", "the second weight"


def our_products(equation: core.JaxprEqn, site: Site) -> list[Product]:
    """The products of an equation, if its primitive is one of ours."""
    if equation.primitive is tangents.tangent_product_p:
        types = types_of(equation.invars)
        traced = jax.make_jaxpr(lambda *xs: tangents.evaluate(*xs, **equation.params))(*types)
        return [product for inner in traced.eqns for product in our_products(inner, site)]
    if equation.primitive not in (plain_dot_p, product_p):
        return []
    shapes, spec = as_product(equation)
    matrices = matrix_types(shapes.without_sources())
    verdict, scope = _verdict(equation, matrices, spec), site.scope
    if mark := re.search(r"/?unfused\[(.*?)\]", scope):  # see `unfused_scope`
        scope, reasons = scope.replace(mark[0], "").lstrip("/"), [verdict.get("reason")]
        verdict["reason"] = "; ".join(filter(None, [*reasons, f"unfused: {mark[1]}"]))
    a, b, groups = matrices.tokens, matrices.weight, matrices.groups
    k = groups.rows if groups and matrices.groups_divide_depth else a.depth  # without any padding
    sizes = a.rows, b.rows, k, () if groups else shapes.batch
    facts = {"recipe": name_of(spec.recipe), "groups": groups and groups.count, **verdict}
    return [Product(*sizes, scope, site.source, **facts)] * len(matrices.weights)


def _verdict(equation: core.JaxprEqn, matrices: Inputs, spec: Spec) -> dict[str, Any]:
    """The kernel and the copies that it needs, or the reason for none."""
    if matrices.is_empty:
        return {"reason": "it is empty"}
    types = types_of([*equation.invars, *equation.outvars])
    is_split, why = spans_devices(types), obstacle_of(equation.primitive, equation.params)
    try:
        choice = choose_for_whole(matrices, spec, why or (obstacle(types) if is_split else None))
    except NoKernel as reason:
        return {"reason": str(reason)}
    made = dict.fromkeys([*_reordered(equation), *copies_made(matrices, choice)])
    copies, kernel = tuple(f"{_SIDES[side]} is {what}" for side, what in made), str(choice)
    if is_split:
        kernel += " if whole; each device plans for its own shard"
        kernel += ", and XLA applies the tail after a sum over a split K" if spec.epilogue else ""
    if spec.options.device is None and cuda_device() is None:
        return {"reason": f"there is no CUDA device (an H100 would run {kernel})", "copies": copies}
    return {"kernel": kernel, "copies": copies}


def _reordered(equation: core.JaxprEqn) -> Iterator[tuple[int, str]]:
    """The operands whose axes do not merge into a batch, rows and a contraction as they lie."""
    if equation.primitive is plain_dot_p:
        shapes = [x.shape for x in types_of(equation.invars)]
        pair = split_axes(equation.params["dimension_numbers"], list(map(len, shapes)))
        for side, (shape, axes) in enumerate(zip(shapes, pair, strict=True)):
            groups = axes.groups(axes.is_k_major(shape, range(len(shape))))
            order = [axis for group in groups for axis in group if shape[axis] != 1]
            if order != sorted(order):
                yield side, "transposed"
