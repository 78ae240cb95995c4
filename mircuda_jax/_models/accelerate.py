"""Puts the products of an unmodified function on our kernels, and decides which to quantize."""

import functools
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mircuda_jax import _options
from mircuda_jax._fusion.primitive import call_fused
from mircuda_jax._jax.tracing import split_leaves
from mircuda_jax._models.arguments import Arguments, holds_quantized, positions_of
from mircuda_jax._models.choices import Chooser, Plan, Settings
from mircuda_jax._models.flow import Program
from mircuda_jax._models.listing import Product
from mircuda_jax._models.programs import Site
from mircuda_jax._models.rewriting import Rewriter
from mircuda_jax._models.serving import call_with_quantized
from mircuda_jax._models.stateful import Call, Wrapper, is_node, keeping_updates
from mircuda_jax._options import Options
from mircuda_jax._recipes import Recipe, RecipeLike, as_recipe

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


@functools.cache
def _shared_rewriter(recipe: Recipe | None, options: Options) -> Rewriter:
    return Rewriter(Settings(recipe, None, options))


def accelerate(
    fn: Callable[Parameters, Result],
    *,
    recipe: RecipeLike | EllipsisType = ...,
    where: Callable[[Product], bool] | None = None,
    weights: int | Sequence[int] | None = None,
) -> Callable[Parameters, Result]:
    """Returns `fn` with its matrix products on our kernels, wherever that makes nothing slower.

    Accelerate the loss, then differentiate, then `jit`. `fn` is traced on every call, so like a
    function under `jit` it cannot branch on the values that it computes. Updates reach the Flax NNX
    objects that are its arguments, or that it is bound to. Wherever `fn` expects a plain weight
    among those, it may be given a `QuantizedArray`; see `quantize_params`.

    Args:
        recipe: how to quantize, if at all; see `dot`. By default it goes to each product of
            activations and a weight at least 128 wide and deep, but not to a router or a head.
        where: says which products get the recipe instead. It is not asked about those with
            `HIGHEST` precision, nor about those with a batch axis and no weight.
        weights: the position of the argument that holds the weights, or a tuple of them. By
            default they are inferred.

    Example:
        >>> step = jax.jit(jax.grad(mx.accelerate(loss, recipe="fp8")))
    """
    if not callable(fn):
        raise TypeError(f"accelerate needs a function, not {fn!r}")
    if where is not None and not callable(where):
        raise TypeError(f"where must be a function of a product, or None, not {where!r}")
    if where is not None and recipe is ...:  # `recipe=None` may be one setting among several
        raise ValueError('where picks the products that get a recipe: add one, as in recipe="fp8"')
    chosen, positions = as_recipe(None if recipe is ... else recipe), positions_of(weights)
    own_rewriter = functools.cache(lambda options: Rewriter(Settings(chosen, where, options)))

    def run(call: Call, count: int) -> Any:
        options = _options.current()
        rewriter = own_rewriter(options) if where else _shared_rewriter(chosen, options)
        arguments = Arguments(_with_jax_arrays(call), count, positions)

        def planner(program: Program, arrays: Sequence[Any]) -> Plan:
            chooser = Chooser(program, arguments.roles(arrays), rewriter.settings)
            arguments.check_weights(program, arrays, chooser.roles)
            return chooser.plan

        def transform(function: Callable[..., Any]) -> Any:
            if holds_quantized(call):
                function = functools.partial(call_with_quantized, function)
            return call_fused(lambda: rewriter.call(function, Site(), planner), takes_back=False)

        return keeping_updates(transform, arguments.call)

    return functools.update_wrapper(Wrapper(Call.of(fn, (), {}), run), fn, updated=())


def _with_jax_arrays(call: Call) -> Call:
    """NumPy would multiply two of its own arrays by itself, and no trace would see the product."""

    def is_factor(x: Any) -> bool:
        return isinstance(x, np.ndarray) and x.ndim > 0 and jnp.issubdtype(x.dtype, jnp.floating)

    parts, rebuild = split_leaves(call, lambda x: is_node(x) or is_factor(x))
    if all(map(is_node, parts)):
        return call
    with jax.ensure_compile_time_eval():
        return rebuild([x if is_node(x) else jnp.asarray(x) for x in parts])
