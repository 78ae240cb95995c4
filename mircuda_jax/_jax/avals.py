"""Abstract values, and the shardings in their types."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

# JAX exports no stable name for the type of an abstract value.
Aval = Any
NO_MESH = jax.sharding.AbstractMesh((), ())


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


def even_spec(spec: Any, shape: Sequence[int], mesh: Any) -> jax.P:
    """A spec, less the axes along which it does not divide `shape`."""

    def divides(entry: Any, size: int) -> bool:
        return size % math.prod(mesh.shape.get(name, 1) for name in jax.tree.leaves(entry)) == 0

    pairs = zip(spec, shape, strict=False)
    return jax.P(*(entry if divides(entry, size) else None for entry, size in pairs))


def mesh_of(avals: Sequence[Aval]) -> jax.sharding.AbstractMesh:
    """The values' mesh. One that came from NumPy has the empty mesh, whatever the others have."""
    return next((x.sharding.mesh for x in avals if not x.sharding.mesh.empty), NO_MESH)


def spans_devices(avals: Sequence[Aval]) -> bool:
    """Whether the values' types say that XLA's partitioner will split them."""
    meshes = [aval.sharding.mesh for aval in avals]
    return any(splits_arrays(mesh, mesh.manual_axes) for mesh in meshes)


def splits_arrays(mesh: Any, manual_axes: Any) -> bool:
    return math.prod(size for name, size in mesh.shape.items() if name not in manual_axes) > 1


def without_mesh() -> contextlib.AbstractContextManager[None]:
    return jax.sharding.use_abstract_mesh(NO_MESH)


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
