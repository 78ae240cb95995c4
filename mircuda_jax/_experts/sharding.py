"""How a layer is split: over its tokens, its experts and its hidden width.

Each device runs a whole layer of its own tokens and its own part of the experts, in which a slot
for another device's expert adds nothing. The devices then add up their results.
"""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mircuda_jax._core.operands import Operand, covers
from mircuda_jax._core.packing import RUN
from mircuda_jax._experts.layer import MATRICES, OF_TOKENS, Layer, Settings
from mircuda_jax._experts.primitives import Arguments
from mircuda_jax._jax.avals import Aval, mesh_of, spans_devices, splits_arrays
from mircuda_jax._jax.tracers import varying_alike
from mircuda_jax._sharding.cut_blocks import Factors
from mircuda_jax._sharding.partitioning import has_typed_shardings, obstacle, placed
from mircuda_jax._sharding.resharding import as_partition_spec
from mircuda_jax._sharding.shard import Shard
from mircuda_jax._sharding.splits import Axis, Rule, Split, choose_split, plain_axes

SUMMED = "expert", "hidden"

_FIRST = Factors(("expert",), ("hidden",), ("width",))
_FACTORS = {"gate": _FIRST, "up": _FIRST, "down": _FIRST.T}


def _token_factors(layer: Layer) -> tuple[str, ...]:
    return tuple(f"token{i}" for i in range(layer.x.ndim - 1))


def _axes(layer: Layer, name: str) -> list[tuple[Axis, ...]]:
    """Of each array of a field. The tokens' width must not take the sharding of the matrices'."""
    if getattr(layer, name) is None:
        return []
    if name in MATRICES:
        return _FACTORS[name].axes(layer.matrix(name))
    if name.startswith("b_"):
        return [plain_axes("expert", "width" if name == "b_down" else "hidden")]
    return [plain_axes(*_token_factors(layer), "channel" if name == "x" else "slot")]


def _hidden_block(layer: Layer, settings: Settings) -> int:
    """Shards of a multiple of this cut no block of scales, and no run of 4-bit codes."""
    blocks: list[int | None] = []
    for name in MATRICES:
        matrix, recipe = layer.matrix(name), settings.recipe(name)
        if matrix is None or recipe is None:
            continue
        blocks.append(recipe.activation_block[1])
        if not matrix.format:
            blocks += recipe.weight_block
        else:
            blocks.append(matrix.format.depth if name == "down" else matrix.format.rows)
    runs = [RUN for name in MATRICES if (x := layer.matrix(name)) and _packs_hidden(x, name)]
    return math.lcm(*runs, *(n for n in blocks if n and not covers(n, layer.hidden_shape[1])))


def _packs_hidden(matrix: Operand, name: str) -> bool:
    return matrix.is_packed and matrix.k_major == (name == "down")


def rule(arguments: Arguments, settings: Settings, wanted: tuple[str, ...] | None) -> Rule:
    """For the gradients that are `wanted`, or else for the forward pass."""
    layer = arguments.layer
    operands = tuple(axes for name in layer._fields for axes in _axes(layer, name))
    whole = (Axis(factor, sys.maxsize) for factor in ("width", "channel", "slot"))
    shared: dict[str, Any] = {
        "pinned": (*_token_factors(layer), *SUMMED),
        "uncut": (Axis("hidden", _hidden_block(layer, settings)), *whole),
        "work": 3 / (layer.expert_count * layer.x.shape[-1]),
        "term_bytes": layer.x.dtype.itemsize if wanted is None or "x" in wanted else 0,
    }
    (of_x,) = _axes(layer, "x")
    if wanted is None:
        return Rule(operands, (of_x,), SUMMED, of_x, **shared)
    results = tuple(axes for name in wanted for axes in _axes(layer, name))
    return Rule((*operands, of_x), results, SUMMED, of_x, **shared)


def _settled_split(rule: Rule, types: Sequence[Aval]) -> Split | None:
    """The split that a layer's types give it, if that uses every device and moves no matrix.

    A mesh axis that it does not use may be one that `vmap` maps over, or is yet to.
    """
    if not (spans_devices(types) and has_typed_shardings(types)) or obstacle(types):
        return None
    if any(x.sharding.spec.reduced or x.sharding.spec.unreduced for x in types):
        return None
    mesh = mesh_of(types)
    arrays = [placed(x, mesh) for x in (*types, types[0])]
    split = choose_split(rule, arrays, mesh.shape)
    pairs = list(zip(arrays, split.specs(rule), strict=True))[len(OF_TOKENS) : -1]
    is_idle = splits_arrays(mesh, (*mesh.manual_axes, *split.over(list(split.sizes))))
    return None if is_idle or any(x.spec != spec for x, spec in pairs) else split


def as_shard_map(layer: Layer, settings: Settings, run: Callable[..., jax.Array]) -> Any:
    """`run` on each device, or `None` if the split is not known until the layer is lowered.

    One split then holds for both passes, so each device can keep its pre-activations.
    """
    leaves, tree = jax.tree.flatten(layer)
    types, forward = list(map(jax.typeof, leaves)), rule(Arguments(layer), settings, None)
    if (split := _settled_split(forward, types)) is None:
        return None
    *in_specs, out_specs = map(as_partition_spec, split.specs(forward))
    shard = Shard(forward, split, on_cuda=False)

    @jax.shard_map(
        in_specs=(*in_specs,), out_specs=out_specs, axis_names={*split.over([*split.sizes])}
    )
    def per_device(*arrays: jax.Array) -> jax.Array:
        y = run(varying_alike(on_device(shard, jax.tree.unflatten(tree, arrays))), settings)
        return shard.sum(y)

    with jax.sharding.use_abstract_mesh(mesh_of(types)):
        return jax.reshard(per_device(*jax.reshard(leaves, in_specs)), types[0].sharding.spec)


def on_device(shard: Shard, layer: Layer) -> Layer:
    """The layer that this device has to run, as if there were no others."""
    if shard.is_split("expert"):
        exists = (layer.experts >= 0) & (layer.experts < shard.split.sizes["expert"])
        layer = layer._replace(experts=jnp.where(exists, layer.experts - shard.start("expert"), -1))
    if layer.b_down is not None and shard.is_split("hidden"):
        layer = layer._replace(b_down=jnp.where(shard.start("hidden") == 0, layer.b_down, 0))
    return layer


def summed_gradients(shard: Shard, gradients: Layer, layer: Layer) -> Layer:
    found = {name: g for name, g in gradients._asdict().items() if g is not None}
    found |= {
        name: shard.sum(g, *_axes(layer, name)) for name, g in found.items() if name in OF_TOKENS
    }
    if shard.is_partial:
        # The experts' gradients run beside those sums. Left free, XLA would put them off to the end
        # of the step, and hold every layer's rows until then.
        found = lax.optimization_barrier(found)

    def total(name: str) -> Any:
        pair, over = (found[name], getattr(layer, name)), _token_factors(layer)
        if name in OF_TOKENS:
            return pair[0].astype(pair[1].dtype)
        return jax.tree.map(lambda g, x: shard.total(g, over).astype(x.dtype), *pair)

    return Layer(**{name: total(name) for name in found})
