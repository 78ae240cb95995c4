"""What a function needs to know of its traced arguments before it takes them into a loop."""

from typing import Any

import jax
from jax import lax
from jax.extend.core import primitives


def is_transposed(x: Any) -> bool:
    """Whether a transpose made `x`, casts apart. Inside a loop, the lowering no longer sees that.

    This reads attributes that JAX does not promise. Without them, it says no.
    """
    while isinstance(x, jax.core.Tracer):
        equation = getattr(x, "parent", None)
        if equation is None:  # a derivative's tracer, or vmap's
            x = getattr(x, "primal", getattr(x, "val", None))
        elif equation.primitive is primitives.convert_element_type_p:
            (x,) = getattr(equation, "in_tracers", [None])
        else:
            return equation.primitive is primitives.transpose_p
    return False


def varying_alike(arrays: Any) -> Any:
    """Inside `shard_map`, makes each array of a tree vary over the axes that any of them does."""

    def axes_of(x: jax.Array) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    def cast(x: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - axes_of(x), key=str))
        return lax.pcast(x, missing, to="varying") if missing else x

    axes = frozenset().union(*map(axes_of, jax.tree.leaves(arrays)))
    return jax.tree.map(cast, arrays)
