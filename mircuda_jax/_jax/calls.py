"""Primitives that hold a jaxpr: what JAX's say of their bodies, and how ours is seen through."""

import operator
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import checkify
from jax.extend import core
from jax.interpreters import partial_eval

from mircuda_jax._jax.avals import types_of

# The effects that need no rule of a primitive that holds them. References do, and `checkify`'s.
_PLAIN_EFFECTS = ("NamedAxisEffect", "DebugEffect", "IOEffect")


def _is_staging(trace: Any, operands: Sequence[Any] = ()) -> bool:
    """Partial evaluation hands on what has only known operands, as a custom JVP's primal part."""
    if type(trace).__name__ == "JaxprTrace":
        are_known = all(trace.to_jaxpr_tracer(x).is_known() for x in operands)
        return are_known and _is_staging(trace.parent_trace)
    return type(trace).__name__ == "DynamicJaxprTrace"


def is_staging() -> bool:
    """Whether the innermost transformation only records operations, as `jit` does."""
    with core.take_current_trace() as trace:
        return _is_staging(trace)


def why_not_held(jaxpr: core.Jaxpr) -> str | None:
    """If JAX must still rewrite something in it before it is lowered."""
    variables = *jaxpr.constvars, *jaxpr.outvars
    if not all(isinstance(x, jax.core.ShapedArray) and not x.is_high for x in types_of(variables)):
        return "the function takes or gives references, or other things that are no plain arrays"
    names = {type(x).__name__ for x in jaxpr.effects}
    other = min((x for x in names if not x.endswith(_PLAIN_EFFECTS)), default=None)
    return other and f"the function uses references or checks ({other})"


def make_transparent(primitive: core.Primitive) -> None:
    """Lets every transformation but staging see the operations of the primitive's `jaxpr`."""

    def bind_with_trace(trace: Any, operands: Any, avals: Any, parameters: Any, /) -> Any:
        if _is_staging(trace, operands):
            return usual(trace, operands, avals, parameters)
        with core.set_current_trace(trace):
            return core.jaxpr_as_fun(core.ClosedJaxpr(parameters["jaxpr"], ()))(*operands)

    def check(*args: Any, jaxpr: core.Jaxpr, **_: Any) -> Any:
        """As a `cond` with one branch."""
        first, only = len(args) - len(jaxpr.invars), core.ClosedJaxpr(jaxpr, ())
        as_cond = rules[core.primitives.cond_p]
        return as_cond(*args[:first], np.int32(0), *args[first:], branches=(only,))

    def split(policy: Any, unknown: Any, available: Any, equation: core.JaxprEqn) -> Any:
        """As a plain call. `checkpoint` meets the primitive if a custom derivative has bound it."""
        body, call = core.ClosedJaxpr(equation.params["jaxpr"], ()), core.primitives.closed_call_p
        as_call = equation.replace(primitive=call, params={"call_jaxpr": body})
        return splits[call](policy, unknown, available, as_call)

    splits = partial_eval.partial_eval_jaxpr_custom_rules
    splits[primitive] = split
    usual = primitive.bind_with_trace
    primitive.bind_with_trace = bind_with_trace  # type: ignore[method-assign]
    # `checkify` interprets jaxprs itself, by a table that it does not export.
    rules = getattr(sys.modules[checkify.checkify.__module__], "error_checks", {})
    rules[primitive] = check


def carried(loop: core.JaxprEqn, body: core.Jaxpr) -> range:
    """Which operands of an equation are its carry, if it is a loop. They are its first results."""
    results, end = loop.outvars, len(loop.invars)
    if loop.primitive.name == "while":
        return range(end - len(results), end)
    if loop.primitive.name != "scan":
        return range(0)

    def count_stacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        ranks = ([getattr(x.aval, "ndim", 0) for x in side] for side in (outer, inner))
        return sum(map(operator.ne, *ranks))

    end -= count_stacked(loop.invars, body.invars)
    return range(end - len(results) + count_stacked(results, body.outvars), end)
