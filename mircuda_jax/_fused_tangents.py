"""The tangents of a fused layer's products, which are those that the products have alone."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import ad

from mircuda_jax._bare_products import Parameters, multiply
from mircuda_jax._operands import Operand
from mircuda_jax._recipes import activation_format
from mircuda_jax._scaled_dot import Context
from mircuda_jax._tangent_dot import Term, added, tangent_dot, unquantized_dot
from mircuda_jax._training import copies_of, through_quantized

# The tokens, then each weight.
Operands = Sequence[Operand]


def is_live(tangent: Any) -> bool:
    return tangent is not None and type(tangent) is not ad.Zero


def differentiate(
    operands: Operands, changes: Operands, product: Parameters
) -> tuple[Operands, list[jax.Array | None]]:
    """The operands for the forward products, and each product's tangent unless it is zero."""
    if operands[0].format is None:
        parts = [
            [
                multiply(a, b, product)
                for a, b in ((changes[0], weight), (operands[0], change))
                if is_live(a.values) and is_live(b.values)
            ]
            for weight, change in zip(operands[1:], changes[1:], strict=True)
        ]
    else:
        operands, parts = _quantized(operands, changes, **dict(product))
    return operands, [added(terms) if terms else None for terms in parts]


def _quantized(
    operands: Operands, changes: Operands, *, dtype: np.dtype, context: Context
) -> tuple[Operands, list[list[jax.Array]]]:
    """As in `_training.py`, but the tokens are quantized once for all of the weights."""
    a, *bs = operands
    da, *dbs = (None if t.is_quantized or not is_live(t.values) else t for t in changes)
    backward = activation_format(context.recipe) if any(dbs) else None
    forward_a, transposed_a = copies_of(a, backward, context)
    forward, parts = [forward_a], []
    for b, db, change in zip(bs, dbs, changes[1:], strict=True):
        forward_b, transposed_b = copies_of(b, b.format if da else None, context)
        forward.append(forward_b)
        parts.append(_second_order((a, b), (changes[0], change), dtype, context))
        if da or db:
            terms = Term(da, transposed_b) if da else None, Term(db, transposed_a) if db else None
            parts[-1].append(tangent_dot(terms, dtype, context))
    return forward, parts


def _second_order(
    pair: Operands, changes: Operands, dtype: np.dtype, context: Context
) -> list[jax.Array]:
    leaves, tree = jax.tree.flatten(pair)

    def unquantized(*leaves: Any) -> jax.Array:
        a, b = jax.tree.unflatten(tree, leaves)
        return unquantized_dot(a, b, dtype, context)

    tangents = jax.tree.leaves(changes, is_leaf=lambda x: type(x) is ad.Zero)
    return through_quantized(unquantized, leaves, tangents, tree)
