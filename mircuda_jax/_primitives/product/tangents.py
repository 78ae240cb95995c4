"""The tangent of a quantized product, as a linear primitive, and the gradient products.

For `y = a @ b.T`, its transpose quantizes the cotangent both ways from one read, and runs

    da = quantize(g) @ transposed_b.T        db = quantize(g.T) @ transposed_a.T

Evaluated forwards it quantizes nothing, so that it really is linear. A ragged product follows the
same rules, with `groups` that divide the tokens.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from mircuda_jax._core.groups import Groups
from mircuda_jax._core.operands import Format, Operand, activation_format
from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._core.quantization import Copies, Quantization
from mircuda_jax._jax import unreduced
from mircuda_jax._jax.avals import (
    cotangent_type,
    reshaped,
    spans_devices,
    spec_entries,
    typed_sharding,
    with_auto_axes,
)
from mircuda_jax._jax.transforms import added, is_live, partial_jvp
from mircuda_jax._primitives.product.primitive import product
from mircuda_jax._primitives.quantizer import quantize
from mircuda_jax._xla.quantizer import widened

tangent_product_p = core.Primitive("mircuda_tangent_product")


class Term(NamedTuple):
    """One operand's part in the result's tangent: its own tangent, by the other operand."""

    tangent: Operand  # whose format says how the cotangent's rows are scaled
    transposed_other: Operand


# The terms of `a` and of `b`; `None` where the tangent is zero.
Terms = tuple[Term | None, Term | None]


def tangent_product(terms: Terms, groups: Groups | None, spec: Spec) -> jax.Array:
    leaves, tree = jax.tree.flatten((terms, groups))
    return tangent_product_p.bind(*leaves, tree=tree, spec=spec)


def copies_of(
    x: Operand, straight: Format | None, transposed: Format | None, groups: Any, spec: Spec
) -> Copies:
    """Quantized copies of an operand and of its transpose, each with its source."""
    if groups and (spec.sharding or spans_devices([jax.typeof(x.values)])):
        # A copy with padded groups cannot be split as its tokens are, so the products make theirs.
        pending = straight and x.replace(format=straight)
        return pending, transposed and x.T.replace(format=transposed)
    first, second = quantize(Quantization(x, straight, transposed, groups), spec.options)
    source = x.replace(format=None)
    return first and first.replace(source=source), second and second.replace(source=source.T)


def unquantized_product(a: Operand, b: Operand, groups: Groups | None, spec: Spec) -> jax.Array:
    if spec.recipe is not None:
        a, b = _unquantized(a, spec.dtype), _unquantized(b, spec.dtype)
    return product(Inputs(a, (b,), groups), spec.replace(recipe=None))[0]


def _unquantized(x: Operand, dtype: np.dtype) -> Operand:
    """An operand before it was quantized; or, if the user quantized it, what it stands for."""
    x = x.source or x
    if not x.is_quantized:
        return widened(x, dtype)
    like = jax.typeof(x.values)

    def widen(x: Operand) -> jax.Array:
        return widened(x.merged(), dtype).values.reshape(like.shape)

    values = with_auto_axes(widen, like, like.sharding.spec)(x)
    return x.replace(values=values, scales=None, format=None)


def gradient(g: Operand, linear: Operand, other: Operand, groups: Any, spec: Spec) -> jax.Array:
    """`g @ other.T`, lying as the `linear` operand does, so that no transpose has to follow."""
    like = cotangent_type(linear.values)
    pair = (g, other) if linear.k_major else (other, g)
    is_flipped = groups is not None and bool(pair[0].batch)  # a stack of experts comes second
    assert linear.k_major or g.format or not other.format, "and so must a decoded weight"
    a, b = pair[::-1] if is_flipped else pair
    inputs, sharding = Inputs(a, (b,), groups), typed_sharding(like, is_flipped)
    if len(inputs.result_shape) == like.ndim:
        # Mixed operands are converted to the result's type, and only bf16 has the range of f32.
        is_lossy = g.values.dtype.itemsize > like.dtype.itemsize and like.dtype != jnp.bfloat16
        dtype = g.values.dtype if is_lossy and g.format is None else like.dtype
        y = product(inputs, spec.replace(dtype=dtype, sharding=sharding))[0].astype(like.dtype)
        return y.mT if is_flipped else y

    # The operand served a whole batch, which stays split as it is until it has been summed.
    batch = spec_entries(jax.typeof(g.values))[: len(g.batch)]
    apart = sharding and sharding.update(spec=jax.P(*batch, *[None] * like.ndim))

    def total(gradients: jax.Array) -> jax.Array:
        return gradients.sum(range(len(batch))).astype(like.dtype)

    dtype = np.dtype(np.float32) if spec.recipe else spec.dtype
    (gradients,) = product(inputs, spec.replace(dtype=dtype, sharding=apart))
    return with_auto_axes(total, like, like.sharding.spec)(gradients)


def _pairs(terms: Terms) -> list[tuple[Operand, Operand]]:
    """The operands of each term's product."""
    of_a, of_b = terms
    pairs = [(of_a.tangent, of_a.transposed_other.T)] if of_a else []
    return [*pairs, (of_b.transposed_other.T, of_b.tangent)] if of_b else pairs


def evaluate(*leaves: Any, tree: Any, spec: Spec) -> jax.Array:
    """The tangent in forward mode."""
    terms, groups = tree.unflatten(leaves)
    return added([unquantized_product(a, b, groups, spec) for a, b in _pairs(terms)])


def _type(*avals: Any, tree: Any, spec: Spec) -> Any:
    terms, groups = tree.unflatten(avals)
    a, b = (x.source or x for x in _pairs(terms)[0])
    return reshaped(avals[0], Inputs(a, (b,), groups).result_shape, spec.dtype, spec.sharding)


def _transpose(cotangent: Any, *leaves: Any, tree: Any, spec: Spec) -> Any:
    if not is_live(cotangent):
        return [None] * len(leaves)
    assert spec.recipe is not None
    (terms, groups), storage = tree.unflatten(leaves), np.dtype(spec.recipe.gradient_storage)
    of_a, of_b = (x if x and ad.is_undefined_primal(x.tangent.values) else None for x in terms)
    format = dataclasses.replace(activation_format(spec.recipe), storage=storage)
    formats = of_a and dataclasses.replace(format, rows=of_a.tangent.format.rows), of_b and format
    a, b = _pairs(terms)[0]
    g = Operand(cotangent, row_axes=a.row_axes, depth_axes=b.row_axes)
    copies = copies_of(g, *formats, groups, spec)
    gradients: list[Any] = [None] * len(leaves)
    places, _ = tree.unflatten(range(len(leaves)))
    for term, copy, place in zip((of_a, of_b), copies, places, strict=True):
        if term:
            gradients[place.tangent.values] = gradient(
                copy, term.tangent, term.transposed_other, groups, spec
            )
    return gradients


def _jvp(leaves: Any, tangents: Any, **parameters: Any) -> Any:
    return partial_jvp(functools.partial(evaluate, **parameters), leaves, tangents)


def _batch(leaves: Any, axes: Any, **parameters: Any) -> Any:
    return jax.vmap(functools.partial(evaluate, **parameters), tuple(axes))(*leaves), 0


_lower = mlir.lower_fun(evaluate, multiple_results=False)

tangent_product_p.def_abstract_eval(_type)
tangent_product_p.def_impl(evaluate)
unreduced.allow(tangent_product_p, lambda parameters: parameters["spec"].sharding, _lower)
ad.primitive_jvps[tangent_product_p] = _jvp
ad.primitive_transposes[tangent_product_p] = _transpose
batching.primitive_batchers[tangent_product_p] = _batch
mlir.register_lowering(tangent_product_p, _lower)
