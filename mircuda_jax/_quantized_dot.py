"""A `dot_general` with a recipe or a quantized operand, as a product of flattened operands."""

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
    split_axes,
    swap_trailing,
    swapped_axes,
    weight_format,
)
from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._jax.avals import Aval, spec_entries, typed_sharding, with_auto_axes, with_entries
from mircuda_jax._jax.equations import unknown_dot_parameters
from mircuda_jax._jax.tracing import Dot, Traced
from mircuda_jax._options import Options
from mircuda_jax._primitives.plain_dot import plain_dot
from mircuda_jax._primitives.product import product
from mircuda_jax._quantized_array import QuantizedArray
from mircuda_jax._recipes import PRESETS, Recipe, name_of
from mircuda_jax._xla.blocks import spread


def dequantized(x: Any) -> Any:
    return x.dequantize() if isinstance(x, QuantizedArray) else x


def can_quantize(pair: Sequence[Any], result: Aval) -> bool:
    """Only a product that is not empty, and gives floats of at most 32 bits."""
    is_narrow_float = jnp.issubdtype(result.dtype, jnp.floating) and result.dtype.itemsize <= 4
    return is_narrow_float and all(x.size for x in pair)


def any_dot(recipe: Recipe | None, options: Options, has_weight: bool = True) -> Dot:
    """The replacement for `dot_general` that quantizes where it is asked to, and can.

    The weight is the operand with the later position. With none, both are scaled as activations.
    """

    def dot(lhs: Traced, rhs: Traced, parameters: dict[str, Any], result: Aval) -> jax.Array:
        pair = lhs.value, rhs.value
        (contracted, _), _ = numbers = parameters["dimension_numbers"]
        is_asked = recipe or any(isinstance(x, QuantizedArray) for x in pair)
        if not (is_asked and contracted and can_quantize(pair, result)):
            lhs, rhs = (Traced(dequantized(x)) for x in pair)
            return plain_dot(options)(lhs, rhs, parameters, result)
        if unknown := unknown_dot_parameters(parameters):
            raise ValueError(f"{unknown[0]} cannot be combined with quantization")
        weight_is_first = lhs.position > rhs.position
        return _product(pair, numbers, weight_is_first, result, recipe, options, has_weight)

    return dot


def _product(
    pair: Sequence[Any],
    dimension_numbers: Any,
    weight_is_first: bool,
    result: Aval,
    recipe: Recipe | None,
    options: Options,
    has_weight: bool,
) -> jax.Array:
    if weight_is_first:
        pair, dimension_numbers = pair[::-1], [axes[::-1] for axes in dimension_numbers]
    axes = split_axes(dimension_numbers, [x.ndim for x in pair])
    tokens, weight = (as_operand(x, its_axes) for x, its_axes in zip(pair, axes, strict=True))
    recipe = agreed_recipe(recipe, pair, (tokens, weight))

    is_swapped = tokens.is_quantized and not weight.is_quantized and _is_weight(tokens, recipe)
    if is_swapped:
        tokens, weight = weight, tokens
    tokens = tokens.replace(format=tokens.format or activation_format(recipe))
    second_format = weight_format(recipe) if has_weight else activation_format(recipe)
    weight = weight.replace(format=weight.format or second_format)
    inputs, sharding = Inputs(tokens, (weight,)), typed_sharding(result)
    spec = Spec(result.dtype, options, recipe, sharding=sharding)
    if is_swapped == weight_is_first:
        return product(inputs, spec)[0]
    # The tokens are the right operand, so the product is computed transposed.
    order = swapped_axes(result.ndim, weight.row_axes, tokens.row_axes)
    entries = [spec_entries(result)[axis] for axis in order]
    (y,) = product(inputs, spec.replace(sharding=sharding and with_entries(sharding, entries)))
    return swap_trailing(y, tokens.row_axes, weight.row_axes)


def as_operand(x: Any, axes: Axes) -> Operand:
    """An array as it is stored. Where its blocks would not survive a merge, they are made finer."""
    if not isinstance(x, QuantizedArray):
        is_wide_float = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize > 1
        return arrange(jnp.asarray(x) if is_wide_float else jnp.asarray(x, np.float32), axes)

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


def _is_weight(first: Operand, recipe: Recipe) -> bool:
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
            raise ValueError(
                f"recipe={name_of(recipe)!r} conflicts with an operand that is already quantized:"
                f" {array!r}. Leave the recipe out to use the operand's own."
            )
    return recipe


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
