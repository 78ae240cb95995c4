"""Splitting trees that hold quantized arrays over devices."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from mircuda_jax._jax.avals import even_spec
from mircuda_jax._packed_array import PackedArray, is_packed, leaf_specs
from mircuda_jax._quantized_array import QuantizedArray, is_quantized, laid
from mircuda_jax._recipes import name_of
from mircuda_jax._reshaped_array import ReshapedArray, is_stored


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
        return _map_arrays(lambda x: targets_of_leaves(target, x), subtree)

    targets = jax.tree.map(
        for_subtree, sharding, tree, is_leaf=lambda x: x is None or is_quantized(x)
    )
    return jax.device_put(tree, targets, **keywords)


def shard_map(
    f: Callable[..., Any] | None = None, /, *, in_specs: Any, out_specs: Any, **keywords: Any
) -> Callable[..., Any]:
    """`jax.shard_map`, with each `QuantizedArray` split or joined as the array that it stands for.

    Its spec speaks of its logical axes, however it is stored. A scale that covers a whole axis goes
    to every device. Other blocks must not be cut, which only a sharded `jit` can follow.

    Example:
        >>> columns = jax.P(None, "model")
        >>> layer = mx.shard_map(mx.dot, in_specs=(jax.P(), columns), out_specs=columns)
        >>> y = layer(x, mx.quantize_weight(w))
    """
    if f is None:
        return functools.partial(shard_map, in_specs=in_specs, out_specs=out_specs, **keywords)

    @functools.wraps(f)
    def mapped(*args: Any) -> Any:
        def for_subtree(spec: Any, subtree: Any) -> Any:
            return _map_arrays(lambda x: _specs_as_stored(spec, x), subtree)

        undoers: list[Any] = []

        def body(*shards: Any) -> Any:
            # The specs come before the results' orders are known. XLA cancels the two transposes.
            results = f(*_map_stored(_as_given, args, shards))
            arrays, tree = jax.tree.flatten(results, is_leaf=is_stored)
            pairs = [_to_join(x, jax.tree.leaves(shards)) for x in arrays]
            undoers[:] = [jax.tree.unflatten(tree, [undo for _, undo in pairs])]
            return jax.tree.unflatten(tree, [x for x, _ in pairs])

        prefix = tuple(in_specs) if isinstance(in_specs, list) else in_specs
        specs = jax.tree.map(for_subtree, prefix, args, is_leaf=lambda spec: spec is None)
        stored = _map_stored(_as_stored, args)
        joined = jax.shard_map(body, in_specs=specs, out_specs=out_specs, **keywords)(*stored)
        return jax.tree.map(lambda undo, x: undo(x), undoers[0], joined)

    return mapped


def _to_join(x: Any, given: Sequence[Any]) -> tuple[Any, Callable[[Any], Any]]:
    """A result whose leaves have the axes that it stands for, and what undoes that once joined."""
    if is_packed(x):
        return _packed_to_join(x, given)
    if is_quantized(x):
        return laid(x, range(x.ndim)), functools.partial(laid, stored_axes=x.stored_axes)
    return x, lambda joined: joined


def _packed_to_join(x: PackedArray, given: Sequence[Any]) -> tuple[Any, Callable[[Any], Any]]:
    """What several devices have of a whole axis, such as a tensor scale, must have been `given`."""
    (leaves, layout), back = _as_stored(x).tree_flatten(), x.stored_axes
    axes = [getattr(x.leaf_axes, name) for name in layout.parts]
    absent = [[axis for axis in range(x.ndim) if axis not in own] for own in axes]
    orders = [np.argsort([*own, *others]) for own, others in zip(axes, absent, strict=True)]
    spread = [
        y[(..., *[None] * (x.ndim - y.ndim))].transpose(o)
        for y, o in zip(leaves, orders, strict=True)
    ]
    is_given = [any(y is z for z in given) for y in leaves]

    def undo(joined: Sequence[jax.Array]) -> PackedArray:
        whole = []
        for i, (name, y) in enumerate(zip(layout.parts, joined, strict=True)):
            y = y.transpose(np.argsort(orders[i]))
            is_shared = name in ("tensor_scale", "order") and is_given[i]
            if math.prod(y.shape[len(axes[i]) :]) > 1 and not is_shared:
                raise ValueError(
                    f"shard_map cannot join the shards of a {name_of(layout.recipe)!r} array that"
                    f" each have their own {name}: quantize it outside, under jit"
                )
            whole.append(y[(..., *[0] * len(absent[i]))])
        array = PackedArray.tree_unflatten(layout._replace(shapes=()), whole)
        array.check()
        return array.transpose(back)

    return spread, undo


def _map_arrays(function: Callable[..., Any], *trees: Any) -> Any:
    return jax.tree.map(function, *trees, is_leaf=is_quantized)


def _map_stored(function: Callable[..., Any], *trees: Any) -> Any:
    return jax.tree.map(function, *trees, is_leaf=is_stored)


def _as_stored(x: Any) -> Any:
    return x.transpose(np.argsort(x.stored_axes).tolist()) if is_quantized(x) else x


def _as_given(x: Any, shard: Any) -> Any:
    return shard.transpose(x.stored_axes) if is_quantized(x) else shard


def _specs_as_stored(spec: Any, x: Any) -> Any:
    if spec is None or not is_quantized(x):
        return spec
    if isinstance(x, ReshapedArray):
        if not x.spec_of_matrix(_entries(spec))[1]:
            raise ValueError(f"{spec} splits an inner one of the axes that {x!r} stores as one")
        return x.with_matrix(_specs_as_stored(_of_matrix(spec, x), x.matrix))
    spec = _in_stored_order(spec, x)
    stored = _as_stored(x)
    if is_packed(x):
        if any(_entries(spec)[stored.roles[2][0] + 1 :]):
            raise ValueError(f"of the contracted axes of {x!r}, only the first can be split")
        return leaf_specs(stored, _entries(spec))
    pairs = zip(_entries(spec), stored.full_block, strict=False)
    for_scales = jax.P(*(None if extent is None else entry for entry, extent in pairs))
    return jax.tree.unflatten(jax.tree.structure(stored), [spec, for_scales])


def replicate_uneven_axes(target: Any, shape: Sequence[int]) -> Any:
    """A sharding, less the axes along which it does not divide `shape`."""
    if not isinstance(target, jax.NamedSharding | jax.P):
        return target
    return _with_entries(target, even_spec(_entries(target), shape, _mesh_of(target)))


def _mesh_of(target: jax.NamedSharding | jax.P) -> Any:
    return jax.sharding.get_abstract_mesh() if isinstance(target, jax.P) else target.mesh


def _for_packed_leaves(target: Any, x: PackedArray) -> Any:
    if is_quantized(target):  # made by mapping over the leaves
        targets = jax.tree.leaves(target, is_leaf=lambda leaf: leaf is None)
        shapes = [leaf.shape for leaf in jax.tree.leaves(x)]
        return jax.tree.unflatten(
            jax.tree.structure(x), map(replicate_uneven_axes, targets, shapes)
        )
    if not isinstance(target, jax.NamedSharding | jax.P):
        return jax.tree.map(lambda _: target, x)
    _in_stored_order(target, x)  # which refuses too many axes
    specs = leaf_specs(x, _entries(target), _mesh_of(target))
    return jax.tree.map(lambda spec: _with_entries(target, spec), specs)


def targets_of_leaves(target: Any, x: Any) -> Any:
    """`x` with a target in place of each of its leaves."""
    if not isinstance(x, QuantizedArray):
        return target
    if isinstance(x, PackedArray):
        return _for_packed_leaves(target, x)
    if isinstance(x, ReshapedArray):
        return x.with_matrix(targets_of_leaves(_of_matrix(target, x), x.matrix))
    if isinstance(target, QuantizedArray):  # made by mapping over the leaves, so in their order
        for_values, for_scales = jax.tree.leaves(target, is_leaf=lambda leaf: leaf is None)
    else:
        for_values = for_scales = _in_stored_order(target, x)
    (_, scales), structure = jax.tree.flatten(x)
    for_scales = replicate_uneven_axes(for_scales, scales.shape)
    return jax.tree.unflatten(structure, [for_values, for_scales])


def _of_matrix(target: Any, x: ReshapedArray) -> Any:
    if isinstance(target, jax.NamedSharding | jax.P):
        return _with_entries(target, x.spec_of_matrix(_entries(target))[0])
    return target.matrix if isinstance(target, ReshapedArray) else target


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


def _with_entries(target: jax.NamedSharding | jax.P, entries: Any) -> Any:
    spec = jax.P(*entries)
    return spec if isinstance(target, jax.P) else target.update(spec=spec)
