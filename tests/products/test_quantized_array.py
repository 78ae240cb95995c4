"""QuantizedArray as an array and a pytree."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    BF16,
    E4M3,
    F16,
    F32,
    assert_rows_close,
    assert_same_bits,
    dequantized,
    f64,
    lower_for_cuda,
    normal,
    rounded,
    stored,
    uneven,
)

import mircuda_jax as mx


def test_attributes_and_transposes(rng):
    q = stored(rng, (3, 200, 300), (128, 64))
    assert (q.shape, q.ndim, q.dtype, q.scales.shape, len(q)) == (
        (3, 200, 300),
        3,
        BF16,
        (3, 2, 5),
        3,
    )
    assert (q.mT.block, q.T.block) == ((64, 128), (64, 128, 1))
    assert jax.tree.leaves(q.T)[0] is jax.tree.leaves(q)[0]
    assert jax.tree.structure(q.mT.mT) == jax.tree.structure(q)
    for view, axes in (q.T, (2, 1, 0)), (q.mT, (0, 2, 1)), (q.T.mT, (2, 0, 1)):
        np.testing.assert_allclose(view.dequantize(F32), dequantized(q).transpose(axes), rtol=1e-6)
    assert q.astype(F32).dequantize().dtype == F32
    assert "shape=(3, 200, 300)" in repr(q)


def test_narrow_scales_are_widened():
    q = mx.QuantizedArray(jnp.ones((4, 4), E4M3), jnp.full((1, 1), 0.5, BF16), (None, None))
    assert q.scales.dtype == F32
    np.testing.assert_array_equal(f64(q.dequantize()), 0.5)


def test_indexing(rng):
    q = mx.quantize_weight(uneven(rng, 2, 3, 130, 70))
    for index in 1, -1, (1, 2), slice(1, None), np.array([1, 0]), (slice(None), 1), (0, ...), None:
        np.testing.assert_array_equal(dequantized(q[index]), dequantized(q)[index])
    np.testing.assert_array_equal(dequantized(jax.jit(lambda q, i: q[i])(q, -2)), dequantized(q)[0])
    assert len(list(q)) == 2
    with pytest.raises(IndexError, match="leading axes"):
        q[0, 0, 0]
    with pytest.raises(IndexError, match="leading axes"):
        stored(rng, (4, 4, 4), (1, None)).mT[np.eye(4, dtype=bool)]


def test_a_narrow_negative_index_does_not_overflow(rng):
    q = mx.quantize(uneven(rng, 200, 1, 4))
    np.testing.assert_array_equal(dequantized(q[jnp.int8(-1)]), dequantized(q)[-1])


def test_the_matmul_operator(rng):
    x, q = uneven(rng, 8, 256), mx.quantize_weight(uneven(rng, 256, 128))
    assert_same_bits(x @ q, mx.dot(x, q))
    assert_same_bits(np.asarray(x) @ q, mx.dot(x, q))
    assert_same_bits(jax.jit(lambda x, q: q.T @ x.T)(x, q), mx.dot(q.T, x.T))


def test_scales_that_a_cast_of_the_whole_tree_has_narrowed(rng):
    x, q = uneven(rng, 8, 256), mx.quantize_weight(uneven(rng, 256, 128))
    q = jax.tree.map(lambda leaf: leaf.astype(BF16) if leaf.dtype == F32 else leaf, q)
    assert re.search(r"@mircuda.*tensor<[12]x[12]xf32>", lower_for_cuda(mx.dot, x, q))
    assert_rows_close(mx.dot(x, q), rounded(x, (1, 128)) @ dequantized(q))


@pytest.mark.parametrize(("before", "after"), [(E4M3, BF16), (F32, F16), (F32, E4M3)])
def test_other_casts_of_the_whole_tree_are_refused(rng, before, after):
    q = stored(rng, (8, 8), (128, 128))
    q = jax.tree.map(lambda leaf: leaf.astype(after) if leaf.dtype == before else leaf, q)
    for use in q.dequantize, lambda: mx.dot(normal(rng, 4, 8), q):
        with pytest.raises(ValueError, match="cast of a whole tree"):
            use()


def test_conversion_to_numpy_and_iteration(rng):
    q = mx.quantize_weight(uneven(rng, 130, 70))
    np.testing.assert_array_equal(f64(q), f64(q.dequantize()))
    with pytest.raises(IndexError, match="leading axes"):
        list(q)
    assert jax.eval_shape(lambda: q).values.shape == (130, 70)


def test_scales_that_do_not_fit():
    with pytest.raises(ValueError, match=r"\(5, 2\), not \(4, 2\)"):
        mx.QuantizedArray(jnp.ones((576, 256), E4M3), jnp.ones((4, 2)), (128, 128))
    with pytest.raises(ValueError, match="float8_e4m3fn"):
        mx.QuantizedArray(jnp.ones((4, 4), BF16), jnp.ones((1, 1)), (128, 128))


def test_leaves_cut_inside_a_block_are_refused(rng):
    half = jax.tree.map(lambda x: x[len(x) // 2 :], stored(rng, (448, 128), (128, 128)))
    with pytest.raises(ValueError, match="inside a block"):
        mx.dot(normal(rng, 4, 128), half.T)
