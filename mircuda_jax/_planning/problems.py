"""What a product is to the planner: its sizes, its operands' types and layouts, and its tail."""

import dataclasses
from typing import Literal

# Element types as the kernels name them. On tensor cores, f32 is multiplied as tf32.
Type = Literal["bf16", "f16", "f32", "e4m3", "e5m2", "s8", "s32"]
BYTES: dict[Type, int] = {"bf16": 2, "f16": 2, "f32": 4, "e4m3": 1, "e5m2": 1, "s8": 1, "s32": 4}

# See ffi/kernels/mainloop/scaling.cuh.
Scaling = Literal["unscaled", "block_scaled", "column_scaled", "outer_scaled"]
Axis = Literal["along_rows", "along_depth"]  # the one that groups divide

BLOCK_BYTES = 128  # of the contraction, in one pipeline stage
ALIGNMENT = 16  # TMA and vector loads need rows that are multiples of this many bytes
BOX_BLOCKS = ALIGNMENT // 4  # how many of a row's scales TMA loads together


def ceil_div(value: int, step: int) -> int:
    return -(-value // step)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


@dataclasses.dataclass(frozen=True)
class Side:
    """One operand, as a kernel reads it."""

    type: Type
    k_major: bool = True
    gathered: bool = False  # see ffi/kernels/load/gathering.cuh

    @property
    def bytes(self) -> int:
        return BYTES[self.type]


@dataclasses.dataclass(frozen=True)
class Packing:
    """Weights that are decoded in registers. A `group` of 0 is the whole of K.

    Those of f32 have no scales, and are only transposed there.
    """

    codes: Literal["u4", "e2m1", "s8", "e4m3", "e5m2", "f32"]
    scales: Literal["bf16", "f16", "f32", "e4m3", "e8m0"]
    group: int
    zero_points: bool = False
    stands_for: Type = "f32"  # to which weights are rounded, if the tokens are f32
    token_blocks: bool = False  # whether FP8 tokens have a scale for each 128 of K

    @property
    def bits(self) -> int:
        return {"u4": 4, "e2m1": 4, "f32": 32}.get(self.codes, 8)

    @property
    def scale_bytes(self) -> int:
        return 1 if self.scales == "e8m0" else BYTES[self.scales]

    def __str__(self) -> str:
        codes = {"u4": "int4", "s8": "int8"}.get(self.codes, self.codes)
        extent = f"each {self.group}" if self.group else "all of K"
        zeros = " and a zero point" if self.zero_points else ""
        return f"{codes} with a scale in {self.scales}{zeros} for {extent}"


PLAIN_F32 = Packing("f32", "f32", 0)


@dataclasses.dataclass(frozen=True)
class Fusion:
    """What a tail adds to a product; see ffi/kernels/epilogue/. Bytes are for one element."""

    instructions: int = 0  # roughly, for each element
    gated: bool = False
    batched: bool = False
    tiles: tuple[int, ...] = ()  # the bytes of each input of that kind
    columns: int = 0  # how many inputs there are of that kind
    rows: int = 0  # with the scalars
    stores: tuple[int, ...] = (2,)  # the bytes of each
    bare_bytes: int = 0  # of the stores that are bare products
    row_sums: int = 0
    column_sums: int = 0
    straight_copies: int = 0
    transposed_copies: int = 0

    @property
    def copies(self) -> int:
        return self.straight_copies + self.transposed_copies

    @property
    def only_stores(self) -> bool:
        return not (self.row_sums or self.column_sums or self.copies)

    @property
    def is_light(self) -> bool:
        """Whether it is hardly more than a bare product, as a gradient that is cast or added is."""
        has_one_of_each = len(self.stores) == 1 and len(self.tiles) <= 1 and self.only_stores
        return (
            has_one_of_each
            and self.instructions <= 4
            and not (self.gated or self.columns or self.rows)
        )

    @property
    def column_step(self) -> int:
        """A tile's columns, for each weight, must be a multiple of this."""
        if self.straight_copies:
            return 128
        return 64 if self.copies or len(set(self.stores)) > 1 else 32

    @property
    def joins_warps(self) -> bool:
        """Whether a tile's warps work together on its columns."""
        return bool(self.column_sums or self.transposed_copies)


@dataclasses.dataclass(frozen=True)
class Problem:
    """`batch` products of an [m, k] matrix `a` and the transpose of an [n, k] matrix `b`."""

    batch: int
    m: int
    n: int
    k: int
    a: Side
    b: Side
    result: Type  # with a fusion, the narrowest type that is stored or quantized
    scaling: Scaling = "unscaled"
    true_f32: bool = False
    # The type of `a` if it has yet to be quantized, in a way that the few-rows kernel can do.
    raw_tokens: Type | None = None
    power_of_two: bool = False  # how the scales of raw tokens are rounded
    fusion: Fusion | None = None
    # Whether the scales that change from row to row lie, for each block, in one aligned run.
    scales_in_runs: bool = False
    # Whether a's lie together for each row, in whole boxes.
    scales_in_boxes: bool = False
    packing: Packing | None = None  # with it, `b` has the type that its codes are decoded to

    @property
    def weights(self) -> int:
        """How many matrices like `b` there are. They share a plan's `tile_n` equally."""
        return 2 if self.fusion and self.fusion.gated else 1

    @property
    def weight_rows(self) -> int:
        return self.weights * self.n

    @property
    def written_bytes(self) -> int:
        """For each element of the result."""
        return sum(self.fusion.stores) + self.fusion.copies if self.fusion else BYTES[self.result]

    @property
    def k_blocks(self) -> int:
        return ceil_div(self.k * self.b.bytes, BLOCK_BYTES)

    @property
    def is_fp8(self) -> bool:
        return self.a.type in ("e4m3", "e5m2")

    @property
    def aligned_result(self) -> bool:
        return self.n * BYTES[self.result] % ALIGNMENT == 0

    @property
    def unaligned_operands(self) -> int:
        """How many of the two must be padded before TMA or a vector load can read them."""
        return sum(pitch % ALIGNMENT > 0 for pitch in self.pitches)

    @property
    def pitches(self) -> list[int]:
        """The bytes from one line of each operand to the next, before any padding."""
        sides = (self.a, self.m), (self.b, self.n)
        return [(self.k if x.k_major else rows) * x.bytes for x, rows in sides]
