"""Lowers a layer's two passes: to our kernels or to XLA, on one device or on each of a mesh's."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._cuda.runtime import beside_collectives
from mircuda_jax._experts import sharding
from mircuda_jax._experts.backward import Backward
from mircuda_jax._experts.device import Device
from mircuda_jax._experts.forward import Forward
from mircuda_jax._experts.layer import Layer, Settings
from mircuda_jax._experts.primitives import Arguments
from mircuda_jax._experts.views import Views, find_views
from mircuda_jax._jax.avals import reshaped, shapes_of
from mircuda_jax._jax.lowering import is_partitioned, lowering_platforms
from mircuda_jax._jax.producers import view_of
from mircuda_jax._primitives.platforms import lower_by_platform
from mircuda_jax._primitives.product.lowering import choose_or_report
from mircuda_jax._sharding.partitioning import Partitioned, lower_partitioned, obstacle_in
from mircuda_jax._sharding.shard import Shard

# What is asked of a pass: whether the forward one keeps, or the fields that the other gives.
Task = bool | tuple[str, ...]


def run_pass(
    arguments: Arguments,
    wholes: Sequence[jax.Array],
    views: Views,
    settings: Settings,
    task: Task,
    device: Device,
) -> Any:
    """The result and what is kept, or a `Layer` of gradients."""
    given, kept, dy = arguments
    layer = views.in_memory(given.with_flat_tokens())
    shared = layer, views.joined(given, wholes), settings, device
    if isinstance(task, bool):
        y, kept = Forward(*shared).run(task)
        return y.reshape(given.x.shape), kept
    backward = Backward(kept or Forward(*shared).kept(), dy.reshape(layer.x.shape), *shared)
    found = views.in_memory(backward.run(task))
    of_tokens = {name: x for name in ("x", "weights") if (x := getattr(found, name)) is not None}
    return found._replace(
        **{name: x.reshape(getattr(given, name).shape) for name, x in of_tokens.items()}
    )


def products_of(
    arguments: Arguments, wholes: Any, views: Views, settings: Settings, task: Task
) -> list[tuple[str, Inputs, Spec]]:
    """Those of a pass on CUDA, for arrays that are shapes and types."""
    device = Device(settings.options)
    run = functools.partial(run_pass, views=views, settings=settings, task=task, device=device)
    jax.eval_shape(run, arguments, wholes)
    return device.products


def lower_forward(context: Any, *values: Any, tree: Any, settings: Settings, keeps: bool) -> Any:
    if not (keeps and is_partitioned(context)):
        return _lower(context, values, tree, settings, keeps)
    # The mesh was not known while tracing. The backward pass will not read these.
    result, *kept = context.avals_out
    y = _lower(context.replace(avals_out=[result]), values, tree, settings, False)
    unread = context.replace(avals_in=[], avals_out=kept)
    return *y, *mlir.lower_fun(lambda: list(map(_unread, kept)))(unread)


def _unread(like: Any) -> jax.Array:
    return jnp.full(
        like.shape, np.nan if jnp.issubdtype(like.dtype, jnp.floating) else 0, like.dtype
    )


def lower_backward(context: Any, *values: Any, tree: Any, settings: Settings, wanted: Any) -> Any:
    if is_partitioned(context):
        read, tree = jax.tree.flatten(tree.unflatten(range(len(values)))._replace(kept=None))
        context = context.replace(avals_in=[context.avals_in[i] for i in read])
        values = tuple(values[i] for i in read)
    return _lower(context, values, tree, settings, wanted)


def _lower(
    context: mlir.LoweringRuleContext, values: Any, tree: Any, settings: Settings, task: Task
) -> Any:
    types, obstacle = tree.unflatten(shapes_of(context.avals_in)), obstacle_in(context)
    views, wholes = find_views(types.layer, tree.unflatten(values).layer, view_of)
    if is_partitioned(context):
        views, wholes = Views(views.flipped), []
    parts = jax.tree.leaves(types.layer.up)
    pairs = zip(wholes, parts, strict=False)
    avals = [reshaped(context.avals_in[0], x.type.shape, part.dtype) for x, part in pairs]
    if "cuda" in lowering_platforms(context) and settings.options.fallback != "allow":
        for _, inputs, spec in products_of(types, shapes_of(avals), views, settings, task):
            choose_or_report(context, inputs, spec)
    if is_partitioned(context) and not obstacle:
        return _lower_partitioned(context, values, tree, views, settings, task)
    leaves, tree = jax.tree.flatten((tree.unflatten(values), wholes))
    context = context.replace(avals_in=[*context.avals_in, *avals])
    return lower_by_platform(context, leaves, _whole, tree, views, settings, task, not obstacle)


def _in_given_types(results: Any, layer: Layer) -> Any:
    if not isinstance(results, Layer) or results.weights is None:
        return results
    return results._replace(weights=results.weights.astype(layer.weights.dtype))


def _whole(
    on_cuda: bool,
    tree: Any,
    views: Views,
    settings: Settings,
    task: Task,
    may_call: bool,
    *arrays: jax.Array,
) -> Any:
    arguments, wholes = tree.unflatten(arrays)
    device = Device(settings.options if on_cuda and may_call else None, beside_collectives.get())
    results = run_pass(arguments, wholes, views, settings, task, device)
    return _in_given_types(results, arguments.layer)


def _lower_partitioned(
    context: Any, values: Any, tree: Any, views: Views, settings: Settings, task: Task
) -> Any:
    types = tree.unflatten(shapes_of(context.avals_in))

    def per_device(shard: Shard, *arrays: jax.Array) -> Any:
        arguments = tree.unflatten(arrays)
        own = arguments._replace(layer=sharding.on_device(shard, arguments.layer))
        device = Device(settings.options if shard.on_cuda else None, shard.is_partial)
        results = run_pass(own, (), views, settings, task, device)
        if isinstance(task, bool):
            return shard.sum(results[0])
        return sharding.summed_gradients(shard, results, own.layer)

    rule = sharding.rule(types, settings, None if isinstance(task, bool) else task)
    key = tree, views, settings, task, settings.options.target()
    return lower_partitioned(context, values, Partitioned(rule, per_device, key))
