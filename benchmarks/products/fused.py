"""The fused layers against the same expressions in XLA, with our bare products beside them."""

from typing import Any

import jax

import mircuda_jax as mx
from benchmarks.harness.contenders import Race, jitted, normal
from benchmarks.products.shapes import Shape

LARGE: list[Shape] = [(8192, 14336, 4096), (16384, 3072, 768)]
DECODE: list[Shape] = [(16, 14336, 4096), (128, 14336, 4096)]


def _weight(k: int, n: int) -> jax.Array:
    return normal(k, n) / k**0.5


def bias_gelu(m: int, n: int, k: int) -> Race:
    x, w, bias = normal(m, k), _weight(k, n), normal(n)
    ours = jitted(lambda x, w, b: mx.linear(x, w, b, activation=jax.nn.gelu), x, w, bias)
    rival = jitted(lambda x, w, b: jax.nn.gelu(x @ w + b), x, w, bias)
    return Race({"mx": ours}, {"XLA": rival}, {"mx.dot alone": jitted(mx.dot, x, w)})


def swiglu(m: int, n: int, k: int) -> Race:
    x, gate, up = normal(m, k), _weight(k, n), _weight(k, n)
    rival = jitted(lambda x, gate, up: jax.nn.silu(x @ gate) * (x @ up), x, gate, up)
    bare = jitted(mx.dot, x, _weight(k, 2 * n))
    return Race(
        {"mx": jitted(mx.gated_linear, x, gate, up)}, {"XLA": rival}, {"mx.dot alone": bare}
    )


def residual(m: int, n: int, k: int) -> Race:
    x, w, skip = normal(m, k), _weight(k, n), normal(m, n)
    ours = jitted(lambda x, w, skip: mx.linear(x, w, residual=skip), x, w, skip)
    rival = jitted(lambda x, w, skip: x @ w + skip, x, w, skip)
    return Race({"mx": ours}, {"XLA": rival}, {"mx.dot alone": jitted(mx.dot, x, w)})


def fp8_swiglu(m: int, n: int, k: int) -> Race:
    """On quantized weights, where the rival is our own two products."""

    def apart(x: jax.Array, gate: Any, up: Any) -> jax.Array:
        return jax.nn.silu(mx.dot(x, gate)) * mx.dot(x, up)

    arrays = normal(m, k), mx.quantize_weight(_weight(k, n)), mx.quantize_weight(_weight(k, n))
    return Race({"mx": jitted(mx.gated_linear, *arrays)}, {"unfused": jitted(apart, *arrays)})


SUITES = {
    "fused-gelu": (bias_gelu, LARGE),
    "fused-swiglu": (swiglu, LARGE),
    "fused-residual": (residual, LARGE),
    "fused-gelu-decode": (bias_gelu, DECODE),
    "fused-swiglu-decode": (swiglu, DECODE),
    "fused-fp8": (fp8_swiglu, LARGE + DECODE),
}
