"""Looks at the operations that made an operand, so that a kernel can read their input instead.

XLA folds a transpose or a slice into its own products, but before a custom call it makes a copy.
The `value`s here are those of the StableHLO function that is being lowered.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from mircuda_jax._core.operands import Operand
from mircuda_jax._cuda import dense as _cuda
from mircuda_jax._cuda.problems import Choice
from mircuda_jax._jax.avals import Aval, reshaped


def _producer(value: Any, name: str) -> Any:
    """The operation called `name` that made `value`, if one did in this function."""
    operation = getattr(value.owner, "operation", None)
    return operation if operation is not None and operation.name == name else None


def _integers(operation: Any, attribute: str) -> tuple[int, ...]:
    return tuple(mlir.ir.DenseI64ArrayAttr(operation.attributes[attribute]))


def memory_order(value: Any) -> tuple[int, ...]:
    """A value's axes from major to minor, as they lie before any transpose that made it."""
    while constraint := _producer(value, "sdy.sharding_constraint"):
        value = constraint.operands[0]
    transpose = _producer(value, "stablehlo.transpose")
    if transpose is None:
        return tuple(range(len(value.type.shape)))
    permutation = _integers(transpose, "permutation")
    return tuple(permutation.index(axis) for axis in memory_order(transpose.operands[0]))


def is_transpose(value: Any, ranks: tuple[int, int]) -> bool:
    """Whether a value's last two groups of axes, of so many each, lie swapped in memory."""
    shape = value.type.shape
    spread = [axis for axis in memory_order(value) if shape[axis] != 1]
    first, second = len(shape) - sum(ranks), len(shape) - ranks[1]
    is_matrix = any(axis >= second for axis in spread)
    return is_matrix and first <= spread[-1] < second


def flips_of(operands: Sequence[Operand]) -> list[bool]:
    """For operands that hold such values: whether each is a transpose of what lies in memory."""
    return [is_transpose(x.values, x.ranks(x.k_major)) for x in operands]


@dataclasses.dataclass(frozen=True)
class Stack:
    """For a weight that is `stack[i]`: the stack of each of its arrays, and then `i`.

    A constant `i` is not among the `values`, but is the `start`.
    """

    values: list[Any]
    avals: list[Aval]
    start: int | None


def find_stack(weight: Operand, values: Sequence[Any], like: Aval, choice: Choice) -> Stack | None:
    """The stack that a merged weight was sliced from, if the chosen kernel can read it there.

    `weight` holds the shapes and types of its `values`, and `like` is the type of one of them.
    """
    if weight.batch or not _cuda.reads_in_place(weight, choice):
        return None
    stacks, avals, starts = [], [], []
    for value, matrix in zip(values, jax.tree.leaves(weight), strict=True):
        while reshape := _producer(value, "stablehlo.reshape"):
            value = reshape.operands[0]
        if cut := _producer(value, "stablehlo.dynamic_slice"):
            starts.append(cut.operands[1])
        elif cut := _producer(value, "stablehlo.slice"):
            starts.append(_integers(cut, "start_indices")[0])
        else:
            return None
        shape = tuple(cut.operands[0].type.shape)
        if shape[1:] != matrix.shape or tuple(value.type.shape) != (1, *matrix.shape):
            return None
        stacks.append(cut.operands[0])
        avals.append(reshaped(like, shape, matrix.dtype))
    start = starts[0]
    if any(type(other) is not type(start) or other != start for other in starts):
        return None
    if isinstance(start, int):
        return Stack(stacks, avals, start)
    if str(start.type) != "tensor<i32>":
        return None
    return Stack([*stacks, start], [*avals, reshaped(like, (), np.dtype(np.int32))], None)


def append_stacks(
    context: mlir.LoweringRuleContext, values: Sequence[Any], stacks: Sequence[Stack | None]
) -> tuple[mlir.LoweringRuleContext, Sequence[Any]]:
    """Makes the stacks further operands of whatever is lowered next."""
    for stack in filter(None, stacks):
        context = context.replace(avals_in=[*context.avals_in, *stack.avals])
        values = [*values, *stack.values]
    return context, values


def use_stacks(
    weights: Sequence[Operand], stacks: Sequence[Stack | None], appended: Sequence[jax.Array]
) -> tuple[list[Operand], list[jax.Array | None]]:
    """From those further operands: each weight's stack and index, or else itself and `None`."""
    arrays, operands = iter(appended), list(weights)
    indices: list[jax.Array | None] = [None] * len(weights)
    for i, stack in enumerate(stacks):
        if stack is not None:
            operands[i] = jax.tree.map(lambda _: next(arrays), weights[i])
            indices[i] = next(arrays) if stack.start is None else jnp.int32(stack.start)
    return operands, indices
