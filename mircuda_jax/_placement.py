"""Putting trees that hold quantized arrays on devices."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from mircuda_jax._quantized_array import QuantizedArray


def device_put(tree: Any, sharding: Any = None, **keywords: Any) -> Any:
    """`jax.device_put`, with a `QuantizedArray` sharded as the array that it stands for.

    Its sharding speaks of its logical axes, however it is stored. Its scales are split as its
    values are, but replicated along an axis where their number does not divide.

    Args:
        tree: an array or a pytree of arrays.
        sharding: a device, `Sharding` or `PartitionSpec`, or a prefix of `tree` made of them.
        **keywords: for `jax.device_put`, such as `donate`.

    Example:
        >>> w = mx.quantize_weight(w)  # [K, N]
        >>> w = mx.device_put(w, jax.NamedSharding(mesh, jax.P(None, "model")))  # splits N
    """

    def for_subtree(target: Any, subtree: Any) -> Any:
        return jax.tree.map(lambda x: _for_leaves(target, x), subtree, is_leaf=_is_quantized)

    targets = jax.tree.map(
        for_subtree, sharding, tree, is_leaf=lambda x: x is None or _is_quantized(x)
    )
    return jax.device_put(tree, targets, **keywords)


def replicate_uneven_axes(target: Any, shape: Sequence[int]) -> Any:
    """A sharding, less the axes along which it does not divide `shape`."""
    if not isinstance(target, jax.NamedSharding | jax.P):
        return target
    mesh = jax.sharding.get_abstract_mesh() if isinstance(target, jax.P) else target.mesh

    def divides(entry: Any, size: int) -> bool:
        names = entry if isinstance(entry, tuple) else (entry,)
        return size % math.prod(mesh.shape.get(name, 1) for name in names) == 0

    pairs = zip(_entries(target), shape, strict=False)
    return _with_entries(target, [entry if divides(entry, size) else None for entry, size in pairs])


def _for_leaves(target: Any, x: Any) -> Any:
    """`x` with a target in place of each of its leaves."""
    if not isinstance(x, QuantizedArray):
        return target
    if isinstance(target, QuantizedArray):  # made by mapping over the leaves, so in their order
        for_values, for_scales = jax.tree.leaves(target, is_leaf=lambda leaf: leaf is None)
    else:
        for_values = for_scales = _in_stored_order(target, x)
    (_, scales), structure = jax.tree.flatten(x)
    for_scales = replicate_uneven_axes(for_scales, scales.shape)
    return jax.tree.unflatten(structure, [for_values, for_scales])


def _in_stored_order(target: Any, x: QuantizedArray) -> Any:
    if not isinstance(target, jax.NamedSharding | jax.P):
        return target
    entries = _entries(target)
    if len(entries) > x.ndim:
        raise ValueError(f"{target} has more axes than {x!r}")
    if x.stored_axes == tuple(range(x.ndim)):
        return target
    stored = dict(zip(x.stored_axes, entries, strict=False))
    return _with_entries(target, [stored.get(axis) for axis in range(x.ndim)])


def _entries(target: jax.NamedSharding | jax.P) -> tuple[Any, ...]:
    return tuple(target if isinstance(target, jax.P) else target.spec)


def _with_entries(target: jax.NamedSharding | jax.P, entries: Sequence[Any]) -> Any:
    spec = jax.P(*entries)
    return spec if isinstance(target, jax.P) else target.update(spec=spec)


def _is_quantized(x: Any) -> bool:
    return isinstance(x, QuantizedArray)
