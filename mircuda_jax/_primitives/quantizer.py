"""The primitives that quantize and dequantize operands, straight through.

Derivatives pass through quantization unchanged, but JAX gives FP8 values FP8 tangents, and training
keeps nothing else for the backward pass. So the tangent of a quantized operand is itself a
quantized operand: both primitives count as linear, and each is the other's transpose. Only second
derivatives ever meet such a tangent.

Two such cotangents cannot be added leaf by leaf, which JAX would do if reverse mode were applied
twice to a function that uses one residual in two places. Their scales are therefore sealed in a
form whose sum overflows, so that the answer is NaN rather than wrong.
"""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from mircuda_jax._core.operands import Format, Operand, block_counts, swap_trailing
from mircuda_jax._cuda import dense as _cuda
from mircuda_jax._cuda.in_place import is_transpose
from mircuda_jax._jax.avals import reshaped
from mircuda_jax._jax.equations import on_dead_results, run_eagerly_through_jit
from mircuda_jax._jax.lowering import is_partitioned
from mircuda_jax._jax.transforms import added, is_live, mapped_in_front, mapped_size
from mircuda_jax._options import Options
from mircuda_jax._primitives.lowering import lower_by_platform, partitioning_obstacle
from mircuda_jax._sharding.cut_blocks import Factors, quantize_shard
from mircuda_jax._sharding.partitioning import Partitioned, follow_types, lower_partitioned
from mircuda_jax._sharding.shard import Shard
from mircuda_jax._sharding.splits import Rule
from mircuda_jax._xla import dense as _reference

# x -> values and scales of x in the format `straight`, then of its transpose in `transposed`. Its
# rows and its depth have `ranks` axes.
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
    layout: dict[str, Any] = {"ranks": operand.ranks(True), "scales_k_major": scales_k_major}
    layout |= {"straight": forward, "transposed": backward}
    arrays = quantize_p.bind(operand.values, sealed=False, options=options, **layout)
    return jax.tree.unflatten(jax.tree.structure(_copies(operand.values, **layout)), arrays)


def dequantize(operand: Operand, dtype: Any, options: Options) -> Operand:
    """What a quantized operand stands for."""
    assert operand.format is not None
    values = dequantize_p.bind(
        operand.values,
        operand.scales,
        format=operand.format if operand.k_major else operand.format.T,
        dtype=np.dtype(dtype),
        ranks=operand.ranks(operand.k_major),
        scales_k_major=operand.scales_k_major == operand.k_major,
        sealed=False,
        options=options,
    )
    return operand.replace(values=values, scales=None, format=None, is_padded=False)


def seal(scales: jax.Array) -> jax.Array:
    """Moves a scale's top 23 bits into the mantissa of a number of at least 2^127."""
    bits = lax.bitcast_convert_type(scales, np.uint32) & np.uint32(0x7FFFFFFF)
    return lax.bitcast_convert_type(bits >> 8 | np.uint32(0x7F000000), np.float32)


def _unseal(sealed: jax.Array) -> jax.Array:
    scales = lax.bitcast_convert_type(lax.bitcast_convert_type(sealed, np.uint32) << 8, np.float32)
    return jnp.where(jnp.isfinite(sealed), scales, np.float32(np.nan))


def _source(x: Any, ranks: tuple[int, int]) -> Operand:
    return Operand(x, row_axes=ranks[0], depth_axes=ranks[1])


def _copies(
    x: Any, *, straight: Format | None, transposed: Format | None, ranks: Any, scales_k_major: bool
) -> tuple[Any, Any]:
    """The two copies, holding shapes and types."""

    def copy(source: Operand, format: Format) -> Operand:
        rows, depth = source.row_shape, source.depth_shape
        counts = [block_counts(rows, format.rows), block_counts(depth, format.depth)]
        first, second = counts if scales_k_major else counts[::-1]
        return source.replace(
            values=jax.ShapeDtypeStruct((*source.batch, *rows, *depth), format.storage),
            scales=jax.ShapeDtypeStruct((*source.batch, *first, *second), np.float32),
            format=format,
            k_major=True,
            scales_k_major=scales_k_major,
        )

    source = _source(x, ranks)
    return straight and copy(source, straight), transposed and copy(source.T, transposed)


def _rule(source: Operand, copies: tuple[Any, Any]) -> Rule:
    factors = Factors.of(source)
    pairs = zip((factors, factors.T), copies, strict=True)
    results = tuple(axes for names, copy in pairs if copy for axes in names.axes(copy))
    # Reading and writing a value takes about as long as this many multiplications.
    return Rule(tuple(factors.axes(source)), results, work=400)


def _quantize_types(x: Any, *, sealed: bool, options: Options, **layout: Any) -> Any:
    copies = _copies(x, **layout)
    shardings = (
        follow_types(_rule(_source(x, layout["ranks"]), copies), x) if x.size else repeat(None)
    )
    pairs = zip(jax.tree.leaves(copies), shardings, strict=False)
    return [reshaped(x, y.shape, y.dtype, sharding) for y, sharding in pairs]


def _lower_quantize(
    context: mlir.LoweringRuleContext, value: Any, *, sealed: bool, options: Options, **layout: Any
) -> Any:
    ranks, scales_k_major = layout["ranks"], layout["scales_k_major"]
    formats = layout["straight"], layout["transposed"]
    is_k_major, whole = not is_transpose(value, ranks), _source(context.avals_in[0], ranks)

    def arrays(copies: Any, shapes: Sequence[Sequence[int]]) -> list[jax.Array]:
        pairs = [(q.values, seal(q.scales) if sealed else q.scales) for q in copies if q]
        return list(map(jnp.reshape, jax.tree.leaves(pairs), shapes))

    def on_cuda(x: jax.Array) -> list[jax.Array]:
        operand = _source(x, ranks).laid(is_k_major).merged()
        copies = _cuda.quantize(operand, *formats, options, scales_k_major)
        return arrays(copies, [y.shape for y in context.avals_out])

    def elsewhere(x: jax.Array) -> list[jax.Array]:
        copies = _reference.quantize_both_ways(_source(x, ranks).merged(), *formats, scales_k_major)
        return arrays(copies, [y.shape for y in context.avals_out])

    def per_device(shard: Shard, x: jax.Array) -> list[jax.Array]:
        operand = _source(x, ranks).laid(is_k_major).merged()
        copies = quantize_shard(shard, operand, Factors.of(whole), formats, options, scales_k_major)
        return arrays(copies, [shard.part_of(y.shape, i) for i, y in enumerate(context.avals_out)])

    if not is_partitioned(context):
        return lower_by_platform(context, [value], on_cuda, elsewhere)
    if partitioning_obstacle(context) or not whole.values.size:
        return lower_by_platform(context, [value], elsewhere, elsewhere)
    rule = _rule(whole, _copies(whole.values, **layout))
    key = layout, sealed, options, options.target()
    return lower_partitioned(context, [value], Partitioned(rule, per_device, key))


def _quantize_jvp(primals: Any, tangents: Any, **parameters: Any) -> Any:
    return (
        quantize_p.bind(*primals, **parameters),
        quantize_p.bind(*tangents, **{**parameters, "sealed": True}),
    )


def _quantize_transpose(
    cotangents: Any, x: Any, *, straight: Format | None, transposed: Format | None, **rest: Any
) -> Any:
    parts, arrays, ranks = [], iter(cotangents), rest.pop("ranks")
    for format, flip in (straight, False), (transposed, True):
        if format is None:
            continue
        values, scales = next(arrays), next(arrays)
        if is_live(values):
            how = {"format": format, "dtype": x.aval.dtype, "ranks": ranks[::-1] if flip else ranks}
            part = dequantize_p.bind(values, scales, **how, **rest)
            parts.append(swap_trailing(part, *ranks[::-1]) if flip else part)
    return [added(parts) if parts else None]


def _quantize_batch(operands: Any, axes: Any, **parameters: Any) -> Any:
    results = quantize_p.bind(jnp.moveaxis(operands[0], axes[0], 0), **parameters)
    return results, [0] * len(results)


def drop_unused_copy(used: list[bool], equation: core.JaxprEqn) -> Any:
    """Under `jax.checkpoint` each pass needs only one of the two copies."""
    inputs = len(equation.invars)
    if not any(used):
        return [False] * inputs, None
    names = [name for name in ("straight", "transposed") if equation.params[name]]
    parameters, results = dict(equation.params), []
    for i, name in enumerate(names):
        if any(used[2 * i : 2 * i + 2]):
            results += equation.outvars[2 * i : 2 * i + 2]
        else:
            parameters[name] = None
    return [True] * inputs, equation.replace(params=parameters, outvars=results)


def _lower_dequantize(
    context: mlir.LoweringRuleContext,
    *values: Any,
    format: Format,
    dtype: Any,
    ranks: tuple[int, int],
    scales_k_major: bool,
    sealed: bool,
    **_: Any,
) -> Any:
    def run(x: jax.Array, scales: jax.Array) -> jax.Array:
        scales = _unseal(scales) if sealed else scales
        q = _source(x, ranks).replace(scales=scales, format=format, scales_k_major=scales_k_major)
        return _reference.dequantize(q.merged(), dtype).values.reshape(x.shape)

    return lower_by_platform(context, values, run, run)


def _dequantize_jvp(primals: Any, tangents: Any, **parameters: Any) -> Any:
    tangents = map(ad.instantiate_zeros, tangents)
    return (
        dequantize_p.bind(*primals, **parameters),
        dequantize_p.bind(*tangents, **{**parameters, "sealed": True}),
    )


def _dequantize_transpose(cotangent: Any, *_: Any, format: Format, dtype: Any, **rest: Any) -> Any:
    if not is_live(cotangent):
        return [None, None]
    return quantize_p.bind(cotangent, straight=format, transposed=None, **rest)


def _dequantize_batch(operands: Any, axes: Any, **parameters: Any) -> Any:
    moved = mapped_in_front(operands, axes, mapped_size(operands, axes))
    return dequantize_p.bind(*moved, **parameters), 0


quantize_p.def_abstract_eval(_quantize_types)
run_eagerly_through_jit(quantize_p)
ad.primitive_jvps[quantize_p] = _quantize_jvp
ad.primitive_transposes[quantize_p] = _quantize_transpose
batching.primitive_batchers[quantize_p] = _quantize_batch
on_dead_results(quantize_p, drop_unused_copy)
mlir.register_lowering(quantize_p, _lower_quantize, cacheable=False)

dequantize_p.def_abstract_eval(
    lambda values, scales, *, dtype, **_: values.update(dtype=dtype, weak_type=False)
)
run_eagerly_through_jit(dequantize_p)
ad.primitive_jvps[dequantize_p] = _dequantize_jvp
ad.primitive_transposes[dequantize_p] = _dequantize_transpose
batching.primitive_batchers[dequantize_p] = _dequantize_batch
mlir.register_lowering(dequantize_p, _lower_dequantize)
