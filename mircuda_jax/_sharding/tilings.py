"""Finds a mesh for the tilings that XLA's partitioner hands to a `custom_partitioning` callback.

JAX's own decoding uses the user's mesh, and fails on the parts of axes that a reshape produces. A
tiling counts through device numbers in strides, so here each stride starts an axis of a new mesh.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mircuda_jax._sharding.resharding import Spec


class _Run(NamedTuple):
    """A digit of the device numbers, `number % end // stride`, as one mesh axis would be."""

    stride: int
    end: int


def find_mesh(tilings: Sequence[np.ndarray], devices: int) -> tuple[dict[str, int], list[Spec]]:
    """A mesh and each tiling's spec on it. One that fits no mesh with those before is replicated.

    A tiling holds device numbers. It has the axes of its array, and then one for the replicas.
    """
    strides, accepted = [1, devices], []
    for tiling in tilings:
        runs = _runs(tiling)
        joined = sorted({*strides, *(stride for axis in runs for run in axis for stride in run)})
        if all(high % low == 0 for low, high in itertools.pairwise(joined)) and _fits(runs, tiling):
            strides = joined
        else:
            runs = [[] for _ in runs]
        accepted.append(runs)
    axes = list(itertools.pairwise(sorted(set(strides))))[::-1]

    def names(runs: Sequence[_Run]) -> tuple[str, ...]:
        return tuple(f"by{low}" for run in runs for low, _ in axes if run.stride <= low < run.end)

    mesh = {f"by{low}": high // low for low, high in axes}
    return mesh, [tuple(map(names, runs)) for runs in accepted]


def _runs(tiling: np.ndarray) -> list[list[_Run]]:
    """For each axis, the runs that its tiles are counted in, from major to minor."""
    first = tiling.min(-1)  # of each tile's replicas
    found = []
    for axis in range(first.ndim):
        line = np.moveaxis(first, axis, -1).reshape(-1, first.shape[axis])[0].tolist()
        runs: list[_Run] = []
        while len(line) > 1:
            stride = max(line[1], 1)
            size = next((i for i in range(2, len(line)) if line[i] != i * stride), len(line))
            runs.insert(0, _Run(stride, stride * size))
            line = line[::size]
        found.append(runs)
    return found


def _fits(runs: Sequence[Sequence[_Run]], tiling: np.ndarray) -> bool:
    """Whether these runs give every device its tile. `_runs` read only one line of each axis."""
    for axis, its_runs in enumerate(runs):
        tile = np.zeros_like(tiling)
        for stride, end in its_runs:
            tile = tile * (end // stride) + tiling % end // stride
        count = math.prod(end // stride for stride, end in its_runs)
        if count != tiling.shape[axis] or (tile != np.indices(tiling.shape)[axis]).any():
            return False
    return True
