"""`accelerate` on JAX's ragged products, and what `explain` says of ragged and fused ones."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    BF16,
    F32,
    assert_rows_close,
    f64,
    kernels,
    lower_for_cuda,
    normal,
    recipe_product,
    spec,
    uneven,
)

import mircuda_jax as mx
from mircuda_jax import _options
from mircuda_jax._planning.device import H100

SIZES = np.array([5, 0, 9], np.int32)
GROUP = np.repeat([0, 1, 2, -1], [*SIZES, 2])
MEMBER = f64(GROUP[:, None] == np.arange(3))  # [rows, groups]


def summary(products):
    return [(p.m, p.n, p.k, p.batch, p.groups, p.recipe) for p in products]


def test_the_recipe_reaches_a_ragged_product(rng):
    x, w = uneven(rng, 16, 128), uneven(rng, 3, 128, 128)
    model = mx.accelerate(jax.jit(lax.ragged_dot), recipe="fp8")
    expected = np.einsum("mg,gmn->mn", MEMBER, recipe_product(x, w, "fp8"))
    assert_rows_close(model(x, w, SIZES), expected)
    assert any("ragged" in kernel for kernel in kernels(model, x, w, SIZES))


def test_gradients_taken_before_and_after(rng):
    x, w, g = normal(rng, 16, 32), normal(rng, 3, 32, 24), normal(rng, 16, 24)

    def loss(x, w):
        return (lax.ragged_dot(x, w, SIZES).astype(F32) * g).sum()

    expected = (
        np.einsum("mg,mn,gkn->mk", MEMBER, f64(g), f64(w)),
        np.einsum("mg,mk,mn->gkn", MEMBER, f64(x), f64(g)),
    )
    for step in jax.grad(mx.accelerate(loss), (0, 1)), mx.accelerate(jax.grad(loss, (0, 1))):
        assert "dot_general" not in lower_for_cuda(step, x, w)
        for actual, wanted in zip(jax.jit(step)(x, w), expected, strict=True):
            assert_rows_close(actual, wanted)


@pytest.mark.parametrize(
    ("shapes", "numbers", "subscripts"),
    [
        (((32, 16), (24, 3, 32)), ((([0], [2]), ([], [])), [1], [1]), "mg,km,ngk->mn"),
        (((2, 16, 32), (3, 32, 24)), ((([2], [1]), ([], [])), [1], [0]), "mg,bmk,gkn->bmn"),
        (((2, 16, 32), (2, 3, 32, 24)), ((([2], [2]), ([0], [0])), [1], [1]), "mg,bmk,bgkn->bmn"),
        (((2, 16, 32), (2, 16, 24)), ((([1], [1]), ([0], [0])), [1], []), "mg,bmk,bmn->gbkn"),
    ],
)
def test_the_general_forms(rng, shapes, numbers, subscripts):
    x, w = (normal(rng, *shape) for shape in shapes)
    sizes = SIZES if x.ndim == 2 else np.stack([SIZES, SIZES])

    def model(x, w, sizes):
        return lax.ragged_dot_general(x, w, sizes, lax.RaggedDotDimensionNumbers(*numbers))

    y = jax.jit(mx.accelerate(model))(x, w, sizes)
    assert_rows_close(y, np.einsum(subscripts, MEMBER, f64(x), f64(w)))


def test_explain_and_where_describe_ragged_products():
    arguments, seen = (spec(64, 256), spec(3, 256, 128), SIZES), []

    def loss(x, w, sizes):
        narrow = lax.ragged_dot(x, w[..., :64], sizes)
        exact = lax.ragged_dot(x, w, sizes, precision="highest")
        return narrow.sum() + exact.sum() + lax.ragged_dot(x, w, sizes).sum()

    theirs = mx.explain(loss, *arguments)
    assert summary(theirs) == [(64, n, 256, (), 3, None) for n in (64, 128, 128)]
    assert all("JAX's own" in p.reason for p in theirs)
    ours = mx.explain(mx.accelerate(loss, recipe="fp8"), *arguments)
    assert [(p.recipe, p.source) for p in ours] == [
        (recipe, p.source) for recipe, p in zip((None, None, "fp8"), theirs, strict=True)
    ]
    assert "3 groups" in str(ours)
    mx.explain(mx.accelerate(loss, recipe="fp8", where=seen.append), *arguments)
    assert seen == [dataclasses.replace(p, reason=None) for p in theirs[::2]]

    def quantized(x, w, sizes):
        return mx.ragged_dot(x, w, sizes, recipe="fp8").sum()

    backward = mx.explain(jax.grad(quantized, (0, 1)), *arguments)[1:]
    assert summary(backward) == [(64, 256, 128, (), 3, "fp8"), (256, 128, 64, (), 3, "fp8")]


def test_explain_describes_fused_layers():
    def model(x, w):
        with jax.named_scope("last"):
            unfused = mx.linear(x, w, activation=jax.nn.softmax)
        return unfused, mx.gated_linear(x, w, w, recipe="fp8"), mx.linear(x, w, jnp.ones(128, BF16))

    with _options.override(device=H100):
        products = mx.explain(mx.accelerate(model, recipe="int8"), spec(2, 32, 256), spec(256, 128))
    assert summary(products) == [(64, 128, 256, (), None, r) for r in (None, "fp8", "fp8", None)]
    assert all(p.kernel for p in products)
    assert products[0].scope == "last"
    assert products[0].reason.startswith("unfused: ")
    assert products[0].reason in str(products)
    assert [p.reason for p in products[1:]] == [None] * 3
