"""A layer's three primitives: its result, its tangent, and its gradients. `rules.py` has the rest.

Each takes the leaves of `Arguments`, whose structure is the parameter `tree`, and `settings`.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from mircuda_jax._experts.forward import Kept
from mircuda_jax._experts.layer import Layer, Settings
from mircuda_jax._experts.moves import Routing
from mircuda_jax._jax.avals import Aval, mesh_of, reshaped

# The result; and after it, if the parameter `keeps` says so, the leaves of a `Kept`.
forward_p = core.Primitive("mircuda_moe")
forward_p.multiple_results = True
# Linear in `change`, which is a `Layer` of tangents.
tangent_p = core.Primitive("mircuda_moe_tangent")
# Its transpose, where `change` is the result's gradient. It gives the fields that are `wanted`.
backward_p = core.Primitive("mircuda_moe_gradients")
backward_p.multiple_results = True


class Arguments(NamedTuple):
    layer: Layer
    kept: Kept | None = None
    change: Any = None


def forward(layer: Layer, settings: Settings, keeps: bool = False) -> list[jax.Array]:
    leaves, tree = jax.tree.flatten(Arguments(layer))
    return forward_p.bind(*leaves, tree=tree, settings=settings, keeps=keeps)


def tangent(arguments: Arguments, settings: Settings) -> jax.Array:
    leaves, tree = jax.tree.flatten(arguments)
    return tangent_p.bind(*leaves, tree=tree, settings=settings)


def backward(arguments: Arguments, settings: Settings, wanted: tuple[str, ...]) -> list[jax.Array]:
    """`wanted` is in the order of a `Layer`'s fields, each of which is then one array."""
    leaves, tree = jax.tree.flatten(arguments)
    return backward_p.bind(*leaves, tree=tree, settings=settings, wanted=wanted)


def kept_types(layer: Layer) -> Kept:
    """For a layer of abstract values."""

    def integers(*shape: int) -> Aval:
        return reshaped(layer.x, shape, np.dtype(np.int32))

    rows, k = layer.hidden_shape[0], layer.experts.shape[-1]
    routing = Routing(
        integers(layer.expert_count), integers(rows), integers(rows), integers(rows // k, k)
    )
    return Kept(routing, (reshaped(layer.x, layer.hidden_shape, layer.x.dtype),) * len(layer.first))


def _like(x: Aval, others: Any) -> Aval:
    """An array that came from NumPy has no mesh, but a result has the others'."""
    return x.update(weak_type=False, sharding=jax.NamedSharding(mesh_of(others), x.sharding.spec))


@forward_p.def_abstract_eval
def _forward_types(*avals: Aval, tree: Any, settings: Settings, keeps: bool) -> list[Aval]:
    layer = tree.unflatten(avals).layer
    return [_like(layer.x, avals), *jax.tree.leaves(kept_types(layer) if keeps else None)]


@tangent_p.def_abstract_eval
def _tangent_type(*avals: Aval, tree: Any, settings: Settings) -> Aval:
    return _like(tree.unflatten(avals).layer.x, avals)


@backward_p.def_abstract_eval
def _backward_types(*avals: Aval, tree: Any, settings: Settings, wanted: Any) -> list[Aval]:
    return [_like(x, avals) for x in jax.tree.leaves(tree.unflatten(avals).layer.only(wanted))]
