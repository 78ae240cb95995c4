"""Seeded random programs of products and elementwise work, with their gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import normal
from support.fusion import assert_as_accurate, layer_norm, rms_norm, wide

pytestmark = pytest.mark.interpreted

# Each takes two earlier matrices, a vector for the columns and one for the rows. All are smooth, or
# else a rounding would change a gradient by much.
OPERATIONS = [
    lambda a, b, column, row: a + b,
    lambda a, b, column, row: a * jax.nn.sigmoid(b),
    lambda a, b, column, row: a * column + 0.5,
    lambda a, b, column, row: jax.nn.gelu(a + column),
    lambda a, b, column, row: a * row[..., None] - b,
    lambda a, b, column, row: jnp.tanh(wide(a)).astype(a.dtype),
    lambda a, b, column, row: jnp.where(row[..., None] > 1, a, b),
    lambda a, b, column, row: rms_norm(a, column),
    lambda a, b, column, row: layer_norm(a + b, column, column),
    lambda a, b, column, row: a - wide(b).mean((0, 1)).astype(a.dtype),
    lambda a, b, column, row: jnp.roll(a, 1, -1) + b,
    lambda a, b, column, row: a + b[:1],
    lambda a, b, column, row: jax.checkpoint(jax.nn.silu)(a) * row[0, 0],
    lambda a, b, column, row: jax.nn.silu(a.reshape(-1, a.shape[-1]) + column).reshape(a.shape),
    lambda a, b, column, row: jax.nn.softmax(wide(a * column)).astype(a.dtype) * 64,
    lambda a, b, column, row: jnp.concatenate([a, b], -1)[..., 8 : 8 + a.shape[-1]] * column,
    lambda a, b, column, row: a * jax.nn.sigmoid(b.sum(1, keepdims=True) / 16),
    lambda a, b, column, row: jnp.where(jnp.arange(a.shape[-1]) % 3 == 0, a, b / row[..., None]),
    lambda a, b, column, row: jnp.tanh(a.swapaxes(0, 1) * column).swapaxes(0, 1) - b,
    lambda a, b, column, row: jax.lax.cond(row[0, 0] > 1, jnp.tanh, jnp.negative, a + b),
]


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("problems") // 4))


def test_a_random_program(seed):
    rng = np.random.default_rng(seed)
    tokens, width = rng.choice([3, 64, 100, 192]), rng.choice([128, 136, 256])
    is_product = [True, *(rng.random(9) < 0.35)]
    lines = [
        (None if multiplies else rng.choice(OPERATIONS), i - rng.integers(0, min(i, 1) + 1), j)
        for i, multiplies in enumerate(is_product)
        for j in [rng.integers(i + 1)]
    ]

    def model(dot, x, weights, column, row):
        values, unused = [x], iter(weights)
        for operation, i, j in lines:
            a, b = values[i], values[j]
            values.append(operation(a, b, column, row) if operation else dot(a, next(unused)))
        return values[-1] + values[-2]

    def step(dot, g, *arguments):
        y, pull_back = jax.vjp(functools.partial(model, dot), *arguments)
        return y, pull_back(g)[:3]

    g, x = (normal(rng, 2, tokens, width) for _ in range(2))
    weights = [normal(rng, width, width) / int(width**0.5) for _ in range(sum(is_product))]
    vectors = 1 + normal(rng, width) / 4, 1 + normal(rng, 2, tokens) / 4
    assert_as_accurate(step, g, x, weights, *vectors, recipe="fp8" if seed % 2 else None)
