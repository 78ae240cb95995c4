"""Runs JAX's own functions with their `dot_general`s replaced.

Tracing `jnp.dot`, `jnp.einsum` or one of JAX's derivative rules, and then replaying the trace,
gives JAX's promotion, broadcasting and errors for free, in every release.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.core import primitives

from mircuda_jax._jax.avals import Aval, types_of
from mircuda_jax._jax.equations import unknown_dot_parameters


@dataclasses.dataclass(frozen=True)
class Traced:
    """A value in a replay. `position` is that of the last of the user's operands that fed it."""

    value: Any
    position: int = -1


# Takes a dot_general's two operands, its parameters and its result's type.
Dot = Callable[[Traced, Traced, dict[str, Any], Aval], jax.Array]
# Takes any other equation and its operands, and returns its results.
Other = Callable[[core.JaxprEqn, list[Any]], Sequence[Any]]


def bind(equation: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    """Evaluates an equation unchanged."""
    results = equation.primitive.bind(*operands, **equation.params)
    return results if equation.primitive.multiple_results else [results]


def replay(
    traced: core.ClosedJaxpr, inputs: Sequence[Traced], dot: Dot, other: Other = bind
) -> list[Traced]:
    """Evaluates a trace, and any `jit` inside it, through `dot` and `other`."""
    jaxpr = traced.jaxpr
    known = dict(zip(jaxpr.constvars, map(Traced, traced.consts), strict=True))
    known.update(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Any) -> Traced:
        return Traced(var.val) if isinstance(var, core.Literal) else known[var]

    for equation in without_transposes(jaxpr):
        operands = list(map(read, equation.invars))
        position = max((operand.position for operand in operands), default=-1)
        with equation.ctx.manager:
            if equation.primitive is primitives.jit_p:
                results = replay(equation.params["jaxpr"], operands, dot, other)
            elif equation.primitive is primitives.dot_general_p:
                (lhs, rhs), result = operands, equation.outvars[0].aval
                results = [Traced(dot(lhs, rhs, equation.params, result), position)]
            else:
                values = other(equation, [operand.value for operand in operands])
                results = [Traced(value, position) for value in values]
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def without_transposes(
    jaxpr: core.Jaxpr, where: Callable[[core.JaxprEqn], bool] = lambda _: True
) -> list[core.JaxprEqn]:
    """The equations, with `dot(y, x)` for each `dot(x, y).T`."""
    swapped = {i: x for i, x in transposed_products(jaxpr).items() if where(x[0])}
    absorbed = {transpose for _, transpose in swapped.values()}
    equations = [swapped[i][0] if i in swapped else eqn for i, eqn in enumerate(jaxpr.eqns)]
    return [equation for i, equation in enumerate(equations) if i not in absorbed]


def transposed_products(jaxpr: core.Jaxpr) -> dict[int, tuple[core.JaxprEqn, int]]:
    """For each `dot(x, y).T`, by index: the `dot(y, x)` that equals it, and the transpose's index.

    JAX emits the pair for every weight gradient, and XLA folds no transpose into a custom call.
    """
    readers = collections.defaultdict(list)
    for index, equation in enumerate(jaxpr.eqns):
        for var in equation.invars:
            readers[id(var)].append(index)
    results, swapped = set(map(id, jaxpr.outvars)), {}
    for index, dot in enumerate(jaxpr.eqns):
        if dot.primitive is not primitives.dot_general_p or id(dot.outvars[0]) in results:
            continue
        uses = readers[id(dot.outvars[0])]
        if len(uses) == 1 and swaps_result(dot, transpose := jaxpr.eqns[uses[0]]):
            contracted, batch = dot.params["dimension_numbers"]
            precision, result = dot.params["precision"], transpose.outvars[0]
            changes = {
                "dimension_numbers": (contracted[::-1], batch[::-1]),
                "precision": precision and precision[::-1],
                "out_sharding": dot.params["out_sharding"] and types_of([result])[0].sharding,
            }
            parameters = {**dot.params, **changes}
            both = dot.replace(invars=dot.invars[::-1], outvars=[result], params=parameters)
            swapped[index] = both, uses[0]
    return swapped


def swaps_result(dot: core.JaxprEqn, transpose: core.JaxprEqn) -> bool:
    if not (
        transpose.primitive is primitives.transpose_p
        and isinstance(dot.params["precision"], tuple | None)
        and not unknown_dot_parameters(dot.params)
    ):
        return False
    (contracted, _), (batch, _) = dot.params["dimension_numbers"]
    lhs, _, result = types_of([*dot.invars, *dot.outvars])
    middle, rank = lhs.ndim - len(contracted), result.ndim
    swap = (*range(len(batch)), *range(middle, rank), *range(len(batch), middle))
    return tuple(transpose.params["permutation"]) == swap


def with_dot(function: Callable[..., Any], dot: Dot) -> Callable[..., Any]:
    """`function` with its products replaced. Whatever is not an array passes through untraced."""

    def replaced(*args: Any) -> Any:
        arrays, rebuild_args = split_leaves(args)
        rebuilders = []

        def flat(*tracers: jax.Array) -> list[jax.Array]:
            results, rebuild = split_leaves(function(*rebuild_args(tracers)))
            rebuilders.append(rebuild)
            return results

        results = replay(jax.make_jaxpr(flat)(*arrays), list(map(Traced, arrays)), dot)
        return rebuilders[0]([result.value for result in results])

    return replaced


def traced_call(function: Callable[[], Any]) -> tuple[core.ClosedJaxpr, Callable[..., Any]]:
    """Traces a function that has closed over its arguments, so that none becomes a tracer.

    Also returns what makes the function's result of the jaxpr's.
    """
    rebuilders = []

    def flat() -> list[jax.Array]:
        tracers, rebuild = split_leaves(function(), lambda x: isinstance(x, jax.core.Tracer))
        rebuilders.append(rebuild)
        return tracers

    def result(arrays: Sequence[Any]) -> Any:
        # One that is known while tracing comes back as a NumPy or Python value.
        return rebuilders[0](jax.tree.map(_as_array, list(arrays)))

    return jax.make_jaxpr(flat)(), result


def _as_array(x: Any) -> jax.Array:
    return x if isinstance(x, jax.Array) else jnp.asarray(x)


def split_leaves(
    tree: Any, is_wanted: Callable[[Any], bool] = lambda x: isinstance(x, jax.Array)
) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The wanted parts of a tree, and a function that puts others in their places."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_wanted)
    wanted = list(map(is_wanted, leaves))
    rest = [None if is_taken else leaf for leaf, is_taken in zip(leaves, wanted, strict=True)]

    def rebuild(parts: Sequence[Any]) -> Any:
        fresh = iter(parts)
        pairs = zip(rest, wanted, strict=True)
        return jax.tree.unflatten(structure, [next(fresh) if new else x for x, new in pairs])

    return list(itertools.compress(leaves, wanted)), rebuild


def plain_jaxpr(function: Callable[..., Any], arguments: Sequence[Any]) -> core.ClosedJaxpr:
    """A function's trace, with the bodies that flags such as `jax_remat3` hide written out."""
    return jax.jit(function).trace(*arguments).lojax.jaxpr
