"""The `QuantizedArray` of 4-bit weights, and its conversion from and to unpacked codes.

    W[..., n, order[j]] = (level(codes[..., n, j]) - zero_points) * scales * tensor_scale

Its leaves are words `[..., N, K / 8]` (`packing.py`), scales and zero points `[..., groups, N]`,
a tensor scale `[...]` and an order `[..., K]`; the last three are optional. N may be several axes,
which the leaves keep apart. So may K, which they merge, and pad to a multiple of 32.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from mircuda_jax._core.operands import Operand, block_count, weight_format
from mircuda_jax._core.packing import PER_WORD, RUN, pack, unpack
from mircuda_jax._quantized_array import QuantizedArray, as_float
from mircuda_jax._recipes import Block, Recipe, RecipeLike, as_recipe, name_of
from mircuda_jax._xla.four_bits import Codes, widen_packed


class Layout(NamedTuple):
    """What is not an array. It speaks only of trailing axes, so `vmap` and `scan` keep it true."""

    recipe: Recipe
    dtype: np.dtype
    parts: tuple[str, ...]  # the fields of `Codes` that there are leaves for
    row_axes: int
    inner_depth: tuple[int, ...]  # the sizes of K's axes, but for the first
    # K, if it is padded, reordered or ends inside a group, so that it cannot be split.
    fixed_depth: int | None
    # As for 8 bits, where the stored axes are the stack's, then N's, then K's.
    order: tuple[int, ...] = ()
    reordered_sizes: tuple[int, ...] = ()


@jax.tree_util.register_pytree_with_keys_class
class PackedArray(QuantizedArray):
    """A `QuantizedArray` of 4-bit codes, which `quantize_weight` and `load_safetensors` make."""

    _static: Any
    _leaves: Codes  # packed, and lying as the module's docstring says

    def __init__(self) -> None:
        raise TypeError("4-bit arrays come from quantize_weight or load_safetensors")

    def tree_flatten(self) -> tuple[Any, Any]:
        return tuple(getattr(self._leaves, name) for name in self._static.parts), self._static

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        leaves, layout = self.tree_flatten()
        keys = map(jax.tree_util.GetAttrKey, (_name_of_codes(layout), *layout.parts[1:]))
        return tuple(zip(keys, leaves, strict=True)), layout

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> Self:
        array = object.__new__(cls)
        array._leaves, array._static = Codes(**dict(zip(static.parts, leaves, strict=True))), static
        return array

    @property
    def recipe(self) -> Recipe:
        return self._static.recipe

    @property
    def depth(self) -> int:
        return self._static.fixed_depth or self._leaves.codes.shape[-1] * PER_WORD

    @property
    def _stored_shape(self) -> tuple[int, ...]:
        inner = self._static.inner_depth
        return (*self._leaves.codes.shape[:-1], self.depth // (math.prod(inner) or 1), *inner)

    @property
    def roles(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
        """The array's axes that make the stack, N and K, each in stored order."""
        axes = tuple(np.argsort(self.stored_axes).tolist())
        depth = self.ndim - 1 - len(self._static.inner_depth)
        rows = depth - self._static.row_axes
        return axes[:rows], axes[rows:depth], axes[depth:]

    @property
    def operand(self) -> Operand:
        """The leaves but for the order, as a K-major operand whose batch is the stack."""
        words, scales, zero_points, tensor_scale, _ = self._leaves
        matrix = Operand(words, scales, weight_format(self.recipe), scales_k_major=False)
        rows = self._static.row_axes
        return matrix.replace(row_axes=rows, zero_points=zero_points, tensor_scale=tensor_scale)

    @property
    def order(self) -> Any:
        """For act-order weights, `[..., K]`: which column each stored column is."""
        return self._leaves.order

    @property
    def block(self) -> Block:
        """If K is several axes, groups run through them as if merged."""
        stack, _, depth = self.roles
        block = [self.recipe.weight_block[0] if i == depth[-1] else 1 for i in range(self.ndim)]
        return tuple(block[min(set(range(self.ndim)) - set(stack)) :])

    def _transposed(self, axes: Sequence[int], order: tuple[int, ...]) -> Self:
        return self._with(order=order, reordered_sizes=self._stored_shape[self.ndim - len(order) :])

    def dequantize(self, dtype: DTypeLike | None = None) -> jax.Array:
        """The weight, computed in f32 and rounded to `dtype` or else to the array's own."""
        self.check()
        return _dequantize(self, self.dtype if dtype is None else as_float(dtype))

    def check(self) -> None:
        """Raises `ValueError` unless the leaves fit. Mapping over them can break that."""

    def __repr__(self) -> str:
        if not hasattr(self._leaves.codes, "dtype"):
            return f"QuantizedArray{self.tree_flatten()[0]!r}"
        return (
            f"QuantizedArray(shape={self.shape}, recipe={name_of(self.recipe)!r},"
            f" block={self.block}, dtype={self.dtype})"
        )


def is_packed(x: Any) -> bool:
    return isinstance(x, PackedArray)


def _dequantize(array: PackedArray, dtype: np.dtype) -> jax.Array:
    wide = widen_packed(jax.tree.map(jnp.asarray, array.operand), dtype)[..., : array.depth]
    if array.order is not None:
        places = jnp.argsort(array.order)
        places = jnp.expand_dims(places, range(places.ndim - 1, wide.ndim - 1))
        wide = jnp.take_along_axis(wide, places, -1)
    return wide.reshape(array._stored_shape).transpose(array.stored_axes)


def _name_of_codes(layout: Layout) -> str:
    return "codes"


def from_codes(
    codes: Any,
    scales: Any,
    zero_points: Any = None,
    tensor_scale: Any = None,
    order: Any = None,
    *,
    recipe: RecipeLike,
    dtype: DTypeLike = jnp.bfloat16,
    row_axes: int = 1,
    depth: Sequence[int] | None = None,
) -> PackedArray:
    """The array `[..., N, K]` of the parts that `Codes` describes. NumPy's stay on the host.

    The recipe gives the type of codes, the size of a group, and what becomes of activations; its
    `zero_points` is set to whether there are any. N is `row_axes` axes; K has the shape `depth`.
    """
    chosen = as_recipe(recipe)
    if chosen is None or not chosen.is_packed:
        raise ValueError(f"4-bit codes need a 4-bit recipe, not {recipe!r}")
    chosen = dataclasses.replace(chosen, zero_points=zero_points is not None)
    format, (*lead, size) = weight_format(chosen), codes.shape
    stack, padded = tuple(lead[: len(lead) - row_axes]), size + -size % RUN
    groups = (*lead, block_count(size, format.depth))
    shapes = Codes(codes.shape, groups, groups, stack, (*stack, size))
    given = Codes(codes, scales, zero_points, tensor_scale, order)
    for name, x, shape in zip(Codes._fields, given, shapes, strict=True):
        if x is not None and x.shape != shape:
            raise ValueError(
                f"4-bit codes of shape {codes.shape} in groups of {format.depth or size} need"
                f" {name} of shape {shape}, not {x.shape}"
            )

    def by_groups(x: Any) -> Any:
        moved = _namespace(x).moveaxis(
            _padded(x, block_count(padded, format.depth)), -1, len(stack)
        )
        return np.ascontiguousarray(moved) if isinstance(moved, np.ndarray) else moved

    assert format.packing is not None
    leaves = Codes(
        pack(_padded(codes, padded), format.packing),
        by_groups(scales),
        None if zero_points is None else by_groups(zero_points.astype(np.uint8)),
        None
        if tensor_scale is None
        else _namespace(tensor_scale).asarray(tensor_scale, np.float32),
        None if order is None else order.astype(np.int32),
    )
    parts = {name: x for name, x in leaves._asdict().items() if x is not None}
    is_fixed = size % max(RUN, format.depth or 1) or order is not None
    inner = tuple(depth or ())[1:]
    layout = Layout(
        chosen, as_float(dtype), tuple(parts), row_axes, inner, size if is_fixed else None
    )
    return PackedArray.tree_unflatten(layout, parts.values())


def to_codes(array: PackedArray) -> Codes:
    """The inverse of `from_codes`, however the array has been transposed since; see its `roles`."""
    array.check()
    (words, scales, zero_points, *rest), format = array._leaves, weight_format(array.recipe)
    stack, groups = len(array.roles[0]), block_count(array.depth, format.depth)

    def by_rows(x: Any) -> Any:
        return None if x is None else _namespace(x).moveaxis(x, stack, -1)[..., :groups]

    assert format.packing is not None
    codes = unpack(words, format.packing)[..., : array.depth]
    return Codes(codes, by_rows(scales), by_rows(zero_points), *rest)


def _namespace(x: Any) -> Any:
    return jnp if isinstance(x, jax.Array) else np


def _padded(x: Any, size: int) -> Any:
    """With zeros up to `size` along the last axis."""
    if x.shape[-1] == size:
        return x
    return _namespace(x).pad(x, [(0, 0)] * (x.ndim - 1) + [(0, size - x.shape[-1])])
