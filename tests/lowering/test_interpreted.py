"""The values that the GPU's lowering gives, with each kernel interpreted on the CPU.

There is a case for each way in which a call is built. `--interpret` runs every other test so.
"""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from support import (
    BF16,
    E5M2,
    F16,
    F32,
    INT8,
    RECIPES,
    assert_all_close,
    assert_rows_close,
    assert_same_bits,
    dequantized,
    expected_dense_step,
    f64,
    kernels,
    numpy_quantize,
    recipe_product,
    rounded,
    some_recipes,
    spec,
    training_step,
    uneven,
    with_gradients,
)
from support.interpreter import interpret, interpreting, launches
from support.interpreter.calls import Refused
from support.meshes import both_kinds, cpu_mesh, giving, run_on
from support.ragged import expected_step, spans, step, with_nan_padding

import mircuda_jax as mx
from mircuda_jax import _options
from mircuda_jax._planning.device import H100, Device
from mircuda_jax._planning.plans import HopperPlan

AMPERE = Device(80, 108)


@pytest.fixture(autouse=True)
def on_an_interpreted_h100():
    with interpreting(), _options.override(device=H100):
        yield


def run(function, *args, launching):
    """The results under `jit`. For each pattern in `launching`, a call's description matches it."""
    before = len(launches())
    results = jax.block_until_ready(jax.jit(function)(*args))
    launched = "\n".join(launches()[before:])
    for pattern in launching:
        assert re.search(pattern, launched), f"no call matches '{pattern}' in:\n{launched}"
    return results


def operands(rng, m, n, k, dtype=BF16):
    return [uneven(rng, *shape, dtype=dtype) for shape in ((m, k), (k, n), (m, n))]


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "recipe", "launching"),
    [
        (264, 392, 520, BF16, None, ["hopper .*a_k_major=false", "hopper .*b_k_major=true"]),
        (264, 392, 520, F32, None, ["hopper a=f32"]),
        (8, 1024, 512, F16, None, ["few_rows a=f16"]),
        (1031, 1029, 515, BF16, None, ["hopper .*aligned_result=false"]),
        (256, 256, 16384, BF16, None, ["split_k"]),
        (264, 392, 520, BF16, "fp8", ["block_scaled", "column_scaled", "transposed=square"]),
        (131, 67, 259, F32, "fp8", ["aligned_columns=false aligned_rows=false"]),
        (8, 392, 512, BF16, "fp8", ["few_rows a=e4m3"]),
        (264, 136, 392, BF16, "fp8_rowwise", ["outer_scaled", "straight_maxima"]),
        (264, 136, 392, BF16, "fp8_tensorwise", ["outer_scaled", "transposed_maxima"]),
        (264, 136, 392, BF16, "int8", ["a=s8 .*outer_scaled"]),
        (
            *(264, 136, 392, BF16),
            mx.Recipe(gradient_storage=E5M2, power_of_two_scales=True),
            ["a=e5m2 .*b=e4m3", "power_of_two=true"],
        ),
    ],
    ids=lambda value: "" if isinstance(value, list | mx.Recipe) else None,
)
def test_a_dense_product_and_its_gradients(rng, m, n, k, dtype, recipe, launching):
    arrays = operands(rng, m, n, k, dtype)
    results = run(training_step(recipe), *arrays, launching=launching)
    assert_all_close(results, expected_dense_step(*arrays, recipe))


@pytest.mark.parametrize(("recipe", "tolerance"), [(None, None), ("fp8", 8e-3)])
def test_an_older_card(rng, recipe, tolerance):
    arrays = operands(rng, 520, 516, 514)
    with _options.override(device=AMPERE):
        results = run(training_step(recipe), *arrays, launching=["portable .*tensor_cores=true"])
    assert_all_close(results, expected_dense_step(*arrays, recipe), tolerance)


@pytest.mark.parametrize("power_of_two", [False, True])
def test_a_few_tokens_are_quantized_inside_their_product(rng, power_of_two):
    x, w, _ = operands(rng, 8, 392, 512)
    product = functools.partial(mx.dot, recipe=mx.Recipe(power_of_two_scales=power_of_two))
    y = run(product, x, w, launching=["few_rows a=bf16 .*a_storage=e4m3"])
    x, w = (rounded(v, (rows, 128), power_of_two=power_of_two) for v, rows in ((x, 1), (w, 128)))
    assert_rows_close(y, x @ w)


def test_true_f32(rng):
    arrays = operands(rng, 33, 105, 107, F32)
    with jax.default_matmul_precision("highest"):
        results = run(training_step(None), *arrays, launching=["portable .*tensor_cores=false"])
    assert_all_close(results, expected_dense_step(*arrays), 1e-6)


def test_integers_are_exact(rng):
    x, w = (rng.integers(-128, 128, shape, INT8) for shape in ((200, 1000), (1000, 136)))
    product = functools.partial(mx.dot, preferred_element_type=np.int32)
    y = run(product, x, w, launching=["a=s8 .*result=s32"])
    np.testing.assert_array_equal(y, x.astype(int) @ w.astype(int))


@some_recipes
@pytest.mark.parametrize(("left", "right"), [((3,), (3,)), ((), (3,))])
def test_batches(rng, recipe, left, right):
    x, w = uneven(rng, *left, 136, 256), uneven(rng, *right, 256, 384)
    y = run(functools.partial(mx.matmul, recipe=recipe), x, w, launching=["hopper"])
    assert_rows_close(y, recipe_product(x, w, recipe) if recipe else f64(x) @ f64(w))


@pytest.mark.parametrize("route", ["bulk_scales", "boxed_scales"])
def test_scales_that_come_by_tma(rng, route):
    x, w, _ = operands(rng, 264, 264, 512)
    with _options.override(plan=HopperPlan(128, 128, stages=4, **{route: True})):
        y = run(lambda x, w: mx.dot(mx.quantize(x), w), x, w, launching=[f"{route}=true"])
    assert_rows_close(y, recipe_product(x, w, "fp8"))


@some_recipes
@pytest.mark.parametrize("m", [8, 200])
def test_a_scan_reads_its_stacks_in_place(rng, m, recipe):
    def layers(x, gates, ups):
        def layer(_, weights):
            return None, (mx.dot(x, weights[1]), mx.gated_linear(x, *weights, activation=jnp.abs))

        return lax.scan(layer, None, (gates, ups))[1], mx.gated_linear(x, gates[2], ups[0])

    x, stacks = uneven(rng, m, 256), [uneven(rng, 3, 256, 256) / 16 for _ in range(2)]
    gates, ups = (recipe_product(x, w, recipe) if recipe else f64(x) @ f64(w) for w in stacks)
    if recipe:
        stacks = jax.jit(lambda ws: list(map(mx.quantize_weight, ws)))(stacks)
    (plain, gated), mixed = run(layers, x, *stacks, launching=["b_index", "up_index"])
    assert_rows_close(plain, ups)
    assert_rows_close(gated, np.abs(gates) * ups)
    assert_rows_close(mixed, gates[2] / (1 + np.exp(-gates[2])) * ups[0])


@pytest.mark.parametrize("recipe", [None, "fp8", "int8"])
@pytest.mark.parametrize(("m", "family"), [(1, "few_rows"), (200, "hopper")])
def test_fused_layers_tell_their_operands_apart(rng, m, family, recipe):
    """With one row, a bias and a residual have the same shape."""

    def layers(x, w, up, bias, residual):
        keywords = {"activation": jax.nn.relu, "recipe": recipe}
        y = mx.linear(x, w, bias, residual=residual, **keywords)
        return y, mx.gated_linear(x, w, up, **keywords)

    x, w, up = uneven(rng, m, 256), *(uneven(rng, 256, 392) / 32 for _ in range(2))
    bias, residual = uneven(rng, 392), uneven(rng, m, 392)
    patterns = [f"{family} .*column.bf16,tile.bf16", "gated=true"]
    y, gated = run(layers, x, w, up, bias, residual, launching=patterns)
    first, second = (recipe_product(x, v, recipe) if recipe else f64(x) @ f64(v) for v in (w, up))
    assert_rows_close(y, np.maximum(first + f64(bias), 0) + f64(residual))
    assert_rows_close(gated, np.maximum(first, 0) * second)


@some_recipes
def test_a_gated_layer_keeps_each_product_for_its_gradients(rng, recipe):
    x, w, g = operands(rng, 136, 264, 256, F32)
    up = uneven(rng, 256, 264, dtype=F32)
    layer = functools.partial(mx.gated_linear, activation=jnp.square, recipe=recipe)
    _, dx, dw, dup = run(with_gradients(layer), x, w, up, g, launching=["output2"])
    gate, second = (expected_dense_step(x, v, g, recipe)[0] for v in (w, up))
    _, through_gate, expected_dw = expected_dense_step(x, w, 2 * f64(g) * gate * second, recipe)
    _, through_up, expected_dup = expected_dense_step(x, up, f64(g) * gate**2, recipe)
    assert_all_close((dx, dw, dup), (through_gate + through_up, expected_dw, expected_dup), 1e-2)


@pytest.mark.parametrize(
    ("dtype", "recipe", "launching"),
    [
        (BF16, None, ["a_k_major=false .*along_depth"]),
        (F32, None, ["a_k_major=true .*along_depth"]),
        (BF16, "fp8", ["quantize_groups .*transposed=line"]),
        (BF16, "fp8_rowwise", ["quantize_groups .*transposed_maxima"]),
        (BF16, mx.Recipe(activation_block=(128, 128)), ["quantize_groups .*straight=square"]),
    ],
    ids=["bf16", "f32", "fp8", "rowwise", "squares"],
)
def test_a_ragged_product_reads_nothing_that_was_left_unwritten(rng, dtype, recipe, launching):
    shapes = (300, 272), (4, 272, 144), (300, 144)
    x, w, g = (uneven(rng, *shape, dtype=dtype) for shape in shapes)
    sizes = np.array([31, 130, 0, -4, 17, 200])
    groups = spans(sizes, 300)[1:5]
    arrays = with_nan_padding(x, groups), w, with_nan_padding(g, groups), sizes, 1
    results = run(step(recipe=recipe), *arrays, launching=["ragged .*skipped", *launching])
    assert_all_close(results, expected_step(x, w, g, groups, recipe))


def test_idle_experts_are_not_quantized(rng):
    x, w, sizes = uneven(rng, 90, 256), uneven(rng, 3, 256, 136), np.array([9, 0, 70])
    product = functools.partial(mx.ragged_dot, recipe="fp8")
    y = run(product, x, w, sizes, launching=["quantize .*sizes"])
    assert_all_close([y], expected_step(x, w, y, spans(sizes, 90), "fp8")[:1])


def test_a_ragged_product_on_an_older_card(rng):
    x, w, g, sizes = uneven(rng, 90, 64), uneven(rng, 3, 64, 40), uneven(rng, 90, 40), [9, 0, 70]
    with _options.override(device=AMPERE):
        results = run(step(), x, w, g, np.array(sizes), launching=["portable"])
    assert_all_close(results, expected_step(x, w, g, spans(sizes, 90)))


@pytest.mark.parametrize("recipe", RECIPES)
def test_quantized_arrays_have_the_promised_bytes(rng, recipe):
    storage, token_block, weight_block = RECIPES[recipe]
    x = uneven(rng, 2, 200, 264)

    def both(x):
        return mx.quantize(x, token_block, storage=storage), mx.quantize_weight(x, recipe)

    arrays = run(both, x, launching=["quantize"])
    for q, block in zip(arrays, (token_block, weight_block), strict=True):
        values, scales = numpy_quantize(x, block, storage)
        assert_same_bits(q.values, values)
        assert_same_bits(q.scales, scales)


def test_a_checkpoints_weight_and_the_gradient_through_it(rng):
    x, w, g = operands(rng, 136, 264, 392)
    q = mx.quantize(w.T, (128, 128)).T
    y, dx = run(with_gradients(lambda x: mx.dot(x, q)), x, g, launching=["b=e4m3"])
    assert_rows_close(y, rounded(x, (1, 128)) @ dequantized(q))
    assert_rows_close(dx, rounded(g, (1, 128)) @ dequantized(q).T)


@both_kinds
@some_recipes
def test_each_device_of_a_mesh_runs_its_own_kernels(rng, kind, recipe):
    mesh, arrays = cpu_mesh(kind, data=2, model=2), operands(rng, 256, 128, 512)
    product = functools.partial(mx.dot, recipe=recipe, **giving(mesh, P("data")))
    specs, before = (P("data", "model"), P("model"), P("data")), len(launches())
    results, _ = run_on(mesh, with_gradients(product), arrays, specs)
    assert_all_close(results, expected_dense_step(*arrays, recipe), 8e-3)
    assert sum("quantize" not in call for call in launches()[before:]) == 3 * 4


def test_shard_map(rng):
    x, w, _ = operands(rng, 256, 136, 256)
    product = jax.shard_map(
        functools.partial(mx.dot, recipe="fp8"),
        mesh=cpu_mesh(rows=2),
        in_specs=(P("rows"), P()),
        out_specs=P("rows"),
    )
    y = run(product, *jax.device_get((x, w)), launching=["e4m3"])
    assert_rows_close(y, recipe_product(x, w, "fp8"))


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (spec(256, 512, dtype=F16), spec(512, 256), "'a' is float16"),
        (spec(1, 1, 256, 512), spec(512, 256), "more than three axes"),
        (spec(255, 512), spec(512, 256), "'a' does not fit"),
        (spec(256, 512), spec(2, 512, 256), "'b' does not fit"),
        (spec(256, 516), spec(512, 256), "1032 bytes long"),
    ],
)
def test_the_interpreter_refuses_what_a_launcher_does(a, b, message):
    with _options.override(plan=HopperPlan(128, 128, stages=4)):
        (description,) = kernels(mx.dot, spec(256, 512), spec(512, 256))
    a, b, result = (np.zeros(x.shape, x.dtype) for x in (a, b, spec(256, 256)))
    with pytest.raises(Refused, match=message):
        interpret(description, [a, b], [result])


def test_a_refusal_reaches_the_caller():
    call = jax.ffi.ffi_call("mircuda_hopper", spec(8))
    with pytest.raises(jax.errors.JaxRuntimeError, match="lacks 'operands'"):
        jax.block_until_ready(call(jnp.ones(8), kernel="v2 hopper ;"))
