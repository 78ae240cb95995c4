"""One device's part of a ragged product, whose tokens or experts may be split.

A block of tokens starts with its group, wherever that lies, so shards cut through such blocks. As
in `cut_blocks.py`, their scales are still those of the whole blocks.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mircuda_jax._core.groups import PADDING, Groups
from mircuda_jax._core.operands import Format, Operand, covers
from mircuda_jax._core.product import Inputs
from mircuda_jax._core.quantization import unit_of
from mircuda_jax._options import Options
from mircuda_jax._sharding.cut_blocks import Factors, with_whole_blocks, with_whole_rows
from mircuda_jax._sharding.shard import Shard
from mircuda_jax._sharding.splits import Axis, Rule, plain_axes, unsplit_axes
from mircuda_jax._xla.blocks import block_maxima
from mircuda_jax._xla.quantizer import across_units, copy_by_rows, padded_copy


def _factors(inputs: Inputs) -> tuple[Factors, Factors]:
    if not inputs.groups_divide_depth:
        return Factors((), ("token",), ("k",)), Factors(("expert",), ("n",), ("k",))
    return Factors((), ("m",), ("token",)), Factors((), ("n",), ("token",))


def rule(inputs: Inputs) -> Rule:
    """Every device has all the sizes. Other devices' experts add zeros to a token's result."""
    (a, b), (of_a, of_b), groups = inputs.operands, _factors(inputs), inputs.groups
    assert groups is not None
    operands = (*of_a.axes(a), *of_b.axes(b), *unsplit_axes(groups))
    # Tokens and experts are not gathered, unless both are split over the same mesh axis.
    ragged = functools.partial(Rule, pinned=("token", "expert"), work=1 / groups.count)
    if not inputs.groups_divide_depth:
        result = plain_axes("token", "n")
        # The blocks of a single token may be cut, as they are in a dense product.
        uncut = _channel_blocks(a.T, "k") if a.format and a.format.rows != 1 else ()
        return ragged(operands, (result,), ("expert", "k"), uncut=uncut)
    result = plain_axes("expert", "m", "n")
    if a.is_quantized or b.is_quantized:  # a copy with padded groups does not follow the shards
        operands = tuple(tuple(Axis() if x.factor == "token" else x for x in xs) for xs in operands)
        result = plain_axes(None, "m", "n")
    uncut = _channel_blocks(a, "m") + _channel_blocks(b, "n")
    return ragged(operands, (result,), ("token",), uncut=uncut)


def _channel_blocks(x: Operand, factor: str) -> tuple[Axis, ...]:
    """For pending [channels, tokens]: its blocks, which a `_Window` may cut only along tokens."""
    if x.is_quantized or x.format is None:
        return ()
    return () if covers(x.format.rows, x.rows) else (Axis(factor, x.format.rows or 1),)


def on_device(shard: Shard, inputs: Inputs, options: Options) -> Inputs:
    """The product that this device has to do, as if there were no others."""
    (a, b), groups = inputs.operands, inputs.groups
    assert groups is not None
    if shard.is_split("expert"):
        groups = groups.of_experts(shard.start("expert"), *shard.shape("expert"))
    local = groups
    if shard.is_split("token"):
        local = groups.of_rows(shard.start("token"), *shard.shape("token"))
    if a.format is None or b.format is None:
        return Inputs(a, (b,), local)

    if not inputs.groups_divide_depth:
        is_shared = shard.is_split("token") or _is_whole_and_split(shard, "k", a.format.depth)
        if is_shared and not a.is_quantized and a.format.rows != 1:
            a = _Window(shard, groups, a.rows).straight(a.laid(True).values, a.format, "k")
        a, b = with_whole_blocks(shard, (a, b), _factors(inputs), options)
        return Inputs(a, (b,), local)

    window = _Window(shard, groups, local.rows)

    def transposed(x: Operand, factor: str) -> Operand:
        assert x.format is not None
        if x.is_quantized:
            return with_whole_rows(shard, x, (factor,))
        if shard.is_split("token") or _is_whole_and_split(shard, factor, x.format.rows):
            return window.transposed(x.laid(False).values, x.format, factor)
        return x

    return Inputs(transposed(a, "m"), (transposed(b, "n"),), window.groups)


def _is_whole_and_split(shard: Shard, factor: str, block: int | None) -> bool:
    return shard.is_split(factor) and covers(block, shard.split.sizes[factor])


class _Window:
    """The consecutive tiles of the groups that hold one device's `length` tokens.

    `groups` begins where the first of them does, which is `lead` rows before the device's own.
    """

    def __init__(self, shard: Shard, everyone: Groups, length: int) -> None:
        self._shard, self._everyone, self._length = shard, everyone, length
        self.groups, self._first, self._lead = everyone, jnp.int32(0), jnp.int32(0)
        if shard.is_split("token"):
            start, tiles = shard.start("token"), everyone.tiles()
            has_rows = tiles.begin < tiles.end
            self._first = (has_rows & (tiles.end <= start)).sum(dtype=np.int32)
            is_cut = (tiles.begin < start) & (start < tiles.end)
            self._lead = jnp.where(is_cut, start - tiles.begin, 0).sum(dtype=np.int32)
            edges = jnp.clip(everyone.edges() - start + self._lead, 0, length + self._lead)
            self.groups = Groups(jnp.diff(edges), edges[0], length + PADDING - 1)

    def _padded(self, x: jax.Array) -> jax.Array:
        """`Groups.pad`, with zeros for other devices' tokens."""
        rows = self.groups.pad(jnp.arange(1, self.groups.rows + 1, dtype=np.int32)) - 1 - self._lead
        return jnp.take(x, jnp.where(rows < 0, self._length, rows), 0, mode="fill", fill_value=0)

    def _maxima(
        self, x: jax.Array, tokens: int | None, channels: int | None, factor: str
    ) -> jax.Array:
        """`unit_maxima` of all devices' tokens, for this device's units."""
        unit = unit_of(tokens)
        own = block_maxima(self._padded(x), (unit, channels))
        units, first = self._everyone.padded_rows // unit, self._first * (PADDING // unit)
        placed = jnp.zeros((units + len(own), own.shape[1]), np.float32)
        placed = lax.dynamic_update_slice_in_dim(placed, own, first, 0)[:units]
        shared = ["token", *[factor] * _is_whole_and_split(self._shard, factor, channels)]
        maxima = across_units(self._shard.max(placed, shared), self._everyone, tokens)
        return lax.dynamic_slice_in_dim(jnp.pad(maxima, [(0, len(own)), (0, 0)]), first, len(own))

    def straight(self, x: jax.Array, format: Format, factor: str) -> Operand:
        """The straight copy of tokens in groups."""
        maxima = self._maxima(x, format.rows, format.depth, factor)
        of_rows = self.groups.unpad(maxima, unit_of(format.rows))
        of_rows = lax.dynamic_slice_in_dim(of_rows, self._lead, self._length)
        return copy_by_rows(x, format, of_rows)

    def transposed(self, x: jax.Array, format: Format, factor: str) -> Operand:
        """Their transposed copy."""
        maxima = self._maxima(x, format.depth, format.rows, factor)
        return padded_copy(self._padded(x), format, maxima)
