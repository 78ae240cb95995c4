"""A traced program as one graph of values, in which every body is written out where it is called.

This is the only walk of a jaxpr that `accelerate` and `explain` analyse. A loop's carry has an edge
back to its start, so whatever a search reaches is the loop's fixed point.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.extend import core

from mircuda_jax._core.operands import Axes, split_axes
from mircuda_jax._jax.avals import Aval
from mircuda_jax._jax.calls import carried
from mircuda_jax._jax.equations import DENSE, RAGGED, is_library_wrapper
from mircuda_jax._models.listing import Product, dense_product, ragged_product
from mircuda_jax._models.programs import WITH_RULES, Site

# Operations that leave each element where it lies. A "call" is the way into or out of a body.
ALIASES = {
    *("call", "reshape", "squeeze", "copy", "name", "stop_gradient", "sharding_constraint"),
    *("pvary", "reduced_vary_cast_p", "reshard"),
}
CONVERT = "convert_element_type"
VIEWS = {*ALIASES, "transpose", CONVERT}
# The beginnings of the names of primitives that multiply matrices, or may.
_MULTIPLYING = (DENSE, RAGGED, "mircuda", "scaled_", "conv_", "dot_product", "pallas", "ffi_call")

Outline = dict[int, "Value"]  # a body's products, and its calls that may hold some, by index


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """An array, and the operation that makes it: a primitive's name, or a boundary's."""

    aval: Aval
    operation: str
    inputs: list["Value"]
    equation: Any = None
    site: Site = dataclasses.field(default_factory=Site)
    readers: list["Value"] = dataclasses.field(default_factory=list)
    bodies: list[Outline] = dataclasses.field(default_factory=list)

    @property
    def parameters(self) -> dict[str, Any]:
        return self.equation.params

    @functools.cached_property
    def product(self) -> Product:
        describe = ragged_product if self.operation == RAGGED else dense_product
        return describe(self.equation, self.site)

    @property
    def axes(self) -> tuple[Axes, Axes]:
        return split_axes(self.parameters["dimension_numbers"], [x.aval.ndim for x in self.inputs])

    @property
    def multiplies(self) -> bool:
        return self.operation.startswith(_MULTIPLYING)

    def origin(self, through: Iterable[str] = VIEWS) -> list["Value"]:
        """This value, and those that it is made from by these operations alone."""
        chain = [self]
        while chain[-1].operation in through:
            chain.append(chain[-1].inputs[0])
        return chain


Test = Callable[[Value], bool]
Found = dict[Value, None]  # a set that keeps its order


def downstream(starts: Iterable[Value], through: Test = lambda _: True) -> Found:
    """The starts and all that is computed from them, nearest first, passing only `through`."""
    return _search(starts, through, "readers")


def upstream(starts: Iterable[Value], through: Test = lambda _: True) -> Found:
    return _search(starts, through, "inputs")


def _search(starts: Iterable[Value], through: Test, edges: str) -> Found:
    found = dict.fromkeys(starts)
    queue = list(found)
    for value in queue:
        for other in getattr(value, edges):
            if other not in found and through(other):
                queue.append(other)
            found[other] = None
    return found


class Program:
    """The graph of a jaxpr. Its `inputs` are the jaxpr's constants, and then its arguments."""

    def __init__(self, jaxpr: core.Jaxpr, site: Site) -> None:
        self.values: list[Value] = []  # in the program's order
        self.equations: list[Value] = []  # a result of each equation that multiplies
        self.inputs = [self._add(x.aval, "input") for x in (*jaxpr.constvars, *jaxpr.invars)]
        self.outline, results = self._walk(jaxpr, self.inputs, site)
        self.outputs = [self._add(x.aval, "output", [x]) for x in results]

    def all(self, *operations: str) -> list[Value]:
        return [value for value in self.values if value.operation in operations]

    def _add(self, aval: Aval, operation: str, inputs: Iterable[Value] = (), *rest: Any) -> Value:
        self.values.append(value := Value(aval, operation, [], *rest))
        for x in inputs:
            _link(x, value)
        return value

    def _walk(self, jaxpr: Any, inputs: Sequence[Value], site: Site) -> tuple[Outline, list[Value]]:
        """The `inputs` are the last of the body's. Any others are its own constants."""
        variables, outline = [*jaxpr.constvars, *jaxpr.invars], {}
        known = dict(zip(map(id, reversed(variables)), reversed(inputs), strict=False))

        def read(var: Any) -> Value:
            if id(var) not in known:
                known[id(var)] = self._add(var.aval, "constant")
            return known[id(var)]

        for index, equation in enumerate(jaxpr.eqns):
            name, operands = equation.primitive.name, list(map(read, equation.invars))
            if name == DENSE and not equation.params["dimension_numbers"][0][0]:
                name = "mul"  # nothing is summed
            if bodies := list(core.jaxprs_in_params(equation.params)):
                call = Value(None, name, operands, equation, site.of(equation))
                results = self._call(call, bodies, site.inside(equation))
                if any(call.bodies) or name in WITH_RULES:  # a rule has not been traced yet
                    outline[index] = call
            else:
                results = [self._add(x.aval, name, operands, equation) for x in equation.outvars]
                if results and results[0].multiplies:
                    results[0].site = site.of(equation)
                    self.equations.append(results[0])
                if name in (DENSE, RAGGED) and not site.closed_by:
                    outline[index] = results[0]
                if name in ("swap", "addupdate"):  # writes to a reference
                    _link(operands[1], operands[0].origin({"call"})[-1])
            known.update(zip(map(id, equation.outvars), results, strict=True))
        return outline, list(map(read, jaxpr.outvars))

    def _call(self, call: Value, bodies: Sequence[Any], site: Site) -> list[Value]:
        """Walks an equation's bodies, and returns its results."""
        equation, name = call.equation, call.operation
        if is_library_wrapper(equation):  # JAX and our rewrite both inline it
            outline, results = self._walk(bodies[0], call.inputs, site)
            call.bodies.append(outline)
            return results
        boundary = name if name in ("scan", "while", "cond") else "call"
        results = [self._add(x.aval, boundary, (), equation) for x in equation.outvars]
        operands = list(call.inputs)
        for position, carry in zip(carried(equation, bodies[0]), results, strict=False):
            _link(operands[position], carry)
            operands[position] = carry
        for body, given in zip(bodies, _shares(call, bodies, operands), strict=True):
            if site.closed_by or len(given) != len(body.invars):
                # We do not know how values get in and out, so each may come from any other.
                given = [self._add(None, name, operands)] * len(body.invars)
            pairs = zip(body.invars, given, strict=True)
            inputs = [self._add(var.aval, boundary, [x], equation) for var, x in pairs]
            outline, returned = self._walk(body, inputs, site)
            call.bodies.append(outline)
            if site.closed_by or len(returned) != len(results):
                returned = [self._add(None, name, [*operands, *returned])] * len(results)
            if name != "while" or body is equation.params["body_jaxpr"].jaxpr:
                for pair in zip(returned, results, strict=True):
                    _link(*pair)
        return results


def _link(source: Value, reader: Value) -> None:
    reader.inputs.append(source)
    source.readers.append(reader)


def _shares(call: Value, bodies: Sequence[Any], operands: list[Value]) -> list[list[Value]]:
    """The operands that each body is given."""
    parameters = call.parameters
    if call.operation == "cond":
        return [operands[1:]] * len(bodies)
    if call.operation == "while":
        order = [parameters[f"{part}_jaxpr"].jaxpr for part in ("cond", "body")]
        counts = [parameters[f"{part}_nconsts"] for part in ("cond", "body")]
    elif call.operation == "custom_linear_solve":
        order = [body and body.jaxpr for body in parameters["jaxprs"]]
        counts = parameters["const_lengths"]
    else:
        return [operands] * len(bodies)
    # Each takes its own constants, and then what they all share.
    starts = [0, *itertools.accumulate(counts)]
    own = {id(body): operands[starts[i] : starts[i + 1]] for i, body in enumerate(order)}
    return [own[id(body)] + operands[starts[-1] :] for body in bodies]
