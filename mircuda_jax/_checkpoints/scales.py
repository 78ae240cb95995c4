"""Which of a checkpoint's tensors are the scales of others, and which values each scale covers."""

import dataclasses
import re
from typing import NoReturn

import jax
import numpy as np

from mircuda_jax._checkpoints.config import PACKED_FORMATS, Config, unknown_quantization
from mircuda_jax._checkpoints.packed import AS_STORED
from mircuda_jax._checkpoints.safetensors import Tensor
from mircuda_jax._checkpoints.schemes import Scheme, Schemes, parse_block
from mircuda_jax._core.operands import block_count
from mircuda_jax._recipes import E4M3, E5M2, INT8, STORAGES, Block, Recipe

_DEFAULT_BLOCK = (128, 128)
# Names that only packed, rotated or sparse weights have, and those of what decodes a weight.
_PACKED = re.compile(
    r"(^|\.)(q_?weight|qzeros|weight_packed|W_q|g_idx|absmax|SCB|quant_state|pre_quant_scale"
    r"|codebooks|trellis|(weight_)?bitmask)(\.|$)"
)
_DECODING = re.compile(r"(?<!logit_)(?<!input_)scale(?!_input)|zero|amax|absmax", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Scaling:
    """A weight's scale, its block, and its shape with an axis for each of the weight's."""

    tensor: Tensor
    block: Block
    shape: tuple[int, ...]
    recipe: Recipe | None = None


def refuse_unknown(config: Config, tensors: dict[str, Tensor]) -> None:
    if unknown := unknown_quantization(config):
        _refuse(config, _suspects(tensors), tensors, unknown)


def pair_scales(
    tensors: dict[str, Tensor], config: Config, schemes: Schemes
) -> tuple[dict[str, Tensor], dict[str, Scaling]]:
    """The tensors that are not part of another, and the scaling of each quantized one."""
    remaining = dict(tensors)
    if any(map(_PACKED.search, tensors)):
        _refuse(config, _suspects(tensors), tensors)
    scalings: dict[str, Scaling] = {}
    for name, scale in tensors.items():
        weight_name = re.sub(r"_scale(_inv)?$|(?<![^.])scale_(weight)$", r"\2", name)
        if weight_name == name:
            continue
        weight = tensors.get(weight_name)
        # Stacked experts are not called `weight`, but `logit_scale` and `k_scale` scale no tensor.
        if not (_is_weight(weight_name) or (weight and weight.dtype in STORAGES)):
            continue
        if weight is None:
            raise ValueError(f"the scale {scale} has no weight {weight_name!r}. {AS_STORED}")
        if weight.name in scalings:
            raise ValueError(f"{weight} has two scales, {scalings[weight.name].tensor} and {scale}")
        found = schemes.of(weight.name)
        _check_plain_product(weight, scale, tensors, found)
        scalings[weight.name] = _as_configured(weight, scale, config, found)
        del remaining[name]
        remaining.pop(f"{weight.name}_zero_point", None)
    for name, tensor in remaining.items():
        if name not in scalings and _needs_scale(tensor, config):
            raise ValueError(
                f"{tensor} is {tensor.dtype} and has no scale: {name + '_scale_inv'!r} or"
                f" {name + '_scale'!r} is missing. If it is in another shard, load the whole"
                f" folder. {AS_STORED}"
            )
    decoded = {_layer(name) for name in remaining if _DECODING.search(name.rpartition(".")[2])}
    unscaled = (name for name in remaining if name not in scalings and _is_coded(tensors[name]))
    if coded := [name for name in unscaled if _layer(name) in decoded]:
        _refuse(config, [name for name in remaining if _layer(name) == _layer(coded[0])], tensors)
    return remaining, scalings


def _suspects(tensors: dict[str, Tensor]) -> list[str]:
    coded = [name for name, x in tensors.items() if _is_coded(x)]
    return coded[:3] + list(filter(_PACKED.search, tensors))


def _refuse(
    config: Config, names: list[str], tensors: dict[str, Tensor], unknown: str | None = None
) -> NoReturn:
    names = list(dict.fromkeys(names or tensors))
    where = f", in {tensors[names[0]].file}" if names else ""
    method = unknown or f"a method that {config} does not explain"
    raise ValueError(
        f"cannot read a checkpoint quantized by {method}: its tensors include {names[:8]}{where}."
        f" {AS_STORED}"
    )


def _layer(name: str) -> str:
    """What a weight's name shares with those of its scales, whatever they are called."""
    return name.rpartition(".")[0] or re.sub(r"_?(blocks|weight|scale|zero).*", "", name)


def _is_coded(tensor: Tensor) -> bool:
    """Whether it may hold a weight's codes. Tables of indices have 64 bits, and masks are bool."""
    kind, size = tensor.dtype.kind, tensor.dtype.itemsize
    return len(tensor.shape) >= 2 and kind != "b" and (size == 1 or (kind in "iu" and size < 8))


def _is_weight(name: str) -> bool:
    return name.rpartition(".")[2] == "weight"


def _needs_scale(tensor: Tensor, config: Config) -> bool:
    is_fp8, is_weight = tensor.dtype.name.startswith("float8"), _is_weight(tensor.name)
    if is_fp8:
        return is_weight or (bool(config.settings) and len(tensor.shape) >= 2)
    return tensor.dtype == INT8 and is_weight and bool(config.settings)


def _check_plain_product(
    weight: Tensor, scale: Tensor, tensors: dict[str, Tensor], schemes: list[Scheme]
) -> None:
    """Raises `ValueError` unless the weight stands for its values times its scales, and no more."""
    if weight.dtype not in STORAGES or len(weight.shape) < 2:
        raise ValueError(
            f"{weight} has the scale {scale.name!r}, so it must be a matrix of {E4M3}, {E5M2} or"
            f" {INT8}, not {weight.dtype} of shape {weight.shape}. {AS_STORED}"
        )
    if len(weight.shape) > 2 and 0 in weight.shape[-2:]:  # each would get a scale, of any number
        raise ValueError(f"{weight} is a stack of empty matrices: {weight.shape}. {AS_STORED}")
    if not jax.dtypes.issubdtype(scale.dtype, np.floating):
        raise ValueError(f"the scale {scale} is {scale.dtype}, not floating-point. {AS_STORED}")
    is_asymmetric = schemes and all(scheme.is_symmetric is False for scheme in schemes)
    if is_asymmetric and (missing := f"{weight.name}_zero_point") not in tensors:
        raise ValueError(f"{weight} is not symmetric, and {missing!r} is missing. {AS_STORED}")
    for suffix in "_zero_point", "_offset", "_g_idx", "_scale_2", "_global_scale":
        extra = tensors.get(weight.name + suffix)
        # Symmetric quantizers often save a zero point or an offset of zero.
        if extra and (suffix not in ("_zero_point", "_offset") or extra.read().astype(bool).any()):
            raise ValueError(
                f"{extra} changes what {weight.name!r} stands for, and a QuantizedArray is only"
                f" values times scales. {AS_STORED}"
            )


def _as_configured(weight: Tensor, scale: Tensor, config: Config, schemes: list[Scheme]) -> Scaling:
    """The scaling, with the recipe of the group of compressed-tensors that the weight is in."""
    problem = (
        f"{weight} is {weight.dtype} with the scale {scale.name!r} of shape {scale.shape}, but"
    )
    is_packed = not schemes and config.settings.get("format") in PACKED_FORMATS
    if is_packed or config.method in ("gptq", "awq", "mxfp4"):
        raise ValueError(f"{problem} {config} calls for packed weights. {AS_STORED}")
    blocks = [x.block for x in schemes if x.block and None not in x.block]
    if (size := config.settings.get("weight_block_size")) is not None:
        blocks.append(parse_block(size, "weight_block_size", config.file))
    scaling = _scaling(weight, scale, config, blocks)
    if not schemes:
        return scaling

    def counts(block: Block) -> list[int]:
        return list(map(block_count, weight.shape[-2:], block))

    def recipe(scheme: Scheme) -> Recipe:
        block = (scheme.block or scaling.block)[::-1]
        return Recipe(weight.dtype, weight_block=block, **scheme.activations(weight.dtype))

    recipes = {
        recipe(x)
        for x in schemes
        if x.format not in PACKED_FORMATS
        and (x.storage is None or x.storage == weight.dtype)
        and counts(x.block or scaling.block) == counts(scaling.block)
    }
    if len(recipes) != 1:
        cause = "has several groups that fit it" if recipes else f"gives it {schemes[0]}"
        raise ValueError(f"{problem} {config.file} {cause}. {AS_STORED}")
    chosen = recipes.pop()
    return Scaling(scale, tuple(chosen.weight_block)[::-1], scaling.shape, chosen)


def _scaling(weight: Tensor, scale: Tensor, config: Config, blocks: list[Block]) -> Scaling:
    """Tells from a scale's shape which values each of its entries covers."""
    *stack, rows, depth = weight.shape
    shapes = {
        block: (*stack, block_count(rows, block[0]), block_count(depth, block[1]))
        for block in blocks or [_DEFAULT_BLOCK]
    }
    fitting = [block for block, shape in shapes.items() if shape == scale.shape]
    if (
        len({(min(height or rows, rows), min(width or depth, depth)) for height, width in fitting})
        > 1
    ):
        raise ValueError(f"{config.file} gives several blocks that fit {scale}: {fitting}")
    is_inverse = scale.name.endswith("_inv")
    if fitting and (blocks or is_inverse):
        return Scaling(scale, fitting[0], scale.shape)

    per_matrix, per_channel = (*stack, 1, 1), (*stack, rows, 1)
    if scale.shape in ((), (1,)) and not (is_inverse and blocks):
        return Scaling(scale, (None, None), (1,) * len(weight.shape))
    if not is_inverse and scale.shape in (per_matrix, per_matrix[:-1], per_matrix[:-2]):
        return Scaling(scale, (None, None), per_matrix)
    if not is_inverse and scale.shape in (per_channel, per_channel[:-1]):
        return Scaling(scale, (1, None), per_channel)
    if fitting:
        return Scaling(scale, fitting[0], scale.shape)

    source = f"from {config.file}" if blocks else f"the default, as {config.file} gives none"
    expected = [f"{shape} for a block of {block} ({source})" for block, shape in shapes.items()]
    expected += [] if is_inverse else [f"{per_channel} per channel", "() per tensor"]
    raise ValueError(
        f"the scale {scale} has shape {scale.shape}, and a weight of shape {weight.shape} needs"
        f" {', or '.join(expected)}"
    )
