"""`explain` lists a function's products, and says of each what its lowering does."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from support import (
    E4M3,
    F32,
    kernels,
    spec,
)
from support.interpreter import is_interpreting

import mircuda_jax as mx
from mircuda_jax import _options
from mircuda_jax._planning.device import H100

LARGE = spec(4096, 4096)
fp8_dot = functools.partial(mx.dot, recipe="fp8")
projection = functools.partial(mx.einsum, "td,hdk->thk")


def test_explain_lists_every_product():
    def model(x, ws, scale):
        with jax.named_scope("layers"):
            h, _ = lax.scan(lambda h, w: (fp8_dot(h, w) * scale, None), x, ws)
        scores = mx.einsum("bqd,bkd->bqk", h, h)
        return jnp.matmul(scores, h), "not an array"

    with _options.override(device=H100):
        table = mx.explain(model, spec(2, 300, 256), spec(3, 256, 256), scale=0.5)
    layer, scores, plain = table
    assert (layer.m, layer.n, layer.k, layer.batch, layer.recipe) == (600, 256, 256, (), "fp8")
    assert (scores.m, scores.n, scores.k, scores.batch, scores.recipe) == (
        300,
        300,
        256,
        (2,),
        None,
    )
    assert "layers" in layer.scope and "e4m3" in layer.kernel and layer.reason is None
    assert plain.kernel is None and "JAX's own" in plain.reason
    first = model.__code__.co_firstlineno
    assert [p.source for p in table] == [f"{__file__}:{first + i}" for i in (2, 3, 4)]
    assert len(str(table).splitlines()) == 4 and layer.kernel in str(table)


def test_explain_sees_derivatives():
    gradients = jax.value_and_grad(lambda x, w: fp8_dot(x, w).sum(), (0, 1))
    reverse = mx.explain(gradients, spec(512, 256), spec(256, 128))
    assert sorted((p.m, p.n, p.k) for p in reverse) == [
        (256, 128, 512),
        (512, 128, 256),
        (512, 256, 128),
    ]
    assert all(p.source.startswith(__file__) for p in reverse)
    forward = mx.explain(lambda x, w: jax.jvp(fp8_dot, (x, w), (x, w)), LARGE, LARGE)
    assert [p.recipe for p in forward] == ["fp8", None, None]


@pytest.mark.parametrize(
    ("function", "x", "w"),
    [
        (mx.dot, LARGE, LARGE),
        (mx.dot, spec(16, 4096), LARGE),
        (mx.dot, spec(256, 16384), spec(16384, 256)),
        (functools.partial(mx.dot, precision="highest"), *[spec(128, 128, dtype=F32)] * 2),
        (fp8_dot, spec(300, 4096), LARGE),
        (lambda x, w: mx.gated_linear(x, w, w), spec(1024, 4096), LARGE),
        (lambda x, w: mx.ragged_dot(x, w, [512] * 8), LARGE, spec(8, 4096, 1024)),
    ],
    ids=["hopper", "few_rows", "split_k", "portable", "fp8", "gated", "ragged"],
)
def test_explain_names_the_kernel_that_is_lowered(function, x, w):
    with _options.override(device=H100):
        (product, *_), description = mx.explain(function, x, w), kernels(function, x, w)[-1]
    family, fields = description.split()[1], dict(re.findall(r"(\w+)=(\S+)", description))
    assert ("K split" if family == "split_k" else family) in product.kernel
    assert re.search(rf"\b{fields['tile_m']}x{fields['tile_n']}\b", product.kernel)
    assert family == "portable" or f" {fields['stages']} stages" in product.kernel


@pytest.mark.parametrize(
    ("function", "x", "w", "copied"),
    [
        (mx.dot, spec(512, 512, dtype=E4M3), spec(512, 512, dtype=E4M3), ["right"]),
        (mx.dot, spec(512, 512, dtype=F32), spec(512, 512, dtype=F32), []),
        (lambda x, w: mx.dot(x, w.T), spec(512, 512, dtype=F32), spec(512, 512, dtype=F32), []),
        (lambda x, w: mx.dot(x.T, w.T), *[spec(512, 512, dtype=F32)] * 2, ["left"]),
        (lambda x, w: mx.dot(x.swapaxes(0, 1), w), spec(4, 128, 512), spec(512, 512), ["left"]),
        (lambda x, w: mx.dot(x.transpose(1, 2, 0), w), spec(512, 4, 128), spec(512, 512), []),
        (projection, spec(512, 512), spec(4, 512, 128), ["right"]),
        (functools.partial(projection, recipe="fp8"), spec(512, 512), spec(4, 512, 128), ["right"]),
        (
            lambda x, w: jax.vjp(functools.partial(projection, recipe="fp8"), x, w)[0],
            spec(512, 512),
            spec(4, 512, 128),
            ["right"],
        ),
    ],
)
def test_explain_lists_the_transposes_that_the_lowering_cannot_absorb(function, x, w, copied):
    (product,) = mx.explain(function, x, w)
    assert product.copies == tuple(f"the {side} operand is transposed" for side in copied)


def test_explain_names_a_kernel_only_if_this_machine_runs_one():
    if is_interpreting():
        pytest.skip("the CPU passes for a GPU")
    with mx.options(fallback="allow"):
        (product,) = mx.explain(mx.dot, LARGE, LARGE)
        module = jax.jit(mx.dot).lower(LARGE, LARGE).as_text()
    assert (product.kernel is not None) == ("@mircuda_" in module) == (product.reason is None)
    assert (product.kernel is None) == ("stablehlo.dot_general" in module)
    if jax.default_backend() == "cpu":
        with _options.override(device=H100):
            (elsewhere,) = mx.explain(mx.dot, LARGE, LARGE)
        assert f"no CUDA device (an H100 would run {elsewhere.kernel}" in product.reason
