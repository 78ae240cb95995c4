"""4-bit arrays: how they are rounded, how they lie, and what an array can do."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import BF16, F16, F32, assert_same_bits, f64, spec
from support.decoded import PACKED, weight

import mircuda_jax as mx
from mircuda_jax._packed_array import from_codes, to_codes
from mircuda_jax._quantize import quantize_packed
from mircuda_jax._recipes import PRESETS

E2M1 = np.arange(16, dtype=np.uint8).view(jnp.float4_e2m1fn).astype(np.float64)
RECIPES = [
    *PACKED,
    mx.Recipe(jnp.int4, weight_block=(32, 1), zero_points=False),
    mx.Recipe(jnp.int4, weight_block=(None, 1)),
    mx.Recipe(jnp.float4_e2m1fn, weight_block=(64, 1), power_of_two_scales=True),
]


def grid(q):
    """In NumPy: the 16 values that each weight could have, `[..., N, K, 16]`, and its code."""
    codes, scales, zero_points, tensor_scale, _ = to_codes(jax.device_get(q))
    groups = np.arange(q.depth) // (q.recipe.weight_block[0] or q.depth)
    scales = np.exp2(f64(scales) - 127) if scales.dtype == np.uint8 else f64(scales)
    scales = scales * (1 if tensor_scale is None else f64(tensor_scale)[..., None, None])
    zeros = 8 if zero_points is None else f64(zero_points)[..., groups, None]
    levels = np.arange(16) - zeros if q.recipe.storage == jnp.int4 else E2M1
    return levels * scales[..., groups, None], codes


@pytest.mark.sweep(cases=1)
@pytest.mark.parametrize("recipe", RECIPES, ids=range(len(RECIPES)))
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_each_weight_is_the_nearest_that_its_group_has(rng, recipe, dtype):
    w = (rng.normal(size=(2, 200, 8)) * np.exp2(rng.integers(-4, 4, (2, 1, 8)))).astype(dtype)
    q = mx.quantize_weight(w, recipe)
    assert isinstance(q, mx.QuantizedArray) and (q.shape, q.dtype) == (w.shape, dtype)
    choices, codes = grid(q)
    chosen, exact = np.take_along_axis(choices, codes[..., None], -1)[..., 0], f64(w).mT
    nearest = abs(choices - exact[..., None]).min(-1)
    assert (abs(chosen - exact) <= nearest + 1e-6 * abs(exact)).all()
    assert np.linalg.norm(chosen - exact) < 0.13 * np.linalg.norm(exact)
    np.testing.assert_allclose(f64(q.dequantize(F32)).mT, chosen, rtol=1e-7)


@pytest.mark.sweep(cases=1)
@pytest.mark.parametrize("recipe", PACKED)
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
def test_unusual_values(rng, recipe, dtype):
    """Each kind is a matrix of a stack, since nvfp4 has a scale for the whole matrix."""
    info, noise = jnp.finfo(dtype), rng.uniform(-1, 1, (256, 4))
    noise[:2] = [[1], [-1]]
    kinds = {"zeros": 0, "constant": 0.3, "negative": -3.0, "huge": noise * float(info.max)}
    kinds |= {"tiny": noise * float(info.smallest_normal) * 2**6, "nan": noise, "infinite": noise}
    w = np.stack([np.broadcast_to(x, noise.shape) for x in kinds.values()]).astype(dtype)
    w[-2:, 130, 1] = np.nan, np.inf
    q = mx.quantize_weight(w, recipe)
    back, w = f64(q.dequantize()), f64(w)
    group = np.zeros(w.shape, bool)
    group[-2:, 128 : 128 + q.block[0], 1] = True
    np.testing.assert_array_equal(np.isnan(back), group)
    assert not back[0].any()
    errors = np.where(group, 0, abs(back - w)).max((1, 2))
    assert (errors[1:3] <= (0.2 if recipe == "mxfp4" else 0.01) * abs(w[1:3, 0, 0])).all()
    assert (errors[3:] <= 0.26 * abs(w[3:, 0, 0])).all()


def test_a_weight_on_the_grid_stays_as_it_is(rng):
    codes = rng.integers(0, 16, (256, 8))
    codes[::128], codes[1::128] = 0, 15
    w = ((codes - rng.integers(0, 16, 8)) * 0.375).astype(BF16)
    assert_same_bits(mx.quantize_weight(w, "int4").dequantize(), w)


def test_the_ends_of_e8m0():
    codes, scales = np.full((3, 32), 7, np.uint8), np.array([[0], [252], [255]], np.uint8)
    found = np.asarray(from_codes(codes, scales, recipe="mxfp4", dtype=F32))[:, 0]
    np.testing.assert_array_equal(found, [6 * 2.0**-127, 6 * 2.0**125, np.nan])


@pytest.mark.parametrize("recipe", PACKED)
def test_half_a_byte_a_weight(recipe):
    q = jax.eval_shape(lambda w: mx.quantize_weight(w, recipe), spec(4096, 1024))
    assert 0.5 < q.nbytes / q.size < 0.57
    assert q.values.shape == q.shape and q.scales.shape == (4096 // q.block[0], 1024)
    assert f"shape=(4096, 1024), recipe='{recipe}'" in repr(q)


def test_codes_come_back_on_the_host(rng):
    q = weight(rng, "act_order", 2, 72, 5)
    again = from_codes(*to_codes(q), recipe=q.recipe, dtype=q.dtype).mT
    assert jax.tree.structure(again) == jax.tree.structure(q)
    for x, y in zip(jax.tree.leaves(again), jax.tree.leaves(q), strict=True):
        assert type(x) is np.ndarray
        assert_same_bits(x, y)
    choices, codes = grid(q)
    stored = np.take_along_axis(choices, codes[..., None], -1)[..., 0]
    np.testing.assert_array_equal(np.take_along_axis(f64(q).mT, q.order[:, None], -1), stored)


IDS = np.array([[1, 0], [2, 2]])
# Transpositions of [3, 4, K, N], and indices.
INDICES = [
    ((0, 1, 2, 3), 1),
    ((1, 0, 3, 2), (slice(1, 3), IDS)),
    ((0, 1, 3, 2), (None, 2, -1, IDS)),
    ((3, 2, 1, 0), IDS),
    ((3, 0, 1, 2), (4, 1)),
    ((3, 0, 2, 1), np.array([True, False, True, False, False])),
]


@pytest.mark.sweep(cases=1)
@pytest.mark.parametrize("recipe", ["nvfp4", "act_order"])
@pytest.mark.parametrize(("axes", "index"), INDICES, ids=range(len(INDICES)))
def test_indexing_keeps_the_codes_packed(rng, recipe, axes, index):
    q = weight(rng, recipe, 3, 4, 40, 5).transpose(axes)
    part = q[index]
    assert part.recipe == q.recipe
    assert_same_bits(np.asarray(part), np.asarray(q)[index])


@pytest.mark.parametrize("recipe", ["nvfp4", "int8_weights"])
def test_a_lookup_widens_only_its_rows(recipe):
    table = jax.eval_shape(lambda w: mx.quantize_weight(w, recipe).T, spec(1024, 32000))
    lookup = jax.jit(lambda q, ids: q[ids].dequantize()).lower(table, spec(4, dtype=np.int32))
    assert lookup.compile().memory_analysis().temp_size_in_bytes < table.size / 100


def test_the_contraction_cannot_be_indexed(rng):
    q = quantize_packed(np.ones((2, 16, 8), F32), PRESETS["int4"], (0, 1))
    with pytest.raises(IndexError, match="no block spans"):
        q[0]


def test_casts(rng):
    q = weight(rng, "act_order", 64, 8)
    assert_same_bits(q.astype(BF16).dequantize(), q.dequantize(BF16))
    with pytest.raises(ValueError, match="is_leaf"):
        jax.tree.map(lambda x: x.astype(BF16), q).dequantize()


@pytest.mark.sweep(cases=6)
@pytest.mark.parametrize("axes", list(itertools.permutations(range(4))), ids=str)
def test_equal_sizes_hide_no_axis_from_vmap(rng, axes):
    """The words have the shape (4, 4, 4, 4), so no size tells which axis was mapped."""
    codes, scales = np.zeros((4, 4, 4, 32), np.uint8), np.ones((4, 4, 4, 1), F32)
    q = from_codes(codes, scales, recipe=mx.Recipe(jnp.int4, weight_block=(32, 1))).transpose(axes)
    mapped = jax.vmap(lambda q: q.dequantize())
    if axes[0] == 0:
        assert jax.eval_shape(mapped, q).shape == q.shape
    else:
        with pytest.raises(ValueError, match="stored transposed"):
            jax.eval_shape(mapped, q)


def test_recipes_name_other_groups():
    assert mx.Recipe(jnp.int4) == mx.Recipe(jnp.uint4) == PRESETS["int4"]
    assert dataclasses.replace(PRESETS["int4"], weight_block=(64, 1)).zero_points
    assert mx.Recipe(weight_only=True).gradient_storage is None


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"storage": jnp.int4, "weight_block": (48, 1)}, "a group of 16, 32, 64"),
        ({"storage": jnp.int4, "weight_block": (128, 128)}, r"\(group, 1\)"),
        ({"storage": jnp.float4_e2m1fn, "weight_only": False}, "as they are"),
        ({"storage": jnp.int8, "zero_points": True}, "only int4"),
        ({"weight_only": True, "gradient_storage": jnp.float8_e5m2}, "unquantized"),
    ],
)
def test_bad_recipes(fields, message):
    with pytest.raises(ValueError, match=message):
        mx.Recipe(**fields)


def test_bad_arrays():
    with pytest.raises(ValueError, match="quantize_weight"):
        mx.quantize(np.ones((4, 128), F32), storage=jnp.int4)
    with pytest.raises(ValueError, match=r"need scales of shape \(4, 2\)"):
        from_codes(np.zeros((4, 256), np.uint8), np.ones((2, 4), F32), recipe="int4")


@pytest.mark.sweep(cases=1)
@pytest.mark.parametrize("shape", [(0, 8), (32, 0), (0, 32, 8)], ids=str)
def test_empty_weights(shape):
    q = mx.quantize_weight(np.ones(shape, F32), "nvfp4")
    x = np.ones((2, shape[-2]), F32)
    assert_same_bits(mx.matmul(x, q), x @ np.ones(shape, F32))
