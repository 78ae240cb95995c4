"""Puts the products of an unmodified function on our kernels, and decides which to quantize."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from mircuda_jax import _options
from mircuda_jax._core.operands import split_axes
from mircuda_jax._jax.avals import Aval, types_of
from mircuda_jax._jax.equations import RAGGED
from mircuda_jax._jax.tracing import Dot, Traced, split_leaves
from mircuda_jax._models.listing import (
    VOCABULARY,
    Product,
    dense_product,
    ragged_product,
    suits_a_recipe,
)
from mircuda_jax._models.programs import Site
from mircuda_jax._models.rewriting import Replacement, Rewriter
from mircuda_jax._models.stateful import Call, Wrapper, is_node, keeping_updates
from mircuda_jax._options import Options
from mircuda_jax._quantized_dot import any_dot
from mircuda_jax._ragged import replace_ragged_dot
from mircuda_jax._recipes import Recipe, RecipeLike, as_recipe

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Where = Callable[[Product], bool]

# Any other algorithm asks for more precision than one pass of the tensor cores gives.
_FAST_ALGORITHMS = (
    lax.DotAlgorithmPreset.DEFAULT,
    lax.DotAlgorithmPreset.BF16_BF16_F32,
    lax.DotAlgorithmPreset.F16_F16_F32,
    lax.DotAlgorithmPreset.TF32_TF32_F32,
)


def accelerate(
    fn: Callable[Parameters, Result], *, recipe: RecipeLike = None, where: Where | None = None
) -> Callable[Parameters, Result]:
    """Returns `fn` with every `dot_general` and `ragged_dot` inside it on our kernels.

    Accelerate the loss, then differentiate, then `jit`. `fn` is traced on every call, so like a
    function under `jit` it cannot branch on the values that it computes. Updates reach the Flax NNX
    objects that are its arguments, or that it is bound to.

    Args:
        recipe: how to quantize; see `dot`. It never touches a product with a batch dimension or
            with `HIGHEST` precision.
        where: says which of the other products get the recipe. By default they are those whose K
            and N are at least 128, and whose N is under 32000.

    Example:
        >>> step = jax.jit(jax.grad(mx.accelerate(loss, recipe="fp8")))
    """
    if not callable(fn):
        raise TypeError(f"accelerate needs a function, not {fn!r}")
    if where is not None and not callable(where):
        raise TypeError(f"where must be a function of a product, or None, not {where!r}")
    chosen = as_recipe(recipe)
    rewriter = _shared_rewriter if where is None else functools.cache(_rewriter_for(where))

    def run(call: Call) -> Any:
        rewritten = functools.partial(rewriter(chosen, _options.current()).call, site=Site())
        return keeping_updates(rewritten, _with_jax_arrays(call))

    return Wrapper(fn, run)


def _with_jax_arrays(call: Call) -> Call:
    """NumPy would multiply two of its own arrays by itself, and no trace would see the product."""

    def is_factor(x: Any) -> bool:
        return isinstance(x, np.ndarray) and x.ndim > 0 and jnp.issubdtype(x.dtype, jnp.floating)

    parts, rebuild = split_leaves(call, lambda x: is_node(x) or is_factor(x))
    if all(map(is_node, parts)):
        return call
    with jax.ensure_compile_time_eval():
        return rebuild([x if is_node(x) else jnp.asarray(x) for x in parts])


def _rewriter_for(where: Where | None) -> Callable[[Recipe | None, Options], Rewriter]:
    return lambda recipe, options: Rewriter(functools.partial(_choose, recipe, where, options))


_shared_rewriter = functools.cache(_rewriter_for(None))


def _choose(
    recipe: Recipe | None,
    where: Where | None,
    options: Options,
    equation: core.JaxprEqn,
    site: Site,
    derived: list[bool],
) -> Replacement:
    if equation.primitive.name == RAGGED:
        product = ragged_product(equation, site)
        is_eligible = recipe and not product.batch and _may_quantize(equation)
        chosen = recipe if is_eligible and (where or _by_size)(product) else None
        return Replacement(lambda xs, *_: replace_ragged_dot(equation, xs, chosen, options))

    ranks = [aval.ndim for aval in types_of(equation.invars)]
    left, right = split_axes(equation.params["dimension_numbers"], ranks)
    # `vmap` of `w @ x` puts the tokens last, and the next layer's product then looks like `x @ w`.
    weight_is_first = "vmap(" in site.scope and derived == [False, True]

    def is_wanted(product: Product) -> bool:
        if where is not None:
            return bool(where(product))
        return _by_size(product) and not (weight_is_first and product.m >= VOCABULARY)

    is_eligible = recipe and bool(left.contracted) and not left.batch and _may_quantize(equation)
    if not (is_eligible and is_wanted(dense_product(equation, site))):
        return _dense(any_dot(None, options), may_swap=True)
    if not right.free:
        # A lone vector is a token. As the first operand, it becomes more rows under `vmap`.
        return _dense(any_dot(recipe, options, has_weight=False), tokens_come_last=True)
    is_x_at_w = max(left.free, default=-1) < min(left.contracted) and (
        max(right.contracted) < min(right.free)
    )
    has_weight = is_x_at_w and not weight_is_first
    return _dense(any_dot(recipe, options, has_weight), may_swap=not has_weight)


def _dense(dot: Dot, may_swap: bool = False, tokens_come_last: bool = False) -> Replacement:
    def run(operands: list[Any], parameters: dict[str, Any], result: Aval) -> jax.Array:
        lhs, rhs = operands
        return dot(Traced(lhs, int(tokens_come_last)), Traced(rhs, 0), parameters, result)

    return Replacement(run, may_swap)


def _by_size(product: Product) -> bool:
    return suits_a_recipe(product.n, product.k)


def _may_quantize(equation: core.JaxprEqn) -> bool:
    """Not if the user asked for precision, or has already narrowed an operand to 8 bits."""
    precision = equation.params["precision"]
    if isinstance(precision, tuple):
        is_fast = lax.Precision.HIGHEST not in precision
    else:
        is_fast = precision is None or precision in _FAST_ALGORITHMS
    types = [aval.dtype for aval in types_of([*equation.invars[:2], *equation.outvars])]
    return is_fast and all(jnp.issubdtype(t, jnp.floating) and t.itemsize in (2, 4) for t in types)
