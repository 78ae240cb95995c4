"""The kernels that products are lowered to, compiled and disassembled. Needs NVRTC but no GPU.

test_machine_code.py has the common ones. The wide sweeps here are left to a machine with a GPU, for
its cores.
"""

import dataclasses
import functools
import inspect
import random
import re

import jax
import numpy as np
import pytest
from machine_code import checked, compiled, fields
from support import BF16, E4M3, E5M2, F16, F32, INT8, alone, kernels, output_of, spec, start_python
from support.ragged import step

import mircuda_jax as mx
from mircuda_jax import _options
from mircuda_jax._core import steps as _steps
from mircuda_jax._core.operands import Format, Operand
from mircuda_jax._core.quantization import Quantization
from mircuda_jax._planning import planner as _planner
from mircuda_jax._planning.device import H100, Device
from mircuda_jax._planning.plans import (
    BULK,
    SHORT,
    SIMT,
    WIDE,
    FewRowsPlan,
    HopperPlan,
    SplitPlan,
    describe,
    product_constants,
)
from mircuda_jax._planning.problems import Fusion, Problem, Side
from mircuda_jax._primitives import quantizer as _quantizer

pytestmark = pytest.mark.nvrtc
wide_sweep = pytest.mark.gpu

# Ways to multiply: plain ones by type and subscripts, quantized ones by recipe and scaling.
PLAIN = {
    "bf16_nn": (BF16, "mk,kn"),
    "bf16_nt": (BF16, "mk,nk"),
    "bf16_tn": (BF16, "km,kn"),
    "bf16_tt": (BF16, "km,nk"),
    "f16": (F16, "mk,kn"),
    "tf32": (F32, "mk,nk"),
    "e4m3": (E4M3, "mk,nk"),
    "s8": (INT8, "mk,nk"),
}
QUANTIZED = {
    "block": (mx.Recipe(), "block_scaled"),
    "raw": (mx.Recipe(), "block_scaled"),
    "column": (mx.Recipe(weight_block=(128, 1)), "column_scaled"),
    "outer": (mx.Recipe(activation_block=(1, None), weight_block=(None, 1)), "outer_scaled"),
    "int8": (mx.Recipe(INT8, None, (1, None), (None, 1)), "outer_scaled"),
}


def product(kind, m=4096, n=4096, k=4096, *, result=None, plan=None, device=H100):
    """The description of the kernel that a product is lowered to."""
    if kind in PLAIN:
        dtype, subscripts = PLAIN[kind]
        sizes = {"m": m, "n": n, "k": k}
        arguments = [spec(*map(sizes.get, axes), dtype=dtype) for axes in subscripts.split(",")]
        function = functools.partial(mx.einsum, subscripts + "->mn")
    else:
        recipe, _ = QUANTIZED[kind]
        tokens = spec(m, k)
        if kind != "raw":
            block, storage = recipe.activation_block, recipe.storage
            tokens = jax.eval_shape(lambda x: mx.quantize(x, block, storage=storage), tokens)
        arguments = tokens, jax.eval_shape(lambda w: mx.quantize_weight(w, recipe), spec(k, n))
        function = mx.dot
    with _options.override(plan=plan, device=device):
        return kernels(functools.partial(function, preferred_element_type=result), *arguments)[-1]


def problem_of(kind, m, n, k):
    if kind in PLAIN:
        return Problem(1, m, n, k, Side("bf16"), Side("bf16", kind == "bf16_nt"), "bf16")
    side, raw_tokens = Side("s8" if kind == "int8" else "e4m3"), "bf16" if kind == "raw" else None
    return Problem(1, m, n, k, side, side, "bf16", QUANTIZED[kind][1], raw_tokens=raw_tokens)


def quantizer(dtype, shape, straight, transposed, storage=E4M3, power_of_two=False):
    """The description of the kernel that makes copies with these blocks, where there are any."""
    formats = [
        block and Format(np.dtype(storage), *block, power_of_two=power_of_two)
        for block in (straight, transposed)
    ]

    def quantize(x):
        copies = _quantizer.quantize(Quantization(Operand(x), *formats), _options.current())
        return [(copy.values, copy.scales) for copy in copies if copy is not None]

    with _options.override(device=H100):
        (kernel,) = kernels(quantize, spec(*shape, dtype=dtype))
    return kernel


def ragged(recipe, groups, m, n, k, dtype=BF16):
    """The descriptions of a ragged training step's kernels, in order."""
    shapes = (m, k), (groups, k, n), (m, n)
    arguments = *(spec(*shape, dtype=dtype) for shape in shapes), spec(groups, dtype=np.int32)
    with _options.override(device=H100):
        return kernels(step(recipe=recipe), *arguments)


@pytest.mark.parametrize("kind", ["f16", "e4m3"])
def test_rarer_types(kind):
    assert fields(checked(product(kind, 512, 512)).kernel)["a"] == kind


@wide_sweep
@pytest.mark.parametrize("kind", [*PLAIN, *QUANTIZED])
def test_large_products(kind):
    kernel = product(kind, k=2048)
    assert kernel.split()[1] == "hopper"
    assert fields(kernel)["scaling"] == (QUANTIZED[kind][1] if kind in QUANTIZED else "unscaled")
    assert ("UBLKCP" in checked(kernel).opcodes) == (kind == "raw")


@wide_sweep
@pytest.mark.parametrize("kind", ["bf16_nn", "raw", "outer", "int8"])
def test_split_products(kind):
    kernel = product(kind, 1536, 4544, 32768)
    assert kernel.split()[1] == "split_k"
    checked(kernel)


def test_the_weight_gradient_has_registers_to_split():
    plan = HopperPlan(128, 256, 4, cluster_m=2, store_buffers=1, bulk_scales=True)
    kernel = product("column", plan=SplitPlan.of(plan, 50, 16, 1, 8))
    checked(kernel)


@pytest.mark.parametrize("kind", ["bf16_nt", pytest.param("block", marks=wide_sweep)])
@pytest.mark.parametrize(("result", "n"), [(F32, 4096), (BF16, 4099), (F32, 4099)])
def test_wide_and_unaligned_results(kind, result, n):
    kernel = product(kind, n=n, result=result)
    assert fields(kernel)["result"] == ("f32" if result == F32 else "bf16")
    assert fields(kernel)["aligned_result"] == ("true" if n == 4096 else "false")
    checked(kernel)


@wide_sweep
@pytest.mark.parametrize(
    ("kind", "m", "split"),
    [
        ("bf16_nn", 1, 1),
        ("bf16_nt", 64, 4),
        ("block", 16, 1),
        ("block", 128, 2),
        ("raw", 1, 1),
        ("raw", 32, 8),
        ("column", 8, 1),
        ("int8", 16, 3),
    ],
)
def test_few_rows(kind, m, split):
    plan = FewRowsPlan(max(m, 8), 64, 4, split, quantizes=kind == "raw")
    kernel = product(kind, m, plan=plan)
    assert kernel.split()[1] == "few_rows"
    assert (fields(kernel)["a"] != fields(kernel)["a_storage"]) == plan.quantizes
    checked(kernel)


@wide_sweep
@pytest.mark.parametrize("kind", ["bf16_nn", "bf16_nt", "raw", "block", "column", "outer", "int8"])
@pytest.mark.parametrize("family", ["hopper", "few_rows"])
def test_a_sample_of_what_the_planner_considers(family, kind):
    random_ = random.Random(f"{family} {kind}")
    m = 4096 if family == "hopper" else random_.choice([1, 16, 32, 64, 128])
    n, k = random_.choice([(576, 7168), (4096, 4096), (28672, 4096)])
    problem = problem_of(kind, m, n, k)
    plans = [plan for plan in _planner.candidates(problem, H100) if plan.family == family]
    kernel = product(kind, m, n, k, plan=random_.choice(plans))
    checked(kernel)


@wide_sweep
@pytest.mark.parametrize(
    ("recipe", "m", "dtype"),
    [(None, 32768, BF16), ("fp8", 32768, BF16), ("fp8", 256, BF16), (None, 4096, F32)],
)
def test_ragged_training_steps(recipe, m, dtype):
    found = {kernel.split(";")[0] for kernel in ragged(recipe, 32, m, 4096, 2048, dtype)}
    assert {fields(kernel).get("ragged") for kernel in found} >= {"along_rows", "along_depth"}
    for kernel in found:
        checked(kernel)


LINE, SQUARE, ROW, MATRIX = (1, 128), (128, 128), (1, None), (None, None)
EXTENTS = {LINE: "line", SQUARE: "square", ROW: "given", MATRIX: "given", None: "no_copy"}


@pytest.mark.parametrize(
    ("dtype", "shape", "straight", "transposed", "storage", "power_of_two"),
    [
        (BF16, (512, 512), LINE, LINE, E5M2, True),
        (F16, (512, 512), SQUARE, SQUARE, E4M3, False),
        (F32, (512, 512), None, SQUARE, E4M3, True),
        (F32, (512, 512), ROW, MATRIX, INT8, False),
        (BF16, (131, 203), LINE, LINE, E4M3, False),
        (F32, (131, 203), SQUARE, ROW, INT8, False),
    ],
)
def test_quantizers(dtype, shape, straight, transposed, storage, power_of_two):
    kernel = quantizer(dtype, shape, straight, transposed, storage, power_of_two)
    constants = fields(kernel)
    assert constants["straight"] == EXTENTS[straight]
    assert constants["transposed"] == EXTENTS[transposed]
    assert {"LDG", "STG"} <= checked(kernel).opcodes


@pytest.mark.parametrize(
    ("plan", "kind", "capability"),
    [
        (BULK, "bf16_nn", 80),
        (BULK, "tf32", 89),
        pytest.param(SHORT, "bf16_nn", 80, marks=wide_sweep),
        pytest.param(WIDE, "bf16_nt", 80, marks=wide_sweep),
        pytest.param(SIMT, "tf32", 80, marks=wide_sweep),
        pytest.param(BULK, "f16", 86, marks=wide_sweep),
        pytest.param(BULK, "bf16_tn", 90, marks=wide_sweep),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_portable_kernels(plan, kind, capability):
    kernel = product(kind, plan=plan, device=Device(capability, 108))
    assert ("HMMA" in checked(kernel, capability).opcodes) == plan.tensor_cores


def layer(kind, gated, m=8192, n=14336, dtype=BF16):
    """The kernel of a fused layer with all that it can have, as it is differentiated."""
    x, w, recipe = spec(m, 4096), spec(4096, n), QUANTIZED.get(kind, [None])[0]

    def function(x, w, bias, residual):
        if gated:
            return mx.gated_linear(x, w, w, activation=jax.nn.gelu, recipe=recipe)
        return mx.linear(x, w, bias, activation=jax.nn.gelu, residual=residual, recipe=recipe)

    with _options.override(device=H100, plan=FewRowsPlan(m, 128, 4, 2) if m <= 128 else None):
        arguments = x, w, spec(n, dtype=dtype), spec(m, n, dtype=dtype)
        found = kernels(functools.partial(jax.vjp, function), *arguments)
    (kernel,) = (kernel for kernel in found if "output1" in kernel)
    return kernel


@wide_sweep
@pytest.mark.parametrize(
    ("kind", "gated", "m"),
    [
        ("bf16", False, 8192),
        ("block", False, 8192),
        ("block", True, 8192),
        ("block", True, 16),
    ],
)
def test_fused_layers(kind, gated, m):
    kernel = layer(kind, gated, m)
    assert kernel.split()[1] == ("few_rows" if m == 16 else "hopper")
    assert "MUFU.TANH" in checked(kernel).instructions


@wide_sweep
@pytest.mark.parametrize("kind", ["bf16_nn", "block", "column", "outer", "int8"])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("keeps_products", [False, True])
def test_the_widest_batched_layers_have_their_registers(kind, gated, keeps_products):
    inputs = "absent,absent" if gated else "column.bf16,tile.bf16"
    steps = "logistic.0,mul.0.4,mul.5.1" if gated else "add.0.2,tanh.4,add.5.3"
    values = [6, 0, 1][: 1 + keeps_products * (1 + gated)]
    outputs = ",".join(f"store.{value}.bf16" for value in values)
    tail = {"inputs": inputs, "steps": steps, "outputs": outputs, "rough": True}
    addends = {} if gated else {"tiles": (2,), "columns": 1}
    fusion = Fusion(4, gated, batched=True, stores=(2,) * len(values), **addends)
    problem = dataclasses.replace(problem_of(kind, 8192, 8192, 4096), batch=4, fusion=fusion)
    widest = {plan.tile_m: plan for plan in _planner.hopper_plans(problem, H100)}
    for plan in widest.values():
        checked(describe(plan.family, {**product_constants(problem, plan), **tail}, {}))


def test_every_step_has_a_device_function_that_calls_no_other():
    """A call inside the kernel would make ptxas serialize wgmma."""
    steps = []
    for name, operation in _steps.OPERATIONS.items():
        parameters = inspect.signature(operation.function).parameters.values()
        count = sum(p.default is p.empty and p.kind is not p.KEYWORD_ONLY for p in parameters)
        steps.append(".".join([name, str(3 + len(steps)), *["0"] * (count - 1)]))
    for dtype in BF16, F32:
        kernel = layer("bf16", False, 8, dtype=dtype)
        kernel = re.sub(r"steps=\S+", f"steps={','.join(steps)}", kernel)
        kernel = re.sub(r"outputs=store.\d+", f"outputs=store.{3 + len(steps)}", kernel)
        assert "CALL" not in checked(kernel).opcodes


@pytest.mark.parametrize(
    ("plan", "capability"),
    [
        (HopperPlan(128, 256, 4, cluster_m=2), 90),
        (FewRowsPlan(16, 64, 4, split=2), 90),
        (SHORT, 80),
    ],
    ids=str,
)
def test_a_kernel_can_copy_its_operands_first(plan, capability):
    kernel = product("bf16_nn", plan=plan, device=Device(capability, 108))
    code = compiled(kernel, capability, copying=True)
    assert not re.search(r"C75\d\d", code.log)
    assert {"ATOMG", "HGMMA" if capability == 90 else "HMMA"} <= code.opcodes


def seconds_until_ready(folder, repeats):
    """For an FP8 kernel, the slowest kind: cold, warm (the best of the repeats) and from the cache.

    In CPU time, because the machine may be busy.
    """
    code = f"""
        import time
        from mircuda_jax import _ffi
        from mircuda_jax._cuda import runtime as _runtime

        def seconds(provide, kernel):
            start = time.process_time()
            provide(kernel, 90)
            return time.process_time() - start

        kernel = {product("block")!r}
        _runtime.find_toolchain()
        print(seconds(_ffi.fill_cache, kernel))
        print(min((seconds(_ffi.compile, kernel) for _ in range({repeats})), default=0))
        print(seconds(_ffi.fill_cache, kernel))
    """
    process = start_python(code, MIRCUDA_JAX_CACHE_DIR=folder, JAX_PLATFORMS="cpu")
    return map(float, output_of(process).split())


def test_a_kernel_is_ready_quickly(tmp_path):
    cold, _, cached = seconds_until_ready(tmp_path, 0)
    assert cold < 4
    assert cached < 0.05


@pytest.mark.gpu
@alone
def test_later_kernels_compile_faster_still(tmp_path):
    """On a GPU's host, and alone: a core that is shared can take twice as long."""
    _, warm, _ = seconds_until_ready(tmp_path, 3)
    assert warm < 1.5
