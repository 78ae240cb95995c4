"""An array that is yet to be loaded: its abstract form, and a way to read any part of each leaf."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mircuda_jax._checkpoints.notes import read_note
from mircuda_jax._checkpoints.packed import PackedWeight
from mircuda_jax._checkpoints.safetensors import Tensor
from mircuda_jax._checkpoints.scales import Scaling
from mircuda_jax._checkpoints.slabs import by_slabs
from mircuda_jax._core.operands import block_count, weight_format
from mircuda_jax._core.packing import PER_WORD, pack
from mircuda_jax._packed_array import from_codes
from mircuda_jax._quantized_array import QuantizedArray, with_recipe
from mircuda_jax._recipes import CENTRED, INT8, Block, Recipe

Index = tuple[slice, ...]
Reader = Callable[[Index], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Incoming:
    """`open` gives a reader for each leaf of `abstract`. Readers hold memory, so come late."""

    abstract: Any
    open: Callable[[], list[Reader]]


def plain(tensor: Tensor) -> Incoming:
    abstract = jax.ShapeDtypeStruct(tensor.shape, tensor.dtype)
    return Incoming(abstract, lambda: [lambda index: _narrow(tensor.read(index), tensor)])


def scaled(tensor: Tensor, scaling: Scaling) -> Incoming:
    abstract = _eight_bits(tensor, tensor.shape, tensor.dtype, scaling.block, scaling.recipe)

    def open() -> list[Reader]:
        # Each matrix of a stack gets scales of its own, so that the stack can be indexed.
        scales = scaling.tensor.read().reshape(scaling.shape).astype(np.float32)
        shape = (*tensor.shape[:-2], *scaling.shape[-2:])
        return [tensor.read, _parts_of(np.broadcast_to(scales, shape))]

    return Incoming(abstract, open)


def packed(weight: PackedWeight) -> Incoming:
    return _four_bits(weight) if weight.recipe.is_packed else _packed_bytes(weight)


def _eight_bits(
    tensor: Tensor, shape: tuple[int, ...], storage: np.dtype, block: Block, recipe: Recipe | None
) -> QuantizedArray:
    note, counts = read_note(tensor), (*shape[:-2], *map(block_count, shape[-2:], block))
    leaves: Any = jax.ShapeDtypeStruct(shape, storage), jax.ShapeDtypeStruct(counts, np.float32)
    array = QuantizedArray(leaves[0], leaves[1], block, np.dtype(note.dtype))
    if recipe := note.recipe(recipe, storage, block):
        array = with_recipe(array, recipe)
    return array.mT if note.is_transposed else array


def _packed_bytes(weight: PackedWeight) -> Incoming:
    block = tuple(weight.recipe.weight_block)[::-1]

    def open() -> list[Reader]:
        values = _rows_of(weight, lambda codes: (codes ^ 128).view(INT8))
        if weight.zero_points:
            values = _centred(values, (weight.zero_points() ^ 128).view(INT8), weight.shape, block)
        return [values, _parts_of(weight.scales().astype(np.float32))]

    array = _eight_bits(weight.codes, weight.shape, INT8, block, weight.recipe)
    if weight.zero_points:
        array = jax.tree.map(lambda x: x.update(dtype=CENTRED) if x.dtype == INT8 else x, array)
    return Incoming(array, open)


def _centred(values: Reader, zeros: np.ndarray, shape: tuple[int, ...], block: Block) -> Reader:
    """Reads the values less the zero point of each one's block."""

    def read(index: Index) -> np.ndarray:
        each = zeros[index[:-2]]
        for axis in -2, -1:
            blocks = np.arange(shape[axis])[index[axis]] // (block[axis] or shape[axis])
            each = np.take(each, blocks, axis)
        return np.subtract(values(index), each, dtype=CENTRED)

    return read


def _four_bits(weight: PackedWeight) -> Incoming:
    note, format = read_note(weight.codes), weight_format(weight.recipe)
    recipe = note.recipe(weight.recipe, format.storage, (format.rows, format.depth))
    *stack, _, depth = weight.shape
    order = None if weight.order is None else np.broadcast_to(weight.order, (*stack, depth))
    counts = (*weight.shape[:-1], block_count(depth, format.depth))
    array = _abstract_four_bits(
        recipe,
        note.dtype,
        jax.ShapeDtypeStruct(weight.shape, np.uint8),
        jax.ShapeDtypeStruct(counts, weight.scale_type),
        weight.zero_points and jax.ShapeDtypeStruct(counts, np.uint8),
        None if weight.tensor_scale is None else jax.ShapeDtypeStruct(stack, np.float32),
        None if order is None else jax.ShapeDtypeStruct(order.shape, np.int32),
    )
    words, scales = jax.tree.leaves(array)[:2]

    def to_words(codes: np.ndarray) -> np.ndarray:
        codes = codes if weight.order is None else np.take(codes, weight.order, axis=1)
        assert format.packing is not None
        return pack(_padded(codes, words.shape[-1] * PER_WORD), format.packing)

    def open() -> list[Reader]:
        reads = filter(None, (weight.scales, weight.zero_points))
        by_groups = [_padded(read(), scales.shape[-2]).mT for read in reads]
        others = [x for x in (weight.tensor_scale, order) if x is not None]
        return [_rows_of(weight, to_words), *map(_parts_of, by_groups + others)]

    return Incoming(array.mT if note.is_transposed else array, open)


@functools.lru_cache(64)  # a checkpoint has thousands of weights, of a few shapes
def _abstract_four_bits(recipe: Recipe, dtype: str, *parts: Any) -> Any:
    return jax.eval_shape(lambda *x: from_codes(*x, recipe=recipe, dtype=np.dtype(dtype)), *parts)


def _rows_of(weight: PackedWeight, convert: Callable[[np.ndarray], np.ndarray]) -> Reader:
    """Reads a leaf that has a row for each row of codes. Shards of K share one conversion."""

    @functools.cache
    def whole_rows(*ranges: range) -> np.ndarray:
        stored = weight.codes.mapped()

        def slab(matrix: tuple[int, ...], rows: slice) -> np.ndarray:
            return convert(weight.unpack(stored[matrix], rows))

        return by_slabs(slab, ranges, weight.shape[-1])

    def read(index: Index) -> np.ndarray:
        ranges = (range(size)[part] for size, part in zip(weight.shape, index[:-1], strict=False))
        return np.ascontiguousarray(whole_rows(*ranges)[..., index[-1]])

    return read


def _parts_of(x: np.ndarray) -> Reader:
    return lambda index: np.array(x[index], order="C")


def _padded(x: np.ndarray, size: int) -> np.ndarray:
    return (
        x if x.shape[-1] == size else np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, size - x.shape[-1])])
    )


def _narrow(data: np.ndarray, tensor: Tensor) -> np.ndarray:
    """Cuts 64 bits to 32 where JAX would, but never changes a value in silence."""
    dtype = jax.dtypes.canonicalize_dtype(data.dtype)
    if dtype == data.dtype:
        return data
    with np.errstate(over="ignore"):
        narrow = data.astype(dtype)
    if not np.array_equal(narrow, data, equal_nan=True):
        advice = "Set jax_enable_x64 to load it exactly."
        if dtype.kind != "f" or (np.isinf(narrow) != np.isinf(data)).any():
            raise ValueError(f"{tensor} has values that do not fit in {dtype}. {advice}")
        warnings.warn(f"{tensor} was rounded from {data.dtype} to {dtype}. {advice}", stacklevel=1)
    return narrow
