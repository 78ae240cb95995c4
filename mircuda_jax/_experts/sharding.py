"""How a layer is split: over its tokens, its experts and its hidden width.

Each device runs a whole layer of its own tokens and its own part of the experts, in which a slot
for another device's expert adds nothing. The devices then add up their results.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from mircuda_jax._core.operands import covers
from mircuda_jax._experts.layer import MATRICES, Layer, Settings
from mircuda_jax._experts.primitives import Arguments
from mircuda_jax._sharding.cut_blocks import Factors, with_whole_blocks
from mircuda_jax._sharding.shard import Shard
from mircuda_jax._sharding.splits import Axis, Rule, plain_axes

SUMMED = "expert", "hidden"

_FIRST = Factors(("expert",), ("hidden",), ("width",))
_FACTORS = {"gate": _FIRST, "up": _FIRST, "down": _FIRST.T}


def _token_factors(layer: Layer) -> tuple[str, ...]:
    return tuple(f"token{i}" for i in range(layer.x.ndim - 1))


def _axes(layer: Layer, name: str) -> list[tuple[Axis, ...]]:
    """Of each array of a field. Every device needs all of a token's values."""
    if getattr(layer, name) is None:
        return []
    if name in MATRICES:
        axes = _FACTORS[name].axes(layer.matrix(name))
        return [tuple(Axis() if x.factor == "width" else x for x in each) for each in axes]
    if name.startswith("b_"):
        return [plain_axes("expert", None if name == "b_down" else "hidden")]
    return [plain_axes(*_token_factors(layer), None)]


def rule(arguments: Arguments, settings: Settings, wanted: tuple[str, ...] | None) -> Rule:
    """For the gradients that are `wanted`, or else for the forward pass."""
    layer = arguments.layer
    operands = tuple(axes for name in layer._fields for axes in _axes(layer, name))
    recipes = filter(None, settings.recipes)
    blocks = {n for x in recipes for n in (x.activation_block[1], *x.weight_block)}
    cuts = [n for n in blocks if n and not covers(n, layer.hidden_shape[1])]
    shared: dict[str, Any] = {
        "pinned": (*_token_factors(layer), *SUMMED),
        "uncut": (Axis("hidden", math.lcm(*cuts)),),
        "work": 3 * layer.x.shape[-1] * layer.experts.shape[-1] / layer.count,
    }
    (of_x,) = _axes(layer, "x")
    if wanted is None:
        return Rule(operands, (of_x,), SUMMED, of_x, 4 * layer.x.shape[-1], **shared)
    results = tuple(axes for name in wanted for axes in _axes(layer, name))
    return Rule((*operands, of_x), results, **shared)


def on_device(shard: Shard, layer: Layer, settings: Settings) -> Layer:
    """The layer that this device has to run, as if there were no others."""
    if shard.is_split("expert"):
        exists = (layer.experts >= 0) & (layer.experts < shard.split.sizes["expert"])
        layer = layer._replace(experts=jnp.where(exists, layer.experts - shard.start("expert"), -1))
    if layer.b_down is not None and shard.is_split("hidden"):
        layer = layer._replace(b_down=jnp.where(shard.start("hidden") == 0, layer.b_down, 0))
    for name in MATRICES:
        if (matrix := layer.matrix(name)) and matrix.is_quantized:
            (matrix,) = with_whole_blocks(shard, [matrix], [_FACTORS[name]], settings.options)
            layer = layer._replace(**{name: matrix})
    return layer


def summed_gradients(shard: Shard, gradients: Layer, layer: Layer) -> Layer:
    def total(name: str) -> Any:
        over = SUMMED if name in ("x", "weights") else _token_factors(layer)
        pair = getattr(gradients, name), getattr(layer, name)
        return jax.tree.map(lambda g, x: shard.total(g, over).astype(x.dtype), *pair)

    return Layer(**{name: total(name) for name, g in gradients._asdict().items() if g is not None})
