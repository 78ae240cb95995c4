"""How a product is described to the user: by `explain`, and to `accelerate`'s `where`."""

import dataclasses
import math

from jax.extend import core

from mircuda_jax._core.operands import split_axes
from mircuda_jax._jax.avals import types_of
from mircuda_jax._models.programs import Site
from mircuda_jax._recipes import RecipeLike


@dataclasses.dataclass(frozen=True)
class Product:
    """One matrix product of a program: `batch` times [m, k] by [k, n].

    Attributes:
        scope: the name stack, as text.
        source: `file:line` of the call.
        recipe: a preset's name, a `Recipe`, or `None` if nothing is quantized.
        kernel: the kernel that runs it, or `None` with a `reason` why XLA does.
        reason: beside a kernel, why the rest of its layer is not fused into it.
        groups: how many groups a ragged product has, or else `None`.
        why_no_recipe: why `accelerate` did not give it the recipe, or else `None`.
        copies: each copy, conversion or widening of an array that our kernel needs, as text.
        fused: what went into its kernel and its operands' quantizers, as text; or `None`.
        why_not_fused: why `fuse` left the work after it to another kernel, or else `None`.
    """

    m: int
    n: int
    k: int
    batch: tuple[int, ...]
    scope: str
    source: str
    recipe: RecipeLike = None
    kernel: str | None = None
    reason: str | None = None
    groups: int | None = None
    why_no_recipe: str | None = None
    copies: tuple[str, ...] = ()
    fused: str | None = None
    why_not_fused: str | None = None


def dense_product(equation: core.JaxprEqn, site: Site) -> Product:
    """For an equation with `dot_general`'s operands and dimension numbers."""
    lhs, rhs = (aval.shape for aval in types_of(equation.invars[:2]))
    left, right = split_axes(equation.params["dimension_numbers"], (len(lhs), len(rhs)))
    m, k = (math.prod(lhs[axis] for axis in group) for group in (left.free, left.contracted))
    n, batch = math.prod(rhs[axis] for axis in right.free), tuple(lhs[axis] for axis in left.batch)
    return Product(m, n, k, batch, site.scope, site.source)


def ragged_product(equation: core.JaxprEqn, site: Site) -> Product:
    """For JAX's `ragged_dot_general`."""
    lhs, rhs, sizes = (aval.shape for aval in types_of(equation.invars))
    numbers = equation.params["ragged_dot_dimension_numbers"]
    left, right = split_axes(numbers.dot_dimension_numbers, (len(lhs), len(rhs)))
    m, k = (math.prod(lhs[axis] for axis in group) for group in (left.free, left.contracted))
    n = math.prod(rhs[axis] for axis in right.free if axis not in numbers.rhs_group_dimensions)
    batch = tuple(lhs[axis] for axis in left.batch)
    return Product(m, n, k, batch, site.scope, site.source, groups=sizes[-1])
