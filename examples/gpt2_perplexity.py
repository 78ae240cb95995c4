"""The perplexity of the pretrained GPT-2 in f32, and under each recipe through `mx.accelerate`.

This needs `huggingface_hub` and `tokenizers>=1`, and downloads 550 MB once. It exits with 1 if a
recipe is over 1.06x of f32.
"""

import functools
import sys

import gpt2
import jax
import numpy as np

import mircuda_jax as mx

RECIPES = ("fp8", "fp8_rowwise", "fp8_tensorwise", "int8")
LIMIT = 1.06


def perplexities(weights: gpt2.Weights, sequences: np.ndarray, heads: int) -> dict[str, float]:
    model = functools.partial(gpt2.loss, heads=heads)
    with jax.default_matmul_precision("highest"):
        results = {"f32": gpt2.perplexity(model, weights, sequences)}
    for recipe in RECIPES:
        results[recipe] = gpt2.perplexity(mx.accelerate(model, recipe=recipe), weights, sequences)
    return results


def main() -> None:
    arguments = gpt2.text_parser(__doc__).parse_args()
    weights, heads, _, sequences = gpt2.load(arguments.text, arguments.sequences)
    results = perplexities(weights, sequences, heads)
    print(f"{gpt2.MODEL}, {sequences.size} tokens, on {jax.devices()[0].device_kind}")
    for name, value in results.items():
        print(f"{name:15} perplexity {value:6.2f}  {value / results['f32']:.3f}x")
    sys.exit(not all(value <= LIMIT * results["f32"] for value in results.values()))


if __name__ == "__main__":
    main()
