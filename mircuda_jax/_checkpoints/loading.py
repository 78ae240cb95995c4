"""Loads a checkpoint's tensors onto devices, each of which reads only its own part."""

import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np

from mircuda_jax._checkpoints.safetensors import Tensor, find_tensors
from mircuda_jax._checkpoints.scales import Scaling, pair_scales
from mircuda_jax._placement import replicate_uneven_axes
from mircuda_jax._quantized_array import QuantizedArray

Shape = tuple[int, ...]
Target: TypeAlias = jax.sharding.Sharding | jax.Device | jax.P | None
Shardings: TypeAlias = Target | Mapping[str, Target] | Callable[[str, Shape], Target]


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
        ValueError: if a file is damaged, a weight and its scale do not go together, or the
            checkpoint is quantized in another way.

    Example:
        >>> weights = mx.load_safetensors("Qwen3-8B-FP8")
        >>> y = mx.dot(x, weights["model.layers.0.mlp.up_proj.weight"].T)
    """
    path = Path(path).expanduser()
    tensors = find_tensors(path)
    scalings: dict[str, Scaling] = {}
    if join_scales:
        tensors, scalings = pair_scales(tensors, path if path.is_dir() else path.parent)
    targets = _targets(shardings, tensors)
    # Transfers are asynchronous: without the wait, copies would pile up on the host.
    return {
        name: jax.block_until_ready(_load(tensor, scalings.get(name), targets[name]))
        for name, tensor in tensors.items()
    }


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
    tensor: Tensor, scaling: Scaling | None, sharding: jax.sharding.Sharding | None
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
