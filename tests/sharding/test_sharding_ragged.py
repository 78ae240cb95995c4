"""Ragged products in sharded programs."""

import functools

import jax
import numpy as np
import pytest
from jax import P
from support import (
    F32,
    f64,
    uneven,
    with_gradients,
)
from support.meshes import (
    AUTO,
    EXPLICIT,
    assert_close_in_f32,
    collectives,
    cpu_mesh,
    host_arrays,
    kernels_on,
    kinds,
    products,
    run_on,
)
from support.ragged import expected_step, spans

import mircuda_jax as mx

SIZES = np.array([70, 0, 215, 85], np.int32)


# The specs of the tokens, of the experts and of their product.
RAGGED = {
    "data": (P(("data", "model")), P(), P(("data", "model"))),
    "experts": (P("data"), P("model"), P("data")),
    "row": (P("data", "model"), P(None, "model"), P("data")),
}


@pytest.mark.parametrize(
    ("name", "kind", "recipe"),
    [
        ("data", EXPLICIT, None),
        ("experts", AUTO, None),
        ("experts", EXPLICIT, "fp8"),
        ("row", AUTO, "fp8_tensorwise"),
    ],
)
def test_ragged_products_gather_nothing(rng, name, kind, recipe):
    mesh, specs = cpu_mesh(kind, data=4, model=2), RAGGED[name]
    layer = host_arrays(rng, (400, 128), (4, 128, 64), (400, 64))
    step = with_gradients(functools.partial(mx.ragged_dot, group_sizes=SIZES, recipe=recipe))
    results, compiled = run_on(mesh, step, layer, specs, (specs[2], *specs[:2]))
    assert_close_in_f32(results, expected_step(*layer, spans(SIZES, 400), recipe))
    assert set(kinds(compiled)) == {"all-reduce"}
    if recipe == "fp8":
        found = products(kernels_on(mesh, step, layer, specs, (specs[2], *specs[:2])))
        assert found == ["f32[100,128]", "f32[100,64]", "f32[2,128,64]"]


def test_tokens_and_experts_on_one_mesh_axis(rng, recwarn):
    """The few tokens go to the experts. The sizes may be split too, and an offset still holds."""
    x, w = host_arrays(rng, (16, 64), (4, 64, 64))
    sizes = np.array([2, 1, 3, 0, 4, 2, 1, 1], np.int32)
    product = functools.partial(mx.ragged_dot, group_offset=2)
    y, compiled = run_on(cpu_mesh(EXPLICIT, e=4), product, (x, w, sizes), [P("e")] * 3)
    assert_close_in_f32(y, expected_step(x, w, x, spans(sizes, 16)[2:6])[0])
    assert max(c.size for c in collectives(compiled)) == x.nbytes and not recwarn


def test_ragged_training_whose_mesh_appears_only_when_it_is_compiled(rng):
    mesh, layer = cpu_mesh(data=4, model=2), host_arrays(rng, (400, 32), (4, 32, 16), (400, 16))
    shardings = [jax.NamedSharding(mesh, spec) for spec in RAGGED["experts"]]
    step = with_gradients(functools.partial(mx.ragged_dot, group_sizes=SIZES, recipe="fp8"))
    dw = jax.jit(lambda *xs: step(*xs)[2], in_shardings=shardings, out_shardings=shardings[1])
    assert_close_in_f32(dw(*layer), expected_step(*layer, spans(SIZES, 400), "fp8")[2])


def test_quantized_experts_cut_through_their_blocks(rng):
    x, w = host_arrays(rng, (400, 192), (4, 192, 192))
    q, specs = mx.quantize_weight(w), (P(None, "k"), P("e", "k", "n"))
    product = functools.partial(mx.ragged_dot, group_sizes=SIZES)
    y, compiled = run_on(cpu_mesh(e=2, k=2, n=2), product, (x, q), specs, P(None, "n"))
    assert_close_in_f32(y, expected_step(x, w, f64(x), spans(SIZES, 400), "fp8")[0])
    assert all(c.size < 1024 for c in collectives(compiled) if c.kind == "all-gather")


def test_a_ragged_weight_gradient_keeps_blocks_of_channels_whole(rng):
    """Its tokens are the contraction, so this block covers nine channels of one token."""
    recipe = mx.Recipe(activation_block=(9, 1))
    layer = host_arrays(rng, (400, 24), (4, 24, 48), (400, 48))
    step = with_gradients(functools.partial(mx.ragged_dot, group_sizes=SIZES, recipe=recipe))
    specs = P(), P(None, None, "n"), P(None, "n")
    split, whole = (run_on(cpu_mesh(n=n), step, layer, specs)[0][2] for n in (4, 1))
    assert_close_in_f32(split, f64(whole))


@pytest.mark.parametrize("out_sharding", [None, P("x", "y")], ids=str)
def test_ragged_rows_on_explicit_axes(rng, out_sharding, recwarn):
    x, w, sizes = uneven(rng, 32, 16, dtype=F32), uneven(rng, 3, 16, 8, dtype=F32), [5, 0, 22]
    mesh, specs = cpu_mesh(EXPLICIT, x=2, y=2), (P("x"), P())
    product = functools.partial(mx.ragged_dot, group_sizes=sizes, out_sharding=out_sharding)
    y, _ = run_on(mesh, product, (x, w), specs)
    assert y.sharding.is_equivalent_to(jax.NamedSharding(mesh, out_sharding or P("x")), 2)
    assert_close_in_f32(y, expected_step(x, w, y, spans(sizes, 32))[0])
    assert not recwarn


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
    assert_close_in_f32(ys, np.stack(loop))
