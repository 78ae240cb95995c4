"""Finds the values that must be computed only once, and then read from memory.

Each kernel rounds in its own way, and XLA in another. That does no harm unless a program relies on
two uses of a value being equal: the derivative of `maximum` looks for an operand in the result, and
a softmax subtracts from a row its own largest value.
"""

from collections.abc import Iterable

import numpy as np

from mircuda_jax._fusion.graph import Graph, Node, Value
from mircuda_jax._fusion.reach import FLOATS, constant_of

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def computed_once(graph: Graph) -> set[Value]:
    compared = [x for node in graph.nodes if _compares(node) for x in node.inputs]
    shifted = [node.inputs[0] for node in graph.nodes if _needs_its_extremes(node)]
    found = {*map(_before_widening, compared), *_sixteen_bit_sources(shifted)}
    return {x for x in found if x.aval.dtype in FLOATS}


def _compares(node: Node) -> bool:
    return node.name in _COMPARISONS and not any(map(constant_of, node.inputs))


def _needs_its_extremes(node: Node) -> bool:
    """Whether it finds them, or is `exp(x - largest)`, perhaps with those of an earlier pass."""
    if node.name != "sub":
        return node.name in ("reduce_max", "reduce_min")
    is_exponent = any(x.name in ("exp", "exp2") for x in node.outputs[0].all_readers)
    return is_exponent and not any(map(constant_of, node.inputs))


def _before_widening(value: Value) -> Value:
    node = value.origin.maker
    if node and node.name == "convert_element_type" and value.aval.dtype == np.float32:
        (narrow,) = node.inputs
        return narrow.origin if narrow.aval.dtype in FLOATS else value.origin
    return value.origin


def _sixteen_bit_sources(values: Iterable[Value]) -> list[Value]:
    """Steps in f32 may be repeated, since they differ by too little to matter here."""
    queue = [x.origin for x in values]
    seen = set(queue)
    for x in queue:
        if x.aval.dtype == np.float32 and x.maker and x.maker.is_step:
            new = {y.origin for y in x.maker.inputs} - seen
            seen |= new
            queue += new
    return [x for x in queue if x.aval.dtype != np.float32]
