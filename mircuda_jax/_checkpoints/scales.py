"""Which of a checkpoint's tensors are the scales of others, and which values each scale covers."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mircuda_jax._checkpoints.safetensors import Tensor, are_integers, parse_json
from mircuda_jax._core.operands import block_count
from mircuda_jax._recipes import E4M3, E5M2, INT8, Block

_DEFAULT_BLOCK = (128, 128)
_AS_STORED = "Pass join_scales=False to load the tensors as they are stored."


@dataclasses.dataclass(frozen=True)
class Scaling:
    """A weight's scale, its block, and its shape with an axis for each of the weight's."""

    tensor: Tensor
    block: Block
    shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class _Config:
    """Whether `config.json` says that the model is quantized, and in which blocks."""

    file: Path
    is_quantized: bool = False
    blocks: tuple[tuple[int, int], ...] = ()


def _read_config(file: Path) -> _Config:
    if not os.path.lexists(file):
        return _Config(file)

    def section(parent: dict[str, Any], key: str) -> dict[str, Any]:
        if not isinstance(parent.get(key), dict | None):
            raise ValueError(f"{key} in {file} must be an object, not {parent[key]!r}")
        return parent.get(key) or {}

    config = parse_json(file.read_bytes(), file)
    sections = [section(x, "quantization_config") for x in (config, section(config, "text_config"))]
    found: list[tuple[str, Any]]
    found = [("weight_block_size", x.get("weight_block_size")) for x in sections]
    for groups in (section(x, "config_groups") for x in sections):  # from compressed-tensors
        for weights in (section(section(groups, name), "weights") for name in groups):
            found.append(("block_structure", weights.get("block_structure")))
            if weights.get("strategy") == "group":
                found.append(("group_size", [1, weights.get("group_size")]))
    blocks = []
    for key, block in found:
        if are_integers(block, least=1) and len(block) == 2:
            blocks.append((block[0], block[1]))
        elif block is not None:
            raise ValueError(
                f"{key} in {file} gives the block {block!r}, not two positive integers"
            )
    return _Config(file, any(sections), tuple(dict.fromkeys(blocks)))


def pair_scales(
    tensors: dict[str, Tensor], folder: Path
) -> tuple[dict[str, Tensor], dict[str, Scaling]]:
    """The tensors that are not part of another, and the scaling of each quantized one."""
    config, remaining = _read_config(folder / "config.json"), dict(tensors)
    scalings: dict[str, Scaling] = {}
    for name, scale in tensors.items():
        if not name.endswith(("_scale", "_scale_inv")):
            continue
        weight = tensors.get(weight_name := name.rpartition("_scale")[0])
        # Stacked experts are not called `weight`, but `logit_scale` and `k_scale` scale no tensor.
        if not (_is_weight(weight_name) or (weight and _is_storage(weight))):
            continue
        if weight is None:
            raise ValueError(f"the scale {scale} has no weight {weight_name!r}. {_AS_STORED}")
        if weight.name in scalings:
            raise ValueError(f"{weight} has two scales, {scalings[weight.name].tensor} and {scale}")
        _check_plain_product(weight, scale, tensors)
        scalings[weight.name] = _scaling(weight, scale, config)
        del remaining[name]
        remaining.pop(f"{weight.name}_zero_point", None)
    for name, tensor in remaining.items():
        if name not in scalings and _needs_scale(tensor, config):
            raise ValueError(
                f"{tensor} is {tensor.dtype} and has no scale: {name + '_scale_inv'!r} or"
                f" {name + '_scale'!r} is missing. If it is in another shard, load the whole"
                f" folder. {_AS_STORED}"
            )
    return remaining, scalings


def _is_weight(name: str) -> bool:
    return name.rpartition(".")[2] == "weight"


def _is_storage(tensor: Tensor) -> bool:
    return tensor.dtype in (E4M3, E5M2, INT8)


def _needs_scale(tensor: Tensor, config: _Config) -> bool:
    is_fp8, is_weight = tensor.dtype.name.startswith("float8"), _is_weight(tensor.name)
    if is_fp8:
        return is_weight or (config.is_quantized and len(tensor.shape) >= 2)
    return tensor.dtype == INT8 and is_weight and config.is_quantized


def _check_plain_product(weight: Tensor, scale: Tensor, tensors: dict[str, Tensor]) -> None:
    """Raises `ValueError` unless the weight stands for its values times its scales, and no more."""
    if not _is_storage(weight) or len(weight.shape) < 2:
        raise ValueError(
            f"{weight} has the scale {scale.name!r}, so it must be a matrix of {E4M3}, {E5M2} or"
            f" {INT8}, not {weight.dtype} of shape {weight.shape}. {_AS_STORED}"
        )
    if not jax.dtypes.issubdtype(scale.dtype, np.floating):
        raise ValueError(f"the scale {scale} is {scale.dtype}, not floating-point. {_AS_STORED}")
    for suffix in "_zero_point", "_offset", "_g_idx", "_scale_2", "_global_scale":
        extra = tensors.get(weight.name + suffix)
        # Symmetric quantizers often save a zero point or an offset of zero.
        if extra and (suffix not in ("_zero_point", "_offset") or extra.read().astype(bool).any()):
            raise ValueError(
                f"{extra} changes what {weight.name!r} stands for, and a QuantizedArray is only"
                f" values times scales. {_AS_STORED}"
            )


def _scaling(weight: Tensor, scale: Tensor, config: _Config) -> Scaling:
    """Tells from a scale's shape which values each of its entries covers."""
    *stack, rows, depth = weight.shape
    shapes = {
        block: (*stack, block_count(rows, block[0]), block_count(depth, block[1]))
        for block in config.blocks or [_DEFAULT_BLOCK]
    }
    fitting = [block for block, shape in shapes.items() if shape == scale.shape]
    if len({(min(height, rows), min(width, depth)) for height, width in fitting}) > 1:
        raise ValueError(f"{config.file} gives several blocks that fit {scale}: {fitting}")
    is_inverse = scale.name.endswith("_inv")
    if fitting and (config.blocks or is_inverse):
        return Scaling(scale, fitting[0], scale.shape)

    per_matrix, per_channel = (*stack, 1, 1), (*stack, rows, 1)
    if scale.shape in ((), (1,)) and not (is_inverse and config.blocks):
        return Scaling(scale, (None, None), (1,) * len(weight.shape))
    if not is_inverse and scale.shape in (per_matrix, per_matrix[:-1], per_matrix[:-2]):
        return Scaling(scale, (None, None), per_matrix)
    if not is_inverse and scale.shape in (per_channel, per_channel[:-1]):
        return Scaling(scale, (1, None), per_channel)
    if fitting:
        return Scaling(scale, fitting[0], scale.shape)

    source = f"from {config.file}" if config.blocks else f"the default, as {config.file} gives none"
    expected = [f"{shape} for a block of {block} ({source})" for block, shape in shapes.items()]
    expected += [] if is_inverse else [f"{per_channel} per channel", "() per tensor"]
    raise ValueError(
        f"the scale {scale} has shape {scale.shape}, and a weight of shape {weight.shape} needs"
        f" {', or '.join(expected)}"
    )
