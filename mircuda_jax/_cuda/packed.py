"""What is particular to weights that a kernel decodes in registers: their problem, and their slots.

Those are all 4-bit weights, and 8-bit ones whose tokens stay as they are. The same kernel can
read f32 weights that are not K-major.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from mircuda_jax._core.operands import Operand, covers
from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._planning.problems import ALIGNMENT, Packing, Problem
from mircuda_jax._recipes import E2M1, E4M3, E5M2, INT4, INT8

_CODES: dict[np.dtype, Any] = {INT4: "u4", E2M1: "e2m1", INT8: "s8", E4M3: "e4m3", E5M2: "e5m2"}
_BF16, _F32 = np.dtype(jnp.bfloat16), np.dtype(np.float32)
_FLOATS: dict[Any, Any] = {_BF16: "bf16", np.dtype(np.float16): "f16", _F32: "f32"}
_SCALES = {**_FLOATS, np.dtype(np.uint8): "e8m0", E4M3: "e4m3"}


def why_not_decoded(inputs: Inputs, spec: Spec) -> str | None:
    """Why no kernel decodes the weight of a product that `is_decoded`."""
    a, b = inputs.tokens, inputs.weight
    assert b.format is not None
    if not spec.options.target().is_hopper:
        return "decoding in registers needs Hopper"
    if inputs.groups_divide_depth or not b.k_major:
        return "the weight is not contracted along its stored rows"
    if len({_layout(x) for x in inputs.weights}) > 1:
        return "the two weights have different kinds of scales"
    if b.format.storage not in _CODES:
        return "no kernel reads 8-bit weights with zero points"
    if b.is_packed and b.scales.dtype not in _SCALES:
        return f"no kernel reads {b.scales.dtype} scales"
    if not b.is_packed and _group(b) % 128:
        return "the weight's blocks are not multiples of 128 along K"
    if (a.format is not None) != (b.format.packing == "quads"):
        return "the weight is packed for other tokens"
    if a.format:
        return _why_not_to_fp8(a, b)
    if a.values.dtype not in _FLOATS:
        return f"the tokens are {a.values.dtype}"
    if decoded_type(inputs, spec.dtype) == _F32 and not _allows_tf32(spec.precision):
        return "its precision asks for more than tf32"
    return None


def can_transpose_in_registers(problem: Problem, inputs: Inputs, spec: Spec) -> bool:
    """Whether a kernel can read, as they lie, f32 weights that would otherwise need a copy."""
    options = spec.options
    if problem.b.type != "f32" or problem.true_f32 or not options.target().is_hopper:
        return False
    if options.batch_invariant or inputs.groups_divide_depth or problem.n % (ALIGNMENT // 4):
        return False
    if problem.fusion and not problem.fusion.only_stores:
        return False
    return all(x.values.dtype == _F32 and not (x.k_major or x.format) for x in inputs.weights)


def decoded_type(inputs: Inputs, result: np.dtype) -> np.dtype:
    """What is multiplied: the tokens' type, or f32 if that would round weights more than theirs."""
    a, b = inputs.tokens, inputs.weight
    assert b.format is not None
    if a.format:
        return a.format.storage
    if b.is_packed:
        is_exact = b.format.storage == E2M1 and b.scales.dtype.itemsize == 1
    else:
        is_exact = not _group(b)
    tokens: np.dtype = a.values.dtype
    keeps = tokens == b.format.stands_for or (tokens == _BF16 and (is_exact or result == _BF16))
    return tokens if keeps else _F32


def _allows_tf32(precision: Any) -> bool:
    if isinstance(precision, tuple):
        return lax.Precision.HIGHEST not in precision
    return precision in (None, lax.DotAlgorithmPreset.DEFAULT, lax.DotAlgorithmPreset.TF32_TF32_F32)


def _why_not_to_fp8(tokens: Operand, weight: Operand) -> str | None:
    assert tokens.format is not None
    if tokens.format.storage != E4M3 or _group(tokens) % 128:
        return "the tokens are not e4m3 in blocks that are multiples of 128 along K"
    if _group(weight) != 128 and _group(weight) % 256:
        return "FP8 tokens need groups of 128, or of a multiple of 256"
    return None


def _layout(x: Operand) -> tuple[Any, ...]:
    return x.format, x.is_packed and x.scales.dtype, x.zero_points is None


def _group(x: Operand) -> int:
    assert x.format is not None
    return 0 if covers(x.format.depth, x.depth) else x.format.depth or 0


def packing_of(inputs: Inputs, decoded: np.dtype) -> Packing:
    """The call repeats the scales of an 8-bit operand's longer blocks."""
    a, b = inputs.tokens, inputs.weight
    assert b.format is not None
    return Packing(
        _CODES[b.format.storage],
        _SCALES[b.scales.dtype] if b.is_packed else "f32",
        _group(b) if b.is_packed else min(_group(b), 128),
        zero_points=b.zero_points is not None,
        stands_for=_FLOATS.get(b.format.stands_for, "f32") if decoded == _F32 else "f32",
        token_blocks=bool(a.format and _group(a)),
    )


def packed_slots(name: str, x: Operand) -> dict[str, Any]:
    """The buffers of a 4-bit weight, or of a stack of them. Some may be `None`."""
    return {
        name: x.values,
        f"{name}_scales": _aligned(x.scales),
        f"{name}_zeros": None if x.zero_points is None else _aligned(x.zero_points),
        f"{name}_tensor_scales": None if x.tensor_scale is None else x.tensor_scale.reshape(-1),
    }


def pads_scales(x: Operand) -> bool:
    return any(_padding(part) for part in (x.scales, x.zero_points) if part is not None)


def _padding(by_groups: Any) -> int:
    """TMA needs rows that are multiples of 16 bytes."""
    return int(-by_groups.shape[-1] % (ALIGNMENT // by_groups.dtype.itemsize))


def _aligned(x: Any) -> Any:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, _padding(x))]) if _padding(x) else x
