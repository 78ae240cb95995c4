"""The one description of a layer of experts, which its passes, rules and lowering all read."""

import dataclasses
import math
from typing import Any, NamedTuple, Self

import numpy as np

from mircuda_jax._core.operands import Axes, Operand, tokens_format
from mircuda_jax._core.product import Spec
from mircuda_jax._experts.gating import Gating
from mircuda_jax._options import Options
from mircuda_jax._recipes import Recipe

MATRICES = "gate", "up", "down"
OF_TOKENS = "x", "experts", "weights"
STACK = Axes(batch=(0,), free=(2,), contracted=(1,))  # of matrices as the user gives them


class Layer(NamedTuple):
    """A layer's arrays; or their gradients, with `None` for each that has none.

    Each matrix is an `Operand` with a batch of experts, which is plain or stored quantized.
    `experts` are int32, and count from the first of that batch.
    """

    x: Any = None
    experts: Any = None
    weights: Any = None
    gate: Any = None
    up: Any = None
    down: Any = None
    b_gate: Any = None
    b_up: Any = None
    b_down: Any = None

    @property
    def first(self) -> tuple[str, ...]:
        """The names of the matrices that multiply the tokens."""
        return ("up",) if self.gate is None else ("gate", "up")

    @property
    def expert_count(self) -> int:
        return self.down.shape[0]

    @property
    def hidden_shape(self) -> tuple[int, int]:
        return math.prod(self.experts.shape), self.down.depth

    def matrix(self, name: str) -> Operand:
        return getattr(self, name)

    def bias(self, name: str) -> Any:
        return getattr(self, f"b_{name}")

    def only(self, names: Any) -> "Layer":
        return Layer(**{name: getattr(self, name) for name in names})

    def with_flat_tokens(self) -> Self:
        tokens, arrays = math.prod(self.x.shape[:-1]), self.only(OF_TOKENS)._asdict()
        return self._replace(
            **{name: arrays[name].reshape(tokens, arrays[name].shape[-1]) for name in OF_TOKENS}
        )


@dataclasses.dataclass(frozen=True)
class Settings:
    """All of a layer that is no array. `recipes` has one, or `None`, for each of `MATRICES`."""

    gating: Gating
    recipes: tuple[Recipe | None, ...]
    precision: Any
    options: Options

    def recipe(self, name: str) -> Recipe | None:
        return self.recipes[MATRICES.index(name)]

    def spec(self, dtype: Any, recipe: Recipe | None = None) -> Spec:
        precision = None if tokens_format(recipe) else self.precision
        return Spec(np.dtype(dtype), self.options, recipe, precision)
