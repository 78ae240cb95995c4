"""`accelerate` on functions that expect plain weights and are given quantized ones."""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import BF16, F32, assert_same_bits, kernels, normal
from support.serving import assert_near, assert_reads_in_place, every_other_on_a_gpu, widened

import mircuda_jax as mx

D = 128


def scanned(stack, x):
    return lax.scan(lambda h, w: (jnp.tanh(h @ w.astype(h.dtype)), None), x, stack)[0]


def scanned_on_the_second_axis(stack, x):
    return scanned(jnp.moveaxis(stack.transpose(1, 0, 2), 1, 0), x)


def in_pairs(stack, x):
    return lax.scan(lambda h, pair: (h @ pair[0] @ pair[1], None), x, stack.reshape(-1, 2, D, D))[0]


def carried(stack, x):
    step = jax.checkpoint(lambda i, w, h: (i + 1, w, h @ w[i]))
    return lax.while_loop(lambda x: x[0] < 2, lambda x: step(*x), (0, stack, x))[2]


@jax.custom_vjp
def with_rule(w, x):
    return x @ w


with_rule.defvjp(lambda w, x: (x @ w, w), lambda w, g: (None, g @ w.T))

IN_PLACE = {
    "dot": lambda w, x: jnp.dot(x, w[0]),
    "from the left": lambda w, x: jax.vmap(lambda row: w[1].T @ row)(x),
    "heads out": lambda w, x: jnp.einsum("td,dhk->htk", x, w[0].reshape(D, 4, 32)),
    "heads in": lambda w, x: jnp.einsum(
        "tkh,hkd->td", x.reshape(-1, 32, 4), w[0].reshape(4, 32, D)
    ),
    "merged again": lambda w, x: x @ w[0].reshape(D, 4, 32).transpose(0, 2, 1).reshape(D, D),
    "batched": lambda w, x: jnp.einsum("etd,edf->etf", jnp.stack([x, -x]), w),
    "ragged": lambda w, x: lax.ragged_dot(x, w, jnp.array([3, 5])),
    "traced index": lambda w, x: x @ w[jnp.argmax(x[0, :2])],
    "chosen experts": lambda w, x: jnp.einsum("td,tdf->tf", x, w[x[:, :2].argmax(1)]),
    "unstacked": lambda w, x: sum(x @ each for each in w),
    "scan": scanned,
    "scan on the second axis": scanned_on_the_second_axis,
    "scan in pairs": in_pairs,
    "carried": carried,
    "jit and checkpoint": lambda w, x: jax.jit(jax.checkpoint(scanned))(w[1:], x),
    "cond": lambda w, x: lax.cond(x[0, 0] > 0, lambda: x @ w[0], lambda: x @ w[1]),
    "custom_vjp": lambda w, x: with_rule(w[0], x),
}


@pytest.mark.sweep
@pytest.mark.parametrize("recipe", ["fp8", "int4"])
@every_other_on_a_gpu("name", IN_PLACE)
def test_a_weight_is_read_in_place(rng, name, recipe):
    stack, x = quantized_stack(recipe), normal(rng, 8, D, dtype=F32)
    assert_reads_in_place(IN_PLACE[name], stack, x)


@functools.cache
def quantized_stack(recipe):
    return mx.quantize_weight(normal(np.random.default_rng(0), 2, D, D, dtype=F32) / 11, recipe)


LOOKUPS = {
    "index": lambda w, i: w[i],
    "take": lambda w, i: jnp.take(w, i * 3 - 150, axis=0, fill_value=7),
    "one by one": lambda w, i: jax.vmap(lambda i: w[i])(i.ravel()),
    "one row": lambda w, i: w[i[0, 0]] + w[5],
}


@pytest.mark.sweep
@pytest.mark.parametrize("recipe", ["fp8", "int8", "int4", "int4_fp8", "nvfp4"])
@pytest.mark.parametrize("along_outputs", [False, True])
@pytest.mark.parametrize("name", LOOKUPS)
def test_a_lookup_widens_only_its_rows(rng, name, along_outputs, recipe):
    table, rows = quantized_table(recipe, along_outputs), rng.integers(200, size=(2, 3))
    served = mx.accelerate(LOOKUPS[name])
    both = jax.jit(lambda w, i: (served(w, i), LOOKUPS[name](w.dequantize(), i)))
    assert_same_bits(*both(table, rows))
    assert "f32[200,160]" not in (text := str(jax.make_jaxpr(served)(table, rows)))
    assert "f32[160,200]" not in text and not mx.explain(served, table, rows).dequantized


@functools.cache
def quantized_table(recipe, along_outputs):
    table = normal(np.random.default_rng(0), 200, 160, dtype=F32)
    return (
        mx.quantize_weight(table.T, recipe).T
        if along_outputs
        else mx.quantize_weight(table, recipe)
    )


def test_any_other_use_dequantizes_and_explain_says_so(rng):
    def model(w, x):
        return x @ (w[0] * 2) + w[1].sum(0)

    stack, x = quantized_stack("fp8"), normal(rng, 8, D, dtype=F32)
    assert_near(jax.jit(mx.accelerate(model))(stack, x), model(widened(stack), x), 1e-5)
    explanation = mx.explain(mx.accelerate(model), stack, x)
    assert "a weight is dequantized for mul" in explanation[0].copies
    assert len(explanation.dequantized) == 2
    assert f"dequantized for reduce_sum at {__file__}" in str(explanation)


@every_other_on_a_gpu("recipe", ["int4", "fp8"])
def test_gradients_reach_activations_and_adapters(rng, recipe):
    def loss(adapters, x, stack):
        def layer(h, weights):
            w, a, b = weights
            return h @ w + h @ a @ b, None

        return (lax.scan(jax.checkpoint(layer), x, (stack, *adapters))[0] ** 2).sum()

    adapters = normal(rng, 2, D, 4, dtype=F32) / 11, normal(rng, 2, 4, D, dtype=F32)
    stack, x = quantized_stack(recipe), normal(rng, 8, D, dtype=F32)
    found = jax.jit(jax.grad(mx.accelerate(loss), (0, 1)))(adapters, x, stack)
    assert_near(found, jax.jit(jax.grad(loss, (0, 1)))(adapters, x, widened(stack)))


KNOWING = {
    "dot": lambda w, x: mx.dot(x, w[0], recipe="fp8") + x @ w[1],
    "linear": lambda w, x: mx.linear(x, w[0], x[0], activation=jax.nn.relu),
    "grad": lambda w, x: jax.grad(lambda x: mx.dot(x, w[0]).sum())(x),
    "attributes": lambda w, x: x @ w.dequantize()[0] * w.scales[0],
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", KNOWING)
def test_a_program_that_knows_its_arrays_keeps_its_bits(rng, name):
    both = jax.jit(lambda *x: (mx.accelerate(KNOWING[name])(*x), KNOWING[name](*x)))
    assert_same_bits(*both(quantized_stack("fp8"), normal(rng, 8, D, dtype=F32)))


def test_quantized_tokens_stay_the_tokens(rng):
    both = jax.jit(lambda *x: (mx.accelerate(operator.matmul)(*x), operator.matmul(*x)))
    assert_same_bits(*both(mx.quantize(normal(rng, 8, D)), normal(rng, D, D)))


OURS = {
    "dot": lambda w, x: mx.dot(x, w[0]),
    "linear": lambda w, x: mx.linear(x, w[0], x[0], activation=jax.nn.gelu),
    "gated_linear": lambda w, x: mx.gated_linear(x, w[0], w[1]),
    "ragged_dot": lambda w, x: mx.ragged_dot(x, w, [3, 5]),
    "moe": lambda w, x: mx.moe(x, w, w, w, jnp.arange(8)[:, None] % 2, x[:, :1]),
}


@pytest.mark.sweep
@every_other_on_a_gpu("name", OURS)
def test_our_products_read_a_weight_that_jaxs_functions_have_cast(rng, name):
    def model(w, x):
        return OURS[name](lax.convert_element_type(w, x.dtype), x)

    assert_reads_in_place(model, quantized_stack("fp8"), normal(rng, 8, D, dtype=F32))


def test_outside_jit_nothing_is_dequantized_in_silence(rng):
    def model(w, x):
        return mx.dot(x, jnp.asarray(w)[0])

    stack, x = quantized_stack("fp8"), normal(rng, 8, D, dtype=F32)
    assert_same_bits(mx.accelerate(model)(stack, x), mx.dot(x, stack[0]))


def test_an_error_is_the_one_that_plain_weights_give(rng):
    with pytest.raises(TypeError, match="contracting dimensions"):
        mx.accelerate(lambda w, x: jnp.dot(x, w[0]))(quantized_stack("fp8"), np.ones((2, 3), F32))


def test_a_recipe_goes_to_the_other_weights_and_the_step_is_fused():
    def model(weights, x):
        return jax.nn.gelu(x @ weights[0]) @ weights[1]

    w, x = (jax.ShapeDtypeStruct(shape, BF16) for shape in ((4096, 4096), (8192, 4096)))
    weights = jax.eval_shape(mx.quantize_weight, w), w
    first, second = mx.explain(mx.accelerate(model, recipe="int8"), weights, x)
    assert (first.recipe, second.recipe) == ("fp8", "int8")
    assert first.fused or second.fused


def test_a_scan_reads_its_stack_as_by_hand():
    def by_hand(stack, x):
        return lax.scan(lambda h, w: (jnp.tanh(mx.dot(h, w)), None), x, stack)[0]

    stack = jax.eval_shape(mx.quantize_weight, jax.ShapeDtypeStruct((4, 1024, 1024), BF16))
    x = jax.ShapeDtypeStruct((4, 1024), BF16)
    assert kernels(mx.accelerate(scanned), stack, x) == kernels(mx.accelerate(by_hand), stack, x)


def test_a_jitted_model_is_compiled_once(rng):
    traces = []
    served = mx.accelerate(jax.jit(scanned))
    arguments = quantized_stack("fp8"), normal(rng, 8, D, dtype=F32)
    for _ in range(2):
        (call,) = jax.make_jaxpr(lambda: jax.vmap(served, (None, 0))(*arguments))().eqns[-1:]
        traces.append(call.params["jaxpr"])
    assert traces[0] is traces[1]
