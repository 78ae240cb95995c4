"""How a tail's inputs and results may be split, and one device's part of it."""

from collections.abc import Sequence
from typing import Any

import jax

from mircuda_jax._core.tail import Domain, Input, Output, Store, Sums, Tail
from mircuda_jax._jax.avals import Aval
from mircuda_jax._sharding.cut_blocks import Factors
from mircuda_jax._sharding.partitioning import follow_types
from mircuda_jax._sharding.splits import Axis, Rule, plain_axes

_Axes = tuple[Axis, ...]


def factors_of(domain: Domain) -> Factors:
    """As a dense product names them. The columns are the `depth`, as they are to a quantizer."""
    return Factors.of(domain.operand(jax.ShapeDtypeStruct(domain.shape, bool)), "m", "n")


def matrix_axes(factors: Factors) -> _Axes:
    return plain_axes(*factors.batch, *factors.rows, *factors.depth)


def input_axes(tail: Tail, factors: Factors, arrays: Sequence[Any]) -> tuple[_Axes, ...]:
    """For each input that is not absent."""

    def axes(input: Input, rank: int) -> _Axes:
        if input.kind == "column":
            return plain_axes(*factors.batch[: rank - len(factors.depth)], *factors.depth)
        return matrix_axes(factors)[:rank]

    return tuple(axes(x, array.ndim) for x, array in zip(tail.inputs, arrays, strict=True) if x)


def result_axes(tail: Tail, domain: Domain, factors: Factors) -> tuple[_Axes, ...]:
    def axes(output: Output) -> list[_Axes]:
        if isinstance(output, Store):
            return [matrix_axes(factors)]
        if isinstance(output, Sums):
            kept = factors.rows if output.per == "row" else factors.depth
            return [plain_axes(*factors.batch, *kept)]
        request = output.request(domain.operand(jax.ShapeDtypeStruct(domain.shape, output.dtype)))
        pairs = zip((factors, factors.T), request.copy_types(), strict=True)
        return [x for names, copy in pairs if copy for x in names.axes(copy)]

    return tuple(x for output in tail.outputs for x in axes(output))


def result_shardings(tail: Tail, domain: Domain, matrix: Aval) -> list[jax.NamedSharding | None]:
    """On a mesh with Explicit axes: what the operations that the tail stands for would give."""
    factors = factors_of(domain)
    results = result_axes(tail, domain, factors)
    found = follow_types(Rule((matrix_axes(factors),), results), matrix)
    pairs = zip(results, found, strict=True)
    return [matrix.sharding if axes == matrix_axes(factors) else x for axes, x in pairs]
