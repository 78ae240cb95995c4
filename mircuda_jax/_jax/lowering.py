"""What a lowering rule can learn from its context, and how it lowers a function."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.mlir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from mircuda_jax._jax.avals import NO_MESH, shapes_of, splits_arrays
from mircuda_jax._jax.producers import sources_of


def lowering_platforms(context: mlir.LoweringRuleContext) -> Sequence[str]:
    """A rule's own platforms are set only under `lax.platform_dependent`."""
    return context.platforms or context.module_context.platforms


def is_exported(context: mlir.LoweringRuleContext) -> bool:
    """Whether the module may be compiled by another process, which has none of our callbacks."""
    module = context.module_context
    return module.lowering_parameters.for_export or len(module.platforms) > 1


def is_partitioned(context: mlir.LoweringRuleContext) -> bool:
    """As `spans_devices`, but certain. Inside `shard_map` the context has a mesh."""
    axes: Any = context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return splits_arrays(axes.mesh, axes.manual_axes)
    return bool(getattr(axes, "num_devices", 1) > 1)


def device_count(context: mlir.LoweringRuleContext) -> int:
    axes: Any = context.module_context.axis_context
    return (
        axes.mesh.size
        if isinstance(axes, mlir.SPMDAxisContext)
        else getattr(axes, "num_devices", 1)
    )


def lower_first(
    context: mlir.LoweringRuleContext, values: Sequence[Any], function: Callable[..., Any]
) -> tuple[mlir.LoweringRuleContext, list[Any], Any]:
    """Lowers a function of the operands. Returns a context for whatever takes its results, their
    values, and the tree of their types."""
    types = []

    def recorded(*arrays: jax.Array) -> list[jax.Array]:
        results = function(*arrays)
        types.append(jax.tree.map(jax.typeof, results))
        return jax.tree.leaves(results)

    # On a copy, because a context takes only one lowering.
    values = list(mlir.lower_fun(recorded)(context.replace(), *values))
    return context.replace(avals_in=jax.tree.leaves(types)), values, types[0]


def lowered_once(
    context: mlir.LoweringRuleContext, values: Sequence[Any], key: Any, lower: Callable[[], Any]
) -> Any:
    """`lower()`, or what it gave for this key and these values earlier in the same block."""
    cache = context.module_context.cached_primitive_lowerings
    key = "mircuda", key, mlir.ir.InsertionPoint.current.block, *values
    if key not in cache:
        cache[key] = lower()
    return cache[key]


def lower_retyped(
    context: mlir.LoweringRuleContext,
    values: Sequence[Any],
    function: Callable[..., Any],
    mesh: jax.sharding.AbstractMesh = NO_MESH,
    shardings: Sequence[Any] = (),
) -> Sequence[Any]:
    """Lowers a function as if its operands had these shardings, or none. XLA makes that true."""
    with jax.sharding.use_abstract_mesh(mesh):
        pairs = zip(shapes_of(context.avals_in), shardings or [None] * len(values), strict=True)
        avals = [jax.core.ShapedArray(x.shape, x.dtype, sharding=sharding) for x, sharding in pairs]
        return mlir.lower_fun(function)(context.replace(avals_in=avals), *values)


def constrained_to_types(context: mlir.LoweringRuleContext, results: Sequence[Any]) -> list[Any]:
    """Tells XLA the shardings that the results' types promise."""
    pairs = zip(results, context.avals_out, strict=True)
    return [jax.extend.mlir.lower_with_sharding_in_types(context, x, aval) for x, aval in pairs]


def safe_to_slice(context: mlir.LoweringRuleContext, values: Sequence[Any]) -> list[Any]:
    """Has XLA copy any operand that is a part of another, such as `w[0]` beside `w`.

    If `w` is itself a slice, as in a `scan`, XLA's dynamic-slice fusion takes both into the custom
    call, and then fails to compile (seen in jax 0.11.2).
    """
    if "cuda" not in lowering_platforms(context):
        return list(values)
    sources = list(map(sources_of, values))
    arrays = {array for array, _ in sources}
    return [
        x if arrays.isdisjoint(wholes) else stablehlo.OptimizationBarrierOp([x]).results[0]
        for x, (_, wholes) in zip(values, sources, strict=True)
    ]


def safe_to_update(results: Any) -> Any:
    """Keeps XLA from fusing a custom call with an update of its result, as in `y.at[0].set(0)`.

    Its dynamic-slice fusion mistakes the result for the update, and then fails to compile (seen in
    jax 0.11.2). The barrier costs a copy where a `scan` stacks the result, so `fuse` leaves it
    out there.
    """
    return jax.lax.optimization_barrier(results)
