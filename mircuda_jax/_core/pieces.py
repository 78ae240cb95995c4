"""What transposes and reshapes have made of an array, in terms of its original axes.

An original axis is cut into pieces, as a number is into digits, and a new axis is a run of pieces.
After `w.reshape(d, heads, -1).transpose(1, 0, 2)`, the first axis is the major piece of `w`'s last.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


class Piece(NamedTuple):
    axis: int  # of the original, counted from its end; any other array's are 0 and up
    stride: int  # along that axis
    size: int


# For each axis, its pieces from major to minor. An axis of size 1 has none.
Pieces = tuple[tuple[Piece, ...], ...]


def whole_axes(shape: Sequence[int]) -> Pieces:
    axes = enumerate(shape, -len(shape))
    return tuple(() if size == 1 else (Piece(axis, 1, size),) for axis, size in axes)


def shape_of(axes: Pieces) -> tuple[int, ...]:
    return tuple(math.prod(piece.size for piece in axis) for axis in axes)


def joined(axes: Iterable[Iterable[Piece]]) -> tuple[Piece, ...]:
    return tuple(itertools.chain.from_iterable(axes))


def in_stored_order(pieces: Iterable[Piece]) -> tuple[Piece, ...]:
    return tuple(sorted(pieces, key=lambda piece: (piece.axis, -piece.stride)))


def original_axes(axes: Pieces, rank: int) -> Pieces:
    """The same pieces, as the last `rank` axes of the original hold them."""
    pieces = in_stored_order(joined(axes))
    return tuple(tuple(x for x in pieces if x.axis == axis) for axis in range(-rank, 0))


def after_reshape(axes: Pieces, shape: Sequence[int]) -> Pieces | None:
    """`None` if the new axes do not fall between pieces, as when a transposed 4x6 becomes 4x6."""
    if not all(isinstance(size, int) and size for size in (*shape, *shape_of(axes))):
        return None
    left: list[Piece] = []
    for piece in joined(axes):
        if left and (left[-1].axis, left[-1].stride) == (piece.axis, piece.stride * piece.size):
            piece = piece._replace(size=left.pop().size * piece.size)
        left.append(piece)
    new = []
    for size in shape:
        own = []
        while size > 1:
            axis, stride, available = left.pop(0)
            taken = min(size, available)
            if max(size, available) % taken:
                return None
            own.append(Piece(axis, stride * available // taken, taken))
            if taken < available:
                left.insert(0, Piece(axis, stride, available // taken))
            size //= taken
        new.append(tuple(own))
    return tuple(new)


def rearranged(x: Any, source: Pieces, target: Pieces) -> Any:
    """An array whose first axes are the `source`, with the same pieces as the `target` instead."""
    before, after, rest = joined(source), joined(target), x.shape[len(source) :]
    if before != after:
        x = x.reshape(*(piece.size for piece in before), *rest)
        x = x.transpose(*map(before.index, after), *range(len(before), x.ndim))
    shape = (*shape_of(target), *rest)
    return x if x.shape == shape else x.reshape(shape)
