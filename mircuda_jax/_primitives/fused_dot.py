"""The primitive for fused layers: one or two products of the same tokens, and a tail after them.

Its results are the layer's and, if it `keeps` them, the bare products. A derivative keeps them: it
is the products' ordinary tangents, taken through the derivative of the user's own activation.
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching

from mircuda_jax._core import steps as _steps
from mircuda_jax._core.operands import Operand
from mircuda_jax._core.steps import Step, Unfusable
from mircuda_jax._jax.equations import (
    on_dead_results,
    run_eagerly_through_jit,
    treat_as_dot_in_remat,
)
from mircuda_jax._jax.transforms import is_live, mapped_in_front, mapped_size, zero_tangent
from mircuda_jax._primitives.bare_products import Parameters, TracedProduct, multiply, product_type
from mircuda_jax._primitives.fused_tangents import differentiate

fused_dot_p = core.Primitive("mircuda_fused_dot")
fused_dot_p.multiple_results = True


class Layer(NamedTuple):
    """The operands. Tokens with no format are `[..., K]`, and go to `plain_dot_p`.

    `bias` is `[N]`, and `residual` has the products' shape.
    """

    tokens: Operand
    weights: tuple[Operand, ...]
    bias: Any
    residual: Any


@dataclasses.dataclass(frozen=True)
class Tail:
    """What follows the products: as steps to run, and as a jaxpr to differentiate.

    The jaxpr takes the shape that the user saw, before which `vmap` has put the axes `mapped`.
    """

    steps: tuple[Step, ...] = dataclasses.field(repr=False)
    dtype: np.dtype
    activation: core.ClosedJaxpr | None = dataclasses.field(default=None, repr=False)
    mapped: tuple[int, ...] = ()


def fused_dot(layer: Layer, product: Parameters, tail: Tail, keeps: bool) -> Sequence[jax.Array]:
    leaves, tree = jax.tree.flatten(layer)
    return fused_dot_p.bind(*leaves, tree=tree, product=product, tail=tail, keeps=keeps)


def unfused_scope(reason: object) -> Any:
    """A context that marks a layer's products, in profiles and for `explain`."""
    return jax.named_scope(f"unfused[{reason}]")


def split_scope(scope: str) -> tuple[str, str | None]:
    """A name stack without the mark of `unfused_scope`, and its reason if it had one."""
    mark = re.search(r"/?unfused\[(.*?)\]", scope)
    return (scope.replace(mark[0], "").lstrip("/"), mark[1]) if mark else (scope, None)


def finish(products: Sequence[jax.Array], layer: Layer, tail: Tail) -> jax.Array:
    """The tail in XLA, at any shape. Derivatives of this would miss the activation's own rules."""
    first, up = (*products, None)[:2]
    return _steps.evaluate(tail.steps, first, up, layer.bias, layer.residual).astype(tail.dtype)


def unfused(*leaves: Any, tree: Any, product: Parameters, tail: Tail, keeps: bool) -> list[Any]:
    """The primitive's results from the products' own primitives, for a lowering."""
    layer = tree.unflatten(leaves)
    products = [multiply(layer.tokens, weight, product) for weight in layer.weights]
    return [finish(products, layer, tail), *(products if keeps else ())]


def _as_written(products: Sequence[Any], bias: Any, residual: Any, tail: Tail) -> jax.Array:
    """The tail with the user's own activation."""

    def activated(products: Sequence[jax.Array], bias: Any) -> jax.Array:
        y, *up = (x.astype(np.float32) for x in products)
        if bias is not None:
            y += jnp.expand_dims(bias.astype(np.float32), range(y.ndim - 1))
        if tail.activation is not None:
            function = core.jaxpr_as_fun(tail.activation)
            for _ in tail.mapped:
                function = jax.vmap(function)
            (z,) = function(y.reshape(tail.mapped + tail.activation.in_avals[0].shape))
            y = z.reshape(y.shape).astype(np.float32)
        return (y * up[0] if up else y).astype(tail.dtype)

    # The backward pass starts again from the products, and so keeps no f32 array of their size.
    y = jax.checkpoint(activated, prevent_cse=False)(products, bias)
    return y if residual is None else y + residual.astype(tail.dtype)


def _result_types(*avals: Any, tree: Any, product: Parameters, tail: Tail, keeps: bool) -> Any:
    layer = tree.unflatten(avals)
    bare = product_type(layer.tokens, layer.weights[0], product)
    return [bare.update(dtype=tail.dtype, weak_type=False), *[bare] * len(layer.weights) * keeps]


def _jvp(
    leaves: Any, changes: Any, *, tree: Any, product: Parameters, tail: Tail, keeps: bool
) -> Any:
    layer, change = tree.unflatten(leaves), tree.unflatten(changes)
    (tokens, *weights), tangents = differentiate(
        (layer.tokens, *layer.weights), (change.tokens, *change.weights), product
    )
    layer = layer._replace(tokens=tokens, weights=tuple(weights))
    y, *products = fused_dot(layer, product, tail, keeps=True)

    inputs = [*products, layer.bias, layer.residual]
    live = {i: t for i, t in enumerate([*tangents, change.bias, change.residual]) if is_live(t)}

    def of_live(chosen: dict[int, jax.Array]) -> jax.Array:
        *products, bias, residual = (chosen.get(i, x) for i, x in enumerate(inputs))
        return _as_written(products, bias, residual, tail)

    _, dy = jax.jvp(of_live, [{i: inputs[i] for i in live}], [live])
    if not keeps:
        return [y], [dy]
    zero = zero_tangent(products[0])
    return [y, *products], [dy, *(zero if t is None else t for t in tangents)]


def _transpose(cotangents: Any, *leaves: Any, **parameters: Any) -> Any:
    """For a layer that is linear, applied to tangents as in a user's `custom_jvp` rule."""
    zeros = {
        i: ad.zeros_like_aval(x.aval) for i, x in enumerate(leaves) if ad.is_undefined_primal(x)
    }

    def of_linear(chosen: dict[int, jax.Array]) -> list[jax.Array]:
        return unfused(*(chosen.get(i, x) for i, x in enumerate(leaves)), **parameters)

    (gradients,) = jax.vjp(of_linear, zeros)[1](list(map(ad.instantiate_zeros, cotangents)))
    return list(map(gradients.get, range(len(leaves))))


def _batch(
    leaves: Any, axes: Any, *, tree: Any, product: Parameters, tail: Tail, keeps: bool
) -> Any:
    """More tokens for the same weights are more rows. Anything else is no longer one layer."""
    size = mapped_size(leaves, axes)
    layer, mapped = tree.unflatten(leaves), tree.unflatten(axes)

    def apart(*leaves: Any) -> list[jax.Array]:
        layer = tree.unflatten(leaves)
        with unfused_scope("vmap does more than add rows to it"):
            products = [multiply(layer.tokens, weight, product) for weight in layer.weights]
        return [_as_written(products, layer.bias, layer.residual, tail), *products * keeps]

    taller = None
    if jax.tree.leaves(mapped.tokens) and not jax.tree.leaves((mapped.weights, mapped.bias)):
        tokens = mapped_in_front(layer.tokens, axes[: len(jax.tree.leaves(layer.tokens))], size)
        over_tokens = jax.vmap(functools.partial(multiply, product=product), (0, None))
        with contextlib.suppress(Unfusable):
            taller = TracedProduct(over_tokens, tokens, layer.weights[0])
    if taller is None:
        separate = jax.vmap(apart, tuple(axes))(*leaves)
        return separate, [0] * len(separate)

    layer = layer._replace(tokens=taller.operands()[0])
    if layer.residual is not None:
        residual = batching.bdim_at_front(layer.residual, mapped.residual, size)
        layer = layer._replace(residual=residual.reshape(taller.shape))
    tail = dataclasses.replace(tail, mapped=(size, *tail.mapped))
    results = fused_dot(layer, taller.parameters, tail, keeps)
    return [y.reshape(taller.result.shape) for y in results], [0] * len(results)


def _drop_unused_products(used: list[bool], equation: core.JaxprEqn) -> Any:
    if not any(used):
        return [False] * len(equation.invars), None
    if not any(used[1:]):
        parameters = {**equation.params, "keeps": False}
        equation = equation.replace(params=parameters, outvars=equation.outvars[:1])
    return [True] * len(equation.invars), equation


def _run(run: Any, *leaves: Any, tail: Tail, **parameters: Any) -> Any:
    """Every trace of an activation is a new object, and must not be a new compilation."""
    return run(*leaves, tail=Tail(tail.steps, tail.dtype), **parameters)


fused_dot_p.def_abstract_eval(_result_types)
run_eagerly_through_jit(fused_dot_p)
fused_dot_p.def_impl(functools.partial(_run, fused_dot_p.impl))
treat_as_dot_in_remat(fused_dot_p, lambda _: {"dimension_numbers": (((1,), (1,)), ((), ()))})
on_dead_results(fused_dot_p, _drop_unused_products)
ad.primitive_jvps[fused_dot_p] = _jvp
ad.primitive_transposes[fused_dot_p] = _transpose
batching.primitive_batchers[fused_dot_p] = _batch
