"""Results whose sum over some mesh axes is still to come, as jax 0.12 and later represent them.

There, before lowering, such an array becomes an ordinary one with a leading axis for each of those
mesh axes, which holds the terms. Every primitive that can make one has to say how.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from mircuda_jax._jax.avals import Aval
from mircuda_jax._jax.equations import through_jit

# The operands of another primitive -> the stacked terms of its `result`.
_terms_p = core.Primitive("mircuda_terms")


def stacked_type(aval: Aval) -> Aval:
    """The type that a result has while lowering."""
    return aval.lo_ty()[0]


def allow(
    primitive: core.Primitive,
    sharding_of: Callable[[dict[str, Any]], jax.NamedSharding | None],
    lower: Callable[..., Any],
) -> None:
    """For a primitive whose rule `lower` returns values of the `stacked_type`."""

    def result_of(*avals: Any, **parameters: Any) -> Any:
        """Only an equation with a single result can be unreduced."""
        return jax.tree.leaves(primitive.abstract_eval(*avals, **parameters)[0])[0]

    def is_stacked(*avals: Any, **parameters: Any) -> bool:
        sharding = sharding_of(parameters)
        is_unreduced = sharding is not None and bool(sharding.spec.unreduced)
        return is_unreduced and result_of(*avals, **parameters).is_high

    def to_stacked(*operands: jax.Array, **parameters: Any) -> Any:
        result = result_of(*map(jax.typeof, operands), **parameters)
        given = tuple(parameters.items())
        y = result.raise_val(_terms_p.bind(*operands, lower=lower, result=result, given=given))
        return [y] if primitive.multiple_results else y

    primitive.is_high, primitive.to_lojax = is_stacked, to_stacked  # type: ignore[method-assign]


def _lower(
    context: mlir.LoweringRuleContext, *values: Any, lower: Any, result: Any, given: Any
) -> Any:
    return lower(context.replace(avals_out=[result]), *values, **dict(given))


_terms_p.def_abstract_eval(lambda *_, result, **__: stacked_type(result))
_terms_p.def_impl(through_jit(_terms_p))
mlir.register_lowering(_terms_p, _lower, cacheable=False)
