"""`mx.device_put` places quantized arrays by their logical axes."""

import jax
import numpy as np
import pytest
from jax import P
from support import assert_rows_close, assert_same_bits, dequantized, rounded, uneven
from support.meshes import both_kinds, cpu_mesh, on, shard_shape

import mircuda_jax as mx


def assert_unchanged(placed, q):
    assert jax.tree.structure(placed) == jax.tree.structure(q)
    jax.tree.map(assert_same_bits, placed, q)


@pytest.mark.sweep
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("entries", "values", "scales"),
    [
        ((), (576, 1024), (5, 8)),
        (("y",), (144, 1024), (5, 8)),
        ((None, "y"), (576, 256), (5, 2)),
        (("x", "y"), (288, 256), (5, 2)),
        ((None, ("x", "y")), (576, 128), (5, 1)),
        ((("x", "y"), None), (72, 1024), (5, 8)),
    ],
)
def test_shardings_describe_logical_axes(rng, transposed, entries, values, scales):
    w = uneven(rng, 576, 1024)
    q = mx.quantize(w.T, (128, 128)).T if transposed else mx.quantize(w, (128, 128))
    placed = mx.device_put(q, on(*entries))
    assert (shard_shape(placed.values), shard_shape(placed.scales)) == (values, scales)
    assert_unchanged(placed, q)


def test_three_axes_in_any_order(rng):
    q = mx.quantize(uneven(rng, 4, 256, 512), (128, 128)).transpose((2, 0, 1))
    placed = mx.device_put(q, on("y", "x"))
    assert (shard_shape(placed.values), shard_shape(placed.scales)) == ((128, 2, 256), (1, 2, 2))


@pytest.mark.sweep
@both_kinds
@pytest.mark.parametrize("recipe", ["fp8", "fp8_rowwise", "fp8_tensorwise", "int8"])
def test_placed_weights_keep_their_meaning(rng, kind, recipe):
    q = mx.quantize_weight(uneven(rng, 256, 576), recipe)
    placed = mx.device_put(q, jax.NamedSharding(cpu_mesh(kind, x=2, y=4), P("x", "y")))
    assert placed.recipe == q.recipe
    assert_rows_close(placed.dequantize(), dequantized(q))


def test_product_with_shards_that_cut_blocks(rng):
    x, q = uneven(rng, 16, 256), mx.quantize_weight(uneven(rng, 256, 576))
    y = jax.jit(mx.dot)(*mx.device_put((x, q), (on(), on(None, "y"))))
    assert_rows_close(y, rounded(x, (1, 128)) @ dequantized(q))


def test_trees_and_their_prefixes(rng):
    q, device = mx.quantize_weight(uneven(rng, 256, 576)), jax.devices("cpu")[3]
    tree = {"layer": [q, np.ones((8, 8)), None], "head": (q, 1.0), "rest": q}
    placed = mx.device_put(tree, {"layer": on("x", "y"), "head": device, "rest": None})
    assert jax.tree.structure(placed) == jax.tree.structure(tree)
    assert shard_shape(placed["layer"][0].values) == (128, 144)
    assert placed["layer"][1].sharding == on("x", "y")
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(placed["head"]))
    assert_unchanged(placed["rest"], q)
    assert_unchanged(mx.device_put(q), q)


def test_shardings_taken_from_another_tree(rng):
    q = mx.quantize_weight(uneven(rng, 256, 576))
    shardings = jax.tree.map(lambda x: x.sharding, mx.device_put([q], on("x", "y")))
    placed = mx.device_put([q], shardings)
    assert [x.sharding for x in jax.tree.leaves(placed)] == jax.tree.leaves(shardings)


@both_kinds
def test_partition_specs(rng, kind):
    q = jax.device_get(mx.quantize_weight(uneven(rng, 256, 576)))
    with jax.set_mesh(cpu_mesh(kind, x=2, y=4)):
        placed = mx.device_put(q, P("x", "y"))
        assert (shard_shape(placed.values), shard_shape(placed.scales)) == ((128, 144), (1, 5))


def test_under_jit(rng):
    q = mx.device_put(mx.quantize_weight(uneven(rng, 256, 576)), on())
    placed = jax.jit(lambda q: mx.device_put(q, on("x", "y")))(q)
    assert_unchanged(placed, q)


def test_keywords_reach_jax(rng):
    with pytest.raises(ValueError, match="may_alias and donate"):
        mx.device_put(mx.quantize(uneven(rng, 8, 128)), on(), donate=True, may_alias=True)


def test_values_must_fit_the_sharding(rng):
    q = mx.quantize(uneven(rng, 6, 128))
    with pytest.raises(ValueError, match="more axes"):
        mx.device_put(q, on(None, None, "x"))
    with pytest.raises(ValueError, match="divi"):
        mx.device_put(q, on("y"))
