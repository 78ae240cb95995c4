"""`dot_general`'s twin, for a dense product with no recipe and no epilogue.

It takes `dot_general`'s parameters, which it passes on unread, and `options`. Its rules for shapes,
transposition and batching are JAX's own, so it follows each release. It is lowered as `product_p`.
"""

import functools
from typing import Any

import jax
from jax.extend import core
from jax.extend.core.primitives import dot_general_p
from jax.interpreters import ad, batching, mlir

from mircuda_jax._core.operands import arrange, split_axes
from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._jax import unreduced
from mircuda_jax._jax.avals import Aval, shapes_of, typed_sharding, types_of
from mircuda_jax._jax.equations import through_jit, unknown_dot_parameters
from mircuda_jax._jax.lowering import lower_first
from mircuda_jax._jax.remat import treat_as_dot
from mircuda_jax._jax.tracing import Dot, Traced, with_dot
from mircuda_jax._jax.updates import is_lowering_an_update
from mircuda_jax._options import Options
from mircuda_jax._primitives.product.lowering import choose_or_report, lower_product, matrix_types

plain_dot_p = core.Primitive("mircuda_dot")


def plain_dot(options: Options) -> Dot:
    """The replacement for `dot_general`. With nothing contracted, that is no matrix product."""

    def dot(lhs: Traced, rhs: Traced, parameters: dict[str, Any], _: Aval) -> jax.Array:
        (contracted, _), _ = parameters["dimension_numbers"]
        if not contracted:
            return dot_general_p.bind(lhs.value, rhs.value, **parameters)
        return plain_dot_p.bind(lhs.value, rhs.value, options=options, **parameters)

    return dot


def inputs_of(dimension_numbers: Any, lhs: jax.Array, rhs: jax.Array) -> Inputs:
    left, right = split_axes(dimension_numbers, (lhs.ndim, rhs.ndim))
    return Inputs(arrange(lhs, left), (arrange(rhs, right),))


@functools.lru_cache(maxsize=4096)
def _input_types(dimension_numbers: Any, *shapes: jax.ShapeDtypeStruct) -> Inputs:
    return jax.eval_shape(functools.partial(inputs_of, dimension_numbers), *shapes)


def _as_product(avals: Any, result: Aval, parameters: dict[str, Any]) -> tuple[Inputs, Spec]:
    precision, sharding = parameters["precision"], typed_sharding(result)
    spec = Spec(result.dtype, parameters["options"], None, precision, sharding)
    return _input_types(parameters["dimension_numbers"], *shapes_of(avals)), spec


def as_product(equation: core.JaxprEqn) -> tuple[Inputs, Spec]:
    """The shapes and types of the inputs, and the spec, for an equation of either primitive."""
    avals, parameters = types_of(equation.invars), equation.params
    if equation.primitive is plain_dot_p:
        return _as_product(avals, equation.outvars[0].aval, parameters)
    return parameters["tree"].unflatten(shapes_of(avals)), parameters["spec"]


def obstacle_of(primitive: core.Primitive, parameters: dict[str, Any]) -> str | None:
    unknown = unknown_dot_parameters(parameters) if primitive is plain_dot_p else []
    return f"no kernel honours {unknown[0]}" if unknown else None


def _lower(context: mlir.LoweringRuleContext, *values: Any, **parameters: Any) -> Any:
    shapes, spec = _as_product(context.avals_in, context.avals_out[0], parameters)
    matrices, obstacle = matrix_types(shapes), obstacle_of(plain_dot_p, parameters)
    if is_lowering_an_update() or choose_or_report(context, matrices, spec, obstacle) is None:
        del parameters["options"]
        return mlir.lower_fun(dot_general_p.bind, False)(context, *values, **parameters)
    arranging = functools.partial(inputs_of, parameters["dimension_numbers"])
    context, arranged, types = lower_first(context, values, arranging)
    return lower_product(context, *arranged, tree=jax.tree.structure(types), spec=spec)


def _borrowed(rule: Any) -> Any:
    def borrowed(*args: Any, options: Options, **parameters: Any) -> Any:
        return with_dot(functools.partial(rule, **parameters), plain_dot(options))(*args)

    return borrowed


plain_dot_p.def_effectful_abstract_eval(
    lambda *avals, options, **parameters: dot_general_p.abstract_eval(*avals, **parameters)
)
plain_dot_p.def_impl(through_jit(plain_dot_p))
unreduced.allow(plain_dot_p, lambda parameters: parameters["out_sharding"], _lower)
treat_as_dot(plain_dot_p, lambda *_, options, **parameters: parameters)
ad.defjvp(
    plain_dot_p,
    lambda tangent, lhs, rhs, **parameters: plain_dot_p.bind(tangent, rhs, **parameters),
    lambda tangent, lhs, rhs, **parameters: plain_dot_p.bind(lhs, tangent, **parameters),
)
ad.primitive_transposes[plain_dot_p] = _borrowed(ad.primitive_transposes[dot_general_p])
batching.fancy_primitive_batchers[plain_dot_p] = _borrowed(
    batching.fancy_primitive_batchers[dot_general_p]
)
mlir.register_lowering(plain_dot_p, _lower, cacheable=False)
