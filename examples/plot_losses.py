"""Draws the curves that train_transformer.py saved, as an SVG file beside them."""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import numpy as np

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 640, 380, 60, 620, 20, 330
COLOURS = {"bf16": "#1f5fa8", "fp8": "#e0701a"}


def plot(curves: dict[str, Any]) -> str:
    """Training losses are averaged over the steps between two held-out ones."""
    lines = {}
    for name, curve in curves.items():
        steps, held_out = np.array(curve["held_out"]).T
        parts = np.split(np.array(curve["training"]), steps[:-1].astype(int))
        middles = steps - [len(part) / 2 for part in parts]
        lines[name, "held out"] = steps, held_out
        lines[name, "training"] = middles, np.array([part.mean() for part in parts])
    losses = np.concatenate([values for _, values in lines.values()])
    losses = losses[np.isfinite(losses)]  # a run that diverged is drawn up to there
    low, high, last = (
        math.floor(2 * losses.min()) / 2,
        math.floor(2 * losses.max() + 1) / 2,
        steps[-1],
    )

    def x(step: float) -> str:
        return f"{LEFT + (RIGHT - LEFT) * step / last:.1f}"

    def y(loss: float) -> str:
        return f"{BOTTOM - (BOTTOM - TOP) * (loss - low) / (high - low):.1f}"

    def text(x: Any, y: Any, words: str, anchor: str = "middle") -> str:
        return f'<text x="{x}" y="{y}" dy="4" text-anchor="{anchor}">{words}</text>'

    shapes = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>']
    for loss in np.arange(low, high + 0.25, 0.5):
        shapes += [f'<path d="M{LEFT} {y(loss)}H{RIGHT}" stroke="#ddd"/>']
        shapes += [text(LEFT - 8, y(loss), f"{loss:.1f}", "end")]
    shapes += [text(x(step), BOTTOM + 14, f"{step:.0f}") for step in np.linspace(0, last, 5)]
    shapes += [text((LEFT + RIGHT) / 2, BOTTOM + 36, "Step")]
    shapes += [f'<g transform="rotate(-90)">{text(-HEIGHT / 2, 14, "Loss, nats per byte")}</g>']
    for row, ((name, kind), (steps, values)) in enumerate(lines.items()):
        # The FP8 lines are thinner, so that the bf16 ones show from under them.
        style = (
            f'fill="none" stroke="{COLOURS[name]}" stroke-width="{3 if name == "bf16" else 1.5}"'
        )
        style += ' stroke-dasharray="5 4"' if kind == "training" else ""
        pairs = zip(steps, values, strict=True)
        points = " ".join(f"{x(step)},{y(loss)}" for step, loss in pairs if np.isfinite(loss))
        height = TOP + 16 + 18 * row
        shapes += [f'<polyline points="{points}" {style}/>']
        shapes += [f'<path d="M{RIGHT - 200} {height}h32" {style}/>']
        shapes += [text(RIGHT - 160, height, f"{name}, {kind}: {values[-1]:.3f}", "start")]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}"'
        ' font-family="sans-serif" font-size="13">\n' + "\n".join(shapes) + "\n</svg>\n"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("curves", type=Path, help="a JSON file")
    path = parser.parse_args().curves
    path.with_suffix(".svg").write_text(plot(json.loads(path.read_text())))
