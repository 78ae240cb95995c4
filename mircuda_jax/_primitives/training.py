"""The derivatives of quantized products, dense and ragged.

The JVP quantizes each pending operand both ways from one read. One copy feeds the forward product,
and the transposed one is all that `_tangent_dot.py` keeps for the backward pass.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import ad

from mircuda_jax._core.groups import Groups, is_along_rows
from mircuda_jax._core.operands import Format, Operand
from mircuda_jax._jax.transforms import added, is_live, partial_jvp, zero_tangent
from mircuda_jax._primitives import ragged_dot as _ragged_dot
from mircuda_jax._primitives.ragged_dot import ragged_dot_p
from mircuda_jax._primitives.scaled_dot import Context, scaled_dot_p
from mircuda_jax._primitives.tangent_dot import (
    Term,
    Terms,
    quantize_tokens,
    quantized_product,
    tangent_dot,
    unquantized_dot,
)
from mircuda_jax._recipes import activation_format


def _copies_of(
    operand: Operand, backward: Format | None, context: Context, groups: Groups | None = None
) -> tuple[Operand, Operand]:
    """An operand for the forward product, and its transpose for the other operand's gradient."""
    if operand.is_quantized or backward is None or context.recipe.gradient_storage is None:
        return operand, operand.T
    return quantize_tokens(operand, operand.format, backward, context, groups)


def _if_pending(change: Operand) -> Operand | None:
    """An operand's tangent, unless it is zero or the operand is already quantized."""
    return change if is_live(change.values) and not change.is_quantized else None


def first_order(
    operands: Sequence[Operand],
    changes: Sequence[Operand],
    context: Context,
    groups: Groups | None = None,
) -> Iterator[tuple[Operand, Operand, Terms]]:
    """For each weight, the forward product's operands and the terms of its tangent.

    `operands` are the tokens and then the weights, and `changes` hold their tangents. The tokens
    are quantized once for all of the weights.
    """
    (a, *weights), (da, *dbs) = operands, map(_if_pending, changes)
    backward = activation_format(context.recipe) if any(dbs) else None
    forward_a, transposed_a = _copies_of(a, backward, context, groups)
    for b, db in zip(weights, dbs, strict=True):
        forward_b, transposed_b = _copies_of(b, b.format if da else None, context)
        terms = Term(da, transposed_b) if da else None, Term(db, transposed_a) if db else None
        yield forward_a, forward_b, terms


def second_order(
    pair: Sequence[Operand],
    changes: Sequence[Operand],
    dtype: np.dtype,
    context: Context,
    groups: Groups | None = None,
) -> list[jax.Array]:
    """What quantized operands' tangents add to a derivative, which is then a second one."""
    leaves, tree = jax.tree.flatten(pair)

    def unquantized(*leaves: Any) -> jax.Array:
        a, b = jax.tree.unflatten(tree, leaves)
        return unquantized_dot(a, b, dtype, context, groups)

    tangents = jax.tree.leaves(changes, is_leaf=lambda x: type(x) is ad.Zero)
    is_quantized = [x.is_quantized for x in pair for _ in jax.tree.leaves(x)]
    return partial_jvp(unquantized, leaves, tangents, is_quantized)


def _product_jvp(
    leaves: Any, tangents: Any, *, tree: Any, dtype: np.dtype, context: Context
) -> Any:
    a, b, *rest = tree.unflatten(leaves)
    groups, changes = rest[0] if rest else None, tree.unflatten(tangents)[:2]
    parts = second_order((a, b), changes, dtype, context, groups)
    if groups is not None and not is_along_rows(b):
        # This is already a weight gradient, and its own derivatives are not quantized.
        da, db = map(_if_pending, changes)
        parts += [unquantized_dot(da, b, dtype, context, groups)] if da else []
        parts += [unquantized_dot(a, db, dtype, context, groups)] if db else []
        return quantized_product(a, b, dtype, context, groups), added(parts)

    [(a, b, terms)] = first_order((a, b), changes, context, groups)
    y = quantized_product(a, b, dtype, context, groups)
    if any(terms):
        parts.append(tangent_dot(terms, dtype, context, groups))
    return y, added(parts) if parts else zero_tangent(y)


def _ragged_dot_jvp(leaves: Any, tangents: Any, **parameters: Any) -> Any:
    if parameters["recipe"] is None:
        return _ragged_dot.plain_jvp(leaves, tangents, **parameters)
    context = Context(parameters["recipe"], parameters["options"], parameters["sharding"])
    tree, dtype = parameters["tree"], parameters["dtype"]
    return _product_jvp(leaves, tangents, tree=tree, dtype=dtype, context=context)


def _product_transpose(
    primitive: core.Primitive, cotangent: Any, *leaves: Any, **parameters: Any
) -> Any:
    """For a product applied to a tangent directly, as in a user's `custom_jvp` rule."""
    (linear,) = (i for i, leaf in enumerate(leaves) if ad.is_undefined_primal(leaf))

    def product(x: jax.Array) -> jax.Array:
        return primitive.bind(*leaves[:linear], x, *leaves[linear + 1 :], **parameters)

    _, pull_back = jax.vjp(product, ad.zeros_like_aval(leaves[linear].aval))
    (gradient,) = pull_back(ad.instantiate_zeros(cotangent))
    return [gradient if i == linear else None for i in range(len(leaves))]


def _ragged_dot_transpose(cotangent: Any, *leaves: Any, **parameters: Any) -> Any:
    if parameters["recipe"] is None:
        return _ragged_dot.plain_transpose(cotangent, *leaves, **parameters)
    return _product_transpose(ragged_dot_p, cotangent, *leaves, **parameters)


ad.primitive_jvps[scaled_dot_p] = _product_jvp
ad.primitive_transposes[scaled_dot_p] = functools.partial(_product_transpose, scaled_dot_p)
ad.primitive_jvps[ragged_dot_p] = _ragged_dot_jvp
ad.primitive_transposes[ragged_dot_p] = _ragged_dot_transpose
