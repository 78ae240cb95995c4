"""Draws the headline speed-ups as bars."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

# A suite of whole steps and one of our contenders in it.
HEADLINES = {
    ("decoder", "bf16"): "Training a decoder in bf16",
    ("decoder", "fp8"): "Training a decoder in FP8",
    ("scanned", "bf16"): "Training a decoder under scan in bf16",
    ("scanned", "fp8"): "Training a decoder under scan in FP8",
    ("encoder", "bf16"): "Training an encoder in bf16",
    ("encoder", "fp8"): "Training an encoder in FP8",
    ("decoding", "fp8"): "Decoding with FP8 weights",
    ("decoding", "int4"): "Decoding with int4 weights",
}


def draw(speedups: Mapping[str, Mapping[str, float]], device: str, file: Path) -> None:
    """One bar for each headline that was measured. The line marks plain JAX's speed."""
    rows = [
        (work, speedups[suite][label])
        for (suite, label), work in HEADLINES.items()
        if label in speedups.get(suite, ())
    ]
    figure = Figure(figsize=(9, 0.8 + 0.32 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for work, speedup in rows:
        axes.barh(work, speedup, color="#1f5fa8" if speedup >= 1 else "#8a94a0")
        axes.text(max(speedup, 1) + 0.02, work, f"{speedup:.2f}x", va="center")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlim(0, 1.15 * max([1, *(speedup for _, speedup in rows)]))
    axes.set_xlabel(f"Speed over plain JAX in bf16, on {device}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file)
