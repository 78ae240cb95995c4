"""The product's primitive: how it is called, and what it gives.

Its operands are the leaves of an `Inputs`, whose structure is the parameter `tree`, and its other
parameter is a `Spec`. Its results are its epilogue's, or else the bare product.
"""

from typing import Any

import jax
from jax.extend import core

from mircuda_jax._core.layer import is_layer, keeping_products
from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._jax.avals import Aval, reshaped, types_of
from mircuda_jax._jax.equations import through_jit
from mircuda_jax._primitives.pointwise import pruned, tail_types

product_p = core.Primitive("mircuda_product")
product_p.multiple_results = True

_jitted = through_jit(product_p)


def product(inputs: Inputs, spec: Spec) -> list[jax.Array]:
    leaves, tree = jax.tree.flatten(inputs)
    return product_p.bind(*leaves, tree=tree, spec=spec)


def result_types(*avals: Aval, tree: Any, spec: Spec) -> list[Aval]:
    inputs = tree.unflatten(avals)
    bare = reshaped(avals[0], inputs.result_shape, spec.dtype, spec.sharding)
    return tail_types(spec.epilogue, inputs.domain, bare) if spec.epilogue else [bare]


def run_eagerly(*leaves: Any, tree: Any, spec: Spec) -> Any:
    """Every trace of an activation is a new object, and must not be a new compilation."""
    return _jitted(*leaves, tree=tree, spec=spec.replace(activation=None))


def drop_unused(used: list[bool], equation: core.JaxprEqn) -> core.JaxprEqn:
    """A layer may yet be differentiated, so it keeps its form: all of its products, or none."""
    spec, tree = equation.params["spec"], equation.params["tree"]
    if all(used):
        return equation
    inputs = tree.unflatten(equation.invars)
    if not is_layer(spec.epilogue, len(inputs.weights), spec.dtype):
        domain = tree.unflatten(types_of(equation.invars)).domain
        tail, kept, results = pruned(spec.epilogue, domain, used, equation)
        inputs = inputs._replace(extras=tuple(inputs.extras[i] for i in kept))
    elif any(used[1:]):
        return equation
    else:
        tail, results = keeping_products(spec.epilogue, 0, spec.dtype), list(equation.outvars[:1])
    operands, tree = jax.tree.flatten(inputs)
    parameters = {"tree": tree, "spec": spec.replace(epilogue=tail)}
    return equation.replace(params=parameters, invars=operands, outvars=results)


def as_dot_general(*avals: Aval, tree: Any, spec: Spec) -> dict[str, Any]:
    """For a remat policy, which asks only whether there are batch axes."""
    inputs = tree.unflatten(avals)
    batch = (0,) if inputs.tokens.batch and inputs.weight.batch else ()
    return {"dimension_numbers": (((len(batch) + 1,),) * 2, (batch, batch))}
