"""`accelerate` on the models of Flax linen and Equinox."""

import jax
import numpy as np
import pytest
from flax import linen
from support import F32, assert_rows_close, assert_same_bits, normal, recipe_product

import mircuda_jax as mx


def test_linen(rng):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.remat(linen.Dense)(128, use_bias=False, name="body")(x)
            self.sow("intermediates", "hidden", x)
            return linen.Dense(128, name="head")(x)

    model, x = Model(), normal(rng, 16, 128, dtype=F32)
    variables = model.init(jax.random.key(0), x)
    fast = mx.accelerate(model.apply, recipe="fp8", where=lambda p: "head" not in p.scope)
    assert [p.recipe for p in mx.explain(fast, variables, x)] == ["fp8", None]
    _, state = fast(variables, x, mutable=["intermediates"])
    expected = recipe_product(x, variables["params"]["body"]["kernel"], "fp8")
    assert_rows_close(state["intermediates"]["hidden"][0], expected)


def test_equinox(rng):
    equinox = pytest.importorskip("equinox")
    model = equinox.nn.MLP(
        128, 128, 128, 1, use_bias=False, key=jax.random.key(0, impl="unsafe_rbg")
    )
    x = normal(rng, 128, 128, dtype=F32)
    forward = mx.accelerate(lambda model, x: jax.vmap(model)(x), recipe="fp8")
    gradient = equinox.filter_grad(lambda model, x: (forward(model, x) ** 2).sum())
    assert [p.recipe for p in mx.explain(gradient, model, x)] == ["fp8"] * 5
    jitted = equinox.filter_jit(forward)
    y = jitted(model, x)
    assert_rows_close(y, np.asarray(jax.vmap(model)(x)), 0.1)
    assert_same_bits(jitted(model, x.at[0].multiply(1000))[1:], y[1:])
