"""Quantized weights and experts inside `jax.shard_map` and `mx.shard_map`."""

import functools

import jax
import numpy as np
import pytest
from jax import P, lax
from support import (
    F32,
    assert_all_close,
    assert_rows_close,
    dequantized,
    f64,
    normal,
    rounded,
    some_recipes,
    uneven,
)
from support.meshes import (
    AUTO,
    EXPLICIT,
    assert_close_in_f32,
    cpu_mesh,
    host_arrays,
    mesh_of_this_machine,
    place,
)
from support.ragged import expected_step, spans

import mircuda_jax as mx


def test_shard_map_with_quantized_weights(rng):
    x, q = normal(rng, 64, 256), mx.quantize_weight(normal(rng, 256, 136))
    mapped = jax.shard_map(
        mx.dot,
        mesh=mesh_of_this_machine(AUTO),
        in_specs=(jax.P("x"), jax.P()),
        out_specs=jax.P("x"),
    )
    assert_rows_close(jax.jit(mapped)(x, q), f64(mx.dot(x, q)))


def test_shard_map_never_splits_the_wrong_axis_of_a_transposed_weight(rng):
    mesh = cpu_mesh(k=2, n=2)
    x, q = jax.device_get((normal(rng, 8, 256), mx.quantize_weight(normal(rng, 256, 256))))

    def run(view, weight, spec):
        def local(x, w):
            return lax.psum(mx.dot(x, view(w), preferred_element_type=F32), "k")

        specs = {"in_specs": (jax.P(None, "k"), spec), "out_specs": jax.P(None, "n")}
        return jax.jit(jax.shard_map(local, mesh=mesh, **specs))(x, weight)

    with pytest.raises(ValueError, match=r"Pass its \.mT"):
        run(lambda w: w, q, jax.P("k", "n"))
    assert_rows_close(run(lambda w: w.mT, q.mT, jax.P("n", "k")), f64(mx.dot(x, q)), 5e-3)


@pytest.mark.parametrize(("kind", "recipe"), [(AUTO, "fp8"), (EXPLICIT, "fp8_rowwise")])
def test_our_shard_map_splits_a_weight_by_its_logical_axes(rng, kind, recipe):
    x, w = host_arrays(rng, (8, 256), (256, 512))
    mesh, specs = cpu_mesh(kind, k=2, n=4), (P(None, "k"), P("k", "n"))
    q = mx.quantize_weight(w, recipe)

    @mx.shard_map(mesh=mesh, in_specs=specs, out_specs=P(None, "n"))
    def layer(x, weights):
        assert (weights["q"].shape, weights["q"].recipe) == ((128, 128), q.recipe)
        return lax.psum(mx.dot(x, weights["q"]), "k")

    y = jax.jit(layer)(*place(mesh, (x, {"q": q}), specs))
    assert_close_in_f32(y, rounded(x, (1, 128)) @ dequantized(q))


def test_our_shard_map_refuses_to_cut_a_block(rng):
    q, columns = mx.quantize_weight(uneven(rng, 128, 448)), P(None, "n")
    layer = mx.shard_map(mx.dot, mesh=cpu_mesh(n=2), in_specs=(P(), columns), out_specs=columns)
    with pytest.raises(ValueError, match="inside a block"):
        jax.eval_shape(layer, np.ones((8, 128), F32), q)


@some_recipes
def test_expert_parallelism_in_shard_map(rng, recipe):
    x, w, g = normal(rng, 40, 32), normal(rng, 4, 32, 16), normal(rng, 40, 16)
    mesh, sizes = jax.sharding.Mesh(jax.devices("cpu")[:2], "experts"), np.array([3, 20, 0, 11])

    @functools.partial(
        jax.shard_map, mesh=mesh, in_specs=(jax.P(), jax.P("experts")), out_specs=jax.P()
    )
    def layer(x, w):
        offset = lax.axis_index("experts") * len(w)
        return lax.psum(mx.ragged_dot(x, w, sizes, group_offset=offset, recipe=recipe), "experts")

    def forward_and_backward(x, w, g):
        y, pull_back = jax.vjp(layer, x, w)
        return y, *pull_back(g)

    on_cpus = jax.device_put((x, w, g), jax.NamedSharding(mesh, jax.P()))
    results = jax.jit(forward_and_backward)(*on_cpus)
    assert_all_close(results, expected_step(x, w, g, spans(sizes, 40), recipe))
