"""Quantization gives NumPy's bytes, from the kernel and from XLA alike."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    INT8,
    RECIPES,
    assert_same_bits,
    f64,
    launching,
    numpy_quantize,
    uneven,
)

import mircuda_jax as mx
from mircuda_jax import _options
from mircuda_jax._core.operands import Format, Operand
from mircuda_jax._core.quantization import Quantization
from mircuda_jax._planning.device import Device
from mircuda_jax._primitives import quantizer as _quantizer

KERNEL_BLOCKS = [(1, 128), (128, 128), (1, None), (None, None)]


def assert_quantized_as_numpy(q, x, block, storage=E4M3, power_of_two=False):
    values, scales = numpy_quantize(x, block, storage, power_of_two)
    np.testing.assert_array_equal(q.scales, scales)
    assert_same_bits(q.values, values)


@pytest.mark.sweep
@pytest.mark.parametrize("block", KERNEL_BLOCKS)
@pytest.mark.parametrize("shape", [(1, 128), (3, 96), (129, 131), (2, 200, 392)])
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_same_bytes_as_numpy(rng, block, shape, dtype):
    x = uneven(rng, *shape, dtype=dtype)
    with launching("quantize"):
        q = jax.block_until_ready(mx.quantize(x, block))
    assert (q.shape, q.dtype, q.block) == (shape, dtype, block)
    assert_quantized_as_numpy(q, x, block)


@pytest.mark.parametrize(
    "block", [(128,), (1, 32), (50, 70), (128, 1), (2, 3, 128), (None, 1, None)]
)
def test_any_block(rng, block):
    x = uneven(rng, 3, 131, 260)
    assert_quantized_as_numpy(mx.quantize(x, block), x, block)


@pytest.mark.sweep
@pytest.mark.parametrize("storage", [E4M3, E5M2, INT8])
@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize(
    "device",
    [pytest.param(None, marks=pytest.mark.interpreted), Device(80, 108)],
    ids=["kernel", "xla"],
)
def test_every_magnitude_and_tie(rng, storage, power_of_two, dtype, device):
    """Rows from subnormal to the largest float. bf16's short mantissas make ties common."""
    exponents = np.repeat(np.arange(-135, 128), 4)[:, None] - rng.integers(0, 12, (263 * 4, 256))
    x = (
        (rng.uniform(-1.99, 1.99, exponents.shape) * 2.0**exponents)
        .astype(np.float32)
        .astype(dtype)
    )
    x[::7, ::5] *= 0
    with _options.override(device=device):
        q = mx.quantize(x, storage=storage, power_of_two_scales=power_of_two)
    assert np.isfinite(f64(q.values)).all()
    assert_quantized_as_numpy(q, x, (1, 128), storage, power_of_two)


@pytest.mark.sweep
@pytest.mark.parametrize("block", KERNEL_BLOCKS)
@pytest.mark.parametrize("shape", [(256, 384), (2, 131, 200), (1, 7)])
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_both_orientations_from_one_kernel(rng, block, shape, dtype):
    x, format = uneven(rng, *shape, dtype=dtype), Format(np.dtype(E4M3), *block)
    copies = _quantizer.quantize(Quantization(Operand(x), format, format), _options.current())
    for copy, source in zip(copies, (x, x.mT), strict=True):
        assert_quantized_as_numpy(copy.scales_laid(True), source, block)


@pytest.mark.sweep
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("shape", [(256, 576), (3, 131, 70)])
def test_quantize_weight(rng, recipe, shape):
    w, (storage, _, block) = uneven(rng, *shape), RECIPES[recipe]
    q = mx.quantize_weight(w, recipe)
    assert (q.shape, q.block) == (shape, block)
    assert jax.tree.leaves(q)[0].shape == w.mT.shape
    assert_quantized_as_numpy(q, w, block, storage)


@pytest.mark.parametrize("block", KERNEL_BLOCKS)
def test_zero_blocks_come_back_as_zeros(block):
    x = jnp.zeros((256, 256), BF16).at[0, 0].set(1)
    q = mx.quantize(x, block)
    assert np.isfinite(q.scales).all()
    np.testing.assert_array_equal(f64(q.dequantize()), f64(x))


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("storage", [E4M3, INT8])
def test_the_largest_numbers_stay_finite(dtype, storage):
    x = jnp.full((1, 128), jnp.finfo(dtype).max, dtype)
    q = mx.quantize(x, storage=storage, power_of_two_scales=True)
    np.testing.assert_allclose(f64(q.dequantize()), f64(x), rtol=0.01)


def test_tiny_blocks_have_no_floor():
    x = np.ones((4, 128), np.float32) * np.float32([[2**-40], [2**-117], [2**-126], [2**-140]])
    back = mx.quantize(x).dequantize()
    np.testing.assert_allclose(back[:2], x[:2], rtol=1e-6)
    np.testing.assert_array_equal(back[2:], 0)


@pytest.mark.sweep
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("storage", [E4M3, INT8])
@pytest.mark.parametrize("power_of_two", [False, True])
def test_non_finite_values_mark_their_block(bad, storage, power_of_two):
    x = jnp.ones((32, 256), BF16).at[0, 5].set(bad)
    q = mx.quantize(x, storage=storage, power_of_two_scales=power_of_two)
    assert_quantized_as_numpy(q, x, (1, 128), storage, power_of_two)
    finite = np.isfinite(f64(q.dequantize()))
    assert not finite[0, :128].any() and finite[0, 128:].all() and finite[1:].all()


def test_vmap_over_more_than_65535(rng):
    x = uneven(rng, 65537, 1, 128)
    assert_quantized_as_numpy(jax.vmap(mx.quantize)(x), x, (1, 128))


def test_vectors_and_empty_arrays(rng):
    x = uneven(rng, 300)
    assert_quantized_as_numpy(mx.quantize(x), x, (128,))
    assert mx.quantize(jnp.ones((0, 256))).scales.shape == (0, 2)
    assert mx.quantize_weight(jnp.ones((0, 256))).dequantize().shape == (0, 256)


def test_no_gradient_flows_through():
    gradient = jax.grad(lambda x: mx.quantize(x).dequantize().sum())(jnp.ones((2, 128)))
    np.testing.assert_array_equal(gradient, 0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: mx.quantize(x, (0, 128)), ValueError, "positive"),
        (lambda x: mx.quantize(x, 128), TypeError, "sequence"),
        (lambda x: mx.quantize(x, (2, 2, 2)), ValueError, "more axes"),
        (lambda x: mx.quantize(x).dequantize(INT8), TypeError, "floating-point"),
        (lambda x: np.asarray(mx.quantize(x), copy=False), ValueError, "without a copy"),
        (lambda x: mx.Recipe(INT8, E5M2), ValueError, "drop gradient_storage"),
        (lambda x: mx.quantize(x, (1, 1, 128)), ValueError, "rank 3.*rank 2"),
        (lambda x: mx.quantize(x[0], (1, 1, 128)), ValueError, "rank 3.*rank 1"),
        (lambda x: mx.QuantizedArray(x.astype(E4M3), x, (1, 1, 1)), ValueError, "rank 3.*rank 2"),
        (lambda x: mx.quantize(x, storage=BF16), ValueError, "float8_e4m3fn"),
        (lambda x: mx.quantize(x.astype(int)), TypeError, "floating-point"),
        (lambda x: mx.quantize(mx.quantize(x)), TypeError, "already quantized"),
        (lambda x: mx.quantize_weight(x[0]), ValueError, "K, N"),
        (lambda x: mx.quantize_weight(x, None), ValueError, "needs a recipe"),
        (lambda x: mx.quantize_weight(x, "fp4"), ValueError, "fp8_rowwise"),
        (lambda x: mx.Recipe(weight_block=(128,)), ValueError, "two sizes"),
        (lambda x: mx.Recipe(gradient_storage=INT8), ValueError, "FP8"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(jnp.ones((4, 4)))
