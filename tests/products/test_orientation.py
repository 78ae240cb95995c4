"""Equal sizes never hide how a QuantizedArray lies: from `vmap`, from `shard_map` or from Orbax."""

import contextlib
import itertools

import equinox as eqx
import flax.core.axes_scan
import jax
import numpy as np
import orbax.checkpoint
import pytest
from jax import lax
from support import E4M3, RECIPES, dequantized, uneven
from support.flax import import_nnx

import mircuda_jax as mx

BLOCKS = [(128, 128), (1, None), (None, 1), (None, None), (1, 1), (2, 2)]
TRANSPOSED = "stored transposed"


def stored(rng, shape, block):
    full = (1,) * (len(shape) - len(block)) + block
    counts = [-(-size // (extent or size)) for size, extent in zip(shape, full, strict=True)]
    scales = np.exp2(rng.integers(-4, 4, counts)).astype(np.float32)
    return mx.QuantizedArray(rng.normal(size=shape).astype(E4M3), scales, block, np.float32)


def views(rng, shape, block):
    q = stored(rng, shape, block)
    return [q.transpose(axes) for axes in itertools.permutations(range(len(shape)))]


def dequantize(q):
    return q.dequantize()


def unless_refused(function, *args):
    with contextlib.suppress(ValueError):
        return function(*args)


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("shape", [(4, 4), (4, 4, 4), (4, 4, 6), (1, 1, 1)])
def test_vmap_takes_the_axis_that_the_user_sees_or_refuses(rng, shape, block):
    for q, axis in itertools.product(views(rng, shape, block), range(-1, len(shape))):
        mapped = unless_refused(jax.vmap(dequantize, axis), q)
        if mapped is not None:
            np.testing.assert_array_equal(mapped, np.moveaxis(dequantized(q), axis, 0))
        else:
            assert not (q.ndim == 3 and axis == 0 and q.stored_axes[0] == 0)


@pytest.mark.parametrize("block", BLOCKS)
def test_vmap_adds_the_axis_that_the_user_sees_or_refuses(rng, block):
    stack = stored(rng, (4, 4, 4), block)
    for q, axis in itertools.product((stack, stack.mT), (0, 1, 2, -1)):
        repeated = np.broadcast_to(dequantized(q)[0], q.shape)
        for function, expected in (lambda w: w, dequantized(q)), (lambda _, q=q: q[0], repeated):
            mapped = unless_refused(jax.vmap(function, 0, axis), q)
            mapped = mapped and unless_refused(dequantize, mapped)
            assert mapped is not None or axis != 0
            if mapped is not None:
                np.testing.assert_array_equal(mapped, np.moveaxis(expected, 0, axis))


def test_nested_maps(rng):
    w = uneven(rng, 4, 4, 4, 4, dtype=np.float32)
    q = mx.quantize_weight(w, "int8")
    expected = dequantized(q).swapaxes(0, 1)
    np.testing.assert_allclose(jax.vmap(jax.vmap(dequantize), 1)(q), expected, 1e-6)
    np.testing.assert_allclose(jax.vmap(lambda q: lax.map(dequantize, q), 1)(q), expected, 1e-6)
    quantize = jax.jit(lambda w: mx.quantize_weight(w, "int8"))
    made = jax.vmap(jax.vmap(quantize), 1)(w)
    np.testing.assert_allclose(made.dequantize(), expected, 1e-6)
    for refused in (
        lambda: jax.vmap(jax.vmap(dequantize, 1))(q),
        lambda: jax.jit(jax.vmap(jax.jit(lambda tree: tree["w"].dequantize()), 2))({"w": q}),
        lambda: jax.jit(jax.vmap(quantize, out_axes=1))(w[0]),
        lambda: lax.map(dequantize, q[0, 0]),
        lambda: lax.map(dequantize, q[0].T),
    ):
        with pytest.raises(ValueError, match=TRANSPOSED):
            refused()


def test_other_arguments_and_results_may_take_any_axis(rng):
    q, x = stored(rng, (3, 4, 4), (1, None)).mT, np.ones((2, 3))
    same, _ = jax.vmap(lambda q, x: (q, x), (0, 1), (0, 1))(q, x)
    np.testing.assert_array_equal(dequantized(same), dequantized(q))
    square = stored(rng, (4, 4, 4), (1, None)).mT
    jax.eval_shape(jax.vmap(lambda q, x: q.dequantize() * x[0], (None, 1), 1), square, x)


def test_axes_for_each_leaf_still_fit(rng):
    q = stored(rng, (4, 4, 4), (1, None)).mT
    np.testing.assert_array_equal(eqx.filter_vmap(dequantize)(q), dequantized(q))


def test_vmap_over_a_module(rng):
    nnx = import_nnx()

    class Holder(nnx.Module):
        def __init__(self, q):
            self.w = nnx.Param(q)

    q = stored(rng, (4, 4, 4), (1, None)).mT
    read = lambda module: module.w.get_value().dequantize()  # noqa: E731
    np.testing.assert_array_equal(nnx.vmap(read)(Holder(q)), dequantized(q))
    with pytest.raises(ValueError, match=TRANSPOSED):
        nnx.vmap(read, in_axes=1)(Holder(q))
    with pytest.raises(ValueError, match=TRANSPOSED):
        nnx.vmap(Holder, out_axes=1)(q)


def linen_scan(function, in_axis, out_axis):
    scan = flax.core.axes_scan.scan(lambda _, c, q: ((), c, function(q)), (in_axis,), out_axis)
    return lambda q: scan((), (), q)[2]


def nnx_scan(function, in_axis, out_axis):
    nnx = import_nnx()
    axes = {"in_axes": in_axis, "out_axes": out_axis}
    scan = nnx.scan(lambda p: nnx.Param(function(p.get_value())), **axes)
    return lambda q: scan(nnx.Param(q)).get_value()


MAPS = {
    "pmap": lambda f, i, o: jax.pmap(f, in_axes=i, out_axes=o, devices=jax.devices("cpu")[:2]),
    "filter_vmap": lambda f, i, o: eqx.filter_vmap(f, in_axes=i, out_axes=o),
    "linen scan": linen_scan,
    "nnx scan": nnx_scan,
    "nnx scan, in no variable": lambda f, i, o: import_nnx().scan(f, in_axes=i, out_axes=o),
}


@pytest.mark.parametrize("name", MAPS)
def test_other_maps_over_a_stack_as_long_as_its_weights_are_wide(rng, name):
    q = stored(rng, (2, 2, 6), (1, None)).mT
    copy = lambda q: jax.tree.map(lambda x: x.copy(), q)  # noqa: E731
    np.testing.assert_array_equal(dequantized(MAPS[name](copy, 0, 0)(q)), dequantized(q))
    for axes in (1, 0), (0, 1):
        with pytest.raises(ValueError, match=TRANSPOSED):
            MAPS[name](copy, *axes)(q)
    np.testing.assert_array_equal(dequantized(MAPS[name](copy, 1, 1)(q.mT)), dequantized(q.mT))


def test_nnx_scan_may_move_any_axis_of_other_arguments(rng):
    q, x = stored(rng, (2, 2, 2), (None, None)).mT, np.ones((3, 2))
    scan = import_nnx().scan(lambda q, x: (q, x), in_axes=(0, 1), out_axes=(0, 1))
    np.testing.assert_array_equal(dequantized(scan(q, x)[0]), dequantized(q))


@pytest.fixture
def mesh():
    devices = np.array(jax.devices("cpu")[:4]).reshape(2, 2)
    return jax.sharding.Mesh(devices, ("x", "y"))


SPECS = jax.P("x"), jax.P(None, "x"), jax.P("x", "y")


@pytest.mark.parametrize("block", [(1, None), (None, 1), (None, None), (2, 2)])
@pytest.mark.parametrize("spec", SPECS)
def test_shard_map_splits_and_joins_the_axes_that_the_user_sees_or_refuses(rng, mesh, block, spec):
    for q in views(rng, (4, 4), block):
        expected = dequantized(q)
        tiled = np.tile(expected, [2 if name else 1 for name in (*spec, None)[:2]])
        can_join = all(extent or not name for extent, name in zip(q.block, spec, strict=False))
        for shard_map in jax.shard_map, mx.shard_map:
            split = shard_map(dequantize, mesh=mesh, in_specs=(spec,), out_specs=spec)
            join = shard_map(lambda q: q, mesh=mesh, in_specs=(jax.P(),), out_specs=spec)
            for function, right, is_possible in (
                (split, expected, True),
                (lambda q, join=join: join(q).dequantize(), tiled, can_join),
            ):
                y = unless_refused(jax.jit(function), q)
                if y is not None or (shard_map is mx.shard_map and is_possible):
                    np.testing.assert_array_equal(y, right)


def test_our_shard_map_returns_a_weight_as_it_was_stored(rng, mesh):
    q, columns = stored(rng, (4, 4), (2, 2)).T, jax.P(None, "x")
    same = mx.shard_map(lambda q: q, mesh=mesh, in_specs=(columns,), out_specs=columns)(q)
    assert jax.tree.structure(same) == jax.tree.structure(q)
    np.testing.assert_array_equal(dequantized(same), dequantized(q))


def test_orbax_restores_a_square_array_only_into_its_own_order(rng, tmp_path):
    pairs = [views(rng, (4, 4), block) for block in (*(r[2] for r in RECIPES.values()), (1, 2))]
    checkpointer = orbax.checkpoint.StandardCheckpointer()
    for i, (saved, other) in enumerate([*pairs[1:3], *(pair[::-1] for pair in pairs[::4])]):
        checkpointer.save(tmp_path / str(i), {"w": saved})
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / str(i), {"w": saved})["w"]
        np.testing.assert_array_equal(dequantized(restored), dequantized(saved))
        # Some releases of Orbax can word this error only for a target that holds no arrays.
        with pytest.raises(ValueError, match="values_axes"):
            checkpointer.restore(tmp_path / str(i), jax.eval_shape(lambda w: {"w": w}, other))
        with pytest.raises(ValueError):
            checkpointer.restore(tmp_path / str(i), {"w": other})


@pytest.mark.parametrize("block", [*BLOCKS, (1, 2)])
@pytest.mark.parametrize("shape", [(4, 4), (4, 4, 4), (4, 4, 6), (6, 4, 4), (4, 6, 4)])
def test_orders_of_the_same_shape_differ_in_their_leaves_names(rng, shape, block):
    arrays = views(rng, shape, block)
    recorded = {(q.shape, *(path for path, _ in jax.tree.leaves_with_path(q))) for q in arrays}
    assert len(recorded) == len(arrays)
