"""`Dense`, and our products as the hooks of linen's own layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from support import (
    BF16,
    F32,
    assert_rows_close,
    assert_same_bits,
    f64,
    normal,
    recipe_product,
    uneven,
)
from support.flax import INIT, assert_only_our_kernels, zero_product

import mircuda_jax as mx
from mircuda_jax.flax import Dense


def test_dense_is_linens(rng):
    class Model(linen.Module):
        layer: type

        @linen.compact
        def __call__(self, x):
            boxed = linen.with_partitioning(linen.initializers.normal(), (None, "model"))
            return self.layer(8, dtype=BF16, use_bias=False)(self.layer(16, kernel_init=boxed)(x))

    x, ours, theirs = normal(rng, 4, 32), Model(Dense), Model(linen.Dense)
    variables = ours.init(jax.random.key(0), x)
    jax.tree.map(assert_same_bits, variables, theirs.init(jax.random.key(0), x))
    y = ours.apply(variables, x)
    assert y.dtype == BF16
    assert_rows_close(y, f64(theirs.apply(variables, x)), 1e-2)


def test_a_dense_layers_activation_may_have_parameters(rng):
    x, layer = normal(rng, 4, 128, dtype=F32), Dense(16, activation=linen.PReLU(), **INIT)
    variables = layer.init(jax.random.key(0), x)
    parameters = jax.tree.map(f64, variables["params"])
    y = f64(x) @ parameters["kernel"] + parameters["bias"]
    slope = parameters["activation"]["negative_slope"]
    assert_rows_close(layer.apply(variables, x), np.where(y > 0, y, slope * y), 5e-3)


def hooked_linen(dot, einsum):
    return linen.Sequential(
        [
            linen.Dense(32, dot_general=dot, **INIT),
            linen.DenseGeneral((2, 16), dot_general=dot, **INIT),
            linen.DenseGeneral(32, (-2, -1), batch_dims=(0,), dot_general_cls=lambda: dot, **INIT),
            linen.MultiHeadDotProductAttention(
                2,
                qkv_features=48,
                qkv_dot_general=dot,
                out_dot_general=dot,
                qk_attn_weights_einsum_cls=lambda: einsum,
                attn_weights_value_einsum_cls=lambda: einsum,
                **INIT,
            ),
        ]
    )


def test_our_products_are_the_hooks_of_linen_layers(rng):
    x, ours = normal(rng, 2, 24, 32, dtype=F32), hooked_linen(mx.dot_general, mx.einsum)
    theirs = hooked_linen(jax.lax.dot_general, jnp.einsum)
    variables = jax.jit(theirs.init)(jax.random.key(0), x)
    assert_only_our_kernels(ours.apply, variables, x, count=9)
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(theirs.apply)(variables, x)
        assert_rows_close(jax.jit(ours.apply)(variables, x), f64(expected))


def test_dense_with_a_recipe_and_an_activation(rng):
    x, w, b = (uneven(rng, *shape, dtype=F32) for shape in ((128, 256), (256, 128), (128,)))
    dense = Dense(128, recipe="fp8", activation=jax.nn.relu)
    expected = np.maximum(recipe_product(x, w, "fp8") + f64(b), 0)
    for kernel in w, mx.quantize_weight(w):
        assert_rows_close(dense.apply({"params": {"kernel": kernel, "bias": b}}, x), expected)
    with pytest.raises(ValueError, match=r"\(256, 64\), not \(256, 128\)"):
        Dense(64, use_bias=False).apply({"params": {"kernel": kernel}}, x)


def test_a_hook_of_the_users_own_is_called():
    x, dense = jnp.ones((2, 8)), Dense(8, dot_general=zero_product, activation=jnp.cos)
    assert (dense.init_with_output(jax.random.key(0), x)[0] == 1).all()
    with pytest.raises(TypeError, match="activation must be"):
        Dense(8, activation="gelu").init(jax.random.key(0), x)


def test_a_general_layer_takes_a_recipe(rng):
    x, hook = normal(rng, 5, 128, dtype=F32), functools.partial(mx.dot_general, recipe="fp8")
    layer = linen.DenseGeneral((4, 32), dot_general=hook)
    y, variables = layer.init_with_output(jax.random.key(0), x)
    assert_rows_close(y, np.tensordot(f64(x), f64(variables["params"]["kernel"]), 1), 0.08)
