"""Compiles and times a case's product under each of its candidate plans."""

import concurrent.futures
import functools
import multiprocessing
import re
from collections.abc import Iterable
from typing import Any

import jax

import mircuda_jax as mx
from benchmarks.harness.clock import race
from benchmarks.harness.contenders import normal
from benchmarks.planner.cases import Case
from mircuda_jax import _ffi, _options
from mircuda_jax._cuda import runtime
from mircuda_jax._planning import costs, planner
from mircuda_jax._planning.device import Device
from mircuda_jax._planning.plans import Plan


def ranked_plans(case: Case, device: Device) -> list[Plan]:
    """Every candidate, by predicted time. The first is the planner's choice."""
    plans = dict.fromkeys(planner.candidates(case.problem, device))
    return sorted(plans, key=lambda plan: costs.microseconds(case.problem, plan, device))


def operands(case: Case) -> tuple[Any, Any]:
    x = normal(case.m, case.k)
    w = normal(case.n, case.k) if case.kind == "bf16 w.T" else normal(case.k, case.n)
    return (
        mx.quantize(x) if case.kind == "fp8" else x,
        mx.quantize_weight(w) if case.kind.startswith("fp8") else w,
    )


def lower(case: Case, plans: Iterable[Plan | None]) -> dict[Any, jax.stages.Lowered]:
    shapes, lowered = jax.eval_shape(lambda: operands(case)), {}
    for plan in plans:
        with _options.override(plan=plan, fallback="error"):
            product = jax.jit(lambda x, w: mx.dot(x, w.T if case.kind == "bf16 w.T" else w))
            lowered[plan] = product.trace(*shapes).lower(lowering_platforms=("cuda",))
    return lowered


def compile_kernels(programs: Iterable[jax.stages.Lowered]) -> None:
    """Into the disk cache. NVRTC compiles one kernel at a time in each process."""
    kernels = {k for each in programs for k in re.findall(r'kernel = "([^";]*);', each.as_text())}
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(None, context, runtime.find_toolchain) as pool:
        list(pool.map(_compile, kernels))


def _compile(kernel: str) -> None:
    _ffi.fill_cache(kernel, 90)


def time_plans(case: Case, programs: dict[Plan, jax.stages.Lowered]) -> dict[Plan, float]:
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        compiling = {plan: pool.submit(program.compile) for plan, program in programs.items()}
        arrays = operands(case)
    thunks = {plan: functools.partial(job.result(), *arrays) for plan, job in compiling.items()}
    return race(thunks, rounds=5)
