"""Packed checkpoints load with the values of their formats' equations, or not at all."""

import tracemalloc

import jax
import numpy as np
import pytest
from support import E4M3, F16, F32, INT8, assert_rows_close, assert_same_bits, launching
from support.checkpoints import load, raises, save, save_json, scales, values
from support.meshes import on, shard_shape
from support.packed_checkpoints import (
    FP8_TOKENS,
    LAYERS,
    K,
    N,
    awq,
    compressed,
    gpt_oss,
    gptq,
    modelopt,
    mxfp4,
    nvfp4,
    one_group,
    widened,
)

import mircuda_jax as mx
from mircuda_jax._checkpoints import patterns, slabs
from mircuda_jax._recipes import name_of


def assert_weight(array, layer):
    assert isinstance(array, mx.QuantizedArray)
    is_nvfp4 = "NVFP4" in str(layer.settings).upper()  # its tensor scale costs two roundings
    np.testing.assert_allclose(widened(array), layer.w, rtol=2e-7 if is_nvfp4 else 0)


@pytest.mark.parametrize("name", LAYERS)
def test_values(tmp_path, rng, monkeypatch, name):
    monkeypatch.setattr(slabs, "_CODES", 1)
    layer = LAYERS[name](rng)
    plain = {"a.bias": scales(rng, N), "b.weight": scales(rng, 4, 4)}
    loaded = layer._replace(tensors=layer.tensors | plain).load(tmp_path)
    assert set(loaded) - {"a.input_scale", "a.up_bias"} == {layer.name, *plain}
    assert_weight(loaded[layer.name], layer)
    assert loaded[layer.name].recipe.weight_only == (name != "int4 one to a byte")
    assert set(layer.load(tmp_path, join_scales=False)) == set(layer.tensors)


@pytest.mark.parametrize(
    ("make", "file", "content"),
    [
        (gptq, "quantize_config.json", {"bits": 4, "group_size": 128}),
        (awq, "quant_config.json", {"w_bit": 4, "q_group_size": 128, "version": "GEMM"}),
        (modelopt, "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_settings_only_in_a_methods_own_file(tmp_path, rng, make, file, content):
    layer = make(rng)
    save_json(tmp_path / file, content)
    assert_weight(load(tmp_path, layer.tensors, {"vocab_size": 3})["a.weight"], layer)


def test_two_files_of_settings(tmp_path, rng):
    layer = gptq(rng, "gptq_v2")
    save_json(tmp_path / "quantize_config.json", {"format": "gptq_v2"})
    assert_weight(layer.changed(checkpoint_format=None).load(tmp_path)["a.weight"], layer)
    with raises("checkpoint_format", "config.json", "quantize_config.json"):
        layer.changed(checkpoint_format="gptq").load(tmp_path)


def test_each_layer_follows_its_own_group(tmp_path, rng):
    def group(target, **inputs):
        weights = {"num_bits": 8, "type": "float", "strategy": "channel"}
        return {"targets": [target], "weights": weights, "input_activations": inputs or None}

    layer = compressed(rng, symmetric=False)
    groups = {
        "class": layer.settings["config_groups"]["g"] | {"format": "pack-quantized"},
        "pattern": group("re:b.*", **FP8_TOKENS),
        "name": group("b2"),
        "static": group("c", num_bits=8, type="float", strategy="tensor"),
        "fp4": group("d", num_bits=4, type="float", strategy="group", group_size=32),
    }
    tensors = dict(layer.tensors)
    for name in "b1", "b2", "c", "d":
        tensors |= {f"{name}.weight": values(rng, 8, 8), f"{name}.weight_scale": scales(rng, 8, 1)}
    mixed = layer.changed(format="mixed-precision", config_groups=groups)._replace(tensors=tensors)
    weight_only = mx.Recipe(weight_block=(None, 1), weight_only=True)
    assert {name: name_of(x.recipe) for name, x in mixed.load(tmp_path).items()} == {
        "a.weight": "int4",
        "b1.weight": "fp8_rowwise",
        "b2.weight": weight_only,
        "c.weight": mx.Recipe(activation_block=(None, None), weight_block=(None, 1)),
        "d.weight": weight_only,
    }


def test_a_pattern_that_would_never_finish_matching(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(patterns, "_SECONDS", 0.1)
    layer = gptq(rng)
    tensors = layer.tensors | {"b" * 64 + ".weight": scales(rng, 2)}
    assert layer._replace(tensors=tensors).changed(dynamic={"(b+c)*d": {}}).load(tmp_path)
    with raises("(b+)*d", "config.json", "too long"):
        layer._replace(tensors=tensors).changed(dynamic={"+:(b+)*d": {}}).load(tmp_path)


def test_a_layer_that_no_group_targets(tmp_path, rng):
    layer = compressed(rng)
    own, other = (x.settings["config_groups"]["g"] for x in (layer, compressed(rng, group=32)))
    groups = {"a": other | {"targets": ["x"]}, "b": own | {"targets": ["Conv1D"]}}
    assert_weight(layer.changed(config_groups=groups).load(tmp_path)["a.weight"], layer)
    groups["a"] = own | {"targets": ["x"], "input_activations": FP8_TOKENS}
    with raises("several fit", "a.weight_packed"):
        layer.changed(config_groups=groups).load(tmp_path)


@pytest.mark.parametrize("make", [gptq, awq, compressed, mxfp4, nvfp4, modelopt, gpt_oss])
def test_damaged_parts(tmp_path, rng, make):
    layer = make(rng)
    for name in set(layer.tensors) - {"a.input_scale", "a.up_bias"}:
        x, part = layer.tensors[name], name.removeprefix("a.")
        wrong = [np.stack([x, x, x]), x.astype(np.int16)]
        for replacement in wrong + [None] * (part not in ("g_idx", "weight_shape")):
            with raises("'a.", "model.safetensors"):
                layer.changed({part: replacement}).load(tmp_path)
    with raises("'a.", "join_scales=False"):
        layer._replace(settings={}).load(tmp_path)


def with_groups(layer, of):
    return layer._replace(settings=of.settings)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda rng: gptq(rng).changed(group_size=64), "(2, 32), not (4, 32)"),
        (lambda rng: gptq(rng).changed(group_size="128"), "group_size"),
        (lambda rng: gptq(rng, group=-1).changed(group_size=2**63), "group_size"),
        (lambda rng: gptq(rng, group=8), "group_size of 8"),
        (lambda rng: gptq(rng).changed(sym=True), "sym is true"),
        (lambda rng: gptq(rng, desc_act=True).changed({"g_idx": None}), "'a.g_idx'"),
        (lambda rng: gptq(rng).changed({"g_idx": np.zeros(K, np.int32)}), "equal size"),
        (lambda rng: gptq(rng).changed({"weight": np.zeros((N, K), F16)}), "also there packed"),
        (lambda rng: gptq(rng).changed(dynamic={"+:(": {}}), "valid pattern"),
        (lambda rng: with_groups(gptq(rng), awq(rng)), "a.scales"),
        (lambda rng: with_groups(awq(rng), gptq(rng)), "a.scales"),
        (lambda rng: with_groups(compressed(rng), compressed(rng, 8)), "weight_shape"),
        (lambda rng: with_groups(compressed(rng), mxfp4(rng)), "not uint8"),
        (lambda rng: with_groups(nvfp4(rng), mxfp4(rng)), "weight_scale"),
        (lambda rng: with_groups(compressed(rng, symmetric=False), compressed(rng)), "symmetric"),
        (lambda rng: with_groups(compressed(rng), compressed(rng, symmetric=False)), "zero_point"),
        (lambda rng: with_groups(compressed(rng, 8, packed=False), compressed(rng)), "4 bits"),
        (lambda rng: with_groups(compressed(rng, 8, packed=False), compressed(rng, 8)), "pack-"),
        (lambda rng: mxfp4(rng).changed({"weight_global_scale": scales(rng, 1)}), "global_scale"),
        (lambda rng: modelopt(rng).changed({"pre_quant_scale": scales(rng, K)}), "pre_quant"),
        (lambda rng: compressed(rng, 8, reordered=True), "8 bits with reordered groups"),
    ],
)
def test_contradictions(tmp_path, rng, make, message):
    with raises(message, str(tmp_path)):
        make(rng).load(tmp_path)


@pytest.mark.parametrize(("storage", "strategy"), [(INT8, "channel"), (E4M3, "tensor")])
def test_contradictions_at_eight_bits(tmp_path, rng, storage, strategy):
    settings = one_group("float-quantized", num_bits=8, type="float", strategy=strategy)
    tensors = {"a.weight": values(rng, 8, 8, dtype=storage), "a.weight_scale": scales(rng, 8, 1)}
    with raises("'a.weight'", "config.json"):
        load(tmp_path, tensors, {"quantization_config": settings})


@pytest.mark.parametrize(
    "name", ["awq", "gptq act-order", "int8", "int8 with unpacked zeros", "nvfp4", "gpt-oss"]
)
def test_onto_a_mesh(tmp_path, rng, name):
    layer = LAYERS[name](rng)
    sharding = on("y", "x")
    array = layer.load(tmp_path, shardings={layer.name: sharding})[layer.name]
    expected = mx.device_put(layer.load(tmp_path)[layer.name], sharding)
    jax.tree.map(assert_same_bits, array, expected)
    assert jax.tree.leaves(array.sharding) == jax.tree.leaves(expected.sharding)
    codes = jax.tree.leaves(array)[0]
    assert shard_shape(codes)[0] == codes.shape[0] // 4


@pytest.mark.interpreted
def test_an_unmodified_model_takes_8_bits_with_zero_points(tmp_path, rng):
    layer = compressed(rng, 8, symmetric=False)
    w, rows = layer.load(tmp_path)["a.weight"].astype(F32), np.int32([3, 30, 3])

    def model(w):
        return w[rows] @ w.T

    with launching("hopper"), mx.options(batch_invariant=True):
        y = jax.jit(mx.accelerate(model))(mx.from_arrays(mx.to_arrays(w)))
    assert_rows_close(y, model(layer.w))
    assert "with_zero_points" in jax.tree.leaves_with_path(w)[0][0][0].name


def test_memory_is_near_that_of_one_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(slabs, "_CODES", 1 << 15)
    size = 2048
    tensors = {
        "a.qweight": np.ones((size // 8, size), np.int32),
        "a.qzeros": np.ones((1, size // 8), np.int32),
        "a.scales": np.ones((1, size), F16),
    }
    load(tmp_path, tensors, {"quantization_config": {"quant_method": "gptq"}})
    tracemalloc.start()
    mx.load_safetensors(tmp_path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * tensors["a.qweight"].nbytes


def test_weight_only_arrays_that_format_1_stored(tmp_path, rng):
    checkpointer = pytest.importorskip("orbax.checkpoint").PyTreeCheckpointer()
    target = compressed(rng, 8, packed=False).load(tmp_path)["a.weight"]
    old = {"values": target.values, "scales": target.scales}
    checkpointer.save(tmp_path / "orbax", {"w": old})
    restored = mx.restore_format_1(
        lambda tree: checkpointer.restore(tmp_path / "orbax", tree), {"w": target}
    )
    assert restored["w"].recipe.weight_only
    jax.tree.map(assert_same_bits, restored["w"], target)


def test_progress(tmp_path, capsys):
    file = save(tmp_path / "a.safetensors", {"x": np.ones(250, np.float32)})
    mx.load_safetensors(file)
    assert not capsys.readouterr().err
    mx.load_safetensors(file, progress=True)
    assert "1.00k/1.00k" in capsys.readouterr().err
