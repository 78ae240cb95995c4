"""What the manual promises of quantization and of dense products, in NumPy and float64."""

import math

import ml_dtypes
import numpy as np

import mircuda_jax as mx
from support.arrays import E4M3, INT8, f64

# Each preset's storage, activation block and weight block.
RECIPES = {
    "fp8": (E4M3, (1, 128), (128, 128)),
    "fp8_rowwise": (E4M3, (1, None), (None, 1)),
    "fp8_tensorwise": (E4M3, (None, None), (None, None)),
    "int8": (INT8, (1, None), (None, 1)),
}


def spread(scales, block, shape):
    for axis, extent in enumerate(block, len(shape) - len(block)):
        scales = scales.take(np.arange(shape[axis]) // (extent or shape[axis]), axis)
    return scales


def numpy_quantize(x, block, storage=E4M3, power_of_two=False):
    """The values and scales that the documentation promises."""
    x = np.asarray(x).astype(np.float32)
    tiny = np.finfo(np.float32).smallest_normal
    maxima = np.abs(x)
    for axis, extent in enumerate(block, x.ndim - len(block)):
        maxima = np.maximum.reduceat(
            maxima, np.arange(0, x.shape[axis], extent or x.shape[axis]), axis
        )
    largest = np.float32(127 if storage == INT8 else ml_dtypes.finfo(storage).max)
    with np.errstate(all="ignore"):
        scales = maxima / largest
        scales[scales < tiny] = 0
        if power_of_two:
            scales = np.exp2(np.ceil(np.log2(f64(scales)))).astype(np.float32)
        each = spread(scales, block, x.shape)
        values = np.where(np.abs(x) < tiny, x * 0, x) / each
        values = np.where(np.isfinite(each) & (each > 0), values, 0).clip(-largest, largest)
    return (np.rint(values) if storage == INT8 else values).astype(storage), scales


def rounded(x, block, storage=E4M3, power_of_two=False):
    """What `x` stands for once quantized, in float64."""
    values, scales = numpy_quantize(x, block, storage, power_of_two)
    return f64(values) * spread(f64(scales), block, values.shape)


def dequantized(q):
    return f64(q.values) * spread(f64(q.scales), q.block, q.shape)


def recipe_product(x, w, recipe):
    storage, activation_block, weight_block = RECIPES[recipe]
    return rounded(x, activation_block, storage) @ rounded(w, weight_block, storage)


def quantizers(recipe):
    """What an activation, a weight and a gradient stand for, in the backward pass too."""
    if recipe is None:
        return f64, f64, f64
    if isinstance(recipe, str):
        storage, tokens, weights = RECIPES[recipe]
        recipe = mx.Recipe(storage, activation_block=tokens, weight_block=weights)
    how = [
        (recipe.activation_block, recipe.storage),
        (recipe.weight_block, recipe.storage),
        (recipe.activation_block, recipe.gradient_storage),
    ]
    return [
        storage and (lambda x, b=block, s=storage: rounded(x, b, s, recipe.power_of_two_scales))
        for block, storage in how
    ]


def expected_dense_step(x, w, g, recipe=None):
    """The product of tokens `[..., K]` and a matrix, and both gradients for the cotangent `g`."""
    activation, weight, gradient = quantizers(recipe)
    shapes, w = (g.shape, x.shape, w.shape), np.asarray(w)
    x, g = (np.asarray(array).reshape(math.prod(x.shape[:-1]), array.shape[-1]) for array in (x, g))
    if gradient is None:
        dx, dw = f64(g) @ f64(w).T, f64(x).T @ f64(g)
    else:
        dx, dw = gradient(g) @ weight(w.T), activation(x.T) @ gradient(g.T).T
    return tuple(map(np.reshape, (activation(x) @ weight(w), dx, dw), shapes))
