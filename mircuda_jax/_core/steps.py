"""Steps: the small language in which a tail tells its kernel what to compute.

A program is a list of steps over f32 values, with 0 and 1 for false and true. The inputs are the
first values, and each step makes the next one.
ffi/kernels/epilogue/steps.cuh has a device function for each name here.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

PRODUCT, UP, BIAS, RESIDUAL = INPUTS = range(4)  # of a layer

# A kernel repeats the steps for each of a thread's 128 accumulators, which takes time to compile.
MOST_STEPS = 96
MOST_INSTRUCTIONS = 192


class Unfusable(Exception):
    """Says why a layer runs as a product and then XLA's own operations."""


class Operation(NamedTuple):
    function: Callable[..., jax.Array]
    instructions: int = 1  # roughly


def _rounded_to(dtype: Any) -> Callable[[jax.Array], jax.Array]:
    return lambda x: x.astype(dtype)


# Those that have the name and meaning of a primitive of JAX's.
ARITHMETIC = {
    name: Operation(getattr(lax, name), instructions)
    for instructions, names in {
        1: "add sub mul neg abs max min floor ceil eq ne lt le gt ge is_finite",
        4: "div sign sqrt rsqrt exp exp2",
        12: "tanh logistic expm1 log1p erfc",
        24: "log erf atan sinh cosh",
        64: "pow sin cos",
    }.items()
    for name in names.split()
}

OPERATIONS = {
    **ARITHMETIC,
    "copy": Operation(lambda x: x, 0),
    "select": Operation(lambda which, if_false, if_true: jnp.where(which != 0, if_true, if_false)),
    "round_to_even": Operation(jnp.rint),
    "round_away": Operation(lax.round, 4),
    "round_to_bf16": Operation(_rounded_to(jnp.bfloat16), 2),
    "round_to_f16": Operation(_rounded_to(np.float16), 2),
}

ROUNDINGS = {np.dtype(jnp.bfloat16): "round_to_bf16", np.dtype(np.float16): "round_to_f16"}


@dataclasses.dataclass(frozen=True)
class Step:
    """An operation on earlier values; or `constant`, whose one operand is its bits."""

    name: str
    operands: tuple[int, ...]

    def __str__(self) -> str:
        return ".".join([self.name, *map(str, self.operands)])


class Program:
    """Collects the steps that follow so many `inputs`, among which a tail's two products count.

    `apply` and `constant` return the number of a value.
    """

    def __init__(self, inputs: int = len(INPUTS)) -> None:
        self._inputs = inputs
        self._values: dict[Step, int] = {}
        self.masks: set[int] = set()  # truth values that are used as numbers

    def apply(self, name: str, *operands: int) -> int:
        return self._values.setdefault(Step(name, operands), self._inputs + len(self._values))

    def constant(self, value: Any) -> int:
        with np.errstate(over="ignore"):
            return self.apply(
                "constant", np.asarray(value).astype(np.float32).view(np.uint32).item()
            )

    def rounded(self, value: int, dtype: np.dtype) -> int:
        """To a 16-bit type, unless it just was. Any other type leaves it as it is."""
        is_due = dtype in ROUNDINGS and self.unrounded(value, dtype) == value
        return self.apply(ROUNDINGS[dtype], value) if is_due else value

    def unrounded(self, value: int, dtype: np.dtype) -> int:
        """What a value was before, if its last step rounds it to this type."""
        step = self.steps[value - self._inputs] if value >= self._inputs else None
        return step.operands[0] if step and step.name == ROUNDINGS.get(dtype) else value

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(self._values)

    def ending_in(self, result: int) -> tuple[Step, ...]:
        steps = self.steps
        is_last = steps and self._values[steps[-1]] == result
        return steps if is_last else (*steps, Step("copy", (result,)))


def instructions(steps: Sequence[Step]) -> int:
    return sum(OPERATIONS[step.name].instructions for step in steps if step.name != "constant")
