"""4-bit and weight-only arrays in pickles and in Orbax checkpoints."""

import pickle

import jax
import numpy as np
import orbax.checkpoint
import pytest
from support import F16, F32, assert_same_bits, spec
from support.decoded import weight

import mircuda_jax as mx
from mircuda_jax import _serialization
from mircuda_jax._packed_array import from_codes

# Users' files hold this text, these words and these names. None of them may change.
FORMAT_2 = (
    b'{"version": 2, "recipe": {"storage": "int4", "gradient_storage": null, "activation_block":'
    b' [1, null], "weight_block": [128, 1], "power_of_two_scales": false, "weight_only": true, '
    b'"zero_points": true}, "dtype": "float32", "parts": ["codes", "scales", "zero_points"], '
    b'"row_axes": 1, "inner_depth": [], "fixed_depth": 30, "order": [-1, -2], "reordered_sizes":'
    b" [1, 30]}"
)
WORDS = {
    "int4": [0xC840C840, 0xD951D951, 0xEA62EA62, 0x0B730B73],
    "int4_fp8": [0x91918080, 0xB3B3A2A2, 0xD5D5C4C4, 0x0707E6E6],
}
NAMES = {
    "int4": "packed_int4_axes_10",
    "fp8_weights": "values_fp8_weights_axes_10",
    mx.Recipe("int4", weight_block=(32, 1)): "packed_int4_32x1_with_zero_points_axes_10",
}


def abstract(recipe, shape=(256, 256)):
    return jax.eval_shape(lambda w: mx.quantize_weight(w, recipe) if recipe else w, spec(*shape))


def test_format_2_opens():
    leaves = (
        np.array([WORDS["int4"]], np.uint32),
        np.full((1, 1), 0.5, F16),
        np.full((1, 1), 3, np.uint8),
    )
    q = _serialization.restore(FORMAT_2, *leaves)
    np.testing.assert_array_equal(np.asarray(q), (np.arange(30)[:, None] // 2 - 3) / 2)
    assert _serialization.encode(q.tree_flatten()[1]) == FORMAT_2


@pytest.mark.parametrize("recipe", WORDS)
def test_the_order_of_codes_stays(recipe):
    codes = np.arange(30, dtype=np.uint8)[None] // 2
    q = from_codes(codes, np.ones((1, 1), F32), recipe=recipe)
    assert jax.tree.leaves(q)[0].tolist() == [WORDS[recipe]]


def test_the_names_of_leaves_stay():
    for recipe, name in NAMES.items():
        assert jax.tree.leaves_with_path(abstract(recipe))[0][0][0].name == name


def test_round_trips(rng, tmp_path):
    tree = {name: weight(rng, name, 72, 8) for name in ("nvfp4", "act_order", "fp8_weights")}
    tree = jax.device_put(tree)
    checkpointer = orbax.checkpoint.StandardCheckpointer()
    checkpointer.save(tmp_path / "all", tree)
    checkpointer.wait_until_finished()
    mx.check_recipes(checkpointer.metadata(tmp_path / "all"), tree)
    for copy in pickle.loads(pickle.dumps(tree)), checkpointer.restore(tmp_path / "all", tree):
        jax.tree.map(assert_same_bits, copy, tree)
    for name, q in tree.items():  # the same leaves, which stand for another matrix
        with pytest.raises(ValueError, match="axes_10"):
            target = jax.eval_shape(lambda: {**tree, name: q.T})  # noqa: B023
            checkpointer.restore(tmp_path / "all", target)


def test_another_recipe_is_refused_by_name(tmp_path):
    recipes = None, "fp8", "int8", "fp8_rowwise", "int4", "int4_fp8", "int8_weights"
    saved = [jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), abstract(x)) for x in recipes]
    checkpointer = orbax.checkpoint.StandardCheckpointer()
    checkpointer.save(tmp_path / "all", {"w": saved})
    checkpointer.wait_until_finished()
    metadata = checkpointer.metadata(tmp_path / "all")
    mx.check_recipes(metadata, {"w": saved})
    for i, found in enumerate(recipes):
        for j, wanted in enumerate(recipes):
            if i != j:
                texts = [repr(x) if x else "no recipe" for x in (found, wanted)]
                with pytest.raises(ValueError, match=f"w/{i} was saved .*{texts[0]}.*{texts[1]}"):
                    mx.check_recipes(metadata, {"w": [*saved[:i], saved[j], *saved[i + 1 :]]})
    with pytest.raises(ValueError, match=r"(?s)(?=.*packed_int4_fp8)(?=.*packed_mxfp4)"):
        target = {"w": [*saved[:5], abstract("mxfp4"), saved[6]]}
        checkpointer.restore(tmp_path / "all", jax.eval_shape(lambda x: x, target))
