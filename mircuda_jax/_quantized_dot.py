"""A `dot_general` with a recipe or a quantized operand, as a product of flattened operands."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from mircuda_jax._as_operands import agreed_recipe, as_operand, is_weight
from mircuda_jax._core.operands import (
    activation_format,
    split_axes,
    swap_trailing,
    swapped_axes,
    weight_format,
)
from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._decoded_dot import decoded_dot, find_decoding
from mircuda_jax._jax.avals import Aval, spec_entries, typed_sharding, with_entries
from mircuda_jax._jax.equations import unknown_dot_parameters
from mircuda_jax._jax.tracing import Dot, Traced
from mircuda_jax._options import Options
from mircuda_jax._primitives.plain_dot import plain_dot
from mircuda_jax._primitives.product import product
from mircuda_jax._quantized_array import dequantized, is_quantized
from mircuda_jax._recipes import Recipe
from mircuda_jax._reshaped_array import ReshapedArray, as_matrix, is_read_in_place, reshaped_dot


def can_quantize(pair: Sequence[Any], result: Aval) -> bool:
    """Only a product that is not empty, and gives floats of at most 32 bits."""
    is_narrow_float = jnp.issubdtype(result.dtype, jnp.floating) and result.dtype.itemsize <= 4
    return is_narrow_float and all(x.size for x in pair)


def any_dot(recipe: Recipe | None, options: Options, has_weight: bool = True) -> Dot:
    """The replacement for `dot_general` that quantizes where it is asked to, and can.

    The weight is the operand with the later position. With none, both are scaled as activations,
    which a recipe of four bits, or for weights only, leaves as they are.
    """

    def dot(lhs: Traced, rhs: Traced, parameters: dict[str, Any], result: Aval) -> jax.Array:
        pair = lhs.value, rhs.value
        (contracted, _), _ = numbers = parameters["dimension_numbers"]
        is_asked = any(map(is_quantized, pair)) or (
            recipe and (has_weight or not recipe.is_decoded)
        )
        if not (is_asked and contracted and can_quantize(pair, result)):
            lhs, rhs = (Traced(dequantized(x)) for x in pair)
            return plain_dot(options)(lhs, rhs, parameters, result)
        if unknown := unknown_dot_parameters(parameters):
            raise ValueError(f"{unknown[0]} cannot be combined with quantization")
        if not all(is_read_in_place(pair, side, numbers) for side in (0, 1)):
            lhs, rhs = (Traced(as_matrix(x.value), x.position) for x in (lhs, rhs))
            return dot(lhs, rhs, parameters, result)
        if any(isinstance(x, ReshapedArray) for x in pair):
            return reshaped_dot(dot, lhs, rhs, parameters, result)
        weight_is_first = lhs.position > rhs.position
        if decoding := find_decoding(recipe, pair, 0 if weight_is_first else 1):
            spec = Spec(result.dtype, options, decoding.recipe, parameters["precision"])
            return decoded_dot(pair, numbers, decoding.side, result, spec)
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

    is_swapped = tokens.is_quantized and not weight.is_quantized and is_weight(tokens, recipe)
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
