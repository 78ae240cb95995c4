"""Which kernel runs each product of a function, or why none does."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

import jax
import numpy as np
from jax.extend import core

from mircuda_jax._jax.equations import DENSE, RAGGED
from mircuda_jax._jax.tracing import split_leaves
from mircuda_jax._models.kernels import our_products
from mircuda_jax._models.listing import Product, dense_product, ragged_product
from mircuda_jax._models.programs import Site, bodies, enters, hiding_flags, plain_jaxpr
from mircuda_jax._models.stateful import Call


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
        if ours := our_products(equation, here):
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
