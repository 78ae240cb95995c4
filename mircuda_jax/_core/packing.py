"""How 4-bit codes lie in 32-bit words. This is the one definition, for NumPy and JAX alike.

A run of 32 codes along K fills four words. Word `c` holds what lane `c` of a quad needs for
wgmma's A operand, so that `ldmatrix` delivers fragments. Runs do not mix, so an array can be split
between any two of them. Users store these words: a change needs a new format number.
"""

from typing import Any

import numpy as np

PER_WORD, RUN = 8, 32

# View a run as `[A, 4, B]`. Its code `[a, c, b]` is nibble `NIBBLES[packing][a][b]` of word `c`,
# counted from the lowest.
NIBBLES = {
    # For 16-bit activations: `(word >> 4 * j) & 0x000f000f` is a pair of neighbours.
    "pairs": ((0, 4), (1, 5), (2, 6), (3, 7)),
    # For FP8 activations: `(word >> 4 * j) & 0x0f0f0f0f` is four neighbours.
    "quads": ((0, 2, 4, 6), (1, 3, 5, 7)),
}


def pack(codes: Any, packing: str) -> Any:
    """uint32 `[..., K / 8]` from codes `[..., K]` below 16, where K is a multiple of 32."""
    nibbles, (*lead, depth) = np.array(NIBBLES[packing], np.uint32), codes.shape
    runs = codes.reshape(*lead, depth // RUN, len(nibbles), 4, nibbles.shape[1])
    shifted = (
        runs[..., a, :, b].astype(np.uint32) << 4 * i for (a, b), i in np.ndenumerate(nibbles)
    )
    words: Any = sum(shifted, np.uint32(0))
    return words.reshape(*lead, depth // PER_WORD)


def unpack(words: Any, packing: str) -> Any:
    """uint8 codes `[..., K]` from uint32 `[..., K / 8]`."""
    *lead, count = words.shape
    runs = words.reshape(*lead, count // 4, 1, 4, 1)
    shifts = np.array(NIBBLES[packing], np.uint32)[:, None, :] * np.uint32(4)
    codes = (runs >> shifts[(None,) * (runs.ndim - 3)]).astype(np.uint8) & np.uint8(15)
    return codes.reshape(*lead, count * PER_WORD)
