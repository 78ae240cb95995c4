"""What the primitives' rules for derivatives and for `vmap` have in common."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad


def is_live(tangent: Any) -> bool:
    """Whether there is a tangent or cotangent, and JAX does not know it to be zero."""
    return tangent is not None and type(tangent) is not ad.Zero


def zero_tangent(y: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(y).to_tangent_aval())


def added(parts: Sequence[jax.Array]) -> jax.Array:
    """The sum of one or more terms, with no zero to start from."""
    return sum(parts[1:], parts[0])


def partial_jvp(
    function: Callable[..., jax.Array], primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[jax.Array, Any]:
    """`jax.jvp` for only those arguments whose tangents are live."""
    live = {i: tangent for i, tangent in enumerate(tangents) if is_live(tangent)}

    def of_live(chosen: dict[int, jax.Array]) -> jax.Array:
        return function(*(chosen.get(i, x) for i, x in enumerate(primals)))

    return jax.jvp(of_live, [{i: primals[i] for i in live}], [live])


def one_at_a_time(bind: Callable[..., Any], leaves: Sequence[Any], axes: Sequence[Any]) -> Any:
    """Maps a primitive with a loop, in which operands that are not mapped stay as they are."""

    def run(entries: Sequence[jax.Array | None]) -> Any:
        pairs = zip(leaves, entries, strict=True)
        return bind(*(x if entry is None else entry for x, entry in pairs))

    pairs = zip(leaves, axes, strict=True)
    return lax.map(run, [None if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs])
