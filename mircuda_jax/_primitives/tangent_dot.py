"""The primitive for a quantized product's tangent, which keeps only transposed FP8 copies.

For `y = a @ b.T`, its transpose quantizes the cotangent both ways and runs the gradient products:

    da = quantize(g) @ transposed_b.T        db = quantize(g.T) @ transposed_a.T

Evaluated forwards, it leaves the tangents unquantized, so that it really is linear. A ragged
product follows the same rules, with `groups` that divide the tokens. A dense one has none.
"""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from mircuda_jax._core.groups import Groups
from mircuda_jax._core.operands import Format, Operand, result_shape
from mircuda_jax._jax import unreduced as _unreduced
from mircuda_jax._jax.avals import (
    cotangent_type,
    reshaped,
    spans_devices,
    spec_entries,
    typed_sharding,
    types_of,
    with_auto_axes,
)
from mircuda_jax._jax.tracing import with_dot
from mircuda_jax._jax.transforms import added, is_live, partial_jvp
from mircuda_jax._primitives.group_quantizer import quantize_groups
from mircuda_jax._primitives.plain_dot import plain_dot
from mircuda_jax._primitives.quantizer import dequantize, quantize
from mircuda_jax._primitives.ragged_dot import ragged_product
from mircuda_jax._primitives.scaled_dot import Context, scaled_dot
from mircuda_jax._recipes import activation_format
from mircuda_jax._xla import dense as _reference

tangent_dot_p = core.Primitive("mircuda_tangent_dot")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Term:
    """One operand's part in the result's tangent: its own tangent, by the other operand."""

    tangent: Operand  # whose format says how the cotangent's rows are scaled
    transposed_other: Operand


# The terms of `a` and of `b`; `None` where the tangent is zero.
Terms = tuple[Term | None, Term | None]


def quantized_product(
    a: Operand, b: Operand, dtype: Any, context: Context, groups: Groups | None
) -> jax.Array:
    if groups is None:
        return scaled_dot(a, b, dtype, context)
    return ragged_product(
        a, b, groups, dtype, context.options, context.recipe, None, context.sharding
    )


def quantize_tokens(
    tokens: Operand,
    forward: Format | None,
    backward: Format | None,
    context: Context,
    groups: Groups | None,
) -> tuple[Any, Any]:
    """Copies in `forward` and, transposed, in `backward`; as `quantize`, but for any groups."""
    if groups is None:
        return quantize(tokens, forward, backward, context.options)
    if spans_devices([jax.typeof(tokens.values)]) or context.sharding:
        # A copy with padded groups cannot be split as its tokens are, so the products make theirs.
        pending = forward and tokens.replace(format=forward)
        return pending, backward and tokens.T.replace(format=backward)
    return quantize_groups(tokens, groups, forward, backward, context.options)


def _widened(x: Operand, dtype: Any, context: Context, groups: Groups | None) -> Operand:
    """What an operand stands for, taking a pending one at face value."""
    if not x.is_quantized:
        return x.replace(values=x.values.astype(dtype), format=None)
    wide = dequantize(x, dtype, context.options)
    if groups is None or not x.is_padded:
        return wide
    return Operand(groups.unpad(wide.laid(False).values), k_major=False)


def unquantized_dot(
    a: Operand, b: Operand, dtype: Any, context: Context, groups: Groups | None = None
) -> jax.Array:
    a, b = (_widened(x, dtype, context, groups) for x in (a, b))
    if groups is not None:
        return ragged_product(a, b, groups, dtype, context.options, sharding=context.sharding)
    a, b = _reference.with_common_batch(a, b)
    numbers = _reference.dimension_numbers(a, b)
    dot = functools.partial(
        lax.dot_general, dimension_numbers=numbers, out_sharding=context.sharding
    )
    return with_dot(dot, plain_dot(context.options))(a.values, b.values)


def _evaluate(*leaves: Any, tree: Any, dtype: np.dtype, context: Context) -> jax.Array:
    """The tangent in forward mode, from unquantized products."""
    (of_a, of_b), groups = tree.unflatten(leaves)
    pairs = [(of_a.tangent, of_a.transposed_other.T)] if of_a else []
    if of_b:
        pairs.append((_widened(of_b.transposed_other, dtype, context, groups).T, of_b.tangent))
    return added([unquantized_dot(a, b, dtype, context, groups) for a, b in pairs])


def expand(equation: core.JaxprEqn) -> core.Jaxpr:
    """The products that a `tangent_dot_p` equation is lowered to."""
    shapes = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding if spans_devices([x]) else None)
        for x in types_of(equation.invars)
    ]
    return jax.make_jaxpr(lambda *leaves: _evaluate(*leaves, **equation.params))(*shapes).jaxpr


def tangent_dot(
    terms: Terms, dtype: np.dtype, context: Context, groups: Groups | None = None
) -> jax.Array:
    leaves, tree = jax.tree.flatten((terms, groups))
    bind = _evaluate if context.recipe.gradient_storage is None else tangent_dot_p.bind
    return bind(*leaves, tree=tree, dtype=dtype, context=context)


def _tangent_dot_type(*avals: Any, tree: Any, dtype: np.dtype, context: Context) -> Any:
    (of_a, of_b), groups = tree.unflatten(avals)
    if of_a:
        a, b = of_a.tangent, of_a.transposed_other.T
    else:
        a, b = of_b.transposed_other.T, of_b.tangent
    shape = (groups.rows, b.rows) if groups else result_shape(a, b)
    return reshaped(avals[0], shape, dtype, context.sharding)


def _tangent_dot_jvp(leaves: Any, tangents: Any, *, tree: Any, **parameters: Any) -> Any:
    def evaluate(*leaves: Any) -> jax.Array:
        return _evaluate(*leaves, tree=tree, **parameters)

    (given, groups), (changes, _) = tree.unflatten(leaves), tree.unflatten(tangents)
    numbered, _ = tree.unflatten(range(len(leaves)))
    residuals = jax.tree.leaves([term.transposed_other for term in numbered if term])
    parts = partial_jvp(evaluate, leaves, tangents, [i in residuals for i in range(len(leaves))])
    of_a, of_b = (
        Term(change.tangent, term.transposed_other)
        if term and is_live(change.tangent.values)
        else None
        for term, change in zip(given, changes, strict=True)
    )
    if of_a or of_b:
        parts.append(tangent_dot((of_a, of_b), groups=groups, **parameters))
    return tangent_dot_p.bind(*leaves, tree=tree, **parameters), added(parts)


def _tangent_dot_transpose(
    cotangent: Any, *leaves: Any, tree: Any, dtype: np.dtype, context: Context
) -> Any:
    if not is_live(cotangent):
        return [None] * len(leaves)
    terms, groups = tree.unflatten(leaves)
    of_a, of_b = (
        term if term and ad.is_undefined_primal(term.tangent.values) else None for term in terms
    )
    recipe = context.recipe
    format = dataclasses.replace(
        activation_format(recipe), storage=np.dtype(recipe.gradient_storage)
    )
    formats = of_a and dataclasses.replace(format, rows=of_a.tangent.format.rows), of_b and format
    copies = quantize_tokens(_as_operand(cotangent, terms), *formats, context, groups)
    gradients = []
    for term, wanted, g in zip(terms, (of_a, of_b), copies, strict=True):
        if term:
            gradient = wanted and _gradient(g, term, context, groups)
            gradients += [gradient, *[None] * len(jax.tree.leaves(term.transposed_other))]
    return gradients + [None] * len(jax.tree.leaves(groups))


def _as_operand(cotangent: jax.Array, terms: Terms) -> Operand:
    """The cotangent, with `a`'s rows as its rows and `b`'s as its depth."""
    of_a, of_b = terms
    term = of_a or of_b
    assert term is not None
    ranks = term.tangent.row_axes, term.transposed_other.depth_axes
    rows, depth = ranks if of_a else ranks[::-1]
    return Operand(cotangent, row_axes=rows, depth_axes=depth)


def _gradient(g: Operand, term: Term, context: Context, groups: Groups | None) -> jax.Array:
    """Orders the operands so that the result lies as the tangent does, with no transpose."""
    like, other = cotangent_type(term.tangent.values), term.transposed_other
    sharding = typed_sharding(like)
    if groups and other.batch:  # the experts must come second
        sharding = typed_sharding(like, not term.tangent.k_major)
        gradient = quantized_product(g, other, like.dtype, context.giving(sharding), groups)
        return gradient if term.tangent.k_major else gradient.T
    pair = (g, other) if term.tangent.k_major else (other, g)
    if groups or len(result_shape(*pair)) == like.ndim:
        return quantized_product(*pair, like.dtype, context.giving(sharding), groups)

    # The operand served a whole batch, which stays split as it is until it has been summed.
    batch = spec_entries(jax.typeof(g.values))[: len(g.batch)]
    apart = sharding and sharding.update(spec=jax.P(*batch, *[None] * like.ndim))

    def total(gradients: jax.Array) -> jax.Array:
        return gradients.sum(range(len(batch))).astype(like.dtype)

    gradients = scaled_dot(*pair, np.float32, context.giving(apart))
    return with_auto_axes(total, like, like.sharding.spec)(gradients)


def _tangent_dot_batch(leaves: Any, axes: Any, **parameters: Any) -> Any:
    return jax.vmap(lambda *leaves: _evaluate(*leaves, **parameters), tuple(axes))(*leaves), 0


_lower_tangent_dot = mlir.lower_fun(_evaluate, multiple_results=False)

tangent_dot_p.def_abstract_eval(_tangent_dot_type)
tangent_dot_p.def_impl(_evaluate)
_unreduced.allow(
    tangent_dot_p, lambda parameters: parameters["context"].sharding, _lower_tangent_dot
)
ad.primitive_jvps[tangent_dot_p] = _tangent_dot_jvp
ad.primitive_transposes[tangent_dot_p] = _tangent_dot_transpose
batching.primitive_batchers[tangent_dot_p] = _tangent_dot_batch
mlir.register_lowering(tangent_dot_p, _lower_tangent_dot)
