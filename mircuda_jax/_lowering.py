"""Routes each product, as it is lowered, to our kernels or to XLA."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import mlir

from mircuda_jax import _compat, _cuda
from mircuda_jax._operands import Operand, result_shape
from mircuda_jax._options import Options
from mircuda_jax._problems import Choice, NoKernel, choose


class FallbackError(ValueError):
    """A product lowered for CUDA would go to XLA, under `options(fallback="error")`."""


class FallbackWarning(UserWarning):
    """A product lowered for CUDA went to XLA, under `options(fallback="warn")`."""


@dataclasses.dataclass(frozen=True)
class Request:
    """A product as its primitive states it. The operands hold shapes and types, not data."""

    a: Operand
    b: Operand
    dtype: np.dtype
    precision: Any
    options: Options
    obstacle: str | None = None  # anything else that rules our kernels out
    b_is_a_reshape: bool = True  # of the primitive's operand, with no axes reordered

    @property
    def is_empty(self) -> bool:
        return 0 in (*result_shape(self.a, self.b), self.a.depth)

    def choose(self, is_partitioned: bool) -> Choice:
        """Raises `NoKernel` if the product goes to XLA."""
        if self.obstacle:
            raise NoKernel(self.obstacle)
        if is_partitioned:
            raise NoKernel("the program is partitioned over devices outside shard_map")
        return choose(self.a, self.b, self.dtype, self.precision, self.options)


def lower_by_platform(
    context: mlir.LoweringRuleContext,
    values: Sequence[Any],
    on_cuda: Callable[..., Any],
    elsewhere: Callable[..., Any],
) -> Any:
    """Lowers whichever function suits the platform, or both for an export to several."""
    platforms = _compat.lowering_platforms(context)

    def function(*arrays: jax.Array) -> Any:
        if "cuda" not in platforms:
            return elsewhere(*arrays)
        if len(platforms) == 1:
            return on_cuda(*arrays)
        return lax.platform_dependent(*arrays, cuda=on_cuda, default=elsewhere)

    return mlir.lower_fun(lambda *arrays: jax.tree.leaves(function(*arrays)))(context, *values)


def lower_product(
    context: mlir.LoweringRuleContext,
    values: Sequence[Any],
    request: Request,
    to_operands: Callable[..., tuple[Operand, Operand]],
    through_xla: Callable[..., jax.Array],
    through_xla_on_cuda: Callable[..., jax.Array] | None = None,
) -> Any:
    """Lowers a product whose inputs `to_operands` flattens, `b`'s arrays being the last of them."""
    (result,) = context.avals_out
    count = len(values)
    choice = None
    if "cuda" in _compat.lowering_platforms(context) and not request.is_empty:
        try:
            choice = request.choose(_compat.is_partitioned(context))
        except NoKernel as reason:
            _report_fallback(request, reason)
    if choice is None:
        return lower_by_platform(context, values, through_xla_on_cuda or through_xla, through_xla)

    stack = _find_stack(context, values, request, choice)
    if stack is not None:
        values = [*values, *stack.values]
        context = context.replace(avals_in=[*context.avals_in, *stack.avals])

    def on_cuda(*arrays: jax.Array) -> jax.Array:
        a, b = to_operands(*arrays[:count])
        index = None
        if stack is not None:
            b = jax.tree.unflatten(jax.tree.structure(b), arrays[count : count + stack.leaves])
            index = arrays[-1] if stack.start is None else jnp.int32(stack.start)
        y = _cuda.product(a, b, request.dtype, choice, request.options, index)
        return y.reshape(result.shape)

    return lower_by_platform(context, values, on_cuda, lambda *arrays: through_xla(*arrays[:count]))


def _report_fallback(request: Request, reason: NoKernel) -> None:
    a, b = request.a, request.b
    message = (
        f"mircuda_jax: the {a.rows}x{b.rows}x{a.depth} product of {a.values.dtype} and"
        f" {b.values.dtype} goes to XLA: {reason}"
    )
    if request.options.fallback == "error":
        raise FallbackError(message) from None
    if request.options.fallback == "warn":
        warnings.warn(message, FallbackWarning, stacklevel=2)


def memory_order(value: Any) -> tuple[int, ...]:
    """A value's axes from major to minor, looking through a transpose so that none is copied."""
    transpose = _compat.producer(value, "stablehlo.transpose")
    if transpose is None:
        return tuple(range(len(value.type.shape)))
    permutation = _compat.integers(transpose, "permutation")
    return tuple(permutation.index(axis) for axis in memory_order(transpose.operands[0]))


def is_transpose(matrices: Any) -> bool:
    """Whether a value's last two axes lie swapped in memory."""
    order = memory_order(matrices)
    return order[-1] == len(order) - 2


@dataclasses.dataclass(frozen=True)
class _Stack:
    """The stacks that `b`'s `leaves` arrays were sliced from, then the index unless `start` is."""

    values: list[Any]
    avals: list[_compat.Aval]
    leaves: int
    start: int | None


def _find_stack(
    context: mlir.LoweringRuleContext, values: Sequence[Any], request: Request, choice: Choice
) -> _Stack | None:
    """Finds whether `b` is `stack[i]`, which XLA would copy out before a custom call."""
    matrices = jax.tree.leaves(request.b)
    if request.b.batch or not request.b_is_a_reshape or not _cuda.reads_in_place(request.b, choice):
        return None
    stacks, avals, starts = [], [], []
    like = context.avals_in[-1]
    for value, matrix in zip(values[-len(matrices) :], matrices, strict=True):
        while reshape := _compat.producer(value, "stablehlo.reshape"):
            value = reshape.operands[0]
        if cut := _compat.producer(value, "stablehlo.dynamic_slice"):
            starts.append(cut.operands[1])
        elif cut := _compat.producer(value, "stablehlo.slice"):
            starts.append(_compat.integers(cut, "start_indices")[0])
        else:
            return None
        shape = tuple(cut.operands[0].type.shape)
        if shape[1:] != matrix.shape or tuple(value.type.shape) != (1, *matrix.shape):
            return None
        stacks.append(cut.operands[0])
        avals.append(_compat.reshaped(like, shape, matrix.dtype))
    start = starts[0]
    if any(type(other) is not type(start) or other != start for other in starts):
        return None
    if isinstance(start, int):
        return _Stack(stacks, avals, len(stacks), start)
    if str(start.type) != "tensor<i32>":
        return None
    return _Stack(
        [*stacks, start],
        [*avals, _compat.reshaped(like, (), np.dtype(np.int32))],
        len(stacks),
        None,
    )
