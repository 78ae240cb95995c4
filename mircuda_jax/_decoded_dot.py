"""Products whose weight is decoded as it is read: one of four bits, or of a weight-only recipe.

The weight stays as it is stored, and the tokens are brought to it: their contracted axes are
merged, reordered and padded as its K is. A plain weight is quantized first, and is kept as the
operand's `source`, through which its gradient flows straight.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mircuda_jax._as_operands import agreed_recipe, as_operand, conflict
from mircuda_jax._core.groups import Groups
from mircuda_jax._core.operands import (
    STATIC,
    Axes,
    Operand,
    group_axes,
    split_axes,
    tokens_format,
    weight_format,
)
from mircuda_jax._core.packing import RUN
from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._jax.avals import Aval, spec_entries, typed_sharding, with_auto_axes, with_entries
from mircuda_jax._packed_array import PackedArray, is_packed, restacked
from mircuda_jax._primitives.product import product
from mircuda_jax._primitives.product.tangents import copies_of
from mircuda_jax._quantize import quantize_packed
from mircuda_jax._quantized_array import dequantized, is_quantized
from mircuda_jax._recipes import Recipe


class Decoding(NamedTuple):
    recipe: Recipe
    side: int  # which of a pair is the weight


def find_decoding(recipe: Recipe | None, pair: Sequence[Any], later: int) -> Decoding | None:
    """`None` for a product of any other kind. If both could be the weight, the `later` is."""
    made = [i for i in (later, 1 - later) if is_quantized(pair[i]) and pair[i].recipe]
    own = [i for i in made if pair[i].recipe.is_decoded]
    if recipe is None:
        return Decoding(pair[own[0]].recipe, own[0]) if own else None
    side = [*own, later if is_quantized(pair[later]) else [*made, later][0]][0]
    weight = pair[side]
    if is_quantized(weight) and (is_packed(weight) or recipe.is_packed):
        if not (is_packed(weight) and _meaning(recipe, weight) == _meaning(weight.recipe, weight)):
            raise conflict(recipe, weight)
        recipe = weight.recipe
    return Decoding(recipe, side) if recipe.is_decoded else None


def _meaning(recipe: Recipe, weight: PackedArray) -> Any:
    """A checkpoint's symmetric integers are `"int4"` too, so zero points are left out."""
    group = min(recipe.weight_block[0] or weight.depth, weight.depth)
    return recipe.storage, group, recipe.power_of_two_scales, tokens_format(recipe)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weight:
    """A weight as an operand, and which of the array's axes are its batch, rows and depth.

    Attributes:
        packed: the array, if it has four bits. Its K is the depth, or else the rows, as one axis.
    """

    operand: Operand
    axes: Axes = dataclasses.field(metadata=STATIC)
    packed: PackedArray | None = None

    @property
    def is_direct(self) -> bool:
        """Whether tokens and results need no more than a transposition."""
        w = self.packed
        return w is None or (w.order is None and len(w.roles[2]) == 1 and w.depth % RUN == 0)

    def to_depth(self, x: jax.Array, order: jax.Array | None) -> jax.Array:
        """Tokens that end in the contracted axes, as the operand takes them.

        `order` is the weight's, broadcast against them.
        """
        if self.packed is None or not self.operand.k_major:
            return x
        x = lax.collapse(x, x.ndim - len(self.axes.contracted))
        x = x if order is None else _taken(x, order)
        return _padded(x, self.operand.depth)

    def from_rows(self, y: jax.Array, order: jax.Array | None) -> jax.Array:
        """A product, ending in the free axes."""
        if self.packed is None or self.operand.k_major:
            return y
        y = y[..., : self.packed.depth]
        y = y if order is None else _taken(y, jnp.argsort(order))
        return y.reshape(*y.shape[:-1], *(self.packed.shape[axis] for axis in self.axes.free))


def _taken(x: jax.Array, order: jax.Array) -> jax.Array:
    if order.ndim == 1:
        return x.at[..., order].get(mode="clip", unique_indices=True)
    return jnp.take_along_axis(x, order, -1, mode="clip")


def _padded(x: jax.Array, size: int) -> jax.Array:
    padding = size - x.shape[-1]
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, padding)]) if padding else x


def as_weight(w: Any, axes: Axes, spec: Spec) -> Weight:
    """`w`, quantized by the spec's recipe unless it is already."""
    recipe = spec.recipe
    assert recipe is not None
    if is_packed(w):
        return _packed_weight(w, axes)
    if recipe.is_packed:
        w = _as_floats(w, np.dtype(np.float32))
        weight = _packed_weight(quantize_packed(w, recipe, axes.contracted, axes.batch), axes)
        like, depth = jax.typeof(weight.operand.values), weight.operand.depth

        def as_stored(w: jax.Array) -> jax.Array:
            stored = group_axes(w, axes.groups(k_major=True))
            return _padded(lax.collapse(stored, w.ndim - len(axes.contracted)), depth)

        values = with_auto_axes(as_stored, like, like.sharding.spec)(w)
        source = Operand(values, row_axes=len(axes.free))
        return dataclasses.replace(weight, operand=weight.operand.replace(source=source))
    operand = as_operand(w, axes)
    if is_quantized(w):
        if w.recipe is None or weight_format(w.recipe) != weight_format(recipe):
            agreed_recipe(recipe, [w], [operand])  # which refuses blocks that do not suit it
        return Weight(_standing_for(operand, w.dtype), axes)
    copy, _ = copies_of(operand, weight_format(recipe), None, None, spec)
    return Weight(_standing_for(copy, operand.values.dtype), axes)


def _standing_for(x: Operand, dtype: np.dtype) -> Operand:
    assert x.format is not None
    return x.replace(format=dataclasses.replace(x.format, stands_for=dtype))


def _packed_weight(w: PackedArray, axes: Axes) -> Weight:
    """Axes that are neither K nor N to this product join the batch, even if it sums over them."""
    w.check()
    _, rows, depth = w.roles
    along_depth = set(depth) <= set(axes.contracted)
    kept = tuple(axis for axis in rows if axis in (axes.free if along_depth else axes.contracted))
    if not (along_depth or (kept and set(depth) <= set(axes.free))):
        return Weight(as_operand(w.dequantize(), axes), axes)  # the product cuts across its groups
    w = restacked(jax.tree.map(lax.stop_gradient, w), [axis for axis in rows if axis not in kept])
    operand, stack = _standing_for(w.operand, w.dtype), w.roles[0]
    if along_depth:
        return Weight(operand, Axes(stack, kept, depth), w)
    return Weight(operand.T, Axes(stack, depth, kept), w)


def _as_floats(x: Any, otherwise: np.dtype) -> jax.Array:
    x = jnp.asarray(dequantized(x))
    is_wide_float = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize > 1
    return x if is_wide_float else x.astype(otherwise)


def _multiply(x: Any, rows: int, weight: Weight, groups: Groups | None, spec: Spec) -> jax.Array:
    """The product of K-major tokens with so many axes of `rows`: an array, or an operand."""
    if not weight.operand.is_quantized:
        spec = spec.replace(recipe=None)
    if not isinstance(x, Operand):
        format, depth = tokens_format(spec.recipe), weight.operand.depth_axes
        x = Operand(x, format=format, row_axes=rows, depth_axes=depth)
    spec = spec.replace(precision=None) if x.format else spec
    return product(Inputs(x, (weight.operand,), groups), spec)[0]


def _is_read_as_stored(x: Any, weight: Weight, spec: Spec) -> bool:
    """Whether the tokens are quantized already, as the recipe would quantize them."""
    format = tokens_format(spec.recipe)
    if not (format and is_quantized(x) and weight.packed is not None and weight.is_direct):
        return False
    return not is_packed(x) and jax.tree.leaves(x)[0].dtype == format.storage


def decoded_dot(
    pair: Sequence[Any], dimension_numbers: Any, side: int, result: Aval, spec: Spec
) -> jax.Array:
    """A `dot_general` whose weight is `pair[side]`."""
    both = split_axes(dimension_numbers, [x.ndim for x in pair])
    (x, x_axes), (w, w_axes) = ((pair[i], both[i]) for i in (1 - side, side))
    weight = as_weight(w, w_axes, spec)
    pairs = zip(w_axes.batch + w_axes.contracted, x_axes.batch + x_axes.contracted, strict=True)
    partners, batch = dict(pairs), weight.axes.batch
    shared = tuple(partners[axis] for axis in batch if axis in partners)
    arranged = Axes(shared, x_axes.free, tuple(map(partners.__getitem__, weight.axes.contracted)))
    summed = [i for i, axis in enumerate(batch) if axis in w_axes.contracted]

    # Each axis of a result is named by the weight's, or else by the tokens' plus the weight's rank.
    of_tokens = tuple(w.ndim + axis for axis in x_axes.free)
    made = [
        axis for axis in (*batch, *of_tokens, *weight.axes.free) if axis not in w_axes.contracted
    ]
    wanted = w_axes.batch + (of_tokens + w_axes.free if side else w_axes.free + of_tokens)

    def run(spec: Spec, x: Any, weight: Weight) -> jax.Array:
        order = _order_by_batch(weight, len(of_tokens))
        if len(shared) == len(batch) and _is_read_as_stored(x, weight, spec):
            tokens: Any = as_operand(x, arranged)
        else:
            tokens = group_axes(_as_floats(x, spec.dtype), arranged.groups(k_major=True))
            if len(shared) < len(batch) and (shared or order is not None):
                tokens = _for_whole_batch(
                    tokens, [a in partners for a in batch], weight.operand.batch
                )
            tokens = weight.to_depth(tokens, order)
        spec = spec.replace(dtype=np.dtype(np.float32)) if summed else spec
        y = weight.from_rows(_multiply(tokens, len(of_tokens), weight, None, spec), order)
        y = y.sum(summed).astype(result.dtype) if summed else y
        return y.transpose([made.index(axis) for axis in wanted])

    if not weight.is_direct or summed or len(shared) not in (0, len(batch)):
        return with_auto_axes(functools.partial(run, spec), result, result.sharding.spec)(x, weight)
    sharding = typed_sharding(result)
    entries = [spec_entries(result)[wanted.index(axis)] for axis in made]
    return run(spec.replace(sharding=sharding and with_entries(sharding, entries)), x, weight)


def _order_by_batch(weight: Weight, row_axes: int) -> jax.Array | None:
    order = None if weight.packed is None else weight.packed.order
    if order is None or order.ndim == 1:
        return order
    return jnp.expand_dims(order, range(order.ndim - 1, order.ndim - 1 + row_axes))


def _for_whole_batch(x: jax.Array, has_axis: Sequence[bool], batch: Sequence[int]) -> jax.Array:
    """Broadcasts tokens that have only some of a batch's axes."""
    rest = x.shape[sum(has_axis) :]
    axes = [i for i, is_there in enumerate([*has_axis, *[True] * len(rest)]) if is_there]
    return lax.broadcast_in_dim(x, (*batch, *rest), axes)


def decoded_ragged_dot(
    pair: Sequence[Any], axes: Sequence[Axes], groups: Groups, spec: Spec
) -> jax.Array:
    """`[rows, columns]`, for tokens and a stack of experts."""
    (x, w), (x_axes, w_axes) = pair, axes
    weight = as_weight(w, w_axes, spec)
    if weight.axes.batch != w_axes.batch:  # it was quantized as more, or fewer, than these experts
        weight = _as_experts(w, w_axes)
    partners = dict(zip(w_axes.contracted, x_axes.contracted, strict=True))
    arranged = Axes((), x_axes.free, tuple(map(partners.__getitem__, weight.axes.contracted)))

    def run(spec: Spec, x: Any, weight: Weight, groups: Groups) -> jax.Array:
        matrix = dataclasses.replace(weight, operand=weight.operand.merged())
        order = None if weight.packed is None else weight.packed.order
        order = None if order is None else order[groups.of_each_row()]
        if _is_read_as_stored(x, weight, spec):
            tokens: Any = as_operand(x, arranged).merged()
        else:
            tokens = group_axes(_as_floats(x, spec.dtype), arranged.groups(k_major=True))
            tokens = weight.to_depth(lax.collapse(tokens, 0, len(x_axes.free)), order)
            tokens = lax.collapse(tokens, 1)
        y = weight.from_rows(_multiply(tokens, 1, matrix, groups, spec), order)
        y = y.reshape(-1, *(w.shape[axis] for axis in weight.axes.free))
        y = y.transpose(0, *(1 + weight.axes.free.index(axis) for axis in w_axes.free))
        return y.reshape(-1, math.prod(y.shape[1:]))

    if weight.is_direct or spec.sharding is None:
        return run(spec, x, weight, groups)
    like = jax.core.ShapedArray((), spec.dtype, sharding=spec.sharding.update(spec=jax.P()))
    inner = functools.partial(run, spec.replace(sharding=None))
    return with_auto_axes(inner, like, spec.sharding.spec)(x, weight, groups)


def _as_experts(w: Any, axes: Axes) -> Weight:
    return Weight(as_operand(w.dequantize(), axes), axes)
