"""What a user who sets no option and reads no caveat must still get."""

import functools
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    F16,
    F32,
    assert_rows_close,
    assert_same_bits,
    f64,
    families,
    kernels,
    lower_for_cuda,
    normal,
    output_of,
    spec,
    start_python,
)

import mircuda_jax as mx
from mircuda_jax import _options

fp8_dot = functools.partial(mx.dot, recipe="fp8")


@pytest.mark.interpreted
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_one_token_never_spoils_another_in_an_einsum_of_three(rng, order):
    x, w, v = normal(rng, 16, 128), normal(rng, 128, 128), normal(rng, 128, 128)
    subscripts = ",".join(["td", "dh", "hf"][i] for i in order) + "->tf"

    @jax.jit
    def others(x):
        return mx.einsum(subscripts, *((x, w, v)[i] for i in order), recipe="fp8")[1:]

    assert_rows_close(others(x), (f64(x) @ f64(w) @ f64(v))[1:], 0.08)
    for outlier in 1e6, np.nan:
        assert_same_bits(others(x.at[0].multiply(outlier)), others(x))


@pytest.mark.parametrize(
    ("groups", "rows", "k", "n", "recipe", "reason"),
    [
        (2**24, 128, 8, 4096, None, r"2\^30 tiles"),
        (2**21, 128, 4096, 4096, "fp8", r"2\^31 scales"),
        (2**31 - 1, 128, 8, 8, None, "longer than"),
    ],
)
def test_limits_that_the_groups_reach_are_met_while_lowering(groups, rows, k, n, recipe, reason):
    arguments = spec(rows, k), spec(groups, k, n), spec(groups, dtype=np.int32)
    product = functools.partial(mx.ragged_dot, recipe=recipe)
    with pytest.raises(mx.FallbackError, match=reason):
        lower_for_cuda(product, *arguments)
    assert mx.explain(product, *arguments)[0].kernel is None


def test_the_limit_on_the_tiles_of_a_weight_gradient():
    def weight_gradient(x, w, sizes):
        return jax.grad(lambda w: mx.ragged_dot(x, w, sizes).astype(F32).sum())(w)

    arguments = spec(128, 4096), spec(2**18, 4096, 4096), spec(2**18, dtype=np.int32)
    assert families(mx.ragged_dot, *arguments) == ["ragged"]
    with pytest.raises(mx.FallbackError, match=r"2\^30 tiles"):
        lower_for_cuda(weight_gradient, *arguments)


def test_an_f32_cotangent_is_not_narrowed_to_f16(rng):
    x, w = normal(rng, 16, 128, dtype=F16), normal(rng, 1, 128, 128, dtype=F16) * 1000
    g = normal(rng, 16, 128, dtype=F32) * 1e-8
    product = functools.partial(mx.ragged_dot, rhs=w, group_sizes=[16], preferred_element_type=F32)
    (dx,) = jax.jit(lambda x, g: jax.vjp(product, x)[1](g))(x, g)
    assert_rows_close(dx, f64(g) @ f64(w[0]).T, 2e-3)


def test_jax_remat3_policies_see_our_products():
    code = """
        import functools, jax, jax.numpy as jnp, numpy as np
        import mircuda_jax as mx

        sizes, x = np.array([128]), jnp.eye(128) + 1
        for dot in (
            mx.dot,
            functools.partial(mx.dot, recipe="fp8"),
            lambda x, w: mx.ragged_dot(x, w[None], sizes),
            functools.partial(mx.linear, activation=jnp.tanh),
        ):
            counts, gradients = [], []
            for policy in "dots_saveable", "nothing_saveable":
                chosen = getattr(jax.checkpoint_policies, policy)
                loss = jax.checkpoint(lambda x, w: jnp.sin(dot(x, w) / 99).sum(), policy=chosen)
                step = jax.jit(jax.value_and_grad(loss, (0, 1)))
                text = step.trace(x, x / 99).lower(lowering_platforms=("cuda",)).as_text()
                counts.append(text.count("@mircuda_") - text.count("@mircuda_quantize"))
                gradients.append(step(x, x / 99)[1])
            np.testing.assert_allclose(*gradients, rtol=1e-4)
            print(*counts)
    """
    process = start_python(code, JAX_REMAT3="1", JAX_PLATFORMS="cpu")
    assert output_of(process).splitlines() == ["3 4"] * 4


@pytest.mark.parametrize(("n", "k"), [(1, 4096), (4096, 16)])
def test_thin_products_stay_with_xla_by_choice(n, k):
    """Every test runs under `fallback="error"`, which a choice does not raise."""
    x, w = spec(4096, k), spec(k, n)
    assert families(mx.dot, x, w) == families(mx.linear, x, w, spec(n)) == []
    assert "thin" in mx.explain(mx.dot, x, w)[0].reason
    with mx.options(batch_invariant=True):
        assert families(mx.dot, x, w) == ["hopper"]


def test_only_a_quantizer_that_no_xla_kernel_reads_releases_the_next_kernel_early():
    def releases(function, *shapes):
        return ["releases_early=true" in x for x in kernels(function, *(spec(*s) for s in shapes))]

    assert releases(fp8_dot, (512, 512), (512, 512)) == [True, True, False]
    assert releases(fp8_dot, (512, 520), (520, 512)) == [False] * 3  # XLA pads the copies
    assert releases(mx.quantize, (512, 512)) == [False]
    with _options.override(dependent_launch=False):
        assert releases(fp8_dot, (512, 512), (512, 512)) == [False] * 3


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_equal_products_share_one_lowering(platform):
    def loss(weights, x):
        return functools.reduce(fp8_dot, weights, x).astype(jnp.float32).sum()

    def seconds(layers):
        traced = jax.jit(jax.grad(loss)).trace([spec(256, 256)] * layers, spec(256, 256))
        start = time.thread_time()
        traced.lower(lowering_platforms=(platform,))
        return time.thread_time() - start

    assert seconds(100) < 3
