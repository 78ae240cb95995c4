"""Quantizes the weights of an NNX model's layers, which keep their classes and get two hooks."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from mircuda_jax._core.pieces import Piece, whole_axes
from mircuda_jax._jax.avals import typed_sharding
from mircuda_jax._models.quantize_params import quantize_along
from mircuda_jax._models.weight_axes import WeightAxes
from mircuda_jax._products import einsum
from mircuda_jax._quantize import quantize_weight
from mircuda_jax._quantized_array import QuantizedArray
from mircuda_jax._recipes import Recipe, RecipeLike, as_recipe, name_of
from mircuda_jax.flax._hooks import KeepQuantized, QuantizedDot, merged_sharding
from mircuda_jax.flax._moe import MoE

Model = TypeVar("Model")
Path = tuple[Any, ...]


def quantize_model(
    model: Model,
    recipe: RecipeLike = "fp8",
    where: Callable[[Path], bool] | None = None,
    *,
    einsums: bool = True,
) -> Model:
    """Quantizes the weights of an NNX model's `Linear`, `LinearGeneral` and `Einsum`, in place.

    Each kernel becomes a `QuantizedArray` of shape `[..., K, N]`, after any axes that stack layers.
    An `Einsum`'s keeps its shape. The experts of our `MoE` are quantized too, but not its router.

    Args:
        model: an NNX module, real or from `nnx.eval_shape`. It is returned.
        where: takes a layer's path, such as `("blocks", 0, "up")`. By default the layers are those
            whose K and N are at least 128 and whose N is under 32000, except inside `WeightNorm`
            and `SpectralNorm`.
        einsums: `False` leaves every `Einsum` alone, as in a model that release 0.1.0 saved.

    Example:
        >>> quantize_model(model, "fp8", where=lambda path: "head" not in path)
    """
    chosen = as_recipe(recipe)
    if chosen is None:
        raise ValueError("quantize_model needs a recipe, not None")
    if not isinstance(model, nnx.Module):
        raise TypeError(f"quantize_model needs a Flax NNX module, not {type(model).__name__}")
    if where is not None and not callable(where):
        raise TypeError(f"where must be a function of a layer's path, or None, not {where!r}")

    # Every layer is checked before the first is changed.
    layers, experts, normalized = [], [], _normalized(model)
    for path, layer in nnx.iter_graph(model):
        if isinstance(layer, MoE) and (where(path) if where else _has_wide_experts(layer)):
            experts += _plain_experts(path, layer, chosen)
        is_einsum = einsums and isinstance(layer, nnx.Einsum)
        if not (is_einsum or isinstance(layer, nnx.Linear | nnx.LinearGeneral)):
            continue
        is_normalized = id(layer) in normalized
        is_wanted = where(path) if where else _suits_by_size(layer) and not is_normalized
        if is_wanted and is_normalized:
            raise ValueError(
                f"the layer at {path} cannot be quantized: a WeightNorm or SpectralNorm rewrites"
                " its kernel at every call. Leave it out with `where`."
            )
        if is_wanted and _needs_quantizing(path, layer, chosen):
            layers.append(layer)

    # A new variable, because the old one may also belong to something else, such as an embedding.
    sharers: dict[Any, list[Any]] = {}
    for layer in layers:
        form = _einsum_axes(layer) if isinstance(layer, nnx.Einsum) else _features(layer)
        sharers.setdefault((id(layer.kernel), form), []).append(layer)
    for (_, form), group in sharers.items():
        kernel = _quantized_variable(group[0].kernel, form, chosen)
        for layer in group:
            layer.kernel = kernel
            _set_hooks(layer)
    for layer, name in experts:
        *_, inputs, outputs = (variable := getattr(layer, name)).get_value().shape
        setattr(layer, name, _quantized_variable(variable, ((inputs,), (outputs,)), chosen))
        layer.recipe = None  # the matrices now have their own
    return model


def _has_wide_experts(layer: MoE) -> bool:
    return min(layer.w_up.get_value().shape[-2:]) >= 128


def _plain_experts(path: Path, layer: MoE, recipe: Recipe) -> list[tuple[MoE, str]]:
    names = "w_gate", "w_up", "w_down"
    return [(layer, x) for x in names if not _has_recipe(path, getattr(layer, x), recipe)]


def _has_recipe(path: Path, variable: nnx.Variable, recipe: Recipe) -> bool:
    """Whether it is quantized already. Another recipe is an error."""
    kernel = variable.get_value()
    if isinstance(kernel, QuantizedArray) and kernel.recipe != recipe:
        raise ValueError(
            f"the layer at {path} is already quantized, and not by {name_of(recipe)!r}"
        )
    return isinstance(kernel, QuantizedArray)


def _set_hooks(layer: Any) -> None:
    layer.promote_dtype = KeepQuantized.of(layer.promote_dtype)
    if isinstance(layer, nnx.Einsum):
        layer.einsum_op = einsum
    else:
        layer.dot_general = QuantizedDot(_features(layer)[1])
    if isinstance(layer, nnx.LinearGeneral):
        layer.dot_general_cls = None


def _einsum_axes(layer: nnx.Einsum) -> WeightAxes:
    """Of the kernel, after any axes that stack layers."""
    tokens, kernel, result = re.split(",|->", layer.einsum_str)
    kernel = kernel.replace("...", "." * (len(layer.kernel_shape) - len(kernel) + 3))
    shape = layer.kernel.get_value().shape
    names = [None] * (len(shape) - len(kernel)) + list(kernel)
    stack, inputs, outputs = (list[Piece]() for _ in range(3))
    for name, pieces in zip(names, whole_axes(shape), strict=True):
        if name is None or (name in tokens and name in result):
            stack += pieces
        elif name in tokens:
            inputs += pieces
        else:
            outputs += pieces
    return WeightAxes(tuple(stack), tuple(inputs), tuple(outputs))


def _suits_by_size(layer: Any) -> bool:
    """A checkpoint is restored into a model that this rule has quantized, so it must not change."""
    k, n = map(math.prod, _features(layer))
    return k >= 128 and 128 <= n < 32000


def _normalized(model: nnx.Module) -> set[int]:
    """The ids of everything inside a module that normalizes the weights that it wraps."""
    return {
        id(inner)
        for _, module in nnx.iter_graph(model)
        if isinstance(module, nnx.WeightNorm | nnx.SpectralNorm)
        for _, inner in nnx.iter_graph(module)
    }


def _features(layer: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if isinstance(layer, nnx.Linear):
        return (layer.in_features,), (layer.out_features,)
    if isinstance(layer, nnx.Einsum):
        _, inputs, outputs = _einsum_axes(layer)
        return tuple(x.size for x in inputs), tuple(x.size for x in outputs)
    return tuple(layer.in_features), tuple(layer.out_features)


def _needs_quantizing(path: Path, layer: Any, recipe: Recipe) -> bool:
    kernel = layer.kernel.get_value()
    if _has_recipe(path, layer.kernel, recipe):
        return False
    is_einsum = isinstance(layer, nnx.Einsum)
    features = tuple(layer.kernel_shape) if is_einsum else sum(_features(layer), ())
    if kernel.shape[-len(features) :] != features:
        raise ValueError(
            f"the kernel of the layer at {path} has shape {kernel.shape}, which does not end in"
            f" {features}. Stack layers on leading axes, or leave this one out with `where`."
        )
    if not jnp.issubdtype(kernel.dtype, jnp.floating):
        raise TypeError(f"the kernel of the layer at {path} is {kernel.dtype}, not floating-point")
    return True


def _quantized_variable(variable: nnx.Variable, form: Any, recipe: Recipe) -> nnx.Variable:
    """`form` is an `Einsum`'s axes, or another layer's features."""
    kernel, metadata = variable.get_value(), {**variable.get_metadata(), "ref": False}
    if isinstance(form, WeightAxes):
        return type(variable).from_metadata(quantize_along(kernel, form, recipe), metadata)
    inputs, outputs = form
    leading = kernel.ndim - len(inputs) - len(outputs)
    shape = (*kernel.shape[:leading], math.prod(inputs), math.prod(outputs))
    runs = len(inputs), len(outputs)
    quantize = functools.partial(_quantize, shape=shape, runs=runs, recipe=recipe)
    is_abstract = isinstance(kernel, jax.ShapeDtypeStruct)
    value = jax.eval_shape(quantize, kernel) if is_abstract else quantize(kernel)

    names = metadata.get("out_sharding")
    if names and shape != kernel.shape:
        metadata["out_sharding"] = merged_sharding(names, runs)
    return type(variable).from_metadata(value, metadata)


@functools.partial(jax.jit, static_argnames=("shape", "runs", "recipe"))
def _quantize(
    kernel: jax.Array, shape: tuple[int, ...], runs: tuple[int, int], recipe: Recipe
) -> QuantizedArray:
    typed = typed_sharding(jax.typeof(kernel))
    merged = typed and merged_sharding(typed, runs, kernel.ndim)
    return quantize_weight(lax.reshape(kernel, shape, out_sharding=merged), recipe)
