"""Whole models against plain JAX.

`steps` races whole training and decoding steps. `no-harm` times unmodified models with and without
`accelerate`, `loss` times `linear_cross_entropy` against Optax, and `experts` times `moe` against
layers written by hand. `profile` lists where a step's time goes. `first-call` times compilation in
new processes, with the kernel cache empty, then full. `lowering` times the tracing and lowering of
deep models.
"""

import argparse
import sys

from benchmarks.models import lowering, races, steps
from benchmarks.models.first_call import fresh_thunk, print_first_calls
from benchmarks.models.profiles import print_profiles


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    jobs = parser.add_subparsers(dest="job", required=True)
    for name in "profile", "first-call":
        job = jobs.add_parser(name)
        job.add_argument("model", choices=races.CONFIGS)
        job.add_argument("contenders", nargs="+", help="as `steps` names them, such as fp8")
    of_steps, of_models, of_loss = map(jobs.add_parser, ("steps", "no-harm", "loss"))
    of_steps.add_argument("models", nargs="*", help="models or suites; by default all")
    of_steps.add_argument(
        "--without",
        nargs="+",
        default=[],
        choices=["unfused", "ungraphed", "bf16", "fp8", "int4"],
        help="leaves out such contenders",
    )
    of_models.add_argument("models", nargs="*", help="by default all")
    of_loss.add_argument("--chunks", type=int, nargs="+", default=[], help="other sizes, in tokens")
    jobs.add_parser("lowering").add_argument("--layers", type=int, nargs="+", default=[10, 100])
    of_experts = jobs.add_parser("experts")
    of_experts.add_argument("models", nargs="*", help="such as decode or step; by default all")
    for job in of_steps, of_models, of_loss, of_experts:
        job.add_argument("--tiny", action="store_true", help="at sizes that only show that it runs")
        job.add_argument("--profile", action="store_true", help="also list each side's kernels")
        job.add_argument("--timeline", action="store_true", help="and every launch, in order")
    return parser


def _chosen(wanted: list[str], models: list[str]) -> list[str]:
    """The models that are named, or whose suite is."""
    suites = list(dict.fromkeys(map(races.suite_of, models)))
    if unknown := [name for name in wanted if name not in models + suites]:
        sys.exit(f"unknown model {unknown[0]}: choose from {', '.join(suites + models)}")
    return [x for x in models if not wanted or x in wanted or races.suite_of(x) in wanted]


def main() -> None:
    arguments, failures = _parser().parse_args(), []
    if arguments.job == "first-call":
        for label in arguments.contenders:
            print_first_calls(arguments.model, label)
        return
    if arguments.job == "lowering":
        lowering.run(arguments.layers)
        return
    if arguments.job == "profile":
        print_profiles(
            {label: fresh_thunk(arguments.model, label) for label in arguments.contenders}
        )
        return
    if arguments.job == "steps":
        names = _chosen(arguments.models, list(races.CONFIGS))
        results = steps.run(names, arguments.tiny, arguments.without)
        thunks, failures = results.thunks, results.failures
    elif arguments.job == "loss":
        from benchmarks.models import loss  # which needs Optax

        thunks = loss.run(arguments.chunks, arguments.tiny)
    elif arguments.job == "experts":
        from benchmarks.models import experts  # which needs Optax

        thunks = experts.run(_chosen(arguments.models, list(experts.CASES)), arguments.tiny)
    else:
        from benchmarks.models import no_harm  # which needs Flax and Equinox

        thunks = no_harm.run(_chosen(arguments.models, list(no_harm.MODELS)), arguments.tiny)
    if arguments.profile or arguments.timeline:
        print_profiles(thunks, arguments.timeline)
    if failures:
        sys.exit(f"Failed: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
