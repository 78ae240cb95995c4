"""Quantized operands on one device, whose shard may hold only part of a block.

A scale always comes from its whole block, so that sharding never changes the quantized values.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mircuda_jax._core.operands import Format, Operand, block_counts, covers, first_blocked_axis
from mircuda_jax._core.packing import PER_WORD, RUN
from mircuda_jax._core.quantization import Copies, Quantization
from mircuda_jax._cuda.quantizer import quantize_on_cuda
from mircuda_jax._options import Options
from mircuda_jax._sharding.resharding import Names
from mircuda_jax._sharding.shard import Shard
from mircuda_jax._sharding.splits import Axis, plain_axes
from mircuda_jax._xla.blocks import block_maxima, scaled_down, scales_of, spread
from mircuda_jax._xla.quantizer import quantize_in_xla


@dataclasses.dataclass(frozen=True)
class Factors:
    """The names of an operand's axes."""

    batch: Names
    rows: Names
    depth: Names

    @classmethod
    def of(cls, operand: Operand, rows: str = "m", depth: str = "k") -> "Factors":
        counts = ("b", len(operand.batch)), (rows, operand.row_axes), (depth, operand.depth_axes)
        return cls(*(tuple(f"{name}{i}" for i in range(count)) for name, count in counts))

    @property
    def T(self) -> "Factors":
        return Factors(self.batch, self.depth, self.rows)

    @property
    def names(self) -> Names:
        return self.batch + self.rows + self.depth

    @property
    def plain(self) -> tuple[Axis, ...]:
        """The axes of a K-major operand's values."""
        return plain_axes(*self.names)

    def copies_axes(self, request: Quantization) -> tuple[tuple[Axis, ...], ...]:
        """The axes of each copy's values and scales."""
        pairs = zip((self, self.T), request.copy_types(), strict=True)
        return tuple(axes for names, copy in pairs if copy for axes in names.axes(copy))

    def axes(self, operand: Operand) -> list[tuple[Axis, ...]]:
        """For a `Rule`: the axes of each of the operand's leaves."""

        def laid(rows: Sequence[Axis], depth: Sequence[Axis], k_major: bool) -> tuple[Axis, ...]:
            return (*plain_axes(*self.batch), *((*rows, *depth) if k_major else (*depth, *rows)))

        values = laid(plain_axes(*self.rows), plain_axes(*self.depth), operand.k_major)
        if operand.format is None or not operand.is_quantized:
            return [values]
        rows = _scale_axes(self.rows, operand.row_shape, operand.format.rows)
        depth = _scale_axes(self.depth, operand.depth_shape, operand.format.depth)
        scales = laid(rows, depth, operand.scales_k_major)
        if not operand.is_packed:
            return [values, scales]
        words = (*values[:-1], Axis(values[-1].factor, PER_WORD, packs=True))
        optional = (operand.zero_points, scales), (operand.tensor_scale, plain_axes(*self.batch))
        return [words, scales, *(axes for leaf, axes in optional if leaf is not None)]

    def uncut(self, weight: Operand, tokens: Operand) -> tuple[Axis, ...]:
        """What shards of a packed weight must keep whole: runs of codes, and the tokens' blocks."""
        if not weight.is_packed:
            return ()
        runs = Axis((self.depth if weight.k_major else self.rows)[0], RUN)
        if tokens.format is None:
            return (runs,)
        blocks = _scale_axes(self.depth, tokens.depth_shape, tokens.format.depth)
        return runs, *(axis for axis in blocks if axis.factor)


def _scale_axes(factors: Names, shape: Sequence[int], block: int | None) -> tuple[Axis, ...]:
    if block == 1:
        return plain_axes(*factors)
    if block is None or covers(block, math.prod(shape)):
        return (Axis(),) * len(factors)
    first = first_blocked_axis(shape, block)
    inner = factors[first + 1 :]
    blocked = Axis(factors[first], Fraction(block, math.prod(shape[first + 1 :])), inner)
    return (*plain_axes(*factors[:first]), blocked, *[Axis()] * len(inner))


class _Blocks:
    """The blocks along an operand's merged rows or depth, as one device sees them.

    They run through the `tail` of the factors, and start afresh for each index of the others.
    `is_whole` means that there is one block; `is_cut`, that there are more and shards cut them.
    """

    def __init__(self, shard: Shard, factors: Names, block: int | None) -> None:
        shape = [shard.split.sizes[factor] for factor in factors]
        self.shard, self.block = shard, block or 1
        self.is_whole = covers(block, math.prod(shape))
        self.is_cut = any(map(shard.split.cuts, _scale_axes(factors, shape, block)))
        first = 0 if self.is_whole else first_blocked_axis(shape, self.block)
        self.tail, self._sizes = factors[first:], shape[first:]
        self._starts = math.prod(shard.shape(*factors[:first]))
        self._per_start = math.prod(block_counts(self._sizes, block))
        # Cut or not, every device has the scales of whole tails.
        self.count = self._starts * self._per_start

    @property
    def is_shared(self) -> bool:
        """Whether a block's scale depends on other devices' values."""
        return self.is_cut or (self.is_whole and self.shard.is_split(*self.tail))

    def _along_tail(self, indices: Sequence[Any], numpy: Any) -> tuple[Any, Any]:
        """Each element's index in the merged tail, and whether it is more than padding."""
        merged, is_real = numpy.zeros(1, np.int32), numpy.ones(1, bool)
        for index, size in zip(indices, self._sizes, strict=True):
            merged = (merged[:, None] * size + numpy.minimum(index, size - 1)).ravel()
            is_real = (is_real[:, None] & (index < size)).ravel()
        return merged, is_real

    def _each_start(self, x: jax.Array, step: int) -> jax.Array:
        """Repeats one tail's numbers for each of this device's tails, `step` higher each time."""
        return (jnp.arange(self._starts, dtype=np.int32)[:, None] * step + x).ravel()

    def ids(self) -> jax.Array:
        """Which scale each of this device's elements has."""
        merged, _ = self._along_tail(list(map(self.shard.indices, self.tail)), jnp)
        return self._each_start(merged // self.block, self._per_start)

    def sources(self) -> jax.Array:
        """For a copy padded to whole blocks, the element at each place, or one past the last."""
        merged, is_real = self._along_tail(list(map(self.shard.indices, self.tail)), jnp)
        ids, length = merged // self.block, self._most_blocks() * self.block
        # A block's place in the copy is how many before it have an element on this device.
        is_present = jnp.zeros(self._per_start + 1, np.int32)
        is_present = is_present.at[jnp.where(is_real, ids + 1, 0)].max(is_real.astype(np.int32))
        places = jnp.cumsum(is_present, dtype=np.int32)[ids] * self.block + merged % self.block
        # The shard's own padding gets a place past the end, and so is dropped.
        places = self._each_start(jnp.where(is_real, places, self._starts * length), length)
        sources = jnp.full(self._starts * length, places.size, np.int32)
        return sources.at[places].set(jnp.arange(places.size, dtype=np.int32), mode="drop")

    def _most_blocks(self) -> int:
        """How many blocks of one tail any device has a part of."""
        lengths = self.shard.shape(*self.tail)
        shards = [
            [np.arange(start, start + length) for start in range(0, size, length)]
            for size, length in zip(self._sizes, lengths, strict=True)
        ]
        tails = (self._along_tail(indices, np)[0] for indices in itertools.product(*shards))
        return max(np.unique(merged // self.block).size for merged in tails)


def _padded(x: jax.Array, sources: jax.Array, axis: int) -> jax.Array:
    return jnp.take(x, sources, axis, mode="fill", fill_value=0)


def _block_ids(ids: jax.Array, sources: jax.Array, block: int) -> jax.Array:
    """Which scale each block of a padded copy has. Any will do for one that is all padding."""
    return _padded(ids, sources, 0).reshape(-1, block).max(1)


def shares_blocks(shard: Shard, request: Quantization, factors: Factors) -> bool:
    """Whether any scale of a copy depends on other devices' values."""
    return any(
        _Blocks(shard, names.rows, format.rows).is_shared
        or _Blocks(shard, names.depth, format.depth).is_shared
        for (_, format), names in zip(request.sides, (factors, factors.T), strict=True)
        if format
    )


def quantize_shard(
    shard: Shard, request: Quantization, factors: Factors, options: Options
) -> Copies:
    """The copies of this device's part of a merged operand."""
    cut: list[Any] = [None, None]
    maxima: list[Any] = [None, None]
    for i, ((x, format), names) in enumerate(zip(request.sides, (factors, factors.T), strict=True)):
        if format is None or request.groups is not None:
            continue
        blocks = _Blocks(shard, names.rows, format.rows), _Blocks(shard, names.depth, format.depth)
        if any(along.is_cut for along in blocks):
            cut[i] = _quantize_cut(shard, x, format, blocks).scales_laid(request.scales_k_major)
        elif any(along.is_shared for along in blocks):
            maxima[i] = _maxima(shard, x, format, blocks)
    straight, transposed = (None if x else f for x, (_, f) in zip(cut, request.sides, strict=True))
    rest = request.replace(straight=straight, transposed=transposed, maxima=tuple(maxima))
    has_kernel = shard.on_cuda and (straight or transposed)
    copies = quantize_on_cuda(rest, options) if has_kernel else quantize_in_xla(rest)
    return cut[0] or copies[0], cut[1] or copies[1]


def _axes(k_major: bool) -> tuple[int, int]:
    """The axis of a merged array's rows, and that of its depth."""
    return (-2, -1) if k_major else (-1, -2)


def _maxima(shard: Shard, operand: Operand, format: Format, blocks: Sequence[_Blocks]) -> jax.Array:
    """Each block's largest magnitude on any device, lying as the values do."""
    x, cut = operand.values, []
    for axis, along in zip(_axes(operand.k_major), blocks, strict=True):
        if along.is_cut:
            sources = along.sources()
            x = _padded(x, sources, axis)
            cut.append((axis, _block_ids(along.ids(), sources, along.block), along.count))
    bits = block_maxima(x, operand.replace(format=format).block).view(np.uint32)
    for axis, ids, count in cut:
        bits = jnp.moveaxis(jax.ops.segment_max(jnp.moveaxis(bits, axis, 0), ids, count), 0, axis)
    shared = [factor for along in blocks if along.is_shared for factor in along.tail]
    return shard.max(bits.view(np.float32), shared)


def _quantize_cut(
    shard: Shard, operand: Operand, format: Format, blocks: Sequence[_Blocks]
) -> Operand:
    """In XLA, since the kernel's blocks start where its array does."""
    maxima = _maxima(shard, operand, format, blocks)
    each = scales = scales_of(maxima, format.storage, format.power_of_two)
    extents = format.rows, format.depth
    for axis, along, extent in zip(_axes(operand.k_major), blocks, extents, strict=True):
        if along.is_cut:
            each = jnp.take(each, along.ids(), axis, mode="clip")
        else:
            each = spread(each, axis, extent, operand.values.shape[axis])
    values = scaled_down(operand.values, each, format.storage)
    return Operand(values, scales, format, operand.k_major, operand.k_major).laid(True)


def with_whole_blocks(
    shard: Shard, operands: Sequence[Operand], factors: Sequence[Factors], options: Options
) -> list[Operand]:
    """Merged operands of a product, which the kernels can take as if there were no other devices.

    Where a shard cuts blocks of rows, each row gets its own scale. Where it cuts blocks of the
    contraction, every operand is padded with zeros to the blocks' edges.
    """
    if operands[-1].format is None:
        return list(operands)
    if operands[-1].is_packed:
        (tokens, *weights), names = operands, factors[-1]
        tokens = _with_whole_blocks(shard, tokens, factors[0], None, options)
        return [tokens, *(_with_whole_groups(shard, x, names) for x in weights)]
    depth = factors[0].depth
    size = math.prod(shard.split.sizes[factor] for factor in depth)
    extents = [x.format.depth for x in operands if x.format and not covers(x.format.depth, size)]
    common = _Blocks(shard, depth, math.lcm(*filter(None, extents)))
    is_cut = any(_Blocks(shard, depth, extent).is_cut for extent in extents)
    sources = common.sources() if is_cut else None
    return [
        _with_whole_blocks(shard, operand, names, sources, options)
        for operand, names in zip(operands, factors, strict=True)
    ]


def _with_whole_groups(shard: Shard, weight: Operand, factors: Factors) -> Operand:
    """A packed weight with smaller groups, if the shard cuts its own."""
    if not weight.k_major:
        return _with_whole_groups(shard, weight.T, factors.T).T
    assert weight.format is not None
    groups = _Blocks(shard, factors.depth, weight.format.depth)
    if not groups.is_cut:
        return weight
    size = math.gcd(weight.depth, groups.block, 128)
    of_groups, ids = (weight.scales, weight.zero_points), groups.ids()[::size]
    scales, zero_points = jax.tree.map(lambda x: jnp.take(x, ids, -2, mode="clip"), of_groups)
    format = dataclasses.replace(weight.format, depth=size)
    return weight.replace(scales=scales, zero_points=zero_points, format=format)


def with_whole_rows(shard: Shard, operand: Operand, factors: Names) -> Operand:
    """A quantized operand with a scale for each row, if the shard cuts its blocks of rows."""
    assert operand.format is not None
    rows = _Blocks(shard, factors, operand.format.rows)
    if not rows.is_cut:
        return operand
    scales = jnp.take(operand.scales, rows.ids(), _axes(operand.scales_k_major)[0], mode="clip")
    return operand.replace(scales=scales, format=dataclasses.replace(operand.format, rows=1))


def _with_whole_blocks(
    shard: Shard, operand: Operand, factors: Factors, sources: jax.Array | None, options: Options
) -> Operand:
    format, depth_axis = operand.format, _axes(operand.k_major)[1]
    if format is None:  # the tokens of a weight-only product
        values = operand.values if sources is None else _padded(operand.values, sources, depth_axis)
        return operand.replace(values=values)
    rows = _Blocks(shard, factors.rows, format.rows)
    depth = _Blocks(shard, factors.depth, format.depth)
    if not operand.is_quantized and (rows.is_shared or depth.is_shared):
        operand, _ = quantize_shard(shard, Quantization(operand, format), factors, options)
    operand = with_whole_rows(shard, operand, factors.rows)
    if sources is None:
        return operand
    padded = operand.replace(values=_padded(operand.values, sources, depth_axis))
    if depth.is_whole:
        assert operand.format is not None
        return padded.replace(format=dataclasses.replace(operand.format, depth=None))
    if not operand.is_quantized:
        return padded
    ids = depth.ids() if depth.is_cut else jnp.arange(operand.depth) // depth.block
    ids, axis = _block_ids(ids, sources, depth.block), _axes(operand.scales_k_major)[1]
    return padded.replace(scales=jnp.take(operand.scales, ids, axis, mode="clip"))
