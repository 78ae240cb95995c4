"""What makes the hidden values of the pre-activations, as steps, with its derivative."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mircuda_jax._core import activations, steps
from mircuda_jax._core.steps import Program, Step, Unfusable
from mircuda_jax._core.tail import FIRST_INPUT, Domain, Input, Store, Tail
from mircuda_jax._xla.tail import tail_in_xla

_MOST_OTHER_STEPS = 4  # biases, routing weights and their products


class Function(NamedTuple):
    """Steps that follow so many `inputs`, and the values that are its results."""

    inputs: int
    steps: tuple[Step, ...]
    results: tuple[int, ...]

    def add_to(self, program: Program, operands: Sequence[int]) -> list[int]:
        values = list(operands)
        for step in self.steps:
            is_constant = step.name == "constant"
            own = step.operands if is_constant else [values[x] for x in step.operands]
            values.append(program.apply(step.name, *own))
        return [values[x] for x in self.results]

    def in_xla(self, *arrays: jax.Array) -> list[jax.Array]:
        program = Program(FIRST_INPUT + self.inputs)
        results = self.add_to(program, range(FIRST_INPUT, FIRST_INPUT + self.inputs))
        stores = tuple(Store(value, np.dtype(np.float32)) for value in results)
        tail = Tail((Input("tile"),) * self.inputs, program.steps, stores)
        return tail_in_xla(tail, Domain((), arrays[0].shape, ()), (), arrays)


@dataclasses.dataclass(frozen=True)
class Gating:
    """The pre-activations are the gate's and the up product's, or the second alone.

    Attributes:
        forward: from the pre-activations to `h`.
        backward: from those and `h`'s gradient, to `h` and their gradients.
    """

    forward: Function
    backward: Function

    def __call__(self, *before: jax.Array) -> jax.Array:
        """In XLA, and with the derivative that the user's function has."""
        return _in_xla(self, *before)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _in_xla(gating: Gating, *before: jax.Array) -> jax.Array:
    return gating.forward.in_xla(*before)[0]


@_in_xla.defjvp
def _in_xla_jvp(gating: Gating, before: Any, changes: Any) -> Any:
    h, *slopes = gating.backward.in_xla(*before, jnp.ones_like(before[0]))
    return h, sum(slope * change for slope, change in zip(slopes, changes, strict=True))


def as_function(activation: Any, gating: Any, is_gated: bool) -> Callable[..., jax.Array]:
    """From the pre-activations to `h`, as the user wrote it."""
    activation = activation or (lambda x: x)
    return gating or ((lambda gate, up: activation(gate) * up) if is_gated else activation)


def translated(activation: Any, gating: Any, is_gated: bool, width: int) -> Gating:
    """Raises `Unfusable` if there are no steps for it. Only JAX's own are known to be stateless."""
    is_stateless = gating is None and activations.is_jaxs_own(activation)
    return (_remembered if is_stateless else _translated)(activation, gating, is_gated, width)


def _translated(activation: Any, gating: Any, is_gated: bool, width: int) -> Gating:
    function, count = as_function(activation, gating, is_gated), 2 if is_gated else 1

    def with_gradients(*arrays: jax.Array) -> list[jax.Array]:
        h, pull_back = jax.vjp(function, *arrays[:-1])
        return [h, *pull_back(arrays[-1].astype(h.dtype))]

    return Gating(_steps_of(function, count, width), _steps_of(with_gradients, count + 1, width))


_remembered = functools.cache(_translated)


def _steps_of(function: Callable[..., Any], inputs: int, width: int) -> Function:
    like = jax.ShapeDtypeStruct((2, width), np.float32)
    try:
        # A new function each time, or JAX would reuse a trace whose closure has since changed.
        traced = jax.make_jaxpr(lambda *xs: function(*xs))(*[like] * inputs)
    except Exception as error:  # if the fault is not the tracing's, the unfused call repeats it
        raise Unfusable(f"tracing the gating raised {type(error).__name__}") from None
    if any(x.shape != like.shape for x in traced.out_avals):
        raise Unfusable("the gating does not keep its operands' shape")
    program = Program(inputs)
    results = activations.translate_all(traced, program, range(inputs))
    is_long = len(program.steps) + _MOST_OTHER_STEPS > steps.MOST_STEPS
    if is_long or steps.instructions(program.steps) > steps.MOST_INSTRUCTIONS:
        raise Unfusable("the gating is too long")
    return Function(inputs, program.steps, tuple(results))
