"""The products inside a fused layer, as the equations that they would be by themselves.

Tracing `matmul`, or a `vmap` of it, and stopping at its product leaves promotion, quantization
formats and errors to the code that already has them.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import primitives

from mircuda_jax._core.operands import Operand
from mircuda_jax._core.steps import Unfusable
from mircuda_jax._jax.avals import Aval, types_of
from mircuda_jax._jax.tracing import bind
from mircuda_jax._primitives.plain_dot import plain_dot_p
from mircuda_jax._primitives.scaled_dot import scaled_dot_p

# Those of the product's own primitive, less the ones that its operands imply.
Parameters = tuple[tuple[str, Any], ...]


def as_equation(
    tokens: Operand, weight: Operand, product: Parameters
) -> tuple[core.Primitive, list[Any], dict[str, Any]]:
    """The primitive, operands and parameters. With no format, `[..., K]` meets `[K, N]`."""
    leaves, tree = jax.tree.flatten((tokens, weight))
    if tokens.format is not None:
        return scaled_dot_p, leaves, dict(product, tree=tree)
    numbers = ((tokens.values.ndim - 1,), (0,)), ((), ())
    return plain_dot_p, leaves, dict(product, dimension_numbers=numbers)


def multiply(tokens: Operand, weight: Operand, product: Parameters) -> jax.Array:
    primitive, leaves, parameters = as_equation(tokens, weight, product)
    return primitive.bind(*leaves, **parameters)


def product_type(tokens: Operand, weight: Operand, product: Parameters) -> Aval:
    """For operands that hold abstract values."""
    primitive, avals, parameters = as_equation(tokens, weight, product)
    return primitive.abstract_eval(*avals, **parameters)[0]


class TracedProduct:
    """A call that ends in one product of tokens and a matrix, whose result is at most reshaped.

    Nothing enters the caller's own trace before `operands` is called.
    """

    def __init__(self, function: Callable[..., jax.Array], *args: Any) -> None:
        self._args = args
        self._traced = jax.make_jaxpr(function)(*args)
        self.result = self._traced.out_avals[0]
        found = [e for e in self._traced.jaxpr.eqns if e.primitive is not primitives.reshape_p]
        if not found or found[-1].primitive not in (plain_dot_p, scaled_dot_p):
            raise Unfusable("the product is transposed, converted or resharded afterwards")
        self._equation = equation = found[-1]
        implied = ("tree", "dimension_numbers")
        self.parameters = tuple(item for item in equation.params.items() if item[0] not in implied)
        self.shape = types_of(equation.outvars)[0].shape
        self.types = tokens, weight = self._as_operands(types_of(equation.invars))
        is_batched = weight.values.ndim != 2 or tokens.batch
        if is_batched or as_equation(tokens, weight, self.parameters)[2] != equation.params:
            raise Unfusable("the product is not of tokens and one matrix")

    def _as_operands(self, leaves: list[Any]) -> tuple[Operand, Operand]:
        if self._equation.primitive is scaled_dot_p:
            return self._equation.params["tree"].unflatten(leaves)
        return Operand(leaves[0], row_axes=leaves[0].ndim - 1), Operand(leaves[1], k_major=False)

    def operands(self) -> tuple[Operand, Operand]:
        """Evaluates the call as far as its product."""
        jaxpr = self._traced.jaxpr
        inputs = [*self._traced.consts, *map(jnp.asarray, jax.tree.leaves(self._args))]
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
        for equation in jaxpr.eqns:
            values = [v.val if isinstance(v, core.Literal) else known[v] for v in equation.invars]
            if equation is self._equation:
                break
            with equation.ctx.manager:
                known.update(zip(equation.outvars, bind(equation, values), strict=True))
        return self._as_operands(values)
