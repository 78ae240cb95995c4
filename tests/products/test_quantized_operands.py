"""Products of which one operand or both are a `QuantizedArray`."""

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
    dequantized,
    f64,
    normal,
    recipe_product,
    rounded,
    stored,
    uneven,
)

import mircuda_jax as mx


@pytest.mark.interpreted
@pytest.mark.parametrize("m", [1, 3, 7, 16, 30, 100, 129, 1088])
def test_checkpoint_weight_in_place(rng, m):
    x, q = uneven(rng, m, 392), stored(rng, (576, 392), (128, 128))
    assert_rows_close(mx.dot(x, q.T), rounded(x, (1, 128)) @ dequantized(q).T)


@pytest.mark.sweep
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


@pytest.mark.sweep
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


@pytest.mark.interpreted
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


@pytest.mark.sweep
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_gradients_flow_past_frozen_weights(rng, recipe, transposed):
    q = mx.quantize_weight(uneven(rng, 256, 256), recipe)
    q = q.T if transposed else q
    x, g = uneven(rng, 40, 256), uneven(rng, 40, 256)
    (dx,) = jax.vjp(lambda x: mx.dot(x, q), x)[1](g)
    g = f64(g) if recipe == "int8" else rounded(g, RECIPES[recipe][1])
    assert_rows_close(dx, g @ dequantized(q).T, 8e-3)
