"""Lowers a function that does one thing on CUDA and another elsewhere."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir

from mircuda_jax._cuda.runtime import beside_collectives, setting
from mircuda_jax._jax.avals import mesh_of
from mircuda_jax._jax.lowering import (
    constrained_to_types,
    device_count,
    lower_retyped,
    lowering_platforms,
    safe_to_slice,
)
from mircuda_jax._sharding.partitioning import by_platform, is_unreduced, lower_as_unreduced

# Our own rules look at the operations that made their operands, so JAX may not cache them. They
# hand the rest of their work to this primitive, whose lowering it does cache.
_shared_p = core.Primitive("mircuda_shared")
_shared_p.multiple_results = True


def lower_by_platform(
    context: mlir.LoweringRuleContext,
    values: Sequence[Any],
    function: Callable[..., Any],
    *static: Hashable,
) -> Any:
    """Lowers `function(on_cuda, *static, *arrays)`, which need not follow sharding types.

    Calls with the same function, `static` arguments and types are traced and lowered only once.
    """
    how = {"function": function, "static": static, "results": tuple(context.avals_out)}
    values = safe_to_slice(context, values)
    if is_unreduced(context.avals_out):
        return lower_as_unreduced(context, *lower_retyped(context, values, _flat(context, **how)))
    return mlir.lower_fun(functools.partial(_shared_p.bind, **how))(context, *values)


def _flat(context: mlir.LoweringRuleContext, function: Any, static: Any, results: Any) -> Any:
    def run(on_cuda: bool, *arrays: jax.Array) -> list[jax.Array]:
        with setting(beside_collectives, device_count(context) > 1):
            found = jax.tree.leaves(function(on_cuda, *static, *arrays))
        return [y.reshape(like.shape) for y, like in zip(found, results, strict=True)]

    return by_platform(lowering_platforms(context), run)


def _lower(context: mlir.LoweringRuleContext, *values: Any, **how: Any) -> Any:
    function = _flat(context, **how)
    if mesh_of([*context.avals_in, *context.avals_out]).explicit_axes:
        return constrained_to_types(context, lower_retyped(context, values, function))
    if len(lowering_platforms(context)) > 1:  # in `shard_map`, only XLA's branch would vary
        return lower_retyped(context, values, function)
    return mlir.lower_fun(function)(context, *values)


_shared_p.def_abstract_eval(lambda *_, results, **__: results)
mlir.register_lowering(_shared_p, _lower)
