"""JAX's transformations, with and without a recipe."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from support import BF16, F32, RECIPES, assert_rows_close, f64, families, normal, spec

import mircuda_jax as mx

any_recipe = pytest.mark.parametrize("recipe", [None, *RECIPES])
some_recipes = pytest.mark.parametrize("recipe", [None, "fp8"])
exact_dot = functools.partial(jnp.dot, precision="highest")


def assert_like_jax(program, recipe, *args, slack=1):
    """Compares `program(dot)(*args)` with the same in f32 by `jnp.dot`."""
    actual = program(functools.partial(mx.dot, recipe=recipe))(*args)
    expected = program(exact_dot)(*args)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert ours.dtype == theirs.dtype
        error = np.linalg.norm(f64(ours) - f64(theirs)) / np.linalg.norm(f64(theirs))
        assert error < slack * (0.08 if recipe else 3e-3)


@pytest.fixture
def pair(rng):
    return normal(rng, 48, 136, dtype=F32), normal(rng, 136, 72, dtype=F32) / 12


def squares(dot):
    return lambda x, w: (dot(x, w) ** 2).sum()


@any_recipe
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_grad(pair, recipe, wrap):
    assert_like_jax(lambda dot: wrap(jax.value_and_grad(squares(dot), (0, 1))), recipe, *pair)


@pytest.mark.parametrize("preferred", [None, F32])
def test_bf16_gradients(rng, preferred):
    x, w = normal(rng, 3, 72, 200), normal(rng, 200, 136)
    y, pull_back = jax.vjp(lambda x, w: mx.dot(x, w, preferred_element_type=preferred), x, w)
    g = normal(rng, *y.shape).astype(y.dtype)
    dx, dw = pull_back(g)
    assert dx.dtype == dw.dtype == BF16
    assert_rows_close(dx, f64(g) @ f64(w).T)
    assert_rows_close(dw, np.einsum("bmk,bmn->kn", f64(x), f64(g)))


@any_recipe
def test_jvp(pair, recipe):
    assert_like_jax(
        lambda dot: lambda x, w: jax.jvp(dot, (x, w), (x[::-1], w[::-1])), recipe, *pair
    )


@some_recipes
@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_jacobians(rng, recipe, jacobian):
    x, w = normal(rng, 2, 8, dtype=F32), normal(rng, 8, 8, dtype=F32)
    assert_like_jax(lambda dot: jacobian(dot, (0, 1)), recipe, x, w)


@any_recipe
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_second_derivatives(rng, recipe, outer, inner):
    x, w = normal(rng, 2, 8, dtype=F32) / 1000, normal(rng, 8, 8, dtype=F32)
    assert_like_jax(lambda dot: jax.jit(outer(inner(squares(dot), (0, 1)), (0, 1))), recipe, x, w)


@some_recipes
def test_gradient_penalty_through_scan(rng, recipe):
    x, ws = normal(rng, 16, 64, dtype=F32), normal(rng, 2, 64, 64, dtype=F32) / 8

    def program(dot):
        def loss(x, ws):
            return lax.scan(lambda h, w: (jnp.tanh(dot(h, w)), None), x, ws)[0].sum()

        return jax.jit(jax.grad(lambda ws: (jax.grad(loss)(x, ws) ** 2).sum()))

    assert_like_jax(program, recipe, ws, slack=2)


@some_recipes
def test_linear_transpose(pair, recipe):
    def program(dot):
        return lambda x, w: jax.linear_transpose(lambda x: dot(x, w), x)(exact_dot(x, w))

    assert_like_jax(program, recipe, *pair)


@any_recipe
@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0), (1, 2), (2, None)])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_vmap_equals_a_loop(rng, recipe, in_axes, batch):
    sizes = np.array([1, 30, 0.01], np.float32).reshape(3, *[1] * len(batch), 1, 1)
    xs, ws = (normal(rng, 3, *batch, *shape, dtype=F32) * sizes for shape in ((20, 136), (136, 72)))
    product = functools.partial(mx.matmul, recipe=recipe)
    pairs = list(zip((xs, ws), in_axes, strict=True))
    args = [x[0] if axis is None else jnp.moveaxis(x, 0, axis) for x, axis in pairs]
    loop = [product(*(x[0 if axis is None else i] for x, axis in pairs)) for i in range(3)]
    assert_rows_close(jax.vmap(product, in_axes)(*args), np.stack(loop))


@any_recipe
def test_vmap_and_grad_in_either_order(rng, recipe):
    xs, w = normal(rng, 5, 8, 136, dtype=F32), normal(rng, 136, 72, dtype=F32)
    assert_like_jax(lambda dot: jax.vmap(jax.grad(squares(dot), (0, 1)), (0, None)), recipe, xs, w)
    assert_like_jax(lambda dot: jax.grad(squares(jax.vmap(dot, (0, None))), (0, 1)), recipe, xs, w)
    ws, x = jnp.stack([w, w[::-1]]), xs[0]
    assert_like_jax(lambda dot: jax.grad(squares(jax.vmap(dot, (None, 0))), (0, 1)), recipe, x, ws)


@any_recipe
def test_grad_of_vmap_has_no_gradient_per_token(recipe):
    layer = jax.vmap(functools.partial(mx.dot, recipe=recipe), (0, None))
    products = mx.explain(jax.grad(squares(layer), (0, 1)), spec(512, 256), spec(256, 128))
    assert [product.batch for product in products] == [()] * 3


@some_recipes
@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "remat"])
def test_scan(rng, recipe, wrap):
    x, ws = normal(rng, 24, 128, dtype=F32), normal(rng, 3, 128, 128, dtype=F32) / 12

    def program(dot):
        layer = wrap(lambda h, w: (h + jnp.tanh(dot(h, w)), None))
        return jax.value_and_grad(lambda x, ws: (lax.scan(layer, x, ws)[0] ** 2).sum(), (0, 1))

    assert_like_jax(program, recipe, x, ws)


@some_recipes
@pytest.mark.parametrize(
    ("policy", "count"),
    [("dots_saveable", 3), ("dots_with_no_batch_dims_saveable", 3), ("nothing_saveable", 4)],
)
def test_remat_policies_see_our_products(pair, recipe, policy, count):
    def program(dot):
        chosen = getattr(jax.checkpoint_policies, policy)
        loss = jax.checkpoint(lambda x, w: jnp.sin(dot(x, w)).sum(), policy=chosen)
        return jax.value_and_grad(loss, (0, 1))

    assert_like_jax(program, recipe, *pair)
    found = families(program(functools.partial(mx.dot, recipe=recipe)), *pair)
    assert len(found) - found.count("quantize") == count


@some_recipes
def test_results_can_be_updated_in_place(rng, recipe):
    x, w = normal(rng, 256, 256), normal(rng, 256, 128)

    def results(x, w):
        y, pull_back = jax.vjp(functools.partial(mx.dot, recipe=recipe), x, w)
        return y, pull_back(w)[1], mx.quantize(x).values

    updated = jax.jit(lambda x, w: [y.at[1].set(0) for y in results(x, w)])(x, w)
    for actual, whole in zip(updated, results(x, w), strict=True):
        assert_rows_close(actual, f64(whole) * (np.arange(256) != 1)[:, None], 5e-3)


def mesh_of(axis_type):
    count = min(4, jax.device_count())
    return jax.make_mesh((count,), ("x",), (axis_type,), devices=jax.devices()[:count])


@some_recipes
@pytest.mark.parametrize("specs", [(jax.P("x"), jax.P()), (jax.P(None, "x"), jax.P("x"))])
def test_shard_map(rng, recipe, specs):
    x, w = normal(rng, 64, 512, dtype=F32), normal(rng, 512, 72, dtype=F32)

    def program(dot):
        def local(x, w):
            return dot(x, w) if specs[1] == jax.P() else lax.psum(dot(x, w), "x")

        out = jax.P("x") if specs[1] == jax.P() else jax.P()
        mapped = jax.shard_map(local, mesh=mesh_of(AxisType.Auto), in_specs=specs, out_specs=out)
        return jax.jit(jax.value_and_grad(squares(mapped), (0, 1)))

    assert_like_jax(program, recipe, x, w)
    found = families(program(functools.partial(mx.dot, recipe=recipe)), x, w)
    assert len(found) - found.count("quantize") == 3


def test_shard_map_with_quantized_weights(rng):
    x, q = normal(rng, 64, 256), mx.quantize_weight(normal(rng, 256, 136))
    mapped = jax.shard_map(
        mx.dot, mesh=mesh_of(AxisType.Auto), in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x")
    )
    assert_rows_close(jax.jit(mapped)(x, q), f64(mx.dot(x, q)))


def test_shard_map_never_splits_the_wrong_axis_of_a_transposed_weight(rng):
    mesh = jax.make_mesh((2, 2), ("k", "n"), (AxisType.Auto,) * 2, devices=jax.devices("cpu")[:4])
    x, q = jax.device_get((normal(rng, 8, 256), mx.quantize_weight(normal(rng, 256, 256))))

    def run(view, weight, spec):
        def local(x, w):
            return lax.psum(mx.dot(x, view(w), preferred_element_type=F32), "k")

        specs = {"in_specs": (jax.P(None, "k"), spec), "out_specs": jax.P(None, "n")}
        return jax.jit(jax.shard_map(local, mesh=mesh, **specs))(x, weight)

    with pytest.raises(ValueError, match=r"Pass its \.mT"):
        run(lambda w: w, q, jax.P("k", "n"))
    assert_rows_close(run(lambda w: w.mT, q.mT, jax.P("n", "k")), f64(mx.dot(x, q)), 5e-3)


@some_recipes
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_jit_gives_the_right_answer_and_type(rng, recipe, axis_type):
    mesh = mesh_of(axis_type)
    x = jax.device_put(normal(rng, 4, 32, 256, dtype=F32), NamedSharding(mesh, jax.P("x")))
    w = jax.device_put(normal(rng, 256, 72, dtype=F32), NamedSharding(mesh, jax.P()))
    with jax.set_mesh(mesh):
        assert jax.typeof(mx.dot(x, w, recipe=recipe)) == jax.typeof(jnp.dot(x, w))
        assert_like_jax(lambda dot: jax.jit(jax.grad(squares(dot), (0, 1))), recipe, x, w)
        q = mx.quantize(x)
        assert_rows_close(mx.dot(q, mx.quantize_weight(w)), f64(x) @ f64(w), 0.08)
        assert_rows_close(q.dequantize(), f64(x), 0.05)


@some_recipes
def test_export_round_trip(rng, recipe):
    x, w = normal(rng, 136, 256), normal(rng, 256, 72)
    product = jax.jit(functools.partial(mx.dot, recipe=recipe))
    export = jax.export.export(
        product, platforms=("cpu", "cuda"), disabled_checks=mx.export_checks()
    )
    exported = export(x, w)
    assert "mircuda_" in exported.mlir_module()
    assert_rows_close(exported.call(x, w), f64(product(x, w)))
