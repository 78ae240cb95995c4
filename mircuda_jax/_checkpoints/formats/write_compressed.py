"""Writes compressed-tensors' layouts, with a group of named layers for each kind of weight."""

import json
from collections.abc import Container

import numpy as np

from mircuda_jax._checkpoints.bits import pack
from mircuda_jax._checkpoints.config import CT, Section
from mircuda_jax._checkpoints.outgoing import Layout, Outgoing
from mircuda_jax._checkpoints.packed import reciprocal
from mircuda_jax._checkpoints.schemes import STORAGE_OF, layer_of
from mircuda_jax._core.operands import activation_format
from mircuda_jax._recipes import E2M1, E4M3, INT4, INT8, Block

_TYPES = {storage: {"type": kind, "num_bits": bits} for (kind, bits), storage in STORAGE_OF.items()}
_NVFP4 = {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}


def obstacle(weight: Outgoing) -> str | None:
    recipe = weight.recipe
    if recipe.storage not in _TYPES:
        return f"no public layout has {recipe.storage}"
    if recipe.activation_block[0] != 1 and recipe.activation_block != (None, None):
        return f"no public layout scales activations in blocks of {recipe.activation_block}"
    if recipe.storage == E2M1 and weight.block[1] is None:
        return f"no public layout scales {E2M1} by whole rows"
    return None


def divides_exactly(weight: Outgoing) -> bool:
    """Whether its tensor scale, if it has one, survives being stored as its reciprocal."""
    scale = weight.tensor_scale()
    return scale is None or np.array_equal(reciprocal(reciprocal(scale)), scale, equal_nan=True)


def layout(weights: list[Outgoing], plain_layers: list[str], names: Container[str]) -> Layout:
    groups: dict[str, Section] = {}
    for weight in weights:
        group = _group(weight, names)
        targets = groups.setdefault(json.dumps(group), group | {"targets": []})["targets"]
        targets.append(layer_of(weight.name))
    formats = {group["format"] for group in groups.values()}
    settings = {
        "quant_method": CT,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{i}": group for i, group in enumerate(groups.values())},
        "ignore": plain_layers,
    }
    return Layout(settings, _tensors)


def _format(weight: Outgoing) -> str:
    recipe = weight.recipe
    if recipe.storage == E2M1:
        return "mxfp4-pack-quantized" if recipe.power_of_two_scales else "nvfp4-pack-quantized"
    if recipe.storage == E4M3:
        return "naive-quantized" if recipe.weight_only else "float-quantized"
    return "pack-quantized" if recipe.storage == INT4 or recipe.weight_only else "int-quantized"


def _group(weight: Outgoing, names: Container[str]) -> Section:
    recipe, format = weight.recipe, _format(weight)
    weights = _TYPES[np.dtype(recipe.storage)] | _strategy(weight)
    weights |= {"symmetric": not weight.has_zero_points, "dynamic": False}
    inputs = None if recipe.weight_only else _activations(weight, names)
    if format == "mxfp4-pack-quantized":
        weights["scale_dtype"] = "torch.uint8"
    if format == "nvfp4-pack-quantized":
        weights |= _NVFP4
        if weight.input_name("global_scale") in names:  # which other tools then expect
            inputs = weights | {"dynamic": "local"}
    return {"format": format, "weights": weights, "input_activations": inputs}


def _strategy(weight: Outgoing) -> Section:
    rows, depth = weight.block
    if depth is None and rows in (None, 1):
        return {"strategy": "channel" if rows else "tensor"}
    if rows == 1:
        return {"strategy": "group", "group_size": depth}
    block = [rows or weight.shape[-2], depth or weight.shape[-1]]
    return {"strategy": "block", "block_structure": block}


def _activations(weight: Outgoing, names: Container[str]) -> Section:
    format = activation_format(weight.recipe)
    is_static = format.rows is None and weight.input_name("scale") in names
    inputs = _TYPES[format.storage] | {"dynamic": not is_static}
    inputs["symmetric"] = not (is_static and weight.input_name("zero_point") in names)
    if format.depth is not None:
        return inputs | {"strategy": "group", "group_size": format.depth}
    return inputs | {"strategy": "token" if format.rows else "tensor"}


def _tensors(weight: Outgoing) -> dict[str, np.ndarray]:
    if weight.recipe.storage == E2M1:
        tensors = _floats(weight)
    elif weight.recipe.storage == INT4:
        tensors = _four_bit_integers(weight)
    else:
        tensors = _eight_bits(weight)
    # Bytes of e2m1 are padded only if K is odd.
    if _format(weight) == "pack-quantized" or ("_packed" in tensors and weight.shape[-1] % 2):
        tensors["_shape"] = np.array(weight.shape, np.int64)
    return {weight.name + suffix: x for suffix, x in tensors.items()}


def _floats(weight: Outgoing) -> dict[str, np.ndarray]:
    small = weight.small()
    tensors = {"_packed": weight.packed(lambda x: pack(x, np.uint8)), "_scale": small.scales}
    if small.tensor_scale is not None:
        tensors["_global_scale"] = reciprocal(small.tensor_scale)[..., None]
    return tensors


def _four_bit_integers(weight: Outgoing) -> dict[str, np.ndarray]:
    small = weight.small()
    tensors = {"_packed": weight.packed(lambda x: pack(x, np.int32)), "_scale": small.scales}
    if small.zero_points is not None:
        tensors["_zero_point"] = pack(small.zero_points.mT, np.int32).mT
    return tensors


def _eight_bits(weight: Outgoing) -> dict[str, np.ndarray]:
    values, scales = weight.values_and_scales()
    if weight.block == (None, None):
        scales = scales[..., 0]
    if weight.has_zero_points:
        return _with_zero_points(values, weight.block) | {"_scale": scales}
    if weight.recipe.storage == INT8 and weight.recipe.weight_only:
        return {"_packed": pack(values.view(np.uint8) ^ 128, np.int32, bits=8), "_scale": scales}
    return {"": values, "_scale": scales}


def _with_zero_points(centred: np.ndarray, block: Block) -> dict[str, np.ndarray]:
    """Any zero point will do that brings its block's codes between 0 and 255."""
    extents = {axis: block[axis] or centred.shape[axis] for axis in (-2, -1)}
    least = centred
    for axis, extent in extents.items():
        least = np.minimum.reduceat(least, range(0, centred.shape[axis], extent), axis)
    zeros = each = np.maximum(-least, 0)
    for axis, extent in extents.items():
        each = np.take(each, np.arange(centred.shape[axis]) // extent, axis)
    codes = pack((centred + each).astype(np.uint8), np.int32, bits=8)
    if block[0] == 1:
        return {"_packed": codes, "_zero_point": pack(zeros.astype(np.uint8).mT, np.int32, 8).mT}
    return {"_packed": codes, "_zero_point": (zeros - 128).astype(INT8)}
