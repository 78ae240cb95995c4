"""Partitions an operation over Auto mesh axes, whose shardings only XLA knows while it compiles."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType

from mircuda_jax._cuda.runtime import in_partitioner, setting
from mircuda_jax._jax.avals import Aval, shapes_of, without_mesh
from mircuda_jax._jax.callbacks import (
    partly_manual_mesh,
    set_factor_sizes,
    tiling,
    with_device_assignment,
)
from mircuda_jax._jax.lowering import device_count, lower_first, lower_retyped
from mircuda_jax._jax.versions import PACKAGE
from mircuda_jax._sharding.resharding import Mesh, Spec, as_partition_spec
from mircuda_jax._sharding.splits import Axis, Placed, Rule, factor_sizes
from mircuda_jax._sharding.tilings import find_mesh

# From the operands and results as the program has them, and their mesh: the specs that XLA is to
# give the operands and expect of the results, and one device's function.
Program = Callable[[Sequence[Placed], Mesh], tuple[list[Spec], Callable[..., list[jax.Array]]]]


def lower_with_callback(
    context: mlir.LoweringRuleContext, values: Sequence[Any], rule: Rule, program: Program, key: Any
) -> Sequence[Any]:
    """Lowers to a `custom_partitioning` call. `key` is as in `partitioning.Partitioned`."""
    outer, count = partly_manual_mesh(context), len(values)
    devices = device_count(context)
    if outer is not None:
        probe, aval = _probe(context, outer)
        values, context = [*values, probe], context.replace(avals_in=[*context.avals_in, aval])
        rule = dataclasses.replace(rule, operands=(*rule.operands, (Axis(),) * aval.ndim))
        devices = aval.size

    def partition(_: Any, operands: Any, results: Any) -> Any:
        """XLA calls this with the shardings that it has found for the operands and results."""
        probes, arrays = operands[count:], [*operands[:count], *results]
        mesh, found = find_mesh([tiling(x, devices) for x in (*probes, *arrays)], devices)
        everyone = mesh if outer is None else _whole_mesh(outer, mesh, probe=found.pop(0))
        placed = [Placed(x.shape, x.dtype.itemsize, s) for x, s in zip(arrays, found, strict=True)]
        specs, per_device = program(placed, everyone)

        def run(*arrays: jax.Array) -> list[jax.Array]:
            with setting(in_partitioner, True), without_mesh():
                return per_device(*arrays[:count])

        shardings = [jax.NamedSharding(_abstract(mesh), as_partition_spec(s)) for s in specs]
        wanted = (*shardings[:count], *(probe.sharding for probe in probes))
        return _abstract(everyone), run, shardings[count:], wanted

    results = shapes_of(context.avals_out)
    # JAX only takes the results' types from this function, when there are several devices.
    call = custom_partitioning(lambda *_: [jnp.zeros(x.shape, x.dtype) for x in results])
    shapes = [x.shape for x in shapes_of(context.avals_in) + results]
    reduced = set(rule.summed) - {axis.factor for axes in rule.results for axis in axes}
    summed = tuple(f for f in factor_sizes(rule, shapes) if f in reduced)  # in Shardy's order
    text, sizes = _for_shardy(rule, shapes)
    call.def_partition(
        partition, decode_shardings=False, sharding_rule=text, reduction_factors=summed
    )

    def tagged(*arrays: jax.Array) -> list[jax.Array]:
        # With the callback's address taken out of the cache key, this alone tells products apart.
        tag = hashlib.sha256(repr((_source_digest(), rule, key)).encode()).hexdigest()
        with set_xla_metadata(mircuda=tag[:32]):
            return call(*arrays)

    values = lower_retyped(with_device_assignment(context), values, tagged)
    set_factor_sizes(values[0], sizes)
    return values


def _probe(context: mlir.LoweringRuleContext, mesh: AbstractMesh) -> tuple[Any, Aval]:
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
        _, (value,), (aval,) = lower_first(context.replace(avals_in=[]), [], make)
    return value, aval


def _whole_mesh(outer: AbstractMesh, inner: dict[str, int], probe: Spec) -> dict[str, int]:
    """The user's mesh, with the axes of `inner` in place of those that are not manual."""
    mesh: dict[str, int] = {}
    parts = iter(probe)
    for i, (name, size) in enumerate(outer.shape.items()):
        if name in outer.manual_axes:
            axes = {f"manual{i}": size}
        else:
            axes = {part: inner[part] for part in next(parts)}
        if math.prod(axes.values()) != size:
            raise RuntimeError(f"mircuda_jax cannot tell how XLA has laid out mesh axis {name!r}")
        mesh |= axes
    return mesh


def _abstract(mesh: dict[str, int]) -> AbstractMesh:
    return AbstractMesh(tuple(mesh.values()), tuple(mesh), (AxisType.Auto,) * len(mesh))


def _for_shardy(rule: Rule, shapes: Sequence[Sequence[int]]) -> tuple[str, list[int]]:
    """The rule in Shardy's notation, and its factors' sizes. It only guides propagation."""
    sizes = factor_sizes(rule, shapes)

    def name(array: int, position: int, axis: Axis) -> str:
        size = shapes[array][position]
        if axis.follows:  # such axes do take each other's, as a bias's gradient does the bias's
            return f"after_{axis.factor}"
        is_exact = axis.factor and size * axis.block == sizes[axis.factor]
        if axis.factor and (axis.is_plain or (is_exact and size > 1)):
            return axis.factor
        return f"own{array}_{position}"

    texts = []
    named: dict[str, int] = {}
    for i, (axes, shape) in enumerate(zip(rule.arrays, shapes, strict=True)):
        names = [name(i, position, axis) for position, axis in enumerate(axes)]
        named |= {name: sizes.get(name, size) for name, size in zip(names, shape, strict=True)}
        texts.append(" ".join(names))
    count = len(rule.operands)
    return f"{', '.join(texts[:count])} -> {', '.join(texts[count:])}", list(named.values())


@functools.cache
def _source_digest() -> str:
    """Another release may give a device other work for the same operation."""
    files = sorted(PACKAGE.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
