"""Weights of f32 that are not K-major, which a kernel transposes in its registers."""

import functools

import jax
import numpy as np
import pytest
from jax import lax
from machine_code import checked
from support import (
    F32,
    assert_rows_close,
    f64,
    families,
    kernels,
    launching,
    lower_for_cuda,
    normal,
    signs,
    spec,
)
from support.side_by_side import side_by_side

import mircuda_jax as mx
from mircuda_jax import _options
from mircuda_jax._planning.plans import PackedPlan

PLANS = {
    "8 split 3": PackedPlan("few_rows", 8, 64, 32, 3, split=3, streams=True),
    "48": PackedPlan("few_rows", 48, 128, 32, 4, resident=2),
    "96": PackedPlan("persistent", 96, 64, 32, 3, band=2),
    "256 in pairs": PackedPlan("persistent", 256, 128, 32, 4, cluster_n=2, band=2),
}
SIZES = np.int32([70, 0, 1, 200])


def floats(*shapes):
    return [spec(*shape, dtype=F32) for shape in shapes]


def run(function, *arguments, plan=None):
    with _options.override(plan=plan):
        family = families(function, *arguments)[-1]
        assert family.startswith("packed")
        with launching(family):
            return jax.block_until_ready(jax.jit(lambda *xs: function(*xs))(*arguments))


@pytest.mark.interpreted
@pytest.mark.parametrize("name", PLANS)
def test_every_weight_meets_its_own_token(rng, name):
    x, w = signs(rng, 300, 332).astype(F32), rng.integers(-999, 999, (332, 204)).astype(F32)
    np.testing.assert_array_equal(run(mx.dot, x, w, plan=PLANS[name]), x @ w)


@pytest.mark.gpu
def test_weights_are_rounded_and_not_cut_off(rng):
    x, w = (1 + rng.random(shape, F32) for shape in [(64, 512), (512, 256)])
    errors = f64(run(mx.dot, x, w, plan=PLANS["96"])) / (f64(x) @ f64(w)) - 1
    assert abs(errors.mean()) < 5e-5


@pytest.mark.interpreted
@pytest.mark.parametrize("name", ["8 split 3", "256 in pairs"])
def test_layers(rng, name):
    x, w, up, bias = (normal(rng, *x, dtype=F32) for x in [(77, 200), (200, 72), (200, 72), (72,)])
    y, other = f64(x) @ f64(w), f64(x) @ f64(up)
    layer = functools.partial(mx.linear, activation=jax.nn.relu, residual=x[:, :72])
    expected = np.maximum(y + f64(bias), 0) + f64(x)[:, :72]
    assert_rows_close(run(layer, x, w, bias, plan=PLANS[name]), expected)
    gated = functools.partial(mx.gated_linear, activation=jax.nn.relu)
    assert_rows_close(run(gated, x, w, up, plan=PLANS[name]), np.maximum(y, 0) * other, 2e-3)


@pytest.mark.interpreted
def test_batches_stacks_experts_and_projections(rng):
    x, w = signs(rng, 4, 280, 1028).astype(F32), rng.integers(-9, 9, (4, 1028, 260)).astype(F32)
    np.testing.assert_array_equal(run(mx.matmul, x[:, :9], w), x[:, :9] @ w)
    of_a_stack = run(lambda x, w, i: mx.dot(x, w[i]), x[0, :9], w, np.int32(2))
    np.testing.assert_array_equal(of_a_stack, x[0, :9] @ w[2])
    routed = run(mx.ragged_dot, x[0], w, SIZES)
    np.testing.assert_array_equal(routed, lax.ragged_dot(x[0], w, SIZES, precision="highest"))
    np.testing.assert_array_equal(run(side_by_side(mx.dot), x[0, :9], list(w)), x[0, :9] @ w)


@pytest.mark.parametrize("m", [1, 200, 4096])
def test_the_weight_is_not_copied(m):
    assert "transpose" not in lower_for_cuda(mx.dot, *floats((m, 4096), (4096, 4096)))


def test_what_the_kernel_cannot_read_is_copied_as_before():
    assert "packed" not in str(families(mx.dot, *floats((64, 512), (512, 331))))
    with mx.options(batch_invariant=True):
        assert families(mx.dot, *floats((64, 512), (512, 512))) == ["hopper"]


@pytest.mark.gpu
@pytest.mark.nvrtc
@pytest.mark.parametrize("m", [1, 64, 200, 4096])
def test_planned_kernels_neither_spill_nor_serialize(m):
    x, w = floats((m, 4096), (4096, 4096))
    for kernel in *kernels(mx.dot, x, w), *kernels(mx.gated_linear, x, w, w):
        checked(kernel)
