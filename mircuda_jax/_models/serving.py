"""Lets a function that expects plain weights be called with quantized ones.

It is traced with a plain array standing in for each, and `following` replays that trace. An array
that the function hands to one of our own products needs no stand-in, and gets none.
"""

import contextlib
import itertools
from collections.abc import Callable, Container
from typing import Any

import jax
from jax.extend import core

from mircuda_jax._jax.tracing import traced_call
from mircuda_jax._models.flow import VIEWS, Program, Value, downstream
from mircuda_jax._models.following import follow, stand_in_p
from mircuda_jax._models.programs import Site
from mircuda_jax._models.reading import widened
from mircuda_jax._models.stateful import Substitute
from mircuda_jax._models.views import CUTS
from mircuda_jax._quantized_array import QuantizedArray, is_quantized
from mircuda_jax._reshaped_array import ReshapedArray

_ON_THE_WAY = {*VIEWS, *CUTS, "scan", "while", "cond", "broadcast_in_dim", "pad"}

_dequantize = jax.jit(lambda array: array.dequantize())


def call_with_quantized(function: Callable[[Substitute], Any]) -> Any:
    """Runs a function that passes its arguments through the substitute that it is given."""
    traced, rebuild = trace_with_stand_ins(function)
    given = {x.params["tree"] for x in traced.jaxpr.eqns if x.primitive is stand_in_p}

    def returned(x: Any) -> Any:
        is_new = isinstance(x, ReshapedArray) and jax.tree.structure(x) not in given
        return widened(x, "the function's result") if is_new else x

    return rebuild(list(map(returned, follow(traced, ()))))


def trace_with_stand_ins(function: Callable[[Substitute], Any]) -> tuple[core.ClosedJaxpr, Any]:
    """As `traced_call`. The function is traced again if it turns out to know its arrays."""
    try:
        traced = traced_call(lambda: function(_standing_in(())))
    except Exception as error:
        # It may use what only a `QuantizedArray` has, such as `.scales`.
        try:
            return traced_call(lambda: function(lambda tree: tree))
        except Exception as other:
            error.add_note(f"Given each QuantizedArray as it is, the function raised {other!r}")
        raise
    if not (known := _given_to_ours(Program(traced[0].jaxpr, Site()))):
        return traced
    with contextlib.suppress(Exception):  # the same array may also go to JAX's functions
        return traced_call(lambda: function(_standing_in(known)))
    return traced_call(lambda: function(_standing_in(())))


def _standing_in(left_out: Container[int]) -> Substitute:
    """Replaces quantized arrays, but for those with these numbers in the order that they come."""
    numbers = itertools.count()

    def stand_in(array: QuantizedArray) -> Any:
        if (number := next(numbers)) in left_out:
            return jax.tree.map(_traced, array)
        leaves, tree = jax.tree.flatten(array)
        (aval,) = _dequantize.trace(array).jaxpr.out_avals
        return stand_in_p.bind(*leaves, tree=tree, aval=aval, number=number)

    def substitute(tree: Any) -> Any:
        return jax.tree.map(
            lambda x: stand_in(x) if is_quantized(x) else x, tree, is_leaf=is_quantized
        )

    return substitute


def _traced(leaf: Any) -> jax.Array:
    """With concrete leaves, `jnp.asarray` would dequantize an array in silence."""
    return stand_in_p.bind(leaf, tree=jax.tree.structure(leaf), aval=jax.typeof(leaf), number=None)


def _given_to_ours(program: Program) -> set[int]:
    def is_on_the_way(value: Value) -> bool:
        return value.operation in _ON_THE_WAY

    return {
        x.parameters["number"]
        for x in program.all(stand_in_p.name)
        if any(y.operation.startswith("mircuda") for y in downstream([x], is_on_the_way))
    }
