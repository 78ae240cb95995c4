"""Unsigned codes of 4 or 8 bits as files pack them: along the last axis, the first one lowest."""

import numpy as np


def unpack(words: np.ndarray, bits: int = 4) -> np.ndarray:
    """A byte for each code, padding included."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data
    wide = data.astype("<u2")
    return ((wide | wide << 4) & 0x0F0F).view(np.uint8)


def pack(codes: np.ndarray, dtype: type, bits: int = 4) -> np.ndarray:
    """Words of `dtype`, the last of them padded with zeros."""
    padding = -codes.shape[-1] % (8 * np.dtype(dtype).itemsize // bits)
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, padding)])
    data = codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4
    return np.ascontiguousarray(data).view(dtype)
