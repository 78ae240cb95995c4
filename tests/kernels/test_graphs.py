"""Kernels that XLA captures in CUDA graphs. Needs a Hopper GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    E5M2,
    F16,
    GRAPHS,
    STREAM,
    assert_rows_close,
    assert_same_bits,
    f64,
    launching,
    normal,
    some_recipes,
    training_step,
)

import mircuda_jax as mx

pytestmark = pytest.mark.gpu


@some_recipes
def test_captured_in_a_cuda_graph(rng, recipe):
    x, w = normal(rng, 264, 384), normal(rng, 384, 520)
    graphed = jax.jit(training_step(recipe), compiler_options=GRAPHS)
    plain = jax.jit(training_step(recipe), compiler_options=STREAM)
    with launching("captured"):
        jax.block_until_ready([graphed(x, w) for _ in range(3)])
    for x in (normal(rng, 264, 384) for _ in range(3)):
        jax.tree.map(assert_same_bits, graphed(x, w), plain(x, w))


@pytest.mark.parametrize("graphs", [False, True], ids=["stream", "graph"])
def test_split_products_reuse_one_workspace(rng, graphs):
    """A flag that one product left raised would give the next one stale sums."""
    xs, w = normal(rng, 24, 256, 16384), normal(rng, 16384, 256)
    on = GRAPHS if graphs else STREAM
    in_turn = jax.jit(lambda xs, w: lax.map(lambda x: mx.dot(-x, w), xs), compiler_options=on)
    with launching("split_k", *["captured"] * graphs):
        for sign in 1, -1, 1:
            assert_rows_close(in_turn(xs, sign * w), -sign * f64(np.float32(xs) @ np.float32(w)))


def test_kernels_that_are_first_used_inside_a_cuda_graph(rng):
    """The types are unusual, so that no earlier test has loaded these kernels."""
    arguments = [normal(rng, *shape, dtype=F16) for shape in [(600, 256), (4, 256, 384)]]
    arguments.append(jnp.array([130, 0, 7, 400]))

    def program(x, w, sizes):
        tokens = mx.quantize(x, storage=E5M2)
        y, pull_back = jax.vjp(lambda w: mx.ragged_dot(tokens, w, sizes), w)
        return y, *pull_back(y)

    graphed = jax.jit(program, compiler_options=GRAPHS)
    with launching("captured"):
        runs = jax.block_until_ready([graphed(*arguments) for _ in range(3)])
    plain = jax.jit(program, compiler_options=STREAM)(*arguments)
    assert all(np.isfinite(f64(result)).all() and f64(result).any() for result in plain)
    for results in runs:
        jax.tree.map(assert_same_bits, results, plain)
