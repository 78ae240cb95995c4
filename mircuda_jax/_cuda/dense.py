"""One device's share of a product or a quantization, as custom calls.

These functions are traced during lowering. They bring operands into the form that the chosen kernel
reads, with XLA operations only where the kernel cannot take them as they are.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mircuda_jax._core.operands import Format, Operand, covers
from mircuda_jax._cuda import runtime as _runtime
from mircuda_jax._cuda.problems import DTYPES, LONGEST_AXIS, TYPES, Choice
from mircuda_jax._jax.lowering import safe_to_update
from mircuda_jax._options import Options
from mircuda_jax._planning.plans import (
    ALIGNMENT,
    BLOCK_BYTES,
    QUANTIZE_SHARED_BYTES,
    FewRowsPlan,
    Fields,
    HopperPlan,
    Plan,
    PortablePlan,
    Problem,
    Side,
    SplitPlan,
    ceil_div,
    describe,
    product_constants,
    round_up,
)
from mircuda_jax._xla import dense as _reference


def product(
    a: Operand,
    b: Operand,
    dtype: Any,
    choice: Choice,
    options: Options,
    index: jax.Array | None = None,
) -> jax.Array:
    """`a @ b.T`. With an `index`, `b` is a stack, of which only that matrix is read."""
    problem, plan = choice.problem, choice.plan
    shape = (*(a.batch if index is not None else a.batch or b.batch), problem.m, problem.n)
    stored_shape = shape
    if not isinstance(plan, PortablePlan):
        operands, settings = tma_operands(a, b, choice, options, index)
    else:
        a, b = conform(a, problem.a, problem, options), conform(b, problem.b, problem, options)
        operands, settings = [a.values, b.values], {**launch_settings(options), "indexed": False}
        if plan.tensor_cores:
            # CUTLASS loads and stores whole vectors, so N and K themselves must be aligned.
            operands = [
                padded(a.values, [-1] if a.k_major else [-2, -1], 8),
                padded(b.values, [-2, -1], 8),
            ]
            stored_shape = (*shape[:-1], round_up(problem.n, 8))

    results = [jax.ShapeDtypeStruct(stored_shape, DTYPES[problem.result])]
    if isinstance(plan, SplitPlan):
        results.append(jax.ShapeDtypeStruct(plan.workspace, np.float32))
    description = describe(plan.family, product_constants(problem, plan), settings)
    result, *_ = _runtime.call(description, operands, results)
    return safe_to_update(result)[..., : problem.n].astype(dtype)


def tma_operands(
    a: Operand, b: Operand, choice: Choice, options: Options, index: jax.Array | None
) -> tuple[list[jax.Array], dict[str, int | str]]:
    """The operands and settings of a Hopper or few-rows product."""
    problem, plan = choice.problem, choice.plan
    if not (isinstance(plan, FewRowsPlan) and plan.quantizes):
        a = conform(a, problem.a, problem, options)
    a = scales_for_tma(a, plan)
    b = conform_weight(b, choice, options)
    scales, settings = scale_operands(a, b)
    settings |= {**launch_settings(options), **plan.settings(), "indexed": index is not None}
    if isinstance(plan, HopperPlan):
        settings["max_sms"] = options.max_sms or 0
    operands = [padded(a.values, [-1]), padded(b.values, [-1]), *scales]
    return operands if index is None else [*operands, index.astype(np.int32)], settings


def scales_for_tma(a: Operand, plan: Plan) -> Operand:
    """Lays the left operand's scales as the plan's copies want them, if it copies them by TMA."""
    if isinstance(plan, HopperPlan) and (plan.bulk_scales or plan.boxed_scales):
        return a.scales_laid(plan.boxed_scales)
    return a


def conform_weight(b: Operand, choice: Choice, options: Options) -> Operand:
    b = conform(b, choice.problem.b, choice.problem, options)
    if isinstance(choice.plan, HopperPlan) and choice.problem.scaling == "column_scaled":
        return b.scales_laid(False)  # the kernel is much faster if it can copy them in runs
    return b


def reads_in_place(b: Operand, choice: Choice) -> bool:
    """Whether `product` would pass this operand on untouched, so that a stack of them may do."""
    side = choice.problem.b
    if isinstance(choice.plan, PortablePlan) or (b.format is not None and not b.is_quantized):
        return False
    is_aligned = b.values.shape[-1] * side.bytes % ALIGNMENT == 0
    return is_aligned and b.values.dtype == DTYPES[side.type] and b.k_major == side.k_major


def launch_settings(options: Options) -> dict[str, int | str]:
    return {"max_sms": 0, "dependent_launch": options.dependent_launch}


def conform(operand: Operand, side: Side, problem: Problem, options: Options) -> Operand:
    """The operand in the type and layout of its side of the problem."""
    if operand.format is not None and not operand.is_quantized:
        operand, _ = quantize(operand, operand.format, None, options)
    if problem.scaling == "unscaled":
        operand = _reference.dequantize(operand, DTYPES[side.type])
    return operand.laid(side.k_major)


def padded(values: jax.Array, axes: list[int], multiple: int | None = None) -> jax.Array:
    """Zero-pads axes to a multiple of so many elements.

    By default only those that TMA cannot address are padded, to the whole lines that it reads best.
    """
    padding, size = [(0, 0)] * values.ndim, values.dtype.itemsize
    for axis in axes:
        if multiple or values.shape[axis] * size % ALIGNMENT:
            padding[axis] = (0, -values.shape[axis] % (multiple or BLOCK_BYTES // size))
    return jnp.pad(values, padding) if any(after for _, after in padding) else values


def scale_operands(a: Operand | None, b: Operand) -> tuple[list[jax.Array], dict[str, int | str]]:
    """The scales of whichever operands have them, and the settings that say how they lie."""
    arrays = []
    settings: dict[str, int | str] = {}
    for name, operand in ("a", a), ("b", b):
        if operand is not None and operand.is_quantized:
            scales, settings[f"{name}_scale_rows"] = _kernel_scales(operand)
            settings[f"{name}_scales_k_major"] = operand.scales_k_major
            arrays.append(scales)
    return arrays, settings


def _kernel_scales(operand: Operand) -> tuple[jax.Array, int]:
    """Scales for 1 or 128 rows (the second result) by 128 of K, or for all of either."""
    assert operand.format is not None
    rows, depth, scales = operand.format.rows, operand.format.depth, operand.scales
    row_axis, k_axis = (-2, -1) if operand.scales_k_major else (-1, -2)
    scale_rows = 128 if rows is None or rows % 128 == 0 else 1
    if rows is not None and not covers(rows, operand.rows):
        count = ceil_div(operand.rows, scale_rows)
        scales = _reference.spread(scales, row_axis, rows // scale_rows, count)
    if depth is not None and not covers(depth, operand.depth):
        scales = _reference.spread(scales, k_axis, depth // 128, ceil_div(operand.depth, 128))
    return scales, scale_rows


def quantize(
    operand: Operand,
    forward: Format | None,
    backward: Format | None,
    options: Options,
    scales_k_major: bool = False,
    sizes: jax.Array | None = None,
    maxima: Sequence[jax.Array | None] = (None, None),
) -> tuple[Any, Any]:
    """K-major copies of the operand in `forward` and of its transpose in `backward`, from one read.

    The two formats have the same storage and rounding; where one is `None`, so is its copy. Scales
    that are not K-major are a little faster to write and to read. With `sizes`, the matrices of a
    stack whose groups have no rows may be left unread, and their copies unwritten. A copy whose
    blocks reach onto other devices is given their `maxima`, which lie as the operand does.
    """
    if not operand.k_major:
        return quantize(operand.T, backward, forward, options, scales_k_major, sizes, maxima[::-1])[
            ::-1
        ]
    requests = {"straight": (operand, forward), "transposed": (operand.T, backward)}
    wanted = {name: (source, format) for name, (source, format) in requests.items() if format}
    known = {name: x for name, x in zip(requests, maxima, strict=True) if x is not None}
    extents = {name: _extent(*request, name in known) for name, request in wanted.items()}
    if not (has_quantize_kernel(operand, options) and all(extents.values())):
        return _reference.quantize_both_ways(operand, forward, backward, scales_k_major, maxima)

    x = quantizable(operand.values)
    operands, results = [x], []
    for name, (source, format) in wanted.items():
        if name in known:
            operands.append(known[name])
        elif extents[name] == "given":
            laid = format if source.k_major else format.T
            operands.append(_reference.block_maxima(x, (laid.rows, laid.depth)))
        scale_shape = format.scale_shape(source.rows, source.depth)[:: 1 if scales_k_major else -1]
        results += [
            jax.ShapeDtypeStruct((*source.batch, source.rows, source.depth), format.storage),
            jax.ShapeDtypeStruct((*source.batch, *scale_shape), np.float32),
        ]
    constants = quantize_constants(x, format, extents, backward is None or operand.rows % 16 == 0)
    settings = {**launch_settings(options), "scales_k_major": scales_k_major}
    if sizes is not None:
        operands.append(sizes)
        settings["skips_idle"] = True
    arrays = iter(_runtime.call(describe("quantize", constants, settings), operands, results))
    return (
        forward and Operand(next(arrays), next(arrays), forward, True, scales_k_major),
        backward and Operand(next(arrays), next(arrays), backward, True, scales_k_major),
    )


def quantizable(x: jax.Array) -> jax.Array:
    """`x` in a type that the quantize kernels read."""
    return x if TYPES.get(x.dtype) in ("bf16", "f16") else x.astype(np.float32)


def quantize_constants(
    x: jax.Array, format: Format, extents: Mapping[str, str | None], aligned_rows: bool
) -> Fields:
    return {
        "input": TYPES[x.dtype],
        "storage": TYPES[format.storage],
        "power_of_two": format.power_of_two,
        **{name: extents.get(name) or "no_copy" for name in ("straight", "transposed")},
        "aligned_rows": aligned_rows,
        "aligned_columns": x.shape[-1] % 8 == 0,
        "shared_bytes": QUANTIZE_SHARED_BYTES,
    }


def has_quantize_kernel(operand: Operand, options: Options) -> bool:
    sizes_fit = all(
        isinstance(size, int) and 0 < size <= LONGEST_AXIS for size in operand.values.shape
    )
    return sizes_fit and options.target().is_hopper


def _extent(operand: Operand, format: Format, has_maxima: bool = False) -> str | None:
    """The kernel's name for a format's block (see ffi/kernels/quantize.cuh), if it has one."""

    def is_128(block: int | None, size: int) -> bool:
        return block == 128 or (covers(128, size) and covers(block, size))

    if is_128(format.depth, operand.depth) and not has_maxima:
        if format.rows == 1:
            return "line"
        if is_128(format.rows, operand.rows):
            return "square"
    is_line_or_matrix = format.rows == 1 or covers(format.rows, operand.rows)
    return "given" if is_line_or_matrix and covers(format.depth, operand.depth) else None
