"""What the tests of unmodified models with quantized weights share."""

import itertools

import jax
import numpy as np
import pytest

import mircuda_jax as mx


def every_other_on_a_gpu(name, values):
    """As `parametrize`, where a CPU has time for only the first, the third and so on."""
    marks = itertools.cycle([(), pytest.mark.gpu])
    return pytest.mark.parametrize(name, [pytest.param(x, marks=next(marks)) for x in values])


def is_quantized(x):
    return isinstance(x, mx.QuantizedArray)


def widened(tree):
    return jax.tree.map(
        lambda x: x.dequantize() if is_quantized(x) else x, tree, is_leaf=is_quantized
    )


def quantized_paths(tree):
    pairs = jax.tree.leaves_with_path(tree, is_leaf=is_quantized)
    return [
        jax.tree_util.keystr(p, simple=True, separator="/") for p, x in pairs if is_quantized(x)
    ]


def assert_near(found, expected, tolerance=0.08):
    """By default, as near as a few products of 8-bit activations leave a result."""
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
        assert np.linalg.norm(x - y) <= tolerance * np.linalg.norm(y)


def assert_reads_in_place(model, params, *args, tolerance=0.08):
    """Nothing is dequantized, and the result is near that of the dequantized weights."""
    served = mx.accelerate(model)
    explanation = mx.explain(served, params, *args)
    assert not explanation.dequantized and any(product.recipe for product in explanation)
    both = jax.jit(lambda params, *args: (served(params, *args), model(widened(params), *args)))
    assert_near(*both(params, *args), tolerance)
