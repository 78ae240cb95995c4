"""The `QuantizedArray` of 4-bit weights, and its conversion from and to unpacked codes.

    W[..., n, order[j]] = (level(codes[..., n, j]) - zero_points) * scales * tensor_scale

Its leaves are words `[..., N, K / 8]` (`packing.py`), scales and zero points `[..., groups, N]`,
a tensor scale `[...]` and an order `[..., K]`; the last three are optional. N may be several axes,
which the leaves keep apart. So may K, which they merge, and pad to a multiple of 32.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from mircuda_jax._core.operands import Operand, block_count, weight_format
from mircuda_jax._core.packing import PER_WORD, RUN, pack, unpack
from mircuda_jax._jax.avals import even_spec, spec_entries, with_auto_axes
from mircuda_jax._planning.problems import round_up
from mircuda_jax._quantized_array import ARRAYS, QuantizedArray, as_float, sliced
from mircuda_jax._recipes import E4M3, INT4, Block, Recipe, RecipeLike, as_recipe, name_of, tag_of
from mircuda_jax._stored_order import check_mapped_axis, name_of_order
from mircuda_jax._xla.four_bits import Codes, widen_packed


@dataclasses.dataclass(frozen=True)
class Layout:
    """What is not an array. It speaks only of trailing axes, so `vmap` and `scan` keep it true."""

    recipe: Recipe
    dtype: np.dtype
    parts: tuple[str, ...]  # the fields of `Codes` that there are leaves for
    row_axes: int
    inner_depth: tuple[int, ...]  # the sizes of K's axes, but for the first
    # K, if it is padded, reordered or ends inside a group, so that it cannot be split.
    fixed_depth: int | None
    # As in `Static`, where the stored axes are the stack's, then N's, then K's.
    order: tuple[int, ...] = ()
    reordered_sizes: tuple[int, ...] = ()
    shapes: tuple[tuple[int, ...], ...] = dataclasses.field(default=(), compare=False, repr=False)

    def _replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def __ne__(self, other: object) -> bool:
        return self is not other and not self == other  # `jit` asks on every call


@jax.tree_util.register_pytree_with_keys_class
class PackedArray(QuantizedArray):
    """A `QuantizedArray` of 4-bit codes, which `quantize_weight` and `load_safetensors` make."""

    _static: Any
    _leaves: Codes  # packed, and lying as the module's docstring says
    _flat: tuple[Any, ...]  # those that there are

    def __init__(self) -> None:
        raise TypeError("4-bit arrays come from quantize_weight or load_safetensors")

    def tree_flatten(self) -> tuple[Any, Any]:
        return self._flat, self._static

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        leaves, layout = self.tree_flatten()
        keys = map(jax.tree_util.GetAttrKey, (_name_of_codes(layout), *layout.parts[1:]))
        return tuple(zip(keys, leaves, strict=True)), layout

    @classmethod
    def tree_unflatten(cls, static: Any, leaves: Any) -> Self:
        array = object.__new__(cls)
        array._flat = tuple(leaves)
        array._leaves = Codes(**dict(zip(static.parts, array._flat, strict=True)))
        if all(isinstance(x, ARRAYS) for x in array._leaves[:2]):
            if static.shapes:
                count = max(static.row_axes + 1, len(static.order) - len(static.inner_depth))
                check_mapped_axis(count, static.shapes, array._leaves[:2])
            if static.shapes != (shapes := tuple(x.shape for x in array._leaves[:2])):
                static = static._replace(shapes=shapes)
        array._static = static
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
    def leaf_axes(self) -> Codes:
        """For each axis of each leaf, the array's axis that it runs along. K's is its first."""
        stack, rows, (depth, *_) = self.roles
        by_groups = (*stack, depth, *rows)
        return Codes((*stack, *rows, depth), by_groups, by_groups, stack, (*stack, depth))

    @property
    def values(self) -> jax.Array:
        """The codes, as uint8 of the array's shape. With an `order`, K is in that order."""
        return self._unpacked(0)

    @property
    def scales(self) -> jax.Array:
        """With the array's axes, and an entry for each group. Those of mxfp4 are e8m0's bits."""
        return self._unpacked(1)

    @property
    def zero_points(self) -> jax.Array | None:
        """uint8, as the scales lie. Without them, the zero of an integer code is 8."""
        return None if self._leaves.zero_points is None else self._unpacked(2)

    @property
    def tensor_scale(self) -> jax.Array | None:
        """A factor for each matrix of a stack."""
        return self._leaves.tensor_scale

    def _unpacked(self, part: int) -> Any:
        if isinstance(self._leaves.codes, jax.ShapeDtypeStruct):
            return jax.eval_shape(lambda array: array._unpacked(part), self)
        x, ones = to_codes(self)[part], [1] * len(self._static.inner_depth)
        shape = (*x.shape[:-1], *ones, x.shape[-1]) if part else self._stored_shape
        return x.reshape(shape).transpose(self.stored_axes)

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

    def can_index(self, axis: int) -> bool:
        return axis not in self.roles[2]

    def _sliced(self, axis: int, kept: range) -> Self | None:
        if not self.can_index(axis):
            return None
        pairs = zip(self._leaves, self.leaf_axes, strict=True)
        leaves = (
            sliced(x, axes.index(axis), kept) if x is not None and axis in axes else x
            for x, axes in pairs
        )
        return self._rebuilt(Codes(*leaves), self._static.row_axes, sum(self.roles, ()))

    def _indexed(self, index: tuple[Any, ...], count: int) -> Self:
        rows, axes = self.roles[1], tuple(range(count))
        if axes and set(axes) <= set(rows):
            return self._of_rows(index, axes)
        array = restacked(self, [axis for axis in rows if axis in axes], first=axes)
        return QuantizedArray._indexed(array, index, count)  # type: ignore[return-value]

    def _of_rows(self, index: tuple[Any, ...], axes: tuple[int, ...]) -> Self:
        """Indexes N's axes, which are the array's first. The rows that it gives stay packed."""
        (stack, rows, depth), leaves = self.roles, self._leaves
        places = [rows.index(axis) for axis in axes]

        def of_leaf(x: Any, first: int) -> Any:
            numpy = _namespace(x)
            y = numpy.moveaxis(x, [first + i for i in places], range(len(axes)))[index]
            new = y.ndim - x.ndim + len(axes)
            return numpy.moveaxis(y, range(new), range(first, first + new))

        words = of_leaf(leaves.codes, len(stack))
        scales, zeros = jax.tree.map(lambda x: of_leaf(x, len(stack) + 1), leaves[1:3])
        added = words.ndim - leaves.codes.ndim
        others = [axis + added for axis in (*rows, *depth) if axis not in axes]
        stored = [*(axis + added for axis in stack), *range(len(axes) + added), *others]
        leaves = leaves._replace(codes=words, scales=scales, zero_points=zeros)
        return self._rebuilt(leaves, len(rows) + added, stored)

    def _rebuilt(self, leaves: Codes, row_axes: int, stored: Sequence[int]) -> Self:
        """With other leaves, whose stack, N and K are the new array's axes `stored`."""
        layout = self._static._replace(row_axes=row_axes, order=(), reordered_sizes=(), shapes=())
        array = self.tree_unflatten(layout, jax.tree.leaves(leaves))
        return array.transpose(np.argsort(stored).tolist())

    def check(self) -> None:
        """Raises `ValueError` unless the leaves fit. Mapping over them can break that."""
        leaves, layout = self._leaves, self._static
        for name in layout.parts:
            if (dtype := getattr(leaves, name).dtype) not in _dtypes(name, layout.recipe):
                raise ValueError(
                    f"the {name} of a 4-bit QuantizedArray cannot be {dtype}. To cast a whole tree,"
                    " make the array a leaf, with is_leaf, and use .astype."
                )
        *lead, words = leaves.codes.shape or (0,)
        stack, rows = _parted(lead, layout.row_axes)
        size, group = words * PER_WORD, layout.recipe.weight_block[0]
        by_groups = (*stack, block_count(size, group), *rows)
        expected = Codes(leaves.codes.shape, by_groups, by_groups, stack, (*stack, self.depth))
        found = jax.tree.map(lambda x: x.shape, leaves)
        fits = all(getattr(found, name) == getattr(expected, name) for name in layout.parts)
        if layout.fixed_depth is None:
            fits = fits and not _must_stay_whole(size, group)
        if (
            not fits
            or size != round_up(self.depth, RUN)
            or self.depth % math.prod(layout.inner_depth)
        ):
            shapes = ", ".join(f"{name} {getattr(found, name)}" for name in layout.parts)
            raise ValueError(
                f"the leaves of this {name_of(layout.recipe)!r} QuantizedArray do not fit:"
                f" {shapes}. They lie in orders of their own, so vmap, scan and jax.shard_map can"
                " split only a stack's axes. mircuda_jax.shard_map also splits the outputs, and a"
                f" contraction of whole runs of {max(RUN, group or 1)} that is not reordered."
            )
        _ = self.stored_axes

    def __repr__(self) -> str:
        if not hasattr(self._leaves.codes, "dtype"):
            return f"QuantizedArray{self.tree_flatten()[0]!r}"
        return (
            f"QuantizedArray(shape={self.shape}, recipe={name_of(self.recipe)!r},"
            f" block={self.block}, dtype={self.dtype})"
        )


def is_packed(x: Any) -> bool:
    return isinstance(x, PackedArray)


def _parted(lead: Sequence[int], row_axes: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The stack's shape, and N's."""
    return tuple(lead[: len(lead) - row_axes]), tuple(lead[len(lead) - row_axes :])


def _must_stay_whole(depth: int, group: int | None) -> bool:
    return bool(depth % RUN or (group and depth > group and depth % group))


def _dtypes(name: str, recipe: Recipe) -> tuple[Any, ...]:
    """What a leaf may be. A cast of a tree's floats loses no more than a weight's cast would."""
    if name == "scales":
        narrow = () if recipe.storage == INT4 else (np.uint8, E4M3)
        return (*narrow, jnp.bfloat16, np.float16, np.float32, np.float64)
    floats = jnp.bfloat16, np.float32, np.float64
    return {"codes": (np.uint32,), "zero_points": (np.uint8,), "order": (np.int32,)}.get(
        name, floats
    )


@functools.partial(jax.jit, static_argnums=1)
def _dequantize(array: PackedArray, dtype: np.dtype) -> jax.Array:
    def run(array: PackedArray) -> jax.Array:
        wide = widen_packed(array.operand, dtype)[..., : array.depth]
        if array.order is not None:
            places = jnp.argsort(array.order)
            places = jnp.expand_dims(places, range(places.ndim - 1, wide.ndim - 1))
            wide = jnp.take_along_axis(wide, places, -1)
        return wide.reshape(array._stored_shape).transpose(array.stored_axes)

    like = jax.typeof(array._leaves.codes)
    stored = (*spec_entries(like), *[None] * len(array._static.inner_depth))
    spec = jax.P(*(stored[axis] for axis in array.stored_axes))
    return with_auto_axes(run, like, even_spec(spec, array.shape, like.sharding.mesh))(array)


def _name_of_codes(layout: Layout) -> str:
    """Orbax records only names and shapes, so the name tells whatever shapes would not."""
    depth = "x".join(map(str, [layout.fixed_depth or "", *layout.inner_depth]))
    axes = f"_n{layout.row_axes}k{depth}" if depth or layout.row_axes != 1 else ""
    return f"packed_{tag_of(layout.recipe)}{axes}{name_of_order(layout.order)}"


def leaf_specs(array: PackedArray, entries: Sequence[Any], mesh: Any = None) -> Any:
    """A tree like the array, with each leaf's spec, from the `entries` of one for its own axes.

    Given the `mesh`, a leaf stays whole along any axis that it cannot be split on.
    """
    leaves, layout = array.tree_flatten()
    entries = (*entries, *[None] * (array.ndim - len(entries)))

    def spec_of(name: str, x: Any) -> jax.P:
        axes, shape = getattr(array.leaf_axes, name), list(x.shape)
        own = [entries[axis] for axis in axes]
        if name == "codes":
            shape[-1] //= RUN // PER_WORD
        elif (depth := array.roles[2][0]) in axes:
            place = axes.index(depth)
            own[place] = None if name == "order" or shape[place] == 1 else own[place]
        return jax.P(*own) if mesh is None else even_spec(own, shape, mesh)

    return array.tree_unflatten(layout, list(map(spec_of, layout.parts, leaves)))


def restacked(array: PackedArray, moved: Sequence[int], first: Sequence[int] = ()) -> PackedArray:
    """The same array, with some of N's axes `moved` to the stack, which then begins with `first`.

    The leaves are transposed to match, and stay packed.
    """
    stack, rows, depth = array.roles
    new = (*first, *(axis for axis in (*stack, *moved) if axis not in first))
    if new == stack:
        return array
    kept = tuple(axis for axis in rows if axis not in moved)
    layout = array.leaf_axes

    def of_leaf(name: str, x: Any) -> Any:
        numpy, axes = _namespace(x), getattr(layout, name)
        if name in ("tensor_scale", "order"):
            x = numpy.broadcast_to(x, (*(array.shape[axis] for axis in moved), *x.shape))
            axes = (*moved, *axes)
        return numpy.moveaxis(x, [axes.index(axis) for axis in new], range(len(new)))

    pairs = zip(Codes._fields, array._leaves, strict=True)
    leaves = Codes(*(None if x is None else of_leaf(name, x) for name, x in pairs))
    return array._rebuilt(leaves, len(kept), (*new, *kept, *depth))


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
    is_fixed = _must_stay_whole(size, format.depth) or order is not None
    inner = tuple(depth or ())[1:]
    layout = Layout(
        chosen, as_float(dtype), tuple(parts), row_axes, inner, size if is_fixed else None
    )
    array = PackedArray.tree_unflatten(layout, parts.values())
    array.check()
    return array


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
