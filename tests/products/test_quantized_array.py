"""QuantizedArray as an array, a pytree and an operand."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    INT8,
    RECIPES,
    assert_rows_close,
    assert_same_bits,
    dequantized,
    f64,
    lower_for_cuda,
    normal,
    recipe_product,
    rounded,
    uneven,
)

import mircuda_jax as mx


def stored(rng, shape, block, storage=E4M3, dtype=BF16):
    """An array as a checkpoint would hold it, with a different scale in every block."""
    full = (1,) * (len(shape) - len(block)) + block
    counts = [-(-size // (extent or size)) for size, extent in zip(shape, full, strict=True)]
    values = (normal(rng, *shape, dtype=F32) * 20).astype(storage)
    return mx.QuantizedArray(values, rng.uniform(0.01, 0.1, counts), block, dtype)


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


@pytest.mark.parametrize("m", [1, 3, 7, 16, 30, 100, 129, 1088])
def test_checkpoint_weight_in_place(rng, m):
    x, q = uneven(rng, m, 392), stored(rng, (576, 392), (128, 128))
    assert_rows_close(mx.dot(x, q.T), rounded(x, (1, 128)) @ dequantized(q).T)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("m", [4, 200])
def test_weights_bring_their_recipe(rng, recipe, m):
    x, w = uneven(rng, m, 384), uneven(rng, 384, 264)
    q, expected = mx.quantize_weight(w, recipe), recipe_product(x, w, recipe)
    assert_rows_close(mx.dot(x, q), expected)
    assert_rows_close(mx.dot(x, q, recipe=recipe), expected)
    assert_rows_close(mx.dot(x, mx.QuantizedArray(q.values, q.scales, q.block)), expected)
    storage, block, _ = RECIPES[recipe]
    assert_rows_close(mx.dot(mx.quantize(x, block, storage=storage), w), expected)


def test_conflicting_recipe(rng):
    with pytest.raises(ValueError, match="'int8' conflicts"):
        mx.dot(normal(rng, 4, 256), mx.quantize_weight(normal(rng, 256, 256)), recipe="int8")
    powers = mx.Recipe(power_of_two_scales=True)
    with pytest.raises(ValueError, match="conflicts"):
        mx.dot(normal(rng, 4, 256), mx.quantize_weight(normal(rng, 256, 256)), recipe=powers)


@pytest.mark.parametrize(
    ("left", "right", "storages"),
    [
        ((1, 128), (128, 128), (E4M3, E4M3)),
        ((1, 128), (128, 1), (E5M2, E4M3)),
        ((128, 128), (128, 64), (E4M3, E5M2)),
        ((1, 256), (128, 256), (E4M3, E4M3)),
        ((1, 128), (None, 1), (E4M3, E4M3)),
        ((50, None), (None, 128), (INT8, INT8)),
        ((None, None), (128, None), (E4M3, E4M3)),
        ((1, 32), (32, 1), (E4M3, E4M3)),
        ((1, 128), (128, 128), (INT8, INT8)),
        ((1, None), (1, None), (INT8, E4M3)),
    ],
)
@pytest.mark.parametrize("m", [5, 300])
def test_any_two_blocks(rng, m, left, right, storages):
    a, b = stored(rng, (m, 520), left, storages[0]), stored(rng, (520, 392), right, storages[1])
    y = mx.dot(a, b, preferred_element_type=F32)
    assert_rows_close(y, dequantized(a) @ dequantized(b))


def test_each_quadrant_has_its_own_scales():
    a = mx.QuantizedArray(jnp.ones((256, 128), E4M3), jnp.array([[2.0], [4.0]]), (128, 128))
    b = mx.QuantizedArray(jnp.ones((128, 256), E4M3), jnp.array([[1.0, 2.0]]), (128, 128))
    expected = np.kron([[256, 512], [512, 1024]], np.ones((128, 128)))
    np.testing.assert_array_equal(f64(mx.dot(a, b)), expected)


@pytest.mark.parametrize(
    ("subscripts", "left", "right"),
    [
        ("bsd,dh->bsh", (2, 5, 256), (256, 136)),
        ("bmk,bkn->bmn", (3, 70, 256), (3, 256, 136)),
        ("mk,ekn->emn", (70, 256), (3, 256, 136)),
        ("shd,hde->se", (9, 2, 128), (2, 128, 136)),
        ("shd,hde->se", (9, 2, 200), (2, 200, 136)),
        ("bmk,bkn->bmn", (3, 70, 256), (1, 256, 136)),
        ("k,kn->n", (256,), (256, 136)),
    ],
)
def test_any_contraction_of_two_quantized_arrays(rng, subscripts, left, right):
    a, b = mx.quantize(uneven(rng, *left)), mx.quantize_weight(uneven(rng, *right))
    expected = np.einsum(subscripts, dequantized(a), dequantized(b))
    assert_rows_close(mx.einsum(subscripts, a, b), expected, 8e-3)


def test_a_weight_on_the_left_keeps_tokens_independent(rng):
    q, x = stored(rng, (264, 256), (128, 128)), uneven(rng, 40, 256)
    assert_rows_close(mx.dot(q, x.T), dequantized(q) @ rounded(x, (1, 128)).T)


@pytest.mark.parametrize("block", [(64, 64), (256, 256), (128, 128), (1, None)])
def test_tokens_stay_independent_whatever_the_weights_block(rng, block):
    q, x = stored(rng, (64, 64), block), uneven(rng, 8, 64).at[1, 0].set(np.nan)
    for y in mx.dot(x, q.T), mx.dot(q, x.T).T:
        np.testing.assert_array_equal(np.isfinite(f64(y)).all(1), np.arange(8) != 1)


def test_promotes_as_its_dtype(rng):
    q = stored(rng, (128, 16), (128, 128))
    for dtype, result in (BF16, BF16), (F32, F32), (F16, F32):
        x = normal(rng, 4, 128, dtype=dtype)
        assert mx.dot(x, q).dtype == result
        assert_rows_close(mx.dot(x, q), rounded(x, (1, 128)) @ dequantized(q))
    assert_rows_close(mx.dot(2.0, q), 2 * dequantized(q))


@pytest.mark.parametrize("m", [4, 200])
def test_stacks_are_scanned_mapped_and_indexed(rng, m):
    x, q = uneven(rng, m, 256), mx.quantize_weight(uneven(rng, 3, 256, 264))
    expected = rounded(x, (1, 128)) @ dequantized(q)
    assert_rows_close(jax.vmap(mx.dot, (None, 0))(x, q), expected)
    assert_rows_close(lax.scan(lambda _, w: (_, mx.dot(x, w)), None, q)[1], expected)
    assert_rows_close(jax.jit(lambda x, q: mx.dot(x, q[2]))(x, q), expected[2])
    by_index = jax.jit(lambda x, q, layers: lax.map(lambda i: mx.dot(x, q[i]), layers))
    assert_rows_close(by_index(x, q, jnp.array([1, -1, 0, 7])), expected[[1, 2, 0, 2]])


def test_vmap_over_quantized_rows(rng):
    a, b = mx.quantize(uneven(rng, 6, 256)), mx.quantize_weight(uneven(rng, 256, 72))
    assert_rows_close(jax.vmap(mx.dot, (0, None))(a, b), dequantized(a) @ dequantized(b))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_gradients_flow_past_frozen_weights(rng, recipe, transposed):
    q = mx.quantize_weight(uneven(rng, 256, 256), recipe)
    q = q.T if transposed else q
    x, g = uneven(rng, 40, 256), uneven(rng, 40, 256)
    (dx,) = jax.vjp(lambda x: mx.dot(x, q), x)[1](g)
    g = f64(g) if recipe == "int8" else rounded(g, RECIPES[recipe][1])
    assert_rows_close(dx, g @ dequantized(q).T, 8e-3)
