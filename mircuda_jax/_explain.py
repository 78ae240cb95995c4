"""Which kernel runs each product of a function, or why none does."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, overload

import jax
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from mircuda_jax import _compat, _plain_dot, _scaled_dot, _training
from mircuda_jax._device import cuda_device
from mircuda_jax._lowering import Request
from mircuda_jax._operands import split_axes
from mircuda_jax._problems import NoKernel
from mircuda_jax._recipes import RecipeLike, name_of


@dataclasses.dataclass(frozen=True)
class Product:
    """One matrix product of a program: `batch` times [m, k] by [k, n].

    Attributes:
        scope: the name stack, as text.
        source: `file:line` of the call.
        recipe: a preset's name, a `Recipe`, or `None` if nothing is quantized.
        kernel: the kernel that runs it, or `None` with a `reason`.
    """

    m: int
    n: int
    k: int
    batch: tuple[int, ...]
    scope: str
    source: str
    recipe: RecipeLike
    kernel: str | None
    reason: str | None


class Explanation(Sequence[Product]):
    """A function's products, in order. It prints as a table."""

    def __init__(self, products: Sequence[Product]) -> None:
        self._products = tuple(products)

    def __len__(self) -> int:
        return len(self._products)

    @overload
    def __getitem__(self, index: int) -> Product: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Product]: ...
    def __getitem__(self, index: int | slice) -> Product | Sequence[Product]:
        return self._products[index]

    def __repr__(self) -> str:
        rows = [("batch", "M", "N", "K", "recipe", "kernel", "scope", "source")]
        for p in self:
            batch = "x".join(map(str, p.batch)) or "-"
            recipe = p.recipe if isinstance(p.recipe, str) else "custom" if p.recipe else "-"
            kernel = p.kernel or f"XLA: {p.reason}"
            rows.append(
                (batch, str(p.m), str(p.n), str(p.k), recipe, kernel, p.scope or "-", p.source)
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Lists the products of `fn(*args, **kwargs)` and their kernels, without running anything.

    Arrays among the arguments may be `jax.ShapeDtypeStruct`s. Other arguments are passed as given.

    Example:
        >>> print(mx.explain(jax.grad(loss), params, batch))
    """
    leaves, tree = jax.tree.flatten((fn, args, kwargs))  # a Flax module's state is traced too
    traced = [
        i
        for i, x in enumerate(leaves)
        if isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
    ]

    def call(*arrays: jax.Array) -> list[jax.Array]:
        replaced = dict(zip(traced, arrays, strict=True))
        fn, args, kwargs = jax.tree.unflatten(
            tree, [replaced.get(i, leaf) for i, leaf in enumerate(leaves)]
        )
        return [x for x in jax.tree.leaves(fn(*args, **kwargs)) if isinstance(x, jax.Array)]

    jaxpr = jax.make_jaxpr(call)(*(leaves[i] for i in traced)).jaxpr
    return Explanation(list(_products(jaxpr, "", None)))


def _products(jaxpr: core.Jaxpr, outer_scope: str, caller: str | None) -> Iterator[Product]:
    """`caller` is the source line for a body that JAX traced once and reuses, such as our own."""
    for equation in jaxpr.eqns:
        primitive = equation.primitive
        scope = "/".join(filter(None, (outer_scope, str(equation.source_info.name_stack))))
        if primitive in (
            _plain_dot.plain_dot_p,
            _scaled_dot.scaled_dot_p,
            primitives.dot_general_p,
        ):
            if product := _product(equation, scope, caller or _compat.source_line(equation)):
                yield product
        elif primitive is _training.tangent_dot_p:
            yield from _products(
                _training.expand(equation), scope, caller or _compat.source_line(equation)
            )
        else:
            is_inlined = _compat.is_library_wrapper(equation)
            source = caller or (_compat.source_line(equation) if is_inlined else None)
            for inner in core.jaxprs_in_params(equation.params):
                yield from _products(inner, scope, source)


def _product(equation: core.JaxprEqn, scope: str, source: str) -> Product | None:
    *avals, result = _compat.types_of([*equation.invars, *equation.outvars])
    is_partitioned = _compat.spans_devices([*avals, result])
    if equation.primitive is _scaled_dot.scaled_dot_p:
        request = _scaled_dot.request(avals, **equation.params)
        a, b, recipe = request.a, request.b, name_of(equation.params["context"].recipe)
        verdict = _verdict(request, is_partitioned)
        return Product(a.rows, b.rows, a.depth, a.batch or b.batch, scope, source, recipe, *verdict)

    lhs, rhs = (aval.shape for aval in avals)
    left, right = split_axes(equation.params["dimension_numbers"], (len(lhs), len(rhs)))
    if not left.contracted:
        return None
    m, k = (math.prod(lhs[axis] for axis in group) for group in (left.free, left.contracted))
    n, batch = math.prod(rhs[axis] for axis in right.free), tuple(lhs[axis] for axis in left.batch)
    verdict = None, "it is JAX's own product, not one of mircuda_jax's"
    if equation.primitive is _plain_dot.plain_dot_p:
        verdict = _verdict(_plain_dot.request(avals, result, **equation.params), is_partitioned)
    return Product(m, n, k, batch, scope, source, None, *verdict)


def _verdict(request: Request, is_partitioned: bool) -> tuple[str | None, str | None]:
    """The kernel, or the reason for none."""
    if request.is_empty:
        return None, "it is empty"
    try:
        choice = request.choose(is_partitioned)
    except NoKernel as reason:
        return None, str(reason)
    if request.options.device is None and cuda_device() is None:
        return None, f"there is no CUDA device (an H100 would run {choice})"
    return str(choice), None
