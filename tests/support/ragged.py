"""References for ragged products: each group by itself, in NumPy and float64."""

import jax
import jax.numpy as jnp
import numpy as np

import mircuda_jax as mx
from support.reference import expected_dense_step


def random_sizes(rng, rows, count):
    return rng.multinomial(rows, rng.dirichlet(np.full(count, 0.5))).astype(np.int32)


def spans(sizes, rows):
    ends = np.minimum(np.cumsum(np.maximum(np.asarray(sizes, object), 0)), rows)
    return [slice(int(begin), int(end)) for begin, end in zip([0, *ends], ends, strict=False)]


def is_live(groups, rows):
    return np.isin(np.arange(rows), [row for span in groups for row in range(rows)[span]])


def with_nan_padding(x, groups):
    return jnp.asarray(np.where(is_live(groups, len(x))[:, None], x, np.nan).astype(x.dtype))


def expected_step(x, w, g, groups, recipe=None):
    """The result and both gradients, for the cotangent `g`."""
    x, w, g = map(np.asarray, (x, w, g))
    y, dx, dw = np.zeros(g.shape), np.zeros(x.shape), np.zeros(w.shape)
    for i, rows in enumerate(groups):
        if rows.start != rows.stop:
            y[rows], dx[rows], dw[i] = expected_dense_step(x[rows], w[i], g[rows], recipe)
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
