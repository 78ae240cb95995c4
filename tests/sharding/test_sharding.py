"""Dense products in sharded programs, on eight CPU devices: the route is the one that GPUs take."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from sharding_sweep import random_case, random_spec, traffic_ratio
from support import F32, f64, lower_for_cuda, recipe_product, spec, uneven
from support.interpreter import interpreting
from support.meshes import (
    AUTO,
    EXPLICIT,
    PARALLELISMS,
    QUICKLY,
    assert_all_close,
    both_kinds,
    compile_on,
    cpu_mesh,
    giving,
    kernels_on,
    kinds,
    place,
    products,
    run_on,
    traffic,
    with_gradients,
)

import mircuda_jax as mx
from mircuda_jax import _options
from mircuda_jax._planning.device import H100, Device
from mircuda_jax._sharding import resharding as _resharding
from mircuda_jax._sharding.tilings import find_mesh


@pytest.fixture
def layer(rng):
    """Tokens, a weight and a cotangent."""
    return [np.asarray(uneven(rng, *s, dtype=F32)) for s in [(8, 16, 64), (64, 96), (8, 16, 96)]]


def expected(x, w, g):
    x, w, g = map(f64, (x, w, g))
    return x @ w, g @ w.T, np.einsum("bsk,bsn->kn", x, g)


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
    assert_all_close(results, expected(*layer))
    assert 0 < traffic(compiled) <= traffic(reference)
    assert kinds(compiled).count("all-gather") <= kinds(reference).count("all-gather")


@both_kinds
def test_each_gpu_multiplies_only_its_shard(layer, kind):
    mesh, specs = cpu_mesh(kind, data=2, model=4), PARALLELISMS["fsdp and column"]
    step = with_gradients(functools.partial(mx.dot, **giving(mesh, specs[2])))
    assert products(kernels_on(mesh, step, layer, specs)) == ["f32[64,24]"] * 2 + ["f32[64,64]"]


def test_a_data_parallel_weight_gradient_is_one_all_reduce(rng):
    """Even with so few tokens that gathering them would move less."""
    arrays = uneven(rng, 4, 2, 128), uneven(rng, 128, 128)
    gradient = jax.grad(lambda x, w: jnp.square(mx.einsum("bsd,dh->bsh", x, w)).sum(), 1)
    assert kinds(compile_on(cpu_mesh(b=4), gradient, arrays, (P("b"), P()))[0]) == ["all-reduce"]


# The first seeds need a well-chosen split or route: simpler ones moved up to four times as much.
@pytest.mark.parametrize("seed", [113, 139, 154, 210, 218, 554, 792, *range(6)])
def test_random_shardings(seed):
    case = random_case(seed)
    ours = case.compile(mx.einsum)
    product = np.einsum(case.subscripts, *map(f64, case.operands), optimize=True)
    assert_all_close(ours(*case.operands), product)
    assert traffic_ratio(ours, case.compile(jnp.einsum)) <= 1.5


def test_every_route_ends_at_its_target(rng):
    mesh, x = cpu_mesh(a=2, b=2, c=2), np.arange(8**3, dtype=np.float32).reshape(8, 8, 8)
    pairs = [(random_spec(rng, mesh, 3), random_spec(rng, mesh, 3)) for _ in range(16)]

    def names(spec):
        return tuple((entry,) if isinstance(entry, str) else entry or () for entry in spec)

    def moved(x, source, target):
        route = _resharding.route(names(source), names(target), x.shape, mesh.shape)
        follow = functools.partial(_resharding.follow, specs=route, mesh=mesh.shape)
        keywords = {"in_specs": source, "out_specs": target, "check_vma": False}
        return route and jax.shard_map(follow, mesh=mesh, **keywords)(x)

    lowered = jax.jit(lambda x: [moved(x, *pair) for pair in pairs]).lower(x)
    results = jax.tree.leaves(lowered.compile(QUICKLY)(x))
    assert len(results) > 10
    for y in results:
        np.testing.assert_array_equal(y, x)


def test_tilings_that_share_no_mesh_are_replicated():
    two_by_three, three_by_two = (np.arange(6).reshape(*s, 1) for s in [(2, 3), (3, 2)])
    shuffled = np.array([0, 2, 1, 5, 3, 4]).reshape(6, 1)
    mesh, specs = find_mesh([two_by_three, three_by_two, shuffled], 6)
    assert mesh == {"by3": 2, "by1": 3}
    assert specs == [(("by3",), ("by1",)), ((), ()), ((),)]


def test_shardings_that_a_reshape_produces(layer):
    x, w, _ = layer

    def product(x, w):
        return mx.dot(x.reshape(2, 64, 64), w).reshape(128, 96)

    y, compiled = run_on(cpu_mesh(all=8), product, (x.reshape(128, 64), w), (P("all"), P()))
    assert_all_close(y, f64(x).reshape(128, 64) @ f64(w))
    assert kinds(compiled) == []


def test_padding_of_uneven_shards_is_never_summed(layer):
    def product(x, w):
        # XLA leaves padding undefined, and a reciprocal makes infinities of zeros.
        x = 1 / lax.with_sharding_constraint(x[:, :15, :61], P(None, "data", "model"))
        return mx.dot(x, 1 / lax.with_sharding_constraint(w[:61], P("model")))

    x, w = (np.abs(array) + 1 for array in layer[:2])
    y, _ = run_on(cpu_mesh(data=2, model=4), product, (x, w), (P(), P()))
    assert_all_close(y, (1 / f64(x[:, :15, :61])) @ (1 / f64(w[:61])))


@both_kinds
def test_a_transposed_weight_is_not_copied(kind):
    mesh, arrays = cpu_mesh(kind, model=4), (jnp.ones((256, 128), "bfloat16"),) * 2
    with interpreting():
        compiled, _ = compile_on(mesh, lambda x, w: mx.dot(x, w.T), arrays, (P(), P("model")))
    text = compiled.as_text()
    assert "b_k_major=true" in text and " transpose(" not in text and " copy(" not in text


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
    assert_all_close(results, expected(*layer))
    if position == 1:
        calls = kernels_on(mesh, with_gradients(mapped), layer, specs)
        assert len(products(calls)) == 3 and "f32[64,48]" in products(calls)


def test_auto_and_explicit_axes_together(layer):
    mesh, specs = cpu_mesh((EXPLICIT, AUTO), data=2, model=4), PARALLELISMS["row"]
    results, compiled = run_on(mesh, with_gradients(mx.dot), layer, specs)
    assert_all_close(results, expected(*layer))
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
    assert_all_close(y, f64(x) @ f64(w))
    assert not recwarn


def test_unreduced_results_are_not_summed(layer):
    mesh, specs = cpu_mesh(EXPLICIT, data=2, model=4), PARALLELISMS["row"][:2]
    partial_sums = functools.partial(mx.dot, out_sharding=P("data", unreduced={"model"}))

    def two_products(x, w):
        return jax.reshard(partial_sums(x, w) + partial_sums(x * x, w), P("data"))

    y, compiled = run_on(mesh, two_products, layer[:2], specs)
    assert_all_close(y, (f64(layer[0]) + f64(layer[0]) ** 2) @ f64(layer[1]))
    assert kinds(compiled) == ["all-reduce"]
    assert products(kernels_on(mesh, two_products, layer[:2], specs)) == ["f32[64,96]"] * 2


@pytest.mark.parametrize("recipe", [None, "fp8"])
def test_an_unreduced_result_from_xla_counts_each_term_once(layer, recipe):
    mesh, specs = cpu_mesh(EXPLICIT, data=2, model=4), PARALLELISMS["row"][:2]

    def product(x, w):
        y = mx.dot(x, w, recipe=recipe, out_sharding=P("data", unreduced={"model"}))
        return jax.reshard(y, P("data"))

    with _options.override(device=Device(100, 148)):
        y, _ = run_on(mesh, product, layer[:2], specs)
    x, w, _ = layer
    assert_all_close(y, recipe_product(x, w, recipe) if recipe else f64(x) @ f64(w))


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
    assert_all_close(ours, theirs, 1e-4)
    assert len(products(kernels_on(mesh, gradients(mx.dot), arrays, specs))) == 4


def test_vmap_over_any_sharded_operands(rng):
    x, w = uneven(rng, 8, 8, 8, dtype=F32), uneven(rng, 8, 8, 8, dtype=F32)

    def mapped(dot, x, w):
        cases = ((0, None), x, w[0]), ((None, 0), x[0], w), ((1, 2), x, w)
        return [jax.vmap(dot, axes)(*pair) for axes, *pair in cases], jax.jacrev(dot)(x[0], w[0])

    specs = P("data", "model"), P(None, "model", "data")
    results, _ = run_on(cpu_mesh(data=2, model=4), functools.partial(mapped, mx.dot), (x, w), specs)
    theirs = jax.jit(functools.partial(mapped, functools.partial(jnp.dot, precision="highest")))
    assert_all_close(results, theirs(x, w))


def test_on_one_device_unmerged_axes_cost_no_copy():
    step = jax.jit(with_gradients(functools.partial(mx.dot, recipe="fp8")))
    with interpreting(), jax.default_device(jax.devices("cpu")[0]):
        lowered = step.lower(spec(4, 256, 512), spec(512, 256), spec(4, 256, 256))
    operations = set(re.findall(r"[})] ([a-z-]+)\(", lowered.compile().as_text()))
    assert operations - {"parameter", "tuple", "get-tuple-element", "bitcast"} == {"custom-call"}


def sharded_specs(kind, dtype="bfloat16"):
    mesh = cpu_mesh(kind, x=4)
    return [spec(256, 256, dtype=dtype).update(sharding=jax.NamedSharding(mesh, P("x")))] * 2


@pytest.mark.parametrize(
    ("kind", "recipe"), list(itertools.product([AUTO, EXPLICIT], [None, "fp8"]))
)
def test_explain_says_that_each_device_plans(kind, recipe):
    with _options.override(device=H100):
        (product,) = mx.explain(functools.partial(mx.dot, recipe=recipe), *sharded_specs(kind))
    assert product.reason is None and "each device plans for its own shard" in product.kernel


def test_what_has_no_kernel_is_still_reported():
    arguments = sharded_specs(AUTO, np.int32)
    assert "int32" in mx.explain(mx.dot, *arguments)[0].reason
    with pytest.raises(mx.FallbackError, match="int32"):
        lower_for_cuda(mx.dot, *arguments)


@pytest.mark.parametrize("recipe", [None, "fp8"])
def test_an_export_needs_explicit_axes_to_keep_our_kernels(recipe):
    def module(kind):
        function = jax.jit(functools.partial(mx.dot, recipe=recipe))
        export = jax.export.export(function, platforms=["cuda"], disabled_checks=mx.export_checks())
        return export(*sharded_specs(kind)).mlir_module()

    assert "stablehlo.dot_general" not in module(EXPLICIT)
    with pytest.raises(mx.FallbackError, match="exported program"):
        module(AUTO)
    with mx.options(fallback="warn"), pytest.warns(mx.FallbackWarning, match="Auto mesh axes"):
        assert "stablehlo.dot_general" in module(AUTO)


def test_a_shard_map_is_exported_for_two_platforms():
    mesh, specs = cpu_mesh(data=2), (P("data"), P())
    arrays = place(mesh, (np.ones((8, 128), np.float32), np.ones((128, 128), np.float32)), specs)
    product = jax.jit(jax.shard_map(mx.dot, mesh=mesh, in_specs=specs, out_specs=P("data")))
    how = {"platforms": ("cpu", "cuda"), "disabled_checks": mx.export_checks()}
    exported = jax.export.export(product, **how)(*arrays)
    assert "@mircuda_" in exported.mlir_module()
    np.testing.assert_array_equal(jax.jit(exported.call)(*arrays), 128)
