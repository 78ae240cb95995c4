"""Replaces the products of a whole program, in every body and derivative rule that it holds.

A body is rewritten by replaying it under a new trace, so that JAX itself sets up whatever context
it needs, such as `shard_map`'s axes.
"""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend import core, linear_util, source_info_util

from mircuda_jax._jax.avals import types_of
from mircuda_jax._jax.equations import DENSE, RAGGED, is_library_wrapper
from mircuda_jax._jax.tracing import traced_call, transposed_products
from mircuda_jax._models.choices import Choice, Chooser, Plan, Settings
from mircuda_jax._models.flow import CONVERT, Program
from mircuda_jax._models.programs import WITH_RULES, Site
from mircuda_jax._models.replacing import Known, replace_product
from mircuda_jax._models.roles import Role

# Takes a traced function's graph and the arrays that it closed over, and returns its plan.
Planner = Callable[[Program, Sequence[Any]], Plan]


class Rewriter:
    """Runs functions with each product replaced as their plans say."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # The same body must become the same object again, or else JAX would compile it anew.
        self._bodies: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

    def call(self, function: Callable[[], Any], site: Site, planner: Planner) -> Any:
        """Runs a function that has closed over its arguments, so that none becomes a tracer."""
        traced, rebuild = traced_call(function)
        plan = planner(Program(traced.jaxpr, site), traced.consts)
        known = self._replay(traced.jaxpr, map(Known, traced.consts), site, plan)
        return rebuild([x.array for x in known])

    def _replay(
        self, jaxpr: core.Jaxpr, inputs: Iterable[Known], site: Site, plan: Plan
    ) -> list[Known]:
        """Evaluates a body, with its constants first among the `inputs`."""
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
        last_use = {id(var): i for i, eqn in enumerate(jaxpr.eqns) for var in eqn.invars}
        last_use.update((id(var), -1) for var in jaxpr.outvars)
        swapped, absorbed = transposed_products(jaxpr), set()
        steps = {index: (choice, plans) for index, choice, plans in plan}

        def read(var: Any) -> Known:
            return Known(var.val) if isinstance(var, core.Literal) else known[var]

        for index, equation in enumerate(jaxpr.eqns):
            if index in absorbed:
                continue
            operands = list(map(read, equation.invars))
            choice, plans = steps.get(index, (None, ()))
            name_stack = source_info_util.current_name_stack() + equation.source_info.name_stack
            traceback = (site.caller or equation.source_info).traceback
            with (
                source_info_util.user_context(traceback, name_stack=name_stack),
                equation.ctx.manager,
            ):
                if choice is None or equation.primitive.name not in (DENSE, RAGGED):
                    results = self._evaluate(equation, operands, site, choice, plans)
                else:
                    # The operands trade places to spare a transpose, but tokens stay in front.
                    may_swap = not choice.why_xla and not (choice.recipe and choice.weight_side)
                    if index in swapped and may_swap:
                        (equation, transpose), operands = swapped[index], operands[::-1]
                        choice = dataclasses.replace(choice, weight_side=1 - choice.weight_side)
                        absorbed.add(transpose)
                    results = [replace_product(equation, operands, choice, self.settings.options)]
            known.update(zip(equation.outvars, results, strict=True))
            # Outside jit these are arrays, which would otherwise all live until the end.
            for var in equation.invars:
                if isinstance(var, core.Var) and last_use[id(var)] == index:
                    known.pop(var, None)
        return list(map(read, jaxpr.outvars))

    def _evaluate(
        self,
        equation: core.JaxprEqn,
        operands: list[Known],
        site: Site,
        choice: Choice | None,
        plans: Sequence[Plan],
    ) -> list[Known]:
        """Evaluates an equation that is not itself a product. With no `choice` it holds none."""
        primitive = equation.primitive
        body: Any = equation.params.get("jaxpr")
        if is_library_wrapper(equation) and (choice or len(body.eqns) == 1):
            # Inlined, so that a product sees a transpose or slice made just before.
            inputs = [*map(Known, body.consts), *operands]
            plan = plans[0] if plans else ()
            return self._replay(body.jaxpr, inputs, site.inside(equation), plan)
        if primitive.name == CONVERT and operands[0].in_f32 is not None:
            return [Known(operands[0].in_f32)]
        if choice is None:
            keywords = primitive.get_bind_params(equation.params)
        else:
            here = dataclasses.replace(site.of(equation), caller=None)
            keywords = self._keywords(equation, here, choice, plans)
        results = primitive.bind(*(operand.array for operand in operands), **keywords)
        if primitive.name in ("transpose", CONVERT):
            return [Known(results, operands[0], keywords.get("permutation"))]
        return list(map(Known, results if primitive.multiple_results else [results]))

    def _keywords(
        self, equation: core.JaxprEqn, site: Site, choice: Choice, plans: Sequence[Plan]
    ) -> Any:
        """What to bind an equation with, for its bodies and rules to be rewritten."""
        primitive, parameters = equation.primitive, equation.params
        by_body = dict(zip(core.jaxprs_in_params(parameters), plans, strict=True))

        def with_new_bodies() -> dict[str, Any]:
            new = {
                name: self._rewrite(x, site, by_body.__getitem__) for name, x in parameters.items()
            }
            if primitive.name == "remat_opt":
                # What `custom_vjp(optimize_remat=True)` runs where its residuals go unused.
                primal = self._rewrite(parameters["fun_jaxpr_thunk"](), site, plan_primal)
                new["fun_jaxpr_thunk"] = lambda: primal
            return primitive.get_bind_params(new)

        def plan_primal(body: core.Jaxpr) -> Plan:
            count = len(body.constvars) + len(body.invars)
            roles = ((Role.UNKNOWN,) * count + choice.roles)[len(choice.roles) :]
            return Chooser(Program(body, site), roles, self.settings, choice).plan

        if primitive.name == "shard_map":
            # Its body can be traced only once JAX has entered the mesh.
            body = (lambda *args: with_new_bodies()["subfuns"][0](*args),)
            return {**primitive.get_bind_params(parameters), "subfuns": body}
        keywords = with_new_bodies()
        if primitive.name in WITH_RULES:
            function, forward, *backward = keywords["subfuns"]
            # A forward rule takes the operands, and perhaps their tangents. A backward one takes
            # residuals, of which nothing is known, and then cotangents.
            cotangents = (Role.ACTIVATION,) * len(equation.outvars)
            keywords["subfuns"] = (
                function,
                self._rule(forward, site, choice, choice.roles * 2),
                *(self._rule(rule, site, choice, cotangents) for rule in backward),
            )
        return keywords

    def _rule(
        self, rule: linear_util.WrappedFun, site: Site, choice: Choice, roles: Sequence[Role]
    ) -> linear_util.WrappedFun:
        """A derivative rule, which JAX traces only if needed. Its last arrays have the `roles`."""

        def rewritten(*args: Any) -> Any:
            ids = [id(x) for x in args if not isinstance(x, bool)]
            known = dict(zip(reversed(ids), reversed(roles), strict=False))

            def planner(program: Program, arrays: Sequence[Any]) -> Plan:
                given = [known.get(id(x), Role.UNKNOWN) for x in arrays]
                return Chooser(program, given, self.settings, choice).plan

            return self.call(lambda: rule.call_wrapped(*args), site, planner)

        return linear_util.wrap_init(rewritten, debug_info=rule.debug_info)

    def _rewrite(self, parameter: Any, site: Site, plan_of: Callable[[core.Jaxpr], Plan]) -> Any:
        """An equation's parameter, with any bodies in it rewritten."""
        if isinstance(parameter, tuple):
            items = [self._rewrite(item, site, plan_of) for item in parameter]
            if all(new is old for new, old in zip(items, parameter, strict=True)):
                return parameter
            return getattr(parameter, "_make", tuple)(items)  # a named tuple stays one
        if not isinstance(parameter, core.Jaxpr | core.ClosedJaxpr):
            return parameter
        # Before jax 0.11 a body with constants was a wrapper around one without.
        jaxpr = parameter if isinstance(parameter, core.Jaxpr) else parameter.jaxpr
        if not (plan := plan_of(jaxpr)):
            return parameter
        # `where` may ask for the scope of a product in a rule, which no plan holds yet.
        versions = self._bodies.setdefault(parameter, {})
        key = plan, self.settings.where and site.scope
        if key not in versions:
            new = self._retrace(jaxpr, site, plan)
            if isinstance(parameter, core.ClosedJaxpr):
                new = core.ClosedJaxpr(new, parameter.consts)
            versions[key] = new
        return versions[key]

    def _retrace(self, jaxpr: core.Jaxpr, site: Site, plan: Plan) -> core.Jaxpr:
        def replay(*inputs: Any) -> list[Any]:
            return [x.array for x in self._replay(jaxpr, map(Known, inputs), site, plan)]

        types = types_of([*jaxpr.constvars, *jaxpr.invars])
        traced = jax.make_jaxpr(replay)(*types)
        if traced.consts:  # most bodies may have none of their own, but a jit's may
            traced = jax.make_jaxpr(jax.jit(replay))(*types)
        new, count = traced.jaxpr, len(jaxpr.constvars)
        if not count:
            return new.replace(debug_info=jaxpr.debug_info)
        return new.replace(constvars=new.invars[:count], invars=new.invars[count:])
