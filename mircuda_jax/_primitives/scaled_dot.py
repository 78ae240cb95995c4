"""The primitive for quantized products, `a @ b.T`, of operands that are quantized or pending.

Its derivative is in `_training.py`.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import batching, mlir

from mircuda_jax._core.operands import Operand, covers, result_shape
from mircuda_jax._cuda.in_place import flips_of
from mircuda_jax._jax import unreduced as _unreduced
from mircuda_jax._jax.avals import Aval, reshaped, shapes_of, spec_entries, types_of, with_axis
from mircuda_jax._jax.equations import run_eagerly_through_jit, treat_as_dot_in_remat
from mircuda_jax._jax.lowering import device_count, is_partitioned, lower_first
from mircuda_jax._jax.transforms import first_mapped, mapped_in_front
from mircuda_jax._options import Options
from mircuda_jax._planning.planner import MOST_ROWS_TO_QUANTIZE
from mircuda_jax._primitives import lowering as _lowering
from mircuda_jax._primitives.lowering import Request
from mircuda_jax._primitives.quantizer import quantize
from mircuda_jax._recipes import Recipe
from mircuda_jax._sharding.cut_blocks import Factors, with_whole_blocks
from mircuda_jax._sharding.partitioning import Partitioned, lower_partitioned
from mircuda_jax._sharding.shard import Shard
from mircuda_jax._sharding.splits import Rule, plain_axes
from mircuda_jax._xla import dense as _reference

scaled_dot_p = core.Primitive("mircuda_scaled_dot")


@dataclasses.dataclass(frozen=True)
class Context:
    """What a product hands down to its derivatives. `sharding` is its result's, if Explicit."""

    recipe: Recipe
    options: Options
    sharding: jax.NamedSharding | None = None

    def giving(self, sharding: jax.NamedSharding | None) -> Self:
        return dataclasses.replace(self, sharding=sharding)


def scaled_dot(a: Operand, b: Operand, dtype: Any, context: Context) -> jax.Array:
    leaves, tree = jax.tree.flatten((a, b))
    return scaled_dot_p.bind(*leaves, tree=tree, dtype=np.dtype(dtype), context=context)


def _result_type(*avals: Any, tree: Any, dtype: np.dtype, context: Context) -> Any:
    shape = result_shape(*tree.unflatten(avals))
    return reshaped(avals[0], shape, dtype, context.sharding)


def to_operands(tree: Any, flips: Sequence[bool], *arrays: jax.Array) -> tuple[Operand, ...]:
    """The merged operands, as they lie in memory."""
    pairs = zip(tree.unflatten(arrays), flips, strict=True)
    return tuple(x.laid(x.k_major != flip).merged() for x, flip in pairs)


def request(
    avals: Sequence[Aval],
    flips: Sequence[bool] = (False, False),
    *,
    tree: Any,
    dtype: np.dtype,
    context: Context,
) -> Request:
    """What an equation of this primitive asks for."""
    a, b = jax.eval_shape(functools.partial(to_operands, tree, flips), *shapes_of(avals))
    return Request(a, b, dtype, None, context.options)


def factors_of(operands: Sequence[Operand]) -> list[Factors]:
    """For the operand `a`, and then any number of `b`s."""
    return [Factors.of(x, "n" if i else "m") for i, x in enumerate(operands)]


def rule(operands: Sequence[Operand]) -> Rule:
    factors = of_a, of_b, *_ = factors_of(operands)
    arrays = [axes for names, x in zip(factors, operands, strict=True) for axes in names.axes(x)]
    result = plain_axes(*(of_a.batch or of_b.batch), *of_a.rows, *of_b.rows)
    return Rule(tuple(arrays), (result,), of_a.depth)


def quantized_early(operand: Operand, options: Options, devices: int = 0) -> Operand:
    """An operand of a partitioned product, quantized where it lies so that 8 bits are gathered.

    Tokens shared between so many `devices` stay pending if the few-rows kernel may quantize them.
    """
    format = operand.format
    if format is None or operand.is_quantized:
        return operand
    if (format.rows, format.depth) == (1, 128) and operand.rows <= MOST_ROWS_TO_QUANTIZE * devices:
        return operand
    return quantize(operand, format, None, options)[0]


def _lower(
    lowering: mlir.LoweringRuleContext, *values: Any, tree: Any, dtype: np.dtype, context: Context
) -> Any:
    flips = flips_of(tree.unflatten(values))
    asked = request(lowering.avals_in, flips, tree=tree, dtype=dtype, context=context)
    choice = _lowering.choose_or_report(lowering, asked)
    if choice is not None and is_partitioned(lowering):
        return _lower_partitioned(lowering, values, tree, asked)

    def through_xla(precision: lax.Precision, *arrays: jax.Array) -> jax.Array:
        a, b = (x.merged() for x in tree.unflatten(arrays))
        return _reference.product(a, b, dtype, precision).reshape(lowering.avals_out[0].shape)

    exact = functools.partial(through_xla, lax.Precision.HIGHEST)
    if choice is None:
        fast = functools.partial(through_xla, lax.Precision.DEFAULT)
        return _lowering.lower_by_platform(lowering, values, fast, exact)
    laid = functools.partial(to_operands, tree, flips)
    return _lowering.lower_on_one_device(lowering, values, asked, choice, laid, exact)


def _lower_partitioned(
    lowering: mlir.LoweringRuleContext, values: Sequence[Any], tree: Any, asked: Request
) -> Any:
    options, devices = asked.options, device_count(lowering)

    def early(*arrays: jax.Array) -> tuple[Operand, Operand]:
        a, b = tree.unflatten(arrays)
        return quantized_early(a, options, devices), quantized_early(b, options)

    lowering, values, operands = lower_first(lowering, values, early)
    structure: Any = jax.tree.structure(operands)
    flips = flips_of(structure.unflatten(values))
    factors = factors_of(operands)

    def per_device(shard: Shard, *arrays: jax.Array) -> jax.Array:
        a, b = with_whole_blocks(shard, to_operands(structure, flips, *arrays), factors, options)
        y = _lowering.device_product(asked, a, b, shard.on_cuda)
        return shard.sum(y.reshape(shard.result_shape()))

    key = structure, options, options.target()
    return lower_partitioned(lowering, values, Partitioned(rule(operands), per_device, key))


def _batch(leaves: Any, axes: Any, *, tree: Any, dtype: np.dtype, context: Context) -> Any:
    """Gives each mapped entry the scales that it would have had alone."""
    mapped, axis = first_mapped(leaves, axes)
    size, names = mapped.shape[axis], spec_entries(jax.typeof(mapped))[axis]
    a, b = tree.unflatten(leaves)
    count = len(jax.tree.leaves(a))
    if a_is_mapped := any(axis is not None for axis in axes[:count]):
        a = mapped_in_front(a, axes[:count], size)
    if b_is_mapped := any(axis is not None for axis in axes[count:]):
        b = mapped_in_front(b, axes[count:], size)
    batch = a.batch[a_is_mapped:] or b.batch[b_is_mapped:]

    def product(a: Operand, b: Operand, position: int) -> tuple[jax.Array, int]:
        sharding = context.sharding
        if sharding is None and names is not None:
            rank = len(result_shape(a, b)) - 1
            sharding = jax.typeof(mapped).sharding.update(spec=jax.P(*[None] * rank))
        sharding = sharding and with_axis(sharding, position, names)
        return scaled_dot(a, b, dtype, context.giving(sharding)), position

    # More tokens for the same weights are more rows: one product, and one weight gradient.
    if not b_is_mapped and (taller := _as_more_rows(a)):
        return product(taller, b, len(batch))

    def with_every_batch_axis(x: Operand, is_mapped: bool) -> Operand:
        if len(x.batch) in (0, 1 + len(batch)):
            return x
        if is_mapped:
            return jax.tree.map(lambda y: jnp.moveaxis(lax.broadcast(y, batch), len(batch), 0), x)
        return jax.tree.map(lambda y: lax.broadcast(y, (size,)), x)

    return product(with_every_batch_axis(a, a_is_mapped), with_every_batch_axis(b, b_is_mapped), 0)


def _as_more_rows(a: Operand) -> Operand | None:
    """Makes the leading axis the first of the rows, unless a block would then span two entries."""
    assert a.format is not None
    block = a.format.rows if not covers(a.format.rows, a.rows) else a.rows
    if not block or a.rows % block:
        return None
    position = len(a.batch) - 1
    a = jax.tree.map(lambda x: jnp.moveaxis(x, 0, position), a.laid(True).scales_laid(True))
    return a.replace(format=dataclasses.replace(a.format, rows=block), row_axes=a.row_axes + 1)


def _as_dot_general(equation: core.JaxprEqn) -> dict[str, Any]:
    a, b = equation.params["tree"].unflatten(types_of(equation.invars))
    batch = (0,) if a.batch and b.batch else ()
    return {"dimension_numbers": (((len(batch) + 1,),) * 2, (batch, batch))}


scaled_dot_p.def_abstract_eval(_result_type)
run_eagerly_through_jit(scaled_dot_p)
_unreduced.allow(scaled_dot_p, lambda parameters: parameters["context"].sharding, _lower)
treat_as_dot_in_remat(scaled_dot_p, _as_dot_general)
batching.primitive_batchers[scaled_dot_p] = _batch
mlir.register_lowering(scaled_dot_p, _lower, cacheable=False)
