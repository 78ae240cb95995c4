"""Each recipe's three products, against the same quantization in NumPy."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    BF16,
    E5M2,
    F16,
    F32,
    RECIPES,
    assert_rows_close,
    assert_same_bits,
    f64,
    recipe_product,
    rounded,
    spec,
    training_step,
    uneven,
    with_gradients,
)

import mircuda_jax as mx

fp8_dot = functools.partial(mx.dot, recipe="fp8")


@pytest.mark.sweep
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 576, 1024), (3, 136, 128), (24, 16, 96), (129, 257, 259), (520, 392, 640)]
)
def test_forward(rng, recipe, m, n, k):
    x, w = uneven(rng, m, k), uneven(rng, k, n)
    y = mx.dot(x, w, recipe=recipe)
    assert y.dtype == BF16
    assert_rows_close(y, recipe_product(x, w, recipe))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("m", [9, 200])
def test_other_float_types(rng, m, dtype):
    x, w = uneven(rng, m, 384, dtype=dtype), uneven(rng, 384, 136, dtype=dtype)
    assert fp8_dot(x, w).dtype == dtype
    assert_rows_close(fp8_dot(x, w), recipe_product(x, w, "fp8"))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "recipe",
    [
        mx.Recipe(),
        mx.Recipe(gradient_storage=E5M2),
        mx.Recipe(storage=E5M2, power_of_two_scales=True),
        mx.Recipe(activation_block=(128, 128)),
        mx.Recipe(weight_block=(128, 1)),
        mx.Recipe(activation_block=(1, 64), weight_block=(64, 64)),
        mx.Recipe(activation_block=(1, None), weight_block=(None, 1)),
        mx.Recipe(activation_block=(None, None), weight_block=(None, None)),
    ],
    ids=["fp8", "e5m2", "powers", "squares", "columns", "64", "rowwise", "tensorwise"],
)
@pytest.mark.parametrize(("m", "n", "k"), [(4, 576, 128), (131, 16, 96), (520, 264, 392)])
def test_all_three_products_are_quantized(rng, recipe, m, n, k):
    x, w, g = (uneven(rng, *shape, dtype=F32) for shape in ((m, k), (k, n), (m, n)))
    y, dx, dw = jax.jit(training_step(recipe))(x, w, g)

    def as_activation(x, storage=recipe.storage):
        return rounded(x, recipe.activation_block, storage, recipe.power_of_two_scales)

    def as_weight(w):
        return rounded(w, recipe.weight_block, recipe.storage, recipe.power_of_two_scales)

    assert_rows_close(y, as_activation(x) @ as_weight(w))
    assert_rows_close(dx, as_activation(g, recipe.gradient_storage) @ as_weight(w.T))
    assert_rows_close(dw, as_activation(x.T) @ as_activation(g.T, recipe.gradient_storage).T)


@pytest.mark.parametrize("recipe", ["int8", mx.Recipe(gradient_storage=None)])
def test_unquantized_backward_pass(rng, recipe):
    x, w, g = uneven(rng, 72, 256), uneven(rng, 256, 136), uneven(rng, 72, 136)
    dx, dw = jax.vjp(functools.partial(mx.dot, recipe=recipe), x, w)[1](g)
    assert_rows_close(dx, f64(g) @ f64(w).T)
    assert_rows_close(dw, f64(x).T @ f64(g))


@pytest.mark.parametrize(
    "subscripts", ["mk,nk->mn", "km,kn->mn", "mk,kn->nm", "bmk,kn->bmn", "bmk,bkn->bmn"]
)
def test_the_last_operand_is_the_weight(rng, subscripts):
    sizes = dict(b=2, m=128, n=136, k=264)
    names = subscripts.replace("->", ",").split(",")
    x, w, g = (uneven(rng, *map(sizes.get, axes)) for axes in names)

    def along(x, axes, contracted):
        return rounded(x, [128 if axis in contracted else 1 for axis in axes])

    product = functools.partial(mx.einsum, subscripts, recipe="fp8")
    y, dx, dw = jax.jit(with_gradients(product))(x, w, g)
    left, right, out = names
    weight = along(w, right, "kn")
    assert_rows_close(y, np.einsum(subscripts, along(x, left, "k"), weight))
    assert_rows_close(dx, np.einsum(f"{out},{right}->{left}", along(g, out, "n"), weight))
    assert_rows_close(
        dw, np.einsum(f"{left},{out}->{right}", along(x, left, "m"), along(g, out, "m"))
    )


def test_transposed_weight_inside_jit(rng):
    x, w = uneven(rng, 136, 264), uneven(rng, 200, 264)
    for recipe in RECIPES:
        y = jax.jit(lambda x, w, recipe=recipe: mx.dot(x, w.T, recipe=recipe))(x, w)
        assert_rows_close(y, recipe_product(x, w.T, recipe))
    gradient = jax.grad(lambda w, flip: (fp8_dot(x, w.T if flip else w) ** 2).sum().astype(F32))
    inside = jax.jit(gradient, static_argnums=1)(w, True)
    assert_rows_close(inside.T, f64(gradient(w.T, False)), 1e-2)


def test_ones():
    x, w = jnp.ones((4, 128), BF16), jnp.ones((128, 576), BF16)
    y, pull_back = jax.vjp(fp8_dot, x, w)
    for actual, expected in zip((y, *pull_back(jnp.ones_like(y))), (128, 576, 4), strict=True):
        np.testing.assert_array_equal(f64(actual), expected)
    for gradient in pull_back(jnp.zeros_like(y)):
        np.testing.assert_array_equal(f64(gradient), 0)
    np.testing.assert_array_equal(f64(fp8_dot(x * 2**-40, w)), 2**-33)


@pytest.mark.sweep
@pytest.mark.parametrize("recipe", ["fp8", "fp8_rowwise", "int8"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("m", [32, 200])
def test_a_bad_token_spoils_only_itself(rng, m, recipe, bad):
    x, w = uneven(rng, m, 256), uneven(rng, 256, 128)
    clean, spoiled = (mx.dot(x, w, recipe=recipe) for x in (x, x.at[0, 5].set(bad)))
    assert_same_bits(spoiled[1:], clean[1:])
    assert (np.isfinite(f64(spoiled[0])) == np.isfinite(bad)).all()


def test_long_sums_keep_their_precision(rng):
    """FP8 tensor cores alone would lose the low bits of a sum of positive terms."""
    x, w = (abs(uneven(rng, *shape, dtype=F32)) for shape in ((136, 16384), (16384, 64)))
    for recipe in "fp8", "fp8_tensorwise":
        assert_rows_close(mx.dot(x, w, recipe=recipe), recipe_product(x, w, recipe), 2e-3)


def test_recipes_are_frozen_values():
    assert mx.Recipe(activation_block=[1, 128], storage="float8_e4m3fn") == mx.Recipe()
    with pytest.raises(dataclasses.FrozenInstanceError):
        mx.Recipe().storage = E5M2
    with pytest.raises(ValueError, match="'fp8', 'fp8_rowwise', 'fp8_tensorwise', 'int8'"):
        mx.dot(jnp.ones(2), jnp.ones(2), recipe="fp9")


@pytest.mark.parametrize("m", [7, 1088])
def test_the_last_rows_of_a_partial_tile_keep_their_scales(rng, m):
    magnitudes = 2.0 ** (np.arange(m) % 5)[:, None]
    x, w = (rng.standard_normal((m, 256)) * magnitudes).astype(BF16), uneven(rng, 256, 256)
    assert_rows_close(mx.dot(x, w, recipe="fp8"), recipe_product(x, w, "fp8"))


@pytest.mark.sweep
@pytest.mark.parametrize("recipe", [None, *RECIPES])
@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0), (1, 2), (2, None)])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_vmap_equals_a_loop(rng, recipe, in_axes, batch):
    sizes = np.array([1, 30, 0.01], np.float32).reshape(3, *[1] * len(batch), 1, 1)
    shapes = (20, 136), (136, 72)
    xs, ws = (rng.standard_normal((3, *batch, *shape), np.float32) * sizes for shape in shapes)
    product = jax.jit(functools.partial(mx.matmul, recipe=recipe))
    pairs = list(zip((xs, ws), in_axes, strict=True))
    args = [x[0] if axis is None else np.moveaxis(x, 0, axis) for x, axis in pairs]
    loop = [product(*(x[0 if axis is None else i] for x, axis in pairs)) for i in range(3)]
    assert_rows_close(jax.vmap(product, in_axes)(*args), np.stack(loop))


@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_grad_of_vmap_has_no_gradient_per_token(recipe):
    layer = jax.vmap(functools.partial(mx.dot, recipe=recipe), (0, None))
    products = mx.explain(with_gradients(layer), spec(512, 256), spec(256, 128), spec(512, 128))
    assert [product.batch for product in products] == [()] * 3
