"""Which kernel runs each product of a function, or why none does."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from mircuda_jax._fusion.notes import key_of, with_notes
from mircuda_jax._jax.equations import DENSE, RAGGED
from mircuda_jax._jax.tracing import plain_jaxpr, split_leaves
from mircuda_jax._jax.updates import updating_gradients
from mircuda_jax._models.flow import Program, Value
from mircuda_jax._models.kernels import our_products, with_note
from mircuda_jax._models.listing import Product
from mircuda_jax._models.programs import Site, hiding_flags
from mircuda_jax._models.stateful import Call


class Explanation(tuple[Product, ...]):
    """A function's products, in order. It prints as a table."""

    def __repr__(self) -> str:
        rows: list[Any] = [("batch", "M", "N", "K", "recipe", "kernel", "scope", "source", "notes")]
        for p in self:
            groups = () if p.groups is None else (f"{p.groups} groups",)
            batch = "x".join(map(str, (*p.batch, *groups))) or "-"
            recipe = p.recipe if isinstance(p.recipe, str) else "custom" if p.recipe else "-"
            remark = f" ({p.reason})" if p.reason else ""
            kernel = p.kernel + remark if p.kernel else f"XLA: {p.reason}"
            notes = [f"no recipe: {p.why_no_recipe}"] if p.why_no_recipe else []
            notes += [f"fused: {p.fused}"] if p.fused else []
            notes += [f"not fused: {p.why_not_fused}"] if p.why_not_fused else []
            place = p.scope or "-", p.source, "; ".join([*notes, *p.copies])
            rows.append((batch, str(p.m), str(p.n), str(p.k), recipe, kernel, *place))
        if not any(row[-1] for row in rows[1:]):
            rows = [row[:-1] for row in rows]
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

    return Explanation(_products(plain_jaxpr(call, arrays).jaxpr))


def _products(jaxpr: core.Jaxpr) -> Iterator[Product]:
    jaxpr, notes = with_notes(jaxpr)
    updates = _updates(jaxpr)
    for value in Program(jaxpr, Site()).equations:
        site, products = value.site, our_products(value, value.site)
        if value.operation in (DENSE, RAGGED, "scaled_dot"):
            products = [dataclasses.replace(value.product, reason=_why_not_ours(value))]
        if not updates.isdisjoint(value.equation.outvars):
            reason = "XLA does the update after this gradient inside its own kernel"
            products = [dataclasses.replace(products[0], kernel=None, reason=reason, copies=())]
        if note := notes.get(key_of(value.equation)):
            products = [with_note(product, note, value) for product in products]
        elif reason := site.marked("whole"):
            products = [dataclasses.replace(product, why_not_fused=reason) for product in products]
        # A product's derivatives inherit its marks, but do not repeat its copy.
        copy = None if "transpose(" in site.names else site.marked("copy")
        for product in products:
            copies = (copy, *product.copies) if copy else product.copies
            why_no_recipe = product.why_no_recipe or site.marked("plain")
            yield dataclasses.replace(product, why_no_recipe=why_no_recipe, copies=copies)


def _updates(jaxpr: core.Jaxpr) -> set[core.Var]:
    return updating_gradients(jaxpr).union(*map(_updates, core.subjaxprs(jaxpr)))


def _why_not_ours(value: Value) -> str:
    if value.operation == "scaled_dot":
        return "it is lax.scaled_dot, which XLA always runs"
    if value.site.closed_by:
        return f"it is JAX's own, in {value.site.closed_by}"
    if chosen := value.site.marked("xla"):
        return chosen
    reason = "it is JAX's own product, not one of mircuda_jax's"
    if flags := hiding_flags():
        reason += f" (accelerate cannot reach what {' or '.join(flags)} hides)"
    return reason
