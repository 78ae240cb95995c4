"""Weights of four bits and weight-only recipes: arrays to test with, and what they should give."""

import jax
import jax.numpy as jnp
import numpy as np

import mircuda_jax as mx
from mircuda_jax._packed_array import from_codes

PACKED = "int4", "int4_fp8", "mxfp4", "nvfp4"
DECODED = (*PACKED, "int8_weights", "fp8_weights")


def act_order(rng, *shape, group=32, dtype=jnp.float32):
    """A `[..., K, N]` array on the host, as GPTQ makes them: each matrix has its own order of K."""
    *stack, depth, rows = shape
    by_groups = (*stack, rows, -(-depth // group))
    codes = rng.integers(0, 16, (*stack, rows, depth), np.uint8)
    scales = rng.uniform(0.05, 0.2, by_groups).astype(np.float16)
    zero_points = rng.integers(0, 16, by_groups, np.uint8)
    order = rng.permuted(np.broadcast_to(np.arange(depth), (*stack, depth)), axis=-1)
    recipe = mx.Recipe(jnp.int4, weight_block=(group, 1))
    return from_codes(codes, scales, zero_points, None, order, recipe=recipe, dtype=dtype).mT


def weight(rng, recipe, *shape, dtype=jnp.float32):
    """A quantized `[..., K, N]` weight on the host. `recipe` may also be "act_order"."""
    if recipe == "act_order":
        return act_order(rng, *shape, dtype=dtype)
    types = jax.eval_shape(
        lambda w: mx.quantize_weight(w, recipe), jax.ShapeDtypeStruct(shape, dtype)
    )
    return jax.tree.map_with_path(lambda path, x: _random_leaf(rng, path[0].name, x), types)


def _random_leaf(rng, name, like):
    """Made in NumPy, since compiling the quantizer would take longer than most tests."""
    if name.startswith("packed"):
        return rng.integers(0, 2**32, like.shape, np.uint32)
    if name.startswith("values"):
        return rng.uniform(-8, 8, like.shape).astype(like.dtype)
    if like.dtype == np.uint8:
        return rng.integers(*(0, 16) if name == "zero_points" else (123, 127), like.shape, np.uint8)
    return rng.uniform(0.1, 0.4, like.shape).astype(like.dtype)


def as_multiplied(x, recipe):
    """Tokens as the recipe multiplies them, with a straight-through gradient."""
    if recipe != "int4_fp8":
        return x
    return x + jax.lax.stop_gradient(mx.quantize(x, (1, None)).dequantize() - x)


def beside_dequantized(ours, plain, recipe=None):
    """A function of tokens, a weight and more, which gives both results and tokens' gradients."""

    def with_gradient(function, x):
        y, pull_back = jax.vjp(function, x)
        ramp = jnp.cos(jnp.arange(y.shape[-1], dtype=np.float32)).astype(y.dtype)
        return y, *pull_back(jnp.zeros_like(y) + ramp)

    def both(x, q, *others):
        actual = with_gradient(lambda x: ours(x, q, *others), x)
        with jax.default_matmul_precision("highest"):
            wide = jax.tree.map(lambda q: q.dequantize(), q, is_leaf=lambda q: hasattr(q, "block"))
            return actual, with_gradient(
                lambda x: plain(as_multiplied(x, recipe), wide, *others), x
            )

    return both
