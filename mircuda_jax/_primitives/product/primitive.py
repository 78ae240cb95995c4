"""The product's primitive: how it is called, and what it gives.

Its operands are the leaves of an `Inputs`, whose structure is the parameter `tree`, and its other
parameter is a `Spec`. Its results are the product or the layer, and then any kept products.
"""

from typing import Any

import jax
from jax.extend import core

from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._jax.avals import Aval, reshaped
from mircuda_jax._jax.equations import through_jit

product_p = core.Primitive("mircuda_product")
product_p.multiple_results = True

_jitted = through_jit(product_p)


def product(inputs: Inputs, spec: Spec) -> list[jax.Array]:
    leaves, tree = jax.tree.flatten(inputs)
    return product_p.bind(*leaves, tree=tree, spec=spec)


def result_types(*avals: Aval, tree: Any, spec: Spec) -> list[Aval]:
    inputs = tree.unflatten(avals)
    dtypes = spec.result_dtypes(len(inputs.weights))
    return [reshaped(avals[0], inputs.result_shape, dtype, spec.sharding) for dtype in dtypes]


def run_eagerly(*leaves: Any, tree: Any, spec: Spec) -> Any:
    """Every trace of an activation is a new object, and must not be a new compilation."""
    return _jitted(*leaves, tree=tree, spec=spec.with_epilogue(activation=None))


def drop_unused_products(used: list[bool], equation: core.JaxprEqn) -> core.JaxprEqn:
    if any(used[1:]):
        return equation
    spec = equation.params["spec"].with_epilogue(keeps_products=False)
    return equation.replace(params={**equation.params, "spec": spec}, outvars=equation.outvars[:1])


def as_dot_general(*avals: Aval, tree: Any, spec: Spec) -> dict[str, Any]:
    """For a remat policy, which asks only whether there are batch axes."""
    inputs = tree.unflatten(avals)
    batch = (0,) if inputs.tokens.batch and inputs.weight.batch else ()
    return {"dimension_numbers": (((len(batch) + 1,),) * 2, (batch, batch))}
