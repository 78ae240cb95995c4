"""Converts a weight a few rows at a time, since its unpacked codes would take twice its memory."""

import concurrent.futures
import os
from collections.abc import Callable, Sequence

import numpy as np

_CODES = 1 << 19  # in one slab, so that it stays in a core's cache
_THREADS = 8


def by_slabs(
    convert: Callable[[tuple[int, ...], slice], np.ndarray], ranges: Sequence[range], depth: int
) -> np.ndarray:
    """Joins `convert(matrix, rows)` over the ranges of a stack's axes and, last, of the rows."""
    *stack, rows = ranges
    step = 8 * max(1, _CODES // (8 * max(depth, 1)))
    first = convert(tuple(x.start for x in stack), slice(rows.start, rows.start + 1))
    joined = np.empty((*map(len, ranges), first.shape[-1]), first.dtype)

    def fill(place: tuple[int, ...], offset: int) -> None:
        matrix = tuple(x[i] for x, i in zip(stack, place, strict=True))
        some = rows[offset : offset + step]
        joined[place][offset : offset + step] = convert(matrix, slice(some.start, some.stop))

    with concurrent.futures.ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool:
        places = np.ndindex(joined.shape[:-2])
        slabs = [pool.submit(fill, x, i) for x in places for i in range(0, len(rows), step)]
        for slab in slabs:
            slab.result()
    return joined
