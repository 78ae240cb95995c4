"""Translates an activation into steps.

Nothing but the names of `steps.OPERATIONS` and the bits of numbers comes out, whatever goes in.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from mircuda_jax._core import steps as _steps
from mircuda_jax._core.steps import ROUNDINGS, Program, Step, Unfusable
from mircuda_jax._jax.avals import Aval, types_of

Activation = Callable[[jax.Array], Any]

# The primitives that only wrap a jaxpr, and the parameter that holds it.
_WRAPPERS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
}
_IDENTITIES = ("copy", "copy_p", "name", "pvary", "stop_gradient", "broadcast_in_dim")
_LOGIC = {"and": "min", "or": "max", "xor": "ne"}


def is_jaxs_own(activation: Activation | None) -> bool:
    """Whether it is a function of `jax.nn`: those hold no state, and mean the same in any type."""
    return getattr(jax.nn, getattr(activation, "__name__", ""), None) is activation


def trace(activation: Activation, like: Aval) -> core.ClosedJaxpr:
    """The activation of an f32 array; traced in bf16, its constants would be rounded."""
    wide = _trace(activation, like.update(dtype=np.dtype(np.float32)))
    if like.dtype not in ROUNDINGS or is_jaxs_own(activation):
        return wide
    if _ingredients(wide, like.dtype) != _ingredients(_trace(activation, like), like.dtype):
        raise Unfusable("the activation depends on its operand's type")  # by `finfo`, say
    return wide


def _ingredients(traced: core.ClosedJaxpr, dtype: np.dtype) -> set[str | bytes]:
    """An activation's operations other than roundings, and its constants as `dtype` holds them."""
    steps = _by_itself(traced)
    bits = np.array([step.operands[0] for step in steps if step.name == "constant"], np.uint32)
    with np.errstate(over="ignore"):
        constants = {x.tobytes() for x in bits.view(np.float32).astype(dtype)}
    return {*constants, *(step.name for step in steps)} - {"copy", *ROUNDINGS.values()}


def _trace(activation: Activation, like: Aval) -> core.ClosedJaxpr:
    aval = like.update(weak_type=False)
    try:
        # A new function each time, or JAX would reuse a trace whose closure has since changed.
        traced, result = jax.make_jaxpr(lambda x: activation(x), return_shape=True)(aval)
    except Exception as error:  # if the fault is not the tracing's, the unfused call repeats it
        name = type(error).__name__
        raise Unfusable(f"tracing the activation in {like.dtype} raised {name}") from None
    if getattr(result, "shape", None) != like.shape:
        raise Unfusable("the activation does not keep its operand's shape")
    return traced


def translate(traced: core.ClosedJaxpr, program: Program, operand: int) -> int:
    """Adds the activation of a value to a program."""
    if _by_itself(traced) == _steps_of_gelu():
        return _short_gelu(operand, program)
    return translate_all(traced, program, [operand])[0]


def _by_itself(traced: core.ClosedJaxpr) -> tuple[Step, ...]:
    program = Program()
    return program.ending_in(translate_all(traced, program, [_steps.PRODUCT])[0])


@functools.cache
def _steps_of_gelu() -> tuple[Step, ...]:
    return _by_itself(jax.make_jaxpr(jax.nn.gelu)(np.float32(0)))


def _short_gelu(x: int, program: Program) -> int:
    """`jax.nn.gelu` in six instructions. As JAX writes it, it takes eight."""

    def times_plus(value: int, factor: float, term: float) -> int:
        scaled = program.apply("mul", value, program.constant(factor))
        return program.apply("add", scaled, program.constant(term))

    scale = math.sqrt(2 / math.pi)
    slope = times_plus(program.apply("mul", x, x), 0.044715 * scale, scale)
    tanh = program.apply("tanh", program.apply("mul", x, slope))
    return program.apply("mul", x, times_plus(tanh, 0.5, 0.5))


def translate_all(body: Any, program: Program, inputs: Sequence[int]) -> list[int]:
    """Adds a jaxpr of several values to a program."""
    jaxpr, constants = getattr(body, "jaxpr", body), getattr(body, "consts", ())
    known = dict(zip(jaxpr.invars, inputs, strict=False))
    known.update(zip(jaxpr.constvars, (_constant(x, program) for x in constants), strict=True))

    def read(var: Any) -> int:
        return _constant(var.val, program) if isinstance(var, core.Literal) else known[var]

    for equation in jaxpr.eqns:
        operands = list(map(read, equation.invars))
        if parameter := _WRAPPERS.get(equation.primitive.name):
            results = translate_all(equation.params[parameter], program, operands)
        else:
            (result,) = types_of(equation.outvars[:1])
            value = apply_equation(equation, program, operands)
            is_computed = value not in operands and equation.primitive.name != "select_n"
            results = [program.rounded(value, result.dtype) if is_computed else value]
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _constant(value: Any, program: Program) -> int:
    if isinstance(value, jax.core.Tracer):
        raise Unfusable("the activation closes over a traced value")
    aval = jax.typeof(value)
    is_real = any(jnp.issubdtype(aval.dtype, kind) for kind in (jnp.floating, jnp.integer, bool))
    if not is_real or aval.size != 1:
        raise Unfusable("the activation closes over an array")
    return program.constant(value)


def is_step(equation: core.JaxprEqn) -> bool:
    try:
        apply_equation(equation, Program(), [0] * len(equation.invars))
    except Unfusable:
        return False
    return True


def apply_equation(equation: core.JaxprEqn, program: Program, operands: list[int]) -> int:
    """Adds an equation's steps. They round to its type only if it is a conversion.

    Values of other types than f32, bf16, f16 and bool are only ever constants or truth values.

    They may be moved and selected, as in `where(x > 0, 1, -1)`, but not computed with.
    """
    name, parameters = equation.primitive.name, equation.params
    unknown = Unfusable(f"the activation uses {name}, which is not one of the elementwise steps")
    if len(equation.outvars) != 1 or not operands or parameters.get("accuracy") is not None:
        raise unknown
    avals = types_of([equation.invars[0], *equation.outvars])
    if not all(isinstance(getattr(x, "dtype", None), np.dtype) for x in avals):
        raise unknown
    source, result = (x.dtype for x in avals)

    if name in _IDENTITIES:
        axes = list(parameters.get("broadcast_dimensions", ()))
        if axes != sorted(axes):
            raise unknown
        return operands[0]
    if name == "select_n" and source == np.bool_ and len(operands) == 3:
        return program.apply("select", *operands)
    if name == "convert_element_type":
        if source in (result, np.bool_) and not jnp.issubdtype(result, jnp.complexfloating):
            if source == np.bool_:
                program.masks.add(operands[0])
            return operands[0]
        if result == np.bool_:
            return program.apply("ne", operands[0], program.constant(0))
        if _is_float(result):
            return program.rounded(operands[0], result)
        raise Unfusable(f"the activation computes in {result}")
    if source == np.bool_ and name in _LOGIC:
        return program.apply(_LOGIC[name], *operands)
    if source == np.bool_ and name == "not":
        return program.apply("eq", operands[0], program.constant(0))

    value = _arithmetic(name, parameters, program, operands)
    if value is None:
        raise unknown
    for dtype in source, result:
        if not (_is_float(dtype) or dtype == result == np.bool_):
            raise Unfusable(f"the activation computes in {dtype}")
    return value


def _arithmetic(
    name: str, parameters: dict[str, Any], program: Program, operands: list[int]
) -> int | None:
    if name == "mul" and program.masks.intersection(operands):
        # XLA selects too, so that `x * (x > 0)` is zero, and not NaN, at minus infinity.
        mask, x = operands if operands[0] in program.masks else operands[::-1]
        return program.apply("select", mask, program.constant(0), x)
    if name == "add_any":
        return program.apply("add", *operands)
    if name in _steps.ARITHMETIC:
        return program.apply(name, *operands)
    if name in ("square", "integer_pow"):
        return _power(operands[0], parameters.get("y", 2), program)
    if name == "clamp":
        low, x, high = operands
        return program.apply("min", program.apply("max", x, low), high)
    if name == "round":
        is_away = parameters["rounding_method"] == lax.RoundingMethod.AWAY_FROM_ZERO
        return program.apply("round_away" if is_away else "round_to_even", *operands)
    return None


def _power(x: int, exponent: int, program: Program) -> int:
    if exponent < 0:
        return program.apply("div", program.constant(1), _power(x, -exponent, program))
    if exponent < 2:
        return x if exponent else program.constant(1)
    root = _power(x, exponent // 2, program)
    square = program.apply("mul", root, root)
    return program.apply("mul", square, x) if exponent % 2 else square


def _is_float(dtype: np.dtype) -> bool:
    return dtype == np.float32 or dtype in ROUNDINGS
