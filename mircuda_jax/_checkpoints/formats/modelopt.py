"""ModelOpt's NVFP4: `weight` `[N, K / 2]`, `weight_scale` `[N, K / 16]` and `weight_scale_2`."""

from collections.abc import Container

import numpy as np

from mircuda_jax._checkpoints.bits import pack, unpack
from mircuda_jax._checkpoints.config import Section
from mircuda_jax._checkpoints.outgoing import Layout, Outgoing
from mircuda_jax._checkpoints.packed import STACK, PackedWeight, Parts
from mircuda_jax._checkpoints.schemes import group_size
from mircuda_jax._core.operands import block_count
from mircuda_jax._recipes import E2M1, E4M3


def read(parts: Parts) -> PackedWeight:
    *lead, count = parts.take_codes("", [np.uint8], STACK).shape
    group = group_size(parts.config.settings, parts.config.file, default=16)
    scales = parts.take("_scale", [E4M3], (*lead, block_count(2 * count, group)))
    return parts.weight(
        (*lead, 2 * count),
        E2M1,
        (1, group),
        unpack=lambda data, some: unpack(data[some]),
        scales=scales.read,
        tensor_scale=parts.take_tensor_scale("_scale_2", lead[:-1]),
    )


def obstacle(weight: Outgoing) -> str | None:
    is_nvfp4 = weight.recipe.storage == E2M1 and not weight.recipe.power_of_two_scales
    if is_nvfp4 and weight.block[1] == 16 and weight.shape[-1] % 2 == 0:
        return None
    return "it has only nvfp4"


def wrote(weight: Outgoing, names: Container[str]) -> bool:
    """Whether a weight came from here: no other layout gives nvfp4 an `input_scale`."""
    return not obstacle(weight) and weight.input_name("scale") in names


def layout(weights: list[Outgoing], plain_layers: list[str], names: Container[str]) -> Layout:
    has_inputs = all(wrote(weight, names) for weight in weights)
    algorithm = {"quant_algo": "NVFP4" if has_inputs else "W4A16_NVFP4", "group_size": 16}
    nvfp4 = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}
    group: Section = {"targets": ["Linear"], "weights": nvfp4}
    if has_inputs:
        group["input_activations"] = nvfp4
    settings = {"quant_method": "modelopt", "config_groups": {"group_0": group}}
    own = algorithm | {"kv_cache_quant_algo": None, "exclude_modules": plain_layers}
    files = {"hf_quant_config.json": {"quantization": own}}
    return Layout(settings | algorithm | {"ignore": plain_layers}, _tensors, files)


def _tensors(weight: Outgoing) -> dict[str, np.ndarray]:
    small = weight.small()
    return {
        weight.name: weight.packed(lambda codes: pack(codes, np.uint8)),
        f"{weight.name}_scale": small.scales,
        f"{weight.name}_scale_2": small.tensor_scale,
    }
