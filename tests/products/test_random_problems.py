"""Seeded random products against float64. `--problems 2000` makes a long sweep of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    BF16,
    E5M2,
    F16,
    F32,
    RECIPES,
    TOLERANCE,
    assert_all_close,
    assert_rows_close,
    f64,
    quantizers,
)
from support.ragged import expected_step, spans, with_nan_padding

import mircuda_jax as mx

RECIPE_CHOICES = [None, None, None, "fp8", "fp8", *RECIPES, mx.Recipe(gradient_storage=E5M2)]


def pytest_generate_tests(metafunc):
    """With no GPU, four problems run through XLA and then four through the interpreter."""
    seeds = range(metafunc.config.getoption("problems"))
    marks = [(), pytest.mark.interpreted]
    metafunc.parametrize("seed", [pytest.param(seed, marks=marks[seed // 4 % 2]) for seed in seeds])


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.dtype = self.one_of([BF16, BF16, BF16, F16, F32])
        # Among a million short rows, some are small by chance.
        self.tolerance = 2 * TOLERANCE[np.dtype(self.dtype)]
        self.recipe = self.one_of(RECIPE_CHOICES)
        self.m, self.n, self.k = self.size(1), self.size(16), self.size(16)

    def one_of(self, choices):
        return choices[self.rng.integers(len(choices))]

    def size(self, least):
        """Of every magnitude, and often on or beside the edge of a vector or a tile."""
        step = self.one_of([1, 8, 16, 64, 128])
        size = least * (1200 / least) ** self.rng.random()
        return max(least, -(-int(size) // step) * step + self.one_of([0, 0, 0, 0, 1, -1]))

    def array(self, *shape):
        magnitudes = self.rng.uniform(0.25, 2, (*shape[:-1], 1))
        return (self.rng.standard_normal(shape, np.float32) * magnitudes).astype(self.dtype)

    def laid_either_way(self, *arrays):
        """The arrays, some stored transposed, and a function that undoes that."""
        flips = self.rng.random(len(arrays)) < 0.3

        def flipped(*arrays):
            return [
                x.swapaxes(-1, -2) if flip else x for x, flip in zip(arrays, flips, strict=True)
            ]

        return list(map(np.ascontiguousarray, flipped(*arrays))), flipped

    def run(self, product, x, w, g):
        """The result, and for every second problem the gradients too."""
        stored, flipped = self.laid_either_way(x, w)
        has_gradients = self.rng.random() < 0.5
        is_served = not has_gradients and self.recipe and self.rng.random() < 0.5

        def forward(*stored):
            x, w = flipped(*stored)
            w = mx.quantize_weight(w, self.recipe) if is_served else w
            return product(x, w, recipe=self.recipe)

        def step(stored, g):
            if not has_gradients:
                return [forward(*stored)]
            y, pull_back = jax.vjp(forward, *stored)
            return [y, *flipped(*pull_back(g))]

        return jax.jit(step)(stored, g)


def dense(draw):
    batch = draw.one_of([(), (), (), (3,)])
    m, n, k = draw.m, draw.n, draw.k
    x, w, g = (draw.array(*batch, *shape) for shape in ((m, k), (k, n), (m, n)))
    results = draw.run(mx.matmul, x, w, g)
    for i in np.ndindex(batch):
        y, dx, dw = expected_step(x[i], w[i][None], g[i], [slice(0, m)], draw.recipe)
        assert_all_close(
            [result[i] for result in results], (y, dx, dw[0])[: len(results)], draw.tolerance
        )


def ragged(draw):
    count, m, n, k = draw.one_of([1, 2, 5, 8, 40]), draw.m, min(draw.n, 520), min(draw.k, 520)
    shares = draw.rng.dirichlet(np.full(count, draw.one_of([0.2, 5])))
    sizes = draw.rng.multinomial(int(m * draw.one_of([0.4, 1, 1, 1.3])), shares)
    x, w, g, groups = draw.array(m, k), draw.array(count, k, n), draw.array(m, n), spans(sizes, m)
    results = draw.run(
        lambda x, w, recipe: mx.ragged_dot(x, w, sizes, recipe=recipe),
        np.asarray(with_nan_padding(x, groups)),
        w,
        with_nan_padding(g, groups),
    )
    assert_all_close(
        results, expected_step(x, w, g, groups, draw.recipe)[: len(results)], draw.tolerance
    )


def fused(draw):
    m, n, k = draw.m, draw.n, draw.k
    x, w, up = draw.array(m, k), draw.array(k, n), draw.array(k, n)
    bias, residual, (activation, weight, _) = (
        draw.array(n),
        draw.array(m, n),
        quantizers(draw.recipe),
    )
    stored, flipped = draw.laid_either_way(x, w)
    product, scale = activation(x) @ weight(w), k**-0.5
    keywords = {"activation": lambda y: jnp.abs(y), "recipe": draw.recipe}
    if draw.rng.random() < 0.5:
        y = jax.jit(lambda s, b, r: mx.linear(*flipped(*s), b, residual=r, **keywords))(
            stored, bias, residual
        )
        assert_rows_close(y, np.abs(product + f64(bias)) + f64(residual), draw.tolerance)
    else:
        up = (up * scale).astype(draw.dtype)
        y = jax.jit(lambda s, up: mx.gated_linear(*flipped(*s), up, **keywords))(stored, up)
        assert_rows_close(y, np.abs(product) * (activation(x) @ weight(up)), 2 * draw.tolerance)


def test_agrees_with_the_reference(seed):
    (dense, ragged, dense, fused)[seed % 4](Draw(seed))
