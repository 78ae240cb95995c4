"""The plans that solve problems, and the constants that a plan compiles into its kernel.

Kernels size their own shared memory. A plan estimates it to choose its stages, so the layouts here
follow the `Storage` structs in ffi/kernels/, and a test checks that the two agree.
"""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar, Literal, Self

from mircuda_jax._planning.problems import (
    BLOCK_BYTES,
    BOX_BLOCKS,
    BYTES,
    Axis,
    Fusion,
    Problem,
    ceil_div,
    round_up,
)

Fields = Mapping[str, int | str]

_BARRIER_BYTES = 8
_FLAG_FLOATS = 32  # see ffi/kernels/arguments.h


def _fields(plan: object, names: str) -> Fields:
    return {name: getattr(plan, name) for name in names.split()}


@dataclasses.dataclass(frozen=True)
class HopperPlan:
    """For ffi/kernels/families/hopper.cuh.

    `band` is the height, in clusters, of a band of tiles. `head_start` is how many blocks of K are
    prefetched before TMA is ready. With `bulk_scales` or `boxed_scales`, TMA loads the scales too;
    see `RowScales` in ffi/kernels/mainloop/scaling.cuh. With `staged_inputs` it loads a tail's tile
    inputs; see ffi/kernels/epilogue/staged_input.cuh.
    """

    family: ClassVar[str] = "hopper"
    scheduler_bytes: ClassVar[int] = 0

    tile_m: int
    tile_n: int
    stages: int
    cluster_m: int = 1
    store_buffers: int = 2
    band: int = 8
    head_start: int = 0
    bulk_scales: bool = False
    boxed_scales: bool = False
    staged_inputs: bool = False

    def tiles(self, problem: Problem) -> int:
        """How many there are for clusters to take, each with a tile for every block."""
        rows = ceil_div(problem.m, self.tile_m * self.cluster_m)
        return problem.batch * rows * ceil_div(problem.weight_rows, self.tile_n)

    def loaded_columns(self, problem: Problem) -> int:
        """A weight that is not K-major comes in whole panels."""
        return self.tile_n if problem.b.k_major else round_up(self.tile_n, 64)

    def shared_bytes(self, problem: Problem) -> int:
        stage = (self.tile_m + self.loaded_columns(problem)) * BLOCK_BYTES + 2 * _BARRIER_BYTES
        row_bytes = self.tile_n // problem.weights * BYTES[problem.result]
        stores = self.tile_m * self.store_buffers * (64 if row_bytes % 128 else 128)
        scales = 4 * self.scale_count(problem.scaling in ("column_scaled", "outer_scaled"))
        return round_up(self.stages * stage + stores + scales + self.scheduler_bytes, 1024)

    def scale_count(self, has_columns: bool) -> int:
        """How many f32 scales lie in shared memory."""
        columns = self.tile_n if has_columns else 0
        rows = self.tile_m if self.bulk_scales else 0
        if columns or rows:  # each stage has its own
            return self.stages * (columns + rows)
        if self.boxed_scales:  # the stages share one box
            return self.tile_m * BOX_BLOCKS
        return self.tile_n

    def constants(self, problem: Problem) -> Fields:
        own = "tile_m tile_n stages cluster_m store_buffers bulk_scales boxed_scales staged_inputs"
        return {**_fields(self, own), **_fields(problem, "scaling aligned_result")}

    def settings(self) -> Fields:
        return _fields(self, "band head_start")

    def __str__(self) -> str:
        return (
            f"hopper {self.tile_m}x{self.tile_n}, {self.stages} stages, cluster {self.cluster_m}x1"
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitPlan(HopperPlan):
    """For ffi/kernels/families/split_k.cuh.

    The last `split_tiles` tiles each give `pieces` pieces of K, of `piece_blocks` blocks, to the
    clusters that have no such tile, the `helpers`.
    """

    family: ClassVar[str] = "split_k"

    split_tiles: int
    helpers: int
    pieces: int
    piece_blocks: int

    @classmethod
    def of(cls, plan: HopperPlan, tiles: int, helpers: int, pieces: int, blocks: int) -> Self:
        return cls(
            **vars(plan), split_tiles=tiles, helpers=helpers, pieces=pieces, piece_blocks=blocks
        )

    @property
    def turns(self) -> int:
        """The most pieces that a helper takes."""
        return ceil_div(self.split_tiles * self.pieces, self.helpers)

    @property
    def workspace(self) -> tuple[int, int]:
        """The shape of an f32 array, with a line for each warp's sums of a piece and their flag."""
        warps = self.cluster_m * self.tile_m // 16
        return self.split_tiles * self.pieces * warps, 16 * self.tile_n + _FLAG_FLOATS

    def settings(self) -> Fields:
        return {**super().settings(), **_fields(self, "split_tiles helpers pieces piece_blocks")}

    def __str__(self) -> str:
        return f"{super().__str__()}, K split {self.pieces + 1} in the last wave"


@dataclasses.dataclass(frozen=True)
class RaggedPlan(HopperPlan):
    """For ffi/kernels/families/ragged.cuh."""

    family: ClassVar[str] = "ragged"
    scheduler_bytes: ClassVar[int] = 256  # its queue of tiles

    ragged: Axis = "along_rows"

    def constants(self, problem: Problem) -> Fields:
        gathers = {"a_gathered": problem.a.gathered, "b_gathered": problem.b.gathered}
        usual = {"zipped": False, "two_terms": False}
        return {**super().constants(problem), **gathers, **usual, "ragged": self.ragged}

    def settings(self) -> Fields:
        return {**super().settings(), "windowed": False}

    def __str__(self) -> str:
        return f"ragged {self.ragged.replace('_', ' ')}, {super().__str__()}"


@dataclasses.dataclass(frozen=True)
class FewRowsPlan:
    """For ffi/kernels/families/few_rows.cuh. `resident` blocks share a multiprocessor."""

    family: ClassVar[str] = "few_rows"

    tile_m: int
    tile_n: int
    stages: int
    split: int = 1
    resident: int = 1
    quantizes: bool = False
    head_start: int = 0

    def inbox_pieces(self, problem: Problem) -> int:
        """Enough for this split, and so for any smaller one that divides it."""
        pieces, senders = self.tile_n // 16 * self.tile_m // 8, self.split * problem.weights
        return 0 if senders == 1 else round_up(pieces, senders)

    def shared_bytes(self, problem: Problem) -> int:
        stage = (self.tile_m + self.tile_n) * BLOCK_BYTES + 4 * self.tile_m + 2 * _BARRIER_BYTES
        if self.quantizes and problem.raw_tokens:
            stage += self.tile_m * BLOCK_BYTES * BYTES[problem.raw_tokens] + _BARRIER_BYTES
        inbox = self.inbox_pieces(problem) * 512 + 16 + _BARRIER_BYTES
        return round_up(self.stages * stage + inbox, 1024)

    def constants(self, problem: Problem) -> Fields:
        return {
            **_fields(self, "tile_m tile_n stages split resident"),
            "inbox_pieces": self.inbox_pieces(problem),
            "a": problem.raw_tokens if self.quantizes and problem.raw_tokens else problem.a.type,
            "a_storage": problem.a.type,
            # Tokens are this kernel's columns, and each has its own scale.
            "scaling": "column_scaled" if problem.scaling == "block_scaled" else problem.scaling,
            "power_of_two": self.quantizes and problem.power_of_two,
        }

    def settings(self) -> Fields:
        return _fields(self, "head_start")

    def __str__(self) -> str:
        return (
            f"few_rows {self.tile_m}x{self.tile_n}, {self.stages} stages, K split {self.split}"
            + (", quantizing" if self.quantizes else "")
        )


@dataclasses.dataclass(frozen=True)
class PortablePlan:
    """For ffi/kernels/families/portable.cuh. `tile_k` counts 16-bit elements on tensor cores."""

    family: ClassVar[str] = "portable"

    name: str
    tile_m: int
    tile_n: int
    tile_k: int
    warp_m: int
    warp_n: int
    stages: int
    tensor_cores: bool = True

    def constants(self, problem: Problem) -> Fields:
        tile_k = self.tile_k * 2 // problem.a.bytes if self.tensor_cores else self.tile_k
        return {
            **_fields(self, "tile_m tile_n warp_m warp_n stages tensor_cores"),
            "tile_k": tile_k,
        }

    def settings(self) -> Fields:
        return {}

    def __str__(self) -> str:
        return f"portable {self.name} {self.tile_m}x{self.tile_n}"


SHORT = PortablePlan("short", 16, 128, 32, warp_m=16, warp_n=64, stages=4)
BULK = PortablePlan("bulk", 128, 128, 32, warp_m=64, warp_n=64, stages=3)
WIDE = PortablePlan("wide", 64, 64, 64, warp_m=32, warp_n=32, stages=5)
SIMT = PortablePlan("simt", 64, 64, 8, warp_m=32, warp_n=32, stages=2, tensor_cores=False)

PackedSchedule = Literal["persistent", "few_rows", "ragged"]


@dataclasses.dataclass(frozen=True)
class PackedPlan:
    """For ffi/kernels/families/packed.cuh and its variants.

    A stage holds `depth` values of K. Only `few_rows` has a `split`, and only a `persistent` plan
    has a cluster. One that `streams` expects to read each weight once. `line_stores` takes the
    result through shared memory.
    """

    schedule: PackedSchedule
    tile_m: int
    tile_n: int
    depth: int
    stages: int
    split: int = 1
    cluster_n: int = 1
    resident: int = 1
    streams: bool = False
    line_stores: bool = False
    band: int = 1
    head_start: int = 0

    @property
    def family(self) -> str:
        return "packed" if self.schedule == "persistent" else f"packed_{self.schedule}"

    @property
    def inbox_pieces(self) -> int:
        pieces = self.tile_n // 16 * self.tile_m // 8
        return 0 if self.split == 1 else round_up(pieces, self.split)

    def shared_bytes(self, problem: Problem) -> int:
        packing, weights = problem.packing, problem.weights
        assert packing is not None
        stage = self.depth * (self.tile_n * packing.bits // 8 + self.tile_m * problem.a.bytes)
        groups = max(self.depth // packing.group, 1) if packing.group else 1

        def by_groups(size: int, is_staged: bool) -> int:
            each = round_up(groups * self.tile_n // weights * size, 128)
            return (self.stages if is_staged else 1) * weights * each

        factors = by_groups(packing.scale_bytes, packing.bits == 4)
        factors += by_groups(1, packing.zero_points)
        lines = self.tile_m * self.tile_n // weights * 2 if self.line_stores else 0
        barriers = (2 * self.stages + 1) * _BARRIER_BYTES
        queue = RaggedPlan.scheduler_bytes if self.schedule == "ragged" else 0
        small = factors + self.inbox_pieces * 512 + 16 + barriers + queue
        return round_up(self.stages * stage + lines + small, 1024)

    def constants(self, problem: Problem) -> Fields:
        packing = problem.packing
        assert packing is not None
        own = "tile_m tile_n depth stages split cluster_n resident streams line_stores inbox_pieces"
        return {
            **_fields(self, own),
            **_fields(problem, "aligned_result"),
            **_fields(packing, "group zero_points stands_for token_blocks"),
            **{"b": packing.codes, "b_scales": packing.scales},
            **({"ragged": True} if self.schedule == "ragged" else {}),
        }

    def settings(self) -> Fields:
        return _fields(self, "band head_start")

    def __str__(self) -> str:
        text = f"{self.family} {self.tile_m}x{self.tile_n}, {self.stages} stages of {self.depth}"
        if self.schedule == "few_rows":
            return f"{text}, K split {self.split}"
        return f"{text}, cluster 1x{self.cluster_n}" if self.schedule == "persistent" else text


Plan = HopperPlan | FewRowsPlan | PortablePlan | PackedPlan


def is_persistent(plan: Plan) -> bool:
    return isinstance(plan, HopperPlan) or (
        isinstance(plan, PackedPlan) and plan.schedule != "few_rows"
    )


def product_constants(problem: Problem, plan: Plan) -> Fields:
    """All that is compiled into a product's kernel, but for its tail. No size is among them."""
    a, b = problem.a, problem.b
    return {
        **{"a": a.type, "a_k_major": a.k_major, "b": b.type, "b_k_major": b.k_major},
        "fused": bool(problem.fusion),
        **_fields(problem.fusion or Fusion(), "gated batched"),
        "result": problem.result,
        **plan.constants(problem),
    }


def describe(family: str, constants: Fields, settings: Fields) -> str:
    """The text from which a kernel is built and launched; see ffi/runtime/description.h."""

    def words(fields: Fields) -> list[str]:
        return [f"{name}={value}".lower() for name, value in sorted(fields.items())]

    return " ".join(["v2", family, *words(constants), ";", *words(settings)])
