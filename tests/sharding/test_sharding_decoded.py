"""Weights of four bits, and those of weight-only recipes, split over devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from support import F32, assert_same_bits, with_gradients
from support.decoded import weight
from support.meshes import (
    AUTO,
    EXPLICIT,
    assert_close_in_f32,
    collectives,
    cpu_mesh,
    giving,
    host_arrays,
    place,
    run_on,
    shard_shape,
)

import mircuda_jax as mx

both_kinds = pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])
RECIPES = "int4", "int4_fp8", "nvfp4", "act_order", "fp8_weights"
SIZES = np.array([3, 0, 9, 2], np.int32)


def step_of(product):
    def step(x, q, *others):
        y, pull_back = jax.vjp(lambda x: product(x, q, *others), x)
        return y, *pull_back(y)

    return step


def assert_no_weight_moves(compiled, q):
    assert all(x.kind == "all-reduce" or x.size < q.size / 8 for x in collectives(compiled))


# For tokens, the weight and the result. Shards of K cut groups of 128 in two.
DENSE = {
    "columns": (P(), P(None, "x"), P(None, "x")),
    "contraction": (P(None, "x"), P("x"), P()),
    "both": (P(None, "x"), P("x", "y"), P(None, "y")),
    "tokens": (P("y"), P(None, "x"), P("y", "x")),
}


@pytest.mark.sweep(cases=1)
@both_kinds
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", DENSE)
def test_dot(rng, kind, recipe, name):
    mesh, (*specs, result) = cpu_mesh(kind, x=4, y=2), DENSE[name]
    arrays = rng.normal(size=(2, 256)).astype(F32), weight(rng, recipe, 256, 192)
    dot = functools.partial(mx.dot, **giving(mesh, result))
    actual, compiled = run_on(mesh, step_of(dot), arrays, specs)
    assert_close_in_f32(actual, jax.jit(step_of(mx.dot))(*arrays))
    assert_no_weight_moves(compiled, arrays[1])


@pytest.mark.sweep(cases=1)
@both_kinds
@pytest.mark.parametrize("depth", [64, 200])
def test_a_contraction_that_cannot_be_split(rng, kind, depth):
    mesh = cpu_mesh(kind, x=4)
    arrays = rng.normal(size=(2, depth)).astype(F32), weight(rng, "int4", depth, 24)
    dot = functools.partial(mx.dot, **giving(mesh, P()))
    specs = P(None, "x") if kind == AUTO else P(), P("x")
    actual, _ = run_on(mesh, step_of(dot), arrays, specs)
    assert_close_in_f32(actual, jax.jit(step_of(mx.dot))(*arrays))


@pytest.mark.sweep(cases=1)
@both_kinds
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("spec", [P("x"), P(None, "x"), P("y", None, "x")], ids=str)
def test_ragged_dot(rng, kind, recipe, spec):
    arrays = rng.normal(size=(16, 256)).astype(F32), weight(rng, recipe, 4, 256, 192), SIZES
    step = step_of(mx.ragged_dot)
    actual, _ = run_on(cpu_mesh(kind, x=4, y=2), step, arrays, [P(), spec, P()])
    assert_close_in_f32(actual, jax.jit(step)(*arrays))


@pytest.mark.sweep(cases=1)
@both_kinds
@pytest.mark.parametrize("recipe", ["nvfp4", "int4", "int8_weights"])
def test_quantizing_on_a_mesh(rng, kind, recipe):
    mesh, arrays = cpu_mesh(kind, x=4, y=2), host_arrays(rng, (4, 256), (256, 64), (4, 64))

    def step(x, w, g, **keywords):
        q = mx.quantize_weight(w, recipe)
        dot = functools.partial(mx.dot, recipe=recipe, **keywords)
        return q.dequantize(), *with_gradients(dot)(x, w, g)

    on_mesh = functools.partial(step, **giving(mesh, P(None, "y")))
    actual, _ = run_on(mesh, on_mesh, arrays, [P(None, "x"), P("x", "y"), P(None, "y")])
    expected = jax.jit(step)(*arrays)
    assert_same_bits(actual[0], expected[0])
    assert_close_in_f32(actual, expected)


def test_device_put_speaks_of_the_weights_axes(rng):
    q = weight(rng, "nvfp4", 2, 256, 64)
    (placed,) = place(cpu_mesh(x=2, y=4), [q], [P(None, "x", "y")])
    assert list(map(shard_shape, jax.tree.leaves(placed))) == [(2, 16, 16), (2, 8, 16), (2,)]
    assert (
        mx.device_put(q, placed.sharding).sharding.tree_flatten() == placed.sharding.tree_flatten()
    )
    assert_same_bits(placed.dequantize(), q.dequantize())


@pytest.mark.sweep(cases=1)
@pytest.mark.parametrize("recipe", ["int4", "nvfp4", "int8_weights"])
def test_shard_map(rng, recipe):
    mesh, specs = cpu_mesh(x=2, y=4), (P(None, "x"), P("x", "y"))
    x, q = rng.normal(size=(2, 256)).astype(F32), weight(rng, recipe, 256, 64)

    @mx.shard_map(mesh=mesh, in_specs=specs, out_specs=P(None, "y"))
    def dot(x, q):
        return lax.psum(mx.dot(x, q), "x")

    assert_close_in_f32(jax.jit(step_of(dot))(x, q), jax.jit(step_of(mx.dot))(x, q))


@pytest.mark.sweep(cases=1)
@pytest.mark.parametrize("recipe", ["int4", "nvfp4"])
def test_shard_map_joins_packed_results(rng, recipe):
    q, spec = weight(rng, recipe, 256, 64), P("x", "y")
    same = mx.shard_map(lambda q: [q], mesh=cpu_mesh(x=2, y=4), in_specs=spec, out_specs=[spec])
    assert_same_bits(jax.jit(lambda q: same(q)[0].dequantize())(q), q.dequantize())


def test_splits_that_would_change_the_weight_are_refused(rng):
    mesh, x = cpu_mesh(x=2), np.zeros((2, 256), F32)
    along_k = {"mesh": mesh, "in_specs": (P(None, "x"), P("x")), "out_specs": P("x")}
    with pytest.raises(ValueError, match="do not fit"):
        jax.eval_shape(mx.shard_map(mx.dot, **along_k), x, weight(rng, "act_order", 256, 64))
    with pytest.raises(ValueError, match="do not fit"):  # JAX's own sees the leaves' axes
        jax.eval_shape(jax.shard_map(mx.dot, **along_k), x, weight(rng, "int4", 256, 256))
    quantize = functools.partial(mx.quantize_weight, recipe="nvfp4")
    each = mx.shard_map(quantize, mesh=mesh, in_specs=P(None, "x"), out_specs=P(None, "x"))
    with pytest.raises(ValueError, match="own tensor_scale"):
        jax.eval_shape(each, jnp.zeros((64, 64)))
