"""Comparisons of results, row by row or bit by bit."""

import jax
import numpy as np

from support.arrays import BF16, F16, F32, f64

# A row's relative error from rounding the result, with room for tf32 and for FP8's short sums.
TOLERANCE = {np.dtype(BF16): 5e-3, np.dtype(F16): 1e-3, np.dtype(F32): 1e-3}


def assert_rows_close(actual, expected, tolerance=None):
    """Every row by itself, so that one bad tile or scale cannot hide in an average."""
    assert actual.shape == expected.shape
    tolerance = TOLERANCE[actual.dtype] if tolerance is None else tolerance
    actual, expected = np.atleast_1d(f64(actual), f64(expected))
    if not expected.size:
        return
    errors = np.linalg.norm(actual - expected, axis=-1)
    norms = np.linalg.norm(expected, axis=-1)
    if expected.shape[-1] < 16:  # a short row may be small by cancellation
        norms = np.maximum(norms, 2 * np.sqrt(np.mean(norms**2)))
    bad = ~(errors <= tolerance * norms)
    assert not bad.any(), (
        f"rows {np.argwhere(bad)[:5].tolist()} are off by {errors[bad][:5] / norms[bad][:5]}"
    )


def assert_all_close(actual, expected, tolerance=None):
    """Each array of two trees. Rows that should be zero must be exactly that."""
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_rows_close(x, y, tolerance)
        assert not f64(x)[~f64(y).any(-1)].any()


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    as_bytes = [np.ascontiguousarray(x).view(np.uint8) for x in (actual, expected)]
    np.testing.assert_array_equal(*as_bytes)
