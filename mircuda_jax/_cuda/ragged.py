"""One device's share of a ragged product, as custom calls. Traced during lowering."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mircuda_jax._core.groups import PADDING, Groups, is_along_rows, ragged_shape
from mircuda_jax._core.operands import Format, Operand, covers
from mircuda_jax._cuda import dense as _cuda
from mircuda_jax._cuda import runtime as _runtime
from mircuda_jax._cuda.problems import (
    DTYPES,
    LONGEST_AXIS,
    Choice,
    NoKernel,
    choose,
    pose,
    scales_fill_boxes,
)
from mircuda_jax._jax.lowering import safe_to_update
from mircuda_jax._options import Options
from mircuda_jax._planning import ragged_planner as _ragged_planner
from mircuda_jax._planning.plans import Problem, Side, describe, product_constants
from mircuda_jax._xla import ragged as _ragged_reference

# Up to this many tokens by channels, quantizing all rows costs less than finding the live ones.
_FEW_VALUES = 2**22


@dataclasses.dataclass(frozen=True)
class Loop:
    """Where the ragged kernel cannot run: a dense product for each tile of each group."""

    dense: Choice

    def __str__(self) -> str:
        return f"a loop over the groups' tiles, each {self.dense}"


def choose_ragged(
    a: Operand, b: Operand, groups: Groups, dtype: np.dtype, precision: Any, options: Options
) -> Choice | Loop:
    """How a ragged product runs on CUDA; raises `NoKernel` if XLA must."""
    along_rows, device = is_along_rows(b), options.target()
    problem = pose(*_as_dense(a, b, groups), dtype, precision, device)
    if problem.true_f32 or not device.is_hopper:
        height = _ragged_reference.tile_height(groups)

        def tile(x: Operand, side: Side, rows: int, k_major: bool) -> Operand:
            shape = (rows, x.depth if along_rows else height)[:: 1 if k_major else -1]
            return Operand(jax.ShapeDtypeStruct(shape, DTYPES[side.type]), k_major=k_major)

        left = tile(a, problem.a, height if along_rows else a.rows, along_rows)
        right = tile(b, problem.b, b.rows, along_rows and b.k_major)
        total = dtype if along_rows else _ragged_reference.accumulator_type(dtype)
        return Loop(choose(left, right, total, precision, options))

    if along_rows:
        # A group starts on any row, and TMA's innermost axis only on multiples of 16 bytes.
        # That cuts runs of scales too, so they come in boxes, even if that takes a transposition.
        problem = dataclasses.replace(
            problem,
            a=Side(problem.a.type),
            raw_tokens=None,
            scales_in_runs=False,
            scales_in_boxes=scales_fill_boxes(a, problem.scaling),
        )
    else:
        # 16-bit tokens are read in place. Others must be K-major, which takes a padded copy.
        a_side, b_side = (Side(side.type, side.bytes != 2) for side in (problem.a, problem.b))
        problem = dataclasses.replace(
            problem, k=groups.rows, a=a_side, b=b_side, raw_tokens=None, scales_in_boxes=False
        )
    axis: _ragged_planner.Axis = "along_rows" if along_rows else "along_depth"
    plan = options.plan
    if not (isinstance(plan, _ragged_planner.RaggedPlan) and plan.ragged == axis):
        plan = _ragged_planner.choose_plan(problem, groups.count, axis, device, options.max_sms)
    return Choice(problem, plan)


def _as_dense(a: Operand, b: Operand, groups: Groups) -> tuple[Operand, Operand]:
    """Two matrices with the sizes, types and formats that the kernel would meet."""
    if not isinstance(groups.rows, int):
        raise NoKernel("its shape is symbolic")
    if groups.padded_rows > LONGEST_AXIS:
        raise NoKernel(f"its groups, once padded, are longer than {LONGEST_AXIS}")

    def matrix(x: Operand, depth: int, format: Format | None) -> Operand:
        shape = (x.rows, depth) if x.k_major else (depth, x.rows)
        return x.replace(values=jax.ShapeDtypeStruct(shape, x.values.dtype), format=format)

    if is_along_rows(b):
        return a, matrix(b, b.depth, b.format)

    def stored(x: Operand) -> Format | None:
        if x.format is None or x.is_padded:
            return x.format
        if x.is_quantized:  # its blocks do not follow the groups, so it has to be widened
            return dataclasses.replace(x.format, depth=1)
        return _ragged_reference.padded_format(x.format)

    return matrix(a, groups.padded_rows, stored(a)), matrix(b, groups.padded_rows, stored(b))


def product(
    a: Operand, b: Operand, groups: Groups, dtype: np.dtype, choice: Choice | Loop, options: Options
) -> jax.Array:
    if isinstance(choice, Loop):
        dense = functools.partial(_cuda.product, choice=choice.dense, options=options)
        wide = DTYPES[choice.dense.problem.a.type]
        return _ragged_reference.product(a, b, groups, dtype, dense, wide)

    problem, plan, shape = choice.problem, choice.plan, ragged_shape(a, b, groups)
    quantizer = functools.partial(quantize, options=options)
    if not is_along_rows(b):
        a, b = (_ragged_reference.quantize_pending(x, groups, False, quantizer) for x in (a, b))
        a, b = (
            _along_depth(a, problem.a, problem, groups),
            _along_depth(b, problem.b, problem, groups),
        )
    else:
        if not (a.format and a.format.rows == 1 and a.rows * a.depth <= _FEW_VALUES):
            a = _ragged_reference.quantize_pending(a, groups, True, quantizer)
        if b.format and not b.is_quantized:
            b, _ = _cuda.quantize(b, b.format, None, options, sizes=groups.sizes)
        a, b = (_cuda.conform(*x, problem, options) for x in ((a, problem.a), (b, problem.b)))
    a = _cuda.scales_for_tma(a, plan)
    if problem.scaling == "column_scaled":
        b = b.scales_laid(False)
    scales, scale_settings = _cuda.scale_operands(a, b)
    settings = {
        **_cuda.launch_settings(options),
        **plan.settings(),
        **scale_settings,
        "max_sms": options.max_sms or 0,
        "indexed": False,
        "skips": groups.skipped is not None,
        "tokens": 0 if len(shape) == 2 else groups.rows,
    }
    (result,) = _runtime.call(
        describe(plan.family, product_constants(problem, plan), settings),
        [*(_cuda.padded(x.values, [-1]) for x in (a, b)), *scales, *jax.tree.leaves(groups)],
        [jax.ShapeDtypeStruct(shape, DTYPES[problem.result])],
    )
    return safe_to_update(result).astype(dtype)


def _along_depth(x: Operand, side: Side, problem: Problem, groups: Groups) -> Operand:
    if problem.scaling != "unscaled":
        return x.laid(True)
    x = _ragged_reference.widened(x, groups, DTYPES[side.type]).laid(False)
    return Operand(groups.pad(x.values).T, is_padded=True) if side.k_major else x


def quantize(
    x: jax.Array, groups: Groups, forward: Format | None, backward: Format | None, options: Options
) -> tuple[Any, Any]:
    """`_ragged_reference.quantize` from one read. What no group has is left as memory held it."""
    extents = {
        "straight": _extent(forward, covers(forward.depth, x.shape[1])) if forward else None,
        "transposed": _extent(backward, _spans_tiles(backward)) if backward else None,
    }
    has_kernel = _cuda.has_quantize_kernel(Operand(x), options) and groups.count
    if not has_kernel or groups.padded_rows > LONGEST_AXIS or "none" in extents.values():
        return _ragged_reference.quantize(x, groups, forward, backward)

    x, tiles = _cuda.quantizable(x), groups.tiles(PADDING)
    operands = [jnp.stack([tiles.begin, tiles.end], axis=1), x]
    if forward and extents["straight"] == "given":
        operands.append(_ragged_reference.row_maxima(x, groups, forward))
    if backward and extents["transposed"] == "given":
        operands.append(_ragged_reference.unit_maxima(x, groups, backward.depth, backward.rows))
    format = forward or backward
    assert format is not None
    constants = _cuda.quantize_constants(x, format, extents, aligned_rows=True)
    settings = {**_cuda.launch_settings(options), "scales_k_major": False}
    types, tree = jax.tree.flatten(_ragged_reference.copy_types(x, groups, forward, backward))
    kernel = describe("quantize_groups", constants, settings)
    return jax.tree.unflatten(tree, _runtime.call(kernel, operands, types))


def _extent(format: Format, can_be_given: bool) -> str:
    """The kernel's name for a format's block; see ffi/kernels/quantize.cuh."""
    names = {(1, 128): "line", (128, 128): "square"}
    return names.get((format.rows, format.depth), "given" if can_be_given else "none")  # type: ignore[arg-type]


def _spans_tiles(transposed: Format) -> bool:
    return transposed.rows in (1, None) and (transposed.depth or PADDING) % PADDING == 0
