"""Damages small checkpoints at random and loads them. It limits the process that it runs in."""

import faulthandler
import json
import math
import random
import resource
import signal
import sys
import traceback
import warnings
from pathlib import Path

import jax
import numpy as np

import mircuda_jax as mx
from support.checkpoints import CODES, S, W, blocks_of, entry, file_bytes
from support.packed_checkpoints import LAYERS, Layer

MEMORY, SECONDS = 1 << 30, 20  # beyond what the process has at first; and of CPU for one load
NUMBERS = [-1, 0, 1, 2, 3, 4, 8, 16, 48, 128, 2**31, 2**40, 2**63, 10**30, 0.5, 4.0, math.nan]
WORDS = """gptq awq fp8 mxfp4 modelopt compressed-tensors NVFP4 FP8 gptq_v2 int float group channel
    tensor block token pack-quantized int-quantized nvfp4-pack-quantized mixed-precision 0x0 2x2
    re:.* re:( re:a{99999999999} int8 float32 float4_e2m1fn object""".split()  # noqa: SIM905
VALUES = [*NUMBERS, *WORDS, None, True, False, "", "\0", "\ud800", [], {}, [[]], {"a": {}}]
KEYS = """quant_method format group_size strategy block_structure weight_block_size dynamic sym
    symmetric actorder targets input_activations num_bits type config_groups""".split()  # noqa: SIM905
SUFFIXES = "", "_scale", "_scale_inv", "_zero_point", "_g_idx", "_shape", "_packed", "_global_scale"
NOTE = {"dtype": "float32", "is_transposed": True, "has_recipe": True, "gradient_storage": None}
INDEX, FILE = "model.safetensors.index.json", "model.safetensors"


def whole_layers():
    rng, fp8 = np.random.default_rng(0), blocks_of(128, 128)["quantization_config"]
    stack = {"a.weight": np.stack([W, W]), "a.weight_scale": S[0, :1]}
    scaled = [({"a.weight": W, "a.weight_scale_inv": S}, fp8), (stack, {})]
    return [make(rng) for make in LAYERS.values()] + 3 * [Layer(*x, None) for x in scaled]


def damage_json(draw, tree):
    """Changes, drops or adds one entry at any depth."""

    def places(x):
        keys = x if isinstance(x, dict) else range(len(x)) if isinstance(x, list) else ()
        return [place for key in keys for place in [(x, key), *places(x[key])]]

    parent, key = draw.choice(places(tree) or [(tree, "a")])
    choices = NUMBERS if isinstance(parent, list) and draw.random() < 0.8 else VALUES
    pair = [draw.choice(NUMBERS), draw.choice(NUMBERS)]
    value, how = json.loads(json.dumps(draw.choice([*choices, pair]))), draw.random()
    if how < 0.15 and tree:
        del parent[key]
    else:
        parent[draw.choice(KEYS) if how < 0.4 and isinstance(parent, dict) else key] = value


def damage_tensors(draw, tensors):
    """The file stays well formed, so that the readers of formats see this."""
    name = draw.choice(sorted(tensors))
    x, how = tensors[name], draw.randrange(7)
    if how == 0 and len(tensors) > 1:
        del tensors[name]
    elif how == 1:
        tensors["a.weight" + draw.choice(SUFFIXES)] = x
    elif how == 2:
        tensors[name] = np.zeros(x.shape, draw.choice(list(CODES)))
    elif how == 3:
        tensors[name] = np.frombuffer(draw.randbytes(x.nbytes), x.dtype).reshape(x.shape)
    elif how == 4:
        tensors[name] = draw.choice([x.T, x[None], x[..., None], x.ravel(), x.ravel()[:1]])
    elif how == 5:  # with no bytes, it can claim any size
        shape = [*[1] * draw.randrange(2), *x.shape, 1][: draw.randint(2, 4)]
        shape[draw.randrange(len(shape))] = draw.choice([1, 2**28, 2**33])
        shape[draw.randrange(len(shape))] = 0
        tensors[name] = np.zeros(shape, x.dtype)
    elif x.ndim:
        tensors[name] = x[..., : draw.randrange(x.shape[-1] + 1)]


def damage_bytes(draw, data):
    place = draw.randrange(min(len(data), draw.choice([8, 400, len(data)])))
    tail = draw.choice([b"", data[place:], data[place + 1 :], data[place + 1 :]])
    return data[:place] + draw.randbytes(draw.randrange(2)) + tail


def damaged_files(draw, layer):
    parts = ["tensors", "config", "header", "note", "index", "bytes"]
    harms = draw.choices(parts, [5, 6, 1, 2, 1, 1], k=draw.choice([1, 1, 2, 3]))
    tensors, header, data = dict(layer.tensors), {}, b""
    for _ in range(harms.count("tensors")):
        damage_tensors(draw, tensors)
    for name, x in tensors.items():
        header[name] = entry(len(data), len(data) + x.nbytes, list(x.shape), CODES[x.dtype.name])
        data += x.tobytes()
    config = json.loads(json.dumps({"quantization_config": layer.settings}))
    index, note = {"weight_map": dict.fromkeys(tensors, FILE)}, dict(NOTE)
    trees = {"config": config, "header": header, "index": index, "note": note}
    for harm in filter(trees.__contains__, harms):
        damage_json(draw, trees[harm])
    if "note" in harms:
        header["__metadata__"] = {f"mircuda_jax:{name}": json.dumps(note) for name in tensors}
    files = {FILE: file_bytes(header, data)}
    files |= {"config.json": json.dumps(config).encode(), INDEX: json.dumps(index).encode()}
    if "bytes" in harms:
        name = draw.choice(sorted(files))
        files[name] = damage_bytes(draw, files[name])
    return files


def is_loaded(folder):
    """A refusal must name a file. What loads must be fit to use."""
    try:
        arrays = mx.load_safetensors(folder, progress=False)
    except (ValueError, FileNotFoundError) as error:
        assert str(folder) in str(error)
        return False
    for x in arrays.values():
        if isinstance(x, mx.QuantizedArray):
            assert _dequantize.eval_shape(x).shape == x.shape
    return True


_dequantize = jax.jit(lambda x: x.dequantize())


def try_damaged(folder, seeds):
    """How many checkpoints loaded, and how many were refused. Anything else ends the process."""
    folder, layers, outcomes, faults = Path(folder), whole_layers(), [], {}
    jax.device_put(0).block_until_ready()
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + MEMORY, used + MEMORY))
    faulthandler.register(signal.SIGPROF, chain=True)
    warnings.simplefilter("ignore")
    for seed in seeds:
        draw = random.Random(seed)
        for name, content in damaged_files(draw, draw.choice(layers)).items():
            (folder / name).write_bytes(content)
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        try:
            outcomes.append(is_loaded(folder))
        except Exception as error:
            cause = error.__context__ or error
            place = str(traceback.extract_tb(cause.__traceback__)[-1])
            faults.setdefault(
                place, f"seed {seed}: {''.join(traceback.format_exception(cause, limit=-4))}"
            )
    if faults:
        sys.exit("\n".join(faults.values()))
    return outcomes.count(True), outcomes.count(False)
