"""Experts that are quantized, or views of other arrays."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import launching, lower_for_cuda
from support.experts import arguments, assert_close, cases, compare, reference, with_gradients

import mircuda_jax as mx

MATRICES = "w_gate", "w_up", "w_down"
SIZES = {"tokens": (20,), "width": 256, "hidden": 128, "count": 2, "dtype": jnp.bfloat16}
TOLERANCES = {"fp8": 0.07, "fp8_rowwise": 0.07, "fp8_tensorwise": 0.07, "int4_fp8": 0.07}
TOLERANCES |= {"int8": 0.03}
WEIGHT_ONLY = "int4", "mxfp4", "nvfp4", "int8_weights", "fp8_weights"
TOLERANCES |= dict.fromkeys(WEIGHT_ONLY, 0.012)

# From one [E, D, 2 * F] array to the gate and the up matrix.
PARTS = {
    "halves": lambda w: (w[..., :128], w[..., 128:]),
    "alternate": lambda w: (w[..., 1::2], w[..., ::2]),
    "halves of a transpose": lambda w: (w.mT[:, 128:].mT, w.mT[:, :128].mT),
    "alternate rows of a transpose": lambda w: (w.mT[:, ::2].mT, w.mT[:, 1::2].mT),
    "split": lambda w: jnp.split(w, 2, -1),
    "indexed": lambda w: [w.reshape(2, 256, 2, 128)[:, :, i] for i in (0, 1)],
    "last index": lambda w: [w.reshape(2, 256, 128, 2)[..., i] for i in (0, 1)],
}
GPT_OSS = "mxfp4", "alternate rows of a transpose"
STORED = [(recipe, parts) for recipe in TOLERANCES for parts in (None, "halves", GPT_OSS[1])]


def joined_arguments(rng):
    arrays, experts = arguments(rng, biases=True, **SIZES)
    arrays["both"] = np.concatenate([arrays.pop("w_gate"), arrays.pop("w_up")], -1)
    return arrays, experts


def assert_in_place(function, *arguments):
    """No kernel reads a matrix that has only the gate's or the up matrix's shape."""
    calls = re.findall(r"custom_call @mircuda.*: (\(.*?\))", lower_for_cuda(function, *arguments))
    parts = [x for call in calls for x in re.findall(r"<2x(?:256x128|128x256|128x32)x", call)]
    assert len(parts) <= 1, calls  # which is the down matrix
    assert not [x for p in mx.explain(function, *arguments) for x in p.copies if "w_" in x]


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("parts", PARTS)
def test_parts_of_one_array(rng, parts, transposed):
    arrays, experts = joined_arguments(rng)
    if transposed:
        arrays |= {name: np.ascontiguousarray(arrays[name].mT) for name in ("both", "w_down")}

    def call(layer, arrays):
        arrays = dict(arrays)
        both, down = (x.mT if transposed else x for x in map(arrays.pop, ("both", "w_down")))
        gate, up = PARTS[parts](both)
        return layer(w_gate=gate, w_up=up, w_down=down, experts=experts, **arrays)

    compare(call, arrays, 0.012)
    if not (transposed and "index" in parts):
        assert_in_place(lambda arrays: call(mx.moe, arrays), arrays)


@pytest.mark.interpreted
@cases(("recipe", "parts"), [GPT_OSS], [x for x in STORED if x != GPT_OSS])
def test_stored_experts(rng, recipe, parts):
    arrays, experts = joined_arguments(rng)
    if recipe in ("fp8", "fp8_weights") and parts:
        parts = "halves"  # their blocks span outputs

    @jax.jit
    def quantized(both, down):
        given = [both] if parts else PARTS["halves"](both)
        return [mx.quantize_weight(x, recipe) for x in (*given, down)]

    def call(layer, arrays, stored):
        gate, up = PARTS[parts](stored[0]) if parts else stored[:2]
        return layer(w_gate=gate, w_up=up, w_down=stored[-1], experts=experts, **arrays)

    @jax.jit
    def both(arrays, stored):
        wide = [x.dequantize() for x in stored]
        pairs = (mx.moe, stored), (reference, wide)
        return [with_gradients(lambda a, f=f, w=w: call(f, a, w), arrays) for f, w in pairs]

    stored = quantized(arrays.pop("both"), arrays.pop("w_down"))
    with launching("ragged"):
        assert_close(*both(arrays, stored), TOLERANCES[recipe])
    listed = mx.explain(lambda *xs: call(mx.moe, *xs), arrays, stored)
    assert {p.recipe for p in listed} == {recipe}
    assert not [x for p in listed for x in p.copies if "w_" in x]


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["fp8", "fp8_tensorwise"])
@pytest.mark.parametrize("hidden", [128, 192])
@pytest.mark.parametrize("step", [1, 2])
def test_a_recipe_on_parts_whose_sizes_differ(rng, step, hidden, recipe):
    arrays, experts = arguments(rng, **{**SIZES, "hidden": hidden})
    both = np.concatenate([arrays.pop("w_gate"), arrays.pop("w_up")], -1)
    scales = np.repeat([0.5, 2, 1], 128)[: 2 * hidden]
    arrays["both"] = np.ascontiguousarray((both * scales).astype(both.dtype).mT)
    cuts = np.s_[::2, 1::2] if step == 2 else np.s_[:hidden, hidden:]

    def call(layer, arrays):
        arrays = dict(arrays)
        both = arrays.pop("both")
        gate, up = (both[:, cut].mT for cut in cuts)
        return layer(w_gate=gate, w_up=up, experts=experts, recipe=recipe, **arrays)

    compare(call, arrays, 0.09)


def test_a_stack_is_sliced_between_its_blocks(rng):
    values = rng.integers(-9, 9, (2, 300, 8)).astype(np.int8)
    stack = mx.QuantizedArray(values, rng.random((2, 3, 8), np.float32), (128, 1)).mT
    for index in np.s_[..., 128:], np.s_[:, :, :256], np.s_[:, 1::3]:
        assert stack[index].stored_axes == stack.stored_axes
        np.testing.assert_array_equal(stack[index], np.asarray(stack)[index])
    with pytest.raises(IndexError):
        stack[..., :100]


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["padded", "mixed", "quantized as it is read"])
def test_matrices_of_other_kinds(rng, form):
    arrays, experts = arguments(rng, (9,), 40 if form == "padded" else 64, 32, count=2)
    recipes = ("int4", None, "int8_weights") if form == "mixed" else ("int4",) * 3

    def call(layer, arrays):
        if form == "quantized as it is read" and layer is mx.moe:
            return layer(experts=experts, recipe="int4", **arrays)
        arrays = dict(arrays)
        for name, recipe in zip(MATRICES, recipes, strict=True):
            w = arrays[name]
            arrays[name] = mx.quantize_weight(w, recipe) if recipe else w
            if form == "quantized as it is read":
                arrays[name] = w + jax.lax.stop_gradient(arrays[name].dequantize() - w)
        return layer(experts=experts, **arrays)

    compare(call, arrays, 1e-5)


def test_a_recipe_must_suit_stored_experts(rng):
    arrays, experts = arguments(rng)

    def conflicting():
        stored = {**arrays, "w_up": mx.quantize_weight(arrays["w_up"], "int4")}
        return mx.moe(experts=experts, recipe="fp8", **stored)

    with pytest.raises(ValueError, match="conflicts"):
        jax.eval_shape(conflicting)
