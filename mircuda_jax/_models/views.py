"""The operations that a quantized weight passes through without being widened.

`quantize_params` follows them to learn a weight's axes, and `accelerate` to read it in place.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import core

from mircuda_jax._core.operands import Axes, Operand
from mircuda_jax._core.pieces import Pieces, after_reshape
from mircuda_jax._jax.avals import types_of

# What changes neither a value nor its shape. A weight stays wherever it lies.
UNCHANGING = {"copy", "name", "stop_gradient", "sharding_constraint", "layout_constraint"}
CUTS = {"slice", "split", "unstack", "dynamic_slice"}


def is_cast(equation: core.JaxprEqn) -> bool:
    """A narrower type than 16 bits would round the weight again."""
    if equation.primitive.name != "convert_element_type":
        return False
    dtype = equation.params["new_dtype"]
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > 1


def moved(axes: Pieces, equation: core.JaxprEqn) -> Pieces | None:
    """An operand's axes in the result, if the equation is a transpose or a kind of reshape."""
    name, parameters = equation.primitive.name, equation.params
    if name == "transpose":
        return tuple(axes[axis] for axis in parameters["permutation"])
    if name not in ("reshape", "squeeze", "broadcast_in_dim"):
        return None
    operand, result = types_of([equation.invars[0], equation.outvars[0]])
    order = parameters.get("broadcast_dimensions", ())
    if operand.size != result.size or list(order) != sorted(order):
        return None
    if name == "reshape" and parameters["dimensions"] is not None:
        axes = tuple(axes[axis] for axis in parameters["dimensions"])
    return after_reshape(axes, result.shape)


class Cut(NamedTuple):
    """A result that is `size` entries of one axis. Only a dynamic slice has no `start`.

    `unstack` then drops that axis.
    """

    axis: int
    start: int | None
    size: int
    step: int = 1

    def parts(self, shape: Sequence[int]) -> tuple[int, ...] | None:
        """The shape in which it is one entry of `axis`, if it is one of several equal parts."""
        if self.start is None or self.step != 1 or self.start % self.size:
            return None
        count, rest = divmod(shape[self.axis], self.size)
        return None if rest else (*shape[: self.axis], count, self.size, *shape[self.axis + 1 :])


def cuts_of(equation: core.JaxprEqn, result: int) -> list[Cut] | None:
    """What an equation among the `CUTS` does to each axis, unless a size is symbolic or zero."""
    parameters: Any = equation.params
    name = equation.primitive.name
    whole, part = (x.shape for x in types_of([equation.invars[0], equation.outvars[result]]))
    if not all(isinstance(size, int) and size for size in part):
        return None
    if name == "unstack":
        return [Cut(parameters["axis"], result, 1)]
    axes = [i for i in range(len(whole)) if whole[i] != part[i]]
    if name == "split":
        return [Cut(i, int(sum(parameters["sizes"][:result])), part[i]) for i in axes]
    if name == "dynamic_slice":
        return [Cut(i, None, part[i]) for i in axes]
    starts, steps = parameters["start_indices"], parameters["strides"] or (1,) * len(whole)
    return [Cut(i, int(starts[i]), part[i], steps[i]) for i in axes]


def axes_of(operand: Operand) -> Axes:
    """For a plain operand of one of our products."""
    axes, batch = tuple(range(len(operand.shape))), len(operand.batch)
    middle = batch + operand.ranks(operand.k_major)[0]
    first, second = axes[batch:middle], axes[middle:]
    return Axes(axes[:batch], *((first, second) if operand.k_major else (second, first)))
