"""One device's view of a split operation: where its part lies, and its collectives."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mircuda_jax._sharding.splits import Axis, Rule, Split


@dataclasses.dataclass(frozen=True)
class Shard:
    """What a per-device function is given, before its arrays. Their padding, if any, is zero."""

    rule: Rule
    split: Split
    on_cuda: bool

    def is_split(self, *factors: str) -> bool:
        return self.split.parts(*factors) > 1

    @property
    def is_partial(self) -> bool:
        """Whether this device's result is only a term of the sum."""
        return self.is_split(*self.rule.summed)

    def shape(self, *factors: str) -> tuple[int, ...]:
        return tuple(map(self.split.length, factors))

    def term_shape(self) -> tuple[int, ...]:
        """Of this device's term of the sum, if all of its axes have factors."""
        return self.shape(*(axis.factor for axis in self.rule.term if axis.factor))

    def after_sum(self) -> "Shard":
        return dataclasses.replace(self, split=self.split.after_sum())

    def part_of(self, shape: Sequence[int], result: int) -> tuple[int, ...]:
        """This device's shape of a result. If there is a sum, ask the shard `after_sum`."""
        pairs = zip(shape, self.split.spec(self.rule.results[result]), strict=True)
        return tuple(-(-size // self.split.devices(names)) for size, names in pairs)

    def start(self, factor: str) -> jax.Array | int:
        """The first of this device's indices."""
        if not self.is_split(factor):
            return 0
        return lax.axis_index(self.split.over([factor])) * self.split.length(factor)

    def indices(self, factor: str) -> jax.Array:
        return self.start(factor) + lax.iota(np.int32, self.split.length(factor))

    def sum(self, y: jax.Array, axes: Sequence[Axis] | None = None) -> jax.Array:
        """Adds up the devices' terms, leaving each with its own part of the sum. Their `axes` are
        those of the rule's term, unless given."""
        split, dtype = self.split, y.dtype
        names = [name for name in split.over(self.rule.summed) if name not in split.unreduced]
        if names and dtype.itemsize == 1 and jnp.issubdtype(dtype, jnp.floating):
            y = y.astype(np.float32)  # FP8 is too coarse to add in
        for position, axis in enumerate(self.rule.term if axes is None else axes):
            if scattered := axis.factor and split.scattered.get(axis.factor):
                y = lax.psum_scatter(y, scattered, scatter_dimension=position, tiled=True)
                names = [name for name in names if name not in scattered]
        y = lax.psum(y, tuple(names)) if names else y
        # Whoever reduces the result later must meet each term once.
        if repeated := tuple(n for n in split.unreduced if n not in split.over(self.rule.summed)):
            y = jnp.where(lax.axis_index(repeated) == 0, y, 0)
        return y.astype(dtype)

    def total(self, sums: jax.Array, factors: Sequence[str]) -> jax.Array:
        """Adds up the sums of the devices that share these factors."""
        return lax.psum(sums, self.split.over(factors)) if self.is_split(*factors) else sums

    def max(self, magnitudes: jax.Array, factors: Sequence[str]) -> jax.Array:
        """The largest over the devices that share these factors. As integers, NaN is not lost."""
        if not self.is_split(*factors):
            return magnitudes
        bits = lax.pmax(lax.bitcast_convert_type(magnitudes, np.uint32), self.split.over(factors))
        return lax.bitcast_convert_type(bits, np.float32)

    def without_padding(self, x: jax.Array, axes: Sequence[Axis]) -> jax.Array:
        """An array with zeros for whatever XLA pads an uneven shard with."""
        for position, axis in enumerate(axes):
            if axis.factor and self.split.is_padded(axis.factor) and not self.split.cuts(axis):
                is_real = self.indices(axis.factor) < self.split.sizes[axis.factor]
                mask = lax.broadcast_in_dim(is_real, x.shape, (position,))
                x = lax.select(mask, x, jnp.zeros_like(x))
        return x
