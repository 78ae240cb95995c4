"""The pretrained GPT-2 in plain JAX, for two examples. The model knows nothing of mircuda_jax.

`load` needs `huggingface_hub` and `tokenizers>=1`, and downloads 550 MB once.
"""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mircuda_jax import load_safetensors

MODEL = "openai-community/gpt2"

Weights = dict[str, Any]


def layer_norm(x: jax.Array, weights: Weights, name: str) -> jax.Array:
    y = x.astype(jnp.float32)
    y = (y - y.mean(-1, keepdims=True)) * lax.rsqrt(y.var(-1, keepdims=True) + 1e-5)
    return (y * weights[f"{name}.weight"] + weights[f"{name}.bias"]).astype(x.dtype)


def dense(x: jax.Array, weights: Weights, name: str) -> jax.Array:
    with jax.named_scope(name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def forward(
    weights: Weights, tokens: jax.Array, heads: int, cache: Any = None, start: Any = 0
) -> tuple[jax.Array, Any]:
    """The logits after each token, and the cache with their keys and values, from `start` on."""
    positions = start + jnp.arange(len(tokens))

    def block(carry: Any, w: Weights) -> tuple[Any, None]:
        x, cache, layer = carry
        qkv = dense(layer_norm(x, w, "ln_1"), w, "attn.c_attn").reshape(len(x), 3, heads, -1)
        keys_and_values = qkv[:, 1:]
        if cache is not None:
            cache = lax.dynamic_update_slice(cache, keys_and_values[None], (layer, start, 0, 0, 0))
            keys_and_values = cache[layer]
        mask = jnp.arange(len(keys_and_values)) <= positions[:, None]
        attended = jax.nn.dot_product_attention(
            qkv[:, 0], *jnp.unstack(keys_and_values, axis=1), mask=mask
        )
        x += dense(attended.reshape(x.shape), w, "attn.c_proj")
        hidden = jax.nn.gelu(dense(layer_norm(x, w, "ln_2"), w, "mlp.c_fc"))
        return (x + dense(hidden, w, "mlp.c_proj"), cache, layer + 1), None

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][positions]
    (x, cache, _), _ = lax.scan(block, (x, cache, 0), weights["blocks"])
    x = layer_norm(x, weights, "ln_f")
    return jnp.dot(x, weights["wte.weight"].T, preferred_element_type=jnp.float32), cache


def loss(weights: Weights, tokens: jax.Array, *, heads: int) -> jax.Array:
    """The mean negative log-likelihood of each token of a sequence, given those before it."""
    logits, _ = forward(weights, tokens, heads)
    return -jnp.take_along_axis(jax.nn.log_softmax(logits[:-1]), tokens[1:, None], -1).mean()


def generate(weights: Weights, prompt: jax.Array, *, heads: int, count: int) -> jax.Array:
    """The `count` tokens after a prompt, each the likeliest."""
    gains = weights["blocks"]["ln_1.weight"]
    (layers, width), length = gains.shape, len(prompt) + count
    empty = jnp.zeros((layers, length, 2, heads, width // heads), gains.dtype)

    def step(carry: Any, position: jax.Array) -> tuple[Any, jax.Array]:
        token, cache = carry
        logits, cache = forward(weights, token[None], heads, cache, position)
        return (logits[0].argmax(), cache), logits[0].argmax()

    logits, cache = forward(weights, prompt, heads, empty)
    first = logits[-1].argmax()
    return jnp.append(first, lax.scan(step, (first, cache), jnp.arange(len(prompt), length - 1))[1])


def perplexity(function: Callable[..., jax.Array], weights: Weights, sequences: Any) -> float:
    jitted = jax.jit(function)
    return math.exp(np.mean([jitted(weights, tokens) for tokens in sequences]))


def stack_blocks(checkpoint: Weights, layers: int) -> Weights:
    """Joins `h.0.name`, `h.1.name` and so on into `blocks[name]`, to scan over."""
    names = [name[4:] for name in checkpoint if name.startswith("h.0.") and name != "h.0.attn.bias"]
    blocks = {x: jnp.stack([checkpoint[f"h.{i}.{x}"] for i in range(layers)]) for x in names}
    return {name: w for name, w in checkpoint.items() if name[:2] != "h."} | {"blocks": blocks}


class Pretrained(NamedTuple):
    weights: Weights  # in f32
    heads: int
    tokenizer: Any
    sequences: np.ndarray  # of the text


def text_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("opticks.txt"))
    parser.add_argument("--sequences", type=int, default=4, help="of 1024 tokens, spread evenly")
    return parser


def load(text: Path, count: int) -> Pretrained:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    # The book's line breaks and its marks for italics are not language.
    words = text.read_text(encoding="utf-8").replace("_", "").split()
    tokens, length = np.array(tokenizer.encode(" ".join(words)).ids), config["n_positions"]
    if not 0 < count <= len(tokens) // length:
        raise SystemExit(f"the text has {len(tokens) // length} sequences, not {count}")
    sequences = np.stack([part[-length:] for part in np.array_split(tokens, count)])
    checkpoint = load_safetensors(hf_hub_download(MODEL, "model.safetensors"))
    weights = stack_blocks(checkpoint, config["n_layer"])
    return Pretrained(weights, config["n_head"], tokenizer, sequences)
