"""The safetensors format: the length of a header in 8 bytes, that header in JSON, then the data.

A large checkpoint has several such files, its shards, and usually an index that lists them.
"""

import collections
import dataclasses
import json
import math
import re
import reprlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

# The format's two 6-bit types are left out: it does not say how they are packed.
DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(np.bool_),
    **{f"{kind}{8 * n}": np.dtype(f"<{kind.lower()}{n}") for kind in "IU" for n in (1, 2, 4, 8)},
    "F4": np.dtype(jnp.float4_e2m1fn),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(jnp.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(jnp.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(jnp.float8_e8m0fnu),
    "BF16": np.dtype(jnp.bfloat16),
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
    "F64": np.dtype("<f8"),
    "C64": np.dtype("<c8"),
}

INDEX = "model.safetensors.index.json"
NOTE = "mircuda_jax:"  # with a tensor's name, a key of the metadata
_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # the format's own limit
_LFS_POINTER = b"version https://git-lfs"


@dataclasses.dataclass(frozen=True)
class Tensor:
    """Where a tensor lies in a file: from byte `start` up to byte `stop`."""

    name: str
    file: Path
    dtype: np.dtype
    shape: tuple[int, ...]
    start: int
    stop: int
    note: Any = None  # what `save_safetensors` wrote of it in the file's metadata

    def __str__(self) -> str:
        return f"{self.name!r} in {self.file}"

    def read(self, index: Any = ...) -> np.ndarray:
        """A copy of `tensor[index]`. The file is mapped, so the rest of it is not read.

        JAX's CPU backend may adopt the memory that it is given. A view would then change with the
        file, and crash the process if the file shrank.
        """
        return np.array(self.mapped()[index], order="C")

    def mapped(self) -> np.ndarray:
        if self.start == self.stop:
            return np.zeros(self.shape, self.dtype)
        if self.file.stat().st_size < self.stop:
            raise ValueError(f"{self.file} was truncated before {self.name!r} could be read")
        data: np.ndarray = np.memmap(self.file, np.uint8, "r", self.start, self.stop - self.start)
        if self.dtype == DTYPES["F4"]:  # two to a byte in the file, and one in NumPy
            data = np.stack([data & 15, data >> 4], axis=-1)
        return np.asarray(data).view(self.dtype).reshape(self.shape)


def find_tensors(path: Path) -> dict[str, Tensor]:
    """Those of a file, of a checkpoint's folder or of its index."""
    if not path.is_dir():
        return _read_index(path) if path.suffix == ".json" else _read_header(path)
    indexes = _files(path, "*.safetensors.index.json")
    if path / INDEX in indexes:
        return _read_index(path / INDEX)
    if len(indexes) > 1:
        names = ", ".join(index.name for index in indexes)
        raise ValueError(f"{path} has several indexes: pass the path of one of {names}")
    return _read_index(indexes[0]) if indexes else _read_shards(_unindexed_shards(path))


def _files(folder: Path, pattern: str) -> list[Path]:
    # macOS leaves a hidden `._name` beside each file that it copies.
    return sorted(file for file in folder.glob(pattern) if not file.name.startswith("."))


def _unindexed_shards(folder: Path) -> list[Path]:
    """One file or one numbered series. Adapters and other copies of a model often lie beside it."""
    series: dict[str, list[Path]] = {}
    for file in _files(folder, "*.safetensors"):
        series.setdefault(re.sub(r"\d+(?=(-of-\d+)?$)", "*", file.stem, count=1), []).append(file)
    if not series:
        raise FileNotFoundError(f"{folder} has no {INDEX} and no .safetensors files")
    models = ["model"] if "model" in series else [x for x in series if x.startswith("model-*")]
    if len(chosen := models or list(series)) > 1:
        listed = ", ".join(file.name for name in chosen for file in series[name])
        raise ValueError(f"{folder} has no index and several checkpoints: pass one of {listed}")
    files = series[chosen[0]]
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
    places = read_json(index).get("weight_map")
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
        for name, tensor in _read_header(file).items():
            if tensors.setdefault(name, tensor) is not tensor:
                raise ValueError(f"{name!r} is in both {tensors[name].file} and {file}")
    return tensors


def _read_header(file: Path) -> dict[str, Tensor]:
    """A file's tensors, once it is certain that they fill it exactly."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        beginning = stream.read(len(_LFS_POINTER))
        _reject_lfs_pointer(beginning, file)
        length = int.from_bytes(beginning[:_LENGTH_BYTES], "little")
        if length > _LONGEST_HEADER:
            raise ValueError(
                f"{file} is damaged or is not a safetensors file: it begins with {beginning!r},"
                f" which would mean a header of {length} bytes, over the limit of {_LONGEST_HEADER}"
            )
        data_start = _LENGTH_BYTES + length
        if size < data_start:
            raise ValueError(f"{file} is truncated: it ends inside its header, after {size} bytes")
        stream.seek(_LENGTH_BYTES)
        header = parse_json(stream.read(length), f"the header of {file}")
    metadata = header.pop("__metadata__", None)
    tensors = {name: _tensor(name, entry, file, data_start) for name, entry in header.items()}
    for name, tensor in tensors.items():
        if isinstance(metadata, dict) and NOTE + name in metadata:
            tensors[name] = dataclasses.replace(tensor, note=metadata[NOTE + name])
    _check_layout(tensors.values(), file, data_start, size)
    return tensors


def read_json(file: Path) -> dict[str, Any]:
    if (size := file.stat().st_size) > _LONGEST_HEADER:
        raise ValueError(f"{file} has {size} bytes, over the limit of {_LONGEST_HEADER} for JSON")
    return parse_json(file.read_bytes(), file)


def parse_json(text: bytes, source: str | Path) -> dict[str, Any]:
    """A JSON object in which no key is repeated. Errors name `source`."""
    _reject_lfs_pointer(text, source)
    try:
        parsed = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"{source} must be a JSON object, not {reprlib.repr(parsed)}")
    return parsed


def are_integers(value: Any, *, least: int) -> bool:
    """Whether a value from JSON is a list of integers, none of them under `least`."""
    return isinstance(value, list) and all(type(item) is int and item >= least for item in value)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    parsed = dict(pairs)
    if len(parsed) < len(pairs):
        [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"{key!r} appears twice")
    return parsed


def _reject_lfs_pointer(beginning: bytes, source: str | Path) -> None:
    if beginning.startswith(_LFS_POINTER):
        raise ValueError(f"{source} is only a Git LFS pointer: fetch the file with `git lfs pull`")


def _tensor(name: str, entry: Any, file: Path, data_start: int) -> Tensor:
    fields: Any = entry if isinstance(entry, dict) else {}
    code, shape, offsets = map(fields.get, ("dtype", "shape", "data_offsets"))
    has_offsets = are_integers(offsets, least=0) and len(offsets) == 2
    if not (isinstance(code, str) and are_integers(shape, least=0) and has_offsets):
        raise ValueError(
            f"{name!r} in {file} needs a dtype, a shape and two data_offsets, and its entry"
            f" is {reprlib.repr(entry)}"
        )
    start, stop = offsets
    if code not in DTYPES:
        raise ValueError(f"{name!r} in {file} has dtype {code!r}, not one of {', '.join(DTYPES)}")
    tensor = Tensor(name, file, DTYPES[code], tuple(shape), data_start + start, data_start + stop)
    if len(shape) > 64 or math.prod(filter(None, shape)) >= 2**60:
        raise ValueError(f"{tensor} has shape {reprlib.repr(shape)}, which no array can have")
    bits = math.prod(shape) * (4 if code == "F4" else 8 * tensor.dtype.itemsize)
    if bits != 8 * (stop - start):
        raise ValueError(
            f"{tensor} is {code} of shape {tensor.shape}, which takes {bits / 8:.15g} bytes, but"
            f" its data_offsets span {stop - start}"
        )
    return tensor


def _check_layout(tensors: Iterable[Tensor], file: Path, data_start: int, size: int) -> None:
    end, previous = data_start, None
    for tensor in sorted(tensors, key=lambda tensor: (tensor.start, tensor.stop)):
        if tensor.stop > size:
            raise ValueError(
                f"{file} is truncated or damaged: it has {size} bytes, and {tensor.name!r} ends"
                f" at byte {tensor.stop}"
            )
        if tensor.start < end:
            raise ValueError(f"{tensor} overlaps {previous!r}")
        if tensor.start > end:
            raise ValueError(f"{tensor} follows {tensor.start - end} bytes that no tensor owns")
        end, previous = tensor.stop, tensor.name
    if end < size:
        raise ValueError(f"{file} is damaged: it ends with {size - end} bytes that no tensor owns")
