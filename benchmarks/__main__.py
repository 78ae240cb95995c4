"""Races mircuda_jax against jnp.dot, and against cuBLAS and DeepGEMM where they are installed.

Prints a Markdown table for each suite: microseconds of GPU time, then how many times faster each of
our contenders is than the fastest rival.
"""

import argparse
import statistics
from collections.abc import Iterable

import jax

import mircuda_jax as mx
from benchmarks import fused, models, ragged, suites
from benchmarks.clock import race

SUITES = {**suites.SUITES, **ragged.SUITES, **fused.SUITES, **models.SUITES}


def print_row(cells: Iterable[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def run_suite(name: str) -> None:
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
    if speedups and len(shapes) > 1:
        means = [f"**{statistics.geometric_mean(values):.3f}**" for values in speedups.values()]
        print_row(["Geometric mean", *[""] * len(times), *means])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    names = parser.parse_args().suites or list(SUITES)
    if unknown := [name for name in names if name not in SUITES]:
        parser.error(f"unknown suite {unknown[0]}: choose from {', '.join(SUITES)}")
    if jax.default_backend() != "gpu":
        parser.exit(1, "The benchmarks need a CUDA GPU, and JAX sees none.\n")
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, mircuda_jax {mx.__version__}")
    with mx.options(fallback="error"):
        for name in names:
            run_suite(name)


if __name__ == "__main__":
    main()
