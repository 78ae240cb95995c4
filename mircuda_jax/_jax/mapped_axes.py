"""Which axes a transformation maps, for a pytree whose leaves do not lie as its user sees them.

No array says which of two equal axes it has lost, gained or moved. So this reads the axes from the
frame of the transformation that is rebuilding the pytree.

`register_vmappable` would tell, but only for `vmap`, and it makes the pytree a leaf. Then `in_axes`
with an entry for each array, as Equinox writes them, and explicitly sharded axes no longer fit.
"""

import inspect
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


def axes_taken(leaf: Any) -> list[int]:
    """The axis that `vmap` has just taken from an argument, if it has."""
    axis = getattr(leaf, "batch_dim", None)
    return [axis] if isinstance(axis, int) else []


def axes_of_caller(same_rank: bool) -> list[int]:
    """The axes of a transformation that is now rebuilding a tree. Some may be for other arrays."""
    frame, holders = inspect.currentframe(), _MOVERS if same_rank else _MAPPERS
    for _ in range(7):
        frame = frame and frame.f_back
        if frame and frame.f_code.co_name in holders:
            module, *names = holders[frame.f_code.co_name]
            if frame.f_globals.get("__name__", "").startswith(module):
                axes = jax.tree.leaves([frame.f_locals.get(name) for name in names])
                return [axis for axis in axes if isinstance(axis, int)]
    return []
