"""What the primitives' rules for derivatives and for `vmap` have in common."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching


def is_live(tangent: Any) -> bool:
    """Whether there is a tangent or cotangent, and JAX does not know it to be zero."""
    return tangent is not None and type(tangent) is not ad.Zero


def zero_tangent(y: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(y).to_tangent_aval())


def added(parts: Sequence[jax.Array]) -> jax.Array:
    """The sum of one or more terms, with no zero to start from."""
    return sum(parts[1:], parts[0])


def partial_jvp(
    function: Callable[..., jax.Array],
    leaves: Sequence[Any],
    tangents: Sequence[Any],
    wanted: Sequence[bool],
) -> list[jax.Array]:
    """What the tangents of the `wanted` leaves add to a derivative: one term, or none."""
    live = [i for i, tangent in enumerate(tangents) if wanted[i] and is_live(tangent)]
    if not live:
        return []

    def of_live(*chosen: jax.Array) -> jax.Array:
        replaced = dict(zip(live, chosen, strict=True))
        return function(*(replaced.get(i, leaf) for i, leaf in enumerate(leaves)))

    return [jax.jvp(of_live, [leaves[i] for i in live], [tangents[i] for i in live])[1]]


def first_mapped(leaves: Sequence[Any], axes: Sequence[int | None]) -> tuple[Any, int]:
    """A leaf that `vmap` maps, and the axis that it maps."""
    return next((x, axis) for x, axis in zip(leaves, axes, strict=True) if axis is not None)


def mapped_size(leaves: Sequence[Any], axes: Sequence[int | None]) -> int:
    leaf, axis = first_mapped(leaves, axes)
    return leaf.shape[axis]


def mapped_in_front(tree: Any, axes: Sequence[int | None], size: int) -> Any:
    """A tree with each leaf's mapped axis first. A leaf that has none is broadcast."""
    leaves, structure = jax.tree.flatten(tree)
    moved = [batching.bdim_at_front(x, axis, size) for x, axis in zip(leaves, axes, strict=True)]
    return jax.tree.unflatten(structure, moved)


def one_at_a_time(bind: Callable[..., Any], leaves: Sequence[Any], axes: Sequence[Any]) -> Any:
    """Maps a primitive with a loop, in which operands that are not mapped stay as they are."""

    def run(entries: Sequence[jax.Array | None]) -> Any:
        pairs = zip(leaves, entries, strict=True)
        return bind(*(x if entry is None else entry for x, entry in pairs))

    pairs = zip(leaves, axes, strict=True)
    return lax.map(run, [None if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs])
