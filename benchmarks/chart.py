"""Draws the headline speed-ups as bars, in SVG."""

from collections.abc import Mapping

# A suite and one of our contenders in it: what it does, and whom it races.
HEADLINES = {
    ("bf16-large", "mx"): ("Large bf16 products", "best of XLA, cuBLAS, DeepGEMM"),
    ("bf16-decode", "mx"): ("Decoding in bf16", "best of XLA, cuBLAS, DeepGEMM"),
    ("fp8-large", "mx"): ("Large FP8 products", "DeepGEMM"),
    ("fp8-decode", "mx"): ("Decoding with FP8 weights", "DeepGEMM"),
    ("ragged-bf16", "mx"): ("Experts in bf16", "best of PyTorch, DeepGEMM"),
    ("ragged-fp8", "mx"): ("Experts in FP8", "DeepGEMM"),
    ("fused-gelu", "mx"): ("Bias and GELU", "XLA"),
    ("fused-swiglu", "mx"): ("SwiGLU", "XLA"),
    ("train", "fp8"): ("Training a layer in FP8", "XLA in bf16"),
    ("model-train", "fp8"): ("Training Llama blocks in FP8", "XLA in bf16"),
    ("model-decode", "fp8 loop"): ("Decoding Llama blocks in FP8", "XLA in bf16"),
}
LEFT, UNIT, ROW, TOP, WIDTH = 210, 200, 26, 30, 820


def draw(speedups: Mapping[tuple[str, str], float], device: str) -> str:
    """One bar for each headline that was measured. The line marks the rival's speed."""
    rows = [(*words, speedups[key]) for key, words in HEADLINES.items() if key in speedups]
    bottom, level = TOP + ROW * len(rows), LEFT + UNIT
    parts = [
        f'<text x="{level}" y="18" text-anchor="middle">The rival\'s speed, on {device}</text>'
    ]
    for i, (work, rival, speedup) in enumerate(rows):
        y, end = TOP + ROW * i, LEFT + round(UNIT * speedup)
        colour = "#1f5fa8" if speedup >= 1 else "#8a94a0"
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 15}" text-anchor="end">{work}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{end - LEFT}" height="20" fill="{colour}"/>',
            f'<text x="{max(end, level) + 8}" y="{y + 15}">{speedup:.2f}x {rival}</text>',
        ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 10}"'
            ' font-family="sans-serif" font-size="13">',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            f'<line x1="{level}" x2="{level}" y1="{TOP - 6}" y2="{bottom}" stroke="black"/>',
            "</svg>\n",
        ]
    )
