"""Races mircuda_jax against jnp.dot, and against cuBLAS and DeepGEMM where they are installed.

Prints a Markdown table for each suite: microseconds of GPU time, then how many times faster each of
our contenders is than the fastest rival.
"""

import argparse
import statistics
from collections.abc import Iterable
from pathlib import Path

import jax

import mircuda_jax as mx
from benchmarks import chart, fused, models, ragged, suites
from benchmarks.clock import race

SUITES = {**suites.SUITES, **ragged.SUITES, **fused.SUITES, **models.SUITES}


def print_row(cells: Iterable[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def run_suite(name: str) -> dict[tuple[str, str], float]:
    """Prints the table, and returns the mean speed-up of each of our contenders."""
    build, shapes = SUITES[name]
    print(f"\n### {name}\n")
    speedups: dict[str, list[float]] = {}
    for shape in shapes:
        entry = build(*shape)
        times = race({**entry.ours, **entry.rivals, **entry.others})
        compared = entry.ours if entry.rivals else {}
        if shape == shapes[0]:
            header = ["Shape", *times, *(f"speed-up, {label}" for label in compared)]
            print_row(header)
            print_row("---" for _ in header)
        for label in compared:
            best = min(times[rival] for rival in entry.rivals)
            speedups.setdefault(label, []).append(best / times[label])
        ratios = [f"{values[-1]:.2f}" for values in speedups.values()]
        print_row(["x".join(map(str, shape)), *(f"{time:.1f}" for time in times.values()), *ratios])
    means = {(name, label): statistics.geometric_mean(each) for label, each in speedups.items()}
    if means and len(shapes) > 1:
        print_row(["Geometric mean", *[""] * len(times), *(f"**{x:.3f}**" for x in means.values())])
    return means


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument("--chart", type=Path, help="an SVG file for the headline speed-ups")
    arguments = parser.parse_args()
    names = arguments.suites or list(SUITES)
    if unknown := [name for name in names if name not in SUITES]:
        parser.error(f"unknown suite {unknown[0]}: choose from {', '.join(SUITES)}")
    if jax.default_backend() != "gpu":
        parser.exit(1, "The benchmarks need a CUDA GPU, and JAX sees none.\n")
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, mircuda_jax {mx.__version__}")
    with mx.options(fallback="error"):
        speedups = {key: mean for name in names for key, mean in run_suite(name).items()}
    if arguments.chart:
        arguments.chart.write_text(chart.draw(speedups, jax.devices()[0].device_kind))


if __name__ == "__main__":
    main()
