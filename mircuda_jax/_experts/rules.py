"""The rules of a layer's primitives.

The JVP keeps the routing and the pre-activations for a linear primitive, whose transpose is the
backward pass. Whatever else is asked of the derivatives is asked of the composite layer, which
starts again from the arguments. So nothing flows through what was kept.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from mircuda_jax._experts import primitives
from mircuda_jax._experts.composite import composite
from mircuda_jax._experts.layer import MATRICES, OF_TOKENS, Layer, Settings
from mircuda_jax._experts.lowering import lower_backward, lower_forward
from mircuda_jax._experts.primitives import Arguments, backward_p, forward_p, kept_types, tangent_p
from mircuda_jax._experts.sharding import as_shard_map
from mircuda_jax._jax.avals import spans_devices, spec_entries, with_auto_axes
from mircuda_jax._jax.equations import on_dead_results, through_jit
from mircuda_jax._jax.remat import treat_as_dot
from mircuda_jax._jax.transforms import is_live, one_at_a_time, partial_jvp, zero_tangent


def run(layer: Layer, settings: Settings) -> jax.Array:
    mapped = as_shard_map(layer, settings, _run_whole)
    return _run_whole(layer, settings) if mapped is None else mapped


def _run_whole(layer: Layer, settings: Settings) -> jax.Array:
    return primitives.forward(layer, settings)[0]


def _fields(layer: Layer, is_wanted: Callable[[Any], bool]) -> tuple[str, ...]:
    """Those whose arrays are wanted, among the fields that have derivatives."""
    parts = {name: jax.tree.leaves(x) for name, x in layer._asdict().items() if name != "experts"}
    return tuple(name for name, x in parts.items() if len(x) == 1 and is_wanted(x[0]))


def _forward_jvp(leaves: Any, tangents: Any, *, tree: Any, settings: Settings, keeps: bool) -> Any:
    layer, types = tree.unflatten(leaves).layer, list(map(jax.typeof, leaves))
    # Each device's rows depend on how XLA splits a pass, which it decides anew for the other.
    will_keep = keeps or not spans_devices(types)
    y, *rest = primitives.forward(layer, settings, will_keep)
    structure = jax.tree.structure(kept_types(tree.unflatten(types).layer) if will_keep else None)
    live = _fields(tree.unflatten(list(map(is_live, tangents))).layer, bool)
    changes = tree.unflatten(tangents).layer.only(live)
    arguments = Arguments(layer, jax.tree.unflatten(structure, rest), changes)
    dy = primitives.tangent(arguments, settings) if live else zero_tangent(y)
    rest = rest if keeps else []
    return [y, *rest], [dy, *map(zero_tangent, rest)]


def _as_function_of(layer: Layer, names: Any, settings: Settings) -> Callable[[Layer], jax.Array]:
    """The composite layer, in which only stored matrices are quantized."""
    matrices = zip(map(layer.matrix, MATRICES), settings.recipes, strict=True)
    recipes = [recipe if x and x.is_quantized else None for x, recipe in matrices]

    def function(chosen: Layer) -> jax.Array:
        whole = layer._replace(**{name: getattr(chosen, name) for name in names})
        return composite(whole, settings.gating, recipes, settings.spec(layer.x.dtype))

    return function


def evaluate_tangent(*leaves: Any, tree: Any, settings: Settings) -> jax.Array:
    layer, _, changes = tree.unflatten(leaves)
    names = _fields(changes, lambda _: True)
    return jax.jvp(_as_function_of(layer, names, settings), [layer.only(names)], [changes])[1]


def _evaluate_gradients(*leaves: Any, tree: Any, settings: Settings, wanted: Any) -> Any:
    layer, _, dy = tree.unflatten(leaves)
    _, pull_back = jax.vjp(_as_function_of(layer, wanted, settings), layer.only(wanted))
    return jax.tree.leaves(pull_back(dy))


def _jvp_of(evaluate: Callable[..., Any]) -> Any:
    def jvp(leaves: Any, tangents: Any, **parameters: Any) -> Any:
        return partial_jvp(functools.partial(evaluate, **parameters), leaves, tangents)

    return jvp


def _tangent_transpose(dy: Any, *leaves: Any, tree: Any, settings: Settings) -> Any:
    layer, kept, _ = tree.unflatten(leaves)
    wanted = _fields(tree.unflatten(list(map(ad.is_undefined_primal, leaves))).change, bool)
    if not (is_live(dy) and wanted):
        return [None] * len(leaves)
    places = jax.tree.leaves(tree.unflatten(range(len(leaves))).change.only(wanted))
    gradients = primitives.backward(Arguments(layer, kept, dy), settings, wanted)
    return list(map(dict(zip(places, gradients, strict=True)).get, range(len(leaves))))


def _backward_transpose(
    cotangents: Any, *leaves: Any, tree: Any, settings: Any, wanted: Any
) -> Any:
    layer, kept, _ = tree.unflatten(leaves)
    structure = jax.tree.structure(layer.only(wanted))
    changes = jax.tree.unflatten(structure, map(ad.instantiate_zeros, cotangents))
    return *[None] * (len(leaves) - 1), primitives.tangent(
        Arguments(layer, kept, changes), settings
    )


def _in_a_loop(primitive: core.Primitive, leaves: Any, axes: Any, **parameters: Any) -> Any:
    bind = functools.partial(primitive.bind, **parameters)
    leaf, axis = next((x, axis) for x, axis in zip(leaves, axes, strict=True) if axis is not None)
    like = jax.typeof(leaf)

    def loop(*leaves: jax.Array) -> Any:
        return one_at_a_time(bind, leaves, axes)

    if like.sharding.mesh.explicit_axes:
        pairs = zip(leaves, axes, strict=True)
        entries = [_without_axis(jax.typeof(x), axis) for x, axis in pairs]
        types = primitive.abstract_eval(*entries, **parameters)[0]
        specs = jax.tree.map(lambda y: jax.P(spec_entries(like)[axis], *spec_entries(y)), types)
        loop = with_auto_axes(loop, like, specs)
    results = loop(*leaves)
    return results, [0] * len(results) if primitive.multiple_results else 0


def _without_axis(x: Any, axis: int | None) -> Any:
    kept = [i for i in range(x.ndim) if i != axis]
    sharding = x.sharding.update(spec=jax.P(*(spec_entries(x)[i] for i in kept)))
    return x.update(shape=tuple(x.shape[i] for i in kept), sharding=sharding)


def _forward_batch(leaves: Any, axes: Any, *, tree: Any, settings: Settings, keeps: bool) -> Any:
    """More tokens for the same experts are one layer, and have one gradient of each matrix."""
    layer, mapped = tree.unflatten(leaves).layer, tree.unflatten(axes).layer
    if keeps or jax.tree.leaves(mapped._replace(**dict.fromkeys(OF_TOKENS))):
        return _in_a_loop(forward_p, leaves, axes, tree=tree, settings=settings, keeps=keeps)
    arrays, their_axes = ([getattr(x, name) for name in OF_TOKENS] for x in (layer, mapped))
    in_front = jax.vmap(lambda *xs: xs, their_axes)(*arrays)
    return [_run_whole(layer._replace(**dict(zip(OF_TOKENS, in_front, strict=True))), settings)], [
        0
    ]


def _drop_kept(used: list[bool], equation: core.JaxprEqn) -> core.JaxprEqn:
    if any(used[1:]):
        return equation
    parameters = {**equation.params, "keeps": False}
    return equation.replace(params=parameters, outvars=equation.outvars[:1])


def _drop_gradients(used: list[bool], equation: core.JaxprEqn) -> core.JaxprEqn:
    pairs = zip(equation.params["wanted"], equation.outvars, used, strict=True)
    wanted, results = zip(*((name, y) for name, y, is_used in pairs if is_used), strict=True)
    return equation.replace(params={**equation.params, "wanted": wanted}, outvars=list(results))


for _primitive in forward_p, tangent_p, backward_p:
    _primitive.def_impl(through_jit(_primitive))
    batching.primitive_batchers[_primitive] = functools.partial(_in_a_loop, _primitive)
batching.primitive_batchers[forward_p] = _forward_batch
ad.primitive_jvps[forward_p] = _forward_jvp
ad.primitive_jvps[tangent_p] = _jvp_of(evaluate_tangent)
ad.primitive_jvps[backward_p] = _jvp_of(_evaluate_gradients)
ad.primitive_transposes[tangent_p] = _tangent_transpose
ad.primitive_transposes[backward_p] = _backward_transpose
on_dead_results(forward_p, _drop_kept)
on_dead_results(backward_p, _drop_gradients)
treat_as_dot(forward_p, lambda *_, **__: {"dimension_numbers": (((1,), (1,)), ((), ()))})
mlir.register_lowering(forward_p, lower_forward, cacheable=False)
mlir.register_lowering(tangent_p, mlir.lower_fun(evaluate_tangent, multiple_results=False))
mlir.register_lowering(backward_p, lower_backward, cacheable=False)
