"""Every reliance on a detail of JAX that may change between releases, each with its reason."""

import importlib
import math
import os
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.export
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


def source_line(equation: core.JaxprEqn) -> str:
    """`file:line` of the user's code. JAX's summary goes on with a column and a function."""
    place = source_info_util.summarize(equation.source_info).rsplit(" (", 1)[0]
    parts = place.rsplit(":", 2)
    return ":".join(parts[:2]) if len(parts) == 3 and parts[1].isdigit() else place


def types_of(variables: Sequence[Any]) -> list[Aval]:
    """The abstract values of an equation's operands or results."""
    return [variable.aval for variable in variables]


def shapes_of(avals: Sequence[Aval]) -> list[jax.ShapeDtypeStruct]:
    """For tracing with: nothing of meshes or weak types is left."""
    return [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]


def reshaped(like: Aval, shape: Sequence[int], dtype: Any) -> Aval:
    """An abstract value that varies over the same manual mesh axes as `like`."""
    replicated = like.sharding.update(spec=jax.P(*[None] * len(shape)))
    return like.update(shape=tuple(shape), dtype=dtype, weak_type=False, sharding=replicated)


def spans_devices(avals: Sequence[Aval]) -> bool:
    """Whether the values' types say that XLA's partitioner will split them."""
    meshes = [aval.sharding.mesh for aval in avals]
    return any(_partitions(mesh, mesh.manual_axes) for mesh in meshes)


def is_partitioned(context: mlir.LoweringRuleContext) -> bool:
    """The same during lowering, where it is certain. Inside `shard_map` the context has a mesh."""
    axes: Any = context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return _partitions(axes.mesh, axes.manual_axes)
    return bool(getattr(axes, "num_devices", 1) > 1)


def _partitions(mesh: Any, manual_axes: Any) -> bool:
    return math.prod(size for name, size in mesh.shape.items() if name not in manual_axes) > 1


def lowering_platforms(context: mlir.LoweringRuleContext) -> Sequence[str]:
    """A rule's own platforms are set only under `lax.platform_dependent`."""
    return context.platforms or context.module_context.platforms


def inner_jaxpr(equation: core.JaxprEqn) -> core.ClosedJaxpr | None:
    """The body of a `jit`, which `jax.numpy` wraps around most of its functions."""
    return equation.params["jaxpr"] if equation.primitive is primitives.jit_p else None


def only_retypes(primitive: core.Primitive) -> bool:
    """`shard_map` marks operands as varying with primitives that JAX does not export."""
    return primitive.name in ("pvary", "reduced_vary_cast_p")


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
        if any(unknown):
            return None, equation, [True], [True], needed
        avals = types_of(equation.invars)
        verdict = policy(primitives.dot_general_p, *avals[:2], **as_dot(equation))
        if verdict is True or type(verdict).__name__ in ("SaveableType", "Offloadable"):
            return equation, None, [False], [False], []
        return equation, equation, [False], [True], needed

    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = rule


def safe_to_update(results: Any) -> Any:
    """Keeps XLA from fusing a custom call with an update of its result, as in `y.at[0].set(0)`.

    Its dynamic-slice fusion mistakes the result for the update, and then fails to compile (seen in
    jax 0.11.2). The barrier costs a copy where a `scan` stacks the result.
    """
    return jax.lax.optimization_barrier(results)


def producer(value: Any, name: str) -> Any:
    """The StableHLO operation called `name` that made `value`, if one did in this function."""
    operation = getattr(value.owner, "operation", None)
    return operation if operation is not None and operation.name == name else None


def integers(operation: Any, attribute: str) -> tuple[int, ...]:
    """An operation's array attribute."""
    return tuple(mlir.ir.DenseI64ArrayAttr(operation.attributes[attribute]))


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


def is_library_wrapper(equation: core.JaxprEqn) -> bool:
    """Whether this is the `jit` around a `jax.numpy` function, whose trace all callers share."""
    return equation.primitive is primitives.jit_p and equation.params["inline"] is _INLINE_LATE


def on_dead_results(
    primitive: core.Primitive, rule: Callable[[list[bool], core.JaxprEqn], Any]
) -> None:
    """Registers a rule for dead-code elimination. jax 0.12 passes one more argument, in between."""
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])
