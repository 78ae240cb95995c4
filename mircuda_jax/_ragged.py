"""`ragged_dot`, and JAX's other forms of ragged product, brought to the two that we multiply."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.typing import ArrayLike, DTypeLike

from mircuda_jax import _options
from mircuda_jax._as_operands import agreed_recipe, as_operand
from mircuda_jax._core.groups import Groups
from mircuda_jax._core.operands import Axes, activation_format, arrange, merge_axes, weight_format
from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._decoded_dot import decoded_ragged_dot, find_decoding
from mircuda_jax._jax.avals import typed_sharding, types_of, with_auto_axes
from mircuda_jax._jax.equations import RAGGED, unknown_dot_parameters
from mircuda_jax._jax.tracing import Traced, bind, replay
from mircuda_jax._jax.versions import INLINE_EARLY
from mircuda_jax._options import Options
from mircuda_jax._primitives.plain_dot import plain_dot
from mircuda_jax._primitives.product import product
from mircuda_jax._products import Factor, keep_quantized, shared_keywords, stand_in, unwrapped
from mircuda_jax._quantized_array import QuantizedArray, dequantized
from mircuda_jax._quantized_dot import can_quantize
from mircuda_jax._recipes import Recipe, RecipeLike, as_recipe
from mircuda_jax._reshaped_array import as_matrix

_INT32 = np.iinfo(np.int32)


def ragged_dot(
    lhs: Factor,
    rhs: Factor,
    group_sizes: ArrayLike | Sequence[int],
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: Any = None,
    *,
    recipe: RecipeLike = None,
    **keywords: Any,
) -> jax.Array:
    """`lax.ragged_dot` on our kernels: each group of consecutive rows times its own matrix.

    Rows that no group has are zero in the result and in the gradient of `lhs`, whatever they held.

    Args:
        lhs: the tokens, `[M, K]`, sorted by group; an array or a `QuantizedArray`.
        rhs: the experts, `[G, K, N]`; an array or a `QuantizedArray`.
        group_sizes: `[G]` integers, which stay on the device and need no alignment. Negative ones
            count as 0, and groups are cut off at the last row.
        group_offset: an int, or an array of shape `()` or `(1,)`. `group_sizes` then lists all
            groups, and `rhs` holds a consecutive run of them from this one on.
        recipe: as for `dot`. Each group is quantized as it would be alone.

    Example:
        >>> y = mx.ragged_dot(x, experts, sizes, recipe="fp8")
    """
    keywords |= shared_keywords(precision, preferred_element_type, out_sharding)
    lhs, rhs, sizes = unwrapped(lhs), unwrapped(rhs), as_int32(group_sizes, "group_sizes")
    if group_offset is not None:
        group_offset = _checked_offset(group_offset, sizes, np.shape(rhs))
    return _run(tuple(keywords.items()), as_recipe(recipe), lhs, rhs, sizes, group_offset)


def as_int32(x: Any, name: str) -> Any:
    """An int32 array. Values outside its range become its limits, which mean the same."""
    is_on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x))
    x = jnp.asarray(x) if is_on_device else np.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, not {x.dtype}")
    if x.dtype.itemsize >= 4 and x.dtype != np.int32:
        least = max(_INT32.min, np.iinfo(x.dtype).min)
        x = x.clip(x.dtype.type(least), x.dtype.type(_INT32.max))
    return x.astype(np.int32)


def _checked_offset(offset: Any, sizes: Any, experts: Sequence[int]) -> Any:
    offset = as_int32(offset, "group_offset")
    if offset.shape not in ((), (1,)):
        raise TypeError(f"group_offset must have shape () or (1,), not {offset.shape}")
    if sizes.ndim != 1 or not experts or experts[0] > len(sizes):
        raise TypeError(
            f"with group_offset, group_sizes must list all groups, and rhs hold some of them; their"
            f" shapes are {sizes.shape} and {tuple(experts)}"
        )
    if not isinstance(offset, jax.Array) and not 0 <= offset.item() <= len(sizes) - experts[0]:
        raise ValueError(
            f"group_offset={offset.item()} puts the {experts[0]} groups of rhs outside the"
            f" {len(sizes)} of group_sizes"
        )
    return offset.reshape(())


@functools.partial(jax.jit, static_argnums=(0, 1), inline=INLINE_EARLY)
def _run(
    static: Any, recipe: Recipe | None, lhs: Any, rhs: Any, sizes: jax.Array, offset: Any
) -> jax.Array:
    keywords, skipped, options = dict(static), None, _options.current()
    if offset is not None:
        if sharding := typed_sharding(jax.typeof(sizes)):
            sizes = jax.reshard(sizes, sharding.update(spec=jax.P()))
        groups = Groups(sizes, None, lhs.shape[0]).of_experts(offset, rhs.shape[0])
        sizes, skipped = groups.sizes, groups.skipped
    inputs = stand_in(lhs), stand_in(rhs), sizes
    keywords["out_sharding"] = keywords["out_sharding"] or _inferred_sharding(*inputs[:2])
    traced = jax.make_jaxpr(functools.partial(lax.ragged_dot, **keywords))(*inputs)

    def other(equation: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
        if equation.primitive.name == RAGGED:
            return [replace_ragged_dot(equation, operands, recipe, options, skipped)]
        return keep_quantized(equation, operands)

    (result,) = replay(traced, list(map(Traced, (lhs, rhs, sizes))), plain_dot(options), other)
    return result.value


def _inferred_sharding(lhs: Any, rhs: Any) -> jax.NamedSharding | None:
    """On Explicit axes JAX infers none. Ours splits rows as `lhs` does, and columns as `rhs`."""
    left, right = (jax.typeof(x).sharding for x in (lhs, rhs))
    mesh = right.mesh if left.mesh.empty else left.mesh
    if not mesh.explicit_axes or (lhs.ndim, rhs.ndim) != (2, 3):
        return None
    rows, columns = left.spec.partitions[0], right.spec.partitions[2]
    is_taken = set(jax.tree.leaves(rows)) & set(jax.tree.leaves(columns))
    return jax.NamedSharding(mesh, jax.P(rows, None if is_taken else columns))


def replace_ragged_dot(
    equation: core.JaxprEqn,
    operands: Sequence[Any],
    recipe: Recipe | None,
    options: Options,
    skipped: jax.Array | None = None,
) -> jax.Array:
    """Evaluates one of JAX's `ragged_dot_general` equations with our products."""
    parameters, (result,) = dict(equation.params), types_of(equation.outvars)
    numbers = parameters.pop("ragged_dot_dimension_numbers")
    (ragged,), (contracted, batch) = numbers.lhs_ragged_dimensions, numbers.dot_dimension_numbers
    *pair, sizes = map(as_matrix, operands)
    if ragged in batch[0] or unknown_dot_parameters(parameters):
        if skipped is not None or recipe or any(isinstance(x, QuantizedArray) for x in pair):
            names = unknown_dot_parameters(parameters) or ["a ragged batch axis"]
            raise ValueError(f"{names[0]} cannot be combined with group_offset or quantization")
        return bind(equation, list(operands))[0]

    if not can_quantize(pair, result):
        pair, recipe = list(map(dequantized, pair)), None
    axes = [
        _axes(pair[0].ndim, batch[0], contracted[0]),
        _axes(pair[1].ndim, (*batch[1], *numbers.rhs_group_dimensions), contracted[1]),
    ]
    spec = Spec(result.dtype, options, recipe, parameters["precision"])
    multiply = functools.partial(multiply_ragged, spec=spec)

    def reshaped(lhs: Any, rhs: Any, sizes: jax.Array, skipped: Any) -> jax.Array:
        along = axes[0].contracted if ragged in contracted[0] else axes[0].free
        outer, inner = along[: along.index(ragged)], along[along.index(ragged) + 1 :]
        groups = Groups(as_int32(sizes, "group_sizes"), skipped, lhs.shape[ragged])
        if inner:
            groups = groups.repeated(math.prod(lhs.shape[axis] for axis in inner))
        if not (outer or batch[0]):
            return multiply((lhs, rhs), axes, groups).reshape(result.shape)
        pair = dequantized(lhs), dequantized(rhs)
        return _map_outer_axes(multiply, pair, axes, groups, len(outer)).reshape(result.shape)

    if all(len(x.free) == len(x.contracted) == 1 for x in axes) and not batch[0]:
        groups = Groups(as_int32(sizes, "group_sizes"), skipped, pair[0].shape[ragged])
        return multiply_ragged(pair, axes, groups, spec.replace(sharding=typed_sharding(result)))
    # Other forms are reshaped, which sharding types cannot follow.
    return with_auto_axes(reshaped, result, result.sharding.spec)(*pair, sizes, skipped)


def _axes(rank: int, batch: Sequence[int], contracted: Sequence[int]) -> Axes:
    free = tuple(axis for axis in range(rank) if axis not in (*batch, *contracted))
    return Axes(tuple(batch), free, tuple(contracted))


def multiply_ragged(
    pair: Sequence[Any], axes: Sequence[Axes], groups: Groups, spec: Spec
) -> jax.Array:
    if decoding := find_decoding(spec.recipe, pair, 1):
        if decoding.side == 1 and axes[1].batch:
            return decoded_ragged_dot(pair, axes, groups, spec.replace(recipe=decoding.recipe))
        pair, spec = list(map(dequantized, pair)), spec.replace(recipe=None)  # there is no expert
    if spec.recipe is None and not any(isinstance(x, QuantizedArray) for x in pair):
        a, b = (x.merged() for x in map(arrange, pair, axes))
        return product(Inputs(a, (b,), groups), spec)[0]
    a, b = (x.merged() for x in map(as_operand, pair, axes))
    recipe = agreed_recipe(spec.recipe, pair, (a, b))
    a = a.replace(format=a.format or activation_format(recipe))
    b = b.replace(format=b.format or (weight_format if b.batch else activation_format)(recipe))
    return product(Inputs(a, (b,), groups), spec.replace(recipe=recipe, precision=None))[0]


def _map_outer_axes(
    multiply: Callable[..., jax.Array],
    pair: Sequence[jax.Array],
    axes: Sequence[Axes],
    groups: Groups,
    outer: int,
) -> jax.Array:
    """Maps over the batch axes, and over the `outer` axes that come before the ragged one."""
    (left, right), along_rows = axes, len(axes[1].batch) > len(axes[0].batch)
    tokens = Axes((), (0,), (1,))
    if along_rows:
        lhs_groups = [left.batch, left.free[:outer], left.free[outer:], left.contracted]
        rhs_groups = [right.batch[:-1], right.batch[-1:], right.contracted, right.free]
        inner_axes = tokens, Axes((0,), (2,), (1,))
    else:
        lhs_groups, rhs_groups = (
            [x.batch, x.contracted[:outer], x.free, x.contracted[outer:]] for x in axes
        )
        inner_axes = tokens, tokens
    lhs, rhs = merge_axes(pair[0], lhs_groups), merge_axes(pair[1], rhs_groups)
    sizes = groups.sizes
    sizes = sizes.reshape(*lhs.shape[:2], sizes.shape[-1]) if sizes.ndim > 1 else sizes
    mapped = 0 if sizes.ndim > 1 else None

    def one(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array) -> jax.Array:
        return multiply((lhs, rhs), inner_axes, Groups(sizes, None, groups.rows))

    over_outer = jax.vmap(one, (0, None if along_rows else 0, mapped))
    y = jax.vmap(over_outer, (0, 0, mapped))(lhs, rhs, sizes)
    return y if along_rows else y.sum(1, dtype=y.dtype).swapaxes(0, 1)
