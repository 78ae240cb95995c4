"""Dense products in sharded programs, on eight CPU devices: the route is the one that GPUs take."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from sharding_sweep import random_case, traffic_ratio
from support import (
    F32,
    expected_dense_step,
    f64,
    recipe_product,
    rounded,
    some_recipes,
    spec,
    uneven,
    with_gradients,
)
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
    host_arrays,
    kernels_on,
    kinds,
    place,
    products,
    run_on,
    traffic,
)

import mircuda_jax as mx
from mircuda_jax import _options
from mircuda_jax._planning.device import Device


@pytest.fixture
def layer(rng):
    """Tokens, a weight and a cotangent."""
    return host_arrays(rng, (8, 16, 64), (64, 96), (8, 16, 96))


@both_kinds
@pytest.mark.parametrize("name", PARALLELISMS)
def test_no_more_data_moves_than_for_jnp_dot(layer, kind, name):
    mesh, specs = cpu_mesh(kind, data=2, model=4), PARALLELISMS[name]
    ours, theirs = (
        with_gradients(functools.partial(dot, **giving(mesh, specs[2])))
        for dot in (mx.dot, jnp.dot)
    )
    results, compiled = run_on(mesh, ours, layer, specs, (specs[2], *specs[:2]))
    reference, _ = compile_on(mesh, theirs, layer, specs, (specs[2], *specs[:2]))
    assert_close_in_f32(results, expected_dense_step(*layer))
    assert 0 < traffic(compiled) <= traffic(reference)
    assert kinds(compiled).count("all-gather") <= kinds(reference).count("all-gather")


@both_kinds
def test_each_gpu_multiplies_only_its_shard(layer, kind):
    mesh, specs = cpu_mesh(kind, data=2, model=4), PARALLELISMS["fsdp and column"]
    step = with_gradients(functools.partial(mx.dot, **giving(mesh, specs[2])))
    assert products(kernels_on(mesh, step, layer, specs)) == ["f32[64,24]"] * 2 + ["f32[64,64]"]


@pytest.mark.parametrize(("recipe", "tokens"), [(None, 2), (None, 128), ("fp8", 128)])
def test_data_parallel_training_is_one_all_reduce(recipe, tokens):
    """Even with so few tokens that gathering them would move less."""

    def loss(x, w):
        return jnp.square(mx.einsum("bsd,dh->bsh", x, w, recipe=recipe)).sum()

    arrays = np.ones((4, tokens, 128), F32), np.ones((128, 128), F32)
    compiled, _ = compile_on(cpu_mesh(b=4), jax.grad(loss, (0, 1)), arrays, (P("b"), P()))
    assert kinds(compiled) == ["all-reduce"]


# The first seeds need a well-chosen split or route: simpler ones moved up to four times as much.
@pytest.mark.parametrize("seed", [113, 139, 154, 210, 218, 554, 792, *range(6)])
def test_random_shardings(seed):
    case = random_case(seed)
    ours = case.compile(mx.einsum)
    product = np.einsum(case.subscripts, *map(f64, case.operands), optimize=True)
    assert_close_in_f32(ours(*case.operands), product)
    assert traffic_ratio(ours, case.compile(jnp.einsum)) <= 1.5


def test_shardings_that_a_reshape_produces(layer):
    x, w, _ = layer

    def product(x, w):
        return mx.dot(x.reshape(2, 64, 64), w).reshape(128, 96)

    y, compiled = run_on(cpu_mesh(all=8), product, (x.reshape(128, 64), w), (P("all"), P()))
    assert_close_in_f32(y, f64(x).reshape(128, 64) @ f64(w))
    assert kinds(compiled) == []


def test_padding_of_uneven_shards_is_never_summed(layer):
    def product(x, w):
        # XLA leaves padding undefined, and a reciprocal makes infinities of zeros.
        x = 1 / lax.with_sharding_constraint(x[:, :15, :61], P(None, "data", "model"))
        return mx.dot(x, 1 / lax.with_sharding_constraint(w[:61], P("model")))

    x, w = (np.abs(array) + 1 for array in layer[:2])
    y, _ = run_on(cpu_mesh(data=2, model=4), product, (x, w), (P(), P()))
    assert_close_in_f32(y, (1 / f64(x[:, :15, :61])) @ (1 / f64(w[:61])))


@both_kinds
def test_a_transposed_weight_is_not_copied(kind):
    mesh, arrays = cpu_mesh(kind, model=4), (jnp.ones((256, 128), "bfloat16"),) * 2
    with interpreting():
        compiled, _ = compile_on(mesh, lambda x, w: mx.dot(x, w.T), arrays, (P(), P("model")))
    text = compiled.as_text()
    assert "b_k_major=true" in text and " transpose(" not in text and " copy(" not in text


@pytest.mark.sweep
@pytest.mark.parametrize("outer", [AUTO, EXPLICIT])
@pytest.mark.parametrize("position", range(3))
def test_around_a_partly_manual_shard_map(layer, outer, position):
    """With the manual axis anywhere in the mesh, since XLA renumbers the devices inside."""
    names = ["k", "n"]
    names.insert(position, "data")
    mesh = cpu_mesh(outer, **dict.fromkeys(names, 2))
    local = functools.partial(mx.dot, **giving(mesh, P(None, "k", "n")))
    mapped = jax.shard_map(
        local, in_specs=(P("data"), P()), out_specs=P("data"), axis_names={"data"}
    )
    specs = P("data", None, "k"), P("k", "n"), P("data", "k", "n")
    results, _ = run_on(mesh, with_gradients(mapped), layer, specs, (specs[2], *specs[:2]))
    assert_close_in_f32(results, expected_dense_step(*layer))
    if position == 1:
        calls = kernels_on(mesh, with_gradients(mapped), layer, specs)
        assert len(products(calls)) == 3 and "f32[64,48]" in products(calls)


def test_auto_and_explicit_axes_together(layer):
    mesh, specs = cpu_mesh((EXPLICIT, AUTO), data=2, model=4), PARALLELISMS["row"]
    results, compiled = run_on(mesh, with_gradients(mx.dot), layer, specs)
    assert_close_in_f32(results, expected_dense_step(*layer))
    assert set(kinds(compiled)) == {"all-reduce"}
    assert len(products(kernels_on(mesh, with_gradients(mx.dot), layer, specs))) == 3


@pytest.mark.parametrize("out_sharding", [None, P("x", "y")])
def test_explicit_types_are_those_of_jnp_dot(layer, out_sharding, recwarn):
    mesh = cpu_mesh(EXPLICIT, x=2, y=2)
    x, w = place(mesh, (layer[0][0], layer[1]), (P("x"), P()))
    with jax.set_mesh(mesh):
        y = mx.dot(x, w, out_sharding=out_sharding)
        for dot in mx.dot, functools.partial(mx.dot, recipe="fp8"):
            ours, theirs = (
                jax.eval_shape(functools.partial(f, out_sharding=out_sharding), x, w)
                for f in (dot, jnp.dot)
            )
            assert (ours.shape, ours.sharding) == (theirs.shape, theirs.sharding)
    assert_close_in_f32(y, f64(x) @ f64(w))
    assert not recwarn


def test_unreduced_results_are_not_summed(layer):
    mesh, specs = cpu_mesh(EXPLICIT, data=2, model=4), PARALLELISMS["row"][:2]
    partial_sums = functools.partial(mx.dot, out_sharding=P("data", unreduced={"model"}))

    def two_products(x, w):
        return jax.reshard(partial_sums(x, w) + partial_sums(x * x, w), P("data"))

    y, compiled = run_on(mesh, two_products, layer[:2], specs)
    assert_close_in_f32(y, (f64(layer[0]) + f64(layer[0]) ** 2) @ f64(layer[1]))
    assert kinds(compiled) == ["all-reduce"]
    assert products(kernels_on(mesh, two_products, layer[:2], specs)) == ["f32[64,96]"] * 2


@some_recipes
def test_an_unreduced_result_from_xla_counts_each_term_once(layer, recipe):
    mesh, specs = cpu_mesh(EXPLICIT, data=2, model=4), PARALLELISMS["row"][:2]

    def product(x, w):
        y = mx.dot(x, w, recipe=recipe, out_sharding=P("data", unreduced={"model"}))
        return jax.reshard(y, P("data"))

    with _options.override(device=Device(100, 148)):
        y, _ = run_on(mesh, product, layer[:2], specs)
    x, w, _ = layer
    assert_close_in_f32(y, recipe_product(x, w, recipe) if recipe else f64(x) @ f64(w))


@both_kinds
def test_vmap_scan_and_remat(rng, kind):
    mesh = cpu_mesh(kind, data=2, model=4)
    arrays = uneven(rng, 4, 8, 32, dtype=F32), uneven(rng, 3, 32, 32, dtype=F32) / 16

    def gradients(dot):
        def loss(xs, ws):
            layer = jax.checkpoint(lambda x, w: (jnp.tanh(dot(x, w, **giving(mesh, P()))), None))
            return jax.vmap(lambda x: lax.scan(layer, x, ws)[0])(xs).sum()

        return jax.grad(loss, (0, 1))

    specs = P("data"), P(None, "model")
    ours, theirs = (run_on(mesh, gradients(dot), arrays, specs)[0] for dot in (mx.dot, jnp.dot))
    assert_close_in_f32(ours, theirs, 1e-4)
    assert len(products(kernels_on(mesh, gradients(mx.dot), arrays, specs))) == 4


def test_vmap_over_any_sharded_operands(rng):
    x, w = uneven(rng, 8, 8, 8, dtype=F32), uneven(rng, 8, 8, 8, dtype=F32)

    def mapped(dot, x, w):
        cases = ((0, None), x, w[0]), ((None, 0), x[0], w), ((1, 2), x, w)
        return [jax.vmap(dot, axes)(*pair) for axes, *pair in cases], jax.jacrev(dot)(x[0], w[0])

    specs = P("data", "model"), P(None, "model", "data")
    results, _ = run_on(cpu_mesh(data=2, model=4), functools.partial(mapped, mx.dot), (x, w), specs)
    theirs = jax.jit(functools.partial(mapped, functools.partial(jnp.dot, precision="highest")))
    assert_close_in_f32(results, theirs(x, w))


def test_on_one_device_unmerged_axes_cost_no_copy():
    step = jax.jit(with_gradients(functools.partial(mx.dot, recipe="fp8")))
    with interpreting(), jax.default_device(jax.devices("cpu")[0]):
        lowered = step.lower(spec(4, 256, 512), spec(512, 256), spec(4, 256, 256))
    operations = set(re.findall(r"[})] ([a-z-]+)\(", lowered.compile().as_text()))
    assert operations - {"parameter", "tuple", "get-tuple-element", "bitcast"} == {"custom-call"}


@pytest.mark.sweep
@both_kinds
@some_recipes
def test_sharded_gradients_for_each_example(rng, kind, recipe):
    xs, w, g = (uneven(rng, *shape, dtype=F32) for shape in [(4, 8, 32), (32, 16), (8, 16)])
    g = np.asarray(g)
    gradient = jax.grad(lambda x, w: (mx.dot(x, w, recipe=recipe) * g).sum(), 1)
    mesh, specs = cpu_mesh(kind, data=2, model=2), (P("data"), P(None, "model"))
    dws, _ = run_on(mesh, jax.vmap(gradient, (0, None)), (xs, w), specs)
    seen = functools.partial(rounded, block=(128, 1)) if recipe else f64
    assert_close_in_f32(dws, np.stack([seen(x).T @ seen(g) for x in np.asarray(xs)]))
