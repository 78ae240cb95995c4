"""Which kernel runs each product of a function, or why none does."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from mircuda_jax._fusion.notes import key_of, with_notes
from mircuda_jax._jax.equations import DENSE, RAGGED
from mircuda_jax._jax.tracing import plain_jaxpr, split_leaves
from mircuda_jax._jax.updates import updating_gradients
from mircuda_jax._models.flow import Program, Value, downstream
from mircuda_jax._models.kernels import our_products, with_note
from mircuda_jax._models.listing import Product
from mircuda_jax._models.programs import Site, hiding_flags
from mircuda_jax._models.reading import DEQUANTIZED
from mircuda_jax._models.stateful import Call


class Explanation(tuple[Product, ...]):
    """A function's products, in order. It prints as a table.

    Attributes:
        dequantized: a line for each quantized weight that `accelerate` widens, and what for.
    """

    dequantized: tuple[str, ...] = ()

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
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, *self.dequantized])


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

    jaxpr, notes = with_notes(plain_jaxpr(call, arrays).jaxpr)
    program = Program(jaxpr, Site())
    named = (x for x in program.all("name") if x.parameters["name"].startswith(DEQUANTIZED))
    uses = {x: x.parameters["name"].removeprefix(DEQUANTIZED) for x in named}
    explanation = Explanation(_products(program, notes, _updates(jaxpr), uses))
    explanation.dequantized = tuple(
        f"a {x.aval.shape} weight is dequantized for {use} at {Site().of(x.equation).source}"
        for x, use in uses.items()
    )
    return explanation


def _products(
    program: Program, notes: Any, updates: set[core.Var], dequantized: dict[Value, str]
) -> Iterator[Product]:
    fed = {x: downstream([x], functools.partial(_is_made_of, x)) for x in dequantized}
    for value in program.equations:
        site, products = value.site, our_products(value, value.site)
        if value.operation in (DENSE, RAGGED, "scaled_dot"):
            products = [dataclasses.replace(value.product, reason=_why_not_ours(value))]
        if not updates.isdisjoint(value.equation.outvars):
            reason = "XLA does the update after this gradient inside its own kernel"
            products = [dataclasses.replace(products[0], kernel=None, reason=reason, copies=())]
        if note := notes.get(key_of(value.equation)):
            products = [with_note(product, note, value) for product in products]
        elif why := site.marked("whole"):
            products = [dataclasses.replace(product, why_not_fused=why) for product in products]
        # A product's derivatives inherit its marks, but do not repeat its copy.
        copy = None if "transpose(" in site.names else site.marked("copy")
        uses = dict.fromkeys(use for x, use in dequantized.items() if value in fed[x])
        before = [*filter(None, [copy]), *(f"a weight is dequantized for {use}" for use in uses)]
        for product in products:
            copies = (*before, *product.copies)
            why_no_recipe = product.why_no_recipe or site.marked("plain")
            yield dataclasses.replace(product, why_no_recipe=why_no_recipe, copies=copies)


def _is_made_of(weight: Value, value: Value) -> bool:
    """Whether a value may still be that weight, scaled or cut, and not what a layer made of it."""
    is_matrix = getattr(value.aval, "ndim", 0) >= 2
    return is_matrix and not value.multiplies and value.aval.size <= weight.aval.size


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
