"""Recipes: how the operands of a product, and of its gradients, are quantized."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

E4M3, E5M2, INT8 = np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2), np.dtype(np.int8)
INT4, E2M1 = np.dtype(jnp.int4), np.dtype(jnp.float4_e2m1fn)
STORAGES, PACKED_STORAGES = (E4M3, E5M2, INT8), (INT4, E2M1)
CENTRED = np.dtype(np.int16)  # a checkpoint's 8-bit codes less their zero points need nine bits
_BY_STORAGE: Any = object()  # the default of a field that depends on the storage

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


def as_storage(
    storage: DTypeLike, name: str = "storage", choices: Sequence[np.dtype] = STORAGES
) -> np.dtype:
    """Checks a type that values are to be quantized to."""
    dtype = np.dtype(storage)
    if dtype not in choices:
        listed = ", ".join(map(str, choices[:-1]))
        advice = "; quantize_weight makes 4-bit arrays" if dtype in PACKED_STORAGES else ""
        raise ValueError(f"{name} must be {listed} or {choices[-1]}, not {dtype}{advice}")
    return dtype


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How a product is quantized. The defaults are the preset `"fp8"`.

    Attributes:
        storage: the type of quantized weights: e4m3, e5m2 or int8, which activations then take
            too; or `jnp.int4` or `jnp.float4_e2m1fn`, which change the other defaults to those
            of `"int4"`, and of `"nvfp4"` or, with `power_of_two_scales`, `"mxfp4"`.
        gradient_storage: the FP8 type of quantized gradients. With `None`, and always unless both
            operands are FP8, the backward pass is not quantized.
        activation_block: the (tokens, contraction) extent of one scale of an activation or a
            gradient. `None` is the whole axis. In the weight gradient, tokens are the contraction.
        weight_block: the (contraction, outputs) extent of one scale of a weight. With four bits it
            is `(group, 1)`, for a group of 16, 32, 64, a multiple of 128, or `None`.
        power_of_two_scales: rounds each scale up to a power of two.
        weight_only: leaves activations as they are. Without it, those of int4 weights are e4m3.
        zero_points: gives each group of an int4 weight its own zero. By default, weight-only
            recipes do.

    Example:
        >>> mx.dot(x, w, recipe=mx.Recipe(gradient_storage=jnp.float8_e5m2))
        >>> q = mx.quantize_weight(w, mx.Recipe(jnp.int4, weight_block=(32, 1)))
    """

    storage: DTypeLike = E4M3
    gradient_storage: DTypeLike | None = E4M3
    activation_block: Sequence[int | None] = _BY_STORAGE
    weight_block: Sequence[int | None] = _BY_STORAGE
    power_of_two_scales: bool = False
    weight_only: bool = _BY_STORAGE
    zero_points: bool = _BY_STORAGE

    def __post_init__(self) -> None:
        def settle(name: str, default: Any, check: Any = lambda value, name: bool(value)) -> None:
            given = getattr(self, name)
            object.__setattr__(self, name, default if given is _BY_STORAGE else check(given, name))

        settle("storage", E4M3, _as_weight_storage)
        settle("power_of_two_scales", False)
        settle("weight_only", self.is_packed)
        settle("zero_points", self.storage == INT4 and self.weight_only)
        settle("gradient_storage", E4M3, self._as_gradient_storage)
        if self.is_packed:
            group = 128 if self.storage == INT4 else 32 if self.power_of_two_scales else 16
            settle("activation_block", (1, None), _as_matrix_block)
            settle("weight_block", (group, 1), _as_matrix_block)
            self._check_four_bits()
        else:
            settle("activation_block", (1, 128), _as_matrix_block)
            settle("weight_block", (128, 128), _as_matrix_block)
        if self.zero_points and self.storage != INT4:
            raise ValueError(f"only int4 weights have zero points, and these are {self.storage}")
        if self.weight_only:  # it means nothing, and so must not tell two recipes apart
            object.__setattr__(self, "activation_block", (1, None))

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """A pickle of an earlier release lacks the later fields, which then take their defaults."""
        vars(self).update(vars(Recipe(**fields)))

    @property
    def is_packed(self) -> bool:
        """Whether weights have four bits."""
        return self.storage in PACKED_STORAGES

    @property
    def is_decoded(self) -> bool:
        """Whether weights are narrower than activations, and are widened as they are read."""
        return self.is_packed or self.weight_only

    def _as_gradient_storage(self, given: DTypeLike | None, name: str) -> np.dtype | None:
        storage = None if given is None else as_storage(given, name)
        if storage == INT8:
            raise ValueError("gradient_storage must be an FP8 type or None, not int8")
        if self.storage in (E4M3, E5M2) and not self.weight_only:
            return storage
        if storage == E5M2:  # e4m3 is the default, so it asks for nothing
            kind = "a weight-only recipe" if self.weight_only else f"{self.storage} storage"
            raise ValueError(f"{kind} leaves gradients unquantized: drop gradient_storage")
        return None

    def _check_four_bits(self) -> None:
        group, outputs = self.weight_block
        if outputs != 1 or not (group in (None, 16, 32, 64) or (group or 0) % 128 == 0):
            raise ValueError(
                "the weight_block of a 4-bit recipe must be (group, 1), for a group of 16, 32, 64,"
                f" a multiple of 128, or None for a whole column; not {self.weight_block}"
            )
        if self.storage == E2M1 and not self.weight_only:
            raise ValueError(f"{E2M1} weights leave activations as they are: drop weight_only")


def _as_weight_storage(storage: DTypeLike, name: str) -> np.dtype:
    is_unsigned = np.dtype(storage) == jnp.uint4  # the zero point makes it the same thing
    return INT4 if is_unsigned else as_storage(storage, name, (*PACKED_STORAGES, *STORAGES))


def _as_matrix_block(block: Any, name: str) -> Block:
    if len(sizes := as_block(block, name)) != 2:
        raise ValueError(f"{name} must have two sizes, not {block!r}")
    return sizes


PRESETS = {
    "fp8": Recipe(),
    "fp8_rowwise": Recipe(activation_block=(1, None), weight_block=(None, 1)),
    "fp8_tensorwise": Recipe(activation_block=(None, None), weight_block=(None, None)),
    "int8": Recipe(INT8, None, activation_block=(1, None), weight_block=(None, 1)),
    "int4": Recipe(INT4),
    "int4_fp8": Recipe(INT4, weight_only=False),
    "mxfp4": Recipe(E2M1, power_of_two_scales=True),
    "nvfp4": Recipe(E2M1),
    "int8_weights": Recipe(INT8, weight_block=(None, 1), weight_only=True),
    "fp8_weights": Recipe(weight_only=True),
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


def tag_of(recipe: Recipe) -> str:
    """An identifier for how a decoded weight is stored. Checkpoints hold it: it must not change."""
    if isinstance(name := name_of(recipe), str):
        return name
    block = "x".join(str(size or "all") for size in recipe.weight_block)
    flags = {"with_zero_points": recipe.zero_points, "for_fp8": not recipe.weight_only}
    flags["power_of_two"] = recipe.power_of_two_scales
    return "_".join([str(recipe.storage), block, *(name for name, on in flags.items() if on)])
