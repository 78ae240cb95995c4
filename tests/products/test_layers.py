"""`linear` and `gated_linear` against the expressions that they stand for, on any device."""

import functools
import re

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

import mircuda_jax as mx

M, N, K = 24, 136, 160


def silu(x):
    return x / (1 + np.exp(-x))


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def count(function, *args):
    """How many fused layers there are."""
    found = equations(jax.make_jaxpr(function)(*args).jaxpr)
    return sum(bool("spec" in e.params and e.params["spec"].epilogue) for e in found)


def reasons(function, *args):
    stacks = (e.source_info.name_stack for e in equations(jax.make_jaxpr(function)(*args).jaxpr))
    return {reason for stack in stacks for reason in re.findall(r"unfused\[(.*?)\]", str(stack))}


def assert_trees_close(actual, expected, tolerance=4e-3):
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert got.dtype == wanted.dtype
        assert_rows_close(got, wanted, tolerance)


@pytest.fixture
def arrays(rng):
    """x, two weights, a bias and a residual, in f32."""
    shapes = (M, K), (K, N), (K, N), (N,), (M, N)
    x, w, up, bias, residual = (normal(rng, *shape, dtype=F32) for shape in shapes)
    return x, w / K**0.5, up / K**0.5, bias, residual


def layers(linear, gated_linear, activation):
    def both(x, w, up, bias, residual):
        return (
            linear(x, w, bias, activation=activation, residual=residual),
            gated_linear(x, w, up, activation=activation),
        )

    return both


def ours(activation=jax.nn.silu, **keywords):
    functions = (functools.partial(f, **keywords) for f in (mx.linear, mx.gated_linear))
    return layers(*functions, activation)


def written_out(activation=jax.nn.silu, dot=functools.partial(jnp.matmul, precision="highest")):  # noqa: B008
    return layers(
        lambda x, w, bias, activation, residual: activation(dot(x, w) + bias) + residual,
        lambda x, w, up, activation: activation(dot(x, w)) * dot(x, up),
        activation,
    )


def gradient(both):
    def loss(*args):
        return sum(jnp.sum(jnp.square(y.astype(F32))) for y in both(*args))

    return jax.grad(loss, range(5))


@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_every_recipe(arrays, recipe):
    x, w, up, bias, residual = arrays = [a.astype(BF16) for a in arrays]
    first, second = (recipe_product(x, v, recipe) if recipe else f64(x) @ f64(v) for v in (w, up))
    assert count(ours(recipe=recipe), *arrays) == 2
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

    assert count(function, *args, bias, residual) == 2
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

    assert count(layer, x, w, bias, residual) == is_fused
    y, expected = jax.jit(layer)(x, w, bias, residual), jax.nn.relu(x @ w + bias) + residual
    assert jax.typeof(y) == jax.typeof(expected)
    assert_rows_close(y, expected, 8e-3)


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


@pytest.mark.parametrize("recipe", ["fp8", "int8"])
def test_gradients_under_a_recipe_are_those_of_its_products(arrays, recipe):
    apart = written_out(dot=functools.partial(mx.dot, recipe=recipe))
    expected = jax.jit(gradient(apart))(*arrays)
    assert_trees_close(jax.jit(gradient(ours(recipe=recipe)))(*arrays), expected, 1e-2)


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
    assert count(both, *args) == fused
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


@pytest.mark.parametrize(
    ("policy", "layers"), [(None, 4), (jax.checkpoint_policies.dots_with_no_batch_dims_saveable, 2)]
)
def test_remat(arrays, policy, layers):
    def squared(*args):
        return [jnp.sin(y) for y in ours()(*args)]

    function = gradient(jax.checkpoint(squared, policy=policy))
    assert count(function, *arrays) == layers
    assert_trees_close(jax.jit(function)(*arrays), jax.jit(gradient(squared))(*arrays), 1e-4)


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


def test_what_an_activation_closes_over_gets_its_gradient(arrays):
    x, w, *_ = arrays

    def total(slope):
        return mx.linear(x, w, activation=lambda y: jnp.where(y > 0, y, slope * y)).sum()

    assert reasons(total, 0.1) == {"the activation closes over a traced value"}
    expected = np.minimum(f64(x) @ f64(w), 0).sum()
    np.testing.assert_allclose(jax.jit(jax.grad(total))(0.1), expected, 1e-3)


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
