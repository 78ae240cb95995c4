"""The derivatives of quantized products, dense and ragged.

The JVP quantizes each pending operand both ways from one read. One copy feeds the forward product,
and the transposed one is all that `_tangent_dot.py` keeps for the backward pass.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import ad

from mircuda_jax import _ragged_dot
from mircuda_jax._groups import Groups, is_along_rows
from mircuda_jax._operands import Format, Operand
from mircuda_jax._ragged_dot import ragged_dot_p
from mircuda_jax._recipes import activation_format
from mircuda_jax._scaled_dot import Context, scaled_dot_p
from mircuda_jax._tangent_dot import (
    Term,
    added,
    quantize_tokens,
    quantized_product,
    tangent_dot,
    through,
    unquantized_dot,
)


def copies_of(
    operand: Operand, backward: Format | None, context: Context, groups: Groups | None = None
) -> tuple[Operand, Operand]:
    """An operand for the forward product, and its transpose for the other operand's gradient."""
    if operand.is_quantized or backward is None or context.recipe.gradient_storage is None:
        return operand, operand.T
    return quantize_tokens(operand, (operand.format, backward), context, groups)


def through_quantized(
    function: Callable[..., jax.Array], leaves: Sequence[Any], tangents: Sequence[Any], tree: Any
) -> list[jax.Array]:
    """What quantized operands' tangents add to a derivative, which is then a second one."""
    is_quantized = jax.tree.leaves(
        jax.tree.map(
            lambda x: jax.tree.map(lambda _: isinstance(x, Operand) and x.is_quantized, x),
            tree.unflatten(leaves),
            is_leaf=lambda x: isinstance(x, Operand),
        )
    )
    return through(function, leaves, tangents, is_quantized)


def _product_jvp(
    leaves: Any, tangents: Any, *, tree: Any, dtype: np.dtype, context: Context
) -> Any:
    a, b, *rest = tree.unflatten(leaves)
    groups = rest[0] if rest else None
    da, db = (
        None if t.is_quantized or type(t.values) is ad.Zero else t
        for t in tree.unflatten(tangents)[:2]
    )

    def unquantized(*leaves: Any) -> jax.Array:
        a, b = tree.unflatten(leaves)[:2]
        return unquantized_dot(a, b, dtype, context, groups)

    parts = through_quantized(unquantized, leaves, tangents, tree)
    if groups is not None and not is_along_rows(b):
        # This is already a weight gradient, and its own derivatives are not quantized.
        parts += [unquantized_dot(da, b, dtype, context, groups)] if da else []
        parts += [unquantized_dot(a, db, dtype, context, groups)] if db else []
        return quantized_product(a, b, dtype, context, groups), added(parts)

    forward_a, transposed_a = copies_of(
        a, db and activation_format(context.recipe), context, groups
    )
    forward_b, transposed_b = copies_of(b, da and b.format, context)
    y = quantized_product(forward_a, forward_b, dtype, context, groups)
    if da or db:
        terms = da and Term(da, transposed_b), db and Term(db, transposed_a)
        parts.append(tangent_dot(terms, dtype, context, groups))
    return y, added(parts) if parts else ad.Zero(jax.typeof(y).to_tangent_aval())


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
