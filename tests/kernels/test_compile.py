"""Kernels of every family, compiled and disassembled. Needs NVRTC and cuobjdump, but no GPU."""

import dataclasses
import functools
import inspect
import os
import pathlib
import random
import re
import shutil
import subprocess

import jax
import numpy as np
import pytest
from cuda import pathfinder
from support import BF16, E4M3, E5M2, F16, F32, INT8, alone, kernels, output_of, spec, start_python
from support.ragged import step

import mircuda_jax as mx
from mircuda_jax import _ffi, _options
from mircuda_jax._core import steps as _steps
from mircuda_jax._core.operands import Format, Operand
from mircuda_jax._core.quantization import Quantization
from mircuda_jax._cuda import runtime as _runtime
from mircuda_jax._planning import planner as _planner
from mircuda_jax._planning.device import H100, Device
from mircuda_jax._planning.plans import (
    BULK,
    SHORT,
    SIMT,
    WIDE,
    FewRowsPlan,
    HopperPlan,
    Problem,
    Side,
    SplitPlan,
)
from mircuda_jax._primitives import quantizer as _quantizer

pytestmark = pytest.mark.nvrtc

# The tensor-core instruction for each type of operand.
WGMMA = {"bf16": "HGMMA", "f16": "HGMMA", "f32": "HGMMA", "e4m3": "QGMMA", "s8": "IGMMA"}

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


@pytest.fixture(autouse=True, scope="module")
def toolchain():
    _runtime.find_toolchain()


@functools.cache
def find_program(name):
    path = pathfinder.find_nvidia_binary_utility(name) or shutil.which(name)
    assert path, f"{name} was not found. Install it with: pip install nvidia-cuda-{name}"
    return path


@pytest.fixture
def assemble(tmp_path):
    """Compiles a kernel, checks that ptxas took no slow way out, and returns its instructions."""

    def assemble(kernel, capability=90):
        cubin, log = _ffi.compile(kernel, capability)
        assert not re.search(r"C75\d\d", log), f"ptxas serialized wgmma in {kernel}\n{log}"
        spills = re.findall(r"(\d+) bytes spill", log)
        assert set(spills) == {"0"}, f"registers spill in {kernel}\n{log}"

        path = tmp_path / "kernel.cubin"
        path.write_bytes(cubin)
        listing = subprocess.check_output(
            [find_program("cuobjdump"), "--dump-sass", path],
            env={**os.environ, "NVDISASM_PATH": os.path.dirname(find_program("nvdisasm"))},
            text=True,
        )
        return set(re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", listing))

    return assemble


def opcodes(instructions):
    return {instruction.split(".")[0] for instruction in instructions}


def fields(kernel):
    return dict(re.findall(r"(\w+)=(\w+)", kernel))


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


def assert_runs_on_wgmma(kernel, instructions):
    """The weights arrive by TMA and go to wgmma, and a Hopper cluster shares its loads."""
    constants = fields(kernel)
    assert {WGMMA[constants["b"]], "UTMALDG"} <= opcodes(instructions), kernel
    if kernel.split()[1] in ("hopper", "split_k", "ragged"):
        is_cluster = constants["cluster_m"] != "1"
        loads = [name for name in instructions if name.startswith("UTMALDG")]
        assert any("MULTICAST" in name for name in loads) == is_cluster, kernel


@pytest.mark.parametrize("kind", [*PLAIN, *QUANTIZED])
def test_large_products(assemble, kind):
    kernel = product(kind, k=2048)
    assert kernel.split()[1] == "hopper"
    assert fields(kernel)["scaling"] == (QUANTIZED[kind][1] if kind in QUANTIZED else "unscaled")
    instructions = assemble(kernel)
    assert_runs_on_wgmma(kernel, instructions)
    assert ("UBLKCP" in opcodes(instructions)) == (kind == "raw")


@pytest.mark.parametrize("kind", ["bf16_nn", "raw", "outer", "int8"])
def test_split_products(assemble, kind):
    kernel = product(kind, 1536, 4544, 32768)
    assert kernel.split()[1] == "split_k"
    assert_runs_on_wgmma(kernel, assemble(kernel))


def test_the_weight_gradient_has_registers_to_split(assemble):
    plan = HopperPlan(128, 256, 4, cluster_m=2, store_buffers=1, bulk_scales=True)
    kernel = product("column", plan=SplitPlan.of(plan, 50, 16, 1, 8))
    assert_runs_on_wgmma(kernel, assemble(kernel))


@pytest.mark.parametrize("kind", ["bf16_nt", "block"])
@pytest.mark.parametrize(("result", "n"), [(F32, 4096), (BF16, 4099), (F32, 4099)])
def test_wide_and_unaligned_results(assemble, kind, result, n):
    kernel = product(kind, n=n, result=result)
    assert fields(kernel)["result"] == ("f32" if result == F32 else "bf16")
    assert fields(kernel)["aligned_result"] == ("true" if n == 4096 else "false")
    assert_runs_on_wgmma(kernel, assemble(kernel))


@pytest.mark.parametrize("cluster", [1, 2])
def test_clusters_multicast(assemble, cluster):
    kernel = product("bf16_nn", plan=HopperPlan(128, 128, 4, cluster))
    assert int(fields(kernel)["cluster_m"]) == cluster
    assert_runs_on_wgmma(kernel, assemble(kernel))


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
def test_few_rows(assemble, kind, m, split):
    plan = FewRowsPlan(max(m, 8), 64, 4, split, quantizes=kind == "raw")
    kernel = product(kind, m, plan=plan)
    assert kernel.split()[1] == "few_rows"
    assert (fields(kernel)["a"] != fields(kernel)["a_storage"]) == plan.quantizes
    assert_runs_on_wgmma(kernel, assemble(kernel))


@pytest.mark.parametrize("kind", ["bf16_nn", "bf16_nt", "raw", "block", "column", "outer", "int8"])
@pytest.mark.parametrize("family", ["hopper", "few_rows"])
def test_a_sample_of_what_the_planner_considers(assemble, family, kind):
    random_ = random.Random(f"{family} {kind}")
    m = 4096 if family == "hopper" else random_.choice([1, 16, 32, 64, 128])
    n, k = random_.choice([(576, 7168), (4096, 4096), (28672, 4096)])
    if kind in PLAIN:
        problem = Problem(1, m, n, k, Side("bf16"), Side("bf16", kind == "bf16_nt"), "bf16")
    else:
        side = Side("s8" if kind == "int8" else "e4m3")
        problem = Problem(1, m, n, k, side, side, "bf16", QUANTIZED[kind][1])
        problem = dataclasses.replace(problem, raw_tokens="bf16" if kind == "raw" else None)
    plans = [plan for plan in _planner.candidates(problem, H100) if plan.family == family]
    kernel = product(kind, m, n, k, plan=random_.choice(plans))
    assert_runs_on_wgmma(kernel, assemble(kernel))


@pytest.mark.parametrize(
    ("recipe", "m", "dtype"),
    [(None, 32768, BF16), ("fp8", 32768, BF16), ("fp8", 256, BF16), (None, 4096, F32)],
)
def test_ragged_training_steps(assemble, recipe, m, dtype):
    found = {kernel.split(";")[0] for kernel in ragged(recipe, 32, m, 4096, 2048, dtype)}
    assert {fields(kernel).get("ragged") for kernel in found} >= {"along_rows", "along_depth"}
    for kernel in found:
        instructions = assemble(kernel)
        if kernel.split()[1] == "ragged":
            assert_runs_on_wgmma(kernel, instructions)


LINE, SQUARE, ROW, MATRIX = (1, 128), (128, 128), (1, None), (None, None)
EXTENTS = {LINE: "line", SQUARE: "square", ROW: "given", MATRIX: "given", None: "no_copy"}


@pytest.mark.parametrize(
    ("dtype", "shape", "straight", "transposed", "storage", "power_of_two"),
    [
        (BF16, (512, 512), LINE, None, E4M3, False),
        (BF16, (512, 512), LINE, LINE, E5M2, True),
        (F16, (512, 512), SQUARE, SQUARE, E4M3, False),
        (F32, (512, 512), None, SQUARE, E4M3, True),
        (F32, (512, 512), ROW, MATRIX, INT8, False),
        (BF16, (131, 203), LINE, LINE, E4M3, False),
        (F32, (131, 203), SQUARE, ROW, INT8, False),
    ],
)
def test_quantizers(assemble, dtype, shape, straight, transposed, storage, power_of_two):
    kernel = quantizer(dtype, shape, straight, transposed, storage, power_of_two)
    constants = fields(kernel)
    assert constants["straight"] == EXTENTS[straight]
    assert constants["transposed"] == EXTENTS[transposed]
    instructions = assemble(kernel)
    assert {"LDG", "STG"} <= opcodes(instructions)
    if constants["aligned_columns"] == "true":
        assert any(re.match(r"LDG.*\.128", name) for name in instructions)


@pytest.mark.parametrize(
    ("plan", "kind", "capability"),
    [
        (SHORT, "bf16_nn", 80),
        (BULK, "bf16_nn", 80),
        (WIDE, "bf16_nt", 80),
        (SIMT, "tf32", 80),
        (BULK, "f16", 86),
        (BULK, "tf32", 89),
        (BULK, "bf16_tn", 90),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_portable_kernels(assemble, plan, kind, capability):
    kernel = product(kind, plan=plan, device=Device(capability, 108))
    found = opcodes(assemble(kernel, capability))
    if plan.tensor_cores:
        assert {"HMMA", "LDGSTS"} <= found
    else:
        assert "FFMA" in found and "HMMA" not in found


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
    (kernel,) = (kernel for kernel in found if "keeps_products=true" in kernel)
    return kernel


@pytest.mark.parametrize(
    ("kind", "gated", "m"),
    [
        ("bf16", False, 8192),
        ("block", False, 8192),
        ("block", True, 8192),
        ("block", True, 16),
    ],
)
def test_fused_layers(assemble, kind, gated, m):
    kernel = layer(kind, gated, m)
    assert kernel.split()[1] == ("few_rows" if m == 16 else "hopper")
    instructions = assemble(kernel)
    assert_runs_on_wgmma(kernel, instructions)
    assert "MUFU.TANH" in instructions


def test_every_step_has_a_device_function_that_calls_no_other(assemble):
    """A call inside the kernel would make ptxas serialize wgmma."""
    steps = []
    for name, operation in _steps.OPERATIONS.items():
        parameters = inspect.signature(operation.function).parameters.values()
        count = sum(p.default is p.empty and p.kind is not p.KEYWORD_ONLY for p in parameters)
        steps.append(".".join([name, str(3 + len(steps)), *["0"] * (count - 1)]))
    for dtype in BF16, F32:
        kernel = layer("bf16", False, 8, dtype=dtype)
        assert "CALL" not in opcodes(
            assemble(re.sub(r"steps=\S+", f"steps={','.join(steps)}", kernel))
        )


def test_the_installed_headers_serve_every_family():
    found = [
        product("bf16_nn"),
        product("bf16_tn", 256, 256, 65536),
        product("raw", 8, plan=FewRowsPlan(8, 64, 4, quantizes=True)),
        product("bf16_nn", plan=SHORT),
        quantizer(BF16, (512, 512), LINE, None),
        *ragged("fp8", 8, 512, 128, 256)[:3:2],
    ]
    assert {kernel.split()[1] for kernel in found} == set(_runtime.FAMILIES)
    for kernel in found:
        cubin, _ = _ffi.compile(kernel, 90)
        assert cubin.startswith(b"\x7fELF")


def seconds_until_ready(folder):
    """For an FP8 kernel, the slowest kind: cold, warm (the best of three) and from the cache.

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
        print(min(seconds(_ffi.compile, kernel) for _ in range(3)))
        print(seconds(_ffi.fill_cache, kernel))
    """
    process = start_python(code, MIRCUDA_JAX_CACHE_DIR=folder, JAX_PLATFORMS="cpu")
    return map(float, output_of(process).split())


def test_a_kernel_is_ready_quickly(tmp_path):
    cold, _, cached = seconds_until_ready(tmp_path)
    assert cold < 4
    assert cached < 0.05


@pytest.mark.gpu
@alone
def test_later_kernels_compile_faster_still(tmp_path):
    """On a GPU's host, and alone: a core that is shared can take twice as long."""
    _, warm, _ = seconds_until_ready(tmp_path)
    assert warm < 1.5


RELEASED = sorted((pathlib.Path(__file__).parents[1] / "released").glob("*.txt"))


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.stem)
def test_released_descriptions_still_compile(path):
    """Exported modules hold these texts."""
    for kernel in path.read_text().splitlines():
        cubin, _ = _ffi.compile(kernel, 90)
        assert cubin.startswith(b"\x7fELF")
