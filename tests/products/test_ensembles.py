"""Fused layers under `vmap` over their weights, as ensembles run them."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import F32, assert_rows_close, f64, families, launching, lower_for_cuda, spec, uneven

import mircuda_jax as mx

K, N, MEMBERS = 256, 136, 3


def linear(x, w, up, bias, residual, recipe=None):
    return mx.linear(x, w, bias, activation=jax.nn.gelu, residual=residual, recipe=recipe)


def gated(x, w, up, bias, residual, recipe=None):
    return mx.gated_linear(x, w, up, recipe=recipe)


def arguments(rng, rows, axes, **keywords):
    shapes = (rows, K), (K, N), (K, N), (N,), (rows, N)
    arrays = [uneven(rng, MEMBERS, *shape, **keywords) for shape in shapes]
    arrays[1:3] = (w / 64 for w in arrays[1:3])
    return [
        x[0] if axis is None else jnp.moveaxis(x, 0, axis)
        for x, axis in zip(arrays, axes, strict=True)
    ]


def in_a_loop(layer, axes):
    def members(*args):
        def entry(i):
            return [
                x if axis is None else x.take(i, axis) for x, axis in zip(args, axes, strict=True)
            ]

        return jnp.stack([layer(*entry(i)) for i in range(MEMBERS)])

    return members


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("layer", "axes", "rows", "recipe"),
    [
        (linear, (None, 0, None, None, None), 200, None),
        (linear, (0, 2, None, 1, 0), 200, "fp8"),
        (linear, (None, 0, None, 0, None), 5, "fp8"),
        (linear, (0, None, None, 0, 1), 5, None),
        (gated, (None, 0, 0, None, None), 200, "fp8"),
        (gated, (0, 0, 0, None, None), 200, "fp8_rowwise"),
        (gated, (0, None, 0, None, None), 5, None),
        (gated, (None, 0, 0, None, None), 5, "int8"),
    ],
)
def test_an_ensemble_is_one_call_and_equals_a_loop(rng, layer, axes, rows, recipe):
    args, layer = arguments(rng, rows, axes), functools.partial(layer, recipe=recipe)
    (family,) = (x for x in families(jax.vmap(layer, axes), *args) if x != "quantize")
    assert "batched=true" in lower_for_cuda(jax.vmap(layer, axes), *args)
    with launching(family):
        actual = jax.block_until_ready(jax.jit(jax.vmap(layer, axes))(*args))
    assert_rows_close(actual, f64(jax.jit(in_a_loop(layer, axes))(*args)), 8e-3)


@pytest.mark.parametrize("layer", [linear, gated])
def test_nothing_of_xlas_runs_beside_the_call(layer):
    shapes = (512, K), (4, K, 512), (4, K, 512), (4, 512), (4, 512, 512)
    text = lower_for_cuda(jax.vmap(layer, (None, 0, 0, 0, 0)), *(spec(*shape) for shape in shapes))
    assert set(re.findall(r"stablehlo\.(\w+)", text)) <= {
        "custom_call",
        "optimization_barrier",
        "reshape",
    }


@pytest.mark.parametrize(
    ("layer", "axes", "recipe"),
    [(linear, (None, 0, None, 0, None), None), (gated, (None, 0, 0, None, None), "fp8")],
)
def test_gradients(rng, layer, axes, recipe):
    args, layer = arguments(rng, 136, axes, dtype=F32), functools.partial(layer, recipe=recipe)
    actual, expected = (
        jax.jit(jax.grad(lambda *args, f=f: (f(*args) ** 2).sum(), (0, 1, 3)))(*args)
        for f in (jax.vmap(layer, axes), in_a_loop(layer, axes))
    )
    for ours, theirs in zip(actual, expected, strict=True):
        assert_rows_close(ours, f64(theirs), 1e-2)


def test_tokens_mapped_inside_and_outside_an_ensemble(rng):
    x, w, bias = uneven(rng, 2, 4, 8, K), uneven(rng, MEMBERS, K, N) / 64, uneven(rng, MEMBERS, N)
    inner = jax.vmap(functools.partial(mx.linear, activation=jax.nn.relu), (0, None, None))
    nested = jax.vmap(jax.vmap(inner, (None, 0, 0)), (0, None, None))
    expected = np.einsum("abmk,ekn->aebmn", f64(x), f64(w)) + f64(bias)[:, None, None]
    assert len(families(nested, x, w, bias)) == 1
    assert_rows_close(nested(x, w, bias), np.maximum(expected, 0), 8e-3)
