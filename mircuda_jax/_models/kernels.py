"""For `explain`: the products of one of our own equations, and the kernel that runs each."""

import dataclasses
from typing import Any

from jax.extend import core

from mircuda_jax._cuda.problems import NoKernel
from mircuda_jax._jax.avals import spans_devices, types_of
from mircuda_jax._models.listing import Product, dense_product
from mircuda_jax._models.programs import Site
from mircuda_jax._planning.device import cuda_device
from mircuda_jax._primitives import fused_dot as _fused_dot
from mircuda_jax._primitives import fused_lowering as _fused_lowering
from mircuda_jax._primitives import plain_dot as _plain_dot
from mircuda_jax._primitives import ragged_dot as _ragged_dot
from mircuda_jax._primitives import scaled_dot as _scaled_dot
from mircuda_jax._primitives.lowering import Request
from mircuda_jax._recipes import Recipe, name_of
from mircuda_jax._sharding.partitioning import obstacle


def our_products(equation: core.JaxprEqn, site: Site) -> list[Product]:
    """The products of an equation, if its primitive is one of ours."""
    primitive, parameters = equation.primitive, equation.params
    avals, count = types_of(equation.invars), 1

    def from_request(request: Request, recipe: Recipe | None) -> Product:
        a, b = request.a, request.b
        batch = a.batch or b.batch
        return Product(a.rows, b.rows, a.depth, batch, site.scope, site.source, name_of(recipe))

    if primitive is _plain_dot.plain_dot_p:
        (result,) = types_of(equation.outvars)
        request = _plain_dot.request(avals, result, **parameters)
        product = dense_product(equation, site)
    elif primitive is _scaled_dot.scaled_dot_p:
        request = _scaled_dot.request(avals, **parameters)
        product = from_request(request, parameters["context"].recipe)
    elif primitive is _fused_dot.fused_dot_p:
        request = _fused_lowering.request(avals, **parameters)
        context = dict(parameters["product"]).get("context")
        product = from_request(request, context and context.recipe)
        count = len(parameters["tree"].unflatten(avals).weights)
    elif primitive is _ragged_dot.ragged_dot_p:
        request = ragged = _ragged_dot.request(avals, **parameters)
        product, groups = from_request(request, parameters["recipe"]), ragged.groups
        k = product.k if request.b.batch else groups.rows  # a quantized copy pads each group
        product = dataclasses.replace(product, k=k, batch=(), groups=groups.count)
    else:
        return []
    verdict = _verdict(equation, request)
    scope, unfused = _fused_dot.split_scope(product.scope)
    if unfused:
        verdict["reason"] = "; ".join(filter(None, (verdict.get("reason"), f"unfused: {unfused}")))
    return [dataclasses.replace(product, scope=scope, **verdict)] * count


def _verdict(equation: core.JaxprEqn, request: Request) -> dict[str, Any]:
    """The kernel, or the reason for none."""
    if request.is_empty:
        return {"reason": "it is empty"}
    types = types_of([*equation.invars, *equation.outvars])
    is_split = spans_devices(types)
    try:
        choice = str(request.choose(obstacle(types) if is_split else None))
    except NoKernel as reason:
        return {"reason": str(reason)}
    if is_split:
        choice += " if whole; each device plans for its own shard"
        if isinstance(request, _fused_lowering.FusedRequest):
            choice += ", and XLA applies the tail after a sum over a split K"
    if request.options.device is None and cuda_device() is None:
        return {"reason": f"there is no CUDA device (an H100 would run {choice})"}
    return {"kernel": choice}
