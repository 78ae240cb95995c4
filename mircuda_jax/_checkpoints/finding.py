"""Finds the packed weights among a checkpoint's tensors, and gives each to its format's reader."""

import functools
from collections.abc import Callable

from mircuda_jax._checkpoints.config import CT, Config
from mircuda_jax._checkpoints.formats import awq, gpt_oss, gptq, modelopt, read_compressed
from mircuda_jax._checkpoints.packed import PackedWeight, Parts
from mircuda_jax._checkpoints.safetensors import Tensor
from mircuda_jax._checkpoints.schemes import Schemes
from mircuda_jax._recipes import INT8

Reader = Callable[[Parts], PackedWeight]


def find_packed(
    tensors: dict[str, Tensor], config: Config, schemes: Schemes
) -> tuple[dict[str, Tensor], dict[str, PackedWeight]]:
    """The tensors that are no part of a packed weight, and those weights by name."""
    remaining, weights = dict(tensors), {}
    for tensor in tensors.values():
        name, stem, readers = _recognize(tensor, tensors, config, schemes)
        if not readers:
            continue
        weights[name], parts = _read_by_one(readers, stem, tensors, config)
        for part in parts.taken:
            remaining.pop(part.name, None)
        if name in remaining:
            raise ValueError(f"{tensors[name]} is also there packed, as {tensor.name!r}")
        parts.refuse_leftovers()
    return remaining, weights


def _recognize(
    tensor: Tensor, tensors: dict[str, Tensor], config: Config, schemes: Schemes
) -> tuple[str, str, list[Reader]]:
    """The name of the weight whose codes a tensor holds, its parts' stem, and ways to read them."""
    name, method = tensor.name, config.method
    if method in ("gptq", "awq") and name.rpartition(".")[2] == "qweight":
        stem = name.removesuffix("qweight")
        return stem + "weight", stem, [gptq.read if method == "gptq" else awq.read]
    if method == "mxfp4" and name.endswith("_blocks"):
        name = name.removesuffix("_blocks")
        return name, name, [gpt_oss.read]
    if method == CT and name.endswith("_packed"):
        name = name.removesuffix("_packed")
        read = read_compressed.read_packed
        return name, name, [functools.partial(read, scheme) for scheme in schemes.of(name)]
    is_weight = name.rpartition(".")[2] == "weight" or f"{name}_scale" in tensors
    if is_weight and config.is_nvfp4 and tensor.dtype.itemsize == 1:
        return name, name, [modelopt.read]
    found = schemes.of(name) if is_weight and tensor.dtype == INT8 else []
    if all(map(read_compressed.is_unpacked, found)):
        return name, name, [functools.partial(read_compressed.read_unpacked, x) for x in found]
    return name, name, []


def _read_by_one(
    readers: list[Reader], stem: str, tensors: dict[str, Tensor], config: Config
) -> tuple[PackedWeight, Parts]:
    """Where the configuration does not say which of its groups a layer is in, one must fit."""
    fitting, errors = {}, []
    for reader in readers:
        try:
            weight = reader(parts := Parts(stem, tensors, config))
            fitting[weight.recipe] = weight, parts
        except ValueError as error:
            errors.append(error)
    if not fitting:
        raise errors[0]
    if len(fitting) > 1:
        parts.contradict("no group targets its layer, and several fit it", parts.taken[0])
    return fitting.popitem()[1]
