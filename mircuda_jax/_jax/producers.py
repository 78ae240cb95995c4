"""Looks at the operations that made an operand, so that a kernel can read their input instead.

XLA folds a transpose or a slice into its own products, but before a custom call it makes a copy.
The `value`s here are those of the StableHLO function that is being lowered.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.interpreters import mlir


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
    return lies_swapped(value.type.shape, memory_order(value), ranks)


def lies_swapped(shape: Sequence[int], order: Sequence[int], ranks: tuple[int, int]) -> bool:
    """Whether the last two groups of axes, of so many each, are swapped in this memory order."""
    spread = [axis for axis in order if shape[axis] != 1]
    first, second = len(shape) - sum(ranks), len(shape) - ranks[1]
    is_matrix = any(axis >= second for axis in spread)
    return is_matrix and first <= spread[-1] < second


class Cut(NamedTuple):
    """Some of the `size` indices of one axis."""

    axis: int
    size: int
    indices: range


class View(NamedTuple):
    """A value that is `base.reshape(shape).transpose(permutation)`, or a `cut` of that."""

    base: Any
    shape: tuple[int, ...]
    permutation: tuple[int, ...]
    cut: Cut | None = None

    @classmethod
    def whole(cls, base: Any, shape: Sequence[int]) -> "View":
        return cls(base, tuple(shape), tuple(range(len(shape))))

    @property
    def order(self) -> tuple[int, ...]:
        """As `memory_order` gives it."""
        return tuple(map(self.permutation.index, range(len(self.permutation))))

    def transposed(self, permutation: Sequence[int]) -> "View":
        cut = self.cut and self.cut._replace(axis=permutation.index(self.cut.axis))
        return self._replace(permutation=tuple(self.permutation[i] for i in permutation), cut=cut)

    def sliced(self, shape: Sequence[int], ranges: Sequence[range]) -> "View | None":
        """`None` if that is more than one cut."""
        cuts = [x for x in map(Cut, range(len(shape)), shape, ranges) if len(x.indices) != x.size]
        return self._replace(cut=cuts[0]) if len(cuts) == 1 and self.cut is None else None

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """`None` if that is no such view. A cut may only lose its axis, as in `x[..., i, :]` or
        `x[..., i]`, which then merges with its neighbour."""
        if self.order != tuple(sorted(self.order)):
            return None
        if self.cut is None:
            return self.whole(self.base, shape)
        if len(self.cut.indices) != 1:
            return None
        axis, count, index = self.cut.axis, self.cut.size, self.cut.indices.start
        if not shape or tuple(shape) != self.shape[:axis] + self.shape[axis + 1 :]:
            return None
        if axis < len(shape):
            kept = range(index * shape[axis], (index + 1) * shape[axis])
        else:
            axis, kept = axis - 1, range(index, count * shape[-1], count)
        merged = (*shape[:axis], count * shape[axis], *shape[axis + 1 :])
        return self.whole(self.base, merged)._replace(cut=Cut(axis, merged[axis], kept))


def view_of(value: Any) -> View:
    """What any transposes, reshapes and one slice made a value of."""
    if transpose := _producer(value, "stablehlo.transpose"):
        return view_of(transpose.operands[0]).transposed(_integers(transpose, "permutation"))
    if cut := _producer(value, "stablehlo.slice"):
        bounds = (_integers(cut, name) for name in ("start_indices", "limit_indices", "strides"))
        whole = cut.operands[0]
        if view := view_of(whole).sliced(whole.type.shape, list(map(range, *bounds))):
            return view
    reshape = _producer(value, "stablehlo.reshape")
    if reshape and (view := view_of(reshape.operands[0]).reshaped(value.type.shape)):
        return view
    return View.whole(value, value.type.shape)


def sliced_from(value: Any) -> tuple[Any, Any] | None:
    """For a value that is `stack[i]`: the stack, and `i` as an int or as an int32 value."""
    while reshape := _producer(value, "stablehlo.reshape"):
        value = reshape.operands[0]
    if cut := _producer(value, "stablehlo.dynamic_slice"):
        start = cut.operands[1] if str(cut.operands[1].type) == "tensor<i32>" else None
    elif cut := _producer(value, "stablehlo.slice"):
        start = _integers(cut, "start_indices")[0]
    else:
        return None
    stack = cut.operands[0]
    is_one_entry = value.type.shape == [1, *stack.type.shape[1:]]
    return (stack, start) if is_one_entry and start is not None else None


def sources_of(value: Any) -> tuple[Any, list[Any]]:
    """What `value` is a reshape or a transpose of, and the arrays that this was sliced from."""
    while step := _producer(value, "stablehlo.reshape") or _producer(value, "stablehlo.transpose"):
        value = step.operands[0]
    cut = _producer(value, "stablehlo.slice") or _producer(value, "stablehlo.dynamic_slice")
    if cut is None:
        return value, []
    whole, others = sources_of(cut.operands[0])
    return value, [whole, *others]


def is_donated(value: Any) -> bool:
    """Whether a value is an argument of the program whose buffer a result may take."""
    if not isinstance(value.owner, mlir.ir.Block):
        return False
    attributes: Any = value.owner.owner.attributes
    if "arg_attrs" not in attributes:
        return False
    own = attributes["arg_attrs"][mlir.ir.BlockArgument(value).arg_number]
    return "tf.aliasing_output" in own or "jax.buffer_donor" in own
