"""From a product's types and layouts to the problem that our kernels solve, or why none can."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mircuda_jax._core.groups import Groups
from mircuda_jax._core.operands import Format, Operand, covers
from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._core.quantization import padded_format
from mircuda_jax._cuda.packed import decoded_type, packing_of
from mircuda_jax._planning.device import Device
from mircuda_jax._planning.problems import BOX_BLOCKS, BYTES, Problem, Scaling, Side, Type, ceil_div

DTYPES: dict[Type, np.dtype] = {
    "bf16": np.dtype(jnp.bfloat16),
    "f16": np.dtype(np.float16),
    "f32": np.dtype(np.float32),
    "e4m3": np.dtype(jnp.float8_e4m3fn),
    "e5m2": np.dtype(jnp.float8_e5m2),
    "s8": np.dtype(np.int8),
    "s32": np.dtype(np.int32),
}
TYPES = {dtype: name for name, dtype in DTYPES.items()}

_FLOATS = ("bf16", "f16", "f32")
_FP8 = ("e4m3", "e5m2")

LONGEST_AXIS = 2**31 - 4096
_MOST_TILES = 2**30
_LONGEST_INT8_SUM = 2**17 - 1  # of products up to 128 * 128, in 31 bits

# The algorithms that a kernel implements: the operands' type, and whether it is true f32.
_ALGORITHMS: dict[Any, tuple[Type, bool]] = {
    lax.DotAlgorithmPreset.BF16_BF16_F32: ("bf16", False),
    lax.DotAlgorithmPreset.F16_F16_F32: ("f16", False),
    lax.DotAlgorithmPreset.TF32_TF32_F32: ("f32", False),
    lax.DotAlgorithmPreset.F32_F32_F32: ("f32", True),
}


class NoKernel(Exception):
    """Says why none of our kernels runs a product."""


def problem_for(inputs: Inputs, spec: Spec) -> Problem:
    """What a bare product of merged operands is to the kernels; raises `NoKernel` if it is none."""
    device, groups, dtype = spec.options.target(), inputs.groups, spec.dtype
    if not 80 <= device.capability <= 90:
        raise NoKernel(f"there are kernels for sm_80 to sm_90, and this is sm_{device.capability}")
    if not all(isinstance(size, int) for x in jax.tree.leaves(inputs) for size in x.shape):
        raise NoKernel("its shape is symbolic")
    if inputs.is_decoded:
        return _packed_problem(inputs, dtype)
    a, b = inputs.tokens, inputs.weight
    if groups and inputs.groups_divide_depth:
        a, b = _with_padded_groups(a, groups), _with_padded_groups(b, groups)
    _check_limits(inputs, a, b)

    scaling: Scaling = "unscaled"
    true_f32 = False
    if a.format is None:
        types, true_f32 = _plain_types(a, b, dtype, spec.precision, device)
    else:
        types, scaling = _quantized_types(a, b, dtype, device)
    result: Type = TYPES[dtype] if TYPES.get(dtype) in _FLOATS else "f32"
    if types[0] == "s8" and scaling == "unscaled":
        result = "s32"

    # Hopper's tensor cores transpose only 16-bit operands; a single row lies either way.
    def side(operand: Operand, type: Type) -> Side:
        any_layout = BYTES[type] == 2 or true_f32 or not device.is_hopper
        return Side(type, operand.k_major or operand.rows == 1 or not any_layout)

    sizes = 1 if groups else math.prod(inputs.batch), a.rows, b.rows, a.depth
    problem = Problem(*sizes, side(a, types[0]), side(b, types[1]), result, scaling, true_f32)
    changes: dict[str, Any] = {"scales_in_runs": _scales_lie_in_runs(a, b, scaling)}
    if groups is None:
        raw_tokens = _raw_tokens(a, scaling)
        in_boxes = a.is_quantized and a.scales_k_major and _scales_fill_boxes(a, scaling)
        power_of_two = bool(raw_tokens and a.format and a.format.power_of_two)
        changes.update(raw_tokens=raw_tokens, power_of_two=power_of_two, scales_in_boxes=in_boxes)
    elif inputs.groups_divide_depth:
        # 16-bit tokens are read in place. Others must be K-major, which takes a padded copy.
        a_side, b_side = (Side(type, BYTES[type] != 2) for type in types)
        if device.is_hopper and not a_side.k_major and a.format is None:
            a_side = dataclasses.replace(a_side, gathered=_has_picks(inputs.tokens, a.rows))
            gathers_b = _has_picks(inputs.weight, b.rows) and not a_side.gathered
            b_side = dataclasses.replace(b_side, gathered=gathers_b)
        changes.update(k=groups.rows, a=a_side, b=b_side)
    else:
        # A group starts on any row, and TMA's innermost axis only on multiples of 16 bytes.
        # That cuts runs of scales too, so they come in boxes, even if that takes a transposition.
        gathers = device.is_hopper and _gathers_rows(a, types[0], scaling)
        in_boxes = _scales_fill_boxes(a, scaling)
        changes = {"a": Side(types[0], gathered=gathers), "scales_in_boxes": in_boxes}
    return dataclasses.replace(problem, **changes)


def _has_picks(x: Operand, channels: int) -> bool:
    """And is narrow enough for the kernels, which count a token's bytes in 31 bits."""
    return x.picks is not None and channels <= 2**28


def _gathers_rows(a: Operand, type: Type, scaling: Scaling) -> bool:
    """Only TMA rounds f32, and column scales in every block need a warp that would gather."""
    has_own_scales = a.format is None or a.format.rows == 1
    is_suited = type != "f32" and scaling != "column_scaled" and has_own_scales
    return is_suited and _has_picks(a, a.depth)


def _packed_problem(inputs: Inputs, dtype: np.dtype) -> Problem:
    """For operands against which `why_not_decoded` has nothing."""
    a, b = inputs.tokens, inputs.weight
    _check_limits(inputs, a, b)
    decoded = decoded_type(inputs, dtype)
    side, packing = Side(TYPES[decoded]), packing_of(inputs, decoded)
    result: Type = TYPES[dtype] if TYPES.get(dtype) in _FLOATS else "f32"
    batch = 1 if inputs.groups else math.prod(inputs.batch)
    return Problem(batch, a.rows, b.rows, a.depth, side, side, result, packing=packing)


def _with_padded_groups(x: Operand, groups: Groups) -> Operand:
    """An operand whose contraction the groups divide, with the size and format that it gets."""
    format = x.format
    if format and x.is_pending:
        format = padded_format(format)
    elif format and not x.is_padded:  # its blocks do not follow the groups, so it must be widened
        format = dataclasses.replace(format, depth=1)
    shape = (x.rows, groups.padded_rows) if x.k_major else (groups.padded_rows, x.rows)
    return x.replace(values=jax.ShapeDtypeStruct(shape, x.values.dtype), format=format, picks=None)


def _check_limits(inputs: Inputs, a: Operand, b: Operand) -> None:
    """The kernels count in 32 bits. Tiles are counted as the smallest that there are."""
    groups, batch = inputs.groups, math.prod(inputs.batch)
    of_groups = (groups.count, groups.padded_rows) if groups else ()
    if max(batch, a.rows, b.rows, a.depth, *of_groups) > LONGEST_AXIS:
        raise NoKernel(f"an axis is longer than {LONGEST_AXIS}")
    row_tiles = batch * ceil_div(a.rows, 8)
    if inputs.groups_divide_depth:
        row_tiles = batch * ceil_div(a.rows, 64)
    elif groups:  # each group starts a tile
        row_tiles = a.rows // 64 + groups.count + 1
    if row_tiles * ceil_div(b.rows, 32) >= _MOST_TILES:
        raise NoKernel("its result has 2^30 tiles or more")
    for x in a, b:
        if x.format and math.prod((*x.batch, *kernel_scale_shape(x))) >= 2**31:
            raise NoKernel("an operand has 2^31 scales or more")


def kernel_scale_rows(format: Format) -> int:
    """The kernels take a scale for each row, or for each 128."""
    return 128 if format.rows is None or format.rows % 128 == 0 else 1


def kernel_scale_shape(x: Operand) -> tuple[int, int]:
    """How many scales the kernels take down an operand's rows, and along its depth."""
    assert x.format is not None
    return (
        1 if covers(x.format.rows, x.rows) else ceil_div(x.rows, kernel_scale_rows(x.format)),
        1 if covers(x.format.depth, x.depth) else ceil_div(x.depth, 128),
    )


def _plain_types(
    a: Operand, b: Operand, dtype: np.dtype, precision: Any, device: Device
) -> tuple[tuple[Type, Type], bool]:
    """The types to multiply in, by JAX's rules, and whether that is true f32."""
    first, second = TYPES.get(a.values.dtype), TYPES.get(b.values.dtype)
    if dtype not in TYPES and not (first == second == "s8" and dtype == np.int16):
        raise NoKernel(f"no kernel gives {dtype} results")
    if precision in _ALGORITHMS and TYPES.get(dtype) in _FLOATS:
        type, true_f32 = _ALGORITHMS[precision]
        return (type, type), true_f32
    if precision not in (None, lax.DotAlgorithmPreset.DEFAULT) and not isinstance(precision, tuple):
        raise NoKernel(f"no kernel implements the algorithm {precision}")

    if first != second and not (first in _FP8 and second in _FP8):
        first = second = TYPES[dtype]  # mixed operands are converted to the result's type
    if first is None or second is None or first == "s32":
        raise NoKernel(f"no kernel multiplies {a.values.dtype} by {b.values.dtype}")
    if first == "s8":
        if not device.is_hopper:
            raise NoKernel("int8 kernels need Hopper")
        if a.depth > _LONGEST_INT8_SUM and not np.issubdtype(dtype, np.integer):
            raise NoKernel("so long a sum of int8 products could overflow 32 bits")
    elif np.issubdtype(dtype, np.integer):
        raise NoKernel(f"no kernel gives {dtype} results from floating-point operands")
    if first in _FP8 and not device.is_hopper:
        first = second = "bf16"  # which holds every FP8 value exactly
    highest = isinstance(precision, tuple) and lax.Precision.HIGHEST in precision
    return (first, second), first == "f32" and highest


def _quantized_types(
    a: Operand, b: Operand, dtype: np.dtype, device: Device
) -> tuple[tuple[Type, Type], Scaling]:
    """The storage types and how to scale them; or, if no kernel can, a type to widen both to."""
    assert a.format is not None and b.format is not None
    first, second = TYPES.get(a.format.storage), TYPES.get(b.format.storage)
    depths = [depth for depth in (a.format.depth, b.format.depth) if not covers(depth, a.depth)]
    is_fp8 = first in _FP8 and second in _FP8
    is_int8 = first == second == "s8" and a.depth <= _LONGEST_INT8_SUM
    if device.is_hopper and first and second:
        blocks_suit = all(depth is None or depth % 128 == 0 for depth in depths)
        wide_columns = covers(b.format.rows, b.rows) or (b.format.rows or 0) % 128 == 0
        # A single block of K is still the 128-wide recipe, which the few-rows kernel can quantize.
        if is_fp8 and blocks_suit and (depths or a.format.depth == 128):
            return (first, second), "block_scaled" if wide_columns else "column_scaled"
        if (is_fp8 or is_int8) and not depths:
            return (first, second), "outer_scaled"
    wide: Type = "bf16" if dtype == DTYPES["bf16"] else "f32"
    return (wide, wide), "unscaled"


def _scales_lie_in_runs(a: Operand, b: Operand, scaling: Scaling) -> bool:
    """The call lays b's scales that way, and our quantizers any that they make."""
    if scaling not in ("block_scaled", "column_scaled") or (a.is_quantized and a.scales_k_major):
        return False
    assert a.format is not None
    return a.format.rows == 1 and a.rows % 4 == 0 and (scaling == "block_scaled" or b.rows % 4 == 0)


def gains_from_transposed_scales(problem: Problem, a: Operand) -> bool:
    """Whether only their layout keeps TMA from a's scales. Under 16 blocks it gains nothing."""
    if problem.scales_in_runs or problem.scales_in_boxes or problem.scaling != "block_scaled":
        return False
    assert a.format is not None
    is_by_blocks = a.format.rows == 1 and not covers(a.format.depth, a.depth)
    return a.is_quantized and is_by_blocks and a.rows % 4 == 0 and problem.k_blocks >= 16


def _scales_fill_boxes(a: Operand, scaling: Scaling) -> bool:
    """Whether TMA could load a's scales, if they were K-major."""
    if scaling != "block_scaled" or a.format is None or covers(a.format.depth, a.depth):
        return False
    has_several = a.replace(picks=None).rows > 1
    return has_several and a.format.rows == 1 and ceil_div(a.depth, 128) % BOX_BLOCKS == 0


def _raw_tokens(a: Operand, scaling: Scaling) -> Type | None:
    if not (a.is_pending and a.k_major and scaling in ("block_scaled", "column_scaled")):
        return None
    assert a.format is not None
    type = TYPES.get(a.values.dtype)
    return type if type in _FLOATS and (a.format.rows, a.format.depth) == (1, 128) else None
