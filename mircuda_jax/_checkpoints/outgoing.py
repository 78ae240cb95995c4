"""A quantized weight that is to be saved, as the formats' writers see it, and what they give."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mircuda_jax._as_operands import agreed_recipe
from mircuda_jax._checkpoints.config import Section
from mircuda_jax._checkpoints.notes import Note, note_on
from mircuda_jax._checkpoints.slabs import by_slabs
from mircuda_jax._core.operands import Format, Operand, block_count, weight_format
from mircuda_jax._core.packing import unpack
from mircuda_jax._packed_array import PackedArray
from mircuda_jax._quantized_array import QuantizedArray
from mircuda_jax._recipes import CENTRED, Block, Recipe
from mircuda_jax._reshaped_array import ReshapedArray
from mircuda_jax._xla.four_bits import Codes


@dataclasses.dataclass(frozen=True)
class Outgoing:
    """`array` is `[..., N, K]`. `recipe` is the one that products follow, even if it has none."""

    name: str
    array: Any
    recipe: Recipe
    note: Note

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def block(self) -> Block:
        return self.array.full_block[-2:]

    @property
    def has_order(self) -> bool:
        return self.recipe.is_packed and self.array.order is not None

    @property
    def has_zero_points(self) -> bool:
        return self.recipe.zero_points or jax.tree.leaves(self.array)[0].dtype == CENTRED

    def input_name(self, part: str) -> str:
        """That of a plain tensor which describes its layer's activations."""
        return f"{self.name.removesuffix('weight')}input_{part}"

    def values_and_scales(self) -> tuple[np.ndarray, np.ndarray]:
        """Of an 8-bit weight."""
        array = jax.tree.map(to_host, self.array)
        return array.values, array.scales

    def tensor_scale(self) -> np.ndarray | None:
        scale = self.array.operand.tensor_scale if self.recipe.is_packed else None
        return None if scale is None else to_host(scale).astype(np.float32)

    def small(self) -> Codes:
        """All of a 4-bit weight but its codes."""
        x, groups = self.array.operand, block_count(self.shape[-1], self.block[1])
        scales, zero_points = jax.tree.map(
            lambda leaf: to_host(leaf).mT[..., :groups], (x.scales, x.zero_points)
        )
        order = jax.tree.map(to_host, self.array.order)
        return Codes(None, scales, zero_points, self.tensor_scale(), order)

    def packed(self, pack: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """A 4-bit weight's rows, each as `pack` makes it of a byte for each code."""
        words, packing = to_host(self.array.operand.values), weight_format(self.recipe).packing

        def slab(matrix: tuple[int, ...], rows: slice) -> np.ndarray:
            assert packing is not None
            return pack(unpack(words[matrix][rows], packing)[:, : self.shape[-1]])

        return by_slabs(slab, list(map(range, self.shape[:-1])), self.shape[-1])


@dataclasses.dataclass(frozen=True)
class Layout:
    """A `quantization_config`, the tensors of each weight (codes first), and other JSON files."""

    settings: Section
    tensors: Callable[[Outgoing], dict[str, np.ndarray]]
    files: dict[str, Section] = dataclasses.field(default_factory=dict)


def as_outgoing(name: str, array: QuantizedArray) -> Outgoing:
    """Files hold `[..., N, K]`, so an array that is known to be `[..., K, N]` is turned."""
    array.check()
    *stack, rows, depth = range(max(array.ndim, 2))
    if isinstance(array, ReshapedArray):
        is_transposed = is_stack = False
    elif isinstance(array, PackedArray):
        is_transposed = array.roles == (tuple(stack), (depth,), (rows,))
        is_stack = is_transposed or array.roles == (tuple(stack), (rows,), (depth,))
    else:
        is_transposed = array.recipe is not None and array.stored_axes == (*stack, depth, rows)
        is_stack = array.ndim >= 2 and set(array.full_block[:-2]) <= {1}
    if not is_stack or not array.size:
        raise ValueError(
            f"cannot save {name!r}, which is {array!r}: public layouts hold only matrices, and"
            " stacks of them, that are not empty and are quantized one by one"
        )
    turned = array.mT if is_transposed else array
    return Outgoing(name, turned, _recipe_of(turned), note_on(array, is_transposed))


def _recipe_of(array: QuantizedArray) -> Recipe:
    if array.recipe:
        return array.recipe
    *_, rows, depth = array.full_block
    format = Format(jax.tree.leaves(array)[0].dtype, rows, depth)
    like = jax.ShapeDtypeStruct(array.shape, format.storage)
    return agreed_recipe(None, [array], [Operand(like, like, format)])


def to_host(x: Any) -> np.ndarray:
    """An array keeps a copy of what `np.asarray` fetched, so this fetches an alias of it."""
    if isinstance(x, jax.Array):
        shards = [shard.data for shard in x.addressable_shards]
        x = jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards)
    return np.asarray(x)
