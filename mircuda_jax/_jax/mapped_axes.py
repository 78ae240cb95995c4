"""Which axes a transformation maps, for a pytree whose leaves do not lie as its user sees them.

No array says which of two equal axes it has lost, gained or moved. So this reads the axes from the
frame of the transformation that is rebuilding the pytree.

`register_vmappable` would tell, but only for `vmap`, and it makes the pytree a leaf. Then `in_axes`
with an entry for each array, as Equinox writes them, and explicitly sharded axes no longer fit.
"""

import inspect
from collections.abc import Sequence
from types import FrameType
from typing import Any

import jax

# The functions that take an axis from a tree's arrays or add one, and those that move one to or
# from the front. For each: its module, and the variables that hold the axes.
_MAPPERS = {
    "vmap_f": ("jax.", "out_axes"),
    "_fun": ("jax._src.pmap", "in_axes_flat", "out_axes_flat"),
}
_MOVERS = {
    "__call__": ("equinox._vmap_pmap", "out_axes"),
    "_scan_split_in": ("flax.nnx", "axis", "prefix"),
    "_scan_merge_out": ("flax.nnx", "axis", "prefix"),
    "_move_axis": ("flax.nnx", "axes"),
    "transpose_to_front": ("flax.core", "ax"),
    "transpose_from_front": ("flax.core", "ax"),
}


def maps_one_of_last(count: int, before: Sequence[tuple[int, ...]], leaves: Sequence[Any]) -> bool:
    """Whether leaves that had the shapes `before` were mapped along their last `count` axes."""
    before, after = tuple(before), tuple(x.shape for x in leaves)
    old, new = len(before[0]), len(after[0])
    rank, taken = max(old, new), _axes_taken(leaves[0]) if new < old else []
    for axis in set(taken or _axes_of_caller(leaves[0], same_rank=old == new)):
        if not -rank <= axis < rank or axis % rank < rank - count:
            continue
        # The axis may be meant for another array, but then the shapes rarely agree.
        axis %= rank
        for whole, other in (before, after), (after, before):
            without = tuple(shape[:axis] + shape[axis + 1 :] for shape in whole)
            in_front = tuple(x[axis : axis + 1] + x[:axis] + x[axis + 1 :] for x in whole)
            if other == without or (axis and other == in_front):
                return True
    return False


def _axes_taken(leaf: Any) -> list[int]:
    """The axis that `vmap` has just taken from an argument, if it has."""
    axis = getattr(leaf, "batch_dim", None)
    return [axis] if isinstance(axis, int) else []


def _axes_of_caller(leaf: Any, same_rank: bool) -> list[int]:
    """The axes of a transformation that is now rebuilding a tree. Some may be for other arrays."""
    frame, holders = inspect.currentframe(), _MOVERS if same_rank else _MAPPERS
    for _ in range(8):
        frame = frame and frame.f_back
        if frame and same_rank and _is_moving_leaves(frame):
            pairs = (frame.f_locals.get(name, ()) for name in ("leaves_out", "leaf_prefixes"))
            return [
                axis for x, axis in zip(*pairs, strict=False) if x is leaf and type(axis) is int
            ]
        if frame and frame.f_code.co_name in holders:
            module, *names = holders[frame.f_code.co_name]
            if frame.f_globals.get("__name__", "").startswith(module):
                axes = jax.tree.leaves([frame.f_locals.get(name) for name in names])
                return [axis for axis in axes if isinstance(axis, int)]
    return []


def _is_moving_leaves(frame: FrameType) -> bool:
    """Whether it is where `nnx.scan` moves the axes of arrays that are in no variable."""
    names = frame.f_code.co_name, frame.f_back and frame.f_back.f_code.co_name
    is_flax = frame.f_globals.get("__name__", "").startswith("flax.nnx")
    return is_flax and names in (("to_tree", "scan_wrapper"), ("from_tree", "scan_wrapper"))
