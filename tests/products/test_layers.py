"""`linear` and `gated_linear` against the expressions that they stand for, on any device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    BF16,
    F16,
    F32,
    RECIPES,
    assert_rows_close,
    dequantized,
    f64,
    normal,
    recipe_product,
    rounded,
    spec,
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


def silu(x):
    return x / (1 + np.exp(-x))


@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_every_recipe(arrays, recipe):
    x, w, up, bias, residual = arrays = [a.astype(BF16) for a in arrays]
    first, second = (recipe_product(x, v, recipe) if recipe else f64(x) @ f64(v) for v in (w, up))
    assert count_fused(ours(recipe=recipe), *arrays) == 2
    y, gated = jax.jit(ours(recipe=recipe))(*arrays)
    assert y.dtype == gated.dtype == BF16
    assert_rows_close(y, silu(first + f64(bias)) + f64(residual), 7e-3)
    assert_rows_close(gated, silu(first) * second, 9e-3)


@pytest.mark.parametrize("form", ["weights", "checkpoint", "stack", "tokens too"])
def test_quantized_operands(arrays, form):
    x, w, up, bias, residual = arrays
    weights = [mx.quantize_weight(v) for v in (w, up)]
    if form == "checkpoint":
        weights = [mx.quantize(v.T, (128, 128)).T for v in (w, up)]
    first, second = (rounded(x, (1, 128)) @ dequantized(q) for q in weights)
    function, args = ours(), (mx.quantize(x) if form == "tokens too" else x, *weights)
    if form == "stack":
        args = x, mx.quantize_weight(jnp.stack([up, w])), jnp.int32(1)

        def function(x, stack, i, *rest):
            return ours()(x, stack[i], stack[0], *rest)

    assert count_fused(function, *args, bias, residual) == 2
    y, gated = jax.jit(function)(*args, bias, residual)
    assert_rows_close(y, silu(first + f64(bias)) + f64(residual))
    assert_rows_close(gated, silu(first) * second)


@pytest.mark.parametrize(
    ("x", "bias", "residual", "is_fused"),
    [
        (spec(K), spec(N), spec(N), True),
        (spec(2, 3, K), spec(1, 1, N, dtype=F32), spec(3, 1), True),
        (spec(M, K), 0.5, 2, True),
        (spec(M, K), spec(dtype=jnp.int32), spec(M, N, dtype=F16), True),
        (spec(M, K, dtype=F32), spec(1), spec(N, dtype=bool), True),
        (spec(0, K), spec(N), spec(0, N), True),
        (spec(M, K), spec(M, 1), spec(M, N), False),
        (spec(M, K), spec(N), spec(2, M, N), False),
    ],
)
def test_shapes_and_types_are_the_expression_s(rng, x, bias, residual, is_fused):
    x, w, bias, residual = (
        normal(rng, *a.shape, dtype=a.dtype) if hasattr(a, "shape") else a
        for a in (x, spec(K, N), bias, residual)
    )

    def layer(x, w, bias, residual):
        return mx.linear(x, w, bias, activation=jax.nn.relu, residual=residual)

    assert count_fused(layer, x, w, bias, residual) == is_fused
    y, expected = jax.jit(layer)(x, w, bias, residual), jax.nn.relu(x @ w + bias) + residual
    assert jax.typeof(y) == jax.typeof(expected)
    assert_rows_close(y, expected, 8e-3)


@pytest.mark.interpreted
def test_the_keywords_of_dot(arrays):
    exact = jax.jit(ours(precision="highest"))(*arrays)
    assert_trees_close(exact, written_out()(*arrays), 1e-5)
    narrow = [a.astype(BF16) for a in arrays]
    wide = jax.jit(ours(preferred_element_type=F32))(*narrow)
    assert_trees_close(wide, written_out()(*(a.astype(F32) for a in narrow)), 1e-4)


def test_integers_and_stacks_of_weights_run_unfused(rng):
    x, w = (jnp.asarray(rng.integers(-3, 4, shape), jnp.int8) for shape in ((M, K), (2, K, N)))
    layer = functools.partial(mx.linear, activation=jnp.abs, preferred_element_type=jnp.int32)
    expected = np.abs(np.asarray(x, int) @ np.asarray(w, int))
    np.testing.assert_array_equal(layer(x, w), expected)
    np.testing.assert_array_equal(layer(x, w[0]), expected[0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, w: mx.linear(x, w, activation="gelu"), TypeError, "activation must be"),
        (lambda x, w: mx.linear(x, w, [1.0] * N), TypeError, "bias must be an array"),
        (lambda x, w: mx.linear(x, w, jnp.ones(N + 1)), ValueError, "broadcasting"),
        (lambda x, w: mx.linear(x, w, 1.0, recipe="fp4"), ValueError, "unknown recipe"),
        (lambda x, w: mx.gated_linear(x, w, w[:, 1:]), TypeError, "broadcasting"),
        (lambda x, w: mx.gated_linear(x, w.T, w), TypeError, "contracting dimensions"),
        (lambda x, w: mx.linear(x, w, activation=lambda y: 1 / 0), ZeroDivisionError, "zero"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call, spec(M, K), spec(K, N))


def test_eager_calls_see_a_closure_change_and_otherwise_compile_once(arrays, caplog):
    x, w, *_ = arrays
    slope = [2.0]

    def activation(y):
        return y * slope[0]

    assert_rows_close(mx.linear(x, w, activation=activation), f64(x) @ f64(w) * 2)
    slope[0] = 3.0
    assert_rows_close(mx.linear(x, w, activation=activation), f64(x) @ f64(w) * 3)
    with jax.log_compiles():
        mx.linear(x, w, activation=lambda y: y * 3.0)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    ("activation", "reason"),
    [
        (jax.nn.softmax, "reduce_max"),
        (jax.nn.glu, "shape"),
        (lambda y: y[::-1], "rev"),
        (lambda y: y * np.arange(N, dtype=np.float32), "closes over an array"),
        (lambda y: y.astype(jnp.int32).astype(y.dtype), "computes in int32"),
        (lambda y: y.astype(BF16), "narrows"),
        (lambda y: functools.reduce(lambda y, i: y + i, range(100), y), "too long"),
    ],
)
def test_other_activations_run_unfused_and_say_why(arrays, activation, reason):
    x, w, _, bias, _ = arrays
    layer = functools.partial(mx.linear, activation=activation)
    (found,) = reasons(layer, x, w, bias)
    assert reason in found
    expected = jax.jit(lambda *args: activation(mx.dot(x, w) + bias))(x, w, bias)
    assert_trees_close(jax.jit(layer)(x, w, bias), expected, 2e-2)


def test_an_activation_that_reads_its_operands_type_sees_the_real_one():
    def layer(x, w):
        return mx.linear(x, w, activation=lambda y: jnp.minimum(y, jnp.finfo(y.dtype).max))

    x, w = np.full((8, 16), 300, np.float16), np.full((16, 16), 300, np.float16)
    assert reasons(layer, x, w) == {"the activation depends on its operand's type"}
    np.testing.assert_array_equal(jax.jit(layer)(x, w), np.finfo(np.float16).max)


def test_an_unknown_keyword_is_named():
    x = jnp.ones((4, 4))
    with pytest.raises(TypeError, match="unexpected keyword argument 'bias'"):
        mx.gated_linear(x, x, x, bias=x[0])
    with pytest.raises(TypeError, match="unexpected keyword argument 'recipie'"):
        mx.dot(x, x, recipie="fp8")
