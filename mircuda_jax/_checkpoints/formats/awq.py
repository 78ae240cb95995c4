"""AWQ: `qweight` `[K, N / 8]`, `qzeros` `[G, N / 8]` and `scales` `[G, N]`.

It is only read: compressed-tensors holds the same weights.
"""

import numpy as np

from mircuda_jax._checkpoints.packed import FLOATS, MATRIX, WORDS, PackedWeight, Parts
from mircuda_jax._checkpoints.schemes import group_size
from mircuda_jax._core.operands import block_count
from mircuda_jax._recipes import INT4

_SHIFTS = 4 * np.array([0, 4, 1, 5, 2, 6, 3, 7], np.uint32)  # of a word's columns 0 to 7


def read(parts: Parts) -> PackedWeight:
    codes = parts.take_codes("qweight", WORDS, MATRIX)
    depth, rows = codes.shape[0], 8 * codes.shape[1]
    group = group_size(parts.config.settings, parts.config.file, default=128)
    scales = parts.take("scales", FLOATS, (block_count(depth, group), rows))
    zeros = parts.take("qzeros", WORDS, (block_count(depth, group), rows // 8))
    return parts.weight(
        (rows, depth),
        INT4,
        (1, group),
        unpack=_columns,
        scales=lambda: scales.read().T,
        zero_points=lambda: _columns(zeros.read(), slice(0, rows)),
    )


def _columns(words: np.ndarray, some: slice) -> np.ndarray:
    """Some columns of codes, as rows."""
    first, last = some.start // 8, block_count(some.stop, 8)
    turned = np.ascontiguousarray(words[:, first:last].T).view(np.uint32)
    codes = (turned[:, None] >> _SHIFTS[:, None]).astype(np.uint8) & 15
    return codes.reshape(-1, len(words))[some.start - 8 * first : some.stop - 8 * first]
