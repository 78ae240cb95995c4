"""One device's part of a ragged product, whose tokens or experts may be split.

A block of tokens starts with its group, wherever that lies, so shards cut through such blocks. As
in `cut_blocks.py`, their scales are still those of the whole blocks.
"""

import functools
from typing import Any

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
from mircuda_jax._sharding.splits import Axis, Rule, unsplit_axes
from mircuda_jax._xla.blocks import block_maxima
from mircuda_jax._xla.quantizer import across_units, copy_by_rows, padded_copy


def _factors(inputs: Inputs) -> list[Factors]:
    """For each operand."""
    a, b = Factors((), ("token",), ("k",)), Factors(("expert",), ("n",), ("k",))
    if inputs.groups_divide_depth:
        a, b = Factors((), ("m",), ("token",)), Factors((), ("n",), ("token",))
    return [a, *[b] * len(inputs.weights)]


def _has_padded_groups(inputs: Inputs) -> bool:
    """Such a copy does not follow the shards, so every device has all tokens and experts."""
    return inputs.groups_divide_depth and any(x.is_quantized for x in inputs.operands)


def result_factors(inputs: Inputs) -> Factors:
    if not inputs.groups_divide_depth:
        return Factors((), ("token",), ("n",))
    expert: Any = None if _has_padded_groups(inputs) else "expert"
    return Factors((expert,), ("m",), ("n",))


def rule(inputs: Inputs) -> Rule:
    """Every device has all the sizes. Other devices' experts add zeros to a token's result."""
    a, b, groups = inputs.tokens, inputs.weight, inputs.groups
    assert groups is not None
    pairs = zip(_factors(inputs), inputs.operands, strict=True)
    operands = (*(axes for names, x in pairs for axes in names.axes(x)), *unsplit_axes(groups))
    results = (result_factors(inputs).plain,)
    # Tokens and experts are not gathered, unless both are split over the same mesh axis.
    ragged = functools.partial(Rule, pinned=("token", "expert"), work=1 / groups.count)
    if not inputs.groups_divide_depth:
        # The blocks of a single token may be cut, as they are in a dense product.
        uncut = _channel_blocks(a.T, "k") if a.format and a.format.rows != 1 else ()
        uncut += _factors(inputs)[1].uncut(b, a)
        return ragged(operands, results, ("expert", "k"), uncut=uncut)
    if _has_padded_groups(inputs):
        operands = tuple(tuple(Axis() if x.factor == "token" else x for x in xs) for xs in operands)
    uncut = _channel_blocks(a, "m") + _channel_blocks(b, "n")
    return ragged(operands, results, ("token",), uncut=uncut)


def _channel_blocks(x: Operand, factor: str) -> tuple[Axis, ...]:
    """For pending [channels, tokens]: its blocks, which a `_Window` may cut only along tokens."""
    if x.is_quantized or x.format is None:
        return ()
    return () if covers(x.format.rows, x.rows) else (Axis(factor, x.format.rows or 1),)


def on_device(shard: Shard, inputs: Inputs, options: Options) -> Inputs:
    """The product that this device has to do, as if there were no others."""
    a, weights, groups = inputs.tokens, inputs.weights, inputs.groups
    assert groups is not None
    if shard.is_split("expert"):
        groups = groups.of_experts(shard.start("expert"), *shard.shape("expert"))
    local = groups
    if shard.is_split("token"):
        local = groups.of_rows(shard.start("token"), *shard.shape("token"))
    if inputs.weight.format is None:
        return inputs._replace(groups=local)

    if not inputs.groups_divide_depth:
        format = a.format if a.is_pending else None
        is_shared = format and _is_whole_and_split(shard, "k", format.depth)
        if format and format.rows != 1 and (is_shared or shard.is_split("token")):
            a = _Window(shard, groups, a.rows).straight(a.laid(True).values, format, "k")
        operands = with_whole_blocks(shard, (a, *weights), _factors(inputs), options)
        return inputs._replace(groups=local).with_operands(operands)

    window = _Window(shard, groups, local.rows)

    def transposed(x: Operand, factor: str) -> Operand:
        assert x.format is not None
        if x.is_quantized:
            return with_whole_rows(shard, x, (factor,))
        if shard.is_split("token") or _is_whole_and_split(shard, factor, x.format.rows):
            return window.transposed(x.laid(False).values, x.format, factor)
        return x

    operands = [transposed(a, "m"), *(transposed(b, "n") for b in weights)]
    return inputs._replace(groups=window.groups).with_operands(operands)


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
