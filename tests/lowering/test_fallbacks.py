"""Which products go to the portable kernels or to XLA, and how a user is told."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    BF16,
    assert_rows_close,
    families,
    lower_for_cuda,
    normal,
    rounded,
    spec,
)

import mircuda_jax as mx
from mircuda_jax import _options
from mircuda_jax._planning.device import Device

LARGE = spec(4096, 4096)
fp8_dot = functools.partial(mx.dot, recipe="fp8")


@pytest.mark.parametrize("capability", [80, 86, 89])
@pytest.mark.parametrize(
    ("m", "n", "k", "name"),
    [
        (16, 4096, 4096, "short"),
        (16, 16384, 4096, "wide"),
        (512, 512, 512, "bulk"),
        (9, 105, 107, "simt"),
    ],
)
def test_older_cards_take_the_portable_kernels(capability, m, n, k, name):
    with _options.override(device=Device(capability, 108)):
        (product,) = mx.explain(mx.dot, spec(m, k), spec(k, n))
        assert name in product.kernel
        assert families(fp8_dot, spec(m, k), spec(k, n)) == ["portable"]


@pytest.mark.parametrize("capability", [75, 100, 120])
def test_other_cards_go_to_xla_and_say_so(capability):
    with _options.override(device=Device(capability, 148)):
        with pytest.raises(mx.FallbackError, match=f"sm_{capability}"):
            lower_for_cuda(fp8_dot, LARGE, LARGE)
        with mx.options(fallback="allow"):
            assert families(fp8_dot, LARGE, LARGE) == []
            assert f"sm_{capability}" in mx.explain(mx.dot, LARGE, LARGE)[0].reason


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


def test_fallback_is_part_of_the_jit_key():
    x, product = spec(8, 8, dtype=np.int32), jax.jit(mx.dot)
    with mx.options(fallback="allow"):
        assert "stablehlo.dot_general" in lower_for_cuda(product, x, x)
    with mx.options(fallback="warn"), pytest.warns(mx.FallbackWarning, match="8x8x8.*int32"):
        lower_for_cuda(product, x, x)
    with pytest.raises(mx.FallbackError, match="int32"):
        lower_for_cuda(product, x, x)


@pytest.mark.parametrize(
    ("recipe", "x", "w", "reason"),
    [
        (None, (1, 2**31), (2**31, 1), "longer than"),
        (None, (2**30, 2, 8), (2**30, 8, 2), r"2\^30 tiles"),
        ("fp8", (2**26, 4096), (4096, 8), r"2\^31 scales"),
    ],
)
def test_sizes_past_a_limit_are_not_given_to_a_kernel(recipe, x, w, reason):
    with pytest.raises(mx.FallbackError, match=reason):
        lower_for_cuda(functools.partial(mx.matmul, recipe=recipe), spec(*x), spec(*w))


def test_symbolic_shapes_go_to_xla():
    (m,) = jax.export.symbolic_shape("m")
    with mx.options(fallback="warn"), pytest.warns(mx.FallbackWarning, match="symbolic"):
        jax.export.export(jax.jit(mx.dot), platforms=["cuda"])(spec(m, 64), spec(64, 64))


def test_a_training_step_is_exported_for_any_number_of_tokens(rng):
    def weight_gradient(x, g):
        return jax.vjp(functools.partial(fp8_dot, x), jnp.ones((256, 128), BF16))[1](g)[0]

    (m,) = jax.export.symbolic_shape("m")
    export = functools.partial(jax.export.export, disabled_checks=mx.export_checks())
    with mx.options(fallback="allow"), jax.default_device(jax.devices("cpu")[0]):
        exporter = export(jax.jit(weight_gradient), platforms=["cpu", "cuda"])
        exported = exporter(spec(m, 256), spec(m, 128))
        for tokens in 16, 200:
            x, g = normal(rng, tokens, 256), normal(rng, tokens, 128)
            assert_rows_close(exported.call(x, g), rounded(x, (128, 1)).T @ rounded(g, (128, 1)))
