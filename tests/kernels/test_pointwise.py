"""The pointwise family. With no GPU, a few cases check its lowering in the interpreter."""

import dataclasses

import jax
import ml_dtypes
import numpy as np
import pytest
from machine_code import checked
from support import BF16, E4M3, E5M2, F16, F32, INT8, TOLERANCE, f64, kernels, launching, spec
from support.interpreter.quantizers import spread
from support.tails import (
    LINE,
    SAMPLES,
    SQUARE,
    Sample,
    pointwise_program,
    quantized,
    reference,
    store,
    sums,
)

from mircuda_jax._core.tail import Domain, Input, Quantized, Sums
from mircuda_jax._cuda.pointwise import call_pointwise, why_no_kernel
from mircuda_jax._cuda.quantizer import quantize_on_cuda
from mircuda_jax._options import Options
from mircuda_jax._planning.device import Device

# Both have edges that cut tiles. Only the second's cut patches, and the transposed copy's vectors.
EVEN, ODD = Domain((2,), (2, 136), (264,)), Domain((2,), (131,), (136,))


def on_gpu_but(names, *everywhere):
    return [x if x in everywhere else pytest.param(x, marks=pytest.mark.gpu) for x in names]


def run(sample, domain, arrays, **keywords):
    """Each of the tail's outputs, with its arrays."""
    with launching("pointwise"):
        results = iter(
            jax.device_get(jax.jit(pointwise_program(sample, domain, **keywords))(*arrays))
        )
    return [(x, [next(results) for _ in domain.types_of(x)]) for x in sample.tail(domain).outputs]


def assert_everywhere(is_right, what, actual, expected):
    wrong = ~is_right
    spans = [f"{x.min()}..{x.max()} ({len(set(x))})" for x in np.nonzero(wrong) if x.size]
    assert not spans, (
        f"{what}: {wrong.sum()} of {wrong.shape} are wrong, along each axis at {spans}:"
        f" {actual[wrong][:6]} for {expected[wrong][:6]}"
    )


def dequantized_copies(output, domain, arrays):
    """Each in the domain's shape."""
    request = output.request(domain.operand(spec(*domain.shape)))
    for is_transposed, copy in enumerate(request.copies_from(arrays)):
        if copy:
            copy = copy.merged()
            scales = copy.scales if copy.scales_k_major else copy.scales.mT
            x = f64(copy.values) * spread(scales, copy.format.rows, copy.values.shape)
            yield (x.mT if is_transposed else x).reshape(domain.shape)


def check(sample, domain, rng, **keywords):
    arrays = sample.arrays(rng, domain)
    wanted = reference(sample.tail(domain), domain, [], arrays)
    outputs = run(sample, domain, arrays, **keywords)
    for (output, results), expected in zip(outputs, wanted, strict=True):
        if isinstance(output, Quantized):
            results, tolerance = dequantized_copies(output, domain, results), 0.07
        elif isinstance(output, Sums):
            tolerance = 2e-3 if sample.rough else 1e-5
        else:
            tolerance = TOLERANCE[output.dtype]
        slack = (1e-2 if sample.rough else 1e-5) * np.sqrt(np.mean(expected**2))
        for i, actual in enumerate(map(f64, results)):
            is_close = abs(actual - expected) <= tolerance * abs(expected) + slack
            assert_everywhere(is_close, f"array {i} of {output}", actual, expected)


@pytest.mark.interpreted
@pytest.mark.parametrize("name", on_gpu_but(SAMPLES, "norm backward fp8", "swiglu halves fp8"))
def test_a_sample(rng, name):
    check(SAMPLES[name].pointwise(), EVEN, rng)


def _every_kind(x, y, row, column, scalar):
    """Past an edge this is anything, and of zeros it makes NaN."""
    value = (x * row + y * column + scalar).then("div", (x * x + y * y).then("sqrt")).then("tanh")
    stores = store(value, F16), store(value, F32, overwrites=1)
    return *stores, sums(value, "row"), sums(value, "column"), quantized(value)


EVERY_KIND = Sample(_every_kind, 0, "tile.f16 tile.f32 row column.f16 scalar.f32", rough=False)
DOMAINS = {"odd": ODD, "one row": Domain((), (1,), (8,)), "wide": Domain((), (7,), (3, 1000))}


@pytest.mark.interpreted
@pytest.mark.parametrize("domain", on_gpu_but(DOMAINS, "odd"))
def test_nothing_past_an_edge_counts(rng, domain):
    check(EVERY_KIND, DOMAINS[domain], rng)


@pytest.mark.gpu
@pytest.mark.parametrize("ahead", [1, 3, 8])
def test_any_number_of_rows_in_flight_on_a_full_gpu(rng, ahead):
    variant = {"resident_blocks": 2, "rows_ahead": ahead}
    check(SAMPLES["norm backward fp8"], Domain((), (2048,), (2304,)), rng, variant=variant)


@pytest.mark.interpreted
def test_a_window_may_start_anywhere(rng):
    sample, domain = Sample(lambda x: [store(x)], 0, "tile"), Domain((), (5,), (16,))
    x, tail = rng.standard_normal((5, 40)).astype(BF16), sample.tail(domain)
    for first, width in (8, 40), (3, 40), (0, 21):
        window = tail.replace(inputs=(Input("tile", first),))
        with launching("pointwise"):
            (y,) = jax.jit(lambda x, t=window: call_pointwise(t, domain, [x], Options()))(
                x[:, :width]
            )
            np.testing.assert_array_equal(y, x[:, first : first + 16])


def assert_the_quantizers_bytes(x, domain, straight, transposed, **keywords):
    kind = {np.dtype(F16): "tile.f16", np.dtype(F32): "tile.f32"}.get(x.dtype, "tile")
    sample = Sample(lambda x: [quantized(x, straight, transposed, **keywords)], 0, kind)
    ((output, results),) = run(sample, domain, [x])

    def apart(x):
        return quantize_on_cuda(output.request(domain.operand(x).merged()), Options())

    with launching("quantize"):
        wanted = jax.tree.leaves(jax.device_get(jax.jit(apart)(x.astype(output.dtype))))
    for i, (actual, expected) in enumerate(zip(results, wanted, strict=True)):
        actual = actual.reshape(expected.shape)
        bits = [y.view(f"u{y.itemsize}") for y in (actual, expected)]
        is_same = (bits[0] == bits[1]) | (np.isnan(actual) & np.isnan(expected))
        assert_everywhere(is_same, f"array {i} of {output}", *bits)


def stored_as(format, storage, power_of_two=False):
    return dataclasses.replace(format, storage=np.dtype(storage), power_of_two=power_of_two)


# The input's type, the two formats, and the rest of the output.
FORMATS = {
    "lines": (BF16, LINE, LINE, {}),
    "squares of f32 as bf16": (F32, SQUARE, SQUARE, {"scales_k_major": True}),
    "f32": (F32, LINE, SQUARE, {"dtype": F32}),
    "e5m2 of f16": (F16, None, stored_as(LINE, E5M2), {"dtype": F16}),
    "int8 by powers of two": (BF16, stored_as(LINE, INT8, True), None, {}),
}


@pytest.mark.interpreted
@pytest.mark.parametrize("name", on_gpu_but(FORMATS, "squares of f32 as bf16"))
def test_the_quantizers_bytes_at_every_magnitude(rng, name):
    dtype, straight, transposed, keywords = FORMATS[name]
    limits = ml_dtypes.finfo(dtype)
    exponents = np.linspace(limits.minexp - 8, limits.maxexp - 4, 2 * 131).reshape(2, 131, 1)
    x = (rng.standard_normal(ODD.shape) * 2**exponents).astype(dtype)
    x[0, 50], x[0, 51, 3], x[0, 129, 130], x[1, 130, 131] = 0, -0.0, np.nan, np.inf
    assert_the_quantizers_bytes(x, ODD, straight, transposed, **keywords)


@pytest.mark.gpu
@pytest.mark.parametrize("storage", [E4M3, E5M2, INT8])
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_the_quantizers_bytes_for_every_value_and_maximum(dtype, storage):
    """Each row's blocks have one maximum, and hold the values of 40 powers of two below it."""
    digits = 2 ** ml_dtypes.finfo(dtype).nmant
    maxima = np.array(2**15, dtype).view(np.uint16) + np.arange(digits, dtype=np.int32)
    below = np.arange(-(-40 * digits // 127) * 127).reshape(-1, 127)
    bits = np.maximum(maxima[:, None, None] - np.pad(below, [(0, 0), (1, 0)]), 0)
    x = bits.astype(np.uint16).view(dtype).reshape(digits, -1)
    domain = Domain((), x.shape[:1], x.shape[1:])
    assert_the_quantizers_bytes(x, domain, stored_as(LINE, storage), None, dtype=dtype)


@pytest.mark.nvrtc
@pytest.mark.parametrize("name", on_gpu_but(SAMPLES, "norm backward fp8"))
def test_a_sample_spills_two_words_at_most(name):
    """A third resident block gains more than they cost."""
    sample = SAMPLES[name].pointwise()
    (kernel,) = kernels(pointwise_program(sample, EVEN), *sample.types(EVEN))
    checked(kernel, spilled=8)


def test_what_no_kernel_runs():
    def why(function=lambda x: [store(x)], inputs="tile", domain=EVEN, **options):
        sample = Sample(function, 0, inputs)
        return why_no_kernel(sample.tail(domain), domain, sample.dtypes, Options(**options))

    assert why() is None
    assert "Hopper" in why(device=Device(80, 108))
    assert "multiple of 8" in why(domain=Domain((), (8,), (12,)))
    assert "empty" in why(domain=Domain((), (0,), (8,)))
    assert "reads too many" in why(lambda *xs: [store(xs[0])], "tile " * 7)
    assert "int8" in why(lambda x: [store(x, INT8)])
    assert "blocks" in why(lambda x: [quantized(x, dataclasses.replace(LINE, depth=None))])
    assert "quantizes too many" in why(lambda x: [quantized(x, dtype=F32)] * 4)
