"""GPTQ: `qweight` `[K / 8, N]`, `qzeros` `[G, N / 8]`, `scales` `[G, N]` and `g_idx` `[K]`."""

import re

import numpy as np

from mircuda_jax._checkpoints.bits import pack, unpack
from mircuda_jax._checkpoints.config import Config, Section, child
from mircuda_jax._checkpoints.outgoing import Layout, Outgoing
from mircuda_jax._checkpoints.packed import FLOATS, MATRIX, WORDS, PackedWeight, Parts
from mircuda_jax._checkpoints.patterns import matches
from mircuda_jax._checkpoints.schemes import group_size, layer_of
from mircuda_jax._core.operands import block_count
from mircuda_jax._recipes import INT4

# Version 1 stores each zero point less one. It subtracts from whole words, borrows included.
_ONES = np.uint32(0x11111111)


def read(parts: Parts) -> PackedWeight:
    codes, settings = parts.take_codes("qweight", WORDS, MATRIX), _settings_of(parts)
    depth, rows = 8 * codes.shape[0], codes.shape[1]
    group = group_size(settings, parts.config.file)
    groups = block_count(depth, group)
    scales = parts.take("scales", FLOATS, (groups, rows))
    zeros = parts.take("qzeros", WORDS, (groups, block_count(rows, 8)))
    is_v1 = settings.get("checkpoint_format", "gptq") == "gptq"

    def read_zeros(is_v1: bool = is_v1) -> np.ndarray:
        words = zeros.read().view(np.uint32)
        return unpack(words + _ONES if is_v1 else words)[:, :rows].T

    # Some symmetric files say version 1, and hold the eights of version 2.
    versions = (is_v1, False) if settings.get("sym", True) else ()
    is_symmetric = any((read_zeros(version) == 8).all() for version in versions)
    if settings.get("sym") and not is_symmetric:
        parts.contradict("sym is true, but its zero points are not all 8")
    is_reordered = settings.get("desc_act") and groups > 1 and not settings.get("static_groups")
    order = parts.take_order("g_idx", depth, group) if is_reordered or parts.has("g_idx") else None
    return parts.weight(
        (rows, depth),
        INT4,
        (1, group),
        unpack=lambda words, some: unpack(words[:, some].T),
        scales=lambda: scales.read().T,
        zero_points=None if is_symmetric else read_zeros,
        order=order,
    )


def _settings_of(parts: Parts) -> Section:
    """The first pattern in `dynamic` that matches a layer overrides the checkpoint's settings."""
    config = parts.config
    for pattern, override in overrides(config):
        if matches(pattern, parts.stem[:-1], config.file):
            return config.settings | override
    return config.settings


def overrides(config: Config) -> list[tuple[str, Section]]:
    dynamic = child(config.settings, "dynamic", config.file) if config.method == "gptq" else {}
    return [
        (pattern.removeprefix("+:"), override)
        for pattern, override in dynamic.items()
        if isinstance(override, dict) and not pattern.startswith("-:")
    ]


def obstacle(weight: Outgoing) -> str | None:
    if weight.recipe.storage != INT4 or not weight.recipe.weight_only:
        return "it has only weight-only int4"
    if len(weight.shape) != 2 or weight.shape[0] % 8 or weight.shape[1] % 8:
        return "it has only matrices whose sizes are multiples of 8"
    return None if weight.name.rpartition(".")[2] == "weight" else "its names end in .weight"


def layout(weights: list[Outgoing], plain_layers: list[str]) -> Layout:
    # Readers disagree on how version 1 holds a zero point of 0, but more of them know version 1.
    is_v1 = all(
        x.zero_points is None or np.all(x.zero_points) for x in map(Outgoing.small, weights)
    )
    each = {layer_of(weight.name): _settings_for(weight) for weight in weights}
    common = _settings_for(weights[0])
    dynamic = {f"+:{re.escape(layer)}$": own for layer, own in each.items() if own != common}
    dynamic |= {f"-:{re.escape(layer)}$": {} for layer in plain_layers}
    settings = {
        "quant_method": "gptq",
        "checkpoint_format": "gptq" if is_v1 else "gptq_v2",
        "bits": 4,
        "desc_act": True,
        "lm_head": "lm_head" in each,
        "dynamic": dynamic or None,
    }
    return Layout(settings | common, lambda weight: _tensors(weight, is_v1))


def _settings_for(weight: Outgoing) -> Section:
    return {"group_size": weight.block[1] or -1, "sym": not weight.recipe.zero_points}


def _tensors(weight: Outgoing, is_v1: bool) -> dict[str, np.ndarray]:
    (_, scales, zero_points, _, order), depth = weight.small(), weight.shape[-1]
    groups = np.arange(depth, dtype=np.int32) // (weight.block[1] or depth)
    places = np.arange(depth) if order is None else np.argsort(order)
    zeros = np.full(scales.shape, 8, np.uint8) if zero_points is None else zero_points
    tensors = {
        "qweight": weight.packed(lambda codes: pack(codes[:, places], np.int32)).T,
        "qzeros": pack(zeros.T - 1 if is_v1 else zeros.T, np.int32),
        "scales": scales.T,
        "g_idx": groups[places],
    }
    return {weight.name.removesuffix("weight") + part: x for part, x in tensors.items()}
