"""Lowers a fused layer to one kernel, or to its products and XLA's own operations."""

import functools
from collections.abc import Sequence
from typing import Any

from jax.interpreters import mlir

from mircuda_jax import _compat, _plain_dot, _scaled_dot
from mircuda_jax._bare_products import Parameters, as_equation, product_type
from mircuda_jax._fused_dot import fused_dot_p, unfused
from mircuda_jax._lowering import Request


def request(avals: Sequence[_compat.Aval], *, tree: Any, product: Parameters, **_: Any) -> Request:
    """What an equation of the primitive asks for, for each of its weights."""
    layer = tree.unflatten(avals)
    primitive, pair, parameters = as_equation(layer.tokens, layer.weights[0], product)
    if primitive is _scaled_dot.scaled_dot_p:
        return _scaled_dot.request(pair, **parameters)
    return _plain_dot.request(
        pair, product_type(layer.tokens, layer.weights[0], product), **parameters
    )


def _lower(context: mlir.LoweringRuleContext, *values: Any, **parameters: Any) -> Any:
    return mlir.lower_fun(functools.partial(unfused, **parameters))(context, *values)


# Not cached, because the rule looks at the operations that made its operands.
mlir.register_lowering(fused_dot_p, _lower, cacheable=False)
