"""Small models in the styles that people write, which know nothing of mircuda_jax.

Each builder returns a step and its abstract arguments. The step's first argument is what to apply
to the model's function: `mx.accelerate`, or nothing.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax import lax

BF16, F32, HEAD = jnp.bfloat16, jnp.float32, 128

Model = tuple[Callable[..., Any], tuple[Any, ...]]


@dataclasses.dataclass(frozen=True)
class Size:
    width: int = 2048
    hidden: int = 8192
    vocabulary: int = 32768
    sequences: int = 4  # in training
    context: int = 1024
    decoded: int = 16  # sequences, of one token each
    layers: int = 6  # in decoding; training has two

    def tokens(self, dtype: Any = BF16) -> jax.ShapeDtypeStruct:
        return _spec(self.sequences, self.context, self.width, dtype=dtype)


def _spec(*shape: int, dtype: Any = BF16) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def _norm(x: jax.Array) -> jax.Array:
    wide = x.astype(F32)
    return (wide * lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype)


def _energy(x: jax.Array) -> jax.Array:
    return (x.astype(F32) ** 2).mean()


def _training(loss: Callable[..., jax.Array], *arguments: Any) -> Model:
    return lambda wrap, *arrays: jax.value_and_grad(wrap(loss))(*arrays), arguments


def _decoding(model: Callable[..., Any], *arguments: Any) -> Model:
    return lambda wrap, *arrays: wrap(model)(*arrays), arguments


def _gated_weights(size: Size, *stack: int, dtype: Any = BF16) -> dict[str, Any]:
    up = _spec(*stack, size.width, size.hidden, dtype=dtype)
    return {"gate": up, "up": up, "down": _spec(*stack, size.hidden, size.width, dtype=dtype)}


def _gated(x: jax.Array, w: Any, dot: Callable[..., jax.Array] = jnp.matmul) -> jax.Array:
    h = _norm(x)
    return x + dot(jax.nn.silu(dot(h, w["gate"])) * dot(h, w["up"]), w["down"])


class _LinenBlock(linen.Module):
    hidden: int
    param_dtype: Any

    @linen.compact
    def __call__(self, x: jax.Array, _: None = None) -> tuple[jax.Array, None]:
        types = {"dtype": BF16, "param_dtype": self.param_dtype}
        h = linen.gelu(linen.Dense(self.hidden, **types)(linen.LayerNorm(**types)(x)))
        return x + linen.Dense(x.shape[-1], **types)(h), None


def linen_master_weights(size: Size) -> Model:
    """Training f32 parameters in bf16, with biases, under `scan` and `remat`."""
    axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
    model = linen.scan(linen.remat(_LinenBlock), length=2, **axes)(size.hidden, F32)
    variables = jax.eval_shape(model.init, jax.random.key(0), size.tokens(), None)
    return _training(lambda v, x: _energy(model.apply(v, x, None)[0]), variables, size.tokens())


def linen_decode(size: Size) -> Model:
    """Decoding in bf16, with biases."""
    block, x = _LinenBlock(size.hidden, BF16), _spec(size.decoded, size.width)

    def model(layers: Any, x: jax.Array) -> jax.Array:
        return functools.reduce(lambda x, v: block.apply(v, x)[0], layers, x)

    return _decoding(model, [jax.eval_shape(block.init, jax.random.key(0), x)] * size.layers, x)


class _Decoder(nnx.Module):
    def __init__(self, size: Size, rngs: nnx.Rngs) -> None:
        types = {"dtype": BF16, "param_dtype": BF16, "rngs": rngs}
        linear, width = functools.partial(nnx.Linear, use_bias=False, **types), size.width
        self.embed = nnx.Embed(size.vocabulary, width, **types)
        self.q, self.out = linear(width, width), linear(width, width)
        self.k, self.v = linear(width, width // 2), linear(width, width // 2)
        self.up, self.down = linear(width, size.hidden), linear(size.hidden, width)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embed(tokens)
        h = _norm(x)
        q, k, v = (f(h).reshape(*tokens.shape, -1, HEAD) for f in (self.q, self.k, self.v))
        x += self.out(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        x += self.down(nnx.gelu(self.up(_norm(x))))
        return self.embed.attend(_norm(x))


def nnx_tied_embeddings(size: Size) -> Model:
    """Training a language model with grouped heads in bf16."""

    def loss(model: _Decoder, tokens: jax.Array) -> jax.Array:
        scores = jax.nn.log_softmax(model(tokens).astype(F32))
        return -jnp.take_along_axis(scores, jnp.roll(tokens, -1, 1)[..., None], -1).mean()

    model = nnx.eval_shape(lambda: _Decoder(size, nnx.Rngs(0)))
    return _training(loss, model, _spec(size.sequences, size.context, dtype=jnp.int32))


def equinox_mlp(size: Size) -> Model:
    """Training ReLU layers in bf16, mapped over the tokens."""
    key, width = jax.random.key(0), size.width
    model = eqx.filter_eval_shape(eqx.nn.MLP, width, width, width, 2, dtype=BF16, key=key)
    arrays, rest = eqx.partition(model, lambda x: isinstance(x, jax.ShapeDtypeStruct))

    def loss(arrays: Any, x: jax.Array) -> jax.Array:
        return _energy(jax.vmap(eqx.combine(arrays, rest))(x))

    return _training(loss, arrays, _spec(size.sequences * size.context, width))


def gradient_descent(size: Size) -> Model:
    """Training in bf16 with the update in the step, which XLA can fold into a weight gradient."""

    def loss(layers: Any, x: jax.Array) -> jax.Array:
        return _energy(functools.reduce(_gated, layers, x))

    def step(wrap: Any, layers: Any, x: jax.Array) -> Any:
        return jax.tree.map(lambda w, g: w - 1e-3 * g, layers, jax.grad(wrap(loss))(layers, x))

    return step, ([_gated_weights(size)] * 2, size.tokens())


def scan_and_remat(size: Size) -> Model:
    """Training stacked bf16 layers."""

    def loss(stack: Any, x: jax.Array) -> jax.Array:
        return _energy(lax.scan(jax.checkpoint(lambda x, w: (_gated(x, w), None)), x, stack)[0])

    return _training(loss, _gated_weights(size, 2), size.tokens())


def lora(size: Size) -> Model:
    """Training adapters, over frozen weights that the loss closes over."""

    def step(wrap: Any, adapters: Any, frozen: Any, x: jax.Array) -> Any:
        def loss(adapters: Any, x: jax.Array) -> jax.Array:
            layer = {name: (frozen[name], *adapters[name]) for name in frozen}
            return _energy(_gated(x, layer, lambda x, w: x @ w[0] + 2 * (x @ w[1] @ w[2])))

        return jax.value_and_grad(wrap(loss))(adapters, x)

    frozen = _gated_weights(size)
    adapters = {name: (_spec(w.shape[0], 16), _spec(16, w.shape[1])) for name, w in frozen.items()}
    return step, (adapters, frozen, size.tokens())


def f32_layer(size: Size) -> Model:
    """Training in f32."""
    w = _spec(size.width, size.width, dtype=F32)
    return _training(lambda w, x: _energy(jnp.tanh(x @ w)), w, size.tokens(F32))


def _layers(size: Size, layer: Any, dot: Callable[..., jax.Array]) -> Model:
    def model(layers: Any, x: jax.Array) -> jax.Array:
        return functools.reduce(functools.partial(_gated, dot=dot), layers, x)

    return _decoding(model, [layer] * size.layers, _spec(size.decoded, size.width))


def own_int8_weights(size: Size) -> Model:
    """Decoding with int8 weights and a scale for each column."""
    codes = _gated_weights(size, dtype=jnp.int8)
    layer = {name: (w, _spec(w.shape[1])) for name, w in codes.items()}
    return _layers(size, layer, lambda x, w: x @ (w[0].astype(BF16) * w[1]))


def master_weights_decode(size: Size) -> Model:
    """Decoding in bf16 with f32 weights."""
    return _layers(size, _gated_weights(size, dtype=F32), lambda x, w: x @ w.astype(BF16))


def scan_decode(size: Size) -> Model:
    """Decoding through stacked bf16 layers."""

    def model(stack: Any, x: jax.Array) -> jax.Array:
        return lax.scan(lambda x, w: (_gated(x, w), None), x, stack)[0]

    return _decoding(model, _gated_weights(size, size.layers), _spec(size.decoded, size.width))


def kv_cache(size: Size) -> Model:
    """Decoding with f32 probabilities on a bf16 cache, whose tokens come before its heads."""

    def model(layers: Any, caches: Any, x: jax.Array) -> jax.Array:
        for w, (keys, values) in zip(layers, caches, strict=True):
            q = jnp.einsum("bd,dhk->bhk", _norm(x), w["q"])
            scores = jnp.einsum("bhk,bshk->bhs", q, keys).astype(F32) * HEAD**-0.5
            h = jnp.einsum("bhs,bshk->bhk", jax.nn.softmax(scores), values).astype(BF16)
            x = _gated(x + jnp.einsum("bhk,hkd->bd", h, w["out"]), w)
        return x

    heads = size.width // HEAD
    layer = {"q": _spec(size.width, heads, HEAD), "out": _spec(heads, HEAD, size.width)}
    cache, x = _spec(size.decoded, size.context, heads, HEAD), _spec(size.decoded, size.width)
    layers, caches = [layer | _gated_weights(size)] * size.layers, [(cache, cache)] * size.layers
    return _decoding(model, layers, caches, x)


MODELS = {
    "train-nnx-tied": nnx_tied_embeddings,
    "train-linen-master": linen_master_weights,
    "train-equinox": equinox_mlp,
    "train-scan-remat": scan_and_remat,
    "train-descent": gradient_descent,
    "train-lora": lora,
    "train-f32": f32_layer,
    "decode-int8": own_int8_weights,
    "decode-master": master_weights_decode,
    "decode-kv-cache": kv_cache,
    "decode-linen": linen_decode,
    "decode-scan": scan_decode,
}
