"""Loads a checkpoint's tensors onto devices, each of which reads only its own part."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np

from mircuda_jax._checkpoints import incoming
from mircuda_jax._checkpoints.config import read_config
from mircuda_jax._checkpoints.finding import find_packed
from mircuda_jax._checkpoints.formats import gptq
from mircuda_jax._checkpoints.incoming import Incoming, Reader
from mircuda_jax._checkpoints.patterns import refuse_slow
from mircuda_jax._checkpoints.progress import with_progress
from mircuda_jax._checkpoints.replacing import last_whole
from mircuda_jax._checkpoints.safetensors import find_tensors
from mircuda_jax._checkpoints.scales import pair_scales, refuse_unknown
from mircuda_jax._checkpoints.schemes import Schemes, layer_of
from mircuda_jax._placement import targets_of_leaves

Shape = tuple[int, ...]
Target: TypeAlias = jax.sharding.Sharding | jax.Device | jax.P | None
Shardings: TypeAlias = Target | Mapping[str, Target] | Callable[[str, Shape], Target]


def load_safetensors(
    path: str | os.PathLike[str],
    *,
    shardings: Shardings = None,
    join_scales: bool = True,
    progress: bool | None = None,
) -> dict[str, Any]:
    """Loads a checkpoint, one tensor at a time, so that it need not fit in the host's memory.

    The tensors of a quantized layer `X` become one `QuantizedArray` of shape `[N, K]`, under
    `X.weight`. It reads FP8, int8, GPTQ, AWQ, compressed-tensors, NVFP4 and gpt-oss's MXFP4.

    Args:
        path: a `.safetensors` file, a checkpoint's folder, or its index.
        shardings: a device, `Sharding` or `PartitionSpec` for every array, a mapping from names
            to those, or a function of `(name, shape)`. `None`, or a name that the mapping lacks,
            means the default device. Only the parts that this process's devices hold are read.
        join_scales: with `False`, every tensor is a plain array under its own name.
        progress: whether to show a bar; by default, in a terminal or a notebook.

    Returns:
        A `jax.Array` or a `QuantizedArray` for each name.

    Raises:
        FileNotFoundError: if the path or a shard is missing.
        ValueError: if a file is damaged, the tensors and the configuration do not go together, or
            the checkpoint is quantized in another way.

    Example:
        >>> weights = mx.load_safetensors("Qwen3-32B-AWQ")
        >>> y = mx.dot(x, weights["model.layers.0.mlp.up_proj.weight"].T)
    """
    arrays = find_arrays(Path(path).expanduser(), join_scales)
    targets = _targets(shardings, {name: x.abstract for name, x in arrays.items()})
    sizes = {name: _bytes_of(x.abstract) for name, x in arrays.items()}
    # Transfers are asynchronous: without the wait, copies would pile up on the host.
    return {
        name: jax.block_until_ready(_load(arrays[name], targets[name]))
        for name in with_progress(sizes, "Loading", progress)
    }


def find_arrays(path: Path, join_scales: bool = True) -> dict[str, Incoming]:
    """What a checkpoint holds, checked as far as can be without reading its weights."""
    path = last_whole(path)
    tensors = find_tensors(path)
    if not join_scales:
        return {name: incoming.plain(x) for name, x in tensors.items()}
    config = read_config(path if path.is_dir() else path.parent)
    refuse_unknown(config, tensors)
    schemes = Schemes(config)
    patterns = [*schemes.patterns, *dict(gptq.overrides(config))]
    refuse_slow(patterns, map(layer_of, tensors), config.file)
    tensors, packed = find_packed(tensors, config, schemes)
    tensors, scalings = pair_scales(tensors, config, schemes)
    arrays = {
        name: incoming.scaled(x, scalings[name]) if name in scalings else incoming.plain(x)
        for name, x in tensors.items()
    }
    return arrays | {name: incoming.packed(x) for name, x in packed.items()}


def _bytes_of(array: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(array))


def _targets(shardings: Any, arrays: dict[str, Any]) -> dict[str, list[Any]]:
    """The sharding of each array's leaves. All are checked first, as loading may take minutes."""
    if isinstance(shardings, Mapping):
        if unknown := [name for name in shardings if name not in arrays]:
            raise ValueError(f"shardings has names that are not among the arrays: {unknown[:5]}")
        targets = {name: shardings.get(name) for name in arrays}
    elif callable(shardings):
        targets = {name: shardings(name, x.shape) for name, x in arrays.items()}
    else:
        targets = dict.fromkeys(arrays, shardings)
    return {name: _for_each_leaf(targets[name], name, x) for name, x in arrays.items()}


def _for_each_leaf(target: Any, name: str, array: Any) -> list[jax.sharding.Sharding | None]:
    if isinstance(target, jax.Device):
        target = jax.sharding.make_single_device_sharding(target)
    if not isinstance(target, jax.sharding.Sharding | jax.P | None):
        raise TypeError(
            f"{name!r} needs a device, a Sharding, a PartitionSpec or None, not {target!r}"
        )
    if target is None:
        return [None] * len(jax.tree.leaves(array))
    try:
        if isinstance(target, jax.P):
            if jax.sharding.get_mesh().empty:
                raise ValueError("a PartitionSpec needs a mesh: call jax.set_mesh")
            target = jax.NamedSharding(jax.sharding.get_mesh(), target)
        if isinstance(target, jax.NamedSharding):
            target.check_compatible_aval(array.shape)
        target.shard_shape(array.shape)
        return jax.tree.leaves(targets_of_leaves(target, array))
    except ValueError as error:
        raise ValueError(f"cannot shard {name!r} of shape {array.shape}: {error}") from None


def _load(array: Incoming, shardings: list[jax.sharding.Sharding | None]) -> Any:
    leaves, structure = jax.tree.flatten(array.abstract)
    return jax.tree.unflatten(structure, map(_place, leaves, shardings, array.open()))


def _place(leaf: Any, sharding: jax.sharding.Sharding | None, read: Reader) -> jax.Array:
    if sharding is None:
        return jax.device_put(read((slice(None),) * leaf.ndim))
    # Devices that hold the same part share one copy of it. Slices hash only from Python 3.12.
    parts: dict[str, np.ndarray] = {}

    def read_once(index: Any) -> np.ndarray:
        if repr(index) not in parts:
            parts[repr(index)] = read(index)
        return parts[repr(index)]

    return jax.make_array_from_callback(leaf.shape, sharding, read_once)
