"""The one description of a product, which its primitive, its rules and its lowering all read.

    results = epilogue(tokens @ weight.T for each weight, *extras)

A plain, a quantized, a ragged and a fused product differ only in which parts they have.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax.extend import core

from mircuda_jax._core.groups import Groups
from mircuda_jax._core.operands import Operand
from mircuda_jax._core.tail import Domain, Tail
from mircuda_jax._options import Options
from mircuda_jax._recipes import Recipe


class Inputs(NamedTuple):
    """A product's arrays. A gated layer has two weights, which are alike in all but their values.

    `groups` divide the rows if the weight is a stack `[groups, N, K]`. If it is not, they divide
    the contraction, as in a weight gradient, and the result is `[groups, M, N]`. `extras` has an
    array, or `None`, for each of the epilogue's inputs. They keep their axes when operands merge.
    """

    tokens: Operand
    weights: tuple[Operand, ...]
    groups: Groups | None = None
    extras: tuple[Any, ...] = ()

    @property
    def operands(self) -> tuple[Operand, ...]:
        return self.tokens, *self.weights

    @property
    def weight(self) -> Operand:
        return self.weights[0]

    @property
    def is_decoded(self) -> bool:
        """Whether the weights are narrower than the tokens, and are widened as they are read.

        They have four bits, or the recipe is weight-only. They are never pending.
        """
        return self.weight.is_packed or (self.weight.is_quantized and self.tokens.format is None)

    @property
    def groups_divide_depth(self) -> bool:
        return self.groups is not None and not self.weight.batch

    @property
    def batch(self) -> tuple[int, ...]:
        """The result's leading axes."""
        if self.groups is None:
            return self.tokens.batch or self.weight.batch
        return (self.groups.count,) if self.groups_divide_depth else ()

    @property
    def domain(self) -> Domain:
        return Domain(self.batch, self.tokens.row_shape, self.weight.row_shape)

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.domain.shape

    @property
    def is_empty(self) -> bool:
        of_groups = (self.groups.rows, self.groups.count) if self.groups else ()
        return 0 in (*self.result_shape, self.tokens.depth, *of_groups)

    def with_operands(self, operands: Sequence[Operand]) -> Self:
        return self._replace(tokens=operands[0], weights=tuple(operands[1:]))

    def without_sources(self) -> Self:
        return self.with_operands([x.replace(source=None) for x in self.operands])

    def gathered(self) -> Self:
        return self.with_operands([x.gathered() for x in self.operands])

    def bare_products(self) -> list["Inputs"]:
        """One for each weight, with nothing for an epilogue."""
        return [Inputs(self.tokens, (weight,), self.groups) for weight in self.weights]

    def matrices(self, transposed_in_memory: Sequence[bool]) -> Self:
        """With each operand merged, and lying as it does in memory."""
        pairs = zip(self.operands, transposed_in_memory, strict=True)
        laid = (x if x.is_packed else x.laid(x.k_major != flip) for x, flip in pairs)
        return self.with_operands([x.merged() for x in laid])


@dataclasses.dataclass(frozen=True)
class Spec:
    """All of a product that is no array.

    Attributes:
        dtype: of the bare products.
        recipe: if there is one, every operand is quantized or pending, but for the tokens of one
            that is weight-only; if not, none is.
        sharding: the bare products', on a mesh with Explicit axes.
        activation: a layer's, as the user wrote it. The epilogue's steps run it; this derives it.
        is_unguarded: whether the results go without `safe_to_update`: a `scan` stacks each, on 16
            bytes, and nothing else reads it; or, on a mesh, none can meet an update.
    """

    dtype: np.dtype
    options: Options
    recipe: Recipe | None = None
    precision: Any = None
    sharding: jax.NamedSharding | None = None
    epilogue: Tail | None = None
    activation: core.ClosedJaxpr | None = dataclasses.field(default=None, repr=False)
    is_unguarded: bool = False

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def bare(self) -> Self:
        return self.replace(epilogue=None, activation=None)
