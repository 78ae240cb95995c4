"""Times every candidate plan of some shapes, and scores the planner's choices.

The shapes are drawn, with a seed, from the layers of public models. The planner was fitted to other
draws from the same layers, so a new seed repeats some of them.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import json
import multiprocessing
import random
import statistics
from pathlib import Path

import jax

import mircuda_jax as mx
from benchmarks.clock import race
from benchmarks.suites import normal
from mircuda_jax import _ffi, _options
from mircuda_jax._cuda import runtime as _runtime
from mircuda_jax._planning import planner as _planner
from mircuda_jax._planning.plans import Plan, Problem, Side, ceil_div, describe, product_constants

# The width, the width of the joined queries, keys and values, and that of the MLP.
MODELS = {
    "GPT-2 large": (1280, 3840, 5120),
    "BERT-large": (1024, 3072, 4096),
    "Qwen2.5-0.5B": (896, 1152, 4864),
    "Qwen2.5-7B": (3584, 4608, 18944),
    "Qwen3-32B": (5120, 10240, 25600),
    "Gemma-2-2B": (2304, 4096, 9216),
    "Phi-3-mini": (3072, 9216, 8192),
    "Llama-2-13B": (5120, 15360, 13824),
    "Llama-3.2-1B": (2048, 3072, 8192),
    "Falcon-7B": (4544, 4672, 18176),
}
ROWS = (1, 4, 24, 48, 96, 200, 384, 777, 1536, 3000, 6144)
# Plain weights [K, N] and [N, K]; quantized weights with plain and with quantized tokens.
KINDS = ("bf16", "bf16 w.T", "fp8 weights", "fp8")


@dataclasses.dataclass(frozen=True)
class Case:
    kind: str
    m: int
    n: int
    k: int

    @property
    def problem(self) -> Problem:
        sizes, fp8 = (1, self.m, self.n, self.k), Side("e4m3")
        if self.kind.startswith("bf16"):
            return Problem(*sizes, Side("bf16"), Side("bf16", self.kind == "bf16 w.T"), "bf16")
        problem = Problem(*sizes, fp8, fp8, "bf16", "block_scaled")
        if self.kind == "fp8":
            return dataclasses.replace(problem, scales_in_boxes=ceil_div(self.k, 128) % 4 == 0)
        return dataclasses.replace(problem, raw_tokens="bf16", scales_in_runs=self.m % 4 == 0)

    def plans(self) -> list[Plan]:
        return list(dict.fromkeys(_planner.candidates(self.problem, _options.current().target())))


def draw_cases(count: int, seed: int) -> list[Case]:
    layers = [
        layer
        for width, joined, hidden in MODELS.values()
        for layer in ((joined, width), (width, width), (hidden, width), (width, hidden))
    ]
    draw = random.Random(seed)
    return [Case(KINDS[i % 4], draw.choice(ROWS), *draw.choice(layers)) for i in range(count)]


def compile_kernels(cases: list[Case]) -> None:
    kernels = {
        describe(plan.family, product_constants(case.problem, plan), {})
        for case in cases
        for plan in case.plans()
    }
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(None, context, _runtime.find_toolchain) as pool:
        list(pool.map(_compile, kernels))


def _compile(kernel: str) -> None:
    _ffi.fill_cache(kernel, 90)


def time_plans(case: Case) -> dict[Plan, float]:
    is_transposed = case.kind == "bf16 w.T"
    x, w = normal(case.m, case.k), normal(*(case.k, case.n)[:: -1 if is_transposed else 1])
    operands = (
        mx.quantize(x) if case.kind == "fp8" else x,
        mx.quantize_weight(w) if case.kind.startswith("fp8") else w,
    )
    compiling = {}
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for plan in case.plans():
            with _options.override(plan=plan):
                product = jax.jit(lambda x, w: mx.dot(x, w.T if is_transposed else w))
                compiling[plan] = pool.submit(product.lower(*operands).compile)
    thunks = {plan: functools.partial(job.result(), *operands) for plan, job in compiling.items()}
    return race(thunks, rounds=5)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planner", description=__doc__)
    parser.add_argument("--shapes", type=int, default=40)
    parser.add_argument("--seed", type=int, default=9, help="0 to 8 went into the planner's rates")
    parser.add_argument("--save", type=Path, help="a file for every timing, as lines of JSON")
    arguments = parser.parse_args()
    if jax.default_backend() != "gpu":
        parser.exit(1, "The sweep needs a Hopper GPU, and JAX sees none.\n")
    cases, losses = draw_cases(arguments.shapes, arguments.seed), []
    compile_kernels(cases)
    print("| Shape | Kind | Plans | Chosen | Best | Loss | Best plan |\n" + "|---" * 7 + "|")
    for case in cases:
        times = time_plans(case)
        best = min(times, key=times.__getitem__)
        chosen = times[_planner.choose_plan(case.problem, _options.current().target())]
        losses.append(chosen / times[best] - 1)
        print(
            f"| {case.m}x{case.n}x{case.k} | {case.kind} | {len(times)} | {chosen:.1f}"
            f" | {times[best]:.1f} | {losses[-1]:.1%} | {best} |",
            flush=True,
        )
        if arguments.save:
            with arguments.save.open("a") as file:
                for plan, time in times.items():
                    print(json.dumps([vars(case), plan.family, vars(plan), time]), file=file)
    print(f"\nLoss: {statistics.mean(losses):.1%} on average, {max(losses):.1%} at worst")


if __name__ == "__main__":
    main()
