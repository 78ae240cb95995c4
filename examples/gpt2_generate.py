"""Quantizes the pretrained GPT-2 and generates text, with speed, memory and perplexity beside bf16.

This needs `huggingface_hub` and `tokenizers>=1`, and downloads 550 MB once.
"""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import gpt2
import jax
import jax.numpy as jnp
import numpy as np

import mircuda_jax as mx

RECIPES = ("fp8", "int8", "fp8_weights", "int8_weights", "int4", "int4_fp8", "mxfp4", "nvfp4")


class Result(NamedTuple):
    tokens: list[int]
    tokens_per_second: float
    weight_bytes: int
    temporary_bytes: int
    perplexity: float


def serve(
    weights: gpt2.Weights,
    recipe: str | None,
    heads: int,
    prompt: np.ndarray,
    count: int,
    sequences: np.ndarray,
    where: Callable[[mx.Product], bool] | None = None,
) -> Result:
    """With no recipe, this is plain JAX."""
    loss: Any = functools.partial(gpt2.loss, heads=heads)
    generate: Any = functools.partial(gpt2.generate, heads=heads, count=count)
    if recipe:  # these two lines are all that quantized weights take
        weights = mx.quantize_params(loss, weights, prompt, recipe=recipe, where=where)
        loss, generate = mx.accelerate(loss), mx.accelerate(generate)

    compiled = jax.jit(generate).lower(weights, prompt).compile()
    compiled(weights, prompt).block_until_ready()
    start = time.perf_counter()
    tokens = compiled(weights, prompt).tolist()
    seconds = time.perf_counter() - start
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(weights))
    temporaries = compiled.memory_analysis().temp_size_in_bytes
    return Result(
        tokens, count / seconds, size, temporaries, gpt2.perplexity(loss, weights, sequences)
    )


def main() -> None:
    parser = gpt2.text_parser(__doc__)
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    parser.add_argument("--prompt", default="The light of the sun consists of rays")
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate")
    parser.add_argument("--embedding", action="store_true", help="quantize the tied table too")
    arguments = parser.parse_args()

    weights, heads, tokenizer, sequences = gpt2.load(arguments.text, arguments.sequences)
    weights = jax.tree.map(lambda w: w.astype(jnp.bfloat16), weights)
    prompt = np.array(tokenizer.encode(arguments.prompt).ids)
    if not 0 < len(prompt) < len(prompt) + arguments.tokens <= sequences.shape[1]:
        parser.error(f"give a prompt and some tokens, {sequences.shape[1]} at most between them")
    where = (lambda product: True) if arguments.embedding else None

    print(f"{gpt2.MODEL} on {jax.devices()[0].device_kind}, {sequences.size} tokens of text\n")
    print("| Recipe | Tokens/s | Weights, MB | Temporaries, MB | Perplexity | Against bf16 |")
    print("|---" * 6 + "|")
    results = {}
    for recipe in None, *arguments.recipes:
        x = serve(weights, recipe, heads, prompt, arguments.tokens, sequences, where)
        results[recipe or "bf16"] = x
        print(
            f"| {recipe or 'bf16'} | {x.tokens_per_second:.1f} | {x.weight_bytes / 1e6:.0f}"
            f" | {x.temporary_bytes / 1e6:.0f} | {x.perplexity:.2f}"
            f" | {x.perplexity / results['bf16'].perplexity:.3f}x |",
            flush=True,
        )
    for name, x in results.items():
        print(f"\n{name}: {arguments.prompt}{tokenizer.decode(x.tokens)}")


if __name__ == "__main__":
    main()
