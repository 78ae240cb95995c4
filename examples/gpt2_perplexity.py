"""The perplexity of the pretrained GPT-2 in f32, and under each recipe through `mx.accelerate`.

The model is plain JAX and knows nothing of mircuda_jax. This needs `huggingface_hub` and
`tokenizers>=1`, and downloads 550 MB once. It exits with 1 if a recipe is over 1.06x of f32.
"""

import argparse
import functools
import json
import math
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import mircuda_jax as mx

MODEL = "openai-community/gpt2"
RECIPES = ("fp8", "fp8_rowwise", "fp8_tensorwise", "int8")
LIMIT = 1.06

Weights = dict[str, Any]


def stack_blocks(checkpoint: Weights, layers: int) -> Weights:
    """Joins `h.0.name`, `h.1.name` and so on into `blocks[name]`, to scan over."""
    names = [name[4:] for name in checkpoint if name.startswith("h.0.") and name != "h.0.attn.bias"]
    blocks = {x: jnp.stack([checkpoint[f"h.{i}.{x}"] for i in range(layers)]) for x in names}
    return {name: w for name, w in checkpoint.items() if name[:2] != "h."} | {"blocks": blocks}


def layer_norm(x: jax.Array, weights: Weights, name: str) -> jax.Array:
    x = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
    return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def dense(x: jax.Array, weights: Weights, name: str) -> jax.Array:
    with jax.named_scope(name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def loss(weights: Weights, tokens: jax.Array, *, heads: int) -> jax.Array:
    """The mean negative log-likelihood of each token of a sequence, given those before it."""

    def block(x: jax.Array, w: Weights) -> tuple[jax.Array, None]:
        qkv = dense(layer_norm(x, w, "ln_1"), w, "attn.c_attn").reshape(len(x), 3, heads, -1)
        attended = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=1), is_causal=True)
        x += dense(attended.reshape(x.shape), w, "attn.c_proj")
        hidden = jax.nn.gelu(dense(layer_norm(x, w, "ln_2"), w, "mlp.c_fc"))
        return x + dense(hidden, w, "mlp.c_proj"), None

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]
    x, _ = jax.lax.scan(block, x, weights["blocks"])
    logits = layer_norm(x, weights, "ln_f") @ weights["wte.weight"].T
    return -jnp.take_along_axis(jax.nn.log_softmax(logits[:-1]), tokens[1:, None], -1).mean()


def perplexities(weights: Weights, sequences: np.ndarray, heads: int) -> dict[str, float]:
    model = functools.partial(loss, heads=heads)

    def perplexity(function: Any) -> float:
        jitted = jax.jit(function)
        return math.exp(np.mean([jitted(weights, tokens) for tokens in sequences]))

    with jax.default_matmul_precision("highest"):
        exact = perplexity(model)
    return {"f32": exact} | {r: perplexity(mx.accelerate(model, recipe=r)) for r in RECIPES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("opticks.txt"))
    parser.add_argument("--sequences", type=int, default=4, help="of 1024 tokens, spread evenly")
    arguments = parser.parse_args()

    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    # The book's line breaks and its marks for italics are not language.
    words = arguments.text.read_text(encoding="utf-8").replace("_", "").split()
    tokens, length = np.array(tokenizer.encode(" ".join(words)).ids), config["n_positions"]
    if not 0 < arguments.sequences <= len(tokens) // length:
        parser.error(f"the text has {len(tokens) // length} sequences, not {arguments.sequences}")
    sequences = np.stack([part[-length:] for part in np.array_split(tokens, arguments.sequences)])

    checkpoint = mx.load_safetensors(hf_hub_download(MODEL, "model.safetensors"))
    results = perplexities(stack_blocks(checkpoint, config["n_layer"]), sequences, config["n_head"])
    print(f"{MODEL}, {sequences.size} tokens, on {jax.devices()[0].device_kind}")
    for name, value in results.items():
        print(f"{name:15} perplexity {value:6.2f}  {value / results['f32']:.3f}x")
    sys.exit(not all(value <= LIMIT * results["f32"] for value in results.values()))


if __name__ == "__main__":
    main()
