"""Times each sample tail as a product's epilogue, and after its bare products.

    python -m benchmarks.products.tails [a word of the tails' names]

Times are in microseconds, with the planner's estimate in brackets. `other` is the same plan with
its tile inputs loaded the other way, and `narrow` the best plan that is 128 columns wide.
"""

import concurrent.futures
import dataclasses
import functools
import sys
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness.clock import race
from benchmarks.harness.contenders import normal
from mircuda_jax._core.operands import Operand
from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._core.quantization import Quantization
from mircuda_jax._core.tail import Domain, Store
from mircuda_jax._cuda.choice import Choice, choose
from mircuda_jax._cuda.compiling import compiling_together
from mircuda_jax._cuda.product import call_product
from mircuda_jax._cuda.quantizer import quantize_on_cuda
from mircuda_jax._options import Options
from mircuda_jax._planning import costs, planner
from mircuda_jax._planning.device import H100
from mircuda_jax._planning.plans import HopperPlan
from mircuda_jax._xla.tail import tail_in_xla

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.tails import LINE, SAMPLES, SQUARE, Sample, pointwise_program, store  # type: ignore[import-not-found]

TAILS = {**SAMPLES, "residual alone": Sample(lambda y, x: [store(y + x)], 1, "tile")}
# The tokens, the model's width and the hidden layer's.
MODELS = [(8192, 4096, 14336), (16384, 768, 3072)]
_OPTIONS = Options(device=H100)
_quantize = functools.partial(quantize_on_cuda, options=_OPTIONS)


class Case(NamedTuple):
    name: str
    model: tuple[int, int, int]
    is_fp8: bool

    @property
    def shape(self) -> tuple[int, int, int]:
        """M, N and K of the product that the tail follows in a transformer."""
        tokens, width, hidden = self.model
        if self.name.endswith("gradient"):
            return width, hidden, tokens
        is_of_stream = self.name.startswith(("residual", "norm"))
        return (tokens, width, hidden) if is_of_stream else (tokens, hidden, width)

    @property
    def domain(self) -> Domain:
        return Domain((), self.shape[:1], self.shape[1:2])

    def inputs(self) -> Inputs:
        (m, n, k), sample = self.shape, TAILS[self.name]
        formats = LINE, LINE if self.name.endswith("gradient") else SQUARE
        of_tokens, of_weights = formats if self.is_fp8 else (None, None)
        weights = tuple(_operand(n, k, of_weights, 1 + i) for i in range(sample.products))
        extras = [_array(x.shape, x.dtype, 3 + i) for i, x in enumerate(sample.types(self.domain))]
        return Inputs(_operand(m, k, of_tokens, 0), weights, None, tuple(extras))


@functools.cache
def _array(shape: tuple[int, ...], dtype: Any, position: int) -> jax.Array:
    """Cases share arrays, but no two of one case's inputs do."""
    return normal(*shape, dtype=dtype)


@functools.cache
def _operand(rows: int, depth: int, format: Any, position: int) -> Operand:
    x = Operand(_array((rows, depth), np.dtype(jnp.bfloat16), position))
    return jax.jit(lambda x: _quantize(Quantization(x, format))[0])(x) if format else x


def _choices(inputs: Inputs, spec: Spec) -> dict[str, Choice]:
    chosen = choose(inputs, spec)
    problem, plan = chosen.problem, chosen.plan
    assert problem.fusion and isinstance(plan, HopperPlan), chosen
    estimate = functools.partial(costs.microseconds, problem, device=H100)
    plans = {"epilogue": plan}
    if problem.fusion.only_stores and planner.can_stage_inputs(problem, plan):
        plans["other"] = dataclasses.replace(plan, staged_inputs=not plan.staged_inputs)
    narrow = [x for x in planner.hopper_plans(problem, H100) if x.tile_n == 128]
    if narrow and not problem.fusion.only_stores and plan.tile_n != 128:
        plans["narrow"] = min(narrow, key=estimate)
    return {label: Choice(problem, x, estimate(x)) for label, x in plans.items()}


def _programs(case: Case, inputs: Inputs) -> dict[str, tuple[Any, float | None]]:
    """Each contender as a function of the inputs, with its estimate if it has one."""
    domain, sample = case.domain, _not_in_place(TAILS[case.name])
    tail = sample.tail(domain)
    spec = Spec(np.dtype(jnp.bfloat16), _OPTIONS, epilogue=tail)
    bare = choose(inputs.bare_products()[0], spec.bare)

    def products(x: Inputs) -> list[jax.Array]:
        return [call_product(each, spec.bare, bare)[0] for each in x.bare_products()]

    def pointwise(x: Inputs) -> list[jax.Array]:
        return list(pointwise_program(sample.pointwise(), domain)(*products(x), *x.extras))

    def xla(x: Inputs) -> list[jax.Array]:
        return tail_in_xla(tail, domain, products(x), x.extras, _quantize)

    fused = {
        label: (functools.partial(call_product, spec=spec, choice=choice), choice.microseconds)
        for label, choice in _choices(inputs, spec).items()
    }
    alone = products, bare.microseconds * len(inputs.weights)
    return {"bare": alone, **fused, "pointwise": (pointwise, None), "XLA": (xla, None)}


def _not_in_place(sample: Any) -> Any:
    """An input that is not donated would be copied before it is overwritten."""

    def outputs(*values: Any) -> list[Any]:
        each = sample.function(*values)
        return [
            dataclasses.replace(x, overwrites=None) if isinstance(x, Store) else x for x in each
        ]

    return dataclasses.replace(sample, function=outputs)


def cases_named(word: str) -> list[Case]:
    """Only FP8 products have tails that quantize."""
    names = [name for name, sample in TAILS.items() if sample.products and word in name]
    return [
        Case(name, model, is_fp8)
        for model in MODELS
        for is_fp8 in (False, True)
        for name in names
        if is_fp8 or not name.endswith("fp8")
    ]


def main(word: str = "") -> None:
    inputs = {case: case.inputs() for case in cases_named(word)}
    programs = {case: _programs(case, x) for case, x in inputs.items()}
    with compiling_together(H100):
        lowered = {
            (case, label): jax.jit(function).lower(inputs[case])
            for case, each in programs.items()
            for label, (function, _) in each.items()
        }
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        compiled = dict(
            zip(lowered, pool.map(lambda x: x.compile(), lowered.values()), strict=True)
        )
    times = race({key: functools.partial(x, inputs[key[0]]) for key, x in compiled.items()}, 5)
    for case, each in programs.items():
        cells = [
            f"{label} {times[case, label]:.0f}" + (f" ({estimate:.0f})" if estimate else "")
            for label, (_, estimate) in each.items()
        ]
        plan = each["epilogue"][0].keywords["choice"].plan
        product = "x".join(map(str, case.shape)) + (" fp8" if case.is_fp8 else " bf16")
        print(f"{case.name:24}{product:22}{plan.tile_m}x{plan.tile_n}", " | ".join(cells))


if __name__ == "__main__":
    main(*sys.argv[1:])
