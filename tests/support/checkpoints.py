"""Writes small safetensors checkpoints, and loads them."""

import json
import re

import numpy as np
import pytest

import mircuda_jax as mx
from support import E4M3

CODES = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}
W, S = np.ones((200, 300), E4M3), np.ones((2, 3), np.float32)


def file_bytes(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(start, stop, shape=(1,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


def save(file, tensors):
    """Without padding, so that most tensors are not aligned."""
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, x in tensors.items():
        header[name] = entry(len(data), len(data) + x.nbytes, x.shape, CODES[x.dtype.name])
        data += x.tobytes()
    file.write_bytes(file_bytes(header, data))
    return file


def save_json(file, content):
    file.write_text(json.dumps(content))


def values(rng, *shape, dtype=E4M3):
    return rng.uniform(-100, 100, shape).astype(dtype)


def scales(rng, *shape, dtype=np.float32):
    return np.asarray(rng.uniform(0.01, 0.1, shape)).astype(dtype)


def blocks_of(*block):
    return {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}


def groups_of(*schemes):
    groups = {f"group_{i}": {"weights": weights} for i, weights in enumerate(schemes)}
    return {"quantization_config": {"config_groups": groups}}


def load(folder, tensors, config=None, **keywords):
    if config is not None:
        save_json(folder / "config.json", config)
    return mx.load_safetensors(save(folder / "model.safetensors", tensors), **keywords)


def raises(*parts, error=ValueError):
    """An error whose message has all of the parts."""
    return pytest.raises(error, match="(?s)" + "".join(f"(?=.*{re.escape(x)})" for x in parts))
