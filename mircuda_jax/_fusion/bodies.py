"""Rewrites the jaxprs that an equation holds, without tracing them."""

import re
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from mircuda_jax._primitives.plain_dot import plain_dot_p
from mircuda_jax._primitives.product import product_p
from mircuda_jax._primitives.quantizer import quantize_p

FUSE = "mircuda_fuse"
# Bodies that are evaluated once, in place, and the parameter that holds each.
CALLS = {
    **dict.fromkeys(("jit", "remat2", "checkpoint", FUSE), "jaxpr"),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
}
# The pass looks into no other body, such as a Pallas kernel's.
ENTERED = {*CALLS, "scan", "while", "cond", "shard_map"}

# Reasons from `_models/neighbours.py`, as they are marked.
_LENT = re.compile(r"(after it|an operand's convert) inside its own kernel]")

Rewrite = Callable[[core.Jaxpr], core.Jaxpr]


def with_bodies(equation: core.JaxprEqn, rewrite: Rewrite) -> core.JaxprEqn:
    """The equation, with `rewrite` applied to each body that the pass looks into."""

    def rewritten(x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(rewritten, x))
        if isinstance(x, core.Jaxpr):
            return rewrite(x)
        # Before jax 0.11 a body with constants was a wrapper around one without.
        return x.replace(jaxpr=rewrite(x.jaxpr)) if isinstance(x, core.ClosedJaxpr) else x

    if equation.primitive.name not in ENTERED:
        return equation
    return equation.replace(params={name: rewritten(x) for name, x in equation.params.items()})


def everywhere(jaxpr: core.Jaxpr, change: Callable[[core.JaxprEqn], core.JaxprEqn]) -> core.Jaxpr:
    """With `change` applied to every equation, in the bodies too."""
    within = (with_bodies(x, lambda body: everywhere(body, change)) for x in jaxpr.eqns)
    return jaxpr.replace(eqns=list(map(change, within)))


def holds_ours(jaxpr: core.Jaxpr) -> bool:
    return any(
        x.primitive in (plain_dot_p, product_p, quantize_p)
        or is_lent_to_xla(x)
        or any(map(holds_ours, core.jaxprs_in_params(x.params)))
        for x in jaxpr.eqns
    )


def is_lent_to_xla(equation: core.JaxprEqn) -> bool:
    """Whether `accelerate` left a product, or the one that it derives from, to XLA for work that we
    could do as well."""
    is_dot = equation.primitive is core.primitives.dot_general_p
    return is_dot and bool(_LENT.search(str(equation.source_info.name_stack)))


def without_barrier(body: core.Jaxpr) -> core.Jaxpr:
    """For a loop's body. If it is a single recomputation, that needs no barrier to keep it apart
    from the forward pass, and the barrier would cost a copy of each layer that the loop cuts."""
    heavy = [x for x in body.eqns if x.primitive.name in ENTERED or _multiplies(x)]
    if len(heavy) != 1 or "prevent_cse" not in heavy[0].params:
        return body
    free = heavy[0].replace(params={**heavy[0].params, "prevent_cse": False})
    return body.replace(eqns=[free if x is heavy[0] else x for x in body.eqns])


def _multiplies(equation: core.JaxprEqn) -> bool:
    return equation.primitive in (plain_dot_p, product_p) or "dot" in equation.primitive.name


def opened(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """With its constants as its first arguments."""
    variables, names = [*jaxpr.constvars, *jaxpr.invars], jaxpr.debug_info.with_unknown_names()
    return core.Jaxpr((), variables, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, names, jaxpr.is_high)


def without_dead_code(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """No derivative is still to come, so the sources of quantized copies are dead too."""

    def without_sources(equation: core.JaxprEqn) -> core.JaxprEqn:
        if equation.primitive is not product_p:
            return equation
        inputs = equation.params["tree"].unflatten(equation.invars).without_sources()
        operands, tree = jax.tree.flatten(inputs)
        return equation.replace(invars=operands, params={**equation.params, "tree": tree})

    return partial_eval.dce_jaxpr(everywhere(jaxpr, without_sources), True, instantiate=True)[0]
