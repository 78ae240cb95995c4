"""A `QuantizedArray` seen through reshapes: the weight of an einsum, which is stored as a matrix.

A kernel needs one axis to contract and one of outputs. A model may hold `[D, heads, head]`, or cut
a matrix into that shape. Either way the leaves stay a matrix's, and a product rearranges its other
operand and its result instead.
"""

from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.typing import DTypeLike

from mircuda_jax._core import pieces
from mircuda_jax._core.operands import split_axes
from mircuda_jax._core.pieces import Piece, Pieces, joined, rearranged, shape_of, whole_axes
from mircuda_jax._jax.avals import Aval, reshaped, spec_entries, with_auto_axes
from mircuda_jax._jax.tracing import Dot, Traced
from mircuda_jax._packed_array import PackedArray
from mircuda_jax._quantized_array import QuantizedArray


@jax.tree_util.register_pytree_with_keys_class
class ReshapedArray(QuantizedArray):
    """What `quantize_params` makes of a weight with several axes of inputs or of outputs.

    Its `values`, `scales` and `block` are those of its `matrix`, the array that is stored.
    """

    def __init__(self, matrix: Any, rank: int, trailing: Sequence[Any]) -> None:
        """The `trailing` axes are pieces of the matrix's last `rank`. The others are shared."""
        self.matrix, self._rank = matrix, rank
        self._trailing = tuple(tuple(Piece(*piece) for piece in axis) for axis in trailing)

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.matrix,), (self._rank, self._trailing)

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        return ((jax.tree_util.GetAttrKey("matrix"), self.matrix),), self.tree_flatten()[1]

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> Self:
        return cls(*leaves, *static)

    def __reduce__(self) -> tuple[Any, ...]:
        trailing = [list(map(tuple, axis)) for axis in self._trailing]
        return ReshapedArray, (self.matrix, self._rank, trailing)

    @property
    def pieces(self) -> Pieces:
        """The major piece of an axis takes what the others leave, so the leaves may be shards."""
        shape = self.matrix.shape
        current: dict[Piece, Piece] = {}
        for size, axis in zip(shape[-self._rank :], self._stored_pieces(), strict=True):
            if size % (axis[0].stride if axis else size):
                raise ValueError(
                    f"this QuantizedArray's matrix was cut to shape {shape}, inside one of the"
                    f" axes {shape_of(self._trailing)} that it stands for"
                )
            current |= {x: x._replace(size=size // x.stride) for x in axis[:1]}
        trailing = ([current.get(x, x) for x in axis] for axis in self._trailing)
        kept = (tuple(x for x in axis if x.size > 1) for axis in trailing)
        return (*whole_axes(shape)[: -self._rank], *kept)

    def _stored_pieces(self) -> Pieces:
        return pieces.original_axes(self._trailing, self._rank)

    def spec_of_matrix(self, entries: Sequence[Any]) -> tuple[list[Any], bool]:
        """A spec's entries for the matrix, and whether each device gets the elements it asks for.

        It does not if an axis is split that is a minor piece of the matrix's.
        """
        shared = self.matrix.ndim - self._rank
        own, is_exact = [*entries[:shared], *[None] * self.matrix.ndim][: self.matrix.ndim], True
        for entry, axis in zip(entries[shared:], self._trailing, strict=False):
            if entry and axis:
                is_exact &= axis[0] == self._stored_pieces()[axis[0].axis][0]
                own[axis[0].axis] = own[axis[0].axis] or entry
        return own, is_exact

    shape = property(lambda self: shape_of(self.pieces))
    ndim = property(lambda self: self.matrix.ndim - self._rank + len(self._trailing))
    dtype = property(lambda self: self.matrix.dtype)
    nbytes = property(lambda self: self.matrix.nbytes)
    recipe = property(lambda self: self.matrix.recipe)
    values = property(lambda self: self.matrix.values)
    scales = property(lambda self: self.matrix.scales)
    block = property(lambda self: self.matrix.block)

    def transpose(self, axes: Sequence[int] | None = None) -> Any:
        everything = range(self.ndim)
        axes = everything[::-1] if axes is None else [everything[axis] for axis in axes]
        if sorted(axes) != list(everything):
            raise ValueError(f"{tuple(axes)} is not a permutation of {self.ndim} axes")
        return viewed(self.matrix, tuple(self.pieces[axis] for axis in axes))

    def astype(self, dtype: DTypeLike) -> Any:
        return self.with_matrix(self.matrix.astype(dtype))

    def with_matrix(self, matrix: Any) -> "ReshapedArray":
        return ReshapedArray(matrix, self._rank, self._trailing)

    def dequantize(self, dtype: DTypeLike | None = None) -> jax.Array:
        return as_viewed(self.matrix.dequantize(dtype), self.pieces)

    def check(self) -> None:
        self.matrix.check()

    def can_index(self, axis: int) -> bool:
        return axis < stack_rank(self)

    def __getitem__(self, index: Any) -> QuantizedArray:
        matrix = self.matrix[index]
        items = index if isinstance(index, tuple) else (index,)
        if sum(x is not None and x is not Ellipsis for x in items) > stack_rank(self):
            raise IndexError(f"only the axes that stack matrices can be indexed in {self!r}")
        return self.with_matrix(matrix)

    def __repr__(self) -> str:
        if not all(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(self) or [None]):
            return f"QuantizedArray(matrix={self.matrix!r})"
        return f"QuantizedArray(shape={self.shape}, matrix={self.matrix!r})"


def is_stored(x: Any) -> bool:
    """Whether `x` is a quantized array that holds its own leaves."""
    return isinstance(x, QuantizedArray) and not isinstance(x, ReshapedArray)


def matrix_rank(array: QuantizedArray) -> int:
    """How many last axes its scales or its order speak of. The others lead each of its leaves."""
    if isinstance(array, ReshapedArray):
        return len(array._trailing)
    if isinstance(array, PackedArray):
        stack = len(array.roles[0])
    else:
        spanned = [axis for axis, extent in enumerate(array.full_block) if extent != 1]
        stack = max(0, min([array.ndim - 2, *spanned]))
    moved = [axis for axis, stored in enumerate(array.stored_axes) if axis != stored]
    return array.ndim - min([stack, *moved])


def stack_rank(array: QuantizedArray) -> int:
    return array.ndim - matrix_rank(array)


def opened(array: QuantizedArray) -> tuple[QuantizedArray, Pieces]:
    """The array that is stored, with its stack in front, and this one's axes in terms of it."""
    if isinstance(array, ReshapedArray):
        return array.matrix, array.pieces
    stored = array.transpose(np.argsort(array.stored_axes).tolist())
    if stack_rank(stored) == stack_rank(array):
        return array, whole_axes(array.shape)
    return stored, tuple(whole_axes(stored.shape)[axis] for axis in array.stored_axes)


def viewed(matrix: QuantizedArray, axes: Pieces) -> QuantizedArray:
    """The inverse of `opened`. Leading axes that only stack matrices become the leaves' own."""
    rank = matrix_rank(matrix)
    shared = next(
        (i for i, axis in enumerate(axes) if any(x.axis >= -rank for x in axis)), len(axes)
    )
    shared = min(shared, max(0, len(axes) - 2))
    inner = pieces.in_stored_order(x for x in joined(axes[shared:]) if x.axis < -rank)
    source, target = pieces.original_axes(axes, matrix.ndim), (*axes[:shared], *zip(inner))
    source = source[: matrix.ndim - rank]
    if source != target:
        matrix = jax.tree.map(lambda leaf: rearranged(leaf, source, target), matrix)
    renamed = {x: Piece(axis, 1, x.size) for axis, x in enumerate(inner, -rank - len(inner))}
    trailing = tuple(tuple(renamed.get(x, x) for x in axis) for axis in axes[shared:])
    whole = whole_axes(matrix.shape)[shared:]
    if not inner and sorted(trailing) == sorted(whole) and len(set(whole)) == len(whole):
        return matrix.transpose([*range(shared), *(shared + whole.index(x) for x in trailing)])
    return ReshapedArray(matrix, len(whole), trailing)


def reshape(array: QuantizedArray, shape: Sequence[int]) -> QuantizedArray | None:
    matrix, axes = opened(array)
    new = pieces.after_reshape(axes, shape)
    return None if new is None else viewed(matrix, new)


def as_viewed(wide: jax.Array, axes: Pieces) -> jax.Array:
    """A plain array of the matrix's shape, as the view has it."""
    return rearranged_on_mesh(wide, pieces.original_axes(axes, wide.ndim), axes)


def rearranged_on_mesh(x: jax.Array, source: Pieces, target: Pieces) -> jax.Array:
    """An axis that is split over Explicit mesh axes stays so if its major piece stays major."""
    like = jax.typeof(x)
    split = {axis[0]: names for axis, names in zip(source, spec_entries(like), strict=True) if axis}
    spec = jax.P(*(split.get(axis[0]) if axis else None for axis in target))
    return with_auto_axes(lambda x: rearranged(x, source, target), like, spec)(x)


def as_matrix(x: Any) -> Any:
    """For what cannot read a `ReshapedArray` in place."""
    return x.dequantize() if isinstance(x, ReshapedArray) else x


def _kinds(array: ReshapedArray, side: int, numbers: Any, ranks: Sequence[int]) -> list[set[int]]:
    """The matrix's axes that are a product's batch, free and contracted."""
    own, axes = split_axes(numbers, ranks)[side], array.pieces
    return [
        {x.axis for i in group for x in axes[i]} for group in (own.batch, own.free, own.contracted)
    ]


def is_read_in_place(pair: Sequence[Any], side: int, numbers: Any) -> bool:
    """Whether a product takes each axis of an operand's matrix whole."""
    if not isinstance(pair[side], ReshapedArray):
        return True
    kinds = _kinds(pair[side], side, numbers, [x.ndim for x in pair])
    is_alone = not isinstance(pair[1 - side], QuantizedArray)
    return is_alone and bool(kinds[2]) and sum(map(len, kinds)) == len(set.union(*kinds))


def reshaped_dot(dot: Dot, lhs: Traced, rhs: Traced, parameters: Any, result: Aval) -> jax.Array:
    """A product with one reshaped operand that `is_read_in_place`, as a `dot` with its matrix."""
    numbers, ranks = parameters["dimension_numbers"], (lhs.value.ndim, rhs.value.ndim)
    side = int(isinstance(rhs.value, ReshapedArray))
    other, view = (lhs, rhs) if side else (rhs, lhs)
    theirs, ours = (split_axes(numbers, ranks)[i] for i in (1 - side, side))
    matrix, axes = opened(view.value)
    stored = pieces.original_axes(axes, matrix.ndim)
    batch, _, contracted = map(sorted, _kinds(view.value, side, numbers, ranks))

    free: list[tuple[Piece, ...]] = [(Piece(i, 1, other.value.shape[i]),) for i in theirs.free]
    given = dict(zip(theirs.free, free, strict=True))
    pairs = zip((*theirs.batch, *theirs.contracted), (*ours.batch, *ours.contracted), strict=True)
    given |= {i: axes[j] for i, j in pairs}
    front = (*(stored[axis] for axis in batch), *free)
    needed = (*front, *(stored[axis] for axis in contracted))
    outputs = [x for axis, x in enumerate(stored, -matrix.ndim) if axis not in batch + contracted]
    frees = [axes[i] for i in ours.free]
    wanted = (*(axes[i] for i in ours.batch), *(free + frees if side else frees + free))
    sums = tuple(range(len(front), len(needed))), tuple(x + matrix.ndim for x in contracted)
    batches = tuple(range(len(batch))), tuple(x + matrix.ndim for x in batch)
    parameters = {**parameters, "dimension_numbers": (sums, batches), "out_sharding": None}

    def multiply(x: jax.Array, matrix: QuantizedArray) -> jax.Array:
        x = rearranged(x, tuple(given[i] for i in range(x.ndim)), needed)
        like = reshaped(jax.typeof(x), shape_of((*front, *outputs)), result.dtype)
        y = dot(Traced(x, 0), Traced(matrix, 1), parameters, like)
        return rearranged(y, (*front, *outputs), wanted)

    return with_auto_axes(multiply, result, result.sharding.spec)(other.value, matrix)
