"""What the planner fuses by itself at real sizes, and what `explain` says. Nothing runs."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.xla_metadata import set_xla_metadata
from support import F32, families, kernels, lower_for_cuda, spec
from support.fusion import rms_norm

import mircuda_jax as mx
from mircuda_jax._fusion.cut import cheapest_cut

X, UP, DOWN = spec(8192, 2048), spec(2048, 8192), spec(8192, 2048)


def mlp(x, gain, gate, up, down):
    h = rms_norm(x, gain)
    return x + (jax.nn.silu(h @ gate) * (h @ up)) @ down


def training(recipe):
    loss = mx.accelerate(lambda *xs: (mlp(*xs).astype(F32) ** 2).sum(), recipe=recipe)
    return jax.grad(loss, range(5))


def test_gate_and_up_become_one_kernel_that_stores_only_its_result():
    first, *_ = kernels(mx.accelerate(mlp), X, spec(2048), UP, UP, DOWN)
    assert "gated=true" in first
    assert first.count("store.") == 1


def test_fusing_keeps_the_list_of_products():
    step, types = training("fp8"), (X, spec(2048), UP, UP, DOWN)
    plain, fused = (mx.explain(f, *types) for f in (step, mx.fuse(step)))
    assert [(p.m, p.n, p.k, p.source) for p in fused] == [(p.m, p.n, p.k, p.source) for p in plain]
    assert not any(product.fused for product in plain)
    assert "fused: " in repr(fused)


def test_under_a_recipe_only_the_weights_need_a_plain_quantizer():
    called = families(mx.fuse(training("fp8")), X, spec(2048), UP, UP, DOWN)
    assert called.count("quantize") <= 4  # and perhaps the first cotangent


def test_the_row_sums_of_a_layer_norms_gradient_need_no_pass_of_their_own():
    def layer_norm(x):
        centred = x.astype(F32) - x.astype(F32).mean(-1, keepdims=True)
        return (centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True))).astype(x.dtype)

    def gradient(x, w, dy):
        return jax.vjp(lambda x: mx.dot(layer_norm(x), w), x)[1](dy)

    (kernel,) = kernels(mx.fuse(gradient), X, UP, spec(8192, 8192))
    assert kernel.count("row_sums.") == 2


def test_a_master_weight_is_quantized_with_no_copy_between():
    def layer(x, w):
        return mx.dot(x, w.astype(x.dtype), recipe="fp8")

    types = X, spec(2048, 8192, dtype=F32)
    (product,) = mx.explain(mx.fuse(layer), *types)
    assert product.fused == "in an operand's quantizer: convert"
    assert any("inputs=tile.f32" in kernel for kernel in kernels(mx.fuse(layer), *types))


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        (lambda y: y[:, ::2], "no epilogue has the slice after it"),
        (lambda y: y.max(-1), "no epilogue has the reduce_max after it"),
        (lambda y: y * jnp.ones((8192, 8192), jnp.int32).cumsum(0), "the mul after it waits"),
        (lambda y: functools.reduce(lambda y, _: jnp.sin(y), range(9), y), "too much for one"),
    ],
)
def test_explain_says_why_nothing_is_fused(after, reason):
    (product,) = mx.explain(mx.fuse(lambda x, w: after(mx.dot(x, w))), X, UP)
    assert product.fused is None
    assert reason in product.why_not_fused


def test_batch_invariant_products_are_left_alone():
    with mx.options(batch_invariant=True):
        (product,) = mx.explain(mx.fuse(lambda x, w: jnp.tanh(mx.dot(x, w))), X, UP)
    assert product.fused is None
    assert "number of rows" in product.why_not_fused


def test_options_inside_the_function_hold_for_its_quantizers():
    def model(x, w):
        with mx.options(batch_invariant=True):
            return mx.dot(jnp.tanh(x), w, recipe="fp8")

    assert "pointwise" not in families(mx.fuse(model), X, UP)


def test_what_a_loops_first_operation_asks_of_xla_holds_for_no_other():
    def layer(x, w):
        with set_xla_metadata(tag="mine"):
            x = x + 1
        return jnp.tanh(mx.dot(x, w)), None

    module = lower_for_cuda(mx.fuse(functools.partial(jax.lax.scan, layer)), X, spec(2, 2048, 2048))
    assert "fused=true" in module
    assert module.count('"mine"') == 1


def test_a_layer_says_what_is_in_its_kernel():
    (product,) = mx.explain(functools.partial(mx.linear, activation=jax.nn.gelu), X, UP, spec(8192))
    assert product.fused == "the bias, the activation"


def test_the_cheapest_cut_is_the_earliest_of_its_price():
    operands = {"sum": ["a", "b"], "twice": ["sum"], "square": ["sum"], "half": ["c"]}
    cut = cheapest_cut(["twice", "square", "half"], operands.get, lambda _: 1)
    assert sorted(cut) == ["c", "sum"]


def master_step(tokens):
    def loss(stack, x):
        def layer(x, w):
            return x + jax.nn.gelu(x @ w[0].astype(x.dtype)) @ w[1].astype(x.dtype), None

        return (jax.lax.scan(jax.checkpoint(layer), x, stack)[0].astype(F32) ** 2).sum()

    stack = spec(2, 2048, 2048, dtype=F32)
    return mx.fuse(jax.grad(mx.accelerate(loss))), (stack, stack), spec(tokens, 2048)


def test_a_training_step_takes_back_the_products_of_master_weights():
    module = lower_for_cuda(*master_step(8192))
    assert module.count("stablehlo.dot_general") <= 1  # of the forward loop, with its residual
    assert "optimization_barrier %" in module and not re.search(r"barrier.*2048x2048xf32", module)


def test_a_few_tokens_leave_the_cast_of_their_weights_to_xla():
    forward, *_ = mx.explain(*master_step(64))
    assert "an operand's convert" in forward.reason
