"""Transformers as people write them in plain JAX, which know nothing of mircuda_jax.

Each `*_arguments` makes random arguments for a model. `jax.eval_shape` gives their types alone.
"""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

BF16, F32 = jnp.bfloat16, jnp.float32

Weights = dict[str, Any]
Cache = tuple[jax.Array, jax.Array]  # keys and values: [sequences, context, heads, head]


@dataclasses.dataclass(frozen=True)
class Config:
    width: int
    hidden: int
    heads: int
    kv_heads: int
    layers: int
    sequences: int
    context: int  # each sequence's tokens; in decoding, the cache's
    post_norm: bool = False  # of an encoder
    attention: Any = "cudnn"

    @property
    def head(self) -> int:
        return self.width // self.heads


_seeds = itertools.count()


@functools.partial(jax.jit, static_argnums=(1, 2))
def _draw(seed: int, shape: tuple[int, ...], dtype: Any, mean: float, spread: float) -> jax.Array:
    # This generator compiles several times faster than the default.
    values = jax.random.uniform(jax.random.key(seed, impl="rbg"), shape, F32, -1, 1)
    return (mean + 3**0.5 * spread * values).astype(dtype)


def _random(*shape: int, dtype: Any = BF16, mean: float = 0.0, spread: float = 1.0) -> jax.Array:
    return _draw(next(_seeds), shape, dtype, mean, spread)


def _weights(
    matrices: dict[str, tuple[int, int]], *stack: int, dtype: Any = BF16, biases: bool = False
) -> Weights:
    """A layer's matrices and its two norms' gains, or a stack of such layers."""
    draw, weights = functools.partial(_random, *stack, dtype=dtype), {}
    sizes = {name: outputs for name, (_, outputs) in matrices.items()}
    for name, (inputs, outputs) in matrices.items():
        weights[name] = draw(inputs, outputs, spread=inputs**-0.5)
    for name in "attention_norm", "mlp_norm":
        sizes[name] = sizes["out"]
        weights[name] = draw(sizes[name], mean=1.0, spread=0.1)
    if biases:
        weights |= {f"{name}_bias": draw(size, spread=0.1) for name, size in sizes.items()}
    return weights


def _matrices(config: Config, gated: bool) -> dict[str, tuple[int, int]]:
    width, keys, hidden = config.width, config.kv_heads * config.head, config.hidden
    attention = {"q": (width, width), "k": (width, keys), "v": (width, keys), "out": (width, width)}
    mlp = {"up": (width, hidden), "down": (hidden, width)}
    return attention | mlp | ({"gate": mlp["up"]} if gated else {})


def _input_and_target(config: Config) -> tuple[jax.Array, jax.Array]:
    shape = config.sequences, config.context, config.width
    return _random(*shape), _random(*shape)


def _squared_error(x: jax.Array, target: jax.Array) -> jax.Array:
    """Stands in for a head and its loss, which `python -m benchmarks.models loss` times."""
    return ((x.astype(F32) - target) ** 2).mean()


def _rms_norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(F32)
    return (wide * lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype) * gain


def _layer_norm(x: jax.Array, gain: jax.Array, bias: jax.Array) -> jax.Array:
    wide = x.astype(F32)
    centred = wide - wide.mean(-1, keepdims=True)
    scale = lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5)
    return (centred * scale * gain + bias).astype(x.dtype)


def _rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    head = x.shape[-1]
    angles = positions[:, None, None] * 500000.0 ** -(jnp.arange(0, head, 2) / head)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _split_heads(x: jax.Array, config: Config) -> jax.Array:
    return x.reshape(*x.shape[:-1], -1, config.head)


def _swiglu(x: jax.Array, w: Weights) -> jax.Array:
    h = _rms_norm(x, w["mlp_norm"])
    return x + (jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"]


def decoder_block(config: Config, x: jax.Array, w: Weights) -> jax.Array:
    h, positions = _rms_norm(x, w["attention_norm"]), jnp.arange(x.shape[1])
    q, k, v = (_split_heads(h @ w[name], config) for name in "qkv")
    q, k = _rotate(q, positions), _rotate(k, positions)
    h = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=config.attention)
    return _swiglu(x + h.reshape(x.shape) @ w["out"], w)


def decoder_loss(
    config: Config, layers: list[Weights], x: jax.Array, target: jax.Array
) -> jax.Array:
    for w in layers:
        x = decoder_block(config, x, w)
    return _squared_error(x, target)


def decoder_arguments(config: Config) -> tuple[Any, ...]:
    layers = [_weights(_matrices(config, gated=True)) for _ in range(config.layers)]
    return layers, *_input_and_target(config)


def scanned_loss(config: Config, stack: Weights, x: jax.Array, target: jax.Array) -> jax.Array:
    """The decoder with f32 master weights, under `scan` and `checkpoint`."""

    @jax.checkpoint
    def block(x: jax.Array, w: Weights) -> tuple[jax.Array, None]:
        return decoder_block(config, x, jax.tree.map(lambda w: w.astype(BF16), w)), None

    return _squared_error(lax.scan(block, x, stack)[0], target)


def scanned_arguments(config: Config) -> tuple[Any, ...]:
    stack = _weights(_matrices(config, gated=True), config.layers, dtype=F32)
    return stack, *_input_and_target(config)


def encoder_block(config: Config, x: jax.Array, w: Weights) -> jax.Array:
    def dense(h: jax.Array, name: str) -> jax.Array:
        return h @ w[name] + w[f"{name}_bias"]

    def attend(h: jax.Array) -> jax.Array:
        q, k, v = (_split_heads(dense(h, name), config) for name in "qkv")
        h = jax.nn.dot_product_attention(q, k, v, implementation=config.attention)
        return dense(h.reshape(x.shape), "out")

    def mlp(h: jax.Array) -> jax.Array:
        return dense(jax.nn.gelu(dense(h, "up"), approximate=False), "down")

    for branch, norm in (attend, "attention_norm"), (mlp, "mlp_norm"):
        if config.post_norm:
            x = _layer_norm(x + branch(x), w[norm], w[f"{norm}_bias"])
        else:
            x = x + branch(_layer_norm(x, w[norm], w[f"{norm}_bias"]))
    return x


def encoder_loss(
    config: Config, layers: list[Weights], x: jax.Array, target: jax.Array
) -> jax.Array:
    for w in layers:
        x = encoder_block(config, x, w)
    return _squared_error(x, target)


def encoder_arguments(config: Config) -> tuple[Any, ...]:
    layers = [_weights(_matrices(config, gated=False), biases=True) for _ in range(config.layers)]
    return layers, *_input_and_target(config)


def decode(
    config: Config,
    layers: list[Weights],
    caches: list[Cache],
    x: jax.Array,
    position: jax.Array,
) -> tuple[jax.Array, list[Cache]]:
    """Takes one token of each sequence through the decoder, and adds it to the caches."""
    updated, positions, lengths = [], position[None], jnp.full(len(x), position + 1)
    for w, (keys, values) in zip(layers, caches, strict=True):
        h = _rms_norm(x, w["attention_norm"])
        q, k, v = (_split_heads(h @ w[name], config) for name in "qkv")
        q, k = _rotate(q, positions), _rotate(k, positions)
        keys = lax.dynamic_update_slice_in_dim(keys, k, position, axis=1)
        values = lax.dynamic_update_slice_in_dim(values, v, position, axis=1)
        h = jax.nn.dot_product_attention(
            q, keys, values, key_value_seq_lengths=lengths, implementation=config.attention
        )
        x = _swiglu(x + h.reshape(x.shape) @ w["out"], w)
        updated.append((keys, values))
    return x, updated


def decode_arguments(config: Config) -> tuple[Any, ...]:
    layers = [_weights(_matrices(config, gated=True)) for _ in range(config.layers)]
    shape = config.sequences, config.context, config.kv_heads, config.head
    caches = [(_random(*shape), _random(*shape)) for _ in layers]
    x = _random(config.sequences, 1, config.width)
    return layers, caches, x, jnp.int32(config.context - 1)
