"""What a ragged product is lowered to, for a GPU and for a CPU."""

import re

import jax
import numpy as np
import pytest
from support import (
    families,
    lower_for_cuda,
    some_recipes,
    spec,
)
from support.ragged import step

import mircuda_jax as mx
from mircuda_jax import _options
from mircuda_jax._planning.device import H100, Device

ARGUMENTS = spec(32768, 1024), spec(64, 1024, 1024), spec(32768, 1024), spec(64, dtype=np.int32)


@pytest.fixture
def h100():
    with _options.override(device=H100):
        yield


def test_a_bf16_step_is_three_kernels_and_nothing_else(h100):
    text = lower_for_cuda(step(), *ARGUMENTS)
    assert text.count("@mircuda_ragged(") == 3
    assert set(re.findall(r"stablehlo\.(\w+)", text)) <= {"custom_call", "optimization_barrier"}


@pytest.mark.parametrize("recipe", ["fp8", "fp8_rowwise", "fp8_tensorwise"])
def test_an_fp8_step_quantizes_each_array_once(h100, recipe):
    found = sorted(families(step(recipe=recipe), *ARGUMENTS))
    assert found == ["quantize", *["quantize_groups"] * 2, *["ragged"] * 3]


def test_transposed_experts_are_read_in_place(h100):
    x, w, _, sizes = ARGUMENTS
    (kernel,) = re.findall(
        "b_k_major=(true|false)",
        lower_for_cuda(lambda x, w, s: mx.ragged_dot(x, w.mT, s), x, w, sizes),
    )
    assert kernel == "true"


@some_recipes
def test_no_temporary_has_groups_by_rows_on_cpu(recipe):
    x, w, sizes = spec(4096, 64), spec(256, 64, 64), spec(256, dtype=np.int32)
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = step(recipe=recipe).lower(x, w, x, sizes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 256 * x.size * 2 / 2


def test_other_cards_and_types():
    x, w, _, sizes = ARGUMENTS
    with _options.override(device=Device(80, 108)):
        assert families(mx.ragged_dot, x, w, sizes) == ["portable"]
    with (
        _options.override(device=Device(100, 148)),
        pytest.raises(mx.FallbackError, match="sm_100"),
    ):
        lower_for_cuda(mx.ragged_dot, x, w, sizes)


@pytest.mark.parametrize("recipe", ["fp8", "fp8_tensorwise"])
def test_a_step_needs_no_rank_promotion(recipe):
    def loss(x, w):
        return mx.ragged_dot(x, w, [5, 0, 16], recipe=recipe).sum()

    with jax.numpy_rank_promotion("raise"):
        traced = jax.jit(jax.grad(loss, (0, 1))).trace(spec(24, 128), spec(3, 128, 128))
        assert "f8E4M3" in traced.lower(lowering_platforms=("cpu",)).as_text()
