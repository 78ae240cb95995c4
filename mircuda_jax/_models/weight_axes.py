"""For `quantize_params`: which inputs of a program are weights, and what their axes are for."""

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from mircuda_jax._core.operands import Axes, split_axes
from mircuda_jax._core.pieces import Piece, Pieces, after_reshape, joined, shape_of, whole_axes
from mircuda_jax._experts.layer import MATRICES
from mircuda_jax._experts.primitives import forward_p as moe_p
from mircuda_jax._jax.avals import types_of
from mircuda_jax._jax.equations import DENSE, RAGGED, only_retypes
from mircuda_jax._models import views
from mircuda_jax._models.choices import Chooser, Settings
from mircuda_jax._models.flow import Program, Value
from mircuda_jax._models.listing import Product
from mircuda_jax._models.roles import is_wide
from mircuda_jax._primitives.plain_dot import plain_dot_p
from mircuda_jax._primitives.product import product_p

_BOUNDARIES = "call", "scan", "while", "cond"


class WeightAxes(NamedTuple):
    """Every piece of a weight's axes, by what it is for."""

    stack: tuple[Piece, ...]
    inputs: tuple[Piece, ...]
    outputs: tuple[Piece, ...]


class _View(NamedTuple):
    """A value, as pieces of an input."""

    axes: Pieces
    indexed: tuple[Piece, ...] = ()  # those that a loop or a slice has taken away
    sharded: tuple[Piece, ...] = ()  # those that a `shard_map` has


def find_weights(
    program: Program, given: Sequence[Hashable], settings: Settings
) -> dict[Value | None, WeightAxes]:
    """If an input is the weight of several products, the first decides."""
    for value in program.equations:
        if value.equation.primitive is plain_dot_p:
            value.operation = DENSE
    chooser = Chooser(program, given, settings)
    found: dict[Value | None, WeightAxes] = {}
    seen = {x: (x, _View(whole_axes(x.aval.shape))) for x in program.inputs if _is_matrix(x)}
    for source in (queue := list(seen)):
        for value in source.readers:
            is_next = value.inputs[0] is source and value.aval and value not in seen
            if is_next and (view := _step(source, seen[source][1], value)):
                seen[value] = seen[source][0], view
                queue.append(value)
    for product in program.equations:
        for operand, axes in _weights(product, chooser, settings):
            if operand in seen and (weight := _weight_axes(seen[operand][1], axes)):
                found.setdefault(seen[operand][0], weight)
    return found


def _is_matrix(value: Value) -> bool:
    return value.aval.ndim > 1 and jnp.issubdtype(value.aval.dtype, jnp.floating)


def _step(source: Value, view: _View, value: Value) -> _View | None:
    """What becomes of a view in an operation that reads it, if it stays one."""
    if value.operation in _BOUNDARIES:
        if value.aval.ndim == source.aval.ndim - 1:  # an entry of what a scan runs over
            return view._replace(axes=view.axes[1:], indexed=view.indexed + view.axes[0])
        return _shard(view, source.aval.shape, value.aval.shape)
    equation = value.equation
    if equation is None:
        return None
    if value.operation in (*views.UNCHANGING, "reshard") or only_retypes(equation.primitive):
        return view
    if views.is_cast(equation):
        return view
    if value.operation in views.CUTS:
        siblings = [x for x in source.readers if x.equation is equation and x.inputs[0] is source]
        cuts = views.cuts_of(equation, siblings.index(value) % len(equation.outvars))
        if cuts is None:
            return None
        view = functools.reduce(_cut, cuts, view)
        axes = after_reshape(view.axes, value.aval.shape)
        return None if axes is None else view._replace(axes=axes)
    axes = views.moved(view.axes, equation)
    return None if axes is None else view._replace(axes=axes)


def _shard(view: _View, whole: Sequence[int], part: Sequence[int]) -> _View | None:
    if whole == part:
        return view
    if len(whole) != len(part) or any(not y or x % y for x, y in zip(whole, part, strict=True)):
        return None
    shape = [size for x, y in zip(whole, part, strict=True) for size in (x // y, y)]
    if (axes := after_reshape(view.axes, shape)) is None:
        return None
    return view._replace(axes=axes[1::2], sharded=view.sharded + joined(axes[::2]))


def _cut(view: _View, cut: views.Cut) -> _View:
    before, taken, after = view.axes[: cut.axis], view.axes[cut.axis], view.axes[cut.axis + 1 :]
    if (parts := cut.parts(shape_of(view.axes))) and (axes := after_reshape(view.axes, parts)):
        taken, rest = axes[cut.axis : cut.axis + 2]
    else:  # some entries of a stack, which are no piece of the input's
        rest = (Piece(0, 1, cut.size),) if cut.size > 1 else ()
    return view._replace(axes=(*before, rest, *after), indexed=view.indexed + taken)


def _weight_axes(view: _View, axes: Axes) -> WeightAxes | None:
    groups = axes.batch, axes.contracted, axes.free
    stack, inputs, outputs = (list(joined(view.axes[i] for i in group)) for group in groups)
    if any(piece.axis >= 0 for piece in inputs + outputs) or not (inputs and outputs):
        return None
    stack += view.indexed
    for shards in reversed(view.sharded):  # they are what their own entries are
        inner = shards.axis, shards.stride
        kinds = (x for x in (inputs, outputs) for y in x if (y.axis, y.stride * y.size) == inner)
        next(kinds, stack).append(shards)
    return WeightAxes(tuple(x for x in stack if x.axis < 0), tuple(inputs), tuple(outputs))


def _weights(product: Value, chooser: Chooser, settings: Settings) -> Iterator[tuple[Value, Axes]]:
    """The operands of a product that the recipe is for."""
    if product.operation == DENSE:
        if (choice := chooser.choose(product)).recipe:
            yield product.inputs[choice.weight_side], product.axes[choice.weight_side]
    elif product.operation == RAGGED:
        numbers = product.parameters["ragged_dot_dimension_numbers"]
        ranks, experts = [x.aval.ndim for x in product.inputs[:2]], numbers.rhs_group_dimensions
        axes = split_axes(numbers.dot_dimension_numbers, ranks)[1]
        if experts and chooser.choose(product).recipe:
            free = tuple(axis for axis in axes.free if axis not in experts)
            yield product.inputs[1], Axes((*axes.batch, *experts), free, axes.contracted)
    elif product.equation.primitive in (product_p, moe_p):
        yield from _weights_of_ours(product, chooser, settings)


def _weights_of_ours(
    product: Value, chooser: Chooser, settings: Settings
) -> Iterator[tuple[Value, Axes]]:
    """Those of `linear`, `ragged_dot`, `moe` and the like, unless they ask for another recipe."""
    tree, site = product.parameters["tree"], product.site
    values, types = map(tree.unflatten, (product.inputs, types_of(product.equation.invars)))
    if product.equation.primitive is moe_p:
        pairs = [(values.layer.matrix(x), types.layer.matrix(x)) for x in MATRICES]
        recipes, rows = product.parameters["settings"].recipes, types.layer.hidden_shape[0]
        has_groups = True
    else:
        pairs = list(zip(values.weights, types.weights, strict=True))
        recipes, rows = [product.parameters["spec"].recipe], types.tokens.rows
        has_groups = types.groups is not None
    if not set(recipes) <= {None, settings.recipe}:
        return
    for operand, like in pairs:
        if like is None or like.is_quantized:
            continue
        batch, groups = ((), math.prod(like.batch)) if has_groups else (like.batch, None)
        p = Product(rows, like.rows, like.depth, batch, site.scope, site.source, groups=groups)
        is_layer = has_groups or not (batch or chooser.roles.is_router_or_head(product, p.n))
        if settings.where(p) if settings.where else is_layer and is_wide(p.k) and is_wide(p.n):
            yield operand.values, views.axes_of(like)
