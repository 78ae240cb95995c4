"""Times the candidate plans of some shapes, and scores the planner's choices.

The shapes are drawn, with a seed, from the layers of public models: by default, of models that the
planner was not fitted to.
"""

import argparse
import os
from pathlib import Path

from benchmarks.planner import sweep
from benchmarks.planner.cases import MODELS, draw_cases
from benchmarks.planner.timings import Timings, summary
from mircuda_jax._planning.device import cuda_device


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planner", description=__doc__)
    parser.add_argument("--models", choices=MODELS, default="held-out")
    parser.add_argument("--shapes", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plans", type=int, help="time only so many, those predicted fastest")
    parser.add_argument("--save", type=Path, default=os.devnull, help="a .jsonl file of timings")
    arguments = parser.parse_args()
    if arguments.shapes < 1 or (arguments.plans is not None and arguments.plans < 2):
        parser.error("the sweep needs at least one shape and two plans")
    device = cuda_device()
    if device is None or not device.is_hopper:
        parser.exit(1, "The sweep needs a Hopper GPU, and JAX sees none.\n")

    cases = draw_cases(arguments.models, arguments.shapes, arguments.seed)
    ranked = {case: sweep.ranked_plans(case, device) for case in cases}
    programs = {case: sweep.lower(case, ranked[case][: arguments.plans]) for case in ranked}
    sweep.compile_kernels(each for plans in programs.values() for each in plans.values())
    print("| Shape | Kind | Plans timed | Chosen | Best | Loss | Best plan |\n" + "|---" * 7 + "|")
    losses = []
    with arguments.save.open("w", buffering=1) as file:
        for case, plans in ranked.items():
            times = sweep.time_plans(case, programs[case])
            timings = Timings(case, device, len(plans), times)
            file.write(timings.as_line())
            losses.append(timings.loss(timings.chosen))
            print(
                f"| {case.m}x{case.n}x{case.k} | {case.kind} | {len(times)} of {len(plans)}"
                f" | {times[timings.chosen]:.1f} | {times[timings.best]:.1f} | {losses[-1]:.1%}"
                f" | {timings.best} |",
                flush=True,
            )
    print(f"\nLoss on {len(losses)} shapes of {arguments.models} models: {summary(losses)}.")
    if arguments.plans:
        print(
            f"Only the {arguments.plans} plans predicted fastest were timed for each shape. Another"
            " may be faster still, so these losses are lower bounds."
        )


if __name__ == "__main__":
    main()
