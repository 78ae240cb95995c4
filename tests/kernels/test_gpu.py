"""What only a real Hopper GPU can show: the sizes of models, huge arrays and copies."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    BF16,
    F32,
    assert_rows_close,
    assert_same_bits,
    f64,
    normal,
    output_of,
    recipe_product,
    signs,
    some_recipes,
    spec,
    start_python,
    training_step,
    uneven,
)

import mircuda_jax as mx
from mircuda_jax import _ffi

pytestmark = pytest.mark.gpu


@some_recipes
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(576, 16, 7168), (32, 8192, 8192), (8, 8192, 8192), (1536, 256, 2048), (512, 256, 147456)],
)
def test_sizes_that_broke_other_planners(rng, recipe, m, n, k):
    x, w = normal(rng, m, k), normal(rng, k, n)
    expected = recipe_product(x, w, recipe) if recipe else f64(x) @ f64(w)
    assert_rows_close(mx.dot(x, w, recipe=recipe), expected)


@pytest.mark.parametrize("tokens", ["bf16", "quantized on the way", "quantized"])
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (4096, 2112, 7168),
        (1536, 4544, 18176),
        (3001, 4608, 3584),
        (777, 8192, 2048),
        (1024, 1024, 1024),
        (128, 7168, 2048),
        (16, 24576, 1536),
        (3, 2112, 7168),
    ],
)
def test_the_planners_choices_at_the_sizes_of_models(rng, tokens, m, n, k):
    """Too large for NumPy, so the reference is XLA's true f32."""
    x, w = uneven(rng, m, k), uneven(rng, k, n)
    if tokens == "bf16":
        exact = x.astype(F32), w.astype(F32)
    else:
        q, w = mx.quantize(x), mx.quantize_weight(w)
        x, exact = q if tokens == "quantized" else x, (q.dequantize(F32), w.dequantize(F32))
    assert_rows_close(mx.dot(x, w), jnp.dot(*exact, precision="highest"))


@some_recipes
def test_batch_invariance(rng, recipe):
    x, w = normal(rng, 1024, 2048), normal(rng, 2048, 2048)
    with mx.options(batch_invariant=True):
        rows = [mx.dot(x[:m], w, recipe=recipe)[0] for m in (1, 2, 17, 33, 128, 257, 1024)]
    for row in rows[1:]:
        assert_same_bits(row, rows[0])


def test_more_than_2_to_the_31_elements():
    @jax.jit
    def last_rows():
        x = jnp.ones((524416, 4096), BF16).at[-1].set(3)
        q = mx.quantize(x)
        y = mx.dot(x[-65664:, :128], jnp.ones((128, 32768), BF16))
        return q.values[-2:], q.scales[-2:], y[-2:], mx.dot(q, x[:4096, :128])[-2:]

    values, scales, y, z = last_rows()
    np.testing.assert_array_equal(f64(values), 448)
    np.testing.assert_allclose(scales * 448, np.ones((2, 32)) * [[1], [3]], rtol=1e-6)
    np.testing.assert_array_equal(f64(y), np.ones((2, 32768)) * [[128], [384]])
    np.testing.assert_array_equal(f64(z), np.ones((2, 128)) * [[4096], [12288]])


def temporary_bytes(function, *args):
    return jax.jit(function).lower(*args).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: mx.dot(x.T, w.T),
        lambda x, w: jax.vjp(mx.dot, x, w)[1](x),
        lambda x, w: jax.vmap(mx.dot, (0, None))(x.reshape(4, 512, 2048), w),
        lambda x, w: mx.dot(x, w[None].reshape(2, 2048, 1024)[1]),
    ],
    ids=["transposes", "gradients", "vmap", "slice"],
)
def test_no_operand_is_copied(function):
    assert temporary_bytes(function, spec(2048, 2048), spec(2048, 2048)) < 2**16


def test_training_keeps_only_the_quantized_copies():
    x, w = spec(8192, 4096), spec(4096, 6144)
    both_ways = 2 * (x.size + w.size + 8192 * 6144)
    assert temporary_bytes(training_step("fp8"), x, w) < 1.04 * both_ways + 2**25  # a workspace


def test_stacked_weights_are_read_in_place():
    stack = jax.eval_shape(mx.quantize_weight, spec(4, 2048, 2048))

    def indexed(x, stack):
        return lax.fori_loop(0, 4, lambda i, h: mx.dot(h, stack[i]), x)

    def scanned(x, stack):
        return lax.scan(lambda h, w: (mx.dot(h, w), None), x, stack)[0]

    assert temporary_bytes(indexed, spec(16, 2048), stack) < 2**19
    assert temporary_bytes(scanned, spec(16, 2048), stack) < 2**19


def test_a_new_batch_size_compiles_nothing(rng):
    q = mx.quantize_weight(normal(rng, 512, 512))
    mx.dot(normal(rng, 9, 512), q).block_until_ready()
    before = _ffi.compilation_count()
    for m in range(10, 17):
        mx.dot(normal(rng, m, 512), q).block_until_ready()
    assert _ffi.compilation_count() == before


def test_an_exported_module_runs_in_a_fresh_process(tmp_path):
    product = jax.jit(functools.partial(mx.dot, recipe="fp8"))
    exported = jax.export.export(product, disabled_checks=mx.export_checks())
    (tmp_path / "module").write_bytes(exported(spec(200, 256), spec(256, 136)).serialize())
    process = start_python(
        f"""
        import jax, jax.numpy as jnp
        jax.devices()  # importing after the backend has started works too
        import mircuda_jax
        module = jax.export.deserialize(bytearray(open({str(tmp_path / "module")!r}, "rb").read()))
        x, w = jnp.ones((200, 256), "bfloat16"), jnp.ones((256, 136), "bfloat16")
        print(jnp.unique(module.call(x, w)))
        """,
        MIRCUDA_JAX_CACHE_DIR=tmp_path / "cache",
    )
    assert output_of(process) == "[256]"
    assert len(list((tmp_path / "cache").iterdir())) == 3


@some_recipes
@pytest.mark.parametrize(("k", "n", "tokens"), [(1536, 256, 2048), (512, 1024, 147456)])
def test_weight_gradients_of_few_tiles_and_many_tokens(rng, recipe, k, n, tokens):
    x, g = signs(rng, tokens, k), signs(rng, tokens, n)

    @jax.jit
    def weight_gradient(x, g):
        product = functools.partial(mx.dot, x.astype(BF16), recipe=recipe)
        return jax.vjp(product, jnp.ones((k, n), BF16))[1](g.astype(BF16))[0]

    # Such sums are exact in f32. The stride leaves no tile of 64 rows unchecked.
    rows = slice(k - 1, None, -7)
    expected = x[:, rows].astype(np.float32).T @ g.astype(np.float32)
    assert_rows_close(np.asarray(weight_gradient(x, g))[rows], expected)
