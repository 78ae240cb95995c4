"""Finds the gradients that a step only adds to another array, as `w - rate * gradient` does.

XLA does such an update inside its own kernel for the product. `accelerate` cannot see it from
inside `grad`, so it marks the products that it takes, and their lowering looks at the whole step.
"""

import collections
import inspect
import weakref
from typing import Any

from jax.extend import core

MARK = "mircuda_taken[]"
_SCALINGS = ("mul", "div", "neg", "convert_element_type", "transpose", "reshape")
_FOUND: weakref.WeakKeyDictionary[core.Jaxpr, set[core.Var]] = weakref.WeakKeyDictionary()


def updating_gradients(jaxpr: core.Jaxpr) -> set[core.Var]:
    """The results of a body's marked backward products that go into an update and nowhere else."""
    readers: dict[int, list[Any]] = collections.defaultdict(list)
    for equation in jaxpr.eqns:
        for var in equation.invars:
            readers[id(var)].append(equation)
    results = set(map(id, jaxpr.outvars))

    def is_added(var: core.Var) -> bool:
        while len(readers[id(var)]) == 1 and id(var) not in results:
            (reader,) = readers[id(var)]
            if reader.primitive.name not in _SCALINGS:
                return reader.primitive.name in ("add", "sub")
            if any(x.aval.shape for x in reader.invars if x is not var):
                return False
            (var,) = reader.outvars
        return False

    def is_marked(equation: core.JaxprEqn) -> bool:
        names = str(equation.source_info.name_stack)
        return MARK in names and "transpose(" in names

    products = (x for x in jaxpr.eqns if x.primitive.name == "mircuda_dot" and is_marked(x))
    return {x.outvars[0] for x in products if is_added(x.outvars[0])}


def is_lowering_an_update() -> bool:
    """Whether JAX is lowering such a product. It does not tell a rule what reads the result."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "jaxpr_subcomp":
        frame = frame.f_back
    if frame is None:
        return False
    jaxpr, equation = frame.f_locals["jaxpr"], frame.f_locals["eqn"]
    if jaxpr not in _FOUND:
        _FOUND[jaxpr] = updating_gradients(jaxpr)
    return equation.outvars[0] in _FOUND[jaxpr]
