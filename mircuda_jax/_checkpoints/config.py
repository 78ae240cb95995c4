"""What the JSON files beside a checkpoint say about its quantization."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mircuda_jax._checkpoints.safetensors import are_integers, parse_json

Section = dict[str, Any]

_OWN_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
# The settings under which a weight is its values times its scales. Any of them may be absent.
_KNOWN: dict[str, tuple[Any, ...]] = {
    "quant_method": ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt"),
    "quant_algo": ("FP8",),
    "format": ("dense", "naive-quantized", "float-quantized", "int-quantized", "mixed-precision"),
    "num_bits": (4, 8),
    "bits": (),
    "sparsity_config": (),
    "transform_config": (),
}


@dataclasses.dataclass(frozen=True)
class Config:
    """`unknown` describes the first quantization that we cannot read, if there is one."""

    file: Path
    is_quantized: bool
    blocks: tuple[tuple[int, int], ...]
    unknown: str | None


def read_config(folder: Path) -> Config:
    sections = [(file, section) for file, section in _sections(folder) if section]
    unknown = next((words for file, section in sections for words in _unknown(section, file)), None)
    blocks = [] if unknown else [x for file, section in sections for x in _blocks(section, file)]
    return Config(folder / "config.json", bool(sections), tuple(dict.fromkeys(blocks)), unknown)


def _sections(folder: Path) -> Iterator[tuple[Path, Section]]:
    if os.path.lexists(file := folder / "config.json"):
        config = parse_json(file.read_bytes(), file)
        for model in config, _child(config, "text_config", file):
            for key in "quantization_config", "compression_config":
                yield file, _child(model, key, file)
    for name, method in _OWN_FILES.items():
        if os.path.lexists(file := folder / name):
            config = parse_json(file.read_bytes(), file)
            yield file, {"quant_method": method, **(_child(config, "quantization", file) or config)}


def _child(parent: Section, key: str, file: Path) -> Section:
    if not isinstance(parent.get(key), dict | None):
        raise ValueError(f"{key} in {file} must be an object, not {parent[key]!r}")
    return parent.get(key) or {}


def _parts(section: Section, file: Path) -> Iterator[Section]:
    """The section, and each of compressed-tensors' groups and its weights' settings."""
    yield section
    groups = _child(section, "config_groups", file)
    for group in (_child(groups, name, file) for name in groups):
        yield from (group, _child(group, "weights", file))


def _unknown(section: Section, file: Path) -> Iterator[str]:
    method = f"quant_method {section.get('quant_method')!r}"
    for part in _parts(section, file):
        for key, known in _KNOWN.items():
            value = part.get(key)
            is_dense = isinstance(value, dict) and value.get("format") == "dense"
            if value and value not in known and not is_dense:
                setting = "" if key == "quant_method" else f" with {key} {value!r:.80}"
                yield f"{method}{setting}, from {file}"


def _blocks(section: Section, file: Path) -> Iterator[tuple[int, int]]:
    for part in _parts(section, file):
        found = {key: part.get(key) for key in ("weight_block_size", "block_structure")}
        if part.get("strategy") == "group":
            found["group_size"] = [1, part.get("group_size")]
        for key, block in found.items():
            if block is None:
                continue
            if not (are_integers(block, least=1) and len(block) == 2):
                raise ValueError(
                    f"{key} in {file} gives the block {block!r}, not two positive integers"
                )
            yield block[0], block[1]
