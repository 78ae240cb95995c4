"""The fused layers: a product and what follows it, as one kernel."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.typing import ArrayLike

from mircuda_jax._core import activations, steps
from mircuda_jax._core.activations import Activation
from mircuda_jax._core.layer import layer_tail
from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._core.steps import Unfusable
from mircuda_jax._jax.avals import Aval
from mircuda_jax._jax.versions import INLINE_EARLY
from mircuda_jax._packed_array import is_packed
from mircuda_jax._primitives import plain_dot
from mircuda_jax._primitives.product import product, product_p
from mircuda_jax._primitives.product.mapping import unfused_scope
from mircuda_jax._products import Factor, matmul, unwrapped
from mircuda_jax._recipes import RecipeLike, as_recipe

_FLOATS = np.dtype(jnp.bfloat16), np.dtype(np.float16), np.dtype(np.float32)


def linear(
    x: Factor,
    w: Factor,
    bias: ArrayLike | None = None,
    *,
    activation: Activation | None = None,
    residual: ArrayLike | None = None,
    recipe: RecipeLike = None,
    **dot_keywords: Any,
) -> jax.Array:
    """`activation(x @ w + bias) + residual` in one kernel, with that expression's type.

    Args:
        x: the activations, `[..., K]`; an array or a `QuantizedArray`.
        w: the weight, `[K, N]`; an array or a `QuantizedArray`.
        bias: `[N]`.
        activation: any JAX function. An elementwise one is compiled into the kernel and runs in
            f32. Any other runs after the product, and `explain` says why.
        residual: `[..., N]`.
        recipe: as in `dot`, and so are `precision`, `preferred_element_type` and `out_sharding`.

    Example:
        >>> h = mx.linear(x, w, b, activation=jax.nn.gelu)
    """
    if bias is None and activation is None and residual is None:
        return matmul(x, w, recipe=recipe, **dot_keywords)
    return _call(x, (w,), bias, residual, activation, recipe, dot_keywords)


def gated_linear(
    x: Factor,
    w_gate: Factor,
    w_up: Factor,
    *,
    activation: Activation | None = jax.nn.silu,
    recipe: RecipeLike = None,
    **dot_keywords: Any,
) -> jax.Array:
    """`activation(x @ w_gate) * (x @ w_up)` in one kernel. The arguments are as in `linear`.

    Example:
        >>> y = mx.dot(mx.gated_linear(x, w_gate, w_up), w_down)  # SwiGLU
    """
    return _call(x, (w_gate, w_up), None, None, activation, recipe, dot_keywords)


def _call(
    x: Any,
    weights: Sequence[Any],
    bias: Any,
    residual: Any,
    activation: Activation | None,
    recipe: RecipeLike,
    keywords: dict[str, Any],
) -> jax.Array:
    if activation is not None and not callable(activation):
        raise TypeError(f"activation must be a function or None, not {activation!r}")
    if keywords:
        inspect.signature(jnp.matmul).bind(x, x, **keywords)  # refuses those that it does not take
    x, bias, residual, *weights = map(unwrapped, (x, bias, residual, *weights))
    for name, value in ("bias", bias), ("residual", residual):
        if not isinstance(value, ArrayLike | jax.core.Tracer | None):
            raise TypeError(f"{name} must be an array or None, not {type(value).__name__}")
    leaves, tree = jax.tree.flatten({**keywords, "recipe": as_recipe(recipe)})
    # Any other activation may hold state, so it is traced on every call.
    run = _layer_jitted if activations.is_jaxs_own(activation) else _layer
    return run(x, weights, bias, residual, activation, (tree, tuple(leaves)))


def _layer(
    x: Any, weights: Sequence[Any], bias: Any, residual: Any, activation: Any, keywords: Any
) -> jax.Array:
    def multiply(x: Any, w: Any) -> jax.Array:
        return matmul(x, w, **jax.tree.unflatten(*keywords))

    def expression(products: Sequence[jax.Array], bias: Any, residual: Any) -> jax.Array:
        y = products[0] if bias is None else products[0] + bias
        y = y if activation is None else activation(y)
        y = y if len(products) == 1 else y * products[1]
        return y if residual is None else y + residual

    try:
        return _fuse(multiply, expression, x, weights, bias, residual, activation)
    except Unfusable as error:
        reason = str(error)
    with unfused_scope(reason):
        products = [multiply(x, w) for w in weights]
    return expression(products, bias, residual)


# Inlined, so that inside a caller's jit the lowering can see a transpose or slice made just before.
_layer_jitted = jax.jit(_layer, static_argnums=(4, 5), inline=INLINE_EARLY)


def _fuse(
    multiply: Callable[..., jax.Array],
    expression: Callable[..., jax.Array],
    x: Any,
    weights: Sequence[Any],
    bias: Any,
    residual: Any,
    activation: Activation | None,
) -> jax.Array:
    """Adds nothing to the caller's trace before it has raised whatever `Unfusable` it will."""
    traces = [jax.make_jaxpr(multiply)(x, w) for w in weights]
    (bare,), kinds = traces[0].out_avals, list(map(_product_at_the_end, traces))
    if kinds[0] != kinds[-1]:
        raise Unfusable("the two weights differ in shape, type or quantization")
    if len(weights) > 1 and any(is_packed(w) and w.order is not None for w in weights):
        raise Unfusable("each weight has its own order of the contraction")
    if any(len(w.shape) != 2 for w in weights):
        raise Unfusable("the weight is not a matrix")
    if bare.sharding.spec.unreduced:
        raise Unfusable("the product is unreduced")
    leading = () if bias is None else jnp.shape(bias)[:-1]
    if len(leading) >= max(bare.ndim, 1) or any(n != 1 for n in leading):
        raise Unfusable("the bias differs from row to row")

    biased = bare if bias is None else bare.update(dtype=jnp.result_type(bare.dtype, bias))
    program, traced = _program(
        activation, biased, len(weights), bias is not None, residual is not None
    )
    (result,) = jax.make_jaxpr(expression)([bare] * len(weights), bias, residual).out_avals
    for dtype in bare.dtype, result.dtype:
        if dtype not in _FLOATS:
            raise Unfusable(f"no epilogue works in {dtype}")
    if result.dtype not in (bare.dtype, np.float32):
        raise Unfusable("the activation narrows the product's type")
    alike = result.update(dtype=bare.dtype, sharding=bare.sharding)
    if result.weak_type or alike != bare or result.sharding.spec != bare.sharding.spec:
        raise Unfusable("the result differs from the product in shape, sharding or weak type")

    # Tracing `matmul` has left promotion, formats and errors to the code that already has them.
    pairs = [_evaluate_operands(trace, x, w) for trace, w in zip(traces, weights, strict=True)]
    if bias is not None:
        bias = jnp.broadcast_to(_as_float(bias, bare.dtype).ravel(), bare.shape[-1:])
    if residual is not None:
        residual = jnp.broadcast_to(_as_float(residual, result.dtype), bare.shape)
    inputs = Inputs(pairs[0].tokens, tuple(pair.weight for pair in pairs), None, (bias, residual))
    tail = layer_tail(program, result.dtype, bias is not None, residual is not None)
    return product(inputs, kinds[0][1].replace(epilogue=tail, activation=traced))[0]


def _product_at_the_end(traced: core.ClosedJaxpr) -> tuple[Inputs, Spec]:
    """The types and the spec of a trace's last equation, which must be one of our products."""
    last = traced.jaxpr.eqns[-1]
    if last.primitive not in (plain_dot.plain_dot_p, product_p):
        raise Unfusable("the product is transposed, converted or resharded afterwards")
    if obstacle := plain_dot.obstacle_of(last.primitive, last.params):
        raise Unfusable(obstacle)
    return plain_dot.as_product(last)


def _evaluate_operands(traced: core.ClosedJaxpr, *args: Any) -> Inputs:
    *before, last = traced.jaxpr.eqns
    head = core.ClosedJaxpr(traced.jaxpr.replace(eqns=before, outvars=last.invars), traced.consts)
    operands = core.jaxpr_as_fun(head)(*map(jnp.asarray, jax.tree.leaves(args)))
    if last.primitive is product_p:
        return last.params["tree"].unflatten(operands)
    return plain_dot.inputs_of(last.params["dimension_numbers"], *operands)


def _program(
    activation: Activation | None, like: Aval, weights: int, bias: bool, residual: bool
) -> tuple[tuple[steps.Step, ...], core.ClosedJaxpr | None]:
    """The steps after the products, and the activation's jaxpr."""
    program, traced = steps.Program(), None
    y = program.apply("add", steps.PRODUCT, steps.BIAS) if bias else steps.PRODUCT
    if activation is not None:
        traced = activations.trace(activation, like)
        y = activations.translate(traced, program, y)
    y = program.apply("mul", y, steps.UP) if weights == 2 else y
    y = program.apply("add", y, steps.RESIDUAL) if residual else y
    ending = program.ending_in(y)
    if len(ending) > steps.MOST_STEPS or steps.instructions(ending) > steps.MOST_INSTRUCTIONS:
        raise Unfusable("the activation is too long")
    return ending, traced


def _as_float(addend: Any, dtype: np.dtype) -> jax.Array:
    """As the kernels read it. They widen a float; anything else is promoted as JAX would."""
    aval = jax.typeof(addend)
    is_ready = aval.dtype in _FLOATS and not aval.weak_type
    return jnp.asarray(addend, None if is_ready else dtype)
