"""Saves a dict of arrays as a checkpoint, in the one public layout that holds them all."""

import json
import operator
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mircuda_jax._checkpoints.bits import pack
from mircuda_jax._checkpoints.config import Section, with_quantization
from mircuda_jax._checkpoints.formats import fp8, gpt_oss, gptq, modelopt, write_compressed
from mircuda_jax._checkpoints.loading import find_arrays
from mircuda_jax._checkpoints.outgoing import Layout, Outgoing, as_outgoing, to_host
from mircuda_jax._checkpoints.progress import with_progress
from mircuda_jax._checkpoints.replacing import last_whole, replacing
from mircuda_jax._checkpoints.safetensors import DTYPES, INDEX, NOTE
from mircuda_jax._checkpoints.schemes import layer_of
from mircuda_jax._quantized_array import is_quantized
from mircuda_jax._recipes import E2M1

# A tensor's name, its values, and any note on it.
Entry = tuple[str, np.ndarray, str | None]


def save_safetensors(
    folder: str | os.PathLike[str],
    weights: Mapping[str, Any],
    *,
    max_shard_bytes: int = 5 << 30,
    progress: bool | None = None,
) -> None:
    """Writes a checkpoint that other tools read, and that loads again bit for bit.

    It replaces the folder's `model*.safetensors` and the `quantization_config` in its
    `config.json`. If anything fails, the earlier checkpoint stays whole.

    Args:
        folder: where to write; it is made if need be.
        weights: a plain or quantized array for each name, as `load_safetensors` returns them.
        max_shard_bytes: the most bytes of tensors in one file, and so in the host's memory. A
            larger tensor gets a file to itself.
        progress: whether to show a bar; by default, in a terminal or a notebook.

    Raises:
        ValueError: if no public layout holds a weight, or no one layout holds them all.

    Example:
        >>> weights = mx.load_safetensors("Qwen3-8B")
        >>> name = "model.layers.0.mlp.up_proj.weight"
        >>> weights[name] = mx.quantize_weight(weights[name].T, "int4").T
        >>> mx.save_safetensors("Qwen3-8B-int4", weights)
    """
    folder = Path(folder).expanduser()
    if folder.is_file() or (folder.suffix == ".safetensors" and not folder.is_dir()):
        raise NotADirectoryError(
            f"save_safetensors writes a folder of files, not the file {folder}"
        )
    if operator.index(max_shard_bytes) < 1:
        raise ValueError(f"max_shard_bytes must be positive, not {max_shard_bytes}")
    _check_arrays(weights)
    quantized = {name: as_outgoing(name, x) for name, x in weights.items() if is_quantized(x)}
    layout = _choose_layout(list(quantized.values()), weights)
    config = with_quantization(last_whole(folder), layout.settings)
    with replacing(folder) as new:
        entries = _entries(weights, quantized, layout, progress)
        _write_shards(new, entries, max_shard_bytes, _has_other_index(folder))
        for name, content in {"config.json": config, **layout.files}.items():
            _write_json(new / name, content)
        _check_readable(new, weights, folder)


def _check_arrays(weights: Mapping[str, Any]) -> None:
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must map names to arrays, and is a {type(weights).__name__}")
    if not weights:
        raise ValueError("there are no weights to save")
    for name, x in weights.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise TypeError(f"{name!r} cannot be the name of a tensor")
        for leaf in jax.tree.leaves(x) if is_quantized(x) else [x]:
            is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
            if not is_array or isinstance(leaf, jax.core.Tracer):
                raise TypeError(f"{name!r} must be a concrete array, not {type(leaf).__name__}")
            if leaf.dtype not in DTYPES.values():
                raise TypeError(f"{name!r} is {leaf.dtype}, which safetensors does not have")
            if leaf.dtype == E2M1 and (not leaf.ndim or leaf.shape[-1] % 2):
                raise ValueError(f"{name!r} is {E2M1}, so its last axis must have an even size")
            if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
                raise ValueError(
                    f"{name!r} lies partly in other processes: gather it, and save from one"
                )


def _choose_layout(weights: list[Outgoing], everything: Mapping[str, Any]) -> Layout:
    if not weights:
        return Layout({}, lambda weight: {})
    plain = [
        layer_of(name)
        for name, x in everything.items()
        if name.endswith(".weight") and x.ndim >= 2 and not is_quantized(x)
    ]
    # A head that is tied to the embedding has no tensor, but other tools would look for its codes.
    plain += [] if "lm_head.weight" in everything else ["lm_head"]
    if reordered := next((x for x in weights if x.has_order), None):
        _require(
            weights, gptq.obstacle, f"only GPTQ holds the act-order of {reordered.name!r}, and "
        )
        return gptq.layout(weights, plain)
    if inexact := next((x for x in weights if not write_compressed.divides_exactly(x)), None):
        need = f"only ModelOpt holds the tensor scale of {inexact.name!r}, and "
        _require(weights, modelopt.obstacle, need)
    if inexact or all(modelopt.wrote(x, everything) for x in weights):
        return modelopt.layout(weights, plain, everything)
    if all(map(gpt_oss.holds, weights)):
        return gpt_oss.layout(plain)
    if fp8.holds(weights):
        return fp8.layout(weights, plain)
    _require(weights, write_compressed.obstacle)
    return write_compressed.layout(weights, plain, everything)


def _require(
    weights: list[Outgoing], obstacle: Callable[[Outgoing], str | None], need: str = ""
) -> None:
    for weight in weights:
        if cause := obstacle(weight):
            raise ValueError(
                f"cannot save {weight.name!r}, which is {weight.array!r}: {need}{cause}"
            )


def _entries(
    weights: Mapping[str, Any],
    quantized: dict[str, Outgoing],
    layout: Layout,
    progress: bool | None,
) -> Iterator[Entry]:
    for name in with_progress({name: x.nbytes for name, x in weights.items()}, "Saving", progress):
        if name not in quantized:
            yield name, to_host(weights[name]), None
            continue
        for i, (part, x) in enumerate(layout.tensors(quantized[name]).items()):
            if part != name and part in weights:
                raise ValueError(f"cannot save {part!r}: a part of {name!r} needs that name")
            yield part, x, None if i else str(quantized[name].note)


def _write_shards(folder: Path, entries: Iterator[Entry], limit: int, needs_index: bool) -> None:
    shards: list[list[str]] = []
    waiting: list[Entry] = []
    size = total = 0
    for entry in entries:
        if waiting and size + entry[1].nbytes > limit:
            shards.append(_write_file(folder / str(len(shards)), waiting))
            waiting, size = [], 0
        waiting.append(entry)
        size, total = size + entry[1].nbytes, total + entry[1].nbytes
    shards.append(_write_file(folder / str(len(shards)), waiting))

    places: dict[str, str] = {}
    for i, names in enumerate(shards):
        number = f"-{i + 1:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        file = (folder / str(i)).rename(folder / f"model{number}.safetensors")
        places |= dict.fromkeys(names, file.name)
    if len(shards) > 1 or needs_index:
        _write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": places})


def _write_file(file: Path, entries: list[Entry]) -> list[str]:
    """Returns the tensors' names."""
    import safetensors

    # The library takes addresses, so these must be contiguous and must outlive the call.
    arrays = {name: _as_in_a_file(x) for name, x, _ in entries}
    specs = {
        name: safetensors.TensorSpec(
            dtype=dtype, shape=x.shape, data_ptr=x.ctypes.data, data_len=x.nbytes
        )
        for name, (dtype, x) in arrays.items()
    }
    notes = {NOTE + name: note for name, _, note in entries if note}
    try:
        safetensors.serialize_file(specs, file, {"format": "pt", **notes})
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write {file}: {error}") from None
    file.chmod(file.parent.stat().st_mode & 0o666)  # the library ignores the umask
    return list(arrays)


def _as_in_a_file(x: np.ndarray) -> tuple[str, np.ndarray]:
    if x.dtype == E2M1:
        return "float4_e2m1fn_x2", pack(x.view(np.uint8), np.uint8)
    return x.dtype.name, np.asarray(x, order="C")


def _write_json(file: Path, content: Section) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n")


def _has_other_index(folder: Path) -> bool:
    """Readers would follow it, unless there is one of ours."""
    return any(file.name != INDEX for file in folder.glob("*.safetensors.index.json"))


def _check_readable(new: Path, weights: Mapping[str, Any], folder: Path) -> None:
    """Plain tensors may have names or types that make them look like parts of quantized ones."""
    problem = f"cannot save to {folder}, as the weights would not load as they are"
    try:
        found = {name: x.abstract for name, x in find_arrays(new).items()}
    except ValueError as error:
        raise ValueError(f"{problem}: {str(error).replace(str(new), str(folder))}") from None
    for name, x in weights.items():
        if name not in found or is_quantized(found[name]) != is_quantized(x):
            raise ValueError(f"{problem}: {name!r} would be taken for a part of a quantized weight")
