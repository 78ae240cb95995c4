"""Lets `jax.checkpoint`'s policies, such as `dots_saveable`, see our products as dots.

Policies compare primitives by identity, so they are asked about JAX's own `dot_general`.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jax.extend.core.primitives import dot_general_p
from jax.interpreters import partial_eval

from mircuda_jax._jax.avals import types_of

_SAVED = "mircuda_product"


def treat_as_dot(
    primitive: core.Primitive,
    as_dot: Callable[..., dict[str, Any]],
    unfused: Callable[..., Any] = lambda *_, **__: None,
) -> None:
    """`as_dot` gives a `dot_general`'s parameters from the primitive's types and parameters.

    `unfused` gives the primitive's results from bare products, or `None` if it is one.
    """

    def saves(policy: Any, avals: Any, parameters: dict[str, Any]) -> bool:
        """The verdict's types are private; an offloaded result is simply saved."""
        verdict = policy(dot_general_p, *avals[:2], **as_dot(*avals, **parameters))
        return verdict is True or type(verdict).__name__ in ("SaveableType", "Offloadable")

    def rule(policy: Any, unknown: Any, available: Any, equation: core.JaxprEqn) -> Any:
        pairs = zip(equation.invars, available, strict=True)
        needed = [var for var, there in pairs if isinstance(var, core.Var) and not there]
        yes, no = [True] * len(equation.outvars), [False] * len(equation.outvars)
        if any(unknown):
            return None, equation, yes, yes, needed
        if saves(policy, types_of(equation.invars), equation.params):
            return equation, None, no, no, []
        return equation, equation, no, yes, needed

    def bind_with_trace(trace: Any, operands: Any, avals: Any, parameters: Any, /) -> Any:
        """`jax_remat3` keeps its rules private, but has one for a named value, which we borrow."""
        policy = trace.policy if type(trace).__name__ == "RematTrace" else None
        if policy is None or not saves(policy, avals, parameters):
            return usual(trace, operands, avals, parameters)
        with core.set_current_trace(trace):
            # It comes before differentiation, when a layer does not yet keep its products.
            if results := unfused(*operands, **parameters):
                return results
            results = usual(trace, operands, avals, parameters)
            trace.policy = jax.checkpoint_policies.save_only_these_names(_SAVED)
            try:
                return jax.tree.map(lambda y: checkpoint_name(y, _SAVED), results)
            finally:
                trace.policy = policy

    usual = primitive.bind_with_trace
    primitive.bind_with_trace = bind_with_trace  # type: ignore[method-assign]
    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = rule
