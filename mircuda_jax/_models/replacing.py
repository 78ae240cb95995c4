"""Evaluates one of JAX's products as `accelerate` chose to, and marks it for `explain`."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from mircuda_jax._jax import updates
from mircuda_jax._jax.avals import types_of
from mircuda_jax._jax.equations import RAGGED, mark
from mircuda_jax._jax.tracing import Traced
from mircuda_jax._models.choices import Choice
from mircuda_jax._models.roles import Role
from mircuda_jax._options import Options
from mircuda_jax._quantized_dot import any_dot
from mircuda_jax._ragged import replace_ragged_dot


@dataclasses.dataclass(frozen=True)
class Known:
    """An array in a replay. A convert has a `source`, and a transpose a `permutation` too."""

    array: Any
    source: "Known | None" = None
    permutation: Sequence[int] | None = None
    in_f32: Any = None  # a product's result before it was rounded, if a convert will want that


def replace_product(
    equation: core.JaxprEqn, operands: list[Known], choice: Choice, options: Options
) -> Known:
    marks = {"xla": choice.why_xla, "plain": choice.why_no_recipe, "copy": choice.copy}
    arrays = [operand.array for operand in operands]
    with contextlib.ExitStack() as scopes:
        for kind in filter(marks.get, marks):
            scopes.enter_context(mark(kind, str(marks[kind])))
        if choice.why_xla:
            return Known(equation.primitive.bind(*arrays, **equation.params))
        if equation.primitive.name == RAGGED:
            return Known(replace_ragged_dot(equation, arrays, choice.recipe, options))
        if not (choice.recipe or options.batch_invariant):
            scopes.enter_context(jax.named_scope(updates.MARK))
        return _dense(equation, operands, choice, options)


def _dense(equation: core.JaxprEqn, pair: list[Known], choice: Choice, options: Options) -> Known:
    (*types, result), parameters = types_of([*equation.invars, *equation.outvars]), equation.params
    arrays, weight = [], choice.weight_side
    for side, operand in enumerate(pair):
        uncast = choice.uncast and (side == weight or not choice.recipe)
        array, numbers = _as_stored(operand, side, parameters, uncast)
        arrays.append(array)
        parameters = {**parameters, "dimension_numbers": numbers}
    has_weight = choice.roles.count(Role.WEIGHT) == 1
    if choice.recipe and choice.recipe.is_decoded:  # without a weight it would do nothing
        has_weight = choice.roles[weight] is not Role.ACTIVATION
    dot = any_dot(choice.recipe, options, has_weight)
    given = result.update(dtype=jnp.dtype(jnp.float32)) if choice.in_f32 else result

    def ours(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        typed = {**parameters, "preferred_element_type": given.dtype}
        return dot(Traced(lhs, 1 - weight), Traced(rhs, weight), typed, given)

    def xlas(*arrays: jax.Array) -> jax.Array:
        written = (x.astype(type.dtype) for x, type in zip(arrays, types, strict=True))
        with mark("xla", "XLA converts an operand of this derivative inside its own kernel"):
            return equation.primitive.bind(*written, **parameters).astype(given.dtype)

    if not choice.in_f32:
        return Known(ours(*arrays))
    # Its gradients multiply f32 by 16 bits, for which we would convert an operand.
    y = _with_derivatives_of(xlas, ours)(*arrays)
    return Known(y) if y.dtype == result.dtype else Known(y.astype(result.dtype), in_f32=y)


def _as_stored(operand: Known, side: int, parameters: Any, uncast: bool) -> tuple[Any, Any]:
    """An operand before its transposes, and the dimension numbers for that.

    The lowering could read `w` for `w.T` too, but the gradient would be a transposed copy.
    """
    numbers = [list(pair) for pair in parameters["dimension_numbers"]]
    while operand.source and (operand.permutation or uncast):
        if order := operand.permutation:
            taken = [axis for pair in numbers for axis in pair[side]]
            free = [source for axis, source in enumerate(order) if axis not in taken]
            if free != sorted(free):  # the result's axes would change places
                break
            for pair in numbers:
                pair[side] = tuple(order[axis] for axis in pair[side])
        else:
            uncast = False
        operand = operand.source
    return operand.array, tuple(map(tuple, numbers))


def _with_derivatives_of(other: Callable[..., Any], product: Callable[..., Any]) -> Any:
    """`product`, with the derivatives of an `other` that equals it."""

    def rule(pair: Any, tangents: Any) -> Any:
        terms = (tangents[0], pair[1]), (pair[0], tangents[1])
        first, *rest = (other(*x) for x in terms if SymbolicZero not in map(type, x))
        return product(*pair), sum(rest, first)

    function = jax.custom_jvp(product)
    function.defjvp(rule, symbolic_zeros=True)
    return function
