"""Every reliance on a detail of JAX that may change between releases, each with its reason."""

import contextlib
import importlib
import math
import os
import pkgutil
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.export
import jax.extend.mlir
import numpy as np
from jax.extend import core, source_info_util
from jax.extend.core import primitives
from jax.interpreters import mlir, partial_eval

# JAX exports no stable name for the type of an abstract value.
Aval = Any

# `jit`'s `inline` argument, for inlining while tracing and while lowering. From jax 0.11 on, `True`
# means the second; before, it meant the first and there was no second.
_Inline = getattr(jax, "Inline", None)
INLINE_EARLY: Any = _Inline.JAX_EARLY if _Inline else True
_INLINE_LATE = _Inline.JAX_LATE if _Inline else None

# The names of JAX's own products. It does not export the ragged one's primitive.
DENSE, RAGGED = "dot_general", "ragged_dot_general"

_NO_MESH = jax.sharding.AbstractMesh((), ())


def has_cuda_plugin() -> bool:
    """Whether JAX could start a CUDA backend. Asking JAX would start it."""
    try:
        plugins = importlib.import_module("jax_plugins")
    except ModuleNotFoundError:
        return False
    return any("cuda" in plugin.name for plugin in pkgutil.iter_modules(plugins.__path__))


def hide_own_frames() -> None:
    """Makes JAX attribute our operations to the user's line, as it does its own."""
    source_info_util.register_exclusion(os.path.dirname(__file__) + os.sep)


# Abstract values, and the shardings in their types.


def types_of(variables: Sequence[Any]) -> list[Aval]:
    """The abstract values of an equation's operands or results."""
    return [variable.aval for variable in variables]


def shapes_of(avals: Sequence[Aval]) -> list[jax.ShapeDtypeStruct]:
    """For tracing with: nothing of meshes or weak types is left."""
    return [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]


def reshaped(like: Aval, shape: Sequence[int], dtype: Any, sharding: Any = None) -> Aval:
    """An abstract value that varies over the same manual mesh axes as `like`."""
    sharding = sharding or like.sharding.update(spec=jax.P(*[None] * len(shape)))
    return like.update(shape=tuple(shape), dtype=dtype, weak_type=False, sharding=sharding)


def typed_sharding(aval: Aval, transposed: bool = False) -> jax.NamedSharding | None:
    """A value's sharding, or its `mT`'s, if its mesh has Explicit axes. Only those are in types."""
    if not aval.sharding.mesh.explicit_axes:
        return None
    entries = spec_entries(aval)
    return with_entries(aval.sharding, entries[:-2] + entries[-2:][:: -1 if transposed else 1])


def cotangent_type(undefined: Any) -> Aval:
    """Of a transposed operand. Releases differ in whether its type is already converted."""
    return undefined.aval if undefined.aval.sharding.spec.unreduced else undefined.aval.to_ct_aval()


def spec_entries(aval: Aval) -> tuple[Any, ...]:
    """Iterating over a spec fails if it has reduced or unreduced axes."""
    entries = tuple(aval.sharding.spec.partitions)
    return entries + (None,) * (aval.ndim - len(entries))


def with_entries(sharding: jax.NamedSharding, entries: Sequence[Any]) -> jax.NamedSharding:
    """Another split of the axes, which keeps the mesh axes that are reduced or unreduced."""
    return sharding.update(spec=sharding.spec.update(partitions=tuple(entries)))


def with_axis(sharding: jax.NamedSharding, position: int, names: Any) -> jax.NamedSharding:
    """For an array with one more axis, at `position`, which is split over the mesh axes `names`."""
    entries = sharding.spec.partitions
    return with_entries(sharding, (*entries[:position], names, *entries[position:]))


def mesh_of(avals: Sequence[Aval]) -> jax.sharding.AbstractMesh:
    """The values' mesh. One that came from NumPy has the empty mesh, whatever the others have."""
    return next((x.sharding.mesh for x in avals if not x.sharding.mesh.empty), _NO_MESH)


def spans_devices(avals: Sequence[Aval]) -> bool:
    """Whether the values' types say that XLA's partitioner will split them."""
    meshes = [aval.sharding.mesh for aval in avals]
    return any(_partitions(mesh, mesh.manual_axes) for mesh in meshes)


def _partitions(mesh: Any, manual_axes: Any) -> bool:
    return math.prod(size for name, size in mesh.shape.items() if name not in manual_axes) > 1


def without_mesh() -> contextlib.AbstractContextManager[None]:
    return jax.sharding.use_abstract_mesh(_NO_MESH)


def with_auto_axes(function: Callable[..., Any], like: Aval, specs: Any) -> Callable[..., Any]:
    """Leaves the inside of `function` to XLA's partitioner, where `like` has Explicit mesh axes.

    Flattening and blocking arrays is more than sharding types can follow. `specs` gives the
    results' shardings.
    """
    mesh = like.sharding.mesh
    if not mesh.explicit_axes:
        return function
    shardings = jax.tree.map(lambda spec: jax.NamedSharding(mesh, spec), specs)

    def automatic(*args: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            axes = mesh.explicit_axes
            return jax.sharding.auto_axes(function, axes=axes, out_sharding=shardings)(*args)

    return automatic


# Equations, and the rules of primitives.


def inner_jaxpr(equation: core.JaxprEqn) -> core.ClosedJaxpr | None:
    """The body of a `jit`, which `jax.numpy` wraps around most of its functions."""
    return equation.params["jaxpr"] if equation.primitive is primitives.jit_p else None


def is_library_wrapper(equation: core.JaxprEqn) -> bool:
    """Whether this is the `jit` around a `jax.numpy` function, whose trace all callers share."""
    if equation.primitive is not primitives.jit_p or equation.params["inline"] is not _INLINE_LATE:
        return False
    # A user's `jit` may be inlined too, but then only the equation holds its shardings.
    shardings = *equation.params["in_shardings"], *equation.params["out_shardings"]
    return not any(isinstance(x, jax.sharding.Sharding) for x in shardings)


def only_retypes(primitive: core.Primitive) -> bool:
    """`shard_map` marks operands as varying with primitives that JAX does not export."""
    return primitive.name in ("pvary", "reduced_vary_cast_p")


def unknown_dot_parameters(parameters: dict[str, Any]) -> list[str]:
    """What a newer JAX asks of a `dot_general` that we cannot honour, such as `reduction_order`."""
    known = ("dimension_numbers", "precision", "preferred_element_type", "out_sharding")
    return [name for name, value in parameters.items() if name not in known and value is not None]


def run_eagerly_through_jit(primitive: core.Primitive) -> None:
    """JAX's own way to run a primitive outside `jit` is private."""

    def bind(*operands: Any, parameters: tuple[tuple[str, Any], ...]) -> Any:
        return primitive.bind(*operands, **dict(parameters))

    jitted = jax.jit(bind, static_argnames="parameters")

    def run(*operands: Any, **parameters: Any) -> Any:
        with jax.disable_jit(False):
            return jitted(*operands, parameters=tuple(parameters.items()))

    primitive.def_impl(run)


def treat_as_dot_in_remat(
    primitive: core.Primitive, as_dot: Callable[[core.JaxprEqn], dict[str, Any]]
) -> None:
    """Lets policies such as `dots_saveable` see `primitive` as a `dot_general`.

    They compare primitives by identity, so the rule asks them about JAX's own, with the parameters
    that `as_dot` gives. The verdict's types are private; an offloaded result is simply saved.
    """

    def rule(policy: Any, unknown: Any, available: Any, equation: core.JaxprEqn) -> Any:
        pairs = zip(equation.invars, available, strict=True)
        needed = [var for var, there in pairs if isinstance(var, core.Var) and not there]
        yes, no = [True] * len(equation.outvars), [False] * len(equation.outvars)
        if any(unknown):
            return None, equation, yes, yes, needed
        avals = types_of(equation.invars)
        verdict = policy(primitives.dot_general_p, *avals[:2], **as_dot(equation))
        if verdict is True or type(verdict).__name__ in ("SaveableType", "Offloadable"):
            return equation, None, no, no, []
        return equation, equation, no, yes, needed

    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = rule


def on_dead_results(
    primitive: core.Primitive, rule: Callable[[list[bool], core.JaxprEqn], Any]
) -> None:
    """Registers a rule for dead-code elimination. jax 0.12 passes one more argument, in between."""
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


# Lowering.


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
        return _partitions(axes.mesh, axes.manual_axes)
    return bool(getattr(axes, "num_devices", 1) > 1)


def device_count(context: mlir.LoweringRuleContext) -> int:
    axes: Any = context.module_context.axis_context
    return axes.mesh.size if isinstance(axes, mlir.SPMDAxisContext) else axes.num_devices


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
    mesh: jax.sharding.AbstractMesh = _NO_MESH,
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


def safe_to_update(results: Any) -> Any:
    """Keeps XLA from fusing a custom call with an update of its result, as in `y.at[0].set(0)`.

    Its dynamic-slice fusion mistakes the result for the update, and then fails to compile (seen in
    jax 0.11.2). The barrier costs a copy where a `scan` stacks the result.
    """
    return jax.lax.optimization_barrier(results)


# `custom_partitioning`.


def uses_shardy() -> bool:
    return getattr(jax.config, "jax_use_shardy_partitioner", True)


def partly_manual_mesh(context: mlir.LoweringRuleContext) -> jax.sharding.AbstractMesh | None:
    """The mesh of the `shard_map` that is being lowered, with all its manual axes marked."""
    axes = context.module_context.axis_context
    if not isinstance(axes, mlir.SPMDAxisContext):
        return None
    manual = dict.fromkeys(axes.manual_axes, jax.sharding.AxisType.Manual)
    return axes.mesh.abstract_mesh.update_axis_types(manual)


def with_device_assignment(context: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """`custom_partitioning` asserts that there are devices, which JAX supplies only if it sees that
    primitive before lowering. Nothing reads more than their number."""
    count = device_count(context)
    axes = mlir.ShardingContext(count, (jax.devices()[0],) * count)
    return context.replace(module_context=context.module_context.replace(axis_context=axes))


def set_factor_sizes(result: Any, sizes: Sequence[int]) -> None:
    """For the `custom_partitioning` call that made `result`, in the order that its rule names them.

    JAX gives a factor the least of its sizes, which is that of the scales. But Shardy settles a
    conflict in favour of the larger array, and works that out from the factors.
    """
    attributes, remaining = result.owner.attributes, iter(sizes)
    text = re.sub(r"=\d+", lambda _: f"={next(remaining)}", str(attributes["sdy.sharding_rule"]))
    attributes["sdy.sharding_rule"] = mlir.ir.Attribute.parse(text)


def tiling(x: jax.ShapeDtypeStruct, devices: int) -> np.ndarray:
    """The numbers of the devices that hold each tile of a partitioning callback's array."""
    sharding = x.sharding._to_xla_hlo_sharding(x.ndim)
    if not sharding.is_tiled():
        return np.arange(devices).reshape(*[1] * x.ndim, -1)
    tiles = sharding.tile_assignment_dimensions()[: x.ndim]
    return np.reshape(sharding.tile_assignment_devices(), (*tiles, -1))
