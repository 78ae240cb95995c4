"""The primitives that quantize and dequantize operands, straight through.

Derivatives pass through quantization unchanged, but JAX gives FP8 values FP8 tangents, and training
keeps nothing else for the backward pass. So the tangent of a quantized operand is itself a
quantized operand: both primitives count as linear, and each is the other's transpose. Only second
derivatives ever meet such a tangent.

Two such cotangents cannot be added leaf by leaf, which JAX would do if reverse mode were applied
twice to a function that uses one residual in two places. Their scales are therefore sealed in a
form whose sum overflows, so that the answer is NaN rather than wrong.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from mircuda_jax import _compat, _cuda, _reference
from mircuda_jax._lowering import is_transpose, lower_by_platform
from mircuda_jax._operands import Format, Operand
from mircuda_jax._options import Options

# x -> values and scales of x in the format `straight`, then of x.mT in `transposed`.
quantize_p = core.Primitive("mircuda_quantize")
quantize_p.multiple_results = True
# values, scales -> x, for the copy of x that `quantize_p` made.
dequantize_p = core.Primitive("mircuda_dequantize")


def quantize(
    operand: Operand,
    forward: Format | None,
    backward: Format | None,
    options: Options,
    scales_k_major: bool = False,
) -> tuple[Any, Any]:
    """K-major copies of an operand in `forward`, and of its transpose in `backward`, or `None`."""
    if not operand.k_major:
        return quantize(operand.T, backward, forward, options, scales_k_major)[::-1]
    if forward is None and backward is None:
        return None, None
    parameters = {"scales_k_major": scales_k_major, "sealed": False, "options": options}
    arrays = iter(
        quantize_p.bind(operand.values, straight=forward, transposed=backward, **parameters)
    )
    return (
        forward and Operand(next(arrays), next(arrays), forward, True, scales_k_major),
        backward and Operand(next(arrays), next(arrays), backward, True, scales_k_major),
    )


def dequantize(operand: Operand, dtype: Any, options: Options) -> Operand:
    """What a quantized operand stands for."""
    assert operand.format is not None
    values = dequantize_p.bind(
        operand.values,
        operand.scales,
        format=operand.format if operand.k_major else operand.format.T,
        dtype=np.dtype(dtype),
        scales_k_major=operand.scales_k_major == operand.k_major,
        sealed=False,
        options=options,
    )
    return Operand(values, k_major=operand.k_major)


def _seal(scales: jax.Array) -> jax.Array:
    """Moves a scale's top 23 bits into the mantissa of a number of at least 2^127."""
    bits = lax.bitcast_convert_type(scales, np.uint32) & np.uint32(0x7FFFFFFF)
    return lax.bitcast_convert_type(bits >> 8 | np.uint32(0x7F000000), np.float32)


def _unseal(sealed: jax.Array) -> jax.Array:
    scales = lax.bitcast_convert_type(lax.bitcast_convert_type(sealed, np.uint32) << 8, np.float32)
    return jnp.where(jnp.isfinite(sealed), scales, np.float32(np.nan))


def _quantize_types(
    x: Any, *, straight: Format | None, transposed: Format | None, scales_k_major: bool, **_: Any
) -> Any:
    types = []
    for format, shape in (straight, x.shape[-2:]), (transposed, x.shape[:-3:-1]):
        if format:
            scale_shape = format.scale_shape(*shape)[:: 1 if scales_k_major else -1]
            types += [(shape, format.storage), (scale_shape, np.dtype(np.float32))]
    return [_compat.reshaped(x, (*x.shape[:-2], *shape), dtype) for shape, dtype in types]


def _lower_quantize(
    context: mlir.LoweringRuleContext,
    value: Any,
    *,
    straight: Format | None,
    transposed: Format | None,
    scales_k_major: bool,
    sealed: bool,
    options: Options,
) -> Any:
    def arrays(copies: Any) -> list[Any]:
        return [(q.values, _seal(q.scales) if sealed else q.scales) for q in copies if q]

    def on_cuda(x: jax.Array) -> list[Any]:
        operand = Operand(x).laid(not is_transpose(value))
        return arrays(_cuda.quantize(operand, straight, transposed, options, scales_k_major))

    def elsewhere(x: jax.Array) -> list[Any]:
        return arrays(
            _reference.quantize_both_ways(Operand(x), straight, transposed, scales_k_major)
        )

    is_partitioned = _compat.is_partitioned(context)
    return lower_by_platform(context, [value], elsewhere if is_partitioned else on_cuda, elsewhere)


def _quantize_jvp(primals: Any, tangents: Any, **parameters: Any) -> Any:
    return (
        quantize_p.bind(*primals, **parameters),
        quantize_p.bind(*tangents, **{**parameters, "sealed": True}),
    )


def _quantize_transpose(
    cotangents: Any, x: Any, *, straight: Format | None, transposed: Format | None, **rest: Any
) -> Any:
    parts, arrays = [], iter(cotangents)
    for format, flip in (straight, False), (transposed, True):
        if format is None:
            continue
        values, scales = next(arrays), next(arrays)
        if type(values) is not ad.Zero:
            part = dequantize_p.bind(values, scales, format=format, dtype=x.aval.dtype, **rest)
            parts.append(part.mT if flip else part)
    return [sum(parts[1:], parts[0]) if parts else None]


def _quantize_batch(operands: Any, axes: Any, **parameters: Any) -> Any:
    x = jnp.moveaxis(operands[0], axes[0], 0)
    leading = x.shape[:-2]
    results = quantize_p.bind(lax.collapse(x, 0, len(leading)), **parameters)
    return [y.reshape(*leading, *y.shape[1:]) for y in results], [0] * len(results)


def _drop_unused_copy(used: list[bool], equation: core.JaxprEqn) -> Any:
    """Under `jax.checkpoint` each pass needs only one of the two copies."""
    if not any(used):
        return [False], None
    names = [name for name in ("straight", "transposed") if equation.params[name]]
    parameters, results = dict(equation.params), []
    for i, name in enumerate(names):
        if any(used[2 * i : 2 * i + 2]):
            results += equation.outvars[2 * i : 2 * i + 2]
        else:
            parameters[name] = None
    return [True], equation.replace(params=parameters, outvars=results)


def _dequantize(
    values: jax.Array,
    scales: jax.Array,
    *,
    format: Format,
    dtype: Any,
    scales_k_major: bool,
    sealed: bool,
    **_: Any,
) -> jax.Array:
    operand = Operand(values, _unseal(scales) if sealed else scales, format, True, scales_k_major)
    return _reference.dequantize(operand, dtype).values


def _dequantize_jvp(primals: Any, tangents: Any, **parameters: Any) -> Any:
    tangents = map(ad.instantiate_zeros, tangents)
    return (
        dequantize_p.bind(*primals, **parameters),
        dequantize_p.bind(*tangents, **{**parameters, "sealed": True}),
    )


def _dequantize_transpose(cotangent: Any, *_: Any, format: Format, dtype: Any, **rest: Any) -> Any:
    if type(cotangent) is ad.Zero:
        return [None, None]
    return quantize_p.bind(cotangent, straight=format, transposed=None, **rest)


def _dequantize_batch(operands: Any, axes: Any, **parameters: Any) -> Any:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    moved = [batching.bdim_at_front(x, axis, size) for x, axis in zip(operands, axes, strict=True)]
    leading = moved[0].shape[:-2]
    x = dequantize_p.bind(*(lax.collapse(x, 0, len(leading)) for x in moved), **parameters)
    return x.reshape(*leading, *x.shape[1:]), 0


quantize_p.def_abstract_eval(_quantize_types)
_compat.run_eagerly_through_jit(quantize_p)
ad.primitive_jvps[quantize_p] = _quantize_jvp
ad.primitive_transposes[quantize_p] = _quantize_transpose
batching.primitive_batchers[quantize_p] = _quantize_batch
_compat.on_dead_results(quantize_p, _drop_unused_copy)
mlir.register_lowering(quantize_p, _lower_quantize, cacheable=False)

dequantize_p.def_abstract_eval(
    lambda values, scales, *, dtype, **_: _compat.reshaped(values, values.shape, dtype)
)
_compat.run_eagerly_through_jit(dequantize_p)
ad.primitive_jvps[dequantize_p] = _dequantize_jvp
ad.primitive_transposes[dequantize_p] = _dequantize_transpose
batching.primitive_batchers[dequantize_p] = _dequantize_batch
mlir.register_lowering(dequantize_p, mlir.lower_fun(_dequantize, multiple_results=False))
