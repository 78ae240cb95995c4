"""What `ragged_dot` computes, on whatever device is there."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    INT8,
    RECIPES,
    assert_all_close,
    assert_rows_close,
    assert_same_bits,
    dequantized,
    f64,
    launching,
    normal,
    rounded,
    some_recipes,
    spec,
    uneven,
)
from support.ragged import expected_step, on_dirty_memory, spans, step, with_nan_padding

import mircuda_jax as mx

BIGGEST = 2**31 - 1
ROUTINGS = [
    [1, 7, 129, 64, 99],
    [130, 0, 0, 17, 0],
    [0, 0, 0, 0, 300],
    [0, 0, 0, 0, 0],
    [1, 0, 0, 0, 0],
    [128, 128, 16, 15, 1],
    [-5, 40, -BIGGEST - 1, 200, 3],
    [250, 100, 7, BIGGEST, BIGGEST],
    [BIGGEST] * 5,
]
CUSTOM = {
    "e5m2": mx.Recipe(gradient_storage=E5M2, power_of_two_scales=True),
    "squares": mx.Recipe(activation_block=(128, 128)),
    "short blocks": mx.Recipe(activation_block=(64, 128)),
    "odd blocks": mx.Recipe(activation_block=(3, 96), weight_block=(64, 32)),
}


@pytest.mark.parametrize(
    ("dtype", "recipe"),
    [(BF16, None), (F32, None), (F32, "fp8")]
    + [(BF16, name) for name in ("fp8_tensorwise", "int8", "squares", "short blocks", "odd blocks")]
    + [
        pytest.param(*case, marks=pytest.mark.interpreted)
        for case in [(F16, None), (BF16, "fp8"), (BF16, "fp8_rowwise"), (BF16, "e5m2")]
    ],
)
def test_every_routing_forward_and_backward(rng, dtype, recipe):
    """One program, with NaN in its memory, in the padding and in the idle experts."""
    recipe = CUSTOM.get(recipe, recipe)
    x, w, g = (
        uneven(rng, *shape, dtype=dtype) for shape in [(300, 272), (5, 272, 144), (300, 144)]
    )
    function = step(recipe=recipe)
    with launching("ragged"):  # around all of them, since a CUDA graph's replay is not counted
        for sizes in ROUTINGS:
            groups = spans(sizes, 300)
            is_idle = np.array([rows.start == rows.stop for rows in groups])[:, None, None]
            experts = np.where(is_idle, np.nan, w).astype(dtype)
            arrays = with_nan_padding(x, groups), experts, with_nan_padding(g, groups)
            results = on_dirty_memory(function, *arrays, sizes)
            tolerance = 8e-3 if recipe is CUSTOM["odd blocks"] else None  # widened to bf16
            assert_all_close(results, expected_step(x, w, g, groups, recipe), tolerance)
    assert function._cache_size() <= 2  # one for NumPy's arrays and one for JAX's


@pytest.mark.interpreted
@pytest.mark.parametrize("recipe", [None, "fp8", "fp8_tensorwise"])
def test_a_group_is_blind_to_the_others(rng, recipe):
    x, w, g = normal(rng, 200, 128), normal(rng, 3, 128, 128), normal(rng, 200, 128)
    function, sizes = step(recipe=recipe), np.array([70, 61, 69])
    clean = function(x, w, g, sizes)
    spoiled = [a.at[:70].set(np.nan).at[131:].multiply(1e6) for a in (x, g)]
    y, dx, dw = function(spoiled[0], w.at[0].set(np.inf), spoiled[1], sizes)
    for actual, wanted in zip((y, dx), clean, strict=False):
        assert_same_bits(actual[70:131], wanted[70:131])
    assert_same_bits(dw[1], clean[2][1])
    assert not np.isfinite(f64(y[:70])).any()


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("m", "k", "n", "sizes"),
    [
        (8, 107, 105, [3, 5]),
        (137, 1, 1, [1, 7, 128]),
        (1, 40, 24, [0, 1, 0]),
        (150, 16, 16, [2] * 70),
    ],
)
@some_recipes
def test_awkward_shapes(rng, m, k, n, sizes, recipe):
    x, w, g = normal(rng, m, k), normal(rng, len(sizes), k, n), normal(rng, m, n)
    results = on_dirty_memory(step(recipe=recipe), x, w, g, sizes)
    assert_all_close(results, expected_step(x, w, g, spans(sizes, m), recipe))


@pytest.mark.parametrize(("m", "k", "n", "count"), [(0, 8, 8, 2), (4, 0, 8, 2), (4, 8, 8, 0)])
@some_recipes
def test_empty_operands(m, k, n, count, recipe):
    x, w, g = jnp.ones((m, k)), jnp.ones((count, k, n)), jnp.ones((m, n))
    y, dx, dw = step(recipe=recipe)(x, w, g, np.full(count, 2))
    assert (y.shape, dx.shape, dw.shape) == (g.shape, x.shape, w.shape)
    assert not any(f64(result).any() for result in (y, dx, dw))


@pytest.mark.interpreted
@some_recipes
def test_transposed_operands(rng, recipe):
    x, w, g = uneven(rng, 160, 144), uneven(rng, 3, 144, 272), uneven(rng, 160, 272)
    sizes = [17, 0, 130]

    @jax.jit
    def transposed(x, w):
        y, pull_back = jax.vjp(lambda x, w: mx.ragged_dot(x.T, w.mT, sizes, recipe=recipe), x, w)
        return y, *(gradient.mT for gradient in pull_back(g))

    assert_all_close(transposed(x.T, w.mT), expected_step(x, w, g, spans(sizes, 160), recipe))


@pytest.mark.parametrize("recipe", RECIPES)
def test_quantized_experts(rng, recipe):
    x, w, sizes = uneven(rng, 160, 272), uneven(rng, 3, 272, 144), [17, 0, 130]
    y = mx.ragged_dot(x, mx.quantize_weight(w, recipe), sizes)
    assert_all_close([y], expected_step(x, w, y, spans(sizes, 160), recipe)[:1])


@pytest.mark.parametrize("block", [(1, 128), (128, 128), (1, 32)])
def test_quantized_tokens_and_a_checkpoints_experts(rng, block):
    x = mx.quantize(uneven(rng, 160, 256), block)
    w = mx.quantize(uneven(rng, 3, 144, 256), (128, 128)).mT
    expected = expected_step(
        dequantized(x), dequantized(w), np.ones((160, 144)), spans([9, 140, 3], 160)
    )
    assert_all_close([mx.ragged_dot(x, w, [9, 140, 3])], expected[:1], 8e-3)


def test_gradients_reach_the_plain_operand(rng):
    x, w, g = normal(rng, 160, 128), normal(rng, 2, 128, 128), normal(rng, 160, 128)
    qx, qw, groups = mx.quantize(x), mx.quantize_weight(w), spans([30, 120], 160)
    (dx,) = jax.vjp(lambda x: mx.ragged_dot(x, qw, [30, 120]), x)[1](g)
    (dw,) = jax.vjp(lambda w: mx.ragged_dot(qx, w, [30, 120]), w)[1](g)
    expected_dw = [dequantized(qx)[rows].T @ rounded(g[rows].T, (1, 128)).T for rows in groups]
    expected = expected_step(x, w, g, groups, "fp8")[1], np.stack(expected_dw)
    assert_all_close((dx, dw), expected, 8e-3)


@some_recipes
def test_group_offset(rng, recipe):
    x, w, g = uneven(rng, 300, 128), uneven(rng, 2, 128, 136), uneven(rng, 300, 136)
    sizes, function = [31, -4, 150, 9, 200], step(recipe=recipe)
    listed = dict(enumerate(spans(sizes, 300)))
    for offset in -BIGGEST, -1, 0, 1, 2, 3, 4, BIGGEST:
        groups = [listed.get(offset + i, slice(0, 0)) for i in range(2)]
        arrays = with_nan_padding(x, groups), w, with_nan_padding(g, groups)
        results = on_dirty_memory(function, *arrays, sizes, jnp.array([offset]))
        assert_all_close(results, expected_step(x, w, g, groups, recipe))
    y = mx.ragged_dot(x, w, sizes, group_offset=2, recipe=recipe)
    assert_same_bits(y, function(x, w, g, np.array(sizes), jnp.array([2]))[0])


@pytest.mark.parametrize(
    "sizes",
    [
        np.array([3, 2**40], np.int64),
        jnp.array([3, 2**32 - 1], np.uint32),
        jnp.array([3, 100], np.int8),
        (3, jnp.int32(5)),
    ],
    ids=["int64", "uint32", "int8", "tuple"],
)
def test_sizes_of_any_integer_type(rng, sizes):
    x, w = normal(rng, 8, 16), normal(rng, 2, 16, 16)
    assert_same_bits(mx.ragged_dot(x, w, sizes), mx.ragged_dot(x, w, [3, 5]))


@pytest.mark.parametrize(
    ("lhs", "rhs", "keywords"),
    [
        (BF16, BF16, {"preferred_element_type": F32}),
        (F32, BF16, {}),
        (E4M3, E5M2, {"preferred_element_type": BF16}),
        (INT8, INT8, {"preferred_element_type": jnp.int32}),
        (F32, F32, {"precision": "highest"}),
        (jnp.int32, jnp.int32, {}),
        (jnp.int4, jnp.int4, {"preferred_element_type": jnp.int32}),
        (jnp.complex64, jnp.complex64, {}),
    ],
)
def test_types_as_in_jax(rng, lhs, rhs, keywords):
    """Small integers, which every type multiplies exactly."""
    x, w = rng.integers(-2, 3, (40, 32)), rng.integers(-2, 3, (3, 32, 16))
    arrays = jnp.asarray(x, lhs), jnp.asarray(w, rhs), np.array([9, 0, 25], np.int32)
    with mx.options(fallback="allow" if lhs in (jnp.int4, jnp.int32, jnp.complex64) else "error"):
        y = mx.ragged_dot(*arrays, **keywords)
    assert y.dtype == jax.eval_shape(functools.partial(lax.ragged_dot, **keywords), *arrays).dtype
    expected = expected_step(x, w, np.zeros((40, 16)), spans([9, 0, 25], 40))[0]
    np.testing.assert_array_equal(np.asarray(y).astype(complex), expected)


@pytest.mark.interpreted
def test_highest_precision_is_true_f32():
    x, w = jnp.full((128, 128), 1 + 2**-12, F32), jnp.eye(128, dtype=F32)[None]
    with jax.default_matmul_precision("highest"):
        y, dx, dw = step()(x, w, x, np.array([1]))
    assert y[0, 0] == dx[0, 0] == 1 + 2**-12
    assert_rows_close(dw, np.full((1, 128, 128), (1 + 2**-12) ** 2), 1e-7)


@pytest.mark.parametrize(
    ("sizes", "keywords", "error", "message"),
    [
        ([4.0, 4.0], {}, TypeError, "group_sizes must be integers, not float"),
        ([True, False], {}, TypeError, "group_sizes must be integers, not bool"),
        ([4, 2, 2], {}, TypeError, "group dimension size to be 3, got 2"),
        (4, {}, TypeError, "rank of group_sizes"),
        ([4], {"group_offset": 0}, TypeError, "must list all groups"),
        ([4, 2, 2], {"group_offset": 2}, ValueError, "group_offset=2 puts the 2 groups"),
        ([4, 2, 2], {"group_offset": -1}, ValueError, "outside the 3"),
        ([4, 2, 2], {"group_offset": 0.0}, TypeError, "group_offset must be integers"),
        ([4, 2, 2], {"group_offset": [0, 1]}, TypeError, r"shape \(\) or \(1,\)"),
        ([4, 4], {"recipe": "fp4"}, ValueError, "unknown recipe"),
    ],
)
def test_bad_arguments(sizes, keywords, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(
            lambda x, w: mx.ragged_dot(x, w, sizes, **keywords), spec(8, 8), spec(2, 8, 8)
        )


def test_a_recipe_that_conflicts_is_refused(rng):
    w = mx.quantize_weight(normal(rng, 2, 256, 256))
    with pytest.raises(ValueError, match="conflicts"):
        mx.ragged_dot(normal(rng, 8, 256), w, [4, 4], recipe="int8")


@pytest.mark.parametrize(
    ("recipe", "axes"),
    [
        (None, (1, None, None)),
        (None, (None, 2, None)),
        (None, (None, None, 0)),
        ("fp8", (0, None, None)),
        ("fp8", (0, 0, 1)),
        ("fp8_tensorwise", (0, None, None)),
    ],
)
def test_vmap_over_any_argument(rng, recipe, axes):
    stacks = normal(rng, 2, 24, 32), normal(rng, 2, 3, 32, 16), np.array([[5, -1, 16], [9, 9, 9]])
    pairs = list(zip(stacks, axes, strict=True))
    mapped = [x[0] if axis is None else np.moveaxis(x, 0, axis) for x, axis in pairs]
    y = jax.jit(jax.vmap(functools.partial(mx.ragged_dot, recipe=recipe), axes))(*mapped)
    for i in range(2):
        x, w, sizes = (x[0 if axis is None else i] for x, axis in pairs)
        assert_all_close([y[i]], expected_step(x, w, y[i], spans(sizes, 24), recipe)[:1])


def test_export_with_a_symbolic_number_of_rows(rng):
    (rows,), sizes = jax.export.symbolic_shape("rows"), np.array([5, 0, 16], np.int32)
    x, w = normal(rng, 24, 16), normal(rng, 3, 16, 8)
    with mx.options(fallback="allow"):
        exported = jax.export.export(jax.jit(mx.ragged_dot))(spec(rows, 16), w, sizes)
    y = exported.call(x, w, sizes)
    assert_all_close([y], expected_step(x, w, y, spans(sizes, 24))[:1])
