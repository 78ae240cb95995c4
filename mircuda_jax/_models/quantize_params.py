"""Quantizes the weights of any model, which it traces to see how each is multiplied."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from mircuda_jax import _options
from mircuda_jax._core import pieces
from mircuda_jax._core.pieces import Piece, in_stored_order
from mircuda_jax._jax.tracing import split_leaves
from mircuda_jax._models.choices import Settings
from mircuda_jax._models.flow import Program
from mircuda_jax._models.listing import Product
from mircuda_jax._models.programs import Site
from mircuda_jax._models.roles import Role
from mircuda_jax._models.serving import trace_with_stand_ins
from mircuda_jax._models.stateful import Call, Substitute, without_nodes
from mircuda_jax._models.weight_axes import WeightAxes, find_weights
from mircuda_jax._placement import targets_of_leaves
from mircuda_jax._quantize import quantize_weight
from mircuda_jax._quantized_array import QuantizedArray, is_quantized
from mircuda_jax._recipes import Recipe, RecipeLike, as_recipe
from mircuda_jax._reshaped_array import rearranged_on_mesh, viewed

Params = TypeVar("Params")


def quantize_params(
    fn: Callable[..., Any],
    params: Params,
    *args: Any,
    recipe: RecipeLike = "fp8",
    where: Callable[[Product], bool] | None = None,
    **kwargs: Any,
) -> Params:
    """Returns `params` with each weight quantized along the axes that `fn` contracts it on.

    Nothing runs but the quantizers: `fn(params, *args, **kwargs)` is only traced, and any array may
    be a `jax.ShapeDtypeStruct`. The tree and its shapes stay as they were, and so does `params`.

    Args:
        params: any pytree, such as linen's variables or an NNX or Equinox model.
        recipe: how to quantize; see `dot`.
        where: says which products' weights to quantize. It and the default are as in `accelerate`.

    Example:
        >>> params = mx.quantize_params(model.apply, params, tokens, recipe="int4")
        >>> logits = jax.jit(mx.accelerate(model.apply))(params, tokens)
    """
    if not callable(fn):
        raise TypeError(f"quantize_params needs a function and then its parameters, not {fn!r}")
    if where is not None and not callable(where):
        raise TypeError(f"where must be a function of a product, or None, not {where!r}")
    if (chosen := as_recipe(recipe)) is None:
        raise ValueError("quantize_params needs a recipe, not None")
    (leaves, rebuild), (data, rebuild_call) = map(_arrays, (params, Call.of(fn, (), {})))
    inputs, rebuild_inputs = _arrays((args, kwargs))
    found: list[WeightAxes | None] = []

    def trace(leaves: list[Any], data: list[Any], inputs: list[Any]) -> None:
        def call(substitute: Substitute) -> Any:
            bound, (args, kwargs) = (
                rebuild_call(substitute(data)),
                rebuild_inputs(substitute(inputs)),
            )
            own = rebuild(substitute(leaves))
            return bound.function(*bound.args, own, *args, **{**bound.kwargs, **kwargs})

        traced, _ = trace_with_stand_ins(call)
        program = Program(traced.jaxpr, Site())
        values = dict(zip(map(id, traced.consts), program.inputs, strict=True))
        settings = Settings(chosen, where, _options.current())
        weights = find_weights(program, _roles(traced.consts, leaves, inputs), settings)
        found.extend(weights.get(values.get(id(x))) for x in leaves)

    jax.eval_shape(trace, leaves, data, inputs)
    pairs = zip(leaves, found, strict=True)
    return rebuild([quantize_along(x, axes, chosen) if axes else x for x, axes in pairs])


def _arrays(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """As `split_leaves`, but NNX objects keep what they share."""
    plain, restore = without_nodes(tree)
    kinds = jax.Array, np.ndarray, jax.ShapeDtypeStruct
    arrays, rebuild = split_leaves(plain, lambda x: is_quantized(x) or isinstance(x, kinds))
    return arrays, lambda new: restore(rebuild(new))


def _roles(arrays: Sequence[Any], leaves: Any, inputs: list[Any]) -> list[Role]:
    """As with `weights=0`: constants are weights, unless nothing else could be the data."""
    known = {id(x): Role.WEIGHT for x in jax.tree.leaves(leaves)}
    known |= {id(x): Role.ACTIVATION for x in jax.tree.leaves(inputs)}
    return [known.get(id(x), Role.WEIGHT if inputs else Role.ACTIVATION) for x in arrays]


def quantize_along(weight: Any, axes: WeightAxes, recipe: Recipe) -> QuantizedArray:
    """For an array or its type. One that is split over a mesh stays so."""
    quantize = functools.partial(_quantize, axes=axes, recipe=recipe)
    is_abstract = isinstance(weight, jax.ShapeDtypeStruct)
    array = jax.eval_shape(quantize, weight) if is_abstract else quantize(weight)
    sharding = None if isinstance(weight, jax.core.Tracer) else getattr(weight, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding):
        return array
    targets = targets_of_leaves(sharding, array)
    if is_abstract:
        return jax.tree.map(lambda leaf, target: leaf.update(sharding=target), array, targets)
    return jax.device_put(array, targets)


@functools.partial(jax.jit, static_argnames=("axes", "recipe"))
def _quantize(weight: jax.Array, axes: WeightAxes, recipe: Recipe) -> QuantizedArray:
    stack, inputs, outputs = map(in_stored_order, axes)
    source = pieces.original_axes(axes, weight.ndim)
    target = (*zip(stack), inputs, outputs)
    matrix = quantize_weight(rearranged_on_mesh(weight, source, target), recipe)
    of_matrix: dict[Piece, Piece] = {}
    for axis, parts in enumerate(target, -len(target)):
        for i, piece in enumerate(parts):
            of_matrix[piece] = Piece(axis, math.prod(x.size for x in parts[i + 1 :]), piece.size)
    own = pieces.after_reshape(tuple((of_matrix[x],) for x in pieces.joined(source)), weight.shape)
    assert own is not None
    return viewed(matrix, own)
