"""What `save_safetensors` writes is a public layout, loads as it was, and spoils nothing."""

import itertools
import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
from support import E4M3, E5M2, F16, F32, assert_same_bits, stored
from support.checkpoints import CODES, raises, save, save_json, scales
from support.meshes import on
from support.packed_checkpoints import LAYERS, compressed, gptq, modelopt

import mircuda_jax as mx
from mircuda_jax._recipes import PRESETS

INDEX = "model.safetensors.index.json"


def assert_same(loaded, saved):
    """The trees' structures hold the recipes, the types and the orders of axes."""
    jax.tree.map(assert_same_bits, loaded, saved)


def round_trip(folder, weights, **keywords):
    mx.save_safetensors(folder, weights, **keywords)
    assert_same(mx.load_safetensors(folder), weights)
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def raw(folder):
    """As the safetensors library reads them."""
    files = [safetensors.deserialize(x.read_bytes()) for x in folder.glob("*.safetensors")]
    return dict(itertools.chain(*files))


def random_like(rng, recipe, *shape, dtype=F32):
    """What `quantize_weight` gives, with random leaves, which spares compiling it."""

    def fill(leaf):
        is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
        x = rng.uniform(1, 8, leaf.shape) if is_float else rng.integers(16, size=leaf.shape)
        return np.asarray(2.0 ** x.round() if not leaf.shape[len(shape) - 2 :] else x, leaf.dtype)

    like = jax.ShapeDtypeStruct(shape, dtype)
    return jax.tree.map(fill, jax.eval_shape(lambda w: mx.quantize_weight(w, recipe), like))


@pytest.mark.parametrize("name", LAYERS)
def test_whatever_was_loaded(tmp_path, rng, name):
    layer = LAYERS[name](rng)
    weights = layer.load(tmp_path)
    before = raw(tmp_path)
    settings = round_trip(tmp_path, weights)
    if name in ("gptq act-order symmetric", "int4", "int4 padded", "mxfp4", "modelopt", "gpt-oss"):
        assert settings["quant_method"] == layer.settings["quant_method"]
        assert raw(tmp_path) == before


LAYOUTS = {
    "fp8_rowwise": ("float-quantized", "channel", "token"),
    "fp8_tensorwise": ("float-quantized", "tensor", "tensor"),
    "int8": ("int-quantized", "channel", "token"),
    "int4": ("pack-quantized", "group", None),
    "int4_fp8": ("pack-quantized", "group", "token"),
    "mxfp4": ("mxfp4-pack-quantized", "group", None),
    "nvfp4": ("nvfp4-pack-quantized", "tensor_group", None),
    "int8_weights": ("pack-quantized", "channel", None),
    "fp8_weights": ("naive-quantized", "block", None),
    "fp8": ("float-quantized", "block", "group"),
}


def test_every_recipe_in_one_checkpoint(tmp_path, rng):
    weights = {f"{name}.weight": random_like(rng, name, 256, 40).T for name in PRESETS}
    settings = round_trip(tmp_path, weights | {"plain.weight": scales(rng, 3, 3)})
    assert (settings["format"], settings["ignore"]) == ("mixed-precision", ["plain", "lm_head"])
    assert {
        x["targets"][0]: (
            x["format"],
            x["weights"]["strategy"],
            x["input_activations"] and x["input_activations"]["strategy"],
        )
        for x in settings["config_groups"].values()
    } == LAYOUTS


def test_fp8_is_saved_as_deepseek_does(tmp_path, rng):
    weights = {
        "a.weight": random_like(rng, "fp8", 300, 200).T,
        "b": stored(rng, (2, 8, 8), (128, 128)),
    }
    settings = round_trip(tmp_path, weights)
    assert (settings["quant_method"], settings["weight_block_size"]) == ("fp8", [128, 128])
    assert raw(tmp_path)["a.weight_scale_inv"]["data"] == weights["a.weight"].scales.tobytes()


def test_what_only_our_notes_hold(tmp_path, rng):
    recipe = mx.Recipe(gradient_storage=E5M2, power_of_two_scales=True)
    weights = {
        "a.weight": random_like(rng, "nvfp4", 3, 64, 10, dtype=F16),
        "b.weight": random_like(rng, recipe, 64, 10),
        "c.weight": stored(rng, (10, 64), (1, None)),
    }
    round_trip(tmp_path, weights)
    assert raw(tmp_path)["b.weight"]["shape"] == [10, 64]
    array = mx.load_safetensors(tmp_path, shardings={"b.weight": on("y", "x")})["b.weight"]
    assert array.values.sharding.spec == jax.P("y", "x")


def test_odd_sizes(tmp_path, rng):
    recipes = "int4", "mxfp4", "nvfp4", "int8_weights"
    quantize = jax.jit(lambda w: {name: mx.quantize_weight(w, name).T for name in recipes})
    round_trip(tmp_path, quantize(rng.standard_normal((37, 5), F32)))


def test_act_order_goes_back_as_gptq(tmp_path, rng):
    layers = gptq(rng, "gptq_v2", desc_act=True), compressed(rng, group=32)
    weights = {f"{i}.weight": x.load(tmp_path)["a.weight"] for i, x in enumerate(layers)}
    assert round_trip(tmp_path, weights)["checkpoint_format"] == "gptq_v2"
    assert raw(tmp_path)["0.qzeros"]["data"] == layers[0].tensors["a.qzeros"].tobytes()


def test_plain_arrays(tmp_path, rng):
    types = [x for x in CODES if "64" not in x] + ["float4_e2m1fn"]
    weights = {x: rng.uniform(1, 6, (4, 6)).astype(getattr(jnp, x)).T for x in types}
    weights |= {"scalar": np.float32(3), "empty": np.ones((0, 2), F16)}
    weights["sharded"] = jax.device_put(scales(rng, 4, 8), on("x", "y"))
    assert round_trip(tmp_path, weights) is None
    assert len({file.stat().st_mode for file in tmp_path.iterdir()}) == 1


def test_shards_replace_an_earlier_checkpoint(tmp_path, rng):
    weights = modelopt(rng).load(tmp_path) | {"big": scales(rng, 2000)}
    old = {"quantization_config": {"quant_method": "awq"}}
    save_json(tmp_path / "config.json", {"vocab_size": 3, "text_config": old})
    save_json(tmp_path / "quant_config.json", {"w_bit": 4})
    save(tmp_path / "adapter_model.safetensors", {"x": scales(rng)})
    round_trip(tmp_path, weights, max_shard_bytes=4700)
    index, config = (json.loads((tmp_path / x).read_text()) for x in (INDEX, "config.json"))
    shards = {f"model-0000{i}-of-00002.safetensors" for i in (1, 2)}
    assert set(index["weight_map"].values()) == shards
    assert index["metadata"]["total_size"] == 8000 + 4096 + 512 + 8
    assert (config["vocab_size"], config["text_config"]) == (3, {})
    kept = {"adapter_model.safetensors", "config.json"}
    assert set(os.listdir(tmp_path)) == {*kept, *shards, INDEX, "hf_quant_config.json"}
    assert round_trip(tmp_path, {"big": weights["big"]}) is None
    assert set(os.listdir(tmp_path)) == {*kept, "model.safetensors"}
    save_json(tmp_path / f"other_{INDEX}", {"weight_map": {"x": "adapter_model.safetensors"}})
    round_trip(tmp_path, weights)


def files_of(folder):
    return {x.name: x.is_file() and x.read_bytes() for x in folder.iterdir()}


@pytest.mark.parametrize("is_lasting", [False, True], ids=["once", "from then on"])
def test_a_failure_at_any_point(tmp_path, rng, monkeypatch, is_lasting):
    """After a lasting failure nothing can be undone, as when the process is killed."""
    earlier, later = modelopt(rng).load(tmp_path), compressed(rng).load(tmp_path)
    calls, point = None, 0

    def failing(function):
        def call(*args, **keywords):
            if calls is not None and ((i := next(calls)) == point or (is_lasting and i > point)):
                raise OSError("no space left")
            return function(*args, **keywords)

        return call

    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(safetensors, "serialize_file", failing(safetensors.serialize_file))
    for name in "replace", "rename", "unlink", "fsync":
        monkeypatch.setattr(os, name, failing(getattr(os, name)))
    while True:
        mx.save_safetensors(tmp_path, earlier, max_shard_bytes=4096)
        before, calls = files_of(tmp_path), itertools.count()
        try:
            mx.save_safetensors(tmp_path, later)
        except OSError:
            calls, point = None, point + 1
            assert_same(mx.load_safetensors(tmp_path), earlier)
            assert_same(mx.load_safetensors(tmp_path / INDEX), earlier)
            assert is_lasting or files_of(tmp_path) == before
        else:
            break
    assert point > 10
    assert_same(mx.load_safetensors(tmp_path), later)


def test_what_cannot_be_saved(tmp_path, rng):
    reordered, inexact = (
        x.load(tmp_path)["a.weight"] for x in (gptq(rng, desc_act=True), modelopt(rng))
    )
    fp8, before = stored(rng, (8, 8), (1, None)), files_of(tmp_path)
    x, w = np.ones((4, 32), F32), np.ones((32, 2, 8), F32)
    heads = mx.quantize_params(
        lambda w, x: jnp.einsum("td,dhk->thk", x, w), w, x, where=lambda _: True
    )
    for weights, message in [
        ({"b.weight": heads}, "only matrices"),
        ({"a.weight": reordered, "b.weight": fp8}, "only GPTQ holds the act-order of 'a.weight'"),
        ({"a.weight": inexact, "b.weight": fp8}, "only ModelOpt holds the tensor scale"),
        ({"b.weight": stored(rng, (8, 8), (1, None), E5M2)}, "float8_e5m2"),
        ({"b.weight": stored(rng, (8,), (4,))}, "only matrices"),
        ({"b.weight": stored(rng, (2, 8, 8), (2, 8, 8))}, "only matrices"),
        ({"b.weight": random_like(rng, mx.Recipe(activation_block=(8, 8)), 8, 8)}, "(8, 8)"),
        ({"b.weight": fp8, "b.weight_scale": scales(rng)}, "needs that name"),
        ({"b.weight": np.ones((8, 8), E4M3)}, "has no scale"),
        ({"b.weight": fp8.values, "b.weight_scale": fp8.scales}, "would be taken for"),
    ]:
        with raises("cannot save", "'b.weight", message):
            mx.save_safetensors(tmp_path, weights)
    for weights in {"b": {"nested": fp8}}, {"b": np.array("text")}, {("b",): fp8}:
        with raises("'b'", error=TypeError):
            mx.save_safetensors(tmp_path, weights)
    with raises("folder", error=NotADirectoryError):
        mx.save_safetensors(tmp_path / "new.safetensors", {"b": fp8})
    assert files_of(tmp_path) == before
