"""Arrays stored as 8-bit values and a scale for each block."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from mircuda_jax._core.operands import block_count
from mircuda_jax._jax.avals import with_auto_axes
from mircuda_jax._recipes import (
    CENTRED,
    INT8,
    STORAGES,
    Block,
    Recipe,
    as_block,
    as_storage,
    name_of,
)
from mircuda_jax._stored_order import WRONG_AXIS, Static, check_mapped_axis, name_of_values
from mircuda_jax._xla.blocks import dequantize_blocks

ARRAYS = jax.Array, np.ndarray, jax.ShapeDtypeStruct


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
    # `_products` sets these, as it stands on this module. The priority makes NumPy's `@` defer.
    __matmul__: ClassVar[Callable[[Any, Any], jax.Array]]
    __rmatmul__: ClassVar[Callable[[Any, Any], jax.Array]]
    __array_priority__ = 100

    def __init__(
        self,
        values: ArrayLike,
        scales: ArrayLike,
        block: Sequence[int | None],
        dtype: DTypeLike = jnp.bfloat16,
    ) -> None:
        self._values, self._scales = (
            x if isinstance(x, ARRAYS) else jnp.asarray(x) for x in (values, scales)
        )
        storage = as_storage(self._values.dtype, "the type of values")
        if not jnp.issubdtype(self._scales.dtype, jnp.floating):
            raise TypeError(f"scales must be floating-point, not {self._scales.dtype}")
        if isinstance(self._scales, jax.ShapeDtypeStruct):
            self._scales = self._scales.update(dtype=np.float32)
        elif self._scales.dtype != np.float32:
            self._scales = self._scales.astype(np.float32)
        block = fit_block(block, self._values.shape)
        shapes = self._values.shape, self._scales.shape
        remainders = _remainders(shapes[0], block)
        self._static = Static(block, remainders, (), as_float(dtype), (), None, shapes, storage)
        self.check()

    def tree_flatten(self) -> tuple[Any, Static]:
        return (self._values, self._scales), self._static

    def tree_flatten_with_keys(self) -> tuple[Any, Static]:
        keys = map(jax.tree_util.GetAttrKey, (name_of_values(self._static), "scales"))
        return tuple(zip(keys, (self._values, self._scales), strict=True)), self._static

    @classmethod
    def tree_unflatten(cls, static: Static, leaves: Any) -> Self:
        array = object.__new__(cls)
        values, scales = array._values, array._scales = leaves
        are_arrays = isinstance(values, ARRAYS) and isinstance(scales, ARRAYS)
        if are_arrays and static.order and static.shapes:
            check_mapped_axis(len(static.order), static.shapes, (values, scales))
        if are_arrays and static.shapes != (values.shape, scales.shape):
            static = static._replace(shapes=(values.shape, scales.shape))
        if are_arrays and values.dtype != static.storage and values.dtype in _storages(static):
            static = static._replace(storage=values.dtype)
        array._static = static
        return array

    def _with(self, **changes: Any) -> Self:
        return self.tree_unflatten(self._static._replace(**changes), self.tree_flatten()[0])

    @property
    def _stored_shape(self) -> tuple[int, ...]:
        return self._values.shape

    @property
    def stored_axes(self) -> tuple[int, ...]:
        """For each axis, the axis of the pytree's leaves that holds it."""
        order = self._static.order
        if order and self._stored_shape[-len(order) :] != self._static.reordered_sizes:
            raise ValueError(WRONG_AXIS)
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
        return tuple(self._stored_shape[axis] for axis in self.stored_axes)

    @property
    def ndim(self) -> int:
        return len(self._stored_shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The memory that the leaves take."""
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in self.tree_flatten()[0])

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
        order = [self.stored_axes[axis] - self.ndim for axis in axes]
        while order and order[0] == -len(order):
            del order[0]
        return self._transposed(axes, tuple(order))

    def _transposed(self, axes: Sequence[int], order: tuple[int, ...]) -> Self:
        block = [self.full_block[axis] for axis in axes]
        while len(block) > len(self.block) and block[0] == 1:
            del block[0]
        remainders = (0,) * self.ndim + self._static.remainders
        moved = [remainders[axis - self.ndim] for axis in axes][self.ndim - len(block) :]
        sizes = tuple(self._values.shape[self.ndim - len(order) :])
        return self._with(
            block=tuple(block), remainders=tuple(moved), order=order, reordered_sizes=sizes
        )

    def astype(self, dtype: DTypeLike) -> Self:
        """The same values and scales, standing for another floating-point type."""
        return self._with(dtype=as_float(dtype))

    def dequantize(self, dtype: DTypeLike | None = None) -> jax.Array:
        """`values * scales`, computed in f32 and rounded to `dtype` or else to the array's own."""
        self.check()
        dtype = self.dtype if dtype is None else as_float(dtype)

        def multiply(values: jax.Array, scales: jax.Array) -> jax.Array:
            return dequantize_blocks(values, scales, self.block, dtype)

        values, scales = jnp.asarray(self.values), jnp.asarray(self.scales)
        like = jax.typeof(values)
        return with_auto_axes(multiply, like, like.sharding.spec)(values, scales)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator["QuantizedArray"]:
        # Left to Python, the IndexError of an axis that blocks span would end the loop silently.
        return iter([self[i] for i in range(len(self))])

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a QuantizedArray cannot become a NumPy array without a copy")
        return np.asarray(self.dequantize(), dtype)

    def __getitem__(self, index: Any) -> "QuantizedArray":
        """Indexes leading axes that no block spans. A product reads `stack[i]` in place.

        The matrices of a stack can also be sliced between blocks, as in `experts[..., ::2]`.
        """
        index = index if isinstance(index, tuple) else (index,)
        cut = _slice_of_matrices(index, self.shape)
        if cut and (part := self._sliced(*cut)) is not None:
            return part
        if index and index[-1] is Ellipsis:
            index = index[:-1]
        indexed = sum(_axes_indexed(item) for item in index)
        if any(item is Ellipsis for item in index) or indexed > self.ndim:
            raise IndexError(f"cannot index a QuantizedArray of shape {self.shape} with {index}")
        if not all(map(self.can_index, range(indexed))):
            raise IndexError(
                f"only leading axes that no block spans can be indexed, and this array has shape"
                f" {self.shape} and block {self.block}"
            )
        if all(item is not None for item in index):
            for item, size in zip(index, self.shape, strict=False):
                if isinstance(item, int | np.integer) and not -size <= item < size:
                    raise IndexError(f"index {item} is out of bounds for an axis of size {size}")
        return self._indexed(index, indexed)

    def can_index(self, axis: int) -> bool:
        """Whether no block spans the axis."""
        return self.full_block[axis] == 1

    def _sliced(self, axis: int, kept: range) -> Self | None:
        """With these indices of one axis, lying as before; or `None` if they would cut a block."""
        block, order = self.full_block[axis], self.stored_axes
        of_scales = kept if block == 1 else range(1)
        if block and block > 1:
            ends_a_block = kept.stop % block == 0 or kept.stop == self.shape[axis]
            if kept.step != 1 or kept.start % block or not ends_a_block:
                return None
            of_scales = range(kept.start // block, block_count(kept.stop, block))
        stored = self.transpose(np.argsort(order).tolist())
        values = sliced(self._values, order[axis], kept)
        remainders = _remainders(values.shape, stored.block)
        static = stored._static._replace(block=stored.block, remainders=remainders, shapes=())
        leaves = values, sliced(self._scales, order[axis], of_scales)
        return self.tree_unflatten(static, leaves).transpose(order)

    def _indexed(self, index: tuple[Any, ...], count: int) -> Self:
        """For an index of the first `count` axes, which has been checked."""
        is_in_order = count <= self.ndim - len(self._static.order)
        array: Any = self if is_in_order else laid(self, range(self.ndim))
        is_scalar = len(index) == 1 and isinstance(index[0], jax.Array) and index[0].ndim == 0
        if is_scalar and jnp.issubdtype(index[0].dtype, jnp.integer):
            # One index for all leaves, so that the lowering can tell that they belong together.
            i = index[0].astype(np.int32)
            i = jnp.where(i < 0, i + len(self), i)

            def entry(x: jax.Array) -> jax.Array:
                kept = lax.dynamic_slice_in_dim(x, i, 1, allow_negative_indices=False)
                return kept.reshape(x.shape[1:])

            return jax.tree.map(entry, array)
        return jax.tree.map(lambda x: x[index], array)

    def check(self) -> None:
        """Raises `ValueError` unless the leaves fit. Mapping over them can break that."""
        # Scales may be too small for f16. In bf16 they lose no more than a weight's cast would.
        is_cast = self._values.dtype not in _storages(self._static)
        if is_cast or jnp.finfo(self._scales.dtype).nexp < 8:
            raise ValueError(
                f"a cast of a whole tree made this QuantizedArray's values {self._values.dtype} and"
                f" its scales {self._scales.dtype}. Make it a leaf, with is_leaf, and use .astype."
            )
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
        is_weight_only = self.recipe and self.recipe.weight_only
        recipe = f" recipe={name_of(self.recipe)!r}," if is_weight_only else ""
        return (
            f"QuantizedArray(shape={self.shape},{recipe} storage={self._values.dtype},"
            f" block={self.block}, dtype={self.dtype})"
        )


def is_quantized(x: Any) -> bool:
    return isinstance(x, QuantizedArray)


def dequantized(x: Any) -> Any:
    return x.dequantize() if isinstance(x, QuantizedArray) else x


def laid(array: QuantizedArray, stored_axes: Sequence[int]) -> QuantizedArray:
    """The same array with these `stored_axes`, which is a copy unless it had them."""
    view = array.transpose(np.argsort(stored_axes).tolist())
    static = view._static._replace(order=(), reordered_sizes=())
    return view.tree_unflatten(static, (view.values, view.scales)).transpose(stored_axes)


def with_recipe(array: QuantizedArray, recipe: Recipe) -> QuantizedArray:
    return array._with(recipe=recipe)


def _storages(static: Static) -> tuple[np.dtype, ...]:
    """The types that the values may have."""
    may_be_centred = static.recipe and static.recipe.weight_only and static.recipe.storage == INT8
    return (*STORAGES, CENTRED) if may_be_centred else STORAGES


def fit_block(block: Sequence[int | None], shape: Sequence[int]) -> Block:
    """Checks a block against a shape. A vector is one row, so it also takes a block `(1, n)`."""
    sizes = as_block(block)
    if len(shape) == 1 and len(sizes) == 2 and sizes[0] == 1:
        return sizes[1:]
    if len(sizes) > len(shape):
        raise ValueError(
            f"block {sizes} has rank {len(sizes)}, and so more axes than an array of rank"
            f" {len(shape)} and shape {tuple(shape)}"
        )
    return sizes


def _slice_of_matrices(index: tuple[Any, ...], shape: Sequence[int]) -> tuple[int, range] | None:
    """The axis and its indices, if all that an index does is slice a stack's matrices once."""
    if len(shape) < 3 or not all(x is Ellipsis or isinstance(x, slice) for x in index):
        return None
    if index and index[0] is Ellipsis:
        index = (slice(None),) * (len(shape) + 1 - len(index)) + index[1:]
    if Ellipsis in index[:-1] or len(index) - (Ellipsis in index) > len(shape):
        return None
    cuts = [(i, x) for i, x in enumerate(index) if x not in (Ellipsis, slice(None))]
    if len(cuts) != 1 or cuts[0][0] < len(shape) - 2:
        return None
    ((axis, cut),) = cuts
    kept = range(shape[axis])[cut]
    return (axis, kept) if kept and kept.step > 0 else None


def sliced(x: Any, axis: int, kept: range) -> Any:
    return x[(*[slice(None)] * axis, slice(kept.start, kept.stop, kept.step))]


def _axes_indexed(item: Any) -> int:
    is_mask = getattr(item, "dtype", None) == np.bool_
    return item.ndim if is_mask else int(item is not None)


def _remainders(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    pairs = zip(shape[len(shape) - len(block) :], block, strict=True)
    return tuple(0 if extent in (1, None) else size % extent for size, extent in pairs)


def as_float(dtype: DTypeLike) -> np.dtype:
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"a QuantizedArray stands for a floating-point type, not {np.dtype(dtype)}")
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))
