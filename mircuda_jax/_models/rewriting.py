"""Replaces the products of a whole program, in every body and derivative rule that it holds.

A body is rewritten by replaying it under a new trace, so that JAX itself sets up whatever context
it needs, such as `shard_map`'s axes.
"""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core, linear_util, source_info_util
from jax.extend.core import primitives

from mircuda_jax._jax.avals import Aval, types_of
from mircuda_jax._jax.equations import DENSE, RAGGED, is_library_wrapper
from mircuda_jax._jax.tracing import split_leaves, transposed_products
from mircuda_jax._models.programs import WITH_RULES, Site, holds_products, may_hold_products


@dataclasses.dataclass(frozen=True)
class Replacement:
    """`run` takes a product's operands, parameters and result type.

    They may be of a product that equals the original but needs fewer transposes.
    """

    run: Callable[[list[Any], dict[str, Any], Aval], jax.Array]
    may_swap: bool = False  # whether the operands may trade places, to transpose the result


@dataclasses.dataclass(frozen=True)
class _Value:
    array: Any
    is_derived: bool = False  # from the result of a product
    transpose_of: tuple[Any, Sequence[int]] | None = None  # an array and a permutation


class Rewriter:
    """Runs functions with each product replaced by what `choose` says.

    `choose` is also told which of the operands were computed from an earlier product.
    """

    def __init__(self, choose: Callable[[core.JaxprEqn, Site, list[bool]], Replacement]) -> None:
        self._choose = choose
        # The same body must become the same object again, or else JAX would compile it anew.
        self._bodies: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

    def call(self, function: Callable[[], Any], site: Site) -> Any:
        """Runs a function that has closed over its arguments, so that none becomes a tracer."""
        rebuilders = []

        def flat() -> list[jax.Array]:
            tracers, rebuild = split_leaves(function(), lambda x: isinstance(x, jax.core.Tracer))
            rebuilders.append(rebuild)
            return tracers

        traced = jax.make_jaxpr(flat)()
        results = [x.array for x in self._replay(traced.jaxpr, map(_Value, traced.consts), site)]
        # A result that is known while tracing comes back as a NumPy or Python value.
        return rebuilders[0]([x if isinstance(x, jax.Array) else jnp.asarray(x) for x in results])

    def _replay(self, jaxpr: core.Jaxpr, inputs: Iterable[_Value], site: Site) -> list[_Value]:
        """Evaluates a body, with its constants first among the `inputs`."""
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
        last_use = {id(var): i for i, eqn in enumerate(jaxpr.eqns) for var in eqn.invars}
        last_use.update((id(var), -1) for var in jaxpr.outvars)
        swapped, absorbed = transposed_products(jaxpr), set()

        def read(var: Any) -> _Value:
            return _Value(var.val) if isinstance(var, core.Literal) else known[var]

        for index, equation in enumerate(jaxpr.eqns):
            if index in absorbed:
                continue
            operands = list(map(read, equation.invars))
            name_stack = source_info_util.current_name_stack() + equation.source_info.name_stack
            traceback = (site.caller or equation.source_info).traceback
            with (
                source_info_util.user_context(traceback, name_stack=name_stack),
                equation.ctx.manager,
            ):
                if equation.primitive.name in (DENSE, RAGGED):
                    derived = [operand.is_derived for operand in operands]
                    replacement = self._choose(equation, site.of(equation), derived)
                    if replacement.may_swap and index in swapped:
                        (equation, transpose), operands = swapped[index], operands[::-1]
                        absorbed.add(transpose)
                    results = [_Value(_multiply(replacement, equation, operands), True)]
                else:
                    results = self._evaluate(equation, operands, site)
            known.update(zip(equation.outvars, results, strict=True))
            # Outside jit these are arrays, which would otherwise all live until the end.
            for var in equation.invars:
                if isinstance(var, core.Var) and last_use[id(var)] == index:
                    known.pop(var, None)
        return list(map(read, jaxpr.outvars))

    def _evaluate(
        self, equation: core.JaxprEqn, operands: list[_Value], site: Site
    ) -> list[_Value]:
        """Evaluates an equation that is not itself a product."""
        primitive, arrays = equation.primitive, [operand.array for operand in operands]
        derived = tuple(operand.is_derived for operand in operands)
        if not may_hold_products(equation):
            keywords = primitive.get_bind_params(equation.params)
        elif is_library_wrapper(equation):
            # Inlined, so that its products see a transpose or slice made just before.
            body = equation.params["jaxpr"]
            inputs = [*map(_Value, body.consts), *operands]
            return self._replay(body.jaxpr, inputs, site.inside(equation))
        else:
            keywords = self._keywords(equation, Site(site.of(equation).scope), derived)
        results = primitive.bind(*arrays, **keywords)
        if primitive is primitives.transpose_p:
            return [_Value(results, any(derived), (arrays[0], keywords["permutation"]))]
        is_derived = any(derived) or holds_products(equation)
        return [
            _Value(x, is_derived) for x in (results if primitive.multiple_results else [results])
        ]

    def _keywords(self, equation: core.JaxprEqn, site: Site, derived: tuple[bool, ...]) -> Any:
        """What to bind an equation with, for its bodies and rules to be rewritten."""
        primitive, parameters = equation.primitive, equation.params

        def with_new_bodies() -> dict[str, Any]:
            rewritten = {name: self._rewrite(site, derived, x) for name, x in parameters.items()}
            if primitive.name == "remat_opt":
                # What `custom_vjp(optimize_remat=True)` runs where its residuals go unused.
                primal = self._rewrite(site, derived, parameters["fun_jaxpr_thunk"]())
                rewritten["fun_jaxpr_thunk"] = lambda: primal
            return primitive.get_bind_params(rewritten)

        if primitive.name == "shard_map":
            # Its body can be traced only once JAX has entered the mesh.
            body = (lambda *args: with_new_bodies()["subfuns"][0](*args),)
            return {**primitive.get_bind_params(parameters), "subfuns": body}
        keywords = with_new_bodies()
        if primitive.name in WITH_RULES:
            function, *rules = keywords["subfuns"]
            keywords["subfuns"] = (function, *(self._rule(rule, site) for rule in rules))
        return keywords

    def _rule(self, rule: linear_util.WrappedFun, site: Site) -> linear_util.WrappedFun:
        """A derivative rule, which JAX traces only if it is needed."""

        def rewritten(*args: Any) -> Any:
            return self.call(lambda: rule.call_wrapped(*args), site)

        return linear_util.wrap_init(rewritten, debug_info=rule.debug_info)

    def _rewrite(self, site: Site, derived: tuple[bool, ...], parameter: Any) -> Any:
        """An equation's parameter, with any bodies in it rewritten."""
        if isinstance(parameter, tuple):
            items = [self._rewrite(site, derived, item) for item in parameter]
            if all(new is old for new, old in zip(items, parameter, strict=True)):
                return parameter
            return getattr(parameter, "_make", tuple)(items)  # a named tuple stays one
        if not isinstance(parameter, core.Jaxpr | core.ClosedJaxpr):
            return parameter
        # Before jax 0.11 a body with constants was a wrapper around one without.
        jaxpr = parameter if isinstance(parameter, core.Jaxpr) else parameter.jaxpr
        if not any(map(may_hold_products, jaxpr.eqns)):
            return parameter
        versions, key = self._bodies.setdefault(parameter, {}), (site.scope, derived)
        if key not in versions:
            new = self._retrace(jaxpr, site, derived)
            if isinstance(parameter, core.ClosedJaxpr):
                new = core.ClosedJaxpr(new, parameter.consts)
            versions[key] = new
        return versions[key]

    def _retrace(self, jaxpr: core.Jaxpr, site: Site, derived: tuple[bool, ...]) -> core.Jaxpr:
        def replay(*inputs: Any) -> list[Any]:
            # Whatever else an equation takes comes before the operands that it hands to its body.
            marks = ((False,) * len(inputs) + derived)[len(derived) :]
            return [x.array for x in self._replay(jaxpr, map(_Value, inputs, marks), site)]

        types = types_of([*jaxpr.constvars, *jaxpr.invars])
        traced = jax.make_jaxpr(replay)(*types)
        if traced.consts:  # most bodies may have none of their own, but a jit's may
            traced = jax.make_jaxpr(jax.jit(replay))(*types)
        new, count = traced.jaxpr, len(jaxpr.constvars)
        if not count:
            return new.replace(debug_info=jaxpr.debug_info)
        return new.replace(constvars=new.invars[:count], invars=new.invars[count:])


def _multiply(
    replacement: Replacement, equation: core.JaxprEqn, operands: list[_Value]
) -> jax.Array:
    """Reads `w` for `w.T`. The lowering could too, but the gradient would be a transposed copy."""
    arrays, parameters = [operand.array for operand in operands], dict(equation.params)
    for side, operand in enumerate(operands):
        if operand.transpose_of is None or equation.primitive.name != DENSE:
            continue
        array, permutation = operand.transpose_of
        numbers = [list(pair) for pair in parameters["dimension_numbers"]]
        taken = [axis for pair in numbers for axis in pair[side]]
        free = [source for axis, source in enumerate(permutation) if axis not in taken]
        if free == sorted(free):  # or else the result's axes would change places
            for pair in numbers:
                pair[side] = tuple(permutation[axis] for axis in pair[side])
            arrays[side], parameters["dimension_numbers"] = array, tuple(map(tuple, numbers))
    return replacement.run(arrays, parameters, *types_of(equation.outvars))
