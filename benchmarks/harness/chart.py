"""Draws the headline speed-ups as bars."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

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
    ("decoder", "fp8"): ("Training a decoder in FP8", "XLA in bf16"),
    ("encoder", "fp8"): ("Training an encoder in FP8", "XLA in bf16"),
    ("decoding", "fp8"): ("A decoding step in FP8", "XLA in bf16"),
}


def draw(speedups: Mapping[str, Mapping[str, float]], device: str, file: Path) -> None:
    """One bar for each headline that was measured. The line marks the rival's speed."""
    rows = [
        (*words, speedups[suite][label])
        for (suite, label), words in HEADLINES.items()
        if label in speedups.get(suite, ())
    ]
    figure = Figure(figsize=(9, 0.8 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for work, rival, speedup in rows:
        axes.barh(work, speedup, color="#1f5fa8" if speedup >= 1 else "#8a94a0")
        axes.text(max(speedup, 1) + 0.02, work, f"{speedup:.2f}x {rival}", va="center")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlim(0, 1.6 * max([1, *(speedup for *_, speedup in rows)]))
    axes.set_xlabel(f"Speed over the rival's, on {device}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file)
