"""Slices that XLA passes to a kernel as pointers into a larger buffer. Needs a Hopper GPU."""

import contextlib
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    BF16,
    E4M3,
    F32,
    GRAPHS,
    ON_HOPPER,
    STREAM,
    assert_rows_close,
    assert_same_bits,
    f64,
    launching,
    normal,
    spec,
)
from support.tails import SAMPLES, pointwise_program

import mircuda_jax as mx
from mircuda_jax import _ffi, _options
from mircuda_jax._core.tail import Domain
from mircuda_jax._cuda.runtime import call_kernel
from mircuda_jax._planning.plans import (
    BULK,
    SIMT,
    FewRowsPlan,
    HopperPlan,
    PackedPlan,
    SplitPlan,
    product_constants,
)
from mircuda_jax._planning.problems import Problem, Side

pytestmark = pytest.mark.gpu

SIZES = np.array([100, 0, 29, 60], np.int32)
TILE = HopperPlan(128, 128, 4, cluster_m=2)


def quantized_product(x, x_scales, w, w_scales):
    w = mx.QuantizedArray(w, w_scales, (128, 128))
    return mx.dot(mx.QuantizedArray(x, x_scales, (1, 128)), w.T)


def scales_in_runs(x, x_scales, w, w_scales):
    """Both operands have a scale for each row, and a block's lie together."""
    x, w = (mx.QuantizedArray(a.T, s, (128, 1)) for a, s in [(x, x_scales), (w, w_scales)])
    return mx.dot(x.T, w)


def expert_gradient(x, g, recipe=None):
    product = functools.partial(mx.ragged_dot, x, group_sizes=SIZES, recipe=recipe)
    return jax.vjp(product, jnp.zeros((4, x.shape[1], g.shape[1]), BF16))[1](g)


def experts(x, w, down, bias):
    """It gathers `x`, and reads the halves of `w` in place."""
    chosen = np.arange(416).reshape(208, 2) % 5
    return mx.moe(x, *jnp.split(w, 2, 2), down, chosen, np.ones(chosen.shape, F32), b_down=bias)


def layer(x, w, bias, residual):
    return mx.linear(x, w, bias, activation=jax.nn.relu, residual=residual)


def with_packed(function, recipe, *shape):
    """A function of tokens and a weight's leaves, and their types."""
    leaves, tree = jax.tree.flatten(
        jax.eval_shape(lambda w: mx.quantize_weight(w, recipe), spec(*shape))
    )
    return lambda x, *leaves: function(x, tree.unflatten(leaves)), X, *leaves


def packed_experts(x, w):
    return mx.ragged_dot(x, w, SIZES)


def random(rng, *shape, dtype):
    """Words are any codes, and bytes are zero points."""
    if np.issubdtype(dtype, np.unsignedinteger):
        return jnp.asarray(rng.integers(0, 2**32 if dtype == np.uint32 else 16, shape, dtype))
    return normal(rng, *shape, dtype=dtype)


# XLA passes a slice as a pointer only if its size is a multiple of 256 bytes.
X, W, FEW = spec(208, 512), spec(512, 384), spec(13, 512)
CODES = spec(208, 512, dtype=E4M3), spec(384, 512, dtype=E4M3)
NORM, TOKENS = SAMPLES["norm backward fp8"], Domain((), (192,), (384,))

# A family, its plan if that is forced, a function, and its arguments' types.
PROGRAMS = {
    "dense": ("hopper", TILE, mx.dot, X, W),
    "boxed scales": (
        "hopper",
        HopperPlan(128, 192, 4, boxed_scales=True),
        quantized_product,
        *(CODES[0], spec(208, 4, dtype=F32), CODES[1], spec(3, 4, dtype=F32)),
    ),
    "bulk scales": (
        "hopper",
        HopperPlan(128, 128, 4, bulk_scales=True),
        scales_in_runs,
        *(CODES[0], spec(4, 208, dtype=F32), CODES[1], spec(4, 384, dtype=F32)),
    ),
    "split": ("split_k", SplitPlan.of(TILE, 3, 2, 2, 2), mx.dot, X, W),
    "few rows": ("few_rows", FewRowsPlan(16, 64, 4, split=2), mx.dot, FEW, W),
    "ragged": ("ragged", None, lambda x, w: mx.ragged_dot(x, w, SIZES), X, spec(4, 512, 384)),
    "ragged gradient": ("ragged", None, expert_gradient, X, spec(208, 384)),
    "moe": ("ragged", None, experts, X, spec(4, 512, 256), spec(4, 128, 512), spec(4, 512)),
    "quantize": ("quantize", None, lambda x: jax.tree.leaves(mx.quantize(x)), spec(1000, 2048)),
    "quantize groups": (
        "quantize_groups",
        None,
        functools.partial(expert_gradient, recipe="fp8"),
        *(X, spec(208, 384)),
    ),
    "fused": ("hopper", TILE, layer, X, W, spec(384), spec(208, 384)),
    "gated": ("hopper", TILE, mx.gated_linear, X, W, W),
    "fused few rows": ("few_rows", FewRowsPlan(16, 64, 4), layer, FEW, W, spec(384), spec(13, 384)),
    "packed": (
        "packed",
        PackedPlan("persistent", 128, 128, 128, 3, cluster_n=2, line_stores=True),
        *with_packed(mx.dot, "int4", 512, 384),
    ),
    "packed few rows": (
        "packed_few_rows",
        PackedPlan("few_rows", 64, 64, 128, 3, split=2),
        *with_packed(mx.dot, "int4", 512, 384),
    ),
    "packed ragged": ("packed_ragged", None, *with_packed(packed_experts, "int4", 4, 512, 384)),
    "pointwise": ("pointwise", None, pointwise_program(NORM, TOKENS), *NORM.types(TOKENS)),
    "portable": ("portable", BULK, mx.dot, X, W),
}


@pytest.fixture(params=["stream", "graph"])
def jit(request):
    """`jax.jit` with or without command buffers, which the test must then really use."""
    options, expected = (GRAPHS, ["captured"]) if request.param == "graph" else (STREAM, [])
    with launching(*expected if ON_HOPPER else ()):
        yield functools.partial(jax.jit, compiler_options=options)


@contextlib.contextmanager
def staging(is_expected):
    before = _ffi.launch_counts().get("staged", 0)
    yield
    assert (_ffi.launch_counts().get("staged", 0) > before) == is_expected or not ON_HOPPER


def flat_like(rng, array):
    """Room for the array at any offset up to 128."""
    return random(rng, math.prod(array.shape) + 128, dtype=array.dtype)


def cut(flat, offset, array):
    return flat[offset : offset + math.prod(array.shape)].reshape(array.shape)


def on_copies(function, flats, offset, arrays):
    """What the function gives for arrays of their own with the slices' values."""
    copies = [cut(np.asarray(flat), offset, x) for flat, x in zip(flats, arrays, strict=True)]
    return function(*copies)


def test_parameters_in_one_flat_vector(rng):
    flat, w = normal(rng, 20000), normal(rng, 128, 128)
    with launching("staged" if ON_HOPPER else "few_rows"):
        with _options.override(plan=FewRowsPlan(128, 64, 4)):
            y = jax.jit(lambda flat, w: mx.dot(flat[1:16385].reshape(128, 128), w))(flat, w)
        assert_rows_close(y, f64(flat)[1:16385].reshape(128, 128) @ f64(w))


@pytest.mark.parametrize("offset", [1, 2, 16])
@pytest.mark.parametrize("name", PROGRAMS)
def test_operands_at_a_static_offset(rng, jit, name, offset):
    family, plan, function, *arrays = PROGRAMS[name]
    flats = [flat_like(rng, x) for x in arrays]

    def sliced(*flats):
        return function(*(cut(flat, offset, x) for flat, x in zip(flats, arrays, strict=True)))

    with _options.override(plan=plan):
        program = jit(sliced)
        with launching(family), staging(offset < 16):
            jax.block_until_ready(program(*flats))
        whole = jax.jit(lambda *arrays: function(*arrays))
        for _ in range(3):  # a graph is replayed, or updated, on fresh values
            flats = [flat_like(rng, x) for x in arrays]
            jax.tree.map(assert_same_bits, program(*flats), on_copies(whole, flats, offset, arrays))


@pytest.mark.parametrize("name", PROGRAMS)
def test_operands_that_are_aligned_in_some_steps_of_a_loop(rng, jit, name):
    """XLA updates the loop's graph at each step, and keeps fewer versions than there are steps."""
    family, plan, function, *arrays = PROGRAMS[name]
    flats, steps, stride = [flat_like(rng, x) for x in arrays], 20, 3

    def loop(*flats):
        def step(i, stacks):
            slices = [
                lax.dynamic_slice(flat, [i * stride], [math.prod(x.shape)]).reshape(x.shape)
                for flat, x in zip(flats, arrays, strict=True)
            ]
            return jax.tree.map(lambda stack, y: stack.at[i].set(y), stacks, function(*slices))

        types = jax.eval_shape(function, *arrays)
        empty = jax.tree.map(lambda y: jnp.zeros((steps, *y.shape), y.dtype), types)
        return lax.fori_loop(0, steps, step, empty)

    with _options.override(plan=plan):
        program, whole = jit(loop), jax.jit(lambda *arrays: function(*arrays))
        with launching(family), staging(True):
            runs = jax.device_get([program(*flats) for _ in range(2)])
        expected = [on_copies(whole, flats, i * stride, arrays) for i in range(steps)]
    expected = jax.tree.map(lambda *ys: np.stack(ys), *expected)
    for stacks in runs:
        jax.tree.map(assert_same_bits, stacks, expected)


def test_an_offset_that_only_the_device_knows(rng, jit):
    flat, w = flat_like(rng, X), normal(rng, *W.shape)
    program = jit(
        lambda flat, w, i: mx.dot(lax.dynamic_slice(flat, [i], [X.size]).reshape(X.shape), w)
    )
    for offset in 0, 1, 8, 13:
        assert_rows_close(program(flat, w, offset), cut(f64(flat), offset, X) @ f64(w))


@pytest.mark.parametrize("m", [13, 208])
def test_a_scan_over_a_stack_of_layers_copies_nothing(rng, jit, m):
    """A layer's nine scales and its 331 biases start anywhere, and are read one by one."""
    x, bias = normal(rng, m, 384), normal(rng, 5, 331)
    stack = mx.quantize_weight(normal(rng, 5, 384, 331))

    def layers(x, stack, bias):
        return lax.map(lambda layer: mx.linear(x, *layer), (stack, bias))

    with staging(False):
        y = jax.block_until_ready(jit(layers)(x, stack, bias))
    for i in range(5):
        assert_rows_close(y[i], mx.linear(x, stack[i], bias[i]))


def test_what_is_read_element_by_element_is_not_copied(rng, jit):
    x, experts, wide = normal(rng, *X.shape), normal(rng, 4, 512, 384), normal(rng, 9000, dtype=F32)

    def program(x, experts, sizes, wide):
        with _options.override(plan=SIMT):
            exact = mx.dot(*(cut(wide, i, spec(64, 64)) for i in (1, 3)), precision="highest")
        odd = mx.quantize(cut(wide, 1, spec(64, 131))).values
        return mx.ragged_dot(x, experts, sizes[1:5]), exact, odd

    with staging(False):
        sizes = np.array([7, *SIZES, 7], np.int32)
        compiled = jit(program)
        for _ in range(3):  # XLA may run a program once before it records the graph
            y, exact, odd = jax.block_until_ready(compiled(x, experts, sizes, wide))
    assert_same_bits(y, mx.ragged_dot(x, experts, SIZES))
    assert_rows_close(exact, cut(f64(wide), 1, spec(64, 64)) @ cut(f64(wide), 3, spec(64, 64)))
    assert_same_bits(odd, mx.quantize(cut(np.asarray(wide), 1, spec(64, 131))).values)


@pytest.mark.parametrize("offset", [1, 8])
@pytest.mark.parametrize(
    ("plan", "m", "needs_alignment"),
    [(TILE, 208, True), (BULK, 208, True), (FewRowsPlan(16, 64, 4), 13, False)],
    ids=str,
)
def test_a_result_written_into_a_slice(rng, jit, plan, m, needs_alignment, offset):
    """Through the bare call, as the library's own products keep XLA from doing this."""
    x, w, flat = normal(rng, m, 512), normal(rng, *W.shape), flat_like(rng, spec(m, 384))
    problem = Problem(1, m, 384, 512, Side("bf16"), Side("bf16", k_major=False), "bf16")
    settings = {**plan.settings(), "max_sms": 0, "rounds": 1, "dependent_launch": True}
    call = functools.partial(call_kernel, plan.family, product_constants(problem, plan), settings)

    def update(flat, x, w):
        y = call({"b": w, "a": x}, {"result": spec(m, 384)})["result"]
        return lax.dynamic_update_slice(flat, y.reshape(-1), [offset])

    with launching(plan.family), staging(needs_alignment and offset == 1):
        updated = np.asarray(jit(update)(flat, x, w))
    assert_rows_close(cut(updated, offset, spec(m, 384)), f64(x) @ f64(w))
    for outside in slice(offset), slice(offset + m * 384, None):
        assert_same_bits(updated[outside], np.asarray(flat)[outside])


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_written_into_slices_at_moving_offsets(rng, jit, name):
    family, plan, function, *arrays = PROGRAMS[name]
    arguments = [random(rng, *x.shape, dtype=x.dtype) for x in arrays]

    def loop(flats, *arguments):
        def step(i, flats):
            # The barrier ties the arguments to the step, so that the call stays in the loop.
            _, tied = lax.optimization_barrier((i, arguments))
            pairs = zip(flats, jax.tree.leaves(function(*tied)), strict=True)
            return [lax.dynamic_update_slice(f, y.ravel(), [i * (y.size + 1)]) for f, y in pairs]

        return lax.fori_loop(0, 3, step, flats)

    with _options.override(plan=plan), launching(family):
        results = jax.tree.leaves(jax.jit(lambda *arrays: function(*arrays))(*arguments))
        flats = [np.ones(3 * (y.size + 1), y.dtype) for y in results]
        updated = jax.device_get(jit(loop)(flats, *arguments))
    for actual, y in zip(updated, results, strict=True):
        assert_same_bits(actual, np.tile(np.append(y, np.ones(1, y.dtype)), 3))
