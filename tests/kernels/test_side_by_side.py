"""Few-rows products of the same tokens in one launch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from machine_code import checked
from support import (
    GRAPHS,
    STREAM,
    assert_rows_close,
    assert_same_bits,
    f64,
    families,
    kernels,
    launching,
    normal,
    recipe_product,
    spec,
    uneven,
)
from support.side_by_side import side_by_side, taken_apart

import mircuda_jax as mx
from mircuda_jax import _options
from mircuda_jax._planning.device import H100
from mircuda_jax._planning.plans import FewRowsPlan
from mircuda_jax._primitives.side_by_side import pays

QKV = 4096, 1024, 1024
dots = side_by_side(mx.dot)
layers = side_by_side(lambda x, layer: mx.linear(x, *layer))


def stored(w, recipe):
    return mx.quantize_weight(w, recipe) if recipe else w


def types(m, columns, recipe="fp8", k=4096):
    weights = [jax.eval_shape(lambda w: stored(w, recipe), spec(k, n)) for n in columns]
    return spec(m, k), weights


def assert_products(results, x, weights, recipe, biases=(0,) * 4):
    for i, (y, w, bias) in enumerate(zip(results, weights, biases, strict=False)):
        expected = recipe_product(x, w, recipe) if recipe else f64(x) @ f64(w)
        try:
            assert_rows_close(y, expected + f64(bias))
        except AssertionError as error:
            wrong = ~np.isclose(f64(y), expected + f64(bias), 0.05, 0.05 * expected.std())
            raise AssertionError(f"product {i}, columns {wrong.any(0).nonzero()[0]}") from error
    assert len(results) == len(weights)


def check(rng, m, columns, k, recipe, plan=None):
    x, weights = uneven(rng, m, k), [normal(rng, k, n) for n in columns]
    with _options.override(plan=plan), launching("side_by_side"):
        run = jax.jit(lambda x, weights: dots(x, [stored(w, recipe) for w in weights]))
        results = jax.block_until_ready(run(x, weights))
    assert_products(results, x, weights, recipe)


@pytest.mark.interpreted
@pytest.mark.parametrize("m, recipe", [(3, None), (13, "fp8"), (40, "fp8")])
def test_each_has_its_own_result(rng, m, recipe):
    check(rng, m, (200, 64, 72), 384, recipe)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "m, columns, k, recipe, plan",
    [
        (1, QKV, 4096, "fp8", None),
        (16, QKV, 4096, None, None),
        (13, (200, 17, 129, 64), 1680, "fp8", FewRowsPlan(16, 128, 4, split=3, quantizes=True)),
        (100, (136, 520), 648, "int8", None),
    ],
    ids=str,
)
def test_plans(rng, m, columns, k, recipe, plan):
    check(rng, m, columns, k, recipe, plan)


@pytest.mark.interpreted
def test_each_has_its_own_bias(rng):
    x, weights = normal(rng, 5, 256), [normal(rng, 256, n) for n in (136, 64, 72)]
    biases = [8 * normal(rng, w.shape[1]) for w in weights]
    with launching("side_by_side"):
        results = jax.block_until_ready(jax.jit(layers)(x, list(zip(weights, biases, strict=True))))
    assert_products(results, x, weights, None, biases)


@pytest.mark.interpreted
def test_stacks_are_read_in_place(rng):
    x, stacks = normal(rng, 5, 256), [normal(rng, 3, 256, n) for n in (136, 64)]

    def step(x, stacks, i):
        first, second = (mx.quantize_weight(w) for w in stacks)
        return dots(x, [first[i], second[1]])

    with _options.override(device=H100):
        kernel = kernels(step, x, stacks, 2)[-1]
    assert "p0_b_index" in kernel and "p1_b_index" in kernel
    with launching("side_by_side"):
        results = jax.block_until_ready(jax.jit(step)(x, stacks, 2))
    assert_products(results, x, [stacks[0][2], stacks[1][1]], "fp8")


@pytest.mark.gpu
@pytest.mark.parametrize("how", [STREAM, GRAPHS], ids=["stream", "graph"])
def test_slices_that_are_not_aligned(rng, how):
    flat = normal(rng, 256 * 300)

    def cut(flat):
        shapes = (8, 256), (256, 136), (256, 64)
        x, *weights = (
            lax.slice(flat, [start], [start + a * b]).reshape(a, b)
            for start, (a, b) in zip((1, 3001, 50003), shapes, strict=True)
        )
        return x, weights

    with launching("side_by_side"):
        results = jax.jit(lambda flat: dots(*cut(flat)), compiler_options=how)(flat)
        jax.block_until_ready(results)
    assert_products(results, *cut(jnp.asarray(flat)), None)


def test_elsewhere_each_is_as_it_would_be_alone(rng):
    x, weights = normal(rng, 8, 128), [normal(rng, 128, n) for n in (64, 32)]
    product = functools.partial(mx.dot, recipe="fp8")
    with mx.options(batch_invariant=True):
        both = jax.jit(lambda x, ws: (side_by_side(product)(x, ws), [product(x, w) for w in ws]))
        jax.tree.map(assert_same_bits, *both(x, weights))


@pytest.mark.parametrize(
    "m, columns, options, is_joined",
    [
        (16, QKV, {}, True),
        (16, QKV, {"batch_invariant": True}, False),
        (16, QKV, {"max_sms": 64}, False),
        (512, QKV, {}, False),
        (16, (1024,) * 5, {}, False),
    ],
    ids=str,
)
def test_when_one_launch_pays(m, columns, options, is_joined):
    def function(x, weights):
        inputs, specs = zip(*(taken_apart(mx.dot, x, w) for w in weights), strict=True)
        assert pays(jax.tree.map(jax.typeof, inputs), specs[0]) == is_joined
        return dots(x, weights)

    with _options.override(device=H100), mx.options(**options):
        launched = [x for x in families(function, *types(m, columns)) if x != "quantize"]
    assert (launched == ["side_by_side"]) if is_joined else (len(launched) == len(columns))


@pytest.mark.nvrtc
def test_a_block_reads_its_arguments_in_place():
    """Indexing the kernel's parameter must not copy it to the stack."""
    with _options.override(device=H100):
        (kernel,) = kernels(dots, *types(16, QKV))
    assert not checked(kernel).opcodes & {"STL", "LDL"}


@pytest.mark.interpreted
def test_accelerate_joins_a_decoders_projections(rng):
    x, weights = uneven(rng, 16, 512), [normal(rng, 512, n) for n in (512, 128, 128)]
    projections = mx.accelerate(lambda x, weights: [mx.dot(x, w) for w in weights])
    with launching("side_by_side"):
        run = jax.jit(lambda x, weights: projections(x, list(map(mx.quantize_weight, weights))))
        results = jax.block_until_ready(run(x, weights))
    assert_products(results, x, weights, "fp8")
