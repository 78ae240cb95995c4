"""The derivatives of a quantized product.

For `y = a @ b.T`, the JVP quantizes each pending operand both ways from one read. One copy feeds
the forward product. The transposed one is all that `tangent_dot_p` keeps for the backward pass,
where its transpose quantizes the cotangent both ways and runs the two gradient products:

    da = quantize(g) @ transposed_b.T        db = quantize(g.T) @ transposed_a.T

Evaluated forwards, `tangent_dot_p` leaves the tangents unquantized, so that it really is linear.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from mircuda_jax import _compat, _reference
from mircuda_jax._operands import Format, Operand, result_shape
from mircuda_jax._plain_dot import plain_dot
from mircuda_jax._quantizer import dequantize, quantize
from mircuda_jax._recipes import activation_format
from mircuda_jax._scaled_dot import Context, scaled_dot, scaled_dot_p
from mircuda_jax._tracing import with_dot

tangent_dot_p = core.Primitive("mircuda_tangent_dot")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Term:
    """One operand's part in the result's tangent: its own tangent, by the other operand."""

    tangent: Operand  # whose format says how the cotangent's rows are scaled
    transposed_other: Operand


# The terms of `a` and of `b`; `None` where the tangent is zero.
Terms = tuple[Term | None, Term | None]


def _unquantized_dot(a: Operand, b: Operand, dtype: Any, context: Context) -> jax.Array:
    """The product of what the operands stand for, taking pending ones at face value."""
    a, b = (
        dequantize(x, dtype, context.options)
        if x.is_quantized
        else x.replace(values=x.values.astype(dtype))
        for x in (a, b)
    )
    a, b = _reference.with_common_batch(a, b)
    numbers = _reference.dimension_numbers(a, b)
    dot = with_dot(lambda x, y: lax.dot_general(x, y, numbers), plain_dot(context.options))
    return dot(a.values, b.values)


def _evaluate(*leaves: Any, tree: Any, dtype: np.dtype, context: Context) -> jax.Array:
    of_a, of_b = tree.unflatten(leaves)
    pairs = [(of_a.tangent, of_a.transposed_other.T)] if of_a else []
    pairs += [(of_b.transposed_other.T, of_b.tangent)] if of_b else []
    return _total([_unquantized_dot(a, b, dtype, context) for a, b in pairs])


def expand(equation: core.JaxprEqn) -> core.Jaxpr:
    """The products that a `tangent_dot_p` equation is lowered to."""
    shapes = _compat.shapes_of(_compat.types_of(equation.invars))
    return jax.make_jaxpr(lambda *leaves: _evaluate(*leaves, **equation.params))(*shapes).jaxpr


def _tangent_dot(terms: Terms, dtype: np.dtype, context: Context) -> jax.Array:
    leaves, tree = jax.tree.flatten(terms)
    bind = _evaluate if context.recipe.gradient_storage is None else tangent_dot_p.bind
    return bind(*leaves, tree=tree, dtype=dtype, context=context)


def _total(parts: Sequence[jax.Array]) -> jax.Array:
    return sum(parts[1:], parts[0])


def _copies(operand: Operand, backward: Format | None, context: Context) -> tuple[Operand, Operand]:
    """An operand for the forward product, and its transpose for the other operand's gradient."""
    if operand.is_quantized or backward is None or context.recipe.gradient_storage is None:
        return operand, operand.T
    return quantize(operand, operand.format, backward, context.options)


def _through_quantized(
    function: Callable[..., jax.Array], leaves: Sequence[Any], tangents: Sequence[Any], tree: Any
) -> list[jax.Array]:
    """What quantized operands' tangents add to a derivative, which is then a second one."""
    is_quantized = jax.tree.leaves(
        jax.tree.map(
            lambda x: jax.tree.map(lambda _: x.is_quantized, x),
            tree.unflatten(leaves),
            is_leaf=lambda x: isinstance(x, Operand),
        )
    )
    live = [i for i, t in enumerate(tangents) if is_quantized[i] and type(t) is not ad.Zero]
    if not live:
        return []

    def of_live(*chosen: jax.Array) -> jax.Array:
        replaced = dict(zip(live, chosen, strict=True))
        return function(*(replaced.get(i, leaf) for i, leaf in enumerate(leaves)))

    return [jax.jvp(of_live, [leaves[i] for i in live], [tangents[i] for i in live])[1]]


def _scaled_dot_jvp(
    leaves: Any, tangents: Any, *, tree: Any, dtype: np.dtype, context: Context
) -> Any:
    a, b = tree.unflatten(leaves)
    da, db = (
        None if t.is_quantized or type(t.values) is ad.Zero else t for t in tree.unflatten(tangents)
    )
    forward_a, transposed_a = _copies(a, db and activation_format(context.recipe), context)
    forward_b, transposed_b = _copies(b, da and b.format, context)
    y = scaled_dot(forward_a, forward_b, dtype, context)

    def unquantized(*leaves: Any) -> jax.Array:
        a, b = tree.unflatten(leaves)
        return _unquantized_dot(a, b, dtype, context)

    parts = _through_quantized(unquantized, leaves, tangents, tree)
    if da or db:
        terms = da and Term(da, transposed_b), db and Term(db, transposed_a)
        parts.append(_tangent_dot(terms, dtype, context))
    return y, _total(parts)


def _scaled_dot_transpose(cotangent: Any, *leaves: Any, tree: Any, **parameters: Any) -> Any:
    """For a product applied to a tangent directly, as in a user's `custom_jvp` rule."""
    (linear,) = (i for i, leaf in enumerate(leaves) if ad.is_undefined_primal(leaf))

    def product(x: jax.Array) -> jax.Array:
        return scaled_dot_p.bind(
            *leaves[:linear], x, *leaves[linear + 1 :], tree=tree, **parameters
        )

    _, pull_back = jax.vjp(product, ad.zeros_like_aval(leaves[linear].aval))
    (gradient,) = pull_back(ad.instantiate_zeros(cotangent))
    return [gradient if i == linear else None for i in range(len(leaves))]


def _tangent_dot_type(*avals: Any, tree: Any, dtype: np.dtype, context: Context) -> Any:
    of_a, of_b = tree.unflatten(avals)
    a, b = (
        (of_a.tangent, of_a.transposed_other.T) if of_a else (of_b.transposed_other.T, of_b.tangent)
    )
    return _compat.reshaped(avals[0], result_shape(a, b), dtype)


def _tangent_dot_jvp(leaves: Any, tangents: Any, *, tree: Any, **parameters: Any) -> Any:
    def evaluate(*leaves: Any) -> jax.Array:
        return _evaluate(*leaves, tree=tree, **parameters)

    parts = _through_quantized(evaluate, leaves, tangents, tree)
    terms = tuple(
        Term(change.tangent, term.transposed_other)
        if term and type(change.tangent.values) is not ad.Zero
        else None
        for term, change in zip(tree.unflatten(leaves), tree.unflatten(tangents), strict=True)
    )
    if any(terms):
        parts.append(_tangent_dot(terms, **parameters))  # type: ignore[arg-type]
    return tangent_dot_p.bind(*leaves, tree=tree, **parameters), _total(parts)


def _tangent_dot_transpose(
    cotangent: Any, *leaves: Any, tree: Any, dtype: np.dtype, context: Context
) -> Any:
    if type(cotangent) is ad.Zero:
        return [None] * len(leaves)
    terms = tree.unflatten(leaves)
    of_a, of_b = (
        term if term and ad.is_undefined_primal(term.tangent.values) else None for term in terms
    )
    recipe = context.recipe
    format = dataclasses.replace(
        activation_format(recipe), storage=np.dtype(recipe.gradient_storage)
    )
    rows, columns = quantize(
        Operand(cotangent),
        of_a and dataclasses.replace(format, rows=of_a.tangent.format.rows),
        of_b and format,
        context.options,
    )
    gradients = []
    for term, wanted, g in zip(terms, (of_a, of_b), (rows, columns), strict=True):
        if term:
            gradient = wanted and _gradient(g, term, context)
            gradients += [gradient, *[None] * len(jax.tree.leaves(term.transposed_other))]
    return gradients


def _gradient(g: Operand, term: Term, context: Context) -> jax.Array:
    """Orders the operands so that the result lies as the tangent does, with no transpose."""
    like = term.tangent.values.aval
    pair = (g, term.transposed_other) if term.tangent.k_major else (term.transposed_other, g)
    if len(g.batch) == like.ndim - 2:
        return scaled_dot(*pair, like.dtype, context)
    return scaled_dot(*pair, np.float32, context).sum(0).astype(like.dtype)


def _tangent_dot_batch(leaves: Any, axes: Any, **parameters: Any) -> Any:
    return jax.vmap(lambda *leaves: _evaluate(*leaves, **parameters), tuple(axes))(*leaves), 0


ad.primitive_jvps[scaled_dot_p] = _scaled_dot_jvp
ad.primitive_transposes[scaled_dot_p] = _scaled_dot_transpose

tangent_dot_p.def_abstract_eval(_tangent_dot_type)
tangent_dot_p.def_impl(_evaluate)
ad.primitive_jvps[tangent_dot_p] = _tangent_dot_jvp
ad.primitive_transposes[tangent_dot_p] = _tangent_dot_transpose
batching.primitive_batchers[tangent_dot_p] = _tangent_dot_batch
mlir.register_lowering(tangent_dot_p, mlir.lower_fun(_evaluate, multiple_results=False))
