"""Replaces the products of a whole program, in every body and derivative rule that it holds.

A body is rewritten by replaying it under a new trace, so that JAX itself sets up whatever context
it needs, such as `shard_map`'s axes. What this relies on in JAX's equations is all in this module.
"""

import dataclasses
import functools
import os
import sys
import sysconfig
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core, linear_util, source_info_util

from mircuda_jax import _compat
from mircuda_jax._tracing import split_leaves, transposed_products

# By name, since JAX exports only some. Any other body, such as a Pallas kernel, is left alone.
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call")
_WITH_BODIES = (
    *("jit", "scan", "while", "cond", "remat2", "checkpoint", "shard_map", "custom_linear_solve"),
    *("call", "closed_call", "eval_jaxpr", "custom_vmap_call", "linear_call", "remat_opt"),
    *("compute_on", "xla_metadata_call", "run_state", *_WITH_RULES),
)
DENSE, RAGGED = "dot_general", "ragged_dot_general"

# A product inside one of their layers is listed under the line that called the layer.
_LIBRARIES = ("jax", "mircuda_jax", "flax", "equinox", "haiku")


@dataclasses.dataclass(frozen=True)
class Site:
    """Where an equation is in the program."""

    scope: str = ""
    # Set inside a body that JAX traced once for all callers, whose own lines are the first one's.
    caller: source_info_util.SourceInfo | None = None

    def of(self, equation: core.JaxprEqn) -> "Site":
        names = self.scope, str(equation.source_info.name_stack)
        return Site("/".join(filter(None, names)), self.caller or equation.source_info)

    def inside(self, equation: core.JaxprEqn) -> "Site":
        here = self.of(equation)
        return here if _compat.is_library_wrapper(equation) else Site(here.scope, self.caller)

    @property
    def source(self) -> str:
        """`file:line` of the innermost frame that is the user's."""
        traceback: Any = self.caller and self.caller.traceback
        modules = filter(None, map(sys.modules.get, _LIBRARIES))
        libraries = tuple(os.path.dirname(module.__file__ or "") + os.sep for module in modules)
        standard = sysconfig.get_path("stdlib")
        for frame in traceback.frames if traceback else ():
            file = frame.file_name
            if not file.startswith(libraries) and os.path.dirname(file) != standard:
                return f"{file}:{frame.line_num}"
        return "unknown"


@dataclasses.dataclass(frozen=True)
class Replacement:
    """`run` takes the product's equation and operands."""

    run: Callable[[core.JaxprEqn, list[Any]], jax.Array]
    may_swap: bool = False  # whether the operands may trade places, to transpose the result


def enters(equation: core.JaxprEqn) -> bool:
    """Whether the products in this equation's bodies get rewritten."""
    return equation.primitive.name in _WITH_BODIES


def bodies(equation: core.JaxprEqn) -> Iterator[core.Jaxpr]:
    return iter(core.jaxprs_in_params(equation.params))


def _may_hold_products(equation: core.JaxprEqn) -> bool:
    if equation.primitive.name in (DENSE, RAGGED, *_WITH_RULES):
        return True
    inner = bodies(equation) if enters(equation) else ()
    return any(_may_hold_products(e) for body in inner for e in body.eqns)


class Rewriter:
    """Runs functions with each product replaced by what `choose` says.

    `choose` is told which of the two operands were computed from an earlier product.
    """

    def __init__(self, choose: Callable[[core.JaxprEqn, Site, list[bool]], Replacement]) -> None:
        self._choose = choose
        # The same body must become the same object again, or else JAX would compile it anew.
        self._bodies: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

    def call(self, function: Callable[[], Any], site: Site) -> Any:
        """The arguments are closed over, so that all of them stay what they are."""
        rebuilders = []

        def flat() -> list[jax.Array]:
            tracers, rebuild = split_leaves(function(), lambda x: isinstance(x, jax.core.Tracer))
            rebuilders.append(rebuild)
            return tracers

        traced = jax.make_jaxpr(flat)()
        results = self._replay(traced.jaxpr, traced.consts, site, ())
        # A result that is known while tracing comes back as a NumPy or Python value.
        return rebuilders[0]([x if isinstance(x, jax.Array) else jnp.asarray(x) for x in results])

    def _replay(
        self, jaxpr: core.Jaxpr, inputs: Sequence[Any], site: Site, derived: Sequence[bool]
    ) -> list[Any]:
        """`derived` says which of the last inputs were computed from a product."""
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
        activations = {
            v for v, flag in zip(jaxpr.invars[::-1], derived[::-1], strict=False) if flag
        }
        last_use = {v: e for e in jaxpr.eqns for v in e.invars if isinstance(v, core.Var)}
        last_use.update((v, None) for v in jaxpr.outvars if isinstance(v, core.Var))  # type: ignore[misc]
        transposed, absorbed = transposed_products(jaxpr), set()

        def read(var: Any) -> Any:
            return var.val if isinstance(var, core.Literal) else known[var]

        for index, original in enumerate(jaxpr.eqns):
            if index in absorbed:
                continue
            equation = original
            results: Sequence[Any]
            flags = [isinstance(v, core.Var) and v in activations for v in equation.invars]
            name_stack = source_info_util.current_name_stack() + equation.source_info.name_stack
            traceback = (site.caller or equation.source_info).traceback
            with (
                source_info_util.user_context(traceback, name_stack=name_stack),
                equation.ctx.manager,
            ):
                if equation.primitive.name in (DENSE, RAGGED):
                    replacement = self._choose(equation, site.of(equation), flags)
                    if replacement.may_swap and index in transposed:
                        equation = transposed[index]
                        absorbed.add(index + 1)
                    results = [replacement.run(equation, list(map(read, equation.invars)))]
                else:
                    results = self._bind(equation, list(map(read, equation.invars)), site, flags)
            known.update(zip(equation.outvars, results, strict=True))
            if any(flags) or _holds_products(equation):
                activations.update(equation.outvars)
            # Outside jit these are arrays, which would otherwise all live until the end.
            for var in original.invars:
                if isinstance(var, core.Var) and last_use[var] is original:
                    known.pop(var, None)
        return list(map(read, jaxpr.outvars))

    def _bind(
        self, equation: core.JaxprEqn, operands: list[Any], site: Site, flags: list[bool]
    ) -> Sequence[Any]:
        primitive, parameters = equation.primitive, equation.params

        def with_new_bodies() -> dict[str, Any]:
            rewrite = functools.partial(self._rewrite, site.inside(equation), tuple(flags))
            return primitive.get_bind_params({k: rewrite(v) for k, v in parameters.items()})

        if not _may_hold_products(equation):
            keywords = primitive.get_bind_params(parameters)
        elif _compat.is_library_wrapper(equation):
            # Inlined, so that the lowering sees a transpose or slice made just before.
            body = parameters["jaxpr"]
            return self._replay(body.jaxpr, [*body.consts, *operands], site.inside(equation), flags)
        elif primitive.name == "shard_map":
            # Its body can be traced only once JAX has entered the mesh.
            keywords = primitive.get_bind_params(parameters)
            keywords["subfuns"] = (lambda *args: with_new_bodies()["subfuns"][0](*args),)
        else:
            keywords = with_new_bodies()
            if primitive.name in _WITH_RULES:
                function, *rules = keywords["subfuns"]
                inside = Site(site.of(equation).scope)
                keywords["subfuns"] = (function, *(self._rule(rule, inside) for rule in rules))
        results = primitive.bind(*operands, **keywords)
        return results if primitive.multiple_results else [results]

    def _rule(self, rule: linear_util.WrappedFun, site: Site) -> linear_util.WrappedFun:
        """A derivative rule, which JAX traces only if it is needed."""

        def rewritten(*args: Any) -> Any:
            return self.call(lambda: rule.call_wrapped(*args), site)

        return linear_util.wrap_init(rewritten, debug_info=rule.debug_info)

    def _rewrite(self, site: Site, flags: tuple[bool, ...], parameter: Any) -> Any:
        """An equation's parameter, with any bodies in it rewritten."""
        if isinstance(parameter, tuple):
            items = [self._rewrite(site, flags, item) for item in parameter]
            if all(new is old for new, old in zip(items, parameter, strict=True)):
                return parameter
            return getattr(parameter, "_make", tuple)(items)
        if not isinstance(parameter, core.Jaxpr | core.ClosedJaxpr):
            return parameter
        # Before jax 0.11 a body with constants was a wrapper around one without.
        jaxpr = parameter if isinstance(parameter, core.Jaxpr) else parameter.jaxpr
        if not any(map(_may_hold_products, jaxpr.eqns)):
            return parameter
        versions, key = self._bodies.setdefault(parameter, {}), (site.scope, flags)
        if key not in versions:
            new = self._retrace(jaxpr, Site(site.scope), flags)
            if isinstance(parameter, core.ClosedJaxpr):
                new = core.ClosedJaxpr(new, parameter.consts)
            versions[key] = new
        return versions[key]

    def _retrace(self, jaxpr: core.Jaxpr, site: Site, flags: tuple[bool, ...]) -> core.Jaxpr:
        def replay(*inputs: Any) -> list[Any]:
            return self._replay(jaxpr, inputs, site, flags)

        types = _compat.types_of([*jaxpr.constvars, *jaxpr.invars])
        traced = jax.make_jaxpr(replay)(*types)
        if traced.consts:  # most bodies may have none of their own, but a jit's may
            traced = jax.make_jaxpr(jax.jit(replay))(*types)
        new, count = traced.jaxpr, len(jaxpr.constvars)
        if not count:
            return new.replace(debug_info=jaxpr.debug_info)
        return new.replace(constvars=new.invars[:count], invars=new.invars[count:])


def _holds_products(equation: core.JaxprEqn) -> bool:
    if equation.primitive.name in (DENSE, RAGGED):
        return True
    return any(_holds_products(e) for body in bodies(equation) for e in body.eqns)


def hiding_flags() -> list[str]:
    """The experimental flags now set that turn a body into a Python object, which stays closed."""
    names = "jax_remat3", "jax_custom_jvp3", "jax_custom_vjp3"
    return [name for name in names if getattr(jax.config, name, False)]


def plain_jaxpr(function: Callable[..., Any], arguments: Sequence[Any]) -> core.Jaxpr:
    """A function's trace, with the bodies that those flags hide written out."""
    return jax.jit(function).trace(*arguments).lojax.jaxpr.jaxpr
