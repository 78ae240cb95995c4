"""What the JSON files beside a checkpoint say about its quantization, and whether we know it."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mircuda_jax._checkpoints.safetensors import read_json

Section = dict[str, Any]

# Files that a method's own tools write, which are all that older checkpoints have.
OWN_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
CT = "compressed-tensors"
UNPACKED_FORMATS = "dense", "naive-quantized", "float-quantized", "int-quantized"
PACKED_FORMATS = "pack-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized"

# Each method that we read, and the values that its settings may have. Any of them may be absent.
_SCALED: dict[str, tuple[Any, ...]] = {
    "quant_algo": ("FP8",),
    "format": (*UNPACKED_FORMATS, "mixed-precision"),
    "num_bits": (4, 8),
    "type": ("int", "float"),
    "strategy": ("tensor", "channel", "group", "tensor_group", "block"),
    "bits": (),
    "sparsity_config": (),
    "transform_config": (),
}
_INTEGERS: dict[str, tuple[Any, ...]] = {"bits": (4,), "pack_dtype": ("int32",), "rotation": ()}
_KNOWN: dict[str | None, dict[str, tuple[Any, ...]]] = {
    None: _SCALED,
    "fp8": _SCALED,
    "fbgemm_fp8": _SCALED,
    CT: _SCALED | {"format": (*_SCALED["format"], *PACKED_FORMATS)},
    "modelopt": _SCALED | {"quant_algo": ("FP8", "NVFP4", "W4A16_NVFP4"), "pre_quant_scale": ()},
    "gptq": _INTEGERS | {"checkpoint_format": ("gptq", "gptq_v2"), "is_marlin_format": ()},
    "awq": _INTEGERS | {"version": ("gemm",), "checkpoint_format": ("gemm",)},
    "mxfp4": {},
}
_OTHER_NAMES = {"w_bit": "bits", "q_group_size": "group_size", "format": "checkpoint_format"}
# Two files must not differ in these.
_DECISIVE = (
    "quant_method",
    "bits",
    "group_size",
    "sym",
    "checkpoint_format",
    "version",
    "quant_algo",
)


@dataclasses.dataclass(frozen=True)
class Config:
    """The settings of all the files, merged, and the first file that has any."""

    file: Path
    settings: Section

    @property
    def method(self) -> Any:
        return self.settings.get("quant_method")

    def __str__(self) -> str:
        names = "quant_method", "quant_algo", "format"
        given = [f"{name} {self.settings[name]!r}" for name in names if self.settings.get(name)]
        return f"{self.file} ({', '.join(given)})" if given else str(self.file)

    @property
    def is_nvfp4(self) -> bool:
        return self.method == "modelopt" and "NVFP4" in str(self.settings.get("quant_algo"))


def read_config(folder: Path) -> Config:
    sections = list(_sections(folder))
    if not sections:
        return Config(folder / "config.json", {})
    named = [section["quant_method"] for _, section in sections if section.get("quant_method")]
    implied = [OWN_FILES[file.name] for file, _ in sections if file.name in OWN_FILES]
    if "config_groups" in sections[0][1] and "quant_algo" not in sections[0][1]:
        implied.append(CT)
    if "quant_algo" in sections[0][1]:
        implied.append("modelopt")
    method = _lower([*named, *implied, None][0])
    merged: dict[str, tuple[Any, Path]] = {}
    for file, section in sections:
        for key, value in _plainly(section, method, file).items():
            first, other = merged.setdefault(key, (value, file))
            if key in _DECISIVE and first != value:
                raise ValueError(f"{key} is {first!r} in {other}, but {value!r} in {file}")
    settings = {key: value for key, (value, _) in merged.items()}
    return Config(sections[0][0], settings | {"quant_method": method})


def unknown_quantization(config: Config) -> str | None:
    """Words for the first setting that we cannot follow, if there is one."""
    method = f"quant_method {config.method!r:.80}"
    if not isinstance(config.method, str | None) or config.method not in _KNOWN:
        return f"{method}, from {config.file}"
    if config.method == "awq" and not config.settings.get("zero_point", True):
        return f"{method} with zero_point false, from {config.file}"
    if config.method == "awq" and config.settings.get("backend") == "llm-awq":
        return f"{method} with backend 'llm-awq', from {config.file}"
    for part in _parts(config):
        for key, known in _KNOWN[config.method].items():
            value = part.get(key)
            is_dense = isinstance(value, dict) and value.get("format") == "dense"
            if value and value not in known and not is_dense:
                return f"{method} with {key} {value!r:.80}, from {config.file}"
    return None


def child(parent: Section, key: str, file: Path) -> Section:
    if not isinstance(parent.get(key), dict | None):
        raise ValueError(f"{key} in {file} must be an object, not {parent[key]!r:.80}")
    return parent.get(key) or {}


def children(config: Config, key: str) -> dict[str, Section]:
    """The objects in one of the settings, such as `config_groups`."""
    parent = child(config.settings, key, config.file)
    return {name: child(parent, name, config.file) for name in parent}


def with_quantization(folder: Path, settings: Section) -> Section:
    """The folder's `config.json`, with these settings in place of any that it has."""
    file = folder / "config.json"
    config = read_json(file) if os.path.lexists(file) else {}
    for model, key in _places(config, file):
        model.pop(key, None)
    return config | {"quantization_config": settings} if settings else config


def _places(config: Section, file: Path) -> Iterator[tuple[Section, str]]:
    for model in config, child(config, "text_config", file):
        for key in "quantization_config", "compression_config":
            yield model, key


def _sections(folder: Path) -> Iterator[tuple[Path, Section]]:
    if os.path.lexists(file := folder / "config.json"):
        for model, key in _places(read_json(file), file):
            if section := child(model, key, file):
                yield file, section
    for name in OWN_FILES:
        if os.path.lexists(file := folder / name):
            config = read_json(file)
            yield file, child(config, "quantization", file) or config


def _plainly(section: Section, method: Any, file: Path) -> Section:
    """The settings that are not null, under one name each and in one spelling."""
    plain: Section = {}
    for key, value in section.items():
        name = _OTHER_NAMES.get(key, key) if method in ("gptq", "awq") else key
        if name in ("quant_method", "checkpoint_format", "version"):
            value = _lower(value)
        if value is None:
            continue
        if name in plain and plain[name] != value:
            raise ValueError(f"{file} gives {name} as both {plain[name]!r} and {value!r}")
        plain[name] = value
    return plain


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _parts(config: Config) -> Iterator[Section]:
    """The settings, and those for some of the layers."""
    yield config.settings
    for group in children(config, "config_groups").values():
        yield from (group, child(group, "weights", config.file))
    if config.method == "gptq":
        overrides = child(config.settings, "dynamic", config.file).values()
        yield from (override for override in overrides if isinstance(override, dict))
