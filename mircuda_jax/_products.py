"""The public products: JAX's own functions, with our kernels inside."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.extend.core import primitives
from jax.typing import ArrayLike, DTypeLike

from mircuda_jax import _options
from mircuda_jax._jax.equations import only_retypes
from mircuda_jax._jax.tracing import Traced, bind, replay
from mircuda_jax._jax.versions import INLINE_EARLY
from mircuda_jax._quantized_array import QuantizedArray, dequantized
from mircuda_jax._quantized_dot import any_dot
from mircuda_jax._recipes import Recipe, RecipeLike, as_recipe

Factor = ArrayLike | QuantizedArray


def dot(
    a: Factor,
    b: Factor,
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    recipe: RecipeLike = None,
    **keywords: Any,
) -> jax.Array:
    """`jnp.dot` on our kernels, with the same arguments, result type and errors.

    Args:
        a: the activations, `[..., K]`; an array or a `QuantizedArray`.
        b: the weight, `[K, N]`; an array or a `QuantizedArray`.
        recipe: how to quantize the product and its gradients: `None` for not at all, `"fp8"`,
            `"fp8_rowwise"`, `"fp8_tensorwise"`, `"int8"`, `"int4"`, `"int4_fp8"`, `"mxfp4"`,
            `"nvfp4"`, `"int8_weights"`, `"fp8_weights"` or a `Recipe`. A quantized operand brings
            its own.

    Example:
        >>> y = mx.dot(x, w, recipe="fp8")
    """
    keywords |= shared_keywords(precision, preferred_element_type, out_sharding)
    return _run(jnp.dot, (a, b), keywords, recipe)


def matmul(
    a: Factor,
    b: Factor,
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    recipe: RecipeLike = None,
    **keywords: Any,
) -> jax.Array:
    """`jnp.matmul` on our kernels: `[..., M, K]` by `[..., K, N]`. See `dot` for `recipe`."""
    keywords |= shared_keywords(precision, preferred_element_type, out_sharding)
    return _run(jnp.matmul, (a, b), keywords, recipe)


QuantizedArray.__matmul__ = matmul
QuantizedArray.__rmatmul__ = lambda self, other: matmul(other, self)


def dot_general(
    lhs: Factor,
    rhs: Factor,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    recipe: RecipeLike = None,
    **keywords: Any,
) -> jax.Array:
    """`lax.dot_general` on our kernels. `rhs` is the weight; see `dot` for `recipe`.

    Example:
        >>> layer = nnx.Linear(4096, 4096, dot_general=mx.dot_general, rngs=rngs)
    """
    keywords |= shared_keywords(precision, preferred_element_type, out_sharding)
    keywords["dimension_numbers"] = dimension_numbers
    return _run(lax.dot_general, (lhs, rhs), keywords, recipe)


def einsum(
    subscripts: Any, /, *operands: Any, recipe: RecipeLike = None, **keywords: Any
) -> jax.Array:
    """`jnp.einsum` on our kernels. The second of two operands is the weight.

    With more, each plain operand is scaled as an activation, so tokens stay apart in any order.

    Example:
        >>> y = mx.einsum("bsd,dh->bsh", x, w, recipe="fp8")
    """
    if isinstance(subscripts, str):
        return _run(_einsum_of_text, operands, {"subscripts": subscripts, **keywords}, recipe)
    # NumPy's other form: each operand is followed by its axes, and the result's may come last.
    interleaved = (subscripts, *operands)
    count = len(interleaved) // 2
    axes = (*interleaved[1::2], *interleaved[2 * count :])
    return _run(_einsum_of_lists, interleaved[: 2 * count : 2], {"axes": axes, **keywords}, recipe)


def _einsum_of_text(*operands: Any, subscripts: str, **keywords: Any) -> jax.Array:
    return jnp.einsum(subscripts, *operands, **keywords)


def _einsum_of_lists(*operands: Any, axes: Sequence[Any], **keywords: Any) -> jax.Array:
    interleaved = [item for pair in zip(operands, axes, strict=False) for item in pair]
    return jnp.einsum(*interleaved, *axes[len(operands) :], **keywords)


def shared_keywords(precision: Any, dtype: Any, sharding: Any) -> dict[str, Any]:
    """The keywords that all of JAX's products share."""
    precision = tuple(precision) if isinstance(precision, list) else precision
    return {"precision": precision, "preferred_element_type": dtype, "out_sharding": sharding}


def _run(
    function: Callable[..., jax.Array],
    operands: Sequence[Any],
    keywords: dict[str, Any],
    recipe: RecipeLike,
) -> jax.Array:
    # Flattening makes lists of axes hashable, as jit's static arguments must be.
    leaves, tree = jax.tree.flatten(keywords)
    leaves = [leaf.tolist() if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
    static = tree, tuple(tuple(leaf) if isinstance(leaf, list) else leaf for leaf in leaves)
    return _run_jitted(function, static, as_recipe(recipe), *map(unwrapped, operands))


def unwrapped(x: Any) -> Any:
    """The array that an object such as an NNX variable stands for, or else the object itself."""
    return x.__jax_array__() if getattr(x, "__jax_array__", None) else x


# Inlined, so that inside a caller's jit the lowering can see a transpose or slice made just before.
@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=INLINE_EARLY)
def _run_jitted(
    function: Callable[..., jax.Array], static: Any, recipe: Recipe | None, *operands: Any
) -> jax.Array:
    keywords = jax.tree.unflatten(*static)
    inspect.signature(function).bind(*operands, **keywords)  # `jnp.dot` would trace a misspelt one
    traced = jax.make_jaxpr(functools.partial(function, **keywords))(*map(stand_in, operands))
    inputs = [Traced(operand, position) for position, operand in enumerate(operands)]
    # Among more than two operands, nothing says which of a pair holds the tokens.
    dot = any_dot(recipe, _options.current(), has_weight=len(operands) == 2)
    (result,) = replay(traced, inputs, dot, keep_quantized)
    return dequantized(result.value)


def stand_in(operand: Any) -> Any:
    """What JAX's function is traced with: for a quantized array, the type that it stands for."""
    if not isinstance(operand, QuantizedArray):
        return operand
    return jax.eval_shape(lambda q: q.dequantize(), operand)


def keep_quantized(equation: core.JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    """Evaluates an equation, dequantizing only for operations that blocks cannot follow."""
    x, primitive, parameters = next(iter(operands), None), equation.primitive, equation.params
    if isinstance(x, QuantizedArray):
        if primitive is primitives.transpose_p:
            return [x.transpose(parameters["permutation"])]
        if primitive is primitives.convert_element_type_p:
            if jnp.issubdtype(parameters["new_dtype"], jnp.floating):
                return [x.astype(parameters["new_dtype"])]
        elif primitive is primitives.squeeze_p:
            axes = parameters["dimensions"]
            if all(map(x.can_index, axes)):
                rest = [axis for axis in range(x.ndim) if axis not in axes]
                return [x.transpose([*axes, *rest])[(0,) * len(axes)]]
        elif only_retypes(primitive):
            return [jax.tree.map(lambda leaf: bind(equation, [leaf])[0], x)]
    return bind(equation, list(map(dequantized, operands)))
