"""Replays a program that was traced with plain weights, with quantized ones in their places.

An equation with a body is rebuilt by JAX's public function for it, which takes a quantized array as
the pytree that it is.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import core, source_info_util

from mircuda_jax._jax.avals import types_of
from mircuda_jax._jax.calls import carried
from mircuda_jax._jax.equations import is_library_wrapper
from mircuda_jax._jax.tracing import transposed_products
from mircuda_jax._jax.versions import INLINE_EARLY
from mircuda_jax._models.reading import as_stack, bind, read_quantized, widened
from mircuda_jax._placement import shard_map
from mircuda_jax._primitives.product import product_p
from mircuda_jax._primitives.product.derivatives import unfused
from mircuda_jax._quantized_array import is_quantized

# Takes a quantized array's leaves, and gives the plain array that a model is traced with.
stand_in_p = core.Primitive("stand_in")
stand_in_p.def_abstract_eval(lambda *leaves, aval, **_: aval)

_INLINED = ("call", "closed_call", "eval_jaxpr", "mircuda_fuse")


def follow(body: Any, operands: Sequence[Any], caller: Any = None) -> list[Any]:
    """Evaluates a jaxpr, open or closed. Its operations are attributed to any `caller`."""
    jaxpr, inputs = getattr(body, "jaxpr", body), [*getattr(body, "consts", ()), *operands]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
    swapped, absorbed = transposed_products(jaxpr), set()

    def read(var: Any) -> Any:
        return var.val if isinstance(var, core.Literal) else known[var]

    for index, equation in enumerate(jaxpr.eqns):
        if index in absorbed:
            continue
        if index in swapped and is_quantized(read(equation.invars[0])):  # `vmap` of `w @ x`
            equation, transpose = swapped[index]
            absorbed.add(transpose)
        name_stack = source_info_util.current_name_stack() + equation.source_info.name_stack
        traceback = caller or equation.source_info.traceback
        with source_info_util.user_context(traceback, name_stack=name_stack), equation.ctx.manager:
            results = _evaluate(equation, list(map(read, equation.invars)), traceback)
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _evaluate(equation: core.JaxprEqn, operands: list[Any], traceback: Any) -> Sequence[Any]:
    name = equation.primitive.name
    if equation.primitive is stand_in_p:
        return [equation.params["tree"].unflatten(operands)]
    if not any(map(is_quantized, operands)):
        return bind(equation, operands)
    if is_library_wrapper(equation):
        return follow(equation.params["jaxpr"], operands, traceback)
    if name in _INLINED:
        return follow(equation.params.get("jaxpr") or equation.params["call_jaxpr"], operands)
    return _WITH_BODIES.get(name, read_quantized)(equation, operands)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Operand:
    """Holds the place of a result that is a quantized operand, so that no loop copies it."""

    position: int


def _passing(body: Any, *operands: Any) -> list[Any]:
    places = {id(x): _Operand(i) for i, x in enumerate(operands) if is_quantized(x)}
    return [places.get(id(x), x) for x in follow(body, operands)]


def _plain(body: Any, use: str, *operands: Any) -> list[Any]:
    return [widened(x, use) for x in follow(body, operands)]


# The same body must become the same function again, or else JAX would compile it anew.
_functions: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _call(
    run: Callable[..., Any], bodies: Sequence[Any], facts: Any, operands: Any, name: str = ""
) -> list[Any]:
    """`run(*bodies, facts, operands)`, traced once. With a `name` it is a `jit` of its own."""
    references = tuple(map(weakref.ref, bodies))

    def function(*operands: Any) -> Any:
        return run(*(body() for body in references), facts, operands)

    function.__name__ = name or run.__name__
    jitted = jax.jit(function) if name else jax.jit(function, inline=INLINE_EARLY)
    jitted = _functions.setdefault(bodies[0], {}).setdefault((run, references, facts, name), jitted)
    return [operands[x.position] if isinstance(x, _Operand) else x for x in jitted(*operands)]


def _jit(equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    parameters = equation.params
    shardings = parameters["in_shardings"], parameters["out_shardings"]
    return _call(_run_jit, [parameters["jaxpr"]], shardings, operands, parameters["name"])


def _run_jit(body: Any, shardings: Any, operands: Any) -> list[Any]:
    def placed(x: Any, sharding: Any) -> Any:
        if not (isinstance(x, jax.Array) and isinstance(sharding, jax.NamedSharding)):
            return x
        return x if sharding.mesh.explicit_axes else lax.with_sharding_constraint(x, sharding)

    return list(map(placed, _passing(body, *map(placed, operands, shardings[0])), shardings[1]))


def _checkpoint(equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    facts = equation.params["prevent_cse"] is not False, equation.params["policy"]
    return _call(_run_checkpoint, [equation.params["jaxpr"]], facts, operands)


def _run_checkpoint(body: Any, facts: Any, operands: Any) -> list[Any]:
    return jax.checkpoint(
        lambda: _passing(body, *operands), prevent_cse=facts[0], policy=facts[1]
    )()


def _cond(equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    if equation.params.get("branches_platforms"):
        return read_quantized(equation, operands)
    return _call(_run_cond, equation.params["branches"], None, operands)


def _run_cond(*arguments: Any) -> list[Any]:
    *bodies, _, (index, *operands) = arguments
    branches = [functools.partial(_plain, body, "the result of a cond") for body in bodies]
    return lax.switch(index, branches, *operands)


class _CarryChanges(Exception):
    """A loop's body does not hand on the quantized operand at this position as it is."""


def _loop(run: Any, bodies: Any, facts: Any, operands: list[Any]) -> list[Any]:
    while True:
        try:
            return _call(run, bodies, facts, operands)
        except _CarryChanges as change:
            (position,) = change.args
            operands[position] = widened(operands[position], "a loop that changes it")


def _next_carry(results: Sequence[Any], carry: Sequence[Any], first: int) -> list[Any]:
    """A quantized array is not carried: `None` has its place, in the results too."""
    for position, (old, new) in enumerate(zip(carry, results, strict=False), first):
        if is_quantized(old) and new is not old:
            raise _CarryChanges(position)
    pairs = zip(carry, results, strict=False)
    return [None if is_quantized(old) else widened(new, "a loop's carry") for old, new in pairs]


def _filled(carry: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    return [y if x is None else x for x, y in zip(carry, others, strict=True)]


def _scan(equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    body, operands = equation.params["jaxpr"], list(operands)
    carry = carried(equation, getattr(body, "jaxpr", body))
    for position, x in enumerate(operands[carry.stop :], carry.stop):
        if is_quantized(x):
            stack = as_stack(x)
            operands[position] = widened(x, "a scan over its rows") if stack is None else stack
    options = tuple((name, equation.params[name]) for name in ("length", "reverse", "unroll"))
    return _loop(_run_scan, [body], (carry, options), operands)


def _run_scan(body: Any, facts: Any, operands: Any) -> list[Any]:
    (first, end), options = (facts[0].start, facts[0].stop), dict(facts[1])
    start = operands[first:end]

    def step(carry: Any, entries: Any) -> Any:
        carry = _filled(carry, start)
        results = follow(body, [*operands[:first], *carry, *entries])
        places = {id(x): _Operand(i) for i, x in enumerate(entries, end) if is_quantized(x)}
        stacked = [
            places.get(id(x)) or widened(x, "a scan's result") for x in results[len(carry) :]
        ]
        return _next_carry(results, carry, first), stacked

    carry, stacked = lax.scan(step, _next_carry(start, start, first), operands[end:], **options)
    return [*_filled(carry, list(map(_Operand, facts[0]))), *stacked]


def _while(equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    parts, parameters = ("cond", "body"), equation.params
    bodies, counts = ([parameters[f"{x}_{kind}"] for x in parts] for kind in ("jaxpr", "nconsts"))
    return _loop(_run_while, bodies, tuple(counts), list(operands))


def _run_while(test: Any, body: Any, counts: Any, operands: Any) -> list[Any]:
    middle, first = counts[0], sum(counts)
    start = operands[first:]

    def goes_on(carry: Any) -> Any:
        return follow(test, [*operands[:middle], *_filled(carry, start)])[0]

    def step(carry: Any) -> Any:
        carry = _filled(carry, start)
        return _next_carry(follow(body, [*operands[middle:first], *carry]), carry, first)

    carry = lax.while_loop(goes_on, step, _next_carry(start, start, first))
    return _filled(carry, list(map(_Operand, range(first, len(operands)))))


def _shard_map(equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    parameters = equation.params
    keywords = {name: parameters[name] for name in ("mesh", "in_specs", "check_vma")}
    keywords["axis_names"] = parameters.get("newly_manual_axes") or parameters["manual_axes"]

    def body(*shards: Any) -> list[Any]:
        for x in filter(is_quantized, shards):
            x.check()
        return _plain(parameters["jaxpr"], "the result of a shard_map", *shards)

    try:
        return shard_map(body, out_specs=list(parameters["out_specs"]), **keywords)(*operands)
    except ValueError:
        return bind(equation, [widened(x, "a shard_map that cuts its blocks") for x in operands])


def _with_rules(equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    """The function reads a weight in place. Its rules are traced later, so they get it widened."""
    body = equation.params["call_jaxpr"]

    def function(*operands: Any) -> list[Any]:
        return _plain(body, "the result of a function with rules", *operands)

    def original(*operands: Any) -> list[Any]:
        return bind(equation, [widened(x, "a custom derivative rule") for x in operands])

    if equation.primitive.name == "custom_jvp_call":
        forward = jax.custom_jvp(function)
        forward.defjvp(lambda primals, tangents: jax.jvp(original, primals, tangents))
        return forward(*operands)
    backward = jax.custom_vjp(function)
    backward.defvjp(lambda *x: jax.vjp(original, *x), lambda pull_back, g: pull_back(g))
    return backward(*operands)


def _our_layer(equation: core.JaxprEqn, operands: list[Any]) -> list[Any]:
    """`linear` is taken apart, for `fuse` to put together again around the quantized product."""
    if equation.params["spec"].epilogue is None:
        return read_quantized(equation, operands)
    parts = jax.make_jaxpr(functools.partial(unfused, **equation.params))
    return follow(parts(*types_of(equation.invars)), operands)


_WITH_BODIES = {
    product_p.name: _our_layer,
    "jit": _jit,
    "remat2": _checkpoint,
    "checkpoint": _checkpoint,
    "cond": _cond,
    "scan": _scan,
    "while": _while,
    "shard_map": _shard_map,
    "custom_jvp_call": _with_rules,
    "custom_vjp_call": _with_rules,
}
