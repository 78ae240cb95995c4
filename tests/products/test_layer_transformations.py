"""The derivatives, batching and remat that are particular to fused layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    F32,
    assert_rows_close,
    f64,
    recipe_product,
)
from support.layers import (
    K,
    M,
    N,
    assert_trees_close,
    count_fused,
    layer_arrays,
    ours,
    reasons,
    written_out,
)

import mircuda_jax as mx


@pytest.fixture
def arrays(rng):
    return layer_arrays(rng)


def gradient(both):
    def loss(*args):
        return sum(jnp.sum(jnp.square(y.astype(F32))) for y in both(*args))

    return jax.grad(loss, range(5))


@jax.custom_vjp
def normalized_gradient(x):
    return x


normalized_gradient.defvjp(lambda x: (x, None), lambda _, g: (g / jnp.linalg.norm(g),))


@pytest.mark.parametrize("activation", [jax.nn.gelu, normalized_gradient, jax.nn.softmax])
def test_gradients(arrays, activation):
    expected = jax.jit(gradient(written_out(activation)))(*arrays)
    assert_trees_close(jax.jit(gradient(ours(activation)))(*arrays), expected)


def test_an_activation_keeps_its_own_derivative():
    """That of `relu` is 0 at 0, and that of the `max` inside it is 0.5."""
    x, w = jnp.ones((M, K)), jnp.zeros((K, N))
    dw = jax.jit(jax.grad(lambda w: mx.linear(x, w, activation=jax.nn.relu).sum()))(w)
    assert not dw.any()


@pytest.mark.interpreted
@pytest.mark.parametrize("recipe", ["fp8", "int8"])
def test_gradients_under_a_recipe_are_those_of_its_products(arrays, recipe):
    apart = written_out(dot=functools.partial(mx.dot, recipe=recipe))
    expected = jax.jit(gradient(apart))(*arrays)
    assert_trees_close(jax.jit(gradient(ours(recipe=recipe)))(*arrays), expected, 1e-2)


@pytest.mark.interpreted
def test_a_gradient_through_quantized_weights(arrays):
    x, w, up, *rest = arrays
    weights = mx.quantize_weight(w), mx.quantize_weight(up)
    actual, expected = (
        jax.jit(jax.grad(lambda x, f=f: sum(f(x, *weights, *rest)).sum()))(x)
        for f in (ours(), written_out(dot=mx.dot))
    )
    assert_rows_close(actual, expected, 1e-2)


def test_a_linear_layer_transposes(arrays):
    x, w, _, _, residual = arrays
    transposed = jax.linear_transpose(lambda x, r: mx.linear(x, w, residual=r), x, residual)
    dx, dr = transposed(residual)
    assert_rows_close(dx, f64(residual) @ f64(w).T)
    np.testing.assert_array_equal(dr, residual)


@pytest.mark.parametrize(
    ("axes", "recipe", "fused"),
    [
        ((1, None, None, None, 2), None, 2),
        ((0, None, None, None, None), "fp8", 2),
        ((0, None, 0, None, 0), None, 2),
        ((None, None, None, 0, None), None, 1),
    ],
)
def test_vmap(arrays, axes, recipe, fused):
    args = [
        a if axis is None else jnp.stack([a, a[::-1] * 1.5], axis)
        for a, axis in zip(arrays, axes, strict=True)
    ]
    apart = written_out(normalized_gradient, functools.partial(mx.dot, recipe=recipe))
    both = jax.vmap(ours(normalized_gradient, recipe=recipe), axes)
    assert count_fused(both, *args) == fused
    actual, expected = (
        jax.jit(lambda *args, f=f: (f(*args), gradient(f)(*args)))(*args)
        for f in (both, jax.vmap(apart, axes))
    )
    assert_trees_close(actual, expected, 1e-2)


def test_vmap_gives_each_entry_its_own_tensorwise_scale(arrays):
    x, w, _, bias, _ = arrays
    layer = jax.vmap(functools.partial(mx.linear, recipe="fp8_tensorwise"), (0, None, None))
    y = jax.jit(layer)(jnp.stack([x, x * 77]), w, bias)
    assert_rows_close(y[0], recipe_product(x, w, "fp8_tensorwise") + f64(bias))


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("policy", "layers"), [(None, 4), (jax.checkpoint_policies.dots_with_no_batch_dims_saveable, 2)]
)
def test_remat(arrays, policy, layers):
    def squared(*args):
        return [jnp.sin(y) for y in ours()(*args)]

    function = gradient(jax.checkpoint(squared, policy=policy))
    assert count_fused(function, *arrays) == layers
    assert_trees_close(jax.jit(function)(*arrays), jax.jit(gradient(squared))(*arrays), 1e-4)


def test_what_an_activation_closes_over_gets_its_gradient(arrays):
    x, w, *_ = arrays

    def total(slope):
        return mx.linear(x, w, activation=lambda y: jnp.where(y > 0, y, slope * y)).sum()

    assert reasons(total, 0.1) == {"the activation closes over a traced value"}
    expected = np.minimum(f64(x) @ f64(w), 0).sum()
    np.testing.assert_allclose(jax.jit(jax.grad(total))(0.1), expected, 1e-3)
