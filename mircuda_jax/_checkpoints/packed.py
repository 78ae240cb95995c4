"""A weight that a checkpoint holds as packed codes, in any format, and a finder of its parts."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np

from mircuda_jax._checkpoints.config import Config
from mircuda_jax._checkpoints.safetensors import Tensor
from mircuda_jax._core.operands import block_count
from mircuda_jax._recipes import INT8, Block, Recipe

AS_STORED = "Pass join_scales=False to load the tensors as they are stored."
FLOATS = jnp.float16, jnp.bfloat16, jnp.float32
WORDS = np.int32, np.uint32
E8M0 = np.uint8, jnp.float8_e8m0fnu
MATRIX, STACK = range(2, 3), range(2, 65)  # ranks
# What else could change a weight's meaning, if its format has no place for it.
_COMPANIONS = "_zero_point", "_offset", "_g_idx", "_scale_2", "_global_scale", "_scale_inv", "zeros"


@dataclasses.dataclass(frozen=True)
class PackedWeight:
    """`[..., N, K]` of `(level - zero_points) * scales * tensor_scale`, checked but not yet read.

    Attributes:
        codes: the tensor that holds them. Its leading axes are those of the stack.
        unpack: gives some rows of one matrix of that tensor, as a byte for each code, `[n, K]`.
        scales: reads them as `[..., N, groups]`, in their own type; `zero_points` likewise.
        order: the stable sort of K by group, if that moves anything.
    """

    shape: tuple[int, ...]
    recipe: Recipe
    codes: Tensor
    unpack: Callable[[np.ndarray, slice], np.ndarray]
    scale_type: np.dtype
    scales: Callable[[], np.ndarray]
    zero_points: Callable[[], np.ndarray] | None = None
    tensor_scale: np.ndarray | None = None
    order: np.ndarray | None = None


@dataclasses.dataclass
class Parts:
    """The tensors whose names begin with `stem`, which make one weight. Remembers those `taken`."""

    stem: str
    tensors: dict[str, Tensor]
    config: Config
    taken: list[Tensor] = dataclasses.field(default_factory=list)

    def has(self, suffix: str) -> bool:
        return self.stem + suffix in self.tensors

    def take(self, suffix: str, dtypes: Sequence[Any], *shapes: Sequence[int]) -> Tensor:
        """A tensor that must exist, with one of the types and one of any shapes that are given."""
        if not self.has(suffix):
            raise ValueError(
                f"{self.taken[0]} needs {self.stem + suffix!r}, which is missing. If it is in"
                f" another shard, load the whole folder. {AS_STORED}"
            )
        self.taken.append(tensor := self.tensors[self.stem + suffix])
        if tensor.dtype not in dtypes:
            names = " or ".join(np.dtype(dtype).name for dtype in dtypes)
            self.contradict(f"it is {tensor.dtype}, not {names}")
        if shapes and tensor.shape not in map(tuple, shapes):
            self.contradict(f"its shape is {tensor.shape}, not {tuple(shapes[0])}")
        return tensor

    def take_codes(self, suffix: str, dtypes: Sequence[Any], ranks: range) -> Tensor:
        tensor = self.take(suffix, dtypes)
        if len(tensor.shape) not in ranks or 0 in tensor.shape:
            self.contradict(f"its shape {tensor.shape} is not that of a packed weight")
        return tensor

    def take_order(self, suffix: str, depth: int, group: int | None) -> np.ndarray | None:
        """The order of K that a `g_idx`, which names each position's group, amounts to."""
        groups = self.take(suffix, (np.int32, np.int64), (depth,)).read()
        order, positions = np.argsort(groups, kind="stable"), np.arange(depth)
        if not np.array_equal(groups[order], positions // (group or depth)):
            self.contradict(f"it does not name {block_count(depth, group)} groups of equal size")
        return None if np.array_equal(order, positions) else order.astype(np.int32)

    def take_tensor_scale(self, suffix: str, stack: Sequence[int], power: int = 1) -> np.ndarray:
        """The factor of each matrix, which the file holds to this `power`: 1 or -1."""
        shapes = stack, (*stack, 1), (*stack, 1, 1), (), (1,)
        scale = self.take(suffix, FLOATS, *shapes).read().astype(np.float32)
        each = np.broadcast_to(scale.reshape(-1), math.prod(stack)).reshape(stack)
        return each if power == 1 else reciprocal(each)

    def weight(
        self,
        shape: tuple[int, ...],
        storage: np.dtype,
        block: Block,
        *,
        unpack: Callable[[np.ndarray, slice], np.ndarray],
        scales: Callable[[], np.ndarray],
        zero_points: Callable[[], np.ndarray] | None = None,
        tensor_scale: np.ndarray | None = None,
        order: np.ndarray | None = None,
        **recipe: Any,
    ) -> PackedWeight:
        """The weight whose codes were taken first. Its scales are repeated to suit our groups."""
        scale_type = next(x.dtype for x in self.taken if x.name.endswith(("scale", "scales")))
        scale_type = np.dtype(np.uint8) if scale_type in E8M0 else scale_type
        if storage == INT8:
            self._check_eight_bits(order)
            zeros = zero_points if zero_points and (zero_points() != 128).any() else None
            recipe |= {"weight_only": True} if zeros else {}
            chosen = Recipe(INT8, weight_block=block[::-1], **recipe)
            return PackedWeight(shape, chosen, self.taken[0], unpack, scale_type, scales, zeros)
        (rows, depth), group = shape[-2:], self._our_group(block[1], shape[-1])
        by_row = np.arange(rows) // (block[0] or rows)
        by_group = np.arange(0, depth, group or depth) // (block[1] or depth)

        def repeated(read: Callable[[], np.ndarray]) -> Callable[[], np.ndarray]:
            return read if block == (1, group) else lambda: read()[..., by_row[:, None], by_group]

        has_zeros = zero_points is not None
        chosen = Recipe(storage, weight_block=(group, 1), zero_points=has_zeros, **recipe)
        small = repeated(scales), zero_points and repeated(zero_points), tensor_scale, order
        return PackedWeight(shape, chosen, self.taken[0], unpack, scale_type, *small)

    def _our_group(self, group: int | None, depth: int) -> int | None:
        if group is None or group % 128 == 0 or group in (16, 32, 64):
            return group
        if group >= depth:
            return None
        if group % 16:
            self.contradict(f"we cannot read a group_size of {group}, only multiples of 16")
        return math.gcd(group, 128)

    def _check_eight_bits(self, order: np.ndarray | None) -> None:
        if order is not None:
            raise ValueError(
                f"cannot read {self.taken[0]}: {self.config.file} gives it 8 bits with"
                f" reordered groups, which only 4-bit weights can have here. {AS_STORED}"
            )

    def refuse_leftovers(self) -> None:
        for suffix in filter(self.has, _COMPANIONS):
            if (extra := self.tensors[self.stem + suffix]) not in self.taken:
                self.contradict(f"it would change what {self.taken[0].name!r} stands for", extra)

    def contradict(self, cause: str, tensor: Tensor | None = None) -> NoReturn:
        """Raises `ValueError` about a tensor, by default the one that was last taken."""
        raise ValueError(
            f"{tensor or self.taken[-1]} does not fit {self.config}: {cause}. {AS_STORED}"
        )


def reciprocal(x: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", over="ignore"):
        return np.asarray(np.float32(1) / x)
