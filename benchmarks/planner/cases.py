"""The products that the sweep times: layers of public models, at several numbers of tokens."""

import dataclasses
import random

from mircuda_jax._planning.problems import Problem, Side, ceil_div

# The width, the width of the joined queries, keys and values, and that of the MLP.
MODELS = {
    # The planner's rates were fitted to layers of these.
    "fitted": {
        "GPT-2 large": (1280, 3840, 5120),
        "BERT-large": (1024, 3072, 4096),
        "Qwen2.5-0.5B": (896, 1152, 4864),
        "Qwen2.5-7B": (3584, 4608, 18944),
        "Qwen3-32B": (5120, 10240, 25600),
        "Gemma-2-2B": (2304, 4096, 9216),
        "Phi-3-mini": (3072, 9216, 8192),
        "Llama-2-13B": (5120, 15360, 13824),
        "Llama-3.2-1B": (2048, 3072, 8192),
        "Falcon-7B": (4544, 4672, 18176),
    },
    # These share no width with those or with the suites' models, and the fit refuses them.
    "held-out": {
        "SmolLM2-360M": (960, 1600, 2560),
        "Gemma-3-1B": (1152, 1536, 6912),
        "GPT-2 XL": (1600, 4800, 6400),
        "Qwen3-4B": (2560, 6144, 9728),
        "Gemma-3-12B": (3840, 8192, 15360),
        "Gemma-3-27B": (5376, 8192, 21504),
        "GPT-NeoX-20B": (6144, 18432, 24576),
        "LLaMA-33B": (6656, 19968, 17920),
    },
}
ROWS = (1, 4, 24, 48, 96, 200, 384, 777, 1536, 3000, 6144)
# Plain weights [K, N] and [N, K]; quantized weights with plain and with quantized tokens.
KINDS = ("bf16", "bf16 w.T", "fp8 weights", "fp8")


@dataclasses.dataclass(frozen=True)
class Case:
    kind: str
    m: int
    n: int
    k: int

    @property
    def problem(self) -> Problem:
        sizes, fp8 = (1, self.m, self.n, self.k), Side("e4m3")
        if self.kind.startswith("bf16"):
            return Problem(*sizes, Side("bf16"), Side("bf16", self.kind == "bf16 w.T"), "bf16")
        problem = Problem(*sizes, fp8, fp8, "bf16", "block_scaled")
        if self.kind == "fp8":
            return dataclasses.replace(problem, scales_in_boxes=ceil_div(self.k, 128) % 4 == 0)
        return dataclasses.replace(problem, raw_tokens="bf16", scales_in_runs=self.m % 4 == 0)

    @property
    def is_held_out(self) -> bool:
        return (self.n, self.k) in layers("held-out")


def layers(models: str) -> list[tuple[int, int]]:
    """The (N, K) of each product in those models."""
    return [
        layer
        for width, joined, hidden in MODELS[models].values()
        for layer in ((joined, width), (width, width), (hidden, width), (width, hidden))
    ]


def draw_cases(models: str, count: int, seed: int) -> list[Case]:
    draw, sizes = random.Random(seed), layers(models)
    return [Case(KINDS[i % 4], draw.choice(ROWS), *draw.choice(sizes)) for i in range(count)]
