"""Lowers an operation in a program that is partitioned over devices.

A primitive gives a `Rule` and a function of one device's arrays. With Explicit mesh axes the
shardings are in the types, and that function goes into a `shard_map`. With Auto axes only XLA knows
them, and calls back while it compiles. Either way XLA does the resharding, on every platform.
"""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType

from mircuda_jax import _compat
from mircuda_jax._shard import Shard
from mircuda_jax._splits import Axis, Placed, Rule, Spec, Split, choose_split, factor_sizes
from mircuda_jax._tilings import find_mesh


@dataclasses.dataclass(frozen=True)
class Partitioned:
    """An operation, as the devices share it.

    Attributes:
        per_device: takes a `Shard` and that device's operands, and returns its results.
        key: everything else that `per_device` depends on, with a `repr` that is the same in every
            process. The persistent compilation cache sees nothing else of that function.
    """

    rule: Rule
    per_device: Callable[..., Any]
    key: Any


def obstacle(avals: Sequence[_compat.Aval], is_exported: bool = False) -> str | None:
    """Why an operation with these operands and results must be left to XLA, if it must."""
    if not all(isinstance(size, int) for aval in avals for size in aval.shape):
        return "its shape is symbolic"
    if not _compat.uses_shardy():
        return "the program is partitioned by GSPMD, not by Shardy"
    if has_typed_shardings(avals):
        return None
    if is_exported:
        return "an exported program cannot call back to partition it over Auto mesh axes"
    if any(aval.sharding.spec.unreduced for aval in avals):
        return "it has an unreduced result on a mesh with Auto axes"
    return None


def has_typed_shardings(avals: Sequence[_compat.Aval]) -> bool:
    mesh = _compat.mesh_of(avals)
    return bool(mesh.explicit_axes) and all(mesh.shape[name] == 1 for name in mesh.auto_axes)


def typed_split(rule: Rule, avals: Sequence[_compat.Aval]) -> Split:
    """The split for operands and results whose types hold their shardings."""
    arrays = [Placed(x.shape, x.dtype.itemsize, spec_of(x)) for x in avals]
    mesh = _compat.mesh_of(avals)
    unreduced = tuple(name for name in mesh.axis_names if name in avals[-1].sharding.spec.unreduced)
    return choose_split(rule, arrays, mesh.shape, unreduced)


def spec_of(aval: _compat.Aval) -> Spec:
    entries = _compat.spec_entries(aval)
    return tuple(() if x is None else x if isinstance(x, tuple) else (x,) for x in entries)


def as_partition_spec(spec: Spec, unreduced: Sequence[str] = ()) -> jax.P:
    return jax.P(*(names or None for names in spec), unreduced=frozenset(unreduced))


def follow_types(rule: Rule, operand: _compat.Aval) -> list[jax.NamedSharding | None]:
    """The results' Explicit shardings, for an operation that leaves its one operand as it is."""
    if _compat.typed_sharding(operand) is None:
        return [None] * len(rule.results)
    factors = [axis.factor or "" for axis in rule.operands[0]]
    sizes = dict(zip(factors, operand.shape, strict=True))
    names = dict(zip(factors, spec_of(operand), strict=True))
    split = Split(operand.sharding.mesh.shape, sizes, names)
    return [operand.sharding.update(spec=as_partition_spec(split.spec(x))) for x in rule.results]


def lower_partitioned(
    context: mlir.LoweringRuleContext, values: Sequence[Any], operation: Partitioned
) -> Sequence[Any]:
    """Lowers an operation for which there is no `obstacle`."""
    # Operands are resharded as they lie in memory, so that a transpose made just before cancels.
    orders = list(map(_compat.memory_order, values))
    platforms = _compat.lowering_platforms(context)
    dtypes = [x.dtype for x in _compat.shapes_of(context.avals_in)]

    def to_travel(x: jax.Array, order: Sequence[int]) -> jax.Array:
        # On a CPU, XLA would widen FP8 to gather it.
        is_widened = "cuda" not in platforms and x.dtype.itemsize == 1
        return (lax.bitcast_convert_type(x, np.uint8) if is_widened else x).transpose(order)

    def on_arrival(x: jax.Array, order: Sequence[int], dtype: Any) -> jax.Array:
        return x.view(dtype).transpose(np.argsort(order).tolist())

    context, values, avals = _compat.lower_first(
        context, values, lambda *arrays: list(map(to_travel, arrays, orders))
    )
    pairs = zip(operation.rule.operands, orders, strict=True)
    operands = tuple(tuple(axes[i] for i in order) for axes, order in pairs)
    rule = dataclasses.replace(operation.rule, operands=operands)

    def per_device(split: Split, *arrays: jax.Array) -> list[jax.Array]:
        def run(on_cuda: bool, *arrays: jax.Array) -> list[jax.Array]:
            shard = Shard(operation.rule, split, on_cuda)
            arrived = map(on_arrival, arrays, orders, dtypes)
            operands = [shard.without_padding(x, i) for i, x in enumerate(arrived)]
            return jax.tree.leaves(operation.per_device(shard, *operands))

        branches = (functools.partial(run, on_cuda) for on_cuda in (True, False))
        return by_platform(platforms, *branches)(*arrays)

    if has_typed_shardings([*avals, *context.avals_out]):
        results = _lower_mapped(context, values, rule, per_device)
    else:
        results = _lower_with_callback(context, values, rule, per_device, (operation.key, orders))
    return _compat.constrained_to_types(context, results)


def by_platform(
    platforms: Sequence[str], on_cuda: Callable[..., Any], elsewhere: Callable[..., Any]
) -> Callable[..., Any]:
    """Whichever function suits the platform, or both for an export to several."""
    if "cuda" not in platforms:
        return elsewhere
    if len(platforms) == 1:
        return on_cuda
    return functools.partial(lax.platform_dependent, cuda=on_cuda, default=elsewhere)


def _lower_mapped(
    context: mlir.LoweringRuleContext, values: Sequence[Any], rule: Rule, per_device: Any
) -> Sequence[Any]:
    avals = [*context.avals_in, *context.avals_out]
    mesh, split = _compat.mesh_of(avals), typed_split(rule, avals)
    specs = split.specs(rule)
    in_specs = tuple(map(as_partition_spec, specs[: len(values)]))
    mapped = jax.shard_map(
        functools.partial(per_device, split),
        mesh=mesh,
        in_specs=in_specs,
        out_specs=[as_partition_spec(spec, split.unreduced) for spec in specs[len(values) :]],
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )
    shardings = [jax.NamedSharding(mesh, spec) for spec in in_specs]
    return _compat.lower_retyped(context, values, mapped, mesh, shardings)


def _lower_with_callback(
    context: mlir.LoweringRuleContext, values: Sequence[Any], rule: Rule, per_device: Any, key: Any
) -> Sequence[Any]:
    results = _compat.shapes_of(context.avals_out)
    outer = _compat.partly_manual_mesh(context)
    declared, count = rule, len(values)
    if outer is not None:
        probe, aval = _probe(context, outer)
        values, context = [*values, probe], context.replace(avals_in=[*context.avals_in, aval])
        declared = dataclasses.replace(rule, operands=(*rule.operands, (Axis(),) * aval.ndim))
    devices = _compat.device_count(context) if outer is None else aval.size

    def partition(_: Any, operands: Any, results: Any) -> Any:
        probes, arrays = operands[count:], [*operands[:count], *results]
        mesh, specs = find_mesh([_compat.tiling(x, devices) for x in (*probes, *arrays)], devices)
        everyone = mesh if outer is None else _whole_mesh(outer, mesh, specs.pop(0))
        placed = [Placed(x.shape, x.dtype.itemsize, s) for x, s in zip(arrays, specs, strict=True)]
        split = choose_split(rule, placed, mesh)

        def run(*arrays: jax.Array) -> list[jax.Array]:
            with _compat.without_mesh():
                return per_device(split, *arrays[:count])

        shardings = [
            jax.NamedSharding(_abstract(mesh), as_partition_spec(s)) for s in split.specs(rule)
        ]
        wanted = (*shardings[:count], *(probe.sharding for probe in probes))
        return _abstract(everyone), run, shardings[count:], wanted

    # JAX only takes the results' types from this function, when there are several devices.
    call = custom_partitioning(lambda *_: [jnp.zeros(x.shape, x.dtype) for x in results])
    shapes = [x.shape for x in _compat.shapes_of(context.avals_in) + results]
    text = _for_shardy(declared, shapes)
    summed = tuple(f for f in factor_sizes(declared, shapes) if f in rule.summed)  # in that order
    call.def_partition(
        partition, decode_shardings=False, sharding_rule=text, reduction_factors=summed
    )

    def tagged(*arrays: jax.Array) -> list[jax.Array]:
        # With the callback's address taken out of the cache key, this alone tells products apart.
        tag = hashlib.sha256(repr((_source_digest(), rule, key)).encode()).hexdigest()
        with set_xla_metadata(mircuda=tag[:32]):
            return call(*arrays)

    return _compat.lower_retyped(_compat.with_device_assignment(context), values, tagged)


def _probe(context: mlir.LoweringRuleContext, mesh: AbstractMesh) -> tuple[Any, _compat.Aval]:
    """An array with an axis for each mesh axis that is not manual, and split over it.

    Inside a partly manual `shard_map`, XLA numbers the devices of one manual position afresh for
    each operation, but collectives need their true numbers. This array's tiling relates the two.
    """
    names = [name for name in mesh.axis_names if name not in mesh.manual_axes]
    mesh = mesh.update_axis_types(dict.fromkeys(names, AxisType.Auto))

    def make() -> list[jax.Array]:
        x = jnp.zeros([mesh.shape[name] for name in names], np.int32)
        return [lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P(*names)))]

    with jax.sharding.use_abstract_mesh(mesh):
        _, (value,), (aval,) = _compat.lower_first(context.replace(avals_in=[]), [], make)
    return value, aval


def _whole_mesh(outer: AbstractMesh, inner: dict[str, int], probe: Spec) -> dict[str, int]:
    """The user's mesh, with the axes of `inner` in place of those that are not manual."""
    mesh: dict[str, int] = {}
    parts = iter(probe)
    for i, (name, size) in enumerate(outer.shape.items()):
        axes = {f"manual{i}": size}
        if name not in outer.manual_axes:
            axes = {part: inner[part] for part in next(parts)}
        if math.prod(axes.values()) != size:
            raise RuntimeError(f"mircuda_jax cannot tell how XLA has laid out mesh axis {name!r}")
        mesh |= axes
    return mesh


def _abstract(mesh: dict[str, int]) -> AbstractMesh:
    return AbstractMesh(tuple(mesh.values()), tuple(mesh), (AxisType.Auto,) * len(mesh))


def _for_shardy(rule: Rule, shapes: Sequence[Sequence[int]]) -> str:
    """The rule in Shardy's notation. It only guides propagation: any sharding may still arrive."""
    sizes = factor_sizes(rule, shapes)

    def name(array: int, position: int, axis: Axis) -> str:
        size = shapes[array][position]
        follows = axis.factor and size * axis.block == sizes[axis.factor]
        if axis.factor and (axis.is_plain or (follows and size > 1)):
            return axis.factor
        return f"own{array}_{position}"

    texts = [
        " ".join(name(i, position, axis) for position, axis in enumerate(axes))
        for i, axes in enumerate(rule.arrays)
    ]
    count = len(rule.operands)
    return f"{', '.join(texts[:count])} -> {', '.join(texts[count:])}"


@functools.cache
def _source_digest() -> str:
    """Another release may give a device other work for the same operation."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
