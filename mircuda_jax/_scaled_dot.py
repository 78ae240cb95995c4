"""The primitive for quantized products, `a @ b.T`, of operands that are quantized or pending.

Its derivative is in `_training.py`.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import batching, mlir

from mircuda_jax import _compat, _reference
from mircuda_jax._lowering import Request, is_transpose, lower_product
from mircuda_jax._operands import Operand, covers, result_shape
from mircuda_jax._options import Options
from mircuda_jax._recipes import Recipe

scaled_dot_p = core.Primitive("mircuda_scaled_dot")


@dataclasses.dataclass(frozen=True)
class Context:
    """What a product hands down to its derivatives."""

    recipe: Recipe
    options: Options


def scaled_dot(a: Operand, b: Operand, dtype: Any, context: Context) -> jax.Array:
    leaves, tree = jax.tree.flatten((a, b))
    return scaled_dot_p.bind(*leaves, tree=tree, dtype=np.dtype(dtype), context=context)


def _result_type(*avals: Any, tree: Any, dtype: np.dtype, context: Context) -> Any:
    return _compat.reshaped(avals[0], result_shape(*tree.unflatten(avals)), dtype)


def request(
    avals: Sequence[_compat.Aval], *, tree: Any, dtype: np.dtype, context: Context
) -> Request:
    """What an equation of this primitive asks for."""
    a, b = tree.unflatten(avals)
    return Request(a, b, dtype, None, context.options)


def _lower(lowering: mlir.LoweringRuleContext, *values: Any, tree: Any, **parameters: Any) -> Any:
    flips = [is_transpose(operand.values) for operand in tree.unflatten(values)]

    def to_operands(*arrays: jax.Array) -> tuple[Operand, Operand]:
        a, b = tree.unflatten(arrays)
        return a.laid(a.k_major != flips[0]), b.laid(b.k_major != flips[1])

    def through_xla(precision: lax.Precision, *arrays: jax.Array) -> jax.Array:
        a, b = tree.unflatten(arrays)
        return _reference.product(a, b, parameters["dtype"], precision)

    shapes = _compat.shapes_of(lowering.avals_in)
    avals, laid_tree = jax.tree.flatten(jax.eval_shape(to_operands, *shapes))
    return lower_product(
        lowering,
        values,
        request(avals, tree=laid_tree, **parameters),
        to_operands,
        functools.partial(through_xla, lax.Precision.HIGHEST),
        functools.partial(through_xla, lax.Precision.DEFAULT),
    )


def _batch(leaves: Any, axes: Any, *, tree: Any, dtype: np.dtype, context: Context) -> Any:
    """Gives each mapped entry the scales that it would have had alone."""
    size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)
    operands = tree.unflatten(leaves)
    count = len(jax.tree.leaves(operands[0]))
    a, b = (
        _mapped_in_front(operand, operand_axes, size)
        for operand, operand_axes in zip(operands, (axes[:count], axes[count:]), strict=True)
    )
    a_is_mapped, b_is_mapped = (
        any(axis is not None for axis in part) for part in (axes[:count], axes[count:])
    )
    batch = a.batch[a_is_mapped:] or b.batch[b_is_mapped:]

    # More tokens for the same weights are more rows: one product, and one weight gradient.
    if not b_is_mapped and (taller := _as_more_rows(a)):
        y = scaled_dot(taller, b, dtype, context)
        return y.reshape(*batch, size, a.rows, b.rows), len(batch)

    def one_batch_axis(x: jax.Array, is_mapped: bool) -> jax.Array:
        if x.ndim == 2:
            return x
        if batch and x.ndim == 3:
            x = x[:, None] if is_mapped else x[None]
        return lax.collapse(jnp.broadcast_to(x, (size, *batch, *x.shape[-2:])), 0, 1 + len(batch))

    a = jax.tree.map(lambda x: one_batch_axis(x, a_is_mapped), a)
    b = jax.tree.map(lambda x: one_batch_axis(x, b_is_mapped), b)
    return scaled_dot(a, b, dtype, context).reshape(size, *batch, a.rows, b.rows), 0


def _mapped_in_front(operand: Operand, axes: Sequence[int | None], size: int) -> Operand:
    if all(axis is None for axis in axes):
        return operand
    leaves, tree = jax.tree.flatten(operand)
    moved = [batching.bdim_at_front(x, axis, size) for x, axis in zip(leaves, axes, strict=True)]
    return jax.tree.unflatten(tree, moved)


def _as_more_rows(a: Operand) -> Operand | None:
    """Merges the leading axis into the rows, unless a block would then span two entries."""
    assert a.format is not None
    block = a.format.rows if not covers(a.format.rows, a.rows) else a.rows
    if not block or a.rows % block:
        return None
    a = a.laid(True).scales_laid(True).replace(format=dataclasses.replace(a.format, rows=block))
    return jax.tree.map(lambda x: lax.collapse(jnp.moveaxis(x, 0, -3), x.ndim - 3, x.ndim - 1), a)


def _as_dot_general(equation: core.JaxprEqn) -> dict[str, Any]:
    a, b = equation.params["tree"].unflatten(_compat.types_of(equation.invars))
    batch = (0,) if a.batch and b.batch else ()
    return {"dimension_numbers": (((len(batch) + 1,),) * 2, (batch, batch))}


scaled_dot_p.def_abstract_eval(_result_type)
_compat.run_eagerly_through_jit(scaled_dot_p)
_compat.treat_as_dot_in_remat(scaled_dot_p, _as_dot_general)
batching.primitive_batchers[scaled_dot_p] = _batch
mlir.register_lowering(scaled_dot_p, _lower, cacheable=False)
