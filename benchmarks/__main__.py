"""Races mircuda_jax against jnp.dot, and against cuBLAS and DeepGEMM where they are installed.

Prints a Markdown table for each suite: microseconds of GPU time, then how many times faster each of
our contenders is than the fastest rival.
"""

import argparse
import json
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax

import mircuda_jax as mx
from benchmarks.harness import peers
from benchmarks.harness.clock import race
from benchmarks.models import races, steps
from benchmarks.products import dense, fused, packed, ragged

SUITES = {**dense.SUITES, **ragged.SUITES, **fused.SUITES, **packed.SUITES}
STEPS = list(dict.fromkeys(map(races.suite_of, races.CONFIGS)))


def print_row(cells: Iterable[str]) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def run_suite(name: str) -> dict[str, Any]:
    """Prints the table, and returns its times by shape and our contenders' mean speed-ups."""
    build, shapes = SUITES[name]
    print(f"\n### {name}\n")
    speedups: dict[str, list[float]] = {}
    microseconds = {}
    for shape in shapes:
        entry = build(*shape)
        sizes = "x".join(map(str, shape))
        times = microseconds[sizes] = race({**entry.ours, **entry.rivals, **entry.others})
        compared = entry.ours if entry.rivals else {}
        if shape == shapes[0]:
            header = ["Shape", *times, *(f"speed-up, {label}" for label in compared)]
            print_row(header)
            print_row("---" for _ in header)
        for label in compared:
            best = min(times[rival] for rival in entry.rivals)
            speedups.setdefault(label, []).append(best / times[label])
        ratios = [f"{values[-1]:.2f}" for values in speedups.values()]
        print_row([sizes, *(f"{time:.1f}" for time in times.values()), *ratios])
    means = {label: statistics.geometric_mean(each) for label, each in speedups.items()}
    if means and len(shapes) > 1:
        print_row(["Geometric mean", *[""] * len(times), *(f"**{x:.3f}**" for x in means.values())])
    return {"microseconds": microseconds, "speedups": means}


def run_steps(suite: str) -> dict[str, Any]:
    """As `run_suite`, for a suite of whole steps."""
    print(f"\n### {suite}\n")
    results = steps.run([name for name in races.CONFIGS if races.suite_of(name) == suite])
    return {"microseconds": results.microseconds, "speedups": results.speedups[suite]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    known = [*SUITES, *STEPS]
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(known)}; by default all")
    parser.add_argument("--chart", type=Path, help="an SVG file for the headline speed-ups")
    parser.add_argument("--save", type=Path, help="a JSON file for every time and mean speed-up")
    parser.add_argument("--no-peers", action="store_true", help="race only against JAX")
    arguments = parser.parse_args()
    names = arguments.suites or known
    if unknown := [name for name in names if name not in known]:
        parser.error(f"unknown suite {unknown[0]}: choose from {', '.join(known)}")
    if jax.default_backend() != "gpu":
        parser.exit(1, "The benchmarks need a CUDA GPU, and JAX sees none.\n")
    if arguments.chart:
        from benchmarks.harness import chart  # which needs matplotlib
    if not arguments.no_peers:
        peers.invite()
    device, suites = jax.devices()[0].device_kind, {}
    print(f"{device}, jax {jax.__version__}, mircuda_jax {mx.__version__}")
    for name in names:
        with mx.options(fallback="error"):
            suites[name] = run_steps(name) if name in STEPS else run_suite(name)
        if arguments.save:  # each time, so that a run that is cut short leaves what it has
            saved = {"device": device, "jax": jax.__version__, "suites": suites}
            arguments.save.write_text(json.dumps(saved, indent=1) + "\n")
    if arguments.chart:
        chart.draw({name: suites[name]["speedups"] for name in names}, device, arguments.chart)


if __name__ == "__main__":
    main()
