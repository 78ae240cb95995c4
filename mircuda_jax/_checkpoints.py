"""Checkpoints: finding their shards, joining weights to their scales, and loading them."""

import dataclasses
import os
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np

from mircuda_jax._operands import block_count
from mircuda_jax._placement import replicate_uneven_axes
from mircuda_jax._quantized_array import QuantizedArray
from mircuda_jax._recipes import E4M3, E5M2, INT8, Block
from mircuda_jax._safetensors import Tensor, are_integers, parse_json, read_header

Shape = tuple[int, ...]
Target: TypeAlias = jax.sharding.Sharding | jax.Device | jax.P | None
Shardings: TypeAlias = Target | Mapping[str, Target] | Callable[[str, Shape], Target]

_INDEX = "model.safetensors.index.json"
_DEFAULT_BLOCK = (128, 128)
_AS_STORED = "Pass join_scales=False to load the tensors as they are stored."


@dataclasses.dataclass(frozen=True)
class _Scaling:
    """A weight's scale, its block, and its shape with an axis for each of the weight's."""

    tensor: Tensor
    block: Block
    shape: Shape


@dataclasses.dataclass(frozen=True)
class _Config:
    """Whether `config.json` says that the model is quantized, and in which blocks."""

    file: Path
    is_quantized: bool = False
    blocks: tuple[tuple[int, int], ...] = ()


def load_safetensors(
    path: str | os.PathLike[str], *, shardings: Shardings = None, join_scales: bool = True
) -> dict[str, Any]:
    """Loads a checkpoint, one tensor at a time, so that it need not fit in the host's memory.

    `X.weight` and its `X.weight_scale_inv` or `X.weight_scale` become one `QuantizedArray` under
    `X.weight`, in the shape that the file has. The block comes from `config.json`, else 128x128.

    Args:
        path: a `.safetensors` file, a checkpoint's folder, or its index.
        shardings: a device, `Sharding` or `PartitionSpec` for every array, a mapping from names
            to those, or a function of `(name, shape)`. `None`, or a name that the mapping lacks,
            means the default device. Only the parts that this process's devices hold are read.
        join_scales: with `False`, every tensor is a plain array under its own name.

    Returns:
        A `jax.Array` or a `QuantizedArray` for each name.

    Raises:
        FileNotFoundError: if the path or a shard is missing.
        ValueError: if a file is damaged, or a weight and its scale do not go together.

    Example:
        >>> weights = mx.load_safetensors("Qwen3-8B-FP8")
        >>> y = mx.dot(x, weights["model.layers.0.mlp.up_proj.weight"].T)
    """
    path = Path(path).expanduser()
    tensors = _find_tensors(path)
    scalings: dict[str, _Scaling] = {}
    if join_scales:
        config = _read_config((path if path.is_dir() else path.parent) / "config.json")
        tensors, scalings = _join_scales(tensors, config)
    targets = _targets(shardings, tensors)
    # Transfers are asynchronous: without the wait, copies would pile up on the host.
    return {
        name: jax.block_until_ready(_load(tensor, scalings.get(name), targets[name]))
        for name, tensor in tensors.items()
    }


def _find_tensors(path: Path) -> dict[str, Tensor]:
    if not path.is_dir():
        return _read_index(path) if path.suffix == ".json" else read_header(path)
    indexes = _files(path, "*.safetensors.index.json")
    if path / _INDEX in indexes:
        return _read_index(path / _INDEX)
    if len(indexes) > 1:
        names = ", ".join(index.name for index in indexes)
        raise ValueError(f"{path} has several indexes: pass the path of one of {names}")
    return _read_index(indexes[0]) if indexes else _read_shards(_unindexed_shards(path))


def _files(folder: Path, pattern: str) -> list[Path]:
    # macOS leaves a hidden `._name` beside each file that it copies.
    return sorted(file for file in folder.glob(pattern) if not file.name.startswith("."))


def _unindexed_shards(folder: Path) -> list[Path]:
    files = _files(folder, "*.safetensors")
    if not files:
        raise FileNotFoundError(f"{folder} has no {_INDEX} and no .safetensors files")
    names = {file.name for file in files}
    for file in files:
        if numbered := re.fullmatch(r"(.*-)(\d+)(-of-(\d+)\.safetensors)", file.name):
            stem, number, ending, count = numbered.groups()
            # Some count from 0, and then the last is either `count` or one less.
            from_zero = f"{stem}{0:0{len(number)}}{ending}" in names
            for i in range(1, int(count) + (not from_zero)):
                if (name := f"{stem}{i:0{len(number)}}{ending}") not in names:
                    raise FileNotFoundError(f"the shard {folder / name} is missing")
    return files


def _read_index(index: Path) -> dict[str, Tensor]:
    places = parse_json(index.read_bytes(), index).get("weight_map")
    if not (isinstance(places, dict) and places and all(type(x) is str for x in places.values())):
        raise ValueError(f"{index} needs a weight_map from the names of tensors to those of files")
    files = {shard: index.parent / shard for shard in sorted(set(places.values()))}
    for shard, file in files.items():
        # Only the name is checked: in Hugging Face's cache, every file is a link to elsewhere.
        if Path(shard).anchor or ".." in Path(shard).parts:
            raise ValueError(f"{index} names a shard outside its folder: {shard!r}")
        if not file.is_file():
            raise FileNotFoundError(f"the shard {file}, which {index.name} lists, is missing")
    tensors = _read_shards(sorted(set(files.values())))
    for name, shard in places.items():
        if name not in tensors or tensors[name].file != files[shard]:
            raise ValueError(f"{files[shard]} lacks {name!r}, which {index.name} says that it has")
    return tensors


def _read_shards(files: list[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for file in files:
        for name, tensor in read_header(file).items():
            if tensors.setdefault(name, tensor) is not tensor:
                raise ValueError(f"{name!r} is in both {tensors[name].file} and {file}")
    return tensors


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


def _join_scales(
    tensors: dict[str, Tensor], config: _Config
) -> tuple[dict[str, Tensor], dict[str, _Scaling]]:
    """The tensors that are not part of another, and the scaling of each quantized one."""
    remaining = dict(tensors)
    scalings: dict[str, _Scaling] = {}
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


def _scaling(weight: Tensor, scale: Tensor, config: _Config) -> _Scaling:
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
        return _Scaling(scale, fitting[0], scale.shape)

    per_matrix, per_channel = (*stack, 1, 1), (*stack, rows, 1)
    if scale.shape in ((), (1,)) and not (is_inverse and config.blocks):
        return _Scaling(scale, (None, None), (1,) * len(weight.shape))
    if not is_inverse and scale.shape in (per_matrix, per_matrix[:-1], per_matrix[:-2]):
        return _Scaling(scale, (None, None), per_matrix)
    if not is_inverse and scale.shape in (per_channel, per_channel[:-1]):
        return _Scaling(scale, (1, None), per_channel)
    if fitting:
        return _Scaling(scale, fitting[0], scale.shape)

    source = f"from {config.file}" if config.blocks else f"the default, as {config.file} gives none"
    expected = [f"{shape} for a block of {block} ({source})" for block, shape in shapes.items()]
    expected += [] if is_inverse else [f"{per_channel} per channel", "() per tensor"]
    raise ValueError(
        f"the scale {scale} has shape {scale.shape}, and a weight of shape {weight.shape} needs"
        f" {', or '.join(expected)}"
    )


def _targets(shardings: Any, tensors: dict[str, Tensor]) -> dict[str, jax.sharding.Sharding | None]:
    """Each tensor's sharding. They are all checked first, since loading may take minutes."""
    if isinstance(shardings, Mapping):
        if unknown := [name for name in shardings if name not in tensors]:
            raise ValueError(f"shardings has names that are not among the arrays: {unknown[:5]}")
        return {name: _as_sharding(shardings.get(name), x) for name, x in tensors.items()}
    if callable(shardings):
        return {name: _as_sharding(shardings(name, x.shape), x) for name, x in tensors.items()}
    return {name: _as_sharding(shardings, x) for name, x in tensors.items()}


def _as_sharding(target: Any, tensor: Tensor) -> jax.sharding.Sharding | None:
    if target is None:
        return None
    if isinstance(target, jax.Device):
        return jax.sharding.make_single_device_sharding(target)
    if not isinstance(target, jax.sharding.Sharding | jax.P):
        raise TypeError(
            f"{tensor.name!r} needs a device, a Sharding, a PartitionSpec or None, not {target!r}"
        )
    try:
        if isinstance(target, jax.P):
            if jax.sharding.get_mesh().empty:
                raise ValueError("a PartitionSpec needs a mesh: call jax.set_mesh")
            target = jax.NamedSharding(jax.sharding.get_mesh(), target)
        if isinstance(target, jax.NamedSharding):
            target.check_compatible_aval(tensor.shape)
        target.shard_shape(tensor.shape)
    except ValueError as error:
        raise ValueError(f"cannot shard {tensor.name!r} of shape {tensor.shape}: {error}") from None
    return target


def _load(
    tensor: Tensor, scaling: _Scaling | None, sharding: jax.sharding.Sharding | None
) -> jax.Array | QuantizedArray:
    values = _place(tensor.shape, sharding, lambda index: _narrow(tensor.read(index), tensor))
    if scaling is None:
        return values
    # Each matrix of a stack gets scales of its own, so that the stack can be indexed.
    shape = (*tensor.shape[:-2], *scaling.shape[-2:])
    scales = np.broadcast_to(scaling.tensor.read().reshape(scaling.shape), shape)
    sharding = replicate_uneven_axes(sharding, shape)
    placed = _place(shape, sharding, lambda index: scales[index].astype(np.float32))
    return QuantizedArray(values, placed, scaling.block)


def _place(
    shape: Shape, sharding: jax.sharding.Sharding | None, read: Callable[[Any], np.ndarray]
) -> jax.Array:
    if sharding is None:
        return jax.device_put(read(...))
    # Devices that hold the same part share one copy of it. Slices hash only from Python 3.12.
    parts: dict[str, np.ndarray] = {}

    def read_once(index: Any) -> np.ndarray:
        if repr(index) not in parts:
            parts[repr(index)] = read(index)
        return parts[repr(index)]

    return jax.make_array_from_callback(shape, sharding, read_once)


def _narrow(data: np.ndarray, tensor: Tensor) -> np.ndarray:
    """Cuts 64 bits to 32 where JAX would, but never changes a value in silence."""
    dtype = jax.dtypes.canonicalize_dtype(data.dtype)
    if dtype == data.dtype:
        return data
    with np.errstate(over="ignore"):
        narrow = data.astype(dtype)
    if not np.array_equal(narrow, data, equal_nan=True):
        advice = "Set jax_enable_x64 to load it exactly."
        if dtype.kind != "f" or (np.isinf(narrow) != np.isinf(data)).any():
            raise ValueError(f"{tensor} has values that do not fit in {dtype}. {advice}")
        warnings.warn(f"{tensor} was rounded from {data.dtype} to {dtype}. {advice}", stacklevel=1)
    return narrow
