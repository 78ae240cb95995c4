"""Routes each product, as it is lowered, to our kernels or to XLA."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.interpreters import mlir

from mircuda_jax._core.operands import Operand, result_shape
from mircuda_jax._cuda import dense as _cuda
from mircuda_jax._cuda.in_place import append_stacks, find_stack, use_stacks
from mircuda_jax._cuda.problems import Choice, NoKernel, choose
from mircuda_jax._jax.avals import mesh_of
from mircuda_jax._jax.lowering import (
    constrained_to_types,
    is_exported,
    is_partitioned,
    lower_retyped,
    lowering_platforms,
)
from mircuda_jax._options import Options
from mircuda_jax._sharding.partitioning import (
    by_platform,
    is_unreduced,
    lower_as_unreduced,
    obstacle,
)
from mircuda_jax._xla import dense as _reference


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

    def choose(self, obstacle: str | None = None) -> Choice:
        """Raises `NoKernel` if the product goes to XLA, as it does if there is an `obstacle`."""
        if reason := self.obstacle or obstacle:
            raise NoKernel(reason)
        return choose(self.a, self.b, self.dtype, self.precision, self.options)


def lower_by_platform(
    context: mlir.LoweringRuleContext,
    values: Sequence[Any],
    on_cuda: Callable[..., Any],
    elsewhere: Callable[..., Any],
) -> Any:
    """Lowers whichever function suits the platform. Neither has to follow sharding types."""
    platforms = lowering_platforms(context)
    function = by_platform(platforms, on_cuda, elsewhere)

    def flat(*arrays: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(function(*arrays))

    if not mesh_of([*context.avals_in, *context.avals_out]).explicit_axes:
        if len(platforms) > 1:  # in `shard_map`, only XLA's branch would be typed as varying
            return lower_retyped(context, values, flat)
        return mlir.lower_fun(flat)(context, *values)
    results = lower_retyped(context, values, flat)
    if is_unreduced(context.avals_out):
        return lower_as_unreduced(context, *results)
    return constrained_to_types(context, results)


def partitioning_obstacle(context: mlir.LoweringRuleContext) -> str | None:
    """Why this operation cannot be split over the program's devices, if it has several."""
    if not is_partitioned(context):
        return None
    return obstacle([*context.avals_in, *context.avals_out], is_exported(context))


def choose_or_report(context: mlir.LoweringRuleContext, request: Request) -> Any:
    """The kernel for the whole product, or `None` if the product goes to XLA on every platform."""
    is_for_cuda = "cuda" in lowering_platforms(context)
    if request.is_empty or not (is_for_cuda or is_partitioned(context)):
        return None
    try:
        return request.choose(partitioning_obstacle(context))
    except NoKernel as reason:
        if is_for_cuda:
            _report_fallback(request, reason)
        return None


def device_product(request: Request, a: Operand, b: Operand, on_cuda: bool) -> jax.Array:
    """One device's part of a product that has a kernel, with a plan for its own sizes."""
    if on_cuda:
        choice = choose(a, b, request.dtype, request.precision, request.options)
        return _cuda.product(a, b, request.dtype, choice, request.options)
    if a.format is not None:
        return _reference.product(a, b, request.dtype, lax.Precision.HIGHEST)
    numbers = _reference.dimension_numbers(a, b)
    return lax.dot_general(a.values, b.values, numbers, request.precision, request.dtype)


def lower_on_one_device(
    context: mlir.LoweringRuleContext,
    values: Sequence[Any],
    request: Request,
    choice: Choice,
    to_operands: Callable[..., Sequence[Operand]],
    through_xla: Callable[..., jax.Array],
) -> Any:
    """Lowers a product whose inputs `to_operands` flattens, `b`'s arrays being the last of them."""
    (result,) = context.avals_out
    count, stack = len(values), None
    if request.b_is_a_reshape:
        of_b = values[-len(jax.tree.leaves(request.b)) :]
        stack = find_stack(request.b, of_b, context.avals_in[-1], choice)
    context, values = append_stacks(context, values, [stack])

    def on_cuda(*arrays: jax.Array) -> jax.Array:
        a, b = to_operands(*arrays[:count])
        (b,), (index,) = use_stacks([b], [stack], arrays[count:])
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
