"""Every product takes weights of four bits, and those of the weight-only recipes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import BF16, F16, F32, ON_HOPPER, assert_all_close, families, spec, with_gradients
from support.decoded import DECODED, as_multiplied, beside_dequantized, weight
from support.interpreter import is_interpreting

import mircuda_jax as mx
from mircuda_jax._quantize import quantize_packed

every_recipe = pytest.mark.parametrize("recipe", [*DECODED, "act_order"])
SIZES = np.array([3, 0, 17], np.int32)


def tokens(rng, *shape, dtype=F32):
    return rng.normal(size=shape).astype(dtype)


def assert_close(actual, expected, recipe=None):
    """A CPU multiplies in f32. Kernels use tf32, and round int4_fp8's weights once more."""
    tolerance = 1e-5 if jax.tree.leaves(actual)[0].dtype == F32 else 1e-2
    if ON_HOPPER or is_interpreting():
        tolerance = 6e-2 if recipe == "int4_fp8" else max(tolerance, 3e-3)
    assert_all_close(actual, expected, tolerance)


def check(ours, plain, *arrays, recipe=None):
    actual, expected = jax.jit(beside_dequantized(ours, plain, recipe))(*arrays)
    assert [x.dtype for x in actual] == [x.dtype for x in expected]
    assert_close(actual, expected, recipe)


@pytest.mark.sweep(cases=1)
@every_recipe
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize(("k", "n"), [(256, 192), (200, 301), (7, 1)])
def test_dot_and_its_gradient_are_those_of_the_dequantized_weight(rng, recipe, dtype, k, n):
    x, q = tokens(rng, 2, 3, k, dtype=dtype), weight(rng, recipe, k, n, dtype=dtype)
    check(mx.dot, jnp.dot, x, q, recipe=recipe)


@pytest.mark.sweep(cases=1)
@pytest.mark.interpreted
@pytest.mark.parametrize("recipe", ["fp8_weights", "int4"])
def test_slabs_on_our_own_kernels(rng, recipe):
    """No kernel decodes for true f32, nor along N. Both axes have several slabs and a remainder."""
    x, q = tokens(rng, 3, 680), weight(rng, recipe, 680, 520)
    exactly = functools.partial(mx.dot, precision="highest")
    check(exactly, jnp.dot, x, q, recipe=recipe)
    step = jax.jit(jax.grad(lambda x: exactly(x, q).sum()))
    assert "stablehlo.while" in step.lower(x).as_text()


EINSUMS = {
    "weight first": ("kn,tk->nt", (64, 24), (5, 64)),
    "along N": ("kn,tn->tk", (40, 24), (5, 24)),
    "a batch": ("ekn,etk->etn", (3, 40, 24), (3, 5, 40)),
    "a free stack": ("ekn,tk->ten", (3, 64, 24), (5, 64)),
    "a summed stack": ("ekn,tek->tn", (3, 64, 24), (5, 3, 64)),
    "half a batch": ("abkn,btk->atbn", (2, 3, 32, 16), (3, 5, 32)),
    "N as a batch": ("kn,tnk->tn", (64, 24), (5, 24, 64)),
    "K as a batch": ("kn,tkn->tk", (32, 24), (5, 32, 24)),
    "a vector": ("kn,k->n", (64, 24), (64,)),
}


@pytest.mark.sweep(cases=1)
@pytest.mark.parametrize("recipe", ["nvfp4", "act_order", "int8_weights"])
@pytest.mark.parametrize("name", EINSUMS)
def test_einsum(rng, recipe, name):
    text, of_weight, of_tokens = EINSUMS[name]
    x, q = tokens(rng, *of_tokens), weight(rng, recipe, *of_weight)
    check(lambda x, q: mx.einsum(text, q, x), lambda x, w: jnp.einsum(text, w, x), x, q)


@pytest.mark.sweep(cases=1)
@pytest.mark.parametrize(
    ("text", "shape", "contracted"),
    [("thd,hdm->tm", (5, 3, 24), (0, 1)), ("td,hdm->thm", (5, 24), (1,))],
)
def test_weights_of_attention_keep_their_heads(rng, text, shape, contracted):
    q = quantize_packed(
        tokens(rng, 3, 24, 16), mx.Recipe(jnp.int4, weight_block=(16, 1)), contracted
    )
    assert q.shape == (3, 24, 16)
    check(
        functools.partial(mx.einsum, text),
        functools.partial(jnp.einsum, text),
        tokens(rng, *shape),
        q,
    )


@pytest.mark.sweep(cases=1)
@every_recipe
@pytest.mark.parametrize("along_n", [False, True])
def test_ragged_dot(rng, recipe, along_n):
    q = weight(rng, recipe, 3, 72, 40)
    x = tokens(rng, 24, 40 if along_n else 72)
    check(mx.ragged_dot, lax.ragged_dot, x, q.mT if along_n else q, SIZES, recipe=recipe)


@pytest.mark.sweep(cases=1)
@pytest.mark.parametrize("recipe", ["int4", "act_order", "fp8_weights"])
def test_layers_and_the_loss(rng, recipe):
    x, b, labels = tokens(rng, 6, 64), tokens(rng, 64), np.arange(6)
    weights = [weight(rng, recipe, 64, 64) for _ in range(4)]

    def ours(x, w):
        h = mx.linear(mx.gated_linear(x, *w[:2]), w[2], b, activation=jnp.tanh, residual=x)
        return mx.linear_cross_entropy(h, w[3], labels)

    def plain(x, w):
        h = jnp.tanh(jax.nn.silu(x @ w[0]) * (x @ w[1]) @ w[2] + b) + x
        return -jax.nn.log_softmax(h @ w[3])[labels, labels]

    actual, expected = jax.jit(beside_dequantized(ours, plain))(x / 8, weights)
    assert_all_close(actual, expected, 5e-2 if ON_HOPPER or is_interpreting() else 1e-4)


@pytest.mark.sweep(cases=1)
@pytest.mark.parametrize("recipe", DECODED)
@pytest.mark.parametrize("is_ragged", [False, True])
def test_a_plain_weight_is_quantized_on_the_fly(rng, recipe, is_ragged):
    x, w, g = tokens(rng, 24, 72), tokens(rng, *[3] * is_ragged, 72, 40), tokens(rng, 24, 40)
    ours, plain = (mx.ragged_dot, lax.ragged_dot) if is_ragged else (mx.dot, jnp.dot)
    sizes = [SIZES] * is_ragged

    def straight_through(x, w):
        w += lax.stop_gradient(mx.quantize_weight(w, recipe).dequantize() - w)
        return plain(x, w, *sizes, precision="highest")

    @jax.jit
    def both(x, w, g):
        actual = with_gradients(lambda x, w: ours(x, w, *sizes, recipe=recipe))(x, w, g)
        _, *gradients = with_gradients(straight_through)(x, w, g)
        return actual, (straight_through(as_multiplied(x, recipe), w), *gradients)

    assert_close(*both(x, w, g), recipe)


def scanned(dot, x, stack):
    return lax.scan(lambda x, w: (jnp.tanh(jax.checkpoint(dot)(x, w) / 8), None), x, stack)[0]


TRANSFORMS = {
    "vmap of tokens": lambda dot, x, stack: jax.vmap(dot, (0, None))(x, stack[1]),
    "vmap of weights": lambda dot, x, stack: jax.vmap(dot, (None, 0))(x, stack),
    "vmap of both": lambda dot, x, stack: jax.vmap(dot)(x, stack),
    "scan and remat": scanned,
    "a traced index": lambda dot, x, stack: dot(x, stack[jnp.argmax(x[:, 0])]),
    "forward mode": lambda dot, x, stack: jax.jvp(lambda x: dot(x, stack[0]) ** 2, [x], [x])[1],
    "a second derivative": lambda dot, x, stack: jax.grad(
        lambda x: jnp.sin(dot(x, stack[0]) / 8).sum()
    )(x),
    "fuse": lambda dot, x, stack: mx.fuse(
        lambda x: jax.nn.silu(dot(x, stack[0])) * dot(x, stack[1])
    )(x),
}


@pytest.mark.sweep(cases=1)
@pytest.mark.parametrize("recipe", ["nvfp4", "act_order", "int8_weights"])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(rng, recipe, name):
    ours, plain = (functools.partial(TRANSFORMS[name], dot) for dot in (mx.dot, jnp.dot))
    check(ours, plain, tokens(rng, 3, 64), weight(rng, recipe, 3, 64, 64))


def test_accelerate_gives_the_recipe_to_the_likelier_weight():
    layer = mx.accelerate(lambda w, x: jnp.tanh(x) @ w, recipe="int4", where=lambda _: True)
    assert [p.recipe for p in mx.explain(layer, spec(128, 64), spec(8, 128))] == ["int4"]


def test_an_export_with_any_number_of_tokens(rng):
    x, q = tokens(rng, 5, 128), weight(rng, "int4", 128, 256)
    any_x = spec(*jax.export.symbolic_shape("m, 128"), dtype=F32)
    with mx.options(fallback="allow"):
        exported = jax.export.export(jax.jit(mx.dot))(any_x, q)
    assert_close(jax.export.deserialize(exported.serialize()).call(x, q), x @ np.asarray(q))


@pytest.mark.sweep(cases=1)
@pytest.mark.parametrize("recipe", ["int4", "int4_fp8"])
def test_quantized_tokens(rng, recipe):
    x, q = mx.quantize(tokens(rng, 5, 256)), weight(rng, recipe, 256, 24)
    assert_close(mx.dot(x, q), np.asarray(x) @ np.asarray(q), recipe)


def test_mixed_types_promote_as_the_dequantized_weight_would(rng):
    x, q = tokens(rng, 5, 64), weight(rng, "int4", 64, 24, dtype=BF16)
    y = mx.dot(x, q)
    assert y.dtype == F32
    assert_close(y, x @ np.asarray(q, F32))


@pytest.mark.parametrize(
    ("made", "asked"),
    [
        ("int4", "mxfp4"),
        ("int4", "int4_fp8"),
        ("nvfp4", "fp8"),
        ("fp8", "int4"),
        ("int8", "fp8_weights"),
    ],
)
def test_a_conflict_names_both_recipes(made, asked):
    q = jax.eval_shape(lambda w: mx.quantize_weight(w, made), spec(256, 256))
    with pytest.raises(ValueError, match=f"recipe='{asked}' conflicts .* by '{made}'"):
        jax.eval_shape(functools.partial(mx.dot, recipe=asked), spec(4, 256), q)


def test_an_8_bit_weight_serves_a_weight_only_recipe(rng):
    x, q = tokens(rng, 5, 64), weight(rng, "fp8", 64, 24)
    assert_close(mx.dot(x, q, recipe="fp8_weights"), x @ np.asarray(q))


def step_and_types(recipe, *shape):
    q = jax.eval_shape(lambda w: mx.quantize_weight(w, recipe), spec(*shape))
    sizes = [jnp.ones(shape[0], np.int32)] if len(shape) == 3 else []
    product = mx.ragged_dot if sizes else mx.dot
    step = jax.grad(lambda x, q: (product(x, q, *sizes).astype(F32) ** 2).sum())
    return step, spec(16, shape[-2]), q


@pytest.mark.sweep(cases=1)
@pytest.mark.parametrize("recipe", ["int4", "nvfp4", "fp8_weights"])
@pytest.mark.parametrize("shape", [(4096, 4096), (4, 2048, 2048)], ids=str)
def test_no_step_widens_a_whole_weight(recipe, shape):
    step, x, q = step_and_types(recipe, *shape)
    # A kernel may have a workspace, and a CPU copies FP8 values as bytes.
    allowed = q.size * (1.5 if ON_HOPPER or recipe == "fp8_weights" else 0.5)
    memory = jax.jit(step).lower(x, q).compile().memory_analysis()
    assert is_interpreting() or memory.temp_size_in_bytes < allowed
    assert families(step, x, q)  # and with `fallback="error"`, none of it goes to XLA
