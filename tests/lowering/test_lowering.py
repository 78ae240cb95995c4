"""What is emitted for a GPU, checked without one."""

import functools
import re

import jax
import numpy as np
import pytest
from jax import lax
from support import (
    BF16,
    E4M3,
    F16,
    F32,
    INT8,
    RECIPES,
    families,
    kernels,
    lower_for_cuda,
    spec,
)
from support.meshes import EXPLICIT, cpu_mesh

import mircuda_jax as mx

LARGE = spec(4096, 4096)
fp8_dot = functools.partial(mx.dot, recipe="fp8")


def weight(*shape, recipe="fp8"):
    return jax.eval_shape(functools.partial(mx.quantize_weight, recipe=recipe), spec(*shape))


def gradients(dot):
    return lambda x, w: jax.value_and_grad(lambda *args: dot(*args).sum(), (0, 1))(x, w)


@pytest.mark.parametrize("dtype", [BF16, F16, F32, E4M3, INT8])
def test_each_type_is_one_call(dtype):
    text = lower_for_cuda(mx.dot, spec(4096, 4096, dtype=dtype), spec(4096, 4096, dtype=dtype))
    assert re.findall(r"custom_call @(\w+)", text) in (
        [["mircuda_packed"]] if dtype == F32 else [["mircuda_hopper"], ["mircuda_split_k"]]
    )
    assert "dot_general" not in text
    assert len(text) < 3000


@pytest.mark.parametrize(
    ("function", "layouts"),
    [
        (mx.dot, [("true", "false")]),
        (lambda x, w: mx.dot(x.T, w.T), [("false", "true")]),
        (functools.partial(mx.einsum, "km,nk->mn"), [("false", "true")]),
        (gradients(mx.dot), [("true", "false"), ("false", "false"), ("true", "true")]),
    ],
)
def test_operands_are_read_as_they_lie(function, layouts):
    found = [tuple(re.findall(r"_k_major=(\w+)", k)) for k in kernels(function, LARGE, LARGE)]
    assert sorted(found) == sorted(layouts)


def test_gradients_need_no_transpose():
    assert "stablehlo.transpose" not in lower_for_cuda(gradients(mx.dot), LARGE, LARGE)
    assert "stablehlo.transpose" not in lower_for_cuda(gradients(fp8_dot), LARGE, LARGE)


def test_training_reads_each_tensor_once():
    found = kernels(gradients(fp8_dot), LARGE, LARGE)
    quantizers = [kernel for kernel in found if " quantize " in kernel]
    assert len(quantizers) == 3 and not any("no_copy" in kernel for kernel in quantizers)
    scalings = re.findall(r"a=e4m3 .* b=e4m3 .* scaling=(\w+)", "\n".join(found))
    assert sorted(scalings) == ["block_scaled", "block_scaled", "column_scaled"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_multiplies_in_8_bits(recipe):
    (product,) = kernels(mx.dot, LARGE, weight(4096, 4096, recipe=recipe))[1:]
    assert ("a=s8" if recipe == "int8" else "a=e4m3") in product


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: jax.vmap(f, (0, None)),
        lambda f: lambda xs, w: lax.map(lambda x: f(x, w), xs),
        lambda f: jax.grad(lambda xs, w: jax.checkpoint(f)(xs, w).sum()),
    ],
    ids=["vmap", "scan", "remat"],
)
def test_fp8_stays_on_our_kernels(wrap):
    text = lower_for_cuda(wrap(fp8_dot), spec(2, 4096, 4096), LARGE)
    assert "a=e4m3" in text and "stablehlo.dot_general" not in text


@pytest.mark.parametrize("m", [1, 16])
def test_decode_is_one_kernel_on_the_stored_weight(m):
    stored = mx.QuantizedArray(spec(576, 7168, dtype=E4M3), spec(5, 56, dtype=F32), (128, 128))
    for q in stored.T, weight(7168, 576):
        text = lower_for_cuda(mx.dot, spec(m, 7168), q)
        assert re.findall(r"stablehlo\.(\w+(?: @\w+)?)", text) == [
            "custom_call @mircuda_few_rows",
            "optimization_barrier",
        ]
    assert families(mx.dot, spec(m, 4096), LARGE) == ["few_rows"]


def test_a_stack_is_passed_whole():
    for stack in weight(3, 512, 512), spec(3, 512, 512):
        arguments = spec(8, 512), stack, spec(dtype=np.int32)
        for function in (lambda x, s, i: mx.dot(x, s[i])), (lambda x, s, i: mx.dot(x, s[1])):
            (kernel,) = kernels(function, *arguments)
            assert "b_index" in kernel


def test_a_slice_whose_axes_must_be_reordered_is_not_read_in_place():
    def product(x, stack):
        return mx.einsum("bk,hkd->bhd", x, stack[1].reshape(2, 256, 128))

    (kernel,) = kernels(product, spec(8, 256), spec(3, 256, 256))
    assert "b_index" not in kernel


def test_large_unaligned_products_are_padded_onto_the_fast_path():
    assert families(mx.dot, spec(4096, 768), spec(768, 50257)) == ["hopper"]


@pytest.mark.parametrize(
    ("m", "k", "is_quantized", "routes"),
    [
        (4096, 4096, False, ["bulk"]),
        (4095, 4096, False, []),
        (4095, 4096, True, ["boxed"]),
        (4096, 1152, True, []),
        (4095, 4224, True, []),
    ],
)
def test_tma_loads_the_scales_only_where_they_are_aligned(m, k, is_quantized, routes):
    tokens = jax.eval_shape(mx.quantize, spec(m, k)) if is_quantized else spec(m, k)
    weight = jax.eval_shape(mx.quantize_weight, spec(k, 4096))
    assert "stablehlo.transpose" not in lower_for_cuda(mx.dot, tokens, weight)
    assert re.findall(r"(\w+)_scales=true", kernels(mx.dot, tokens, weight)[-1]) == routes


def test_xla_transposes_the_scales_of_a_long_k_that_fills_no_boxes():
    arrays = jax.eval_shape(mx.quantize, spec(4096, 4224)), spec(4224, 4096)
    arrays = arrays[0], jax.eval_shape(mx.quantize_weight, arrays[1])
    assert "bulk_scales=true" in kernels(mx.dot, *arrays)[-1]
    assert mx.explain(mx.dot, *arrays)[0].copies == ("the left operand is given transposed scales",)


def test_options_nest_and_are_checked():
    with mx.options(max_sms=np.int64(7)), mx.options(batch_invariant=True):
        (kernel,) = kernels(mx.dot, spec(1, 4096), LARGE)
        assert " hopper " in kernel and "max_sms=7" in kernel
    for bad in {"fallback": "raise"}, {"max_sms": 0}, {"max_sms": 1.5}, {"batch_invariant": "yes"}:
        with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
            mx.options(**bad)


def test_only_a_program_of_several_devices_deals_its_tiles_out_in_rounds():
    x, mesh = spec(16384, 4096), cpu_mesh(EXPLICIT, x=2)
    by_rows = jax.NamedSharding(mesh, jax.P("x"))
    mapped = jax.shard_map(mx.dot, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))

    def rounds(function, x):
        (kernel,) = kernels(function, x, spec(4096, 4096))
        return int(re.search(r"rounds=(\d+)", kernel)[1])

    assert rounds(mx.dot, x) == 1
    with jax.set_mesh(mesh):
        split = x.update(sharding=by_rows)
        assert rounds(mx.dot, split) == rounds(mapped, split) > 2
        with mx.options(max_sms=100):
            assert rounds(mx.dot, split) == 1
