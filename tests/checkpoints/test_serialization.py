"""A saved QuantizedArray opens again, in this release and in later ones."""

import pickle

import jax
import numpy as np
import pytest
from support import E4M3, E5M2, RECIPES, assert_same_bits, dequantized, normal, uneven

import mircuda_jax as mx
from mircuda_jax import _serialization

FORMAT_1 = (
    b'{"version": 1, "block": [128, 128], "remainders": [2, 70], "order": [-1, -2],'
    b' "dtype": "bfloat16", "reordered_sizes": [70, 130], "recipe": {"storage": "float8_e4m3fn",'
    b' "gradient_storage": "float8_e5m2", "activation_block": [1, 128],'
    b' "weight_block": [128, 128], "power_of_two_scales": false}}'
)


@pytest.mark.parametrize("recipe", RECIPES)
def test_pickle(rng, recipe):
    w = uneven(rng, 130, 70)
    for q in mx.quantize_weight(w, recipe), mx.quantize(w):
        copy = pickle.loads(pickle.dumps(q))
        assert jax.tree.structure(copy) == jax.tree.structure(q)
        np.testing.assert_array_equal(dequantized(copy), dequantized(q))


def test_an_exported_module_takes_quantized_arrays(rng):
    x, q = normal(rng, 8, 256), mx.quantize_weight(normal(rng, 256, 128))
    exported = jax.export.export(jax.jit(mx.dot), disabled_checks=mx.export_checks())(x, q)
    assert_same_bits(jax.export.deserialize(exported.serialize()).call(x, q), mx.dot(x, q))


def test_format_1_opens():
    leaves = np.ones((70, 130), E4M3), np.float32([[2, 3]])
    q = _serialization.restore(FORMAT_1, *leaves)
    assert (q.shape, q.recipe) == ((130, 70), mx.Recipe(gradient_storage=E5M2))
    np.testing.assert_array_equal(dequantized(q)[:, 0], [2] * 128 + [3] * 2)
    with pytest.raises(ValueError, match="format 3"):
        _serialization.restore(FORMAT_1.replace(b'"version": 1', b'"version": 3'), *leaves)
