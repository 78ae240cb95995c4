"""`linear_cross_entropy` against float64, with several chunks and a partial one."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    BF16,
    F16,
    F32,
    ON_HOPPER,
    assert_all_close,
    dequantized,
    f64,
    families,
    launching,
    lower_for_cuda,
    quantizers,
    signs,
    spec,
)
from support.cross_entropy import expected_step, loss_step, problem, small_chunks  # noqa: F401
from support.fusion import eagerly_fusing
from support.interpreter import is_interpreting

import mircuda_jax as mx
from mircuda_jax._loss import chunks

OPTIONS = {"soft_cap": 3.0, "label_smoothing": 0.1, "z_loss": 0.01}
reductions = pytest.mark.parametrize("reduction", ["none", "mean"])


def tolerance_of(dtype):
    """The logits are rounded to their type, and a GPU multiplies f32 in tf32."""
    if dtype == BF16:
        return 2e-2
    return 5e-3 if dtype == F16 or ON_HOPPER or is_interpreting() else 2e-5


def cotangent(g, reduction):
    return g if reduction == "none" else np.float32(-3)


def check(x, w, bias, labels, g, tied=False, recipe=None, tolerance=None, **keywords):
    """On a GPU, `fallback="error"` keeps every product on the kernels that must have run."""
    g = cotangent(g, keywords["reduction"])
    step = loss_step(tied, recipe=recipe, **keywords)
    arguments = x, w.T if tied else w, bias, labels, g
    with launching(*(families(step, *arguments) if ON_HOPPER or is_interpreting() else ())):
        loss, dx, dw, db = jax.block_until_ready(jax.jit(step)(*arguments))
    expected = expected_step(x, w, bias, labels, g, **keywords)
    tolerance = tolerance or tolerance_of(x.dtype)
    assert (loss.dtype, dx.dtype, dw.dtype) == (F32, x.dtype, w.dtype)
    np.testing.assert_allclose(loss, expected[0], tolerance, tolerance)
    assert_all_close((dx, dw.T if tied else dw, db), expected[1:], tolerance)
    return loss


@pytest.mark.parametrize(
    ("reduction", "dtype", "tokens", "tied", "options"),
    [
        ("none", F32, (3, 43), False, OPTIONS),
        ("none", BF16, (131,), True, {}),
        ("sum", F32, (131,), True, OPTIONS),
        ("mean", BF16, (43, 3), False, {}),
        ("mean", F16, (131,), False, {}),
        ("sum", F32, (40,), False, {}),
    ],
)
def test_loss_and_gradients(rng, reduction, dtype, tokens, tied, options):
    check(*problem(rng, tokens, dtype=dtype), tied, reduction=reduction, **options)


@eagerly_fusing()
def test_all_options_in_epilogues(rng):
    check(*problem(rng, (40,), vocabulary=208, dtype=BF16), reduction="none", **OPTIONS)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("reduction", "tied", "vocabulary"),
    [("mean", False, 16456), ("sum", False, 16387), ("none", True, 16387)],
)
def test_many_tiles_are_summed_in_place(rng, monkeypatch, reduction, tied, vocabulary):
    """No tile divides the sizes, and a tile that overlapped another would add to its sums."""
    monkeypatch.setattr(chunks, "chunk_tokens", lambda *_: 256)
    x, w, *rest = problem(rng, (1000,), 1096, vocabulary, BF16)
    with launching("hopper"):
        check(x, w / 4, *rest, tied, reduction=reduction)


@pytest.mark.parametrize(("recipe", "reduction"), [("fp8", "mean"), ("int8", "none")])
def test_recipes(rng, recipe, reduction):
    arrays = problem(rng, width=128, dtype=BF16)
    loss = check(*arrays, tied=True, recipe=recipe, tolerance=0.15, reduction=reduction)
    (x, w, *rest), (activation, weight, _) = arrays, quantizers(recipe)
    expected = expected_step(activation(x), weight(w), *rest, reduction)[0]
    np.testing.assert_allclose(loss, expected, atol=3e-2)
    step = loss_step(recipe=recipe, reduction=reduction)
    products = mx.explain(step, *arrays[:-1], cotangent(arrays[-1], reduction))
    assert [p.recipe for p in products].count(recipe) == {"fp8": 6, "int8": 3}[recipe]


@reductions
def test_quantized_weight(rng, reduction):
    x, w, _, labels, g = problem(rng, width=128, dtype=BF16)
    w, g = mx.quantize_weight(w), cotangent(g, reduction)

    @jax.jit
    def step(x, w):
        loss = functools.partial(mx.linear_cross_entropy, w=w, labels=labels, reduction=reduction)
        losses, pull_back = jax.vjp(loss, x)
        return losses, *pull_back(g)

    assert_all_close(
        step(x, w), expected_step(x, dequantized(w), None, labels, g, reduction)[:2], 0.1
    )


@eagerly_fusing()
def test_bad_tokens_spoil_no_others(rng):
    x, w, bias, labels, g = problem(rng, vocabulary=208)
    labels[:6] = -100, 208, -1, 2**31 - 1, -100, 207
    labels[labels == 7] = 8
    x, g = x.at[0].set(np.nan).at[4].set(np.inf), g.at[0].set(np.nan).at[5].set(0)
    bias = bias.at[7].set(-np.inf)
    losses = check(x, w, bias, labels, g, reduction="none")
    assert np.flatnonzero(np.isnan(losses)).tolist() == [1, 2, 3]
    assert not losses[labels == -100].any()
    assert np.isnan(check(x, w, bias, labels, g, reduction="mean"))


def test_weighted_tokens_among_ignored_ones(rng):
    x, w, bias, _, _ = problem(rng, (6,), vocabulary=300)
    labels, g = np.int32([-100, 5, 299, 0, -100, 17]), np.float32([0, 1, 0, -2, 7, 0.5])
    check(x, w, bias, labels, g, reduction="none")
    too_wide = np.int64([2**32 + 1, 2**32 - 100, -(2**63), 2**31, 0, 299])
    losses = mx.linear_cross_entropy(x, w, too_wide)
    assert np.flatnonzero(np.isnan(losses)).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("reduction", "tokens"), [("none", (3, 0)), ("mean", (0,)), ("mean", (50,))]
)
def test_no_token_counts(rng, reduction, tokens):
    x, w, bias, labels, g = problem(rng, tokens)
    step = jax.jit(loss_step(reduction=reduction))
    results = step(x, w, bias, np.full_like(labels, -100), cotangent(g, reduction))
    assert results[0].shape == (tokens if reduction == "none" else ())
    assert not any(f64(y).any() for y in results)


def test_huge_logits():
    """Two logits tie at 2**100, where adding log(2) to the largest would change nothing."""
    x, w = np.full((2, 32), 2.0**45, np.float32), np.zeros((32, 40), np.float32)
    w[:, :2] = 2.0**50
    step = jax.jit(loss_step())
    losses, _, _, db = step(x, w, np.zeros(40, F32), np.array([0, 2]), np.ones(2, F32))
    np.testing.assert_allclose(losses, [np.log(2), 2.0**100], 1e-6)
    np.testing.assert_allclose(db[:4], [0, 1, -1, 0], atol=1e-6)


@eagerly_fusing()
def test_rows_far_from_zero(rng):
    """Some rows' exponentials overflow, and others' vanish. Small integers multiply exactly."""
    x, w, bias, labels, g = problem(rng, vocabulary=208)
    x, w = jnp.asarray(signs(rng, *x.shape), F32), jnp.asarray(signs(rng, *w.shape), F32) / 4
    x = x.at[:, 0].set(0).at[:3, 0].set(np.array([512, -512, 60]))
    labels[:3] = 1
    check(x, w.at[0].set(1), bias, labels, g, reduction="sum")


@reductions
@eagerly_fusing()
def test_confident_tokens(rng, reduction):
    """Each has one logit near 30, which bf16 rounds by up to 0.06. Every other token is wrong."""
    x, w, *_ = problem(rng, (48,), vocabulary=208, dtype=BF16)
    x, w = x.at[:, 0].set(30), w.at[0].set(0).at[0, 5].set(1)
    labels, g = 5 + np.arange(48) % 2, cotangent(np.ones(48, F32), reduction)
    step = loss_step(reduction=reduction)
    assert "row sums" in str(mx.explain(step, x, w, None, labels, g))
    dx = f64(jax.jit(step)(x, w, None, labels, g)[1])
    expected = expected_step(x, w, None, labels, g, reduction)[1]
    np.testing.assert_allclose(dx[::2, 0], expected[::2, 0], 0.15)  # about 1e-11
    np.testing.assert_allclose(dx[1::2, 0], expected[1::2, 0], 1e-2)


def test_one_token_and_narrow_labels(rng):
    x, w, *_ = problem(rng, (), vocabulary=300)
    expected = expected_step(x, w, None, np.array(156), 1)[0]
    label = np.uint8(156)  # which has the bits of -100
    np.testing.assert_allclose(mx.linear_cross_entropy(x, w, label), expected, tolerance_of(F32))
    assert mx.linear_cross_entropy(x, w, label, ignore_index=156) == 0


def test_weight_gradient_is_summed_in_f32():
    """Each chunk after the first adds 1.5, which bf16 would lose beside 1536."""
    x = jnp.ones((48 * 65, 32), BF16).at[:48].set(2**10)
    loss = functools.partial(mx.linear_cross_entropy, labels=np.zeros(len(x), int), reduction="sum")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "device_count", lambda: 1)
        dw = jax.jit(jax.grad(loss, 1))(x, jnp.zeros((32, 32), BF16))
    np.testing.assert_array_equal(f64(dw[:, 1]), 48 * (2**10 + 64) / 32)


@pytest.mark.sweep
@reductions
@pytest.mark.parametrize("how", ["vmap", "scan and checkpoint"])
def test_transformations(rng, reduction, how):
    x, w, bias, labels, g = problem(rng, (2, 131))
    g = g if reduction == "none" else g[:, 0]

    def total(x, w, bias):
        def one(pair):
            return mx.linear_cross_entropy(pair[0], w, pair[1], bias=bias, reduction=reduction)

        each = jax.vmap(one) if how == "vmap" else functools.partial(lax.map, jax.checkpoint(one))
        return (each((x, labels)) * g).sum()

    parts = [expected_step(x[i], w, bias, labels[i], g[i], reduction) for i in range(2)]
    _, dx, dw, db = map(np.stack, zip(*parts, strict=True))
    gradients = jax.jit(jax.grad(total, (0, 1, 2)))(x, w, bias)
    assert_all_close(gradients, (dx, dw.sum(0), db.sum(0)), tolerance_of(F32))


@pytest.mark.sweep
@reductions
@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_second_derivatives(rng, reduction, mode):
    x, w, bias, labels, g = problem(rng)
    g, (dx, dw, *_) = cotangent(g, reduction), problem(rng)

    def gradients(x, w):
        return loss_step(reduction=reduction, **OPTIONS)(x, w, bias, labels, g)[1:3]

    def at(t):
        moved = f64(x) + t * f64(dx), f64(w) + t * f64(dw)
        return expected_step(*moved, bias, labels, g, reduction, **OPTIONS)[1:3]

    expected = [(a - b) / 2e-6 for a, b in zip(at(1e-6), at(-1e-6), strict=True)]
    if mode == "forward":
        actual = jax.jit(lambda: jax.jvp(gradients, (x, w), (dx, dw))[1])()
    else:  # the Hessian is symmetric
        actual = jax.jit(lambda: jax.vjp(gradients, x, w)[1]((dx, dw)))()
    assert_all_close(actual, expected, 2 * tolerance_of(F32))


def test_forward_mode(rng):
    (x, w, _, labels, _), (dx, dw, *_) = problem(rng), problem(rng)
    loss = functools.partial(mx.linear_cross_entropy, labels=labels, reduction="sum")
    _, of_x, of_w, _ = expected_step(x, w, None, labels, 1, "sum")
    terms = np.concatenate([(of_x * f64(dx)).ravel(), (of_w * f64(dw)).ravel()])
    _, actual = jax.jit(lambda: jax.jvp(loss, (x, w), (dx, dw)))()
    assert abs(actual - terms.sum()) < 4 * tolerance_of(F32) * np.linalg.norm(terms)


@pytest.mark.parametrize(
    ("reduction", "wanted", "products"),
    [
        ("mean", (), 1),
        ("mean", (0,), 2),
        ("mean", (0, 1), 6),
        ("none", (0,), 3),
        ("none", (0, 1), 7),
    ],
)
def test_programs(reduction, wanted, products):
    """With the weight's gradient, the first chunk's three products stand before the loop's."""

    def loss(x, table, labels):
        return mx.linear_cross_entropy(x, table.T, labels, reduction=reduction).sum()

    step = jax.value_and_grad(loss, wanted) if wanted else loss
    arguments = spec(192, 64), spec(1000, 64), spec(192, dtype=np.int32)
    text = lower_for_cuda(step, *arguments)
    assert len(mx.explain(step, *arguments)) == len(families(step, *arguments)) == products
    assert "dot_general" not in text
    assert not re.search(r"<(192|4x48)x1000x", text)
    assert ("output_operand_alias" in text) == (1 in wanted)


@reductions
def test_epilogues_spare_xla_its_passes(reduction):
    """XLA keeps the branch for rows far from 0, and the pass for a summed loss's gradient."""
    arrays = spec(1024, 1024), spec(1024, 32768), None, spec(1024, dtype=np.int32)
    g = spec(*[1024] * (reduction == "none"), dtype=F32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "chunk_tokens", lambda *_: 1024)
        text = lower_for_cuda(loss_step(reduction=reduction), *arrays, g)
    usual, branches = re.subn(r'(?ms)^( +)\S+ = "stablehlo.case".*?^\1}\) :', "", text)
    passes = re.findall(r"\.(reduce\b|exp).*<1024x32768xf32>", usual)
    assert (branches, passes) == (1, [] if reduction == "none" else ["exp"])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"w": np.ones((5, 4))}, ValueError, "table.T"),
        ({"w": np.ones((4, 0))}, ValueError, "V > 0"),
        ({"labels": np.zeros((3, 1), int)}, ValueError, "labels must have"),
        ({"labels": np.zeros(3)}, TypeError, "labels must be integers"),
        ({"x": np.ones((3, 4), int), "w": np.ones((4, 5), int)}, TypeError, "floating-point"),
        ({"bias": np.ones(4)}, ValueError, "bias must"),
        ({"reduction": "average"}, ValueError, "reduction must"),
        ({"ignore_index": 0.5}, TypeError, "ignore_index must"),
        ({"soft_cap": 0}, ValueError, "soft_cap must"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must"),
        ({"z_loss": np.nan}, ValueError, "z_loss must"),
        ({"z_loss": None}, TypeError, "z_loss must"),
        ({"recipe": "fp7"}, ValueError, "unknown recipe"),
    ],
)
def test_bad_arguments(changes, error, message):
    good = {"x": np.ones((3, 4)), "w": np.ones((4, 5)), "labels": np.zeros(3, int)}
    with pytest.raises(error, match=message):
        mx.linear_cross_entropy(**good | changes)
