"""Recipes: how the operands of a product, and of its gradients, are quantized."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

E4M3, E5M2, INT8 = np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2), np.dtype(np.int8)
STORAGES = E4M3, E5M2, INT8

Block = tuple[int | None, ...]


def as_block(block: Any, name: str = "block") -> Block:
    """Checks a block that a user gave: positive sizes, with `None` for a whole axis."""
    try:
        sizes = tuple(None if size is None else operator.index(size) for size in block)
    except TypeError:
        raise TypeError(f"{name} must be a sequence of integers or None, not {block!r}") from None
    if any(size is not None and size < 1 for size in sizes):
        raise ValueError(f"{name} must have positive sizes, not {block!r}")
    return sizes


def as_storage(storage: DTypeLike, name: str = "storage") -> np.dtype:
    """Checks a type that values are to be quantized to."""
    dtype = np.dtype(storage)
    if dtype not in STORAGES:
        raise ValueError(f"{name} must be {E4M3}, {E5M2} or {INT8}, not {dtype}")
    return dtype


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How a product is quantized. The defaults are the preset `"fp8"`.

    Attributes:
        storage: the type of quantized activations and weights: e4m3, e5m2 or int8.
        gradient_storage: the FP8 type of quantized gradients. With `None`, and always with int8
            storage, the backward pass is not quantized.
        activation_block: the (tokens, contraction) extent of one scale of an activation or a
            gradient. `None` is the whole axis. In the weight gradient, tokens are the contraction.
        weight_block: the (contraction, outputs) extent of one scale of a weight.
        power_of_two_scales: rounds each scale up to a power of two.

    Example:
        >>> mx.dot(x, w, recipe=mx.Recipe(gradient_storage=jnp.float8_e5m2))
    """

    storage: DTypeLike = E4M3
    gradient_storage: DTypeLike | None = E4M3
    activation_block: Sequence[int | None] = (1, 128)
    weight_block: Sequence[int | None] = (128, 128)
    power_of_two_scales: bool = False

    def __post_init__(self) -> None:
        storage, gradients = as_storage(self.storage), self.gradient_storage
        gradients = None if gradients is None else as_storage(gradients, "gradient_storage")
        if gradients == INT8:
            raise ValueError("gradient_storage must be an FP8 type or None, not int8")
        if storage == INT8 and gradients == E5M2:  # e4m3 is the default, so it asks for nothing
            raise ValueError("int8 storage leaves gradients unquantized: drop gradient_storage")
        checked: dict[str, Any] = {"storage": storage}
        checked["gradient_storage"] = None if storage == INT8 else gradients
        for name in "activation_block", "weight_block":
            checked[name] = as_block(getattr(self, name), name)
            if len(checked[name]) != 2:
                raise ValueError(f"{name} must have two sizes, not {getattr(self, name)!r}")
        checked["power_of_two_scales"] = bool(self.power_of_two_scales)
        for name, value in checked.items():
            object.__setattr__(self, name, value)


PRESETS = {
    "fp8": Recipe(),
    "fp8_rowwise": Recipe(activation_block=(1, None), weight_block=(None, 1)),
    "fp8_tensorwise": Recipe(activation_block=(None, None), weight_block=(None, None)),
    "int8": Recipe(INT8, None, activation_block=(1, None), weight_block=(None, 1)),
}

RecipeLike = Recipe | str | None


def as_recipe(recipe: RecipeLike) -> Recipe | None:
    if recipe is None or isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, str) and recipe in PRESETS:
        return PRESETS[recipe]
    raise ValueError(
        f"unknown recipe {recipe!r}: use None, a mircuda_jax.Recipe, or one of {list(PRESETS)}"
    )


def name_of(recipe: Recipe | None) -> RecipeLike:
    """A preset's name, or else the recipe itself."""
    return next((name for name, preset in PRESETS.items() if preset == recipe), recipe)
