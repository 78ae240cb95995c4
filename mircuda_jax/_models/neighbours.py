"""Whether our kernel for a product would make the program slower, given what lies around it.

XLA folds converts, scales, slices and transposes into its own GEMMs, and sums and activations after
them. Around a custom call each of those is a pass over memory.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax

from mircuda_jax._jax.equations import DENSE, unknown_dot_parameters
from mircuda_jax._jax.tracing import swaps_result
from mircuda_jax._models.flow import ALIASES, CONVERT, Program, Value, downstream

_PRESETS = lax.DotAlgorithmPreset
# The types that our plain kernels are as fast as XLA's in, and the algorithm that they are.
_ALGORITHMS = {"bfloat16": _PRESETS.BF16_BF16_F32, "float16": _PRESETS.F16_F16_F32}
FLOATS = {*_ALGORITHMS, "float32"}

_ELEMENTWISE = {
    *(CONVERT, "add", "add_any", "sub", "mul", "div", "neg", "max", "min", "clamp", "select_n"),
    *("abs", "sign", "round", "square", "integer_pow", "pow", "sqrt", "rsqrt", "exp", "log"),
    *("tanh", "logistic", "erf", "sin", "cos", "reduce_precision"),
}
_MOVES = {"slice", "dynamic_slice", "split", "concatenate", "stack", "pad", "broadcast_in_dim"}
_LOOP_CUTS = ("scan", "dynamic_slice")
_PASSES = {*_ELEMENTWISE, "reduce_sum", "reduce_max", "gt", "ge", "lt", "le"}


def is_fast(parameters: dict[str, Any]) -> bool:
    """Whether a product asks for no more than one pass of the tensor cores gives."""
    precision = parameters["precision"]
    if parameters.get("reduction_order") is not None:
        return False
    if isinstance(precision, tuple):
        return lax.Precision.HIGHEST not in precision
    return precision in (None, _PRESETS.DEFAULT, _PRESETS.TF32_TF32_F32, *_ALGORITHMS.values())


def long_attention(program: Program) -> set[Value]:
    """The products of `jax.nn.dot_product_attention` whose scores dwarf their other arrays.

    We copy those, but XLA transposes the scores of grouped heads, and widens their gradient.
    """

    def is_long(product: Value) -> bool:
        p, type = product.product, product.inputs[0].aval.dtype
        if product.parameters["precision"] != _ALGORITHMS.get(type.name, "none"):
            return False
        is_known = all(isinstance(size, int) for size in (p.m, p.n, p.k))
        return bool(p.batch) and is_known and p.k >= 64 and min(p.m, p.n) >= 8 * p.k

    found = downstream(filter(is_long, program.all(DENSE)), lambda x: not x.multiplies)
    return {x for x in found if x.operation == DENSE}


def uncast(operand: Value) -> Value | None:
    """The floats that an operand was converted from, if the rewrite can read those instead."""
    last = operand.origin({"transpose"})[-1]
    if last.operation != CONVERT or last.parameters["sharding"] is not None:
        return None
    return last.inputs[0] if last.inputs[0].aval.dtype.name in FLOATS else None


def is_widened(product: Value) -> bool:
    """Whether this is an f32 product of 16-bit values, which a 16-bit kernel gives exactly."""
    types = {(uncast(x) or x).aval.dtype.name for x in product.inputs}
    is_f32 = all(x.aval.dtype == jnp.float32 for x in (product, *product.inputs))
    is_narrow = len(types) == 1 and types <= set(_ALGORITHMS)
    return is_f32 and is_narrow and product.parameters["precision"] is None


def gives_f32(product: Value) -> bool:
    """Whether the result is f32, or is only converted to f32 and stored, which a kernel can do."""
    return (_widened(product) or product).aval.dtype == jnp.float32


def _widened(product: Value) -> Value | None:
    if [x.operation for x in product.readers] != [CONVERT]:
        return None
    (wide,) = product.readers
    is_stored = not any(x.operation in _PASSES for x in _readers(wide))
    is_plain = wide.aval.dtype == jnp.float32 and not wide.parameters["sharding"]
    return wide if is_stored and is_plain else None


def why_xla(product: Value, weight_side: int) -> str | None:
    """Why XLA does a dense product with no recipe better than we would, if it does."""
    p = product.product
    if not all(isinstance(size, int) for size in (p.m, p.n, p.k)):
        return "its shape is symbolic"
    if p.batch:
        return "it has a batch axis, and XLA reads those wherever they lie"
    (left, right), result, (m, n) = (0, 1), _widened(product) or product, (p.m, p.n)
    is_transposed = [x.operation for x in product.readers] == ["transpose"]
    if is_transposed and swaps_result(product.equation, product.readers[0].equation):
        (left, right), result, (m, n) = (1, 0), product.readers[0], (p.n, p.m)
    if min(n, p.k) < 64:
        return "it is thin"
    through = {"transpose", CONVERT} if is_widened(product) else {"transpose"}
    sources = [x.origin(through)[-1] for x in product.inputs]
    if reason := _why_not_these_types(product, *(x.aval.dtype.name for x in sources)):
        return reason
    if n % 16 or p.k % 16 or (m % 16 and not _lies(product, left, k_major=True)):
        return "its rows are not multiples of 32 bytes"

    # The rule that keeps an f32 result's derivatives XLA's hides a stack from our lowering.
    cut = None if gives_f32(product) else cut_from_stack(sources[right])
    # With few tokens only the weight's bytes count, and XLA copies the weight that a loop cuts.
    has_few_tokens = 4 * m <= p.k if cut in _LOOP_CUTS else 64 * m <= p.k and n * p.k >= 2**22
    is_decoding = has_few_tokens and product.axes[left].free  # `vmap` may make many of a vector
    for side in (right,) if is_decoding else (left, right):
        if not (_lies(product, side, k_major=True) or _lies(product, side, k_major=False)):
            return "XLA transposes an operand inside its own kernel"
        operation = folded_before(sources[side], is_weight=side == weight_side)
        if operation and not (cut and side == right):
            return f"XLA does an operand's {operation} inside its own kernel"
    if is_decoding:
        return "XLA reads so large a weight faster" if n * p.k > 2**26 and not cut else None
    operation = _folded_after(result)
    return operation and f"XLA does the {operation} after it inside its own kernel"


def _why_not_these_types(product: Value, left: str, right: str) -> str | None:
    if left != right or product.aval.dtype.name not in (left, "float32"):
        return "XLA converts its operands or its result inside its own kernel"
    if left not in _ALGORITHMS:
        return f"XLA is faster in {left}"
    precision = product.parameters["precision"]
    is_plain = isinstance(precision, tuple) or precision in (None, _ALGORITHMS[left])
    if not is_plain or unknown_dot_parameters(product.parameters):
        return "it asks for an algorithm of XLA's"
    return None


def _lies(product: Value, side: int, k_major: bool) -> bool:
    """Whether an operand is a matrix in memory, before any transposes that made it."""
    operand, groups = product.inputs[side], product.axes[side].groups(k_major)
    axes = [axis for group in groups for axis in group if operand.aval.shape[axis] != 1]
    for transpose in operand.origin({"transpose", CONVERT})[:-1]:
        order = transpose.parameters.get("permutation", range(operand.aval.ndim))
        axes = [order[axis] for axis in axes]
    return axes == sorted(axes)


def cut_from_stack(weight: Value) -> str | None:
    """The operation that makes a weight, if it takes a layer of a stack, which we read in place."""
    cut = weight.origin(ALIASES)[-1]
    if cut.operation not in ("slice", *_LOOP_CUTS) or not cut.inputs[0].aval:
        return None
    layer = cut.inputs[0].aval.shape[1:]
    return cut.operation if len(layer) > 1 and cut.aval.shape in (layer, (1, *layer)) else None


def _readers(value: Value) -> list[Value]:
    found = downstream([value], lambda x: x.operation in ALIASES)
    return [x for x in found if x is not value and x.operation not in ALIASES]


def _whole_inputs(value: Value) -> set[Value]:
    """The inputs of an elementwise operation that are not broadcast."""
    sources = [x.origin(ALIASES)[-1] for x in value.inputs if x.aval.shape == value.aval.shape]
    return {x for x in sources if not _is_broadcast(x)}


def _is_broadcast(value: Value) -> bool:
    if value.operation != "broadcast_in_dim":
        return False
    return math.prod(value.aval.shape) != math.prod(value.inputs[0].aval.shape)


def folded_before(operand: Value, is_weight: bool) -> str | None:
    """The operation that makes an operand, if XLA would do it while it reads for the product."""
    value = operand.origin(ALIASES)[-1]
    name = "convert" if value.operation == CONVERT else value.operation
    if value.operation in (*_MOVES, "transpose"):
        return name
    if value.operation not in _ELEMENTWISE:
        return None
    # A norm, a softmax or a GELU reads its input twice. XLA gives those a pass of their own.
    chain = [] if is_weight else [value]
    for step in chain:
        for x in _whole_inputs(step):
            if sum(reader.operation in _PASSES for reader in _readers(x)) > 1:
                return None
            if x.operation in _ELEMENTWISE:
                chain.append(x)
    return name


def _folded_after(result: Value) -> str | None:
    """The operation on a result that XLA would do before storing it, unless a pass follows."""
    value, name = result, None
    while len(readers := _readers(value)) == 1:
        (value,) = readers
        if value.operation != "transpose" and value.operation not in _ELEMENTWISE:
            return None if value.operation in _PASSES else name
        name = name or ("convert" if value.operation == CONVERT else value.operation)
        if len(_whole_inputs(value)) > 1:  # a residual is folded, and a gate is not
            return "add" if value.operation in ("add", "add_any", "sub") else None
    return None if any(x.operation in _PASSES for x in readers) else name
