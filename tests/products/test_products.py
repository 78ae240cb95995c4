"""Products with no recipe give JAX's answer, on whatever device is there."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import BF16, E4M3, E5M2, F16, F32, INT8, assert_rows_close, f64, normal, some_recipes

import mircuda_jax as mx

SHAPES = [
    (1, 1, 1),
    (1, 105, 107),
    (8, 1024, 512),
    (33, 200, 72),
    (129, 264, 136),
    (300, 1, 260),
    (576, 16, 1024),
    (515, 517, 519),
    (1024, 768, 320),
]


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
def test_any_shape(rng, m, n, k, dtype):
    x, w = normal(rng, m, k, dtype=dtype), normal(rng, k, n, dtype=dtype)
    y = mx.dot(x, w)
    assert y.dtype == dtype
    assert_rows_close(y, f64(x) @ f64(w))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("subscripts", ["mk,nk->mn", "km,kn->mn", "km,nk->mn", "mk,kn->nm"])
@pytest.mark.parametrize(("m", "n", "k"), [(16, 520, 264), (392, 328, 200), (131, 67, 1001)])
def test_any_orientation(rng, m, n, k, subscripts, dtype):
    sizes = {"m": m, "n": n, "k": k}
    x, w = (normal(rng, *map(sizes.get, axes), dtype=dtype) for axes in subscripts[:5].split(","))
    assert_rows_close(mx.einsum(subscripts, x, w), np.einsum(subscripts, f64(x), f64(w)))


def test_transposes_inside_jit(rng):
    x, w = normal(rng, 136, 264), normal(rng, 200, 136)
    assert_rows_close(jax.jit(lambda x, w: mx.dot(x.T, w.T))(x, w), f64(x).T @ f64(w).T)


@pytest.mark.parametrize(
    ("name", "left", "right"),
    [
        ("dot", (), (3, 4)),
        ("dot", (40,), (40,)),
        ("dot", (40,), (40, 24)),
        ("dot", (2, 3, 40), (40, 24)),
        ("dot", (2, 3, 40), (5, 40, 24)),
        ("matmul", (24, 40), (40,)),
        ("matmul", (6, 130, 40), (6, 40, 72)),
        ("matmul", (2, 1, 9, 40), (3, 40, 24)),
        ("matmul", (9, 40), (3, 40, 24)),
        ("matmul", (65537, 16, 8), (65537, 8, 16)),
    ],
)
def test_ranks_and_broadcasting(rng, name, left, right):
    x, w = normal(rng, *left), normal(rng, *right)
    assert_rows_close(getattr(mx, name)(x, w), getattr(np, name)(f64(x), f64(w)))


@pytest.mark.parametrize(
    "subscripts",
    [
        "bsd,dh->bsh",
        "bshd,hde->bse",
        "bshd,dhe->bse",
        "bqhd,bkhd->bhqk",
        "sd,dh,he",
        "ss,sd",
        "sd->d",
    ],
)
def test_einsum(rng, subscripts):
    sizes = dict(b=2, s=24, q=24, k=40, d=32, h=16, e=48)
    terms = subscripts.split("->")[0].split(",")
    operands = [normal(rng, *map(sizes.get, term), dtype=F32) for term in terms]
    expected = np.einsum(subscripts, *map(f64, operands))
    assert_rows_close(mx.einsum(subscripts, *operands), expected, 2e-3)


def test_einsum_with_lists_of_axes(rng):
    x, w = normal(rng, 8, 32), normal(rng, 32, 16)
    assert_rows_close(mx.einsum(x, [0, 1], w, [1, 2], [2, 0]), (f64(x) @ f64(w)).T)
    assert_rows_close(mx.einsum(x, [..., 1], w, [1, 2], optimize=[(0, 1)]), f64(x) @ f64(w))


def test_dot_general_takes_lists_and_positional_precision(rng):
    x, w = normal(rng, 32, 3, 20), normal(rng, 3, 24, 32)
    y = mx.dot_general(x, w, [[[0], [2]], [[1], [0]]], "highest", F32, out_sharding=None)
    assert y.dtype == F32
    assert_rows_close(y, np.einsum("kbm,bnk->bmn", f64(x), f64(w)), 1e-5)


@pytest.mark.parametrize(("m", "n", "k"), [(4, 8, 0), (0, 8, 128), (4, 0, 128)])
@some_recipes
def test_zero_sizes(m, n, k, recipe):
    x, w = jnp.ones((m, k), BF16), jnp.ones((k, n), BF16)
    y, pull_back = jax.vjp(lambda x, w: mx.dot(x, w, recipe=recipe), x, w)
    for actual, shape in zip((y, *pull_back(y + 1)), ((m, n), (m, k), (k, n)), strict=True):
        np.testing.assert_array_equal(f64(actual), np.zeros(shape))


@pytest.mark.parametrize(
    ("left", "right", "preferred"),
    [
        (BF16, BF16, F32),
        (F16, F16, F32),
        (F32, F32, BF16),
        (F32, BF16, None),
        (BF16, F16, None),
        (INT8, BF16, None),
        (np.int32, F32, None),
        (bool, BF16, None),
    ],
)
def test_mixed_types(rng, left, right, preferred):
    x, w = (normal(rng, 136, 200, dtype=F32) * 3).astype(left), normal(rng, 200, 72, dtype=right)
    y = mx.dot(x, w, preferred_element_type=preferred)
    assert y.dtype == jax.eval_shape(lambda: jnp.dot(x, w, preferred_element_type=preferred)).dtype
    assert_rows_close(y, f64(x) @ f64(w))


@pytest.mark.sweep
@pytest.mark.parametrize(("left", "right"), list(itertools.product([E4M3, E5M2], repeat=2)))
@pytest.mark.parametrize("m", [5, 200])
def test_raw_fp8(rng, m, left, right):
    x, w = normal(rng, m, 1000, dtype=left), normal(rng, 1000, 136, dtype=right)
    y = mx.dot_general(x, w, (((1,), (0,)), ((), ())), preferred_element_type=F32)
    assert_rows_close(y, f64(x) @ f64(w))


def test_raw_fp8_gives_fp8_by_default(rng):
    x, w = normal(rng, 40, 64, dtype=E4M3), normal(rng, 64, 48, dtype=E4M3)
    y = mx.dot(x, w)
    assert y.dtype == E4M3
    assert_rows_close(y, f64(x) @ f64(w), 0.06)


@pytest.mark.sweep
@pytest.mark.parametrize("preferred", [None, np.int16, np.int32, F32])
@pytest.mark.parametrize("m", [5, 200])
def test_raw_int8_is_exact_and_wraps(rng, m, preferred):
    x, w = (rng.integers(-128, 128, shape, np.int8) for shape in ((m, 1000), (1000, 136)))
    expected = (x.astype(np.int64) @ w.astype(np.int64)).astype(preferred or np.int8)
    y = mx.dot(x, w, preferred_element_type=preferred)
    assert y.dtype == expected.dtype
    np.testing.assert_array_equal(y, expected)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [np.float64, np.complex64, np.int32, np.uint8, bool])
@some_recipes
def test_other_types_go_to_xla(rng, dtype, recipe):
    x, w = (rng.integers(0, 3, shape).astype(dtype) for shape in ((5, 7), (7, 3)))
    with jax.enable_x64(), mx.options(fallback="allow"):
        y = mx.dot(x, w, recipe=recipe)
    assert y.dtype == dtype
    np.testing.assert_array_equal(y, x @ w)


def test_scalars_stay_weak():
    assert mx.dot(2.0, jnp.ones(3, BF16)).dtype == BF16
    assert jax.typeof(mx.dot(2.0, 3.0)) == jax.typeof(jnp.dot(2.0, 3.0))


@pytest.mark.interpreted
@pytest.mark.parametrize("precision", ["highest", "float32", lax.DotAlgorithmPreset.F32_F32_F32])
def test_highest_precision_is_true_f32(rng, precision):
    x, identity = jnp.full((128, 128), 1 + 2**-12), jnp.eye(128)
    np.testing.assert_array_equal(mx.dot(x, identity, precision=precision), x)
    x, w = normal(rng, 131, 515, dtype=F32), normal(rng, 515, 77, dtype=F32)
    assert_rows_close(mx.dot(x, w, precision=precision), f64(x) @ f64(w), 2e-6)


@pytest.mark.interpreted
def test_default_matmul_precision_is_honoured():
    x, identity = jnp.full((128, 128), 1 + 2**-12), jnp.eye(128)
    mx.dot(x, identity)
    with jax.default_matmul_precision("highest"):
        np.testing.assert_array_equal(mx.dot(x, identity), x)


@pytest.mark.parametrize("precision", ["default", "high", "tensorfloat32"])
def test_lower_precisions_round_without_bias(rng, precision):
    x, w = (abs(normal(rng, 256, 256, dtype=F32)) for _ in range(2))
    assert_rows_close(mx.dot(x, w, precision=precision), f64(x) @ f64(w), 1e-4)


@pytest.mark.interpreted
def test_bf16_algorithm(rng):
    x, w = normal(rng, 64, 96, dtype=F32), normal(rng, 96, 48, dtype=F32)
    y = mx.dot(x, w, precision=lax.DotAlgorithmPreset.BF16_BF16_F32)
    assert y.dtype == F32
    assert_rows_close(y, f64(x) @ f64(w), 5e-3)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("dot", (np.ones((3, 4)), np.ones((5, 6)))),
        ("dot", ([1.0, 2.0], np.ones(2))),
        ("dot", (np.ones((2, 2), E4M3), np.ones((2, 2), BF16))),
        ("matmul", (2.0, np.ones(3))),
        ("matmul", (np.ones((2, 3, 4)), np.ones((3, 4, 5)))),
        ("einsum", ("ij,jk->il", np.ones((3, 4)), np.ones((4, 5)))),
        ("einsum", ("ij,jk", np.ones((3, 4)), np.ones((5, 6)))),
        ("dot_general", (np.ones((3, 4)), np.ones((4, 5)), (((2,), (0,)), ((), ())))),
        ("dot_general", (np.ones((3, 4)), np.ones((4, 5)), (((1,), (0,)), ((), ())), "best")),
    ],
)
def test_errors_are_jax_own(name, arguments):
    with pytest.raises(Exception) as expected:  # noqa: B017, RUF100
        getattr(lax if name == "dot_general" else jnp, name)(*arguments)
    with pytest.raises(expected.type, match=re.escape(str(expected.value)[:50])):
        getattr(mx, name)(*arguments)


def test_unknown_keywords_reach_jax():
    with pytest.raises(TypeError, match="colour"):
        mx.dot(np.ones(2), np.ones(2), colour="red")


def test_runs_with_jit_disabled(rng):
    x, w = normal(rng, 8, 128), normal(rng, 128, 16)
    with jax.disable_jit():
        assert_rows_close(mx.dot(x, w), f64(x) @ f64(w))
        assert_rows_close(mx.dot(x, w, recipe="fp8"), f64(x) @ f64(w), 0.08)


@pytest.mark.parametrize("seed", range(16))
def test_random_dot_general(seed):
    rng = np.random.default_rng(seed)
    kinds = {kind: rng.integers(kind == "k", 3) for kind in "bmnk"}
    sizes = {(kind, i): rng.choice([1, 3, 8, 24]) for kind in kinds for i in range(kinds[kind])}
    names = list(sizes)
    left, right = (
        [names[i] for i in rng.permutation(len(names)) if names[i][0] != other] for other in "nm"
    )
    numbers = [
        [[side.index(name) for name in names if name[0] == kind] for side in (left, right)]
        for kind in "kb"
    ]
    result = [name for name in names if name[0] == "b"]
    result += [name for name in left + right if name[0] in "mn"]
    x, w = (normal(rng, *map(sizes.get, side)) for side in (left, right))
    axes = [[names.index(name) for name in side] for side in (left, right, result)]
    expected = np.einsum(f64(x), axes[0], f64(w), axes[1], axes[2])
    assert_rows_close(mx.dot_general(x, w, numbers, None, F32), expected)


@pytest.mark.parametrize("preferred", [None, F32])
def test_bf16_gradients(rng, preferred):
    x, w = normal(rng, 3, 72, 200), normal(rng, 200, 136)
    y, pull_back = jax.vjp(lambda x, w: mx.dot(x, w, preferred_element_type=preferred), x, w)
    g = normal(rng, *y.shape).astype(y.dtype)
    dx, dw = pull_back(g)
    assert dx.dtype == dw.dtype == BF16
    assert_rows_close(dx, f64(g) @ f64(w).T)
    assert_rows_close(dw, np.einsum("bmk,bmn->kn", f64(x), f64(g)))
