"""What release 0.1.0 stored opens whole. `write_fixtures.py` made it, and sketched its values."""

import dataclasses
import gzip
import pickle
import re
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint
import pytest
from support import ON_HOPPER, assert_rows_close, launching
from support.flax import import_nnx
from support.interpreter import interpreting
from write_fixtures import MODELS, RECIPE, TOKENS, arrays, model, programs, results, sketch

import mircuda_jax as mx

FOLDER = Path(__file__).parent / "0.1.0"
SKETCHES = dict(np.load(FOLDER / "sketches.npz"))
PROGRAMS = programs()
# A GPU sums in another order, which now and then tips a rounding to bf16 or FP8.
GPU_TOLERANCE = 2e-2
TOLERANCE = GPU_TOLERANCE if ON_HOPPER else 8e-3


def on_this_device(target):
    """Orbax would look for the CPU that the arrays were saved from."""
    sharding = jax.sharding.make_single_device_sharding(jax.devices()[0])
    return jax.tree.map(lambda leaf: leaf.update(sharding=sharding), target)


def assert_are_the_released_arrays(opened):
    assert jax.tree.structure(opened) == jax.tree.structure(jax.eval_shape(arrays))
    values = jax.jit(lambda qs: {name: q.dequantize(np.float32) for name, q in qs.items()})(opened)
    for name, x in values.items():
        assert_rows_close(sketch(x), SKETCHES[f"array {name}"], 1e-6)


def assert_is_the_released_model(opened, kind):
    y = jax.jit(lambda x: opened(x))(TOKENS)
    assert_rows_close(sketch(y), SKETCHES[f"model {kind}"], TOLERANCE)


def test_pickled_arrays():
    assert_are_the_released_arrays(pickle.loads((FOLDER / "arrays.pickle").read_bytes()))


def test_a_pickled_recipe():
    assert pickle.loads((FOLDER / "recipe.pickle").read_bytes()) == RECIPE


@pytest.mark.parametrize("kind", MODELS)
def test_pickled_models(kind):
    import_nnx()
    assert_is_the_released_model(pickle.loads((FOLDER / "models.pickle").read_bytes())[kind], kind)


def test_arrays_in_orbax():
    target = on_this_device(jax.eval_shape(arrays))
    checkpointer, path = orbax.checkpoint.StandardCheckpointer(), FOLDER / "arrays.orbax"
    with pytest.raises(ValueError, match="restore_format_1"):
        checkpointer.restore(path, target)
    opened = mx.restore_format_1(lambda tree: checkpointer.restore(path, tree), target)
    assert_are_the_released_arrays(opened)


def test_only_some_square_arrays_need_the_migration():
    migrated = {
        path[0].key
        for path, _ in jax.tree.leaves_with_path(jax.eval_shape(arrays))
        if path[1].name not in ("values", "scales")
    }
    as_they_lie = {name for name in migrated if name.endswith(("square mT", "cube mT"))}
    assert migrated - as_they_lie == {"cube T", "plain"}


def test_a_model_in_orbax_as_the_manual_restores_it():
    nnx = import_nnx()
    structure, state = nnx.split(nnx.eval_shape(lambda: model("quantized")))
    state = state if jax.default_backend() == "cpu" else on_this_device(state)
    state = orbax.checkpoint.StandardCheckpointer().restore(FOLDER / "model.orbax", state)
    assert_is_the_released_model(nnx.merge(structure, state), "quantized")


def released_module(name):
    return jax.export.deserialize(
        bytearray(gzip.decompress((FOLDER / "exports" / f"{name}.gz").read_bytes()))
    )


def families_in(module):
    return {name.decode() for name in re.findall(rb"v1 ([a-z_]+)", module.mlir_module_serialized)}


def test_the_exports_call_every_family():
    families = set().union(*(families_in(released_module(name)) for name in PROGRAMS))
    dense = {"hopper", "split_k", "few_rows", "portable"}
    assert families == {*dense, "ragged", "quantize", "quantize_groups"}


def assert_gives_the_released_results(module, name, tolerance):
    arguments = PROGRAMS[name][1]()
    with launching(*families_in(module)):
        computed = results(jax.block_until_ready(module.call(*arguments)))
    assert len(computed) == sum(key.startswith(f"{name} ") for key in SKETCHES)
    for i, y in enumerate(computed):
        assert_rows_close(sketch(y), SKETCHES[f"{name} {i}"], tolerance)


@pytest.mark.parametrize("name", PROGRAMS)
def test_exports(name):
    assert_gives_the_released_results(released_module(name), name, TOLERANCE)


@pytest.mark.parametrize("name", PROGRAMS)
def test_what_exports_tell_a_gpu(name):
    """A module finds its branch by its platform's place in the list, so a CPU can take CUDA's."""
    module = dataclasses.replace(released_module(name), platforms=("tpu", "cpu"))
    with interpreting():
        assert_gives_the_released_results(module, name, GPU_TOLERANCE)
