"""The tangents of a fused layer's products, which are those that the products have alone."""

from collections.abc import Sequence

import jax
import numpy as np

from mircuda_jax._core.operands import Operand
from mircuda_jax._jax.transforms import added, is_live
from mircuda_jax._primitives.bare_products import Parameters, multiply
from mircuda_jax._primitives.scaled_dot import Context
from mircuda_jax._primitives.tangent_dot import tangent_dot
from mircuda_jax._primitives.training import first_order, second_order

# The tokens, then each weight.
Operands = Sequence[Operand]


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
    forward, parts = list(operands), []
    for i, (tokens, weight, terms) in enumerate(first_order(operands, changes, context), 1):
        forward[0], forward[i] = tokens, weight
        pair, its_changes = (operands[0], operands[i]), (changes[0], changes[i])
        parts.append(second_order(pair, its_changes, dtype, context))
        if any(terms):
            parts[-1].append(tangent_dot(terms, dtype, context))
    return forward, parts
