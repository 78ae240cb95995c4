"""The kernels under a layer of experts: gathering loaders, weights read in place, and the sort."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from machine_code import fields
from support import BF16, F16, F32, assert_rows_close, assert_same_bits, kernels, launching
from support.experts import arguments, reference
from support.gathering import BACKWARD, GATED, Gathering

import mircuda_jax as mx
from mircuda_jax import _options
from mircuda_jax._cuda.sort_slots import call_sort
from mircuda_jax._cuda.spread_rows import call_spread
from mircuda_jax._planning.plans import RaggedPlan

# Empty groups, one of a single token, full and cut tiles, an odd number of them, and unused rows.
SIZES = (0, 300, 1, 0, 128, 65, 7)
LONG = (3, 0, 700, 64)  # more blocks of K than the ring or the picks that are fetched ahead
PAIRS = RaggedPlan(128, 256, 4, cluster_m=2)


def along_depth(*tile, **fields):
    return RaggedPlan(*tile, **fields, ragged="along_depth")


def rows(depth, n, *how, **keywords):
    return Gathering("rows", 530, depth, n, SIZES, *how, **keywords)


# Each one's maker, any forced plan, and a field that a kernel must have.
CASES = {
    "rows": (lambda: rows(328, 264), PAIRS, "a_gathered"),
    "rows of f16": (lambda: rows(648, 72, dtype=F16), RaggedPlan(64, 64, 8), "a_gathered"),
    "rows that are padded": (lambda: rows(100, 72), None, "a_gathered"),
    "rows of f32": (lambda: rows(64, 72, dtype=F32), None, None),
    "rows gated": (lambda: rows(328, 200, None, GATED), PAIRS, "a_gathered"),
    "rows backward": (
        lambda: rows(328, 328, None, BACKWARD),
        dataclasses.replace(PAIRS, staged_inputs=True),
        "a_gathered",
    ),
    "rows fp8 in boxes": (
        lambda: rows(1008, 264, "fp8"),
        dataclasses.replace(PAIRS, boxed_scales=True),
        "a_gathered",
    ),
    "rows fp8 backward": (
        lambda: rows(512, 256, "fp8", BACKWARD),
        dataclasses.replace(PAIRS, boxed_scales=True, staged_inputs=True),
        "a_gathered",
    ),
    "rows fp8 gated": (
        lambda: rows(656, 200, "fp8", GATED),
        dataclasses.replace(PAIRS, stages=3, bulk_scales=True),
        "a_gathered",
    ),
    "rows fp8 in small tiles": (
        lambda: rows(1168, 136, "fp8"),
        RaggedPlan(64, 128, 6, bulk_scales=True),
        "a_gathered",
    ),
    "rows fp8 of one block": (lambda: rows(64, 72, "fp8"), None, "a_gathered"),
    "rows fp8_rowwise": (lambda: rows(656, 200, "fp8_rowwise", GATED), None, "a_gathered"),
    "rows int8": (
        lambda: rows(656, 328, "int8"),
        dataclasses.replace(PAIRS, stages=3),
        "a_gathered",
    ),
    "rows fp8_tensorwise": (lambda: rows(256, 72, "fp8_tensorwise"), None, "gathered"),
    "depth a": (
        lambda: Gathering("a", 800, 328, 264, LONG),
        along_depth(128, 256, 4, cluster_m=2),
        "a_gathered",
    ),
    "depth a in small tiles": (
        lambda: Gathering("a", 530, 200, 72, SIZES),
        along_depth(64, 64, 8),
        "a_gathered",
    ),
    "depth b": (
        lambda: Gathering("b", 800, 328, 136, LONG),
        along_depth(128, 256, 4),
        "b_gathered",
    ),
    "depth b that is padded": (lambda: Gathering("b", 530, 100, 50, SIZES), None, "b_gathered"),
    "depth fp8": (lambda: Gathering("a", 530, 200, 136, SIZES, "fp8"), None, "gathered"),
    "depth fp8 of odd width": (
        lambda: Gathering("b", 530, 131, 72, SIZES, "fp8"),
        None,
        "gathered",
    ),
    "depth fp8_rowwise": (
        lambda: Gathering("b", 530, 136, 72, SIZES, "fp8_rowwise"),
        None,
        "gathered",
    ),
}

# How a whole `[E, D, 2 F]` is stored, how the gate and the up matrix are cut, and any recipe.
CUTS = {
    "halves": (lambda w: w, lambda w: jnp.split(w, 2, 2), None),
    "transposed halves": (lambda w: w.mT, lambda w: (w[:, 256:].mT, w.mT[..., :256]), None),
    "alternate rows": (lambda w: w.mT, lambda w: (w[:, 1::2].mT, w[:, ::2].mT), None),
    "alternate columns": (lambda w: w, lambda w: (w[..., ::2], w[..., 1::2]), None),
    "odd columns first": (lambda w: w, lambda w: (w[..., 1::2], w[..., ::2]), None),
    "halves in fp8": (lambda w: w, lambda w: jnp.split(w, 2, 2), "fp8"),
    "alternate columns in int8": (lambda w: w, lambda w: (w[..., ::2], w[..., 1::2]), "int8"),
}


def on_gpu_but(names, *quick):
    marks = {name: pytest.mark.interpreted if name in quick else pytest.mark.gpu for name in names}
    return [pytest.param(name, marks=mark) for name, mark in marks.items()]


def described(case):
    return list(map(fields, kernels(lambda *arrays: case(*arrays), *case.arrays)))


def check(case, plan, field, family="ragged"):
    """On few multiprocessors, so that blocks loop."""
    with _options.override(plan=plan, max_sms=4), launching(family):
        results = jax.block_until_ready(jax.jit(lambda *arrays: case(*arrays))(*case.arrays))
        assert not field or any(x.get(field) == "true" for x in described(case))
    case.check(results)


@pytest.mark.parametrize("name", on_gpu_but(CASES, "rows fp8 gated", "depth b"))
def test_gathered_tokens(name):
    make, plan, field = CASES[name]
    check(make(), plan, field, "packed_ragged" if "f32" in name else "ragged")


@pytest.mark.parametrize("name", on_gpu_but(CUTS, "odd columns first"))
def test_weights_that_are_parts_of_one_array(rng, name):
    lay, cut, recipe = CUTS[name]
    arrays, experts = arguments(rng, (150,), 144, 256, count=3, dtype=BF16, biases=True)
    whole = lay(jnp.concatenate([arrays.pop("w_gate"), arrays.pop("w_up")], 2))

    def layer(function, whole, arrays):
        gate, up = cut(whole)
        return function(w_gate=gate, w_up=up, experts=experts, recipe=recipe, **arrays)

    ours = functools.partial(layer, mx.moe)
    with _options.override(plan=None if recipe else PAIRS), launching("ragged", "sort_slots"):
        y = jax.block_until_ready(jax.jit(ours)(whole, arrays))
        first = next(x for x in map(fields, kernels(ours, whole, arrays)) if "ragged" in x)
    assert (first["gated"], first["windowed"], first["fused"]) == ("true",) * 3
    assert (first["zipped"] == "true") == ("columns" in name and recipe is None)
    expected = jax.jit(functools.partial(layer, reference))(whole, arrays)
    assert_rows_close(y, expected, 0.15 if recipe else 0.02)


@pytest.mark.parametrize("name", ["rows gated", "depth fp8"])
def test_the_same_in_xla(name):
    case = CASES[name][0]()
    with jax.default_device(jax.devices("cpu")[0]):
        case.check(jax.jit(lambda *arrays: case(*arrays))(*case.arrays))


@pytest.mark.parametrize(
    ("shape", "count"),
    [
        pytest.param((16, 8), 128, marks=pytest.mark.gpu),
        pytest.param((1, 1), 1, marks=pytest.mark.gpu),
        pytest.param((1365, 3), 31, marks=pytest.mark.gpu),
        pytest.param((1001, 7), 5, marks=pytest.mark.interpreted),
        pytest.param((900, 6), 4095, marks=pytest.mark.gpu),
        pytest.param((20_000, 8), 256, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_the_sort_is_stable(rng, shape, count):
    """Half of the slots name the first expert."""
    experts = (rng.integers(-2, count + 2, shape) * rng.integers(0, 2, shape)).astype(np.int32)
    experts.flat[5::97], experts.flat[7::97] = 2**31 - 1, -(2**31)
    is_held = (experts >= 0) & (experts < count)
    order = np.argsort(np.where(is_held, experts, count).ravel(), kind="stable")
    expected = {
        "sizes": np.bincount(experts[is_held], minlength=count),
        "slots": order,
        "tokens": order // shape[1],
        "rows": np.where(is_held, np.argsort(order).reshape(shape), -1),
    }
    with launching("sort_slots"):
        found = jax.device_get(jax.jit(lambda x: call_sort(x, count, _options.current()))(experts))
    for name, wanted in expected.items():
        np.testing.assert_array_equal(found[name], wanted, name)


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "k"), [(8, 1), (2056, 3), (7168, 8)])
def test_tokens_are_copied_to_their_rows(rng, width, k):
    x = rng.standard_normal((51, width)).astype(BF16)
    rows = rng.permutation(51 * k).astype(np.int32).reshape(51, k)
    rows.flat[::7], rows.flat[1::7] = -1, rows.size
    with launching("spread_rows"):
        found = np.asarray(jax.jit(lambda *xs: call_spread(*xs, _options.current()))(x, rows))
    tokens, slots = np.nonzero((rows >= 0) & (rows < rows.size))
    assert_same_bits(found[rows[tokens, slots]], x[tokens])
