"""`moe`: its arguments, checked and brought into the form of a `Layer`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from mircuda_jax import _options
from mircuda_jax._as_operands import agreed_recipe, as_operand
from mircuda_jax._core.operands import Operand
from mircuda_jax._core.product import Spec
from mircuda_jax._core.steps import Unfusable
from mircuda_jax._decoded_dot import as_weight, find_decoding
from mircuda_jax._experts import rules
from mircuda_jax._experts.composite import composite
from mircuda_jax._experts.gating import Gating, as_function, translated
from mircuda_jax._experts.layer import MATRICES, STACK, Layer, Settings
from mircuda_jax._jax.tracers import varying_alike
from mircuda_jax._jax.versions import INLINE_EARLY
from mircuda_jax._primitives.product.mapping import unfused_scope
from mircuda_jax._products import Factor, unwrapped
from mircuda_jax._quantized_array import dequantized, is_quantized
from mircuda_jax._ragged import as_int32
from mircuda_jax._recipes import Recipe, RecipeLike, as_recipe
from mircuda_jax._reshaped_array import as_matrix

_FLOATS = np.dtype(jnp.bfloat16), np.dtype(np.float16), np.dtype(np.float32)


def moe(
    x: ArrayLike,
    w_gate: Factor | None,
    w_up: Factor,
    w_down: Factor,
    experts: ArrayLike,
    weights: ArrayLike,
    *,
    activation: Callable[[jax.Array], Any] | None = jax.nn.silu,
    gating: Callable[[jax.Array, jax.Array], Any] | None = None,
    b_gate: ArrayLike | None = None,
    b_up: ArrayLike | None = None,
    b_down: ArrayLike | None = None,
    expert_offset: ArrayLike = 0,
    recipe: RecipeLike = None,
) -> jax.Array:
    """A mixture-of-experts layer, with the shape and type of `x`. No token is dropped.

    A token's result is the sum over its slots of `weight * (h @ w_down[e] + b_down[e])`, where
    `h = activation(x @ w_gate[e] + b_gate[e]) * (x @ w_up[e] + b_up[e])`.

    Args:
        x: the tokens, `[..., D]`. The products are in their type.
        w_gate: `[E, D, F]`, an array or a `QuantizedArray`. With `None`, the activation is applied
            to the up product.
        w_up: `[E, D, F]`.
        w_down: `[E, F, D]`.
        experts: `[..., k]` integers, the expert of each of a token's slots. A slot that names none
            of the `E` adds nothing, and has no gradient.
        weights: `[..., k]`, the weight of each slot.
        gating: makes `h = gating(gate, up)`, in place of the activation.
        b_gate: `[E, F]`, and so is `b_up`. `b_down` is `[E, D]`.
        expert_offset: the number of the first of the `E` experts; it may be traced.
        recipe: as in `dot`. A product whose experts get too few rows to gain from it goes without.

    Example:
        >>> weights, experts = jax.lax.top_k(jax.nn.softmax(x @ router), 2)
        >>> y = mx.moe(x, w_gate, w_up, w_down, experts, weights)
    """
    for name, function in ("activation", activation), ("gating", gating):
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function or None, not {function!r}")
    for name, value in ("gating", gating), ("b_gate", b_gate):
        if w_gate is None and value is not None:
            raise ValueError(f"{name} needs a gate, and w_gate is None")
    given = Layer(x, experts, weights, w_gate, w_up, w_down, b_gate, b_up, b_down)
    layer, recipe = Layer(*map(_as_array, Layer._fields, given)), as_recipe(recipe)
    _check(layer)
    offset = _checked_offset(unwrapped(expert_offset))
    try:
        if layer.x.dtype not in _FLOATS:
            raise Unfusable(f"no epilogue works in {layer.x.dtype}")
        steps = translated(activation, gating, w_gate is not None, layer.up.shape[2])
    except Unfusable as reason:
        with unfused_scope(reason):
            return run_layer(
                layer, offset, as_function(activation, gating, w_gate is not None), recipe
            )
    return _run_jitted(layer, offset, steps, recipe)


def _argument(field: str) -> str:
    return f"w_{field}" if field in MATRICES else field


def _as_array(field: str, value: Any) -> Any:
    value, name = unwrapped(value), _argument(field)
    if value is None and (field == "gate" or field.startswith("b_")):
        return None
    if field in MATRICES and is_quantized(value):
        return as_matrix(value)
    try:
        array = as_int32(value, name) if field == "experts" else dequantized(value)
        array = jnp.asarray(array)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} is not an array that moe can take: {error}") from None
    if field == "experts":
        return array
    is_float = jnp.issubdtype(array.dtype, jnp.floating)
    if jnp.issubdtype(array.dtype, jnp.complexfloating) or (field == "x" and not is_float):
        raise TypeError(f"{name} must be real floating-point numbers, not {array.dtype}")
    if field == "x" and array.dtype.itemsize == 1:
        raise TypeError(f"x must have at least 16 bits, not {array.dtype}: quantize with recipe=")
    return array if is_float and array.dtype.itemsize > 1 else array.astype(np.float32)


def _check(layer: Layer) -> None:
    x, up, experts = layer.x, layer.up, layer.experts
    if x.ndim == 0:
        raise ValueError("x must be [..., D], not a scalar")
    if up.ndim != 3 or up.shape[1] != x.shape[-1]:
        raise ValueError(f"w_up must be [E, D, F] for x of shape {x.shape}, not {up.shape}")
    if experts.ndim != x.ndim or experts.shape[:-1] != x.shape[:-1]:
        raise ValueError(f"experts must be [..., k] for x of shape {x.shape}, not {experts.shape}")
    count, width, hidden = up.shape
    shapes = {"gate": up.shape, "down": (count, hidden, width), "b_down": (count, width)}
    shapes |= {"b_gate": (count, hidden), "b_up": (count, hidden), "weights": experts.shape}
    for field, shape in shapes.items():
        if (array := getattr(layer, field)) is not None and array.shape != shape:
            other = "experts" if field == "weights" else f"w_up of shape {up.shape}"
            raise ValueError(
                f"{_argument(field)} must have shape {shape} to go with {other}, not {array.shape}"
            )


def _checked_offset(offset: Any) -> Any:
    """`None` for one that is known to be zero."""
    offset = as_int32(offset, "expert_offset")
    if offset.shape not in ((), (1,)):
        raise ValueError(f"expert_offset must be a scalar, not of shape {offset.shape}")
    if isinstance(offset, jax.Array):
        return offset.reshape(())
    if offset.item() < 0:
        raise ValueError(f"expert_offset must not be negative, and is {offset.item()}")
    return offset.reshape(()) if offset.item() else None


def run_layer(layer: Layer, offset: Any, gating: Any, recipe: Recipe | None) -> jax.Array:
    if offset is not None:
        layer = layer._replace(experts=jnp.where(layer.experts < 0, -1, layer.experts - offset))
    precision, options = _default_precision(), _options.current()
    spec, hidden = Spec(layer.x.dtype, options, precision=precision), layer.up.shape[2]
    matrices, recipes = zip(
        *(_as_matrix(layer.matrix(x), recipe, spec) for x in MATRICES), strict=True
    )
    layer = varying_alike(layer._replace(**dict(zip(MATRICES, matrices, strict=True))))
    if 0 in (layer.x.size, layer.experts.size, layer.expert_count):
        return jnp.zeros_like(layer.x)
    are_operands = all(isinstance(x, Operand | None) for x in matrices)
    if isinstance(gating, Gating) and are_operands and hidden != 0:
        return rules.run(layer, Settings(gating, recipes, precision, options))
    return composite(layer, gating, recipes, spec)


# Inlined, so that inside a caller's jit the lowering can see a transpose or slice made just before.
_run_jitted = jax.jit(run_layer, static_argnums=(2, 3), inline=INLINE_EARLY)


def _as_matrix(w: Any, recipe: Recipe | None, spec: Spec) -> tuple[Any, Recipe | None]:
    """A stack of matrices, as an `Operand` if the passes can read it, and its products' recipe."""
    if w is None:
        return None, None
    if spec.dtype not in _FLOATS or w.size == 0:
        return as_operand(dequantized(w), STACK), None
    if decoding := find_decoding(recipe, (None, w), 1):
        if not is_quantized(w):
            return w, decoding.recipe
        weight = as_weight(w, STACK, spec.replace(recipe=decoding.recipe))
        is_read = weight.is_direct and weight.axes == STACK and weight.operand.is_quantized
        return weight.operand if is_read else w, decoding.recipe
    operand = as_operand(w, STACK)
    return operand, agreed_recipe(recipe, [w], [operand]) if is_quantized(w) else recipe


def _default_precision() -> Any:
    """As `dot_general` resolves `jax.default_matmul_precision`."""
    like = jax.ShapeDtypeStruct((1, 1), np.float32)
    return jax.make_jaxpr(lax.dot)(like, like).eqns[-1].params["precision"]
