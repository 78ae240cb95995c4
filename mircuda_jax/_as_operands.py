"""Brings arrays of 8 bits or more into a product: as operands, under a recipe that suits them."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mircuda_jax._core.operands import (
    Axes,
    Format,
    Operand,
    activation_format,
    arrange,
    block_count,
    covers,
    group_axes,
    weight_format,
)
from mircuda_jax._jax.avals import with_auto_axes
from mircuda_jax._quantized_array import QuantizedArray
from mircuda_jax._recipes import PRESETS, Recipe, name_of
from mircuda_jax._xla.blocks import spread


def as_operand(x: Any, axes: Axes) -> Operand:
    """An array as it is stored. Where its blocks would not survive a merge, they are made finer."""
    if not isinstance(x, QuantizedArray):
        is_wide_float = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize > 1
        return arrange(jnp.asarray(x) if is_wide_float else jnp.asarray(x, np.float32), axes)

    assert not (x.recipe and x.recipe.is_packed), "see `_decoded_dot`"
    x.check()
    stored = x.stored_axes
    values, scales = map(lax.stop_gradient, jax.tree.leaves(x))
    scales = scales.astype(np.float32)  # a tree-wide cast may have narrowed them
    k_major = axes.is_k_major(x.shape, np.argsort(stored).tolist())
    extents = {}
    for group in axes.groups(k_major):
        wanted = [1] * len(group) if group is axes.batch and group else _mergeable_block(x, group)
        for axis, extent in zip(group, wanted, strict=True):
            own = x.full_block[axis]
            if extent is not None and extent != own:
                times = None if own is None else own // extent
                scales = _spread(scales, stored[axis], times, block_count(x.shape[axis], extent))
        extents[group] = wanted[-1] if group else 1
    groups = [[stored[axis] for axis in group] for group in axes.groups(k_major)]
    format = Format(values.dtype, extents[axes.free], extents[axes.contracted])
    operand = Operand(
        group_axes(values, groups), group_axes(scales, groups), format, k_major, k_major
    )
    return operand.replace(row_axes=len(axes.free), depth_axes=len(axes.contracted))


def _spread(scales: jax.Array, axis: int, times: int | None, count: int) -> jax.Array:
    like, repeat = jax.typeof(scales), functools.partial(spread, axis=axis, times=times, size=count)
    return with_auto_axes(repeat, like, like.sharding.spec)(scales)


def _mergeable_block(x: QuantizedArray, group: Sequence[int]) -> list[int | None]:
    """The coarsest blocks, within the array's own, that are still runs once the axes are merged."""
    block = [x.full_block[axis] for axis in group]
    if len(group) < 2:
        return block
    if None in block and all(covers(x.full_block[axis], x.shape[axis]) for axis in group):
        return [None] * len(group)
    size = x.shape[group[-1]]
    return [*[1] * (len(group) - 1), math.gcd(block[-1] or size, size)]


def _has_format(operand: Operand, format: Format) -> bool:
    assert operand.format is not None

    def meaning(format: Format) -> tuple[Any, ...]:
        rows, depth = operand.rows, operand.depth
        return format.storage, min(format.rows or rows, rows), min(format.depth or depth, depth)

    return meaning(operand.format) == meaning(format)


def is_weight(first: Operand, recipe: Recipe) -> bool:
    """Whether a first operand is quantized as a weight is, as in `w @ x`.

    The other operand then holds the tokens, which must not share scales.
    """
    assert first.format is not None
    if _has_format(first, activation_format(recipe)):
        return False
    return first.format.rows != 1 or _has_format(first, weight_format(recipe))


def agreed_recipe(
    recipe: Recipe | None, pair: Sequence[Any], operands: Sequence[Operand]
) -> Recipe:
    """The recipe that was asked for if the quantized operands suit it, or else the last one's.

    `operands` are what `as_operand` made of the `pair`.
    """
    quantized = [(x, y) for x, y in zip(pair, operands, strict=True) if y.is_quantized][::-1]
    if recipe is None:
        array, operand = quantized[0]
        return array.recipe or _recipe_of(operand)
    formats = activation_format(recipe), weight_format(recipe), weight_format(recipe).T
    for array, operand in quantized:
        rounding = (array.recipe or recipe).power_of_two_scales
        is_suited = any(_has_format(operand, format) for format in formats)
        if not is_suited or rounding != recipe.power_of_two_scales:
            raise conflict(recipe, array)
    return recipe


def conflict(recipe: Recipe, array: QuantizedArray) -> ValueError:
    own = f" by {name_of(array.recipe)!r}" if array.recipe else ""
    return ValueError(
        f"recipe={name_of(recipe)!r} conflicts with an operand that is already quantized{own}:"
        f" {array!r}. Leave the recipe out to use the operand's own."
    )


def _recipe_of(operand: Operand) -> Recipe:
    """The preset whose blocks are most like an operand's, with the operand's storage."""
    assert operand.format is not None
    sizes = (operand.format.rows, operand.rows), (operand.format.depth, operand.depth)
    rows_are_whole, depth_is_whole = (
        covers(block, size) and block not in (1, 128) for block, size in sizes
    )
    name = "fp8"
    if operand.format.rows is None and operand.format.depth is None:
        name = "fp8_tensorwise"
    elif depth_is_whole or (rows_are_whole and operand.format.depth == 1):
        name = "fp8_rowwise"
    return dataclasses.replace(PRESETS[name], storage=operand.format.storage)
