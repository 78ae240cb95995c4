"""How a configuration says that each layer is quantized."""

import dataclasses
import re
from typing import Any

import numpy as np

from mircuda_jax._checkpoints.config import CT, Config, Section, child, children
from mircuda_jax._checkpoints.patterns import matches
from mircuda_jax._checkpoints.safetensors import are_integers
from mircuda_jax._recipes import E2M1, E4M3, INT4, INT8, Block

STORAGE_OF = {("int", 4): INT4, ("int", 8): INT8, ("float", 4): E2M1, ("float", 8): E4M3}
BLOCK_OF = {"tensor": (None, None), "channel": (1, None), "token": (1, None)}
_LONGEST = 2**31 - 1  # of a group or a block


@dataclasses.dataclass(frozen=True)
class Scheme:
    """One of compressed-tensors' `config_groups`. `None` is what it leaves unsaid.

    Blocks are (rows, contraction), for a weight and for activations alike.
    """

    format: str | None
    storage: np.dtype | None
    block: Block | None
    is_symmetric: bool | None
    has_order: bool
    activation_storage: np.dtype | None
    activation_block: Block

    def __str__(self) -> str:
        return f"the format {self.format!r}, the type {self.storage} and blocks of {self.block}"

    def activations(self, storage: np.dtype) -> dict[str, Any]:
        """Fields of `Recipe`. Activations of a type that no product pairs with this stay plain."""
        paired = E4M3 if storage == INT4 else storage
        is_quantized = self.activation_storage is not None and self.activation_storage == paired
        return {"weight_only": not is_quantized, "activation_block": self.activation_block}


class Schemes:
    """Finds a layer's group as compressed-tensors does: by name, then pattern, then class."""

    def __init__(self, config: Config) -> None:
        self._file = config.file
        self._all: list[Scheme] = []
        self._targets: dict[str, Scheme] = {}
        groups = children(config, "config_groups") if config.method == CT else {}
        for name, group in groups.items():
            if not child(group, "weights", config.file):
                continue
            self._all.append(_scheme(group, config))
            targets = group.get("targets") or []
            if not (isinstance(targets, list) and all(type(x) is str for x in targets)):
                raise ValueError(f"the targets of {name} in {config.file} must be a list of names")
            self._targets |= dict.fromkeys(targets, self._all[-1])
        self.patterns = sorted(x[3:] for x in self._targets if x.startswith("re:"))

    def of(self, weight: str) -> list[Scheme]:
        """The one that targets the weight's layer, or else all: files do not record classes."""
        layer = layer_of(weight)
        patterns = (f"re:{x}" for x in self.patterns if matches(x, layer, self._file))
        kind = "Embedding" if re.search(r"(embed\w*|wte|wpe)$", layer) else "Linear"
        target = layer if layer in self._targets else next(patterns, kind)
        return (
            [self._targets[target]] if target in self._targets else list(dict.fromkeys(self._all))
        )


def layer_of(weight: str) -> str:
    return weight.removesuffix(".weight")


def group_size(settings: Section, file: Any, default: int | None = None) -> int | None:
    """`None` for the whole contraction, which files write as -1."""
    size = default if settings.get("group_size") is None else settings["group_size"]
    if size is not None and (type(size) is not int or not (0 < size <= _LONGEST or size == -1)):
        raise ValueError(f"group_size in {file} is {size!r:.80}, not -1 or 1 to {_LONGEST}")
    return None if size == -1 else size


def parse_block(block: Any, key: str, file: Any) -> Block:
    if isinstance(block, str) and re.fullmatch(r"\d{1,20}x\d{1,20}", block):
        block = list(map(int, block.split("x")))
    if not (are_integers(block, least=1) and len(block) == 2 and max(block) <= _LONGEST):
        raise ValueError(
            f"{key} in {file} gives the block {block!r:.80}, not two positive integers"
            f" up to {_LONGEST}"
        )
    return tuple(block)


def _scheme(group: Section, config: Config) -> Scheme:
    weights, inputs = (child(group, key, config.file) for key in ("weights", "input_activations"))
    format = group.get("format") or config.settings.get("format")
    return Scheme(
        None if format == "mixed-precision" else format,
        _storage(weights),
        _block(weights, config),
        weights.get("symmetric"),
        weights.get("actorder") in ("group", "dynamic", True),
        _storage({"num_bits": 8} | inputs) if inputs else None,
        _block(inputs, config) or (None, None),
    )


def _storage(settings: Section) -> np.dtype | None:
    kind = str(settings.get("type", "int")).lower(), settings.get("num_bits")
    return next((storage for key, storage in STORAGE_OF.items() if key == kind), None)


def _block(settings: Section, config: Config) -> Block | None:
    strategy = str(settings.get("strategy")).lower()
    if strategy in BLOCK_OF:
        return BLOCK_OF[strategy]
    if strategy == "block" or settings.get("block_structure") is not None:
        return parse_block(settings.get("block_structure"), "block_structure", config.file)
    if settings.get("group_size") is not None:
        return 1, group_size(settings, config.file)
    if strategy in ("group", "tensor_group"):
        raise ValueError(f"{config.file} has the strategy {strategy!r} and no group_size")
    return None
