"""Fused layers in sharded programs."""

import functools

import jax
import numpy as np
import pytest
from jax import P
from support import F32, dequantized, f64, rounded, spec, uneven, with_gradients
from support.interpreter import interpreting
from support.meshes import (
    AUTO,
    EXPLICIT,
    PARALLELISMS,
    assert_close_in_f32,
    both_kinds,
    compile_on,
    cpu_mesh,
    giving,
    kinds,
    run_on,
    traffic,
)

import mircuda_jax as mx


@both_kinds
def test_a_bias_is_added_once_after_the_sum(kind):
    mesh, ones = cpu_mesh(kind, k=4), [np.ones(s, F32) for s in [(8, 512), (512, 128), (128,)]]
    layer = functools.partial(mx.linear, **giving(mesh, P()))
    y, compiled = run_on(mesh, layer, ones, (P(None, "k"), P("k"), P()))
    np.testing.assert_array_equal(y, 513)
    assert kinds(compiled) == ["all-reduce"]


@pytest.mark.parametrize(
    ("name", "kind"),
    [("column", EXPLICIT), ("row", AUTO), ("row and sequence", EXPLICIT), ("fsdp", AUTO)],
)
def test_layers_are_those_of_jax_with_no_more_traffic(rng, name, kind):
    mesh, (tokens, weight, result) = cpu_mesh(kind, data=2, model=4), PARALLELISMS[name]
    shapes = (8, 16, 64), (64, 96), (64, 96), (96,), (8, 16, 96), (8, 16, 96)
    arrays = [uneven(rng, *shape, dtype=F32) / 4 for shape in shapes]
    specs = tokens, weight, weight, P(*tuple(result)[2:]), result, result
    keywords = giving(mesh, result)

    def ours(x, w, up, bias, residual):
        y = mx.linear(x, w, bias, activation=jax.nn.gelu, residual=residual, **keywords)
        return y + mx.gated_linear(x, up, 2 * w, **keywords)

    def theirs(x, w, up, bias, residual):
        dot = functools.partial(jax.numpy.dot, x, **keywords)
        return jax.nn.gelu(dot(w) + bias) + residual + jax.nn.silu(dot(up)) * dot(2 * w)

    (found, compiled), (wanted, reference) = (
        run_on(mesh, with_gradients(f), arrays, specs, (result, *specs[:-1]))
        for f in (ours, theirs)
    )
    assert_close_in_f32(found, wanted, 1e-4)
    assert traffic(compiled) <= traffic(reference)


@both_kinds
@pytest.mark.parametrize(("name", "is_fused"), [("fsdp and column", True), ("row", False)])
def test_each_device_fuses_unless_k_is_split(kind, name, is_fused):
    mesh, (tokens, weight, result) = cpu_mesh(kind, data=2, model=4), PARALLELISMS[name]
    arrays = [np.ones(shape, "bfloat16") for shape in [(2, 512, 1024), (1024, 1024)]]

    def layer(x, w):
        return mx.gated_linear(x, w, -w, recipe="fp8", **giving(mesh, result))

    with interpreting():
        text = compile_on(mesh, layer, arrays, (tokens, weight), result)[0].as_text()
    assert text.count('"mircuda_hopper"') == (1 if is_fused else 2)
    assert ("gated=true" in text) == is_fused and " dot(" not in text


def test_the_activation_follows_a_sum_whose_shards_cut_blocks(rng):
    x, w, bias = (uneven(rng, *shape, dtype=F32) for shape in [(8, 576), (576, 72), (72,)])
    q = mx.quantize_weight(w)
    layer = functools.partial(mx.linear, activation=jax.nn.relu)
    y, _ = run_on(cpu_mesh(k=4, n=2), layer, (x, q, bias), (P(None, "k"), P("k", "n"), P("n")))
    assert_close_in_f32(y, np.maximum(rounded(x, (1, 128)) @ dequantized(q) + f64(bias), 0))


def test_the_cache_key_tells_activations_apart():
    """Under Auto axes the kernel's description is not in the module; only its digest is."""
    x = spec(256, 256).update(sharding=jax.NamedSharding(cpu_mesh(x=4), P("x")))

    def digest(slope):
        layer = jax.jit(lambda x: mx.linear(x, x, activation=lambda y: y * slope))
        return layer.lower(x).as_text().split("mircuda = ")[1].split("}")[0]

    assert digest(0.5) == digest(0.5) != digest(0.5000001)
