"""Which kernel runs each product of a function, or why none does."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

import jax
import numpy as np
from jax.extend import core

from mircuda_jax._cuda.problems import NoKernel
from mircuda_jax._jax.avals import spans_devices, types_of
from mircuda_jax._jax.equations import DENSE, RAGGED
from mircuda_jax._jax.tracing import split_leaves
from mircuda_jax._models.listing import Product, dense_product, ragged_product
from mircuda_jax._models.programs import Site, bodies, enters, hiding_flags, plain_jaxpr
from mircuda_jax._models.stateful import Call
from mircuda_jax._planning.device import cuda_device
from mircuda_jax._primitives import fused_dot as _fused_dot
from mircuda_jax._primitives import fused_lowering as _fused_lowering
from mircuda_jax._primitives import plain_dot as _plain_dot
from mircuda_jax._primitives import ragged_dot as _ragged_dot
from mircuda_jax._primitives import scaled_dot as _scaled_dot
from mircuda_jax._primitives import tangent_dot as _tangent_dot
from mircuda_jax._primitives.lowering import Request
from mircuda_jax._recipes import Recipe, name_of
from mircuda_jax._sharding.partitioning import obstacle


class Explanation(Sequence[Product]):
    """A function's products, in order. It prints as a table."""

    def __init__(self, products: Sequence[Product]) -> None:
        self._products = tuple(products)

    def __len__(self) -> int:
        return len(self._products)

    @overload
    def __getitem__(self, index: int) -> Product: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Product]: ...
    def __getitem__(self, index: int | slice) -> Product | Sequence[Product]:
        return self._products[index]

    def __repr__(self) -> str:
        rows = [("batch", "M", "N", "K", "recipe", "kernel", "scope", "source")]
        for p in self:
            groups = () if p.groups is None else (f"{p.groups} groups",)
            batch = "x".join(map(str, (*p.batch, *groups))) or "-"
            recipe = p.recipe if isinstance(p.recipe, str) else "custom" if p.recipe else "-"
            remark = f" ({p.reason})" if p.reason else ""
            kernel = p.kernel + remark if p.kernel else f"XLA: {p.reason}"
            rows.append(
                (batch, str(p.m), str(p.n), str(p.k), recipe, kernel, p.scope or "-", p.source)
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Lists the products of `fn(*args, **kwargs)` and their kernels, without running anything.

    Arrays among the arguments may be `jax.ShapeDtypeStruct`s. Other arguments are passed as given.

    Example:
        >>> print(mx.explain(jax.grad(loss), params, batch))
    """
    arrays, rebuild = split_leaves(
        Call.of(fn, args, kwargs),  # a Flax module's state is traced too
        lambda x: isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct),
    )

    def call(*tracers: jax.Array) -> list[jax.Array]:
        return [x for x in jax.tree.leaves(rebuild(tracers)()) if isinstance(x, jax.Array)]

    reason = "it is JAX's own product, not one of mircuda_jax's"
    if flags := hiding_flags():
        reason += f" (accelerate cannot reach what {' or '.join(flags)} hides)"
    return Explanation(list(_products(plain_jaxpr(call, arrays), Site(), reason)))


def _products(jaxpr: core.Jaxpr, site: Site, reason: str) -> Iterator[Product]:
    """`reason` is for the products that are not ours."""
    for equation in jaxpr.eqns:
        primitive, here = equation.primitive, site.of(equation)
        if primitive is _tangent_dot.tangent_dot_p:
            yield from _products(_tangent_dot.expand(equation), here, reason)
        elif ours := _ours(equation, here):
            yield from ours
        elif primitive.name == RAGGED:
            yield dataclasses.replace(ragged_product(equation, here), reason=reason)
        elif primitive.name == DENSE:
            (contracted, _), _ = equation.params["dimension_numbers"]
            if contracted:
                yield dataclasses.replace(dense_product(equation, here), reason=reason)
        else:
            inside = reason if enters(equation) else f"it is JAX's own, in {primitive.name}"
            for body in bodies(equation):
                yield from _products(body, site.inside(equation), inside)


def _ours(equation: core.JaxprEqn, site: Site) -> list[Product]:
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
