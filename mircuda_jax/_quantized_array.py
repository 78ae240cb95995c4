"""Arrays stored as 8-bit values and a scale for each block."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from mircuda_jax._core.operands import block_count
from mircuda_jax._jax.avals import with_auto_axes
from mircuda_jax._recipes import Block, Recipe, as_block, as_storage
from mircuda_jax._xla import dense as _reference


class Static(NamedTuple):
    """What is not an array. It speaks only of trailing axes, so `vmap` and `scan` keep it true."""

    block: Block
    # The size of each axis's partial last block. If it changes, a block has been cut in two.
    remainders: tuple[int, ...]
    # Where each of the last `len(order)` axes is stored, counted from the end.
    order: tuple[int, ...]
    dtype: np.dtype
    # The stored sizes of those axes. If they change, a spec has been applied to the wrong axis.
    reordered_sizes: tuple[int, ...] = ()
    # What `quantize_weight` was given, since the block alone does not tell all of it.
    recipe: Recipe | None = None


@jax.tree_util.register_pytree_with_keys_class
class QuantizedArray:
    """An array that stands for `values * scales`, block by block. It is a pytree of the two.

    Args:
        values: e4m3, e5m2 or int8.
        scales: of shape `ceil(values.shape / block)`; widened to f32.
        block: how many values one scale covers along each trailing axis; `None` for all of them.
        dtype: the type that the array promotes as, and dequantizes to.

    Example:
        >>> w = mx.QuantizedArray(values, scales, (128, 128))  # [N, K], as in a checkpoint
        >>> y = mx.dot(x, w.T)  # reads it in place
    """

    _values: Any
    _scales: Any
    _static: Static

    def __init__(
        self,
        values: ArrayLike,
        scales: ArrayLike,
        block: Sequence[int | None],
        dtype: DTypeLike = jnp.bfloat16,
    ) -> None:
        self._values, self._scales = (
            x if isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct) else jnp.asarray(x)
            for x in (values, scales)
        )
        as_storage(self._values.dtype, "the type of values")
        if not jnp.issubdtype(self._scales.dtype, jnp.floating):
            raise TypeError(f"scales must be floating-point, not {self._scales.dtype}")
        if isinstance(self._scales, jax.ShapeDtypeStruct):
            self._scales = self._scales.update(dtype=np.float32)
        elif self._scales.dtype != np.float32:
            self._scales = self._scales.astype(np.float32)
        block = fit_block(block, self._values.shape)
        self._static = Static(block, _remainders(self._values.shape, block), (), _as_float(dtype))
        self.check()

    def tree_flatten_with_keys(self) -> tuple[Any, Static]:
        keys = map(jax.tree_util.GetAttrKey, ("values", "scales"))
        return tuple(zip(keys, (self._values, self._scales), strict=True)), self._static

    @classmethod
    def tree_unflatten(cls, static: Static, leaves: Any) -> Self:
        array = object.__new__(cls)
        array._values, array._scales = leaves
        array._static = static
        return array

    def _with(self, **changes: Any) -> Self:
        return self.tree_unflatten(self._static._replace(**changes), (self._values, self._scales))

    @property
    def stored_axes(self) -> tuple[int, ...]:
        """For each axis, the axis of the pytree's leaves that holds it."""
        order = self._static.order
        if order and self._values.shape[-len(order) :] != self._static.reordered_sizes:
            raise ValueError(
                "this QuantizedArray is stored transposed, and vmap or shard_map has split one of"
                " its transposed axes, which they see in stored order. Pass its .mT instead, with"
                " axes or specs to match, and take .mT again inside; or use mircuda_jax.shard_map."
            )
        return (*range(self.ndim - len(order)), *(self.ndim + axis for axis in order))

    @property
    def values(self) -> jax.Array:
        return self._logical(self._values)

    @property
    def scales(self) -> jax.Array:
        return self._logical(self._scales)

    def _logical(self, leaf: Any) -> Any:
        if not self._static.order:
            return leaf
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return jax.eval_shape(self._logical, leaf)
        return leaf.transpose(self.stored_axes)

    @property
    def block(self) -> Block:
        return self._static.block[max(0, len(self._static.block) - self.ndim) :]

    @property
    def full_block(self) -> Block:
        """`block` with an entry for every axis."""
        return (1,) * (self.ndim - len(self.block)) + self.block

    @property
    def recipe(self) -> Recipe | None:
        """The recipe that `quantize_weight` made this array with, if it did."""
        return self._static.recipe

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._values.shape[axis] for axis in self.stored_axes)

    @property
    def ndim(self) -> int:
        return len(self._values.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return self._static.dtype

    @property
    def sharding(self) -> Any:
        """The leaves' shardings, in a tree like this one, as `jax.device_put` takes them.

        Under a mesh, `nnx.eval_shape` turns a value that has none into one plain abstract array.
        """
        return jax.tree.map(lambda leaf: leaf.sharding, self)

    @property
    def T(self) -> Self:
        return self.transpose()

    @property
    def mT(self) -> Self:
        if self.ndim < 2:
            raise ValueError(f"mT needs at least two axes, and this array has shape {self.shape}")
        return self.transpose((*range(self.ndim - 2), -1, -2))

    def transpose(self, axes: Sequence[int] | None = None) -> Self:
        """Permutes the axes, by default reversing them. No data moves."""
        everything = range(self.ndim)
        axes = everything[::-1] if axes is None else [everything[axis] for axis in axes]
        if sorted(axes) != list(everything):
            raise ValueError(f"{tuple(axes)} is not a permutation of {self.ndim} axes")
        block = [self.full_block[axis] for axis in axes]
        while len(block) > len(self.block) and block[0] == 1:
            del block[0]
        order = [self.stored_axes[axis] - self.ndim for axis in axes]
        while order and order[0] == -len(order):
            del order[0]
        remainders = (0,) * self.ndim + self._static.remainders
        moved = [remainders[axis - self.ndim] for axis in axes][self.ndim - len(block) :]
        sizes = tuple(self._values.shape[self.ndim - len(order) :])
        return self._with(
            block=tuple(block), remainders=tuple(moved), order=tuple(order), reordered_sizes=sizes
        )

    def astype(self, dtype: DTypeLike) -> Self:
        """The same values and scales, standing for another floating-point type."""
        return self._with(dtype=_as_float(dtype))

    def dequantize(self, dtype: DTypeLike | None = None) -> jax.Array:
        """`values * scales`, computed in f32 and rounded to `dtype` or else to the array's own."""
        self.check()

        def multiply(values: jax.Array, scales: jax.Array) -> jax.Array:
            return _reference.dequantize_blocks(values, scales, self.block, dtype or self.dtype)

        values, scales = jnp.asarray(self.values), jnp.asarray(self.scales)
        like = jax.typeof(values)
        return with_auto_axes(multiply, like, like.sharding.spec)(values, scales)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        # Left to Python, the IndexError of an axis that blocks span would end the loop silently.
        return iter([self[i] for i in range(len(self))])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.dequantize(), dtype)

    def __matmul__(self, other: Any) -> jax.Array:
        return _matmul(self, other)

    def __rmatmul__(self, other: Any) -> jax.Array:
        return _matmul(other, self)

    def __getitem__(self, index: Any) -> Self:
        """Indexes leading axes that no block spans. A product reads `stack[i]` in place."""
        index = index if isinstance(index, tuple) else (index,)
        if index and index[-1] is Ellipsis:
            index = index[:-1]
        indexed = sum(item is not None for item in index)
        if any(item is Ellipsis for item in index) or indexed > self.ndim:
            raise IndexError(f"cannot index a QuantizedArray of shape {self.shape} with {index}")
        if any(extent != 1 for extent in self.full_block[:indexed]):
            raise IndexError(
                f"only leading axes that no block spans can be indexed, and this array has shape"
                f" {self.shape} and block {self.block}"
            )
        array = self
        if indexed > self.ndim - len(self._static.order):
            array = self.tree_unflatten(
                self._static._replace(order=(), reordered_sizes=()), (self.values, self.scales)
            )
        if all(item is not None for item in index):
            for item, size in zip(index, self.shape, strict=False):
                if isinstance(item, int | np.integer) and not -size <= item < size:
                    raise IndexError(f"index {item} is out of bounds for an axis of size {size}")
        is_scalar = len(index) == 1 and isinstance(index[0], jax.Array) and index[0].ndim == 0
        if is_scalar and jnp.issubdtype(index[0].dtype, jnp.integer):
            # One index for both leaves, so that the lowering can tell that they belong together.
            i = index[0].astype(np.int32)
            i = jnp.where(i < 0, i + len(self), i)

            def entry(x: jax.Array) -> jax.Array:
                kept = lax.dynamic_slice_in_dim(x, i, 1, allow_negative_indices=False)
                return kept.reshape(x.shape[1:])

            return jax.tree.map(entry, array)
        return jax.tree.map(lambda x: x[index], array)

    def check(self) -> None:
        """Raises `ValueError` unless the scales fit. Mapping over the leaves can break that."""
        expected = tuple(map(block_count, self.shape, self.full_block))
        found = self._scales.shape
        if len(found) == self.ndim:
            found = tuple(found[axis] for axis in self.stored_axes)
        if found != expected:
            raise ValueError(
                f"values of shape {self.shape} in blocks of {self.block} need scales of shape"
                f" {expected}, not {found}"
            )
        remainders = self._static.remainders[len(self._static.block) - len(self.block) :]
        if remainders != _remainders(self.shape, self.block):
            raise ValueError(
                f"this QuantizedArray was cut to shape {self.shape} inside a block of {self.block}:"
                " split it only at multiples of the block"
            )

    def __repr__(self) -> str:
        if not hasattr(self._values, "dtype"):
            return f"QuantizedArray({self._values!r}, {self._scales!r}, {self._static.block})"
        return (
            f"QuantizedArray(shape={self.shape}, storage={self._values.dtype},"
            f" block={self.block}, dtype={self.dtype})"
        )


def with_recipe(array: QuantizedArray, recipe: Recipe) -> QuantizedArray:
    return array._with(recipe=recipe)


def fit_block(block: Sequence[int | None], shape: Sequence[int]) -> Block:
    """Checks a block against a shape. Sizes of 1 for axes that the array lacks are dropped."""
    sizes = as_block(block)
    extra = max(0, len(sizes) - len(shape))
    if any(size != 1 for size in sizes[:extra]):
        raise ValueError(f"block {sizes} has more axes than an array of shape {tuple(shape)}")
    return sizes[extra:]


def _remainders(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    pairs = zip(shape[len(shape) - len(block) :], block, strict=True)
    return tuple(0 if extent in (1, None) else size % extent for size, extent in pairs)


def _as_float(dtype: DTypeLike) -> np.dtype:
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"a QuantizedArray stands for a floating-point type, not {np.dtype(dtype)}")
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def _matmul(a: Any, b: Any) -> jax.Array:
    from mircuda_jax._products import matmul  # which imports this module

    return matmul(a, b)
