"""Draws the curves that train_transformer.py saved, as an SVG file beside them."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

# The FP8 lines are thinner, so that the bf16 ones show from under them.
STYLES = {"bf16": {"color": "#1f5fa8", "lw": 3}, "fp8": {"color": "#e0701a", "lw": 1.5}}


def plot(curves: dict[str, Any]) -> Figure:
    """Training losses are averaged over the steps between two held-out ones."""
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "Step", "ylabel": "Loss, nats per byte"})
    for name, curve in curves.items():
        steps, held_out = np.array(curve["held_out"]).T
        parts = np.split(np.array(curve["training"]), steps[:-1].astype(int))
        middles, means = steps - [len(part) / 2 for part in parts], [part.mean() for part in parts]
        axes.plot(steps, held_out, label=f"{name}, held out: {held_out[-1]:.3f}", **STYLES[name])
        axes.plot(middles, means, "--", label=f"{name}, training: {means[-1]:.3f}", **STYLES[name])
    axes.grid(axis="y", color="#ddd")
    axes.legend()
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("curves", type=Path, help="a JSON file")
    path = parser.parse_args().curves
    plot(json.loads(path.read_text())).savefig(path.with_suffix(".svg"))
