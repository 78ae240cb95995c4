"""Which axis `vmap` maps, for a pytree whose leaves do not lie as its user sees them.

`register_vmappable` would tell, but it makes the pytree a leaf. Then `in_axes` with an entry for
each array, as Equinox writes them, and axes that are sharded explicitly no longer fit.
"""

import inspect
from typing import Any

import jax


def axes_taken(leaf: Any) -> list[int]:
    """The axis that `vmap` has just taken from an argument, if it has."""
    axis = getattr(leaf, "batch_dim", None)
    return [axis] if isinstance(axis, int) else []


def axes_added() -> list[int]:
    """The `out_axes` of a `vmap` that is now putting its results in a tree. No array shows them."""
    frame = inspect.currentframe()
    for _ in range(5):
        frame = frame and frame.f_back
        if frame and frame.f_code.co_name == "vmap_f":
            return jax.tree.leaves(frame.f_locals["out_axes"])
    return []
