"""How the rows of a ragged product divide into groups. The sizes stay on the device.

ffi/kernels/schedule/groups.cuh reads the same meaning from the same arrays.
"""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mircuda_jax._core.operands import STATIC

# In a padded operand, each group starts on a multiple of this many rows.
PADDING = 128


class Tiles(NamedTuple):
    """Runs of rows that each lie in one group. The first `filled` have rows; the rest have none."""

    begin: jax.Array
    end: jax.Array
    group: jax.Array
    filled: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    """Of `rows` rows, the first `skipped` (if not `None`) are in no group, and the groups follow.

    `sizes` is any int32 vector: negative ones count as zero, and groups end at the last row.
    """

    sizes: Any
    skipped: Any
    rows: int = dataclasses.field(metadata=STATIC)

    @property
    def count(self) -> int:
        return self.sizes.shape[0]

    def edges(self) -> jax.Array:
        """The first row of each group, and then the end of the last."""
        first = jnp.zeros_like(self.sizes, shape=1) if self.skipped is None else self.skipped[None]
        sizes = jnp.clip(jnp.concatenate([first, self.sizes]), 0, self.rows)
        if not isinstance(self.rows, int) or len(sizes) * self.rows < 2**31:
            return jnp.minimum(lax.cumsum(sizes), self.rows)
        return lax.associative_scan(lambda x, y: x + jnp.minimum(y, self.rows - x), sizes)

    def is_live(self) -> jax.Array:
        """For each row, whether a group has it."""
        edges, row = self.edges(), jnp.arange(self.rows)
        return (edges[0] <= row) & (row < edges[-1])

    def of_each_row(self) -> jax.Array:
        """Each row's group, or the first if it has none."""
        return jnp.where(self.is_live(), _group_of(jnp.arange(self.rows), self.edges()), 0)

    def of_experts(self, first: Any, count: int) -> Self:
        """`count` consecutive groups. Any that lie outside the list are empty."""
        index = jnp.clip(first, -count, self.count) + jnp.arange(count + 1)
        edges = self.edges()[jnp.clip(index, 0, self.count)]
        return type(self)(jnp.diff(edges), edges[0], self.rows)

    def of_rows(self, first: Any, count: int) -> Self:
        """The same groups, as `count` consecutive rows see them."""
        edges = jnp.clip(self.edges() - first, 0, count)
        return type(self)(jnp.diff(edges), edges[0], count)

    def repeated(self, times: int) -> Self:
        """For an array that has `times` rows in place of each."""
        scaled = jax.tree.map(lambda x: jnp.clip(x, 0, self.rows) * times, self)
        return dataclasses.replace(scaled, rows=self.rows * times)

    def most_tiles(self, height: int) -> int:
        if not isinstance(self.rows, int):  # symbolic, in an export
            return self.rows // height + self.count
        return (self.rows + (height - 1) * min(self.count, self.rows)) // height

    @property
    def padded_rows(self) -> int:
        return self.most_tiles(PADDING) * PADDING

    def tiles(self, height: int = PADDING) -> Tiles:
        """Each group cut into tiles, from its first row on."""
        edges = self.edges()
        first_tiles, index = _first_tiles(edges, height), jnp.arange(self.most_tiles(height))
        group = _group_of(index, first_tiles).astype(np.int32)
        count, group_end = first_tiles[-1], edges[group + 1]
        offset = jnp.where(index < count, index - first_tiles[group], 0) * height
        begin = jnp.where(index < count, edges[group] + offset, group_end).astype(np.int32)
        return Tiles(begin, begin + jnp.minimum(group_end - begin, height), group, count)

    def pad(self, x: jax.Array) -> jax.Array:
        """[rows, ...] to [padded_rows, ...], with zeros wherever no group has a row."""
        tiles = self.tiles()
        source = tiles.begin[:, None] + jnp.arange(PADDING)[None]
        source = jnp.where(source < tiles.end[:, None], source, self.rows).reshape(-1)
        return jnp.take(x, source, axis=0, mode="fill", fill_value=0)

    def unpad(self, x: jax.Array, step: int = 1) -> jax.Array:
        """The reverse of `pad`, for an `x` that has one entry for every `step` padded rows."""
        edges, row = self.edges(), jnp.arange(self.rows)
        group = _group_of(row, edges)
        source = (_first_tiles(edges, PADDING)[group] * PADDING + row - edges[group]) // step
        source = jnp.where(self.is_live(), source, x.shape[0])
        return jnp.take(x, source, axis=0, mode="fill", fill_value=0)


def _first_tiles(edges: jax.Array, height: int) -> jax.Array:
    return jnp.cumulative_sum(-(-jnp.diff(edges) // height), include_initial=True)


def _group_of(index: jax.Array, starts: jax.Array) -> jax.Array:
    """The last group that starts at or before each index. Comparing all is one fused kernel."""
    return jnp.searchsorted(starts[1:-1], index, side="right", method="compare_all")
