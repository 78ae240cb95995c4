"""Inputs on which other libraries of matrix products have gone wrong."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import P
from support import (
    BF16,
    F32,
    assert_rows_close,
    f64,
    families,
    lower_for_cuda,
    normal,
    recipe_product,
    rounded,
    spec,
    uneven,
)
from support.flax import INIT, import_nnx
from support.meshes import (
    AUTO,
    EXPLICIT,
    assert_all_close,
    both_kinds,
    compile_on,
    cpu_mesh,
    kinds,
    place,
    run_on,
)
from support.ragged import expected_step, spans, step

import mircuda_jax as mx

some_recipes = pytest.mark.parametrize("recipe", [None, "fp8"])


@pytest.mark.parametrize("m", [7, 1088])
def test_the_last_rows_of_a_partial_tile_keep_their_scales(rng, m):
    magnitudes = 2.0 ** (np.arange(m) % 5)[:, None]
    x, w = (rng.standard_normal((m, 256)) * magnitudes).astype(BF16), uneven(rng, 256, 256)
    assert_rows_close(mx.dot(x, w, recipe="fp8"), recipe_product(x, w, "fp8"))


@pytest.mark.parametrize(("m", "k"), [(0, 128), (4, 0)])
def test_empty_ragged_products_with_no_recipe(m, k):
    x, w, g = np.ones((m, k), BF16), np.ones((2, k, 8), BF16), np.ones((m, 8), BF16)
    for actual, like in zip(step()(x, w, g, np.array([0, m])), (g, x, w), strict=True):
        np.testing.assert_array_equal(f64(actual), np.zeros(like.shape), strict=True)


@some_recipes
def test_data_parallel_training_gathers_no_operand(recipe):
    def loss(x, w):
        return jnp.square(mx.einsum("bsd,dh->bsh", x, w, recipe=recipe)).sum()

    arrays = np.ones((4, 128, 128), F32), np.ones((128, 128), F32)
    compiled, _ = compile_on(cpu_mesh(b=4), jax.grad(loss, (0, 1)), arrays, (P("b"), P()))
    assert kinds(compiled) == ["all-reduce"]


@pytest.mark.parametrize("out_sharding", [None, P("x", "y")], ids=str)
def test_ragged_rows_on_explicit_axes(rng, out_sharding, recwarn):
    x, w, sizes = uneven(rng, 32, 16, dtype=F32), uneven(rng, 3, 16, 8, dtype=F32), [5, 0, 22]
    mesh, specs = cpu_mesh(EXPLICIT, x=2, y=2), (P("x"), P())
    product = functools.partial(mx.ragged_dot, group_sizes=sizes, out_sharding=out_sharding)
    y, _ = run_on(mesh, product, (x, w), specs)
    assert y.sharding.is_equivalent_to(jax.NamedSharding(mesh, out_sharding or P("x")), 2)
    assert_all_close(y, expected_step(x, w, y, spans(sizes, 32))[0])
    assert not recwarn


@both_kinds
@some_recipes
def test_sharded_gradients_for_each_example(rng, kind, recipe):
    xs, w, g = (uneven(rng, *shape, dtype=F32) for shape in [(4, 8, 32), (32, 16), (8, 16)])
    g = np.asarray(g)
    gradient = jax.grad(lambda x, w: (mx.dot(x, w, recipe=recipe) * g).sum(), 1)
    mesh, specs = cpu_mesh(kind, data=2, model=2), (P("data"), P(None, "model"))
    dws, _ = run_on(mesh, jax.vmap(gradient, (0, None)), (xs, w), specs)
    seen = functools.partial(rounded, block=(128, 1)) if recipe else f64
    assert_all_close(dws, np.stack([seen(x).T @ seen(g) for x in np.asarray(xs)]))


@pytest.mark.parametrize(
    ("kind", "specs"),
    [
        (AUTO, (P("x"), P(), P("y"))),
        (EXPLICIT, (P("x"), P(None, None, "y"), P())),
    ],
    ids=["auto", "explicit"],
)
def test_sharded_vmap_over_group_sizes_alone(rng, kind, specs):
    x, w = uneven(rng, 32, 16, dtype=F32), uneven(rng, 3, 16, 8, dtype=F32)
    routings = np.array([[5, 0, 22], [17, 14, 1]], np.int32)
    mapped = jax.vmap(mx.ragged_dot, (None, None, 0))
    ys, _ = run_on(cpu_mesh(kind, x=2, y=2), mapped, (x, w, routings), specs)
    loop = [expected_step(x, w, np.ones((32, 8)), spans(sizes, 32))[0] for sizes in routings]
    assert_all_close(ys, np.stack(loop))


def test_nnx_hands_on_its_result_type_and_sharding(rng):
    nnx, mesh = import_nnx(), cpu_mesh(EXPLICIT, x=2, y=2)
    keywords = {"param_dtype": BF16, "preferred_element_type": F32, "use_bias": False, **INIT}
    layer = nnx.Linear(128, 128, dot_general=mx.dot_general, rngs=nnx.Rngs(0), **keywords)
    x, w = place(mesh, (normal(rng, 8, 128), layer.kernel[...]), (P("x"), P()))
    layer.kernel = nnx.Param(w)
    with jax.set_mesh(mesh):
        y = layer(x, out_sharding=P(None, "y"))
    assert (y.dtype, y.sharding.spec) == (F32, P(None, "y"))
    assert_all_close(y, f64(x) @ f64(w))


@pytest.mark.parametrize("layer", [linen.Dense, linen.DenseGeneral])
def test_linen_hands_on_its_precision(layer):
    x, variables = np.full((128, 128), 1 + 2**-12, F32), {"params": {"kernel": np.eye(128)}}
    exact = layer(128, use_bias=False, precision="highest", dot_general=mx.dot_general)
    np.testing.assert_array_equal(exact.apply(variables, x), x)
    assert "tensor_cores=false" in lower_for_cuda(exact.apply, variables, x)


@pytest.mark.parametrize(
    ("capability", "expected"),
    [("8.0", "portable"), ("8.9", "portable"), ("10.0", None), ("12.0", None)],
)
def test_no_hopper_kernel_is_sent_to_another_card(monkeypatch, capability, expected):
    """From the text that the driver reports, and for every kind of operation."""

    def model(x, w, sizes):
        h = mx.linear(mx.quantize(x), w[0], activation=jax.nn.relu)
        return mx.ragged_dot(h, w, sizes, recipe="fp8")

    card = types.SimpleNamespace(compute_capability=capability, core_count=108)
    real = jax.local_devices
    monkeypatch.setattr(
        jax,
        "local_devices",
        lambda *args, **keywords: (
            [card] if keywords.get("backend") == "cuda" else real(*args, **keywords)
        ),
    )
    arguments = spec(512, 512), spec(2, 512, 512), spec(2, dtype=np.int32)
    number = int(capability.replace(".", ""))
    # The card is not part of jit's key. The options are, so `max_sms` keeps the cases apart.
    with mx.options(fallback="allow", max_sms=number):
        assert set(families(model, *arguments)) == {expected} - {None}
        for product in mx.explain(model, *arguments):
            assert (expected or f"sm_{number}") in (product.kernel or product.reason)
