"""Multiplies by a decoded weight where no kernel reads it, widening one slab of it at a time.

A slab is a run of the result's columns, with all of the contraction, so nothing is summed twice.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mircuda_jax._core.operands import Operand, covers
from mircuda_jax._core.packing import PER_WORD, RUN
from mircuda_jax._core.product import Inputs
from mircuda_jax._planning.problems import ceil_div, round_up
from mircuda_jax._xla.quantizer import widened


class SlabSize(NamedTuple):
    """A slab is one of so many `parts` of the weight, within bounds on its number of values."""

    parts: int
    least: int
    most: int


SMALL_SLABS = SlabSize(16, 2**14, 2**22)  # for XLA's products, which take them in f32
LARGE_SLABS = SlabSize(8, 2**18, 2**24)  # for our kernels: enough tiles, and within the L2 cache


def _unit(weight: Operand) -> int:
    """Slabs start on multiples of this, so that they cut no block, and no run of packed codes."""
    assert weight.format is not None
    block = 1 if covers(weight.format.rows, weight.rows) else weight.format.rows or 1
    return math.lcm(block, RUN if weight.is_packed and not weight.k_major else 16)


def slab_rows(weight: Operand, size: SlabSize) -> int:
    """How many of a merged weight's rows a slab has."""
    values = math.prod(weight.shape)
    if not isinstance(values, int):  # symbolic, in an export
        return weight.rows
    count = ceil_div(values, min(max(values // size.parts, size.least), size.most))
    return min(round_up(ceil_div(weight.rows, count), _unit(weight)), weight.rows)


def widened_slab(weight: Operand, start: Any, rows: int) -> Operand:
    """So many of a merged weight's rows, in the type that it stands for."""
    format = weight.format
    assert format is not None

    def cut(x: Any, k_major: bool, per_entry: int | None) -> Any:
        if x is None or per_entry is None:
            return x
        first, count = start // per_entry, ceil_div(rows, per_entry)
        return lax.dynamic_slice_in_dim(x, first, count, x.ndim - (2 if k_major else 1))

    if rows != weight.rows:
        per_value = PER_WORD if weight.is_packed and not weight.k_major else 1
        per_scale = None if covers(format.rows, weight.rows) else format.rows
        weight = weight.replace(
            values=cut(weight.values, weight.k_major, per_value),
            scales=cut(weight.scales, weight.scales_k_major, per_scale),
            zero_points=cut(weight.zero_points, weight.scales_k_major, per_scale),
        )
    if not weight.is_packed:  # they may have come as bytes
        weight = weight.replace(values=weight.values.view(format.storage))
    return widened(weight, format.stands_for or np.float32)


def loop_over_slabs(
    inputs: Inputs, dtype: np.dtype, multiply: Callable[[Operand], jax.Array], size: SlabSize
) -> jax.Array:
    """The bare product of merged operands. `multiply` gives the tokens' product with a slab."""
    weight = inputs.weight
    rows = slab_rows(weight, size)
    if rows == weight.rows:
        return multiply(widened_slab(weight, 0, rows))
    aligned = weight.rows - weight.rows % _unit(weight)

    def put(result: jax.Array, start: Any, rows: int) -> jax.Array:
        y = multiply(widened_slab(weight, start, rows))
        return lax.dynamic_update_slice_in_dim(result, y, start, y.ndim - 1)

    def step(i: jax.Array, result: jax.Array) -> jax.Array:
        return put(result, jnp.minimum(i * rows, aligned - rows), rows)  # the last may overlap

    zeros = jnp.zeros_like(inputs.tokens.values, dtype, inputs.result_shape)
    result = lax.fori_loop(0, ceil_div(aligned, rows), step, zeros)
    return result if aligned == weight.rows else put(result, aligned, weight.rows - aligned)
