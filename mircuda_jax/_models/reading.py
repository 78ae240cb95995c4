"""Evaluates one equation that has a quantized operand, and widens as little of it as it can."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from mircuda_jax import _options
from mircuda_jax._experts.layer import MATRICES, Layer
from mircuda_jax._experts.moe import run_layer
from mircuda_jax._experts.primitives import forward_p as moe_p
from mircuda_jax._jax.avals import typed_sharding, types_of, with_auto_axes
from mircuda_jax._jax.equations import DENSE, RAGGED, only_retypes, unknown_dot_parameters
from mircuda_jax._jax.tracing import Traced
from mircuda_jax._lookups import has_rows, take_rows
from mircuda_jax._models import views
from mircuda_jax._placement import targets_of_leaves
from mircuda_jax._primitives.plain_dot import plain_dot_p
from mircuda_jax._primitives.product import product_p
from mircuda_jax._quantized_array import QuantizedArray, is_quantized
from mircuda_jax._quantized_dot import any_dot, can_quantize
from mircuda_jax._ragged import multiply_ragged, replace_ragged_dot
from mircuda_jax._reshaped_array import (
    ReshapedArray,
    is_read_in_place,
    opened,
    reshape,
    stack_rank,
    viewed,
)

DEQUANTIZED = "mircuda_dequantized for "  # how the name of a widened weight begins, for `explain`


def widened(x: Any, use: str) -> Any:
    return _named(lax.stop_gradient(x).dequantize(), use) if is_quantized(x) else x


def _named(wide: jax.Array, use: str) -> jax.Array:
    return checkpoint_name(wide, DEQUANTIZED + use)


def bind(equation: core.JaxprEqn, operands: Sequence[Any], **changes: Any) -> list[Any]:
    keywords = equation.primitive.get_bind_params({**equation.params, **changes})
    results = equation.primitive.bind(*operands, **keywords)
    return list(results) if equation.primitive.multiple_results else [results]


def read_quantized(equation: core.JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    """The results, of which those that only view a quantized operand are quantized too."""
    name = equation.primitive.name
    if name == "optimization_barrier":
        return list(lax.optimization_barrier(tuple(operands)))
    if name in views.CUTS:
        results = [_cut(equation, i, *operands) for i in range(len(equation.outvars))]
    elif name == DENSE or equation.primitive is plain_dot_p:
        results = [_dense(equation, operands)]
    elif name == RAGGED:
        results = [_ragged(equation, operands)]
    elif equation.primitive is product_p:
        results = [_our_product(equation, operands)]
    elif equation.primitive is moe_p and not equation.params["keeps"]:
        results = [_our_experts(equation, operands)]
    elif name == "gather":
        results = [_gather(equation, *operands)]
    else:
        results = [_view(equation, *operands) if len(operands) == 1 else None]
    if any(x is None for x in results):
        return bind(equation, [widened(x, name) for x in operands])
    return results


def _view(equation: core.JaxprEqn, array: QuantizedArray) -> QuantizedArray | None:
    if equation.primitive.name in views.UNCHANGING:
        return array
    if views.is_cast(equation):
        return array.astype(equation.params["new_dtype"])
    if only_retypes(equation.primitive):
        return jax.tree.map(lambda leaf: bind(equation, [leaf])[0], array)
    if equation.primitive.name == "reshard":

        def place(leaf: jax.Array, target: Any) -> jax.Array:
            spec = jax.P(*target.spec, *[None] * (leaf.ndim - len(target.spec)))
            return bind(equation, [leaf], dst_sharding=target.update(spec=spec))[0]

        return jax.tree.map(place, array, targets_of_leaves(equation.params["dst_sharding"], array))
    matrix, axes = opened(array)
    new = views.moved(axes, equation)
    return None if new is None else viewed(matrix, new)


def _dense(equation: core.JaxprEqn, pair: Sequence[Any]) -> jax.Array | None:
    parameters, (result,) = dict(equation.params), types_of(equation.outvars)
    options = parameters.pop("options", None) or _options.current()
    (contracted, _), _ = numbers = parameters["dimension_numbers"]
    if not (contracted and can_quantize(pair, result)) or unknown_dot_parameters(parameters):
        return None
    if not all(is_read_in_place(pair, i, numbers) for i in (0, 1)):
        return None
    # The blocks of a first operand with no recipe say whether it is the weight, as in `dot`.
    is_marked = not is_quantized(pair[1]) and (pair[0].recipe or None in pair[0].block)
    side = 0 if is_marked else 1
    lhs, rhs = Traced(pair[0], 1 - side), Traced(pair[1], side)
    return any_dot(None, options)(lhs, rhs, parameters, result)


def _ragged(equation: core.JaxprEqn, operands: Sequence[Any]) -> jax.Array | None:
    parameters, (result,) = dict(equation.params), types_of(equation.outvars)
    numbers = parameters.pop("ragged_dot_dimension_numbers")
    (contracted, _), (batch, _) = numbers.dot_dimension_numbers
    is_simple = operands[0].ndim == 2 and len(contracted) == 1 and not batch
    if not (is_simple and can_quantize(operands[:2], result)) or unknown_dot_parameters(parameters):
        return None
    if any(isinstance(x, ReshapedArray) for x in operands):
        return None
    return replace_ragged_dot(equation, operands, None, _options.current())


def _our_product(equation: core.JaxprEqn, operands: Sequence[Any]) -> jax.Array | None:
    """A bare product that was traced with plain operands."""
    inputs, spec = equation.params["tree"].unflatten(operands), equation.params["spec"]
    if any(x.is_quantized or x.source for x in inputs.operands) or inputs.groups_divide_depth:
        return None
    pair, axes = [x.values for x in inputs.operands], list(map(views.axes_of, inputs.operands))
    if inputs.groups:
        is_matrix = not any(isinstance(x, ReshapedArray) for x in pair)
        return multiply_ragged(pair, axes, inputs.groups, spec) if is_matrix else None
    left, right = axes
    if len(left.batch) != len(right.batch):
        return None
    numbers = (left.contracted, right.contracted), (left.batch, right.batch)
    parameters = {"dimension_numbers": numbers, "precision": spec.precision}
    dot = any_dot(spec.recipe, spec.options)
    return dot(Traced(pair[0], 0), Traced(pair[1], 1), parameters, equation.outvars[0].aval)


def _our_experts(equation: core.JaxprEqn, operands: Sequence[Any]) -> jax.Array | None:
    layer, settings = equation.params["tree"].unflatten(operands).layer, equation.params["settings"]
    given = {name: x for name in MATRICES if (x := layer.matrix(name))}
    if any(x.is_quantized for x in given.values()):
        return None
    others = layer._replace(**dict.fromkeys(MATRICES))
    others = Layer(*(widened(x, "moe") for x in others))
    matrices = {name: x.values.mT if x.k_major else x.values for name, x in given.items()}
    with _options.override(**vars(settings.options)):
        return run_layer(others._replace(**matrices), None, settings.gating, settings.recipes[-1])


def _in_front(array: QuantizedArray, axis: int) -> tuple[QuantizedArray, int] | None:
    """A view in which an axis leads the leaves too, and its place there, if it stacks matrices."""
    if axis < stack_rank(array):
        return array, axis
    matrix, axes = opened(array)
    front = viewed(matrix, (axes[axis], *axes[:axis], *axes[axis + 1 :]))
    return (front, 0) if stack_rank(front) else None


def as_stack(array: QuantizedArray) -> QuantizedArray | None:
    """The same array, if a loop can take the entries of its first axis from its leaves."""
    found = _in_front(array, 0)
    return found[0] if found else None


def _slice(x: jax.Array, axis: int, cut: views.Cut, start: Any) -> jax.Array:
    if cut.start is None:
        return lax.dynamic_slice_in_dim(x, start, cut.size, axis, allow_negative_indices=False)
    return lax.slice_in_dim(x, start, start + (cut.size - 1) * cut.step + 1, cut.step, axis)


def _cut_stack(array: QuantizedArray, cut: views.Cut, start: Any) -> QuantizedArray | None:
    if not (found := _in_front(array, cut.axis)):
        return None
    stack, place = found
    matrix, axes = opened(jax.tree.map(lambda leaf: _slice(leaf, place, cut, start), stack))
    others = (*axes[:place], *axes[place + 1 :])
    return viewed(matrix, (*others[: cut.axis], axes[place], *others[cut.axis :]))


def _cut_axis(x: Any, cut: views.Cut, start: Any) -> Any:
    if not is_quantized(x):
        return _slice(x, cut.axis, cut, start)
    if (part := _cut_stack(x, cut, start)) is not None:
        return part
    # One of the matrices that `quantize_params` found side by side, such as q, k and v.
    if (shape := cut.parts(x.shape)) and (parts := reshape(x, shape)) is not None:
        index = start // cut.size
        if (part := _cut_stack(parts, views.Cut(cut.axis, index, 1), index)) is not None:
            return reshape(part, shape[: cut.axis] + shape[cut.axis + 1 :])
    if not has_rows(x, cut.axis) or jax.sharding.get_abstract_mesh().explicit_axes:
        return _slice(widened(x, "a slice"), cut.axis, cut, start)
    first = jnp.clip(jnp.asarray(start).astype(np.int32), 0, x.shape[cut.axis] - cut.size)
    rows = first + cut.step * jnp.arange(cut.size, dtype=np.int32)
    wide = take_rows(lax.stop_gradient(x), cut.axis, rows)
    return wide if cut.size == 1 else _named(wide, "a slice")


def _cut(equation: core.JaxprEqn, result: int, x: Any, *starts: Any) -> Any:
    if (cuts := views.cuts_of(equation, result)) is None:
        return None
    for cut in cuts:
        x = _cut_axis(x, cut, starts[cut.axis] if starts else cut.start)
    (like,) = types_of(equation.outvars[result : result + 1])
    return reshape(x, like.shape) if is_quantized(x) else x.reshape(like.shape)


def _gather(equation: core.JaxprEqn, table: QuantizedArray, indices: Any) -> Any:
    """Widens the rows that are asked for, and lets the gather itself put them in their places."""
    numbers, sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    (like,), cut = (
        types_of(equation.outvars),
        [i for i, x in enumerate(sizes) if x != table.shape[i]],
    )
    if len(cut) != 1 or sizes[cut[0]] != 1 or cut[0] not in numbers.start_index_map:
        return None
    axis, place = cut[0], numbers.start_index_map.index(cut[0])
    if numbers.operand_batching_dims or not like.size or not has_rows(table, axis):
        return None

    fills = equation.params["mode"] is lax.GatherScatterMode.FILL_OR_DROP
    is_in_order = numbers.offset_dims == tuple(range(np.ndim(indices) - 1, like.ndim))
    if axis == 0 and stack_rank(table) and is_in_order and not (fills or typed_sharding(like)):
        chosen = jnp.asarray(indices)[..., place].ravel()  # whole matrices, which stay quantized
        return reshape(
            jax.tree.map(lambda x: jnp.take(x, chosen, 0, mode="clip"), table), like.shape
        )

    def look_up(table: QuantizedArray, indices: jax.Array) -> jax.Array:
        indices = indices.astype(np.int32)
        wanted = indices[..., place]
        rows = jnp.clip(wanted, 0, table.shape[axis] - 1)
        places = jnp.arange(rows.size, dtype=np.int32).reshape(rows.shape)
        if fills:
            places = jnp.where(rows == wanted, places, -1)
        wide = take_rows(lax.stop_gradient(table), axis, rows.ravel())
        operands = wide, indices.at[..., place].set(places)
        return bind(equation, operands, indices_are_sorted=False, unique_indices=False)[0]

    rows = with_auto_axes(look_up, like, like.sharding.spec)(table, jnp.asarray(indices))
    return _named(rows, "a gather of matrices") if axis < stack_rank(table) else rows
