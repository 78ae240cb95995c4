"""How a tail's inputs and results may be split, and one device's part of it.

A device runs the tail on its own shard. An output that it cannot make from that alone, or into
which the shard's padding would go, is stored instead and finished afterwards.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mircuda_jax._core.quantization import Quantization
from mircuda_jax._core.tail import Domain, Input, Output, Quantized, Store, Sums, Tail
from mircuda_jax._jax.avals import Aval
from mircuda_jax._options import Options
from mircuda_jax._sharding.cut_blocks import Factors, quantize_shard, shares_blocks
from mircuda_jax._sharding.partitioning import follow_types
from mircuda_jax._sharding.resharding import Names, window_of
from mircuda_jax._sharding.shard import Shard
from mircuda_jax._sharding.splits import Axis, Rule

_Axes = tuple[Axis, ...]


def with_even_windows(tail: Tail, domain: Domain, arrays: Sequence[Any]) -> tuple[Any, ...]:
    """The inputs. What is read of a wider tile is cut out, unless it is one of equal parts."""

    def even(input: Input | None, x: Any) -> Any:
        if input is None or input.first_column is None:
            return x
        first, (width,) = input.first_column, domain.columns
        is_even = first % width == x.shape[-1] % width == 0
        return x if is_even else lax.slice_in_dim(x, first, first + width, axis=-1)

    return tuple(map(even, tail.inputs, arrays))


@dataclasses.dataclass(frozen=True)
class SharedTail:
    """A whole tail, and the names of its matrix's axes. Its arrays are `with_even_windows`."""

    tail: Tail
    domain: Domain
    factors: Factors

    @classmethod
    def of(cls, tail: Tail, domain: Domain) -> "SharedTail":
        matrix = domain.operand(jax.ShapeDtypeStruct(domain.shape, np.float32))
        return cls(tail, domain, Factors.of(matrix, "m", "n"))

    def input_axes(self, arrays: Sequence[Any]) -> tuple[_Axes, ...]:
        """For each input that is not absent."""
        columns, matrix = self.factors.depth, self.factors.plain

        def axes(input: Input, x: Any) -> _Axes:
            if input.kind == "column":
                return self._column_axes(x.ndim)
            if input.first_column is not None:
                return *matrix[:-1], Axis(columns[0], Fraction(self.domain.columns[0], x.shape[-1]))
            return matrix[: x.ndim]

        pairs = zip(self.tail.inputs, arrays, strict=True)
        return tuple(axes(input, x) for input, x in pairs if input)

    def result_axes(self) -> tuple[_Axes, ...]:
        def axes(output: Output) -> Sequence[_Axes]:
            if isinstance(output, Quantized):
                return self.factors.copies_axes(self._request(output))
            if isinstance(output, Store):
                return [self.factors.plain]
            rank = len(self.domain.types_of(output)[0].shape)
            return [self.factors.plain[:rank] if output.per == "row" else self._column_axes(rank)]

        return tuple(x for output in self.tail.outputs for x in axes(output))

    def result_shardings(self, matrix: Aval) -> list[jax.NamedSharding | None]:
        """On a mesh with Explicit axes: what the operations that the tail stands for would give."""
        whole, results = self.factors.plain, self.result_axes()
        pairs = zip(results, follow_types(Rule((whole,), results), matrix), strict=True)
        return [matrix.sharding if axes == whole else sharding for axes, sharding in pairs]

    def on_device(
        self,
        shard: Shard,
        arrays: Sequence[Any],
        run: Callable[[Tail, Sequence[Any]], list[jax.Array]],
        options: Options,
    ) -> list[jax.Array]:
        """This device's results. `run` gives those of a tail as if there were no other devices."""
        pairs = list(map(functools.partial(self._own_input, shard), self.tail.inputs, arrays))
        outputs = tuple(self._own_output(shard, output) for output in self.tail.outputs)
        own = self.tail.replace(inputs=tuple(input for input, _ in pairs), outputs=outputs)
        made, results = iter(run(own, [x for _, x in pairs])), []
        for wanted, given in zip(self.tail.outputs, outputs, strict=True):
            ys = list(itertools.islice(made, len(self.domain.types_of(given))))
            if given != wanted:
                ys = self._from_stored(shard, wanted, ys[0], options)
            results += (
                [shard.total(ys[0], self._summed(wanted))] if isinstance(wanted, Sums) else ys
            )
        types = enumerate(zip(results, self.tail.result_types(self.domain), strict=True))
        return [y.reshape(shard.part_of(like.shape, i)) for i, (y, like) in types]

    def _column_axes(self, rank: int) -> _Axes:
        columns = tuple(Axis(name, follows=True) for name in self.factors.depth)
        return self.factors.plain[: rank - len(columns)] + columns

    def _summed(self, output: Sums) -> Names:
        return self.factors.depth if output.per == "row" else self.factors.rows

    def _request(self, output: Quantized) -> Quantization:
        matrix = jax.ShapeDtypeStruct(self.domain.shape, output.dtype)
        return output.request(self.domain.operand(matrix))

    def _own_input(self, shard: Shard, input: Input | None, x: Any) -> tuple[Input | None, Any]:
        """A wider tile is read in place, unless its columns are split."""
        if input is None or input.first_column is None:
            return input, x
        (factor,), split = self.factors.depth, shard.split
        if x.shape[-1] == split.length(factor):
            return Input("tile"), x
        if not shard.is_split(factor):
            return input, x
        if split.is_padded(factor):  # then every device was given all columns
            x = jnp.take(x, input.first_column + shard.indices(factor), -1, mode="clip")
            return Input("tile"), x
        index, count = (
            input.first_column // split.sizes[factor],
            x.shape[-1] // split.length(factor),
        )
        return Input("tile"), window_of(x, index, count, split.over([factor]), split.mesh)

    def _own_output(self, shard: Shard, output: Output) -> Output:
        if isinstance(output, Sums) and any(map(shard.split.is_padded, self._summed(output))):
            return Store(output.value, np.dtype(np.float32))
        if isinstance(output, Quantized) and shares_blocks(
            shard, self._request(output), self.factors
        ):
            return Store(output.value, output.dtype)
        return output

    def _from_stored(
        self, shard: Shard, output: Output, stored: jax.Array, options: Options
    ) -> list[jax.Array]:
        """The output's arrays. Sums are still only this device's."""
        stored = shard.without_padding(stored, self.factors.plain)
        if isinstance(output, Sums):
            return [stored.sum(tuple(map(self.factors.names.index, self._summed(output))))]
        assert isinstance(output, Quantized)
        request = output.request(self.domain.operand(stored).merged())
        return jax.tree.leaves(quantize_shard(shard, request, self.factors, options))
