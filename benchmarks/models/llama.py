"""Llama-3-8B's transformer block, as it is written in plain JAX."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD = 4096, 14336, 32, 8, 128

Weights = dict[str, Any]

# Each weight's shape, and how many of its leading axes are contracted.
TRAINING = {
    "q": ((WIDTH, HEADS, HEAD), 1),
    "k": ((WIDTH, KV_HEADS, HEAD), 1),
    "v": ((WIDTH, KV_HEADS, HEAD), 1),
    "out": ((HEADS, HEAD, WIDTH), 2),
    "gate": ((WIDTH, HIDDEN), 1),
    "up": ((WIDTH, HIDDEN), 1),
    "down": ((HIDDEN, WIDTH), 1),
}
# Servers join the weights that share an input.
SERVING = {
    "qkv": ((WIDTH, (HEADS + 2 * KV_HEADS) * HEAD), 1),
    "out": ((HEADS * HEAD, WIDTH), 1),
    "gate_up": ((WIDTH, 2 * HIDDEN), 1),
    "down": ((HIDDEN, WIDTH), 1),
}


def random_blocks(layout: dict[str, Any], count: int) -> list[Weights]:
    @jax.jit
    def block(seed: int) -> Weights:
        keys = jax.random.split(jax.random.key(seed, impl="rbg"), len(layout))
        weights = {name: jnp.ones(WIDTH) for name in ("attention_norm", "mlp_norm")}
        for key, (name, (shape, axes)) in zip(keys, layout.items(), strict=True):
            depth = math.prod(shape[:axes])
            weights[name] = jax.random.normal(key, shape) * depth**-0.5
        return jax.tree.map(lambda w: w.astype(jnp.bfloat16), weights)

    return [block(seed) for seed in range(count)]


def _norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype) * gain


def _rotate(x: jax.Array) -> jax.Array:
    angles = jnp.arange(x.shape[1])[:, None, None] * 500000.0 ** -(jnp.arange(0, HEAD, 2) / HEAD)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def loss(blocks: list[Weights], x: jax.Array, attention: Any = "cudnn") -> jax.Array:
    """A stand-in for the loss of `x`, which is [sequences, tokens, width]."""
    for w in blocks:
        h = _norm(x, w["attention_norm"])
        q, k, v = (jnp.einsum("btd,dhk->bthk", h, w[name]) for name in "qkv")
        h = jax.nn.dot_product_attention(
            _rotate(q), _rotate(k), v, is_causal=True, implementation=attention
        )
        x += jnp.einsum("bthk,hkd->btd", h, w["out"])
        h = _norm(x, w["mlp_norm"])
        x += (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]
    return (x.astype(jnp.float32) ** 2).mean()


def decode(dot: Callable[..., jax.Array], x: jax.Array, w: Weights) -> jax.Array:
    """A block's products, for one token of each sequence. There is no cache to attend to."""
    heads = dot(_norm(x, w["attention_norm"]), w["qkv"]).reshape(len(x), -1, KV_HEADS * HEAD)
    # The keys and values must be used, or XLA would skip their weights.
    h = heads[:, :-2] + heads[:, -2:-1] * heads[:, -1:]
    x += dot(h.reshape(len(x), -1), w["out"])
    gate, up = jnp.split(dot(_norm(x, w["mlp_norm"]), w["gate_up"]), 2, axis=-1)
    return x + dot(jax.nn.silu(gate) * up, w["down"])
