"""A checkpoint is read if we know its quantization, and is otherwise refused."""

import jax
import numpy as np
import pytest
from support import INT8, assert_same_bits, dequantized, f64
from support.checkpoints import (
    S,
    W,
    blocks_of,
    groups_of,
    load,
    raises,
    save_json,
    scales,
    values,
)


def method(name, **settings):
    return {"quantization_config": {"quant_method": name, **settings}}


def compressed(**settings):
    return method("compressed-tensors", **settings)


@pytest.mark.parametrize(
    ("file", "config", "named"),
    [
        *(("config.json", method(name), name) for name in ("gptq", "awq", "mxfp4", "hqq", "new")),
        ("config.json", {"text_config": method("bitsandbytes")}, "bitsandbytes"),
        ("config.json", {"compression_config": {"format": "marlin-24"}}, "marlin-24"),
        ("config.json", {"quantization_config": {"bits": 4}}, "bits 4"),
        ("config.json", method("modelopt", quant_algo="W4A8_AWQ"), "W4A8_AWQ"),
        ("config.json", compressed(format="pack-quantized"), "pack-quantized"),
        ("config.json", compressed(config_groups={"a": {"format": "mxfp8-quantized"}}), "mxfp8"),
        ("config.json", groups_of({"num_bits": 3}), "num_bits 3"),
        ("config.json", compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        ("config.json", compressed(transform_config={"config_groups": {"R1": {}}}), "transform"),
        *(("config.json", method("gptq", bits=bits), f"bits {bits}") for bits in (2, 3, 8)),
        ("config.json", method("gptq", dynamic={"+:a": {"bits": 8}}), "bits 8"),
        ("config.json", method("gptq", checkpoint_format="marlin"), "marlin"),
        ("config.json", method("gptq", format="gptq_p"), "gptq_p"),
        ("config.json", method("gptq", is_marlin_format=True), "is_marlin_format"),
        ("config.json", method("gptq", pack_dtype="int16"), "int16"),
        ("config.json", method("awq", version="GEMV"), "gemv"),
        ("config.json", method("awq", zero_point=False), "zero_point"),
        ("quant_config.json", {"w_bit": 8}, "bits 8"),
        ("config.json", groups_of({"type": "codebook"}), "codebook"),
        ("quantize_config.json", {"bits": 4, "group_size": -1}, "gptq"),
        ("quant_config.json", {"w_bit": 4}, "awq"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}, "NVFP4"),
    ],
)
def test_an_unknown_method_is_refused_by_name(tmp_path, file, config, named):
    save_json(tmp_path / file, config)
    tensors = {"a.weight": W, "a.weight_scale": S}
    with raises(file, named, "'a.weight'", "join_scales=False"):
        load(tmp_path, tensors)
    jax.tree.map(assert_same_bits, load(tmp_path, tensors, join_scales=False), tensors)


@pytest.mark.parametrize(
    ("file", "config"),
    [
        ("config.json", method("fbgemm_fp8")),
        ("config.json", compressed(format="naive-quantized", sparsity_config={})),
        ("config.json", compressed(sparsity_config={"format": "dense"}, transform_config={})),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8"}}),
    ],
)
def test_methods_of_values_times_scales(tmp_path, rng, file, config):
    save_json(tmp_path / file, config)
    w, s = values(rng, 8, 16), scales(rng, 8, 1)
    q = load(tmp_path, {"a.weight": w, "a.weight_scale": s})["a.weight"]
    np.testing.assert_array_equal(dequantized(q), f64(w) * f64(s))


BYTES, WORDS = np.ones((4, 8), np.uint8), np.ones((4, 8), np.int32)


@pytest.mark.parametrize("prefix", ["a.", ""])
@pytest.mark.parametrize("config", [None, blocks_of(128, 128)])
@pytest.mark.parametrize(
    "tensors",
    [
        {"qweight": WORDS, "qzeros": WORDS, "scales": S},
        {"weight_packed": WORDS, "weight_scale": S},
        {"up_proj_blocks": BYTES, "up_proj_scales": BYTES},
        {"weight": BYTES, "weight.absmax": S, "weight.quant_state.bitsandbytes__nf4": BYTES[0]},
        {"weight": BYTES.astype(INT8), "SCB": S[0]},
        {"weight": BYTES.astype(INT8), "scale": S},
        {"weight": BYTES, "weight_scaler": S},
        {"weight": BYTES, "weight_scale": S},
        {"weight": WORDS.astype(np.uint32), "scales": S, "biases": S},
        {"weight._data": BYTES.astype(INT8), "weight._scale": S},
        {"weight": W, "weight_scale": S, "pre_quant_scale": S[0]},
        {"compressed": W, "bitmask": BYTES},
    ],
    ids=" ".join,
)
def test_codes_that_no_configuration_explains(tmp_path, tensors, config, prefix):
    tensors = {prefix + name: x for name, x in tensors.items()}
    with raises(repr(next(iter(tensors))), "join_scales=False"):
        load(tmp_path, tensors, config)


def test_integers_that_are_not_weights(tmp_path):
    tensors = {"a.index": WORDS, "a.logit_scale": S, "b.mask": BYTES, "image": BYTES, "scale": S}
    jax.tree.map(assert_same_bits, load(tmp_path, tensors), tensors)
