"""With no recipe, `accelerate` takes a product only where the program gets no slower."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental.compute_on import compute_on
from support import (
    BF16,
    F32,
    INT8,
    assert_rows_close,
    f64,
    families,
    h100,
    kernels,
    launching,
    lower_for_cuda,
    normal,
    spec,
)

import mircuda_jax as mx
from mircuda_jax import _options
from mircuda_jax._planning.device import H100

D = 2048
TOKEN, X, W, WIDE = spec(16, D), spec(D, D), spec(D, D), spec(D, D, dtype=F32)
CACHE, HEADS = spec(8, 1024, 8, 128), spec(1, 1024, 4, 128)


def products(function, *args, **keywords):
    with _options.override(device=H100):
        return mx.explain(mx.accelerate(function, **keywords), *args)


def cached_attention(q, keys, values):
    scores = jnp.einsum("bhk,bshk->bhs", q, keys).astype(F32)
    return jnp.einsum("bhs,bshk->bhk", jax.nn.softmax(scores), values)


def gated(x, gate, up, down):
    return x + (jax.nn.silu(x @ gate) * (x @ up)) @ down


def through_stack(x, stack):
    return lax.scan(lambda x, w: (x + x @ w, None), x, stack)[0]


def widened(x, w):
    return x.astype(F32) @ w.astype(F32).T


# Each model and its arguments. Then, for each product, words of why it stays XLA's, or else None.
CASES = {
    "bare": (jnp.matmul, (X, W), [None]),
    "transposed weight": (lambda x, w: x @ w.T, (TOKEN, W), [None]),
    "transposed result": (lambda x, w: (w @ x.T).T, (TOKEN, W), [None]),
    "own int8": (
        lambda x, w, scales: x @ (w.astype(BF16) * scales),
        (TOKEN, spec(D, D, dtype=INT8), spec(D)),
        ["operand's mul"],
    ),
    "mixed types": (jnp.matmul, (TOKEN, spec(D, D, dtype=INT8)), ["converts"]),
    "master weights": (lambda x, w: x @ w.astype(BF16), (TOKEN, WIDE), ["operand's convert"]),
    "cast outside a jit": (
        lambda x, w: jax.jit(jnp.matmul)(x, w.astype(BF16)),
        (TOKEN, WIDE),
        ["operand's convert"],
    ),
    "transposed outside a jit": (
        lambda x, w: jax.checkpoint(jnp.matmul)(x, w.T),
        (TOKEN, W),
        ["operand's transpose"],
    ),
    "merged adapter": (
        lambda x, w, a, b: x @ (w + a @ b),
        (TOKEN, W, spec(D, 16), spec(16, D)),
        ["thin", "operand's add"],
    ),
    "sliced weight": (lambda x, w: x @ w[:, :1024], (X, W), ["operand's slice"]),
    "f32": (jnp.matmul, (WIDE, WIDE), ["faster in float32"]),
    "KV cache": (cached_attention, (spec(8, 8, 128), CACHE, CACHE), ["batch axis"] * 2),
    "contracted in the middle": (
        functools.partial(jnp.einsum, "td,hdk->thk"),
        (TOKEN, spec(16, D, 128)),
        ["transposes"],
    ),
    "thin": (jnp.matmul, (X, spec(D, 8)), ["thin"]),
    "unaligned": (jnp.matmul, (spec(1000, 1000),) * 2, ["32 bytes"]),
    "bias": (lambda x, w, b: x @ w + b, (X, W, spec(D)), ["add after"]),
    "bias in decoding": (lambda x, w, b: x @ w + b, (TOKEN, W, spec(D)), [None]),
    "bias under vmap outside": (lambda x, w, b: x @ w + b, (spec(D), W, spec(D)), ["add after"]),
    "ReLU": (lambda x, w: jax.nn.relu(x @ w) @ w, (X, W), ["max after", "operand's max"]),
    "GELU": (lambda x, w, b: jax.nn.gelu(x @ w + b) @ w, (X, W, spec(D)), [None, None]),
    "gated": (gated, (X, W, W, W), [None, None, "add after"]),
    "widened operands": (widened, (X, W), [None]),
    "widened result": (lambda x, w: (x @ w).astype(F32), (X, W), [None]),
    "stack": (through_stack, (TOKEN, spec(3, D, D)), [None]),
    "small stack": (through_stack, (spec(64, 512), spec(3, 512, 512)), [None]),
    "layer of a stack": (lambda x, stack: x @ stack[1], (TOKEN, spec(3, D, D)), [None]),
    "long attention": (jax.nn.dot_product_attention, (HEADS,) * 3, [None, None]),
}


@pytest.mark.parametrize("case", CASES)
def test_which_products_are_taken(case):
    model, arguments, reasons = CASES[case]
    for product, words in zip(products(model, *arguments), reasons, strict=True):
        assert words in product.reason if words else product.kernel
        assert "mircuda" not in product.scope
    # The tests run under `fallback="error"`, which a choice does not trouble.
    called = kernels(mx.accelerate(model), *arguments)
    assert sum(2 if "gated=true" in kernel else 1 for kernel in called) == reasons.count(None)


def test_a_decoding_step_that_would_wait_for_the_host_stays_with_xla():
    def model(x, weights):
        return functools.reduce(lambda x, w: jax.nn.gelu(x @ w), weights, x)

    def reasons(tokens, width, layers, **keywords):
        arguments = spec(tokens, width), [spec(width, width)] * layers
        return {p.reason for p in products(model, *arguments, **keywords)}

    (reason,) = reasons(16, 2048, 12)
    assert "waits for the host" in reason
    assert reasons(16, 8192, 12) == reasons(16, 2048, 7) == reasons(1024, 2048, 12) == {None}
    assert reasons(16, 2048, 12, recipe="fp8") == {None}


DECODED = "own int8", "master weights", "KV cache", "f32", "bias", "bias in decoding", "ReLU"
TRAINED = "gated", "widened operands", "widened result"


def costs():
    def step(model, arguments, cotangent):
        y, pull_back = jax.vjp(model, *arguments)
        return y, pull_back(cotangent)

    results = {}
    for case in DECODED + TRAINED:
        model, arguments, _ = CASES[case]
        results[case] = [
            h100.cost(functools.partial(step, f), arguments, jax.eval_shape(f, *arguments))
            if case in TRAINED
            else h100.cost(f, *arguments)
            for f in (model, mx.accelerate(model))
        ]
    return results


def test_a_compiled_step_moves_no_more_bytes_and_holds_no_more():
    for case, (xla, ours) in h100.in_compiler_process(costs).items():
        assert xla["bytes"] > 1 << 20
        assert bool(ours["ours"]) == (None in CASES[case][2]), case
        assert ours["bytes"] <= 1.01 * xla["bytes"], (case, xla, ours)
        assert ours["temporaries"] <= xla["temporaries"] + (1 << 20), (case, xla, ours)


@pytest.mark.parametrize("case", ["widened operands", "widened result"])
def test_a_convert_that_is_taken_over_keeps_the_values_and_the_gradients(rng, case):
    model, x, w = CASES[case][0], normal(rng, 256, 128), normal(rng, 128, 128)
    g = normal(rng, 256, 128, dtype=F32)

    @jax.jit
    def step(x, w, g):
        y, pull_back = jax.vjp(mx.accelerate(model), x, w)
        return y, *pull_back(g)

    with launching("hopper"):
        y, dx, dw = jax.block_until_ready(step(x, w, g))
    turn = (lambda x: x.T) if model is widened else (lambda x: x)
    assert (y.dtype, dx.dtype, dw.dtype) == (F32, BF16, BF16)
    assert_rows_close(y, f64(x) @ turn(f64(w)), 1e-5)
    assert_rows_close(dx, f64(g) @ turn(f64(w)).T)
    assert_rows_close(dw, turn(f64(x).T @ f64(g)))
    assert (
        "stablehlo.convert"
        not in lower_for_cuda(jax.jit(mx.accelerate(model)), x, w).partition("custom_call")[0]
    )


def test_a_recipe_quantizes_master_weights_as_they_are_stored():
    model = mx.accelerate(lambda x, w: x @ w.astype(BF16).T, recipe="fp8", weights=1)
    step = jax.grad(lambda w, x: model(x, w).astype(F32).sum())
    assert f"{D}x{D}xbf16" not in lower_for_cuda(step, WIDE, spec(1024, D))


def test_explain_lists_the_copy_that_a_recipe_needs():
    model, arguments, _ = CASES["own int8"]
    listed = products(model, *arguments, recipe="fp8", weights=(1, 2))
    assert "the weight's mul" in listed[0].copies[0]
    assert listed[0].copies[0] in str(listed)


def test_gradients_of_a_product_that_stays_have_its_reason():
    loss = mx.accelerate(lambda x, w: (x @ w).sum())
    listed = mx.explain(jax.grad(loss, (0, 1)), WIDE, WIDE)
    assert [p.reason for p in listed] == ["XLA is faster in float32"] * 3
    assert not any("mircuda" in p.scope for p in listed)


def test_a_gradient_that_only_updates_its_weight_stays_with_xla():
    def step(update, x, w, **options):
        loss = mx.accelerate(lambda w: jnp.square(jax.nn.gelu(x @ w).astype(F32)).sum())
        with mx.options(**options):
            return update(w, jax.grad(loss)(w))

    def descent(w, gradient):
        return w - 0.1 * gradient

    for function, count in (
        (functools.partial(step, descent), 1),
        (jax.jit(functools.partial(step, jnp.add)), 1),
        (functools.partial(step, lambda w, g: (descent(w, g), g)), 2),
        (functools.partial(step, descent, batch_invariant=True), 2),
    ):
        with _options.override(device=H100):
            listed = mx.explain(function, X, W)
        assert len(families(function, X, W)) == sum(bool(p.kernel) for p in listed) == count
        assert all(p.kernel or "update" in p.reason for p in listed)


def test_batch_invariance_takes_every_product():
    with mx.options(batch_invariant=True):
        assert all(p.kernel for p in products(CASES["ReLU"][0], X, W))


@pytest.mark.parametrize("recipe", [None, "fp8"])
def test_a_product_on_the_host_stays_there(recipe):
    try:
        on_host = compute_on("device_host")(jax.jit(jnp.matmul))  # before jax 0.11
    except TypeError:
        space = jax.memory.Space.Device
        on_host = compute_on(jnp.matmul, compute_type="device_host", out_memory_spaces=space)
    (product,) = products(on_host, X, W, recipe=recipe)
    assert (product.recipe, product.reason) == (None, "it runs on the host")
