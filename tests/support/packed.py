"""Weights of every kind that a kernel decodes in registers, with random codes and scales."""

import jax
import jax.numpy as jnp
import numpy as np

import mircuda_jax as mx
from mircuda_jax._packed_array import from_codes
from support.arrays import BF16, E4M3, E5M2, F16, F32, INT8, f64

E2M1, E8M0 = jnp.float4_e2m1fn, np.uint8


def _integers(group, zero_points=True, **keywords):
    return mx.Recipe(jnp.int4, weight_block=(group, 1), zero_points=zero_points, **keywords)


# Each one's recipe, and the type of a 4-bit weight's scales. `None` is the weight's own.
KINDS = {
    "int4": (_integers(128), None),
    "int4, symmetric": (_integers(128, False), None),
    "int4, f16 scales": (_integers(128), F16),
    "int4, bf16 scales of 64": (_integers(64), BF16),
    "int4, f32 scales of 32": (_integers(32), F32),
    "int4, symmetric, of 16": (_integers(16, False), F16),
    "int4 of 384": (_integers(384), None),
    "int4 of 512": (_integers(512), None),
    "int4, whole columns": (_integers(None), F32),
    "mxfp4": (mx.Recipe(E2M1, power_of_two_scales=True), E8M0),
    "nvfp4": (mx.Recipe(E2M1), E4M3),
    "int4_fp8": (_integers(128, False, weight_only=False), None),
    "int4_fp8 with zeros": (_integers(256, weight_only=False), F32),
    "int4_fp8 with blocks of tokens": (
        _integers(128, weight_only=False, activation_block=(1, 128)),
        None,
    ),
    "int8_weights": (mx.Recipe(INT8, weight_block=(None, 1), weight_only=True), None),
    "int8 in blocks": (mx.Recipe(INT8, weight_block=(256, 1), weight_only=True), None),
    "fp8_weights": (mx.Recipe(weight_only=True), None),
    "e5m2, one scale": (mx.Recipe(E5M2, weight_block=(None, None), weight_only=True), None),
}


def packed_weight(rng, kind, *shape, dtype=BF16):
    """`[..., K, N]`"""
    recipe, scale_type = KINDS[kind]
    *stack, k, n = shape
    if not recipe.is_packed:
        sizes = rng.uniform(0.25, 4, (*stack, -(-k // 128), n)).repeat(128, -2)[..., :k, :]
        wide = rng.normal(size=shape) * sizes * np.linspace(0.02, 0.1, n)
        return jax.jit(mx.quantize_weight, static_argnums=1)(wide.astype(dtype), recipe)
    by_groups = (*stack, n, -(-k // (recipe.weight_block[0] or k)))
    codes = rng.integers(0, 16, (*stack, n, k), np.uint8)
    scales, tensor_scale = rng.uniform(0.005, 0.04, by_groups), None
    if scale_type is E8M0:
        scales = rng.integers(119, 124, by_groups)
    elif scale_type is E4M3:
        scales, tensor_scale = scales * 1000, np.asarray(rng.uniform(1e-3, 3e-3, stack))
    zeros = rng.integers(0, 17, by_groups, np.uint8) if recipe.zero_points else None
    scales = scales.astype(scale_type or dtype)
    return from_codes(codes, scales, zeros, tensor_scale, recipe=recipe, dtype=dtype).mT


def exact_product(x, w):
    """In float64, of the tokens as the weight's recipe multiplies them."""
    if not w.recipe.weight_only:
        x = jax.jit(lambda x: mx.quantize(x, w.recipe.activation_block).dequantize(F32))(x)
    return f64(x) @ f64(jax.jit(lambda w: w.dequantize(F32))(w))
