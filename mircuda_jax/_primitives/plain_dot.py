"""The primitive for products with no recipe: `dot_general`'s twin, lowered to our kernels.

It takes `dot_general`'s parameters, which it passes on unread, and `options`. Its rules for shapes,
transposition and batching are JAX's own.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jax.extend.core.primitives import dot_general_p
from jax.interpreters import ad, batching, mlir

from mircuda_jax._core.operands import Operand, flatten, split_axes
from mircuda_jax._cuda.in_place import memory_order
from mircuda_jax._jax import unreduced as _unreduced
from mircuda_jax._jax.avals import Aval, shapes_of
from mircuda_jax._jax.equations import (
    run_eagerly_through_jit,
    treat_as_dot_in_remat,
    unknown_dot_parameters,
)
from mircuda_jax._jax.lowering import is_partitioned
from mircuda_jax._jax.tracing import Dot, Traced, with_dot
from mircuda_jax._options import Options
from mircuda_jax._primitives.lowering import (
    Request,
    choose_or_report,
    device_product,
    lower_on_one_device,
)
from mircuda_jax._sharding.partitioning import Partitioned, lower_partitioned
from mircuda_jax._sharding.shard import Shard
from mircuda_jax._sharding.splits import Rule, plain_axes

plain_dot_p = core.Primitive("mircuda_dot")


def plain_dot(options: Options) -> Dot:
    """The replacement for `dot_general`. With nothing contracted, that is no matrix product."""

    def dot(lhs: Traced, rhs: Traced, parameters: dict[str, Any], _: Aval) -> jax.Array:
        (contracted, _), _ = parameters["dimension_numbers"]
        if not contracted:
            return dot_general_p.bind(lhs.value, rhs.value, **parameters)
        return plain_dot_p.bind(lhs.value, rhs.value, options=options, **parameters)

    return dot


def _abstract_eval(lhs: Any, rhs: Any, *, options: Options, **parameters: Any) -> Any:
    return dot_general_p.abstract_eval(lhs, rhs, **parameters)


def _borrowed(rule: Any) -> Any:
    def borrowed(*args: Any, options: Options, **parameters: Any) -> Any:
        return with_dot(functools.partial(rule, **parameters), plain_dot(options))(*args)

    return borrowed


def _operands(
    dimension_numbers: Any, orders: Sequence[Sequence[int] | None], lhs: jax.Array, rhs: jax.Array
) -> tuple[Operand, Operand]:
    lhs_axes, rhs_axes = split_axes(dimension_numbers, (lhs.ndim, rhs.ndim))
    return flatten(lhs, lhs_axes, orders[0]), flatten(rhs, rhs_axes, orders[1])


def request(
    avals: Sequence[Aval],
    result: Aval,
    orders: Sequence[Sequence[int] | None] = (None, None),
    *,
    options: Options,
    **parameters: Any,
) -> Request:
    """What an equation of this primitive asks for."""
    to_operands = functools.partial(_operands, parameters["dimension_numbers"], orders)
    a, b = jax.eval_shape(to_operands, *shapes_of(avals))
    unknown = unknown_dot_parameters(parameters)
    obstacle = f"no kernel honours {unknown[0]}" if unknown else None
    _, axes = split_axes(parameters["dimension_numbers"], [aval.ndim for aval in avals])
    is_reshape = axes.merge_in_place(avals[1].shape, b.k_major)
    return Request(a, b, result.dtype, parameters["precision"], options, obstacle, is_reshape)


def _rule(avals: Sequence[Aval], *, dimension_numbers: Any, **_: Any) -> Rule:
    """The factors of an equation's axes."""
    operands, free = [], []
    for side, axes in zip(
        "mn", split_axes(dimension_numbers, [x.ndim for x in avals]), strict=True
    ):
        groups = {"b": axes.batch, side: axes.free, "k": axes.contracted}
        names = {axis: f"{kind}{i}" for kind in groups for i, axis in enumerate(groups[kind])}
        operands.append(plain_axes(*(names[axis] for axis in sorted(names))))
        free += [names[axis] for axis in axes.free]
    result = plain_axes(*(names[axis] for axis in axes.batch), *free)
    return Rule(tuple(operands), (result,), tuple(names[axis] for axis in axes.contracted))


def _lower(
    context: mlir.LoweringRuleContext, *values: Any, options: Options, **parameters: Any
) -> Any:
    orders = list(map(memory_order, values))
    asked = request(context.avals_in, context.avals_out[0], orders, options=options, **parameters)
    choice = choose_or_report(context, asked)
    if choice is None:
        return mlir.lower_fun(dot_general_p.bind, False)(context, *values, **parameters)

    parameters["out_sharding"] = None
    to_operands = functools.partial(_operands, parameters["dimension_numbers"], orders)
    if not is_partitioned(context):
        through_xla = functools.partial(dot_general_p.bind, **parameters)
        return lower_on_one_device(context, values, asked, choice, to_operands, through_xla)

    def per_device(shard: Shard, *pair: jax.Array) -> jax.Array:
        a, b = to_operands(*pair)
        y = device_product(asked, a, b, shard.on_cuda)
        return shard.sum(y.reshape(shard.result_shape()))

    key = parameters, options, options.target()
    factors = _rule(context.avals_in, **parameters)
    return lower_partitioned(context, values, Partitioned(factors, per_device, key))


plain_dot_p.def_effectful_abstract_eval(_abstract_eval)
run_eagerly_through_jit(plain_dot_p)
_unreduced.allow(plain_dot_p, lambda parameters: parameters["out_sharding"], _lower)
treat_as_dot_in_remat(
    plain_dot_p,
    lambda equation: {name: value for name, value in equation.params.items() if name != "options"},
)
ad.defjvp(
    plain_dot_p,
    lambda tangent, lhs, rhs, **parameters: plain_dot_p.bind(tangent, rhs, **parameters),
    lambda tangent, lhs, rhs, **parameters: plain_dot_p.bind(lhs, tangent, **parameters),
)
ad.primitive_transposes[plain_dot_p] = _borrowed(ad.primitive_transposes[dot_general_p])
batching.fancy_primitive_batchers[plain_dot_p] = _borrowed(
    batching.fancy_primitive_batchers[dot_general_p]
)
# Not cached, because the rule looks at the operations that made its operands.
mlir.register_lowering(plain_dot_p, _lower, cacheable=False)
