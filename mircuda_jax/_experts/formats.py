"""In which form a layer's products get their operands: quantized or not, gathered or copied.

Quantizing a plain matrix reads all of it, which an expert's few rows do not earn back. So each
product gets the recipe only if the planner expects that to be no slower on an H100. Every platform
asks the same question, of shapes alone, and so gives the same values.
"""

import dataclasses
import functools

import jax
import numpy as np

from mircuda_jax._core.groups import Groups
from mircuda_jax._core.operands import Format, Operand, tokens_format, weight_format
from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._cuda.choice import choose
from mircuda_jax._cuda.problems import NoKernel
from mircuda_jax._experts.layer import Layer, Settings
from mircuda_jax._options import Options
from mircuda_jax._planning.costs import gathering_microseconds, pass_microseconds
from mircuda_jax._planning.device import H100
from mircuda_jax._recipes import Recipe

_MICROSECONDS_PER_BYTE = 1 / 2.85e6
_TOLERANCE = 5  # microseconds, which is less than the estimates can tell apart


def token_format(recipe: Recipe | None) -> Format | None:
    """Tokens never share a scale, which would carry one's NaN to the others."""
    format = tokens_format(recipe)
    return format and dataclasses.replace(format, rows=1)


def gradient_format(recipe: Recipe | None) -> Format | None:
    if (format := token_format(recipe)) is None or not recipe or recipe.gradient_storage is None:
        return None
    return dataclasses.replace(format, storage=np.dtype(recipe.gradient_storage))


def forward_recipe(layer: Layer, name: str, settings: Settings) -> Recipe | None:
    """For the product with a matrix."""
    return _for_rows(layer, layer.matrix(name), name == "down", settings.recipe(name), settings)


def backward_recipe(layer: Layer, name: str, settings: Settings) -> Recipe | None:
    """For the product with its transpose. A stored matrix is read as it is stored."""
    matrix = layer.matrix(name)
    recipe = settings.recipe(name) if matrix.is_quantized else _of_gradients(name, settings)
    return _for_rows(layer, matrix.T, name != "down", recipe, settings)


def gradient_recipe(layer: Layer, name: str, settings: Settings) -> Recipe | None:
    """For the product that gives its gradient."""
    matrix, rows, recipe = layer.matrix(name), layer.hidden_shape[0], _of_gradients(name, settings)
    if recipe is None or _is_fixed(layer, settings):
        return recipe
    # The gate's gradient and the up product's share their copy of the tokens.
    sharing = 1 if name == "down" else len(layer.first)
    traffic = layer.hidden_shape[0] * layer.hidden_shape[1] * _traffic(layer.x)
    traffic += (layer.x.size * layer.x.dtype.itemsize + rows * layer.x.shape[1]) / sharing
    # Without the recipe they are gathered too.
    gathering = min(_gathering(layer), _copying(layer) / sharing)
    traffic -= gathering / _MICROSECONDS_PER_BYTE
    shapes = (matrix.depth, rows), (matrix.rows, rows)
    return _if_no_slower(recipe, *shapes, layer.expert_count, layer.x.dtype, traffic)


def copies_tokens(layer: Layer, products: int) -> bool:
    """Whether so many products with no recipe are faster from one copy of each row's token than if
    each gathers. A wide matrix has many tiles, each of which would gather again."""
    return products * _gathering(layer) > _copying(layer)


def _copying(layer: Layer) -> float:
    (tokens, width), rows = layer.x.shape, layer.hidden_shape[0]
    return pass_microseconds((tokens + rows) * width * layer.x.dtype.itemsize)


def _gathering(layer: Layer) -> float:
    """The microseconds that a product loses by gathering. All of a layer's are of one size."""
    if layer.x.dtype.itemsize != 2:  # XLA gathers these in any case
        return 0
    rows, hidden = layer.hidden_shape
    return gathering_microseconds(rows, hidden, layer.x.shape[1])


def _of_gradients(name: str, settings: Settings) -> Recipe | None:
    recipe = settings.recipe(name)
    return recipe if recipe and recipe.gradient_storage is not None else None


def _is_fixed(layer: Layer, settings: Settings) -> bool:
    """Whether the number of tokens is unknown, or must make no difference."""
    sizes = (size for x in jax.tree.leaves(layer) for size in x.shape)
    return settings.options.batch_invariant or not all(isinstance(size, int) for size in sizes)


def _traffic(x: jax.Array) -> int:
    """The bytes that quantizing moves for each value."""
    return x.dtype.itemsize + 1


def _for_rows(
    layer: Layer, matrix: Operand, contracts_hidden: bool, recipe: Recipe | None, settings: Settings
) -> Recipe | None:
    if recipe is None or matrix.is_quantized or _is_fixed(layer, settings):
        return recipe
    rows, dtype = layer.hidden_shape[0], layer.x.dtype
    # Each token is quantized once, and each row of hidden values.
    lines = rows if contracts_hidden else layer.x.shape[0]
    traffic = lines * matrix.depth * _traffic(layer.x)
    size = matrix.rows * matrix.depth
    traffic += min(layer.expert_count, rows) * size * _traffic(matrix.values)
    if matrix.values.dtype != dtype:  # without the recipe it is converted
        traffic -= layer.expert_count * size * (matrix.values.dtype.itemsize + dtype.itemsize)
    shapes = (rows, matrix.depth), (layer.expert_count, matrix.rows, matrix.depth)
    return _if_no_slower(recipe, *shapes, layer.expert_count, dtype, traffic)


@functools.lru_cache(maxsize=1024)
def _if_no_slower(
    recipe: Recipe,
    left: tuple[int, ...],
    right: tuple[int, ...],
    count: int,
    dtype: np.dtype,
    traffic: float,
) -> Recipe | None:
    """For K-major operands of these shapes, whose quantizers move so many bytes."""
    a, b = (Operand(jax.ShapeDtypeStruct(shape, dtype)) for shape in (left, right))
    rows = a.rows if b.batch else a.depth
    groups = Groups(jax.ShapeDtypeStruct((count,), np.int32), None, rows)
    plain, spec = Inputs(a, (b,), groups), Spec(dtype, Options(device=H100))
    second = weight_format(recipe) if b.batch else token_format(recipe)
    pending = plain.with_operands(
        [a.replace(format=token_format(recipe)), b.replace(format=second)]
    )
    try:
        gain = choose(plain, spec).microseconds
        gain -= choose(pending, spec.replace(recipe=recipe)).microseconds
    except NoKernel:
        return recipe
    return recipe if gain + _TOLERANCE >= traffic * _MICROSECONDS_PER_BYTE else None
