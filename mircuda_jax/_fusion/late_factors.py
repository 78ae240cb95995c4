"""Takes out of a row's sum any factor that must wait for another sum of that row.

A LayerNorm's gradient sums `a + k * c` along each row, where `k` comes from an earlier sum. That
costs a pass. As `sum(a) + k * sum(c)`, all its sums fit one epilogue.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from mircuda_jax._fusion.graph import Graph, Node, Value, is_plain
from mircuda_jax._jax.avals import Aval, shapes_of

_SIGNS = {"neg": (-1,), "add": (1, 1), "add_any": (1, 1), "sub": (1, -1)}
_DEEPEST = 3
_MOST_SEARCHED = 32


class _Term(NamedTuple):
    """`sign * factor * matrix`, where the factor has one value for each row."""

    sign: int
    matrix: Value
    factor: Value | None = None


class FactoredGraph(Graph):
    def results_of(self, node: Node, types: Sequence[Aval]) -> list[Value]:
        terms = _terms(node.inputs[0], 1, _DEEPEST) if _sums_rows_in_f32(node) else []
        if not any(x.factor for x in terms):
            return super().results_of(node, types)
        values, tree = jax.tree.flatten([x[1:] for x in terms])

        def total(*arrays: jax.Array) -> jax.Array:
            pairs = zip(terms, jax.tree.unflatten(tree, arrays), strict=True)
            return functools.reduce(jax.lax.add, (_summed(x.sign, *y) for x, y in pairs))

        jaxpr = jax.make_jaxpr(total)(*shapes_of([x.aval for x in values]))
        return self.write_out(jaxpr, values, node.scope)


def _summed(sign: int, matrix: jax.Array, factor: jax.Array | None) -> Any:
    total = matrix.sum(-1)
    total = total if factor is None else total * factor.reshape(total.shape)
    return total if sign > 0 else -total


def _sums_rows_in_f32(node: Node) -> bool:
    if node.name != "reduce_sum" or not is_plain(node.equation):
        return False
    x = node.inputs[0].aval
    is_known = all(isinstance(size, int) for size in x.shape)
    is_of_rows = is_known and x.ndim > 1 and x.shape[-1] > 1
    is_of_rows = is_of_rows and tuple(node.parameters["axes"]) == (x.ndim - 1,)
    return is_of_rows and x.dtype == np.float32 and x.sharding.mesh.empty


def _terms(value: Value, sign: int, depth: int) -> list[_Term]:
    """It is taken apart only as far as that uncovers a late factor."""
    node, shape = value.maker, value.aval.shape
    if not (depth and node and node.is_step):
        return [_Term(sign, value)]
    if node.name == "mul":
        for factor, matrix in node.inputs, node.inputs[::-1]:
            small = _for_each_row(factor, shape)
            if small and matrix.aval.shape == shape and _is_late(small, matrix):
                return [_Term(sign, matrix, small)]
    elif node.name in _SIGNS and all(x.aval.shape == shape for x in node.inputs):
        pairs = zip(node.inputs, _SIGNS[node.name], strict=True)
        terms = [term for x, own in pairs for term in _terms(x, sign * own, depth - 1)]
        if any(x.factor for x in terms):
            return terms
    return [_Term(sign, value)]


def _for_each_row(value: Value, shape: tuple[int, ...]) -> Value | None:
    """The array that it spreads along the rows, if that is all that it does."""
    rows, node = shape[:-1], value.maker
    if value.aval.shape == (*rows, 1):
        return value
    if node is None or node.name != "broadcast_in_dim":
        return None
    small, axes = node.inputs[0], tuple(node.parameters["broadcast_dimensions"])
    is_spread = small.aval.shape in (rows, (*rows, 1)) and axes == tuple(range(len(axes)))
    return small if is_spread else None


def _is_late(factor: Value, matrix: Value) -> bool:
    """Whether it comes from a sum over such a matrix that is made after the `matrix` is."""
    made = matrix.maker.index if matrix.maker else -1
    queue = [factor]
    for value in queue:
        node = value.maker
        if node is None or node.index < made or len(queue) > _MOST_SEARCHED:
            continue
        if node.name == "reduce_sum" and node.inputs[0].aval.shape == matrix.aval.shape:
            return True
        if node.is_cheap:
            queue += node.inputs
    return False
