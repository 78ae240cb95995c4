"""References for ragged products: each group by itself, in NumPy and float64."""

import jax
import jax.numpy as jnp
import numpy as np

import mircuda_jax as mx
from support import RECIPES, assert_rows_close, f64, rounded


def random_sizes(rng, rows, count):
    return rng.multinomial(rows, rng.dirichlet(np.full(count, 0.5))).astype(np.int32)


def spans(sizes, rows):
    ends = np.minimum(np.cumsum(np.maximum(np.asarray(sizes, object), 0)), rows)
    return [slice(int(begin), int(end)) for begin, end in zip([0, *ends], ends, strict=False)]


def is_live(groups, rows):
    return np.isin(np.arange(rows), [row for span in groups for row in range(rows)[span]])


def with_nan_padding(x, groups):
    return jnp.asarray(np.where(is_live(groups, len(x))[:, None], x, np.nan).astype(x.dtype))


def quantizers(recipe):
    """What an activation, a weight and a gradient stand for, in the backward pass too."""
    if recipe is None:
        return f64, f64, f64
    if isinstance(recipe, str):
        storage, tokens, weights = RECIPES[recipe]
        recipe = mx.Recipe(storage, activation_block=tokens, weight_block=weights)
    how = [
        (recipe.activation_block, recipe.storage),
        (recipe.weight_block, recipe.storage),
        (recipe.activation_block, recipe.gradient_storage),
    ]
    return [
        storage and (lambda x, b=block, s=storage: rounded(x, b, s, recipe.power_of_two_scales))
        for block, storage in how
    ]


def expected_step(x, w, g, groups, recipe=None):
    """The result and both gradients, for the cotangent `g`."""
    x, w, g = map(np.asarray, (x, w, g))
    activation, weight, gradient = quantizers(recipe)
    y, dx, dw = np.zeros(g.shape), np.zeros(x.shape), np.zeros(w.shape)
    for i, rows in enumerate(groups):
        if rows.start == rows.stop:
            continue
        y[rows] = activation(x[rows]) @ weight(w[i])
        if gradient is None:
            dx[rows], dw[i] = f64(g[rows]) @ f64(w[i]).T, f64(x[rows]).T @ f64(g[rows])
        else:
            dx[rows] = gradient(g[rows]) @ weight(w[i].T)
            dw[i] = activation(x[rows].T) @ gradient(g[rows].T).T
    return y, dx, dw


def step(**keywords):
    def forward_and_backward(x, w, g, sizes, offset=None):
        y, pull_back = jax.vjp(
            lambda x, w: mx.ragged_dot(x, w, sizes, group_offset=offset, **keywords), x, w
        )
        return y, *pull_back(g)

    return jax.jit(forward_and_backward)


def on_dirty_memory(function, x, w, g, sizes, *rest):
    """Runs after the same program has filled its buffers with NaN."""
    spoiled = [np.full(array.shape, np.nan, array.dtype) for array in (x, w, g)]
    even = np.full(len(sizes), -(-len(x) // len(sizes)), np.int32)
    jax.block_until_ready(function(*spoiled, even, *rest))
    return function(x, w, g, np.asarray(sizes, np.int32), *rest)


def assert_all_close(results, expected, tolerance=None):
    """Rows that should be zero must be exactly that."""
    for actual, wanted in zip(results, expected, strict=True):
        assert_rows_close(actual, wanted, tolerance)
        assert not f64(actual)[~wanted.any(-1)].any()
