"""Kernels that start before the previous one has ended. Needs a Hopper GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import BF16, F32, GRAPHS, STREAM, assert_same_bits, f64, launching, normal, signs

import mircuda_jax as mx
from mircuda_jax import _options

pytestmark = pytest.mark.gpu
on_streams_and_in_graphs = pytest.mark.parametrize(
    "compiler_options", [STREAM, GRAPHS], ids=["stream", "graph"]
)

# Each gives one kind of XLA's fusions, from a matrix and a permutation of its rows.
FUSIONS = {
    "loop": lambda y, rows: 2 * y + 1,
    "one element": lambda y, rows: rows * y[-1, -1],
    "row sums": lambda y, rows: y.sum(1),
    "column sums": lambda y, rows: y.sum(0),
    "transpose": lambda y, rows: 2 * y.T,
    "softmax": lambda y, rows: jax.nn.softmax(y / 512),
    "gather": lambda y, rows: y[rows],
    "scatter": lambda y, rows: jnp.ones_like(y).at[rows].add(y),
    "concatenate": lambda y, rows: jnp.concatenate([y, -y], 1),
    "update": lambda y, rows: lax.dynamic_update_slice(jnp.ones_like(y), 2 * y[:8], (rows[0], 0)),
    "product": lambda y, rows: jnp.dot(jnp.sign(y).astype(BF16), jnp.ones((y.shape[1], 16), BF16)),
}


def product(x, w):
    return mx.dot(x, w, preferred_element_type=F32)


# For each family: its rows, a call of it, and the same in XLA. On signs both are exact.
PRODUCERS = {
    "hopper": (512, product, lambda x, w: x.astype(F32) @ w.astype(F32)),
    "few_rows": (16, product, lambda x, w: x.astype(F32) @ w.astype(F32)),
    "quantize": (512, lambda x, w: mx.quantize(x).values, lambda x, w: 448 * x),
}


@on_streams_and_in_graphs
@pytest.mark.parametrize("fusion", FUSIONS)
@pytest.mark.parametrize("family", PRODUCERS)
def test_xlas_fusions_read_no_stale_value(rng, family, fusion, compiler_options):
    """Every step writes the same buffer, so a read that came early would see the step before."""
    m, ours, theirs = PRODUCERS[family]
    w, rows = jnp.asarray(signs(rng, 2048, 2048), BF16), rng.permutation(m).astype(np.int32)

    def steps(producer):
        def step(x, w, rows):
            return FUSIONS[fusion](producer(x, w).astype(F32), rows)

        return lambda xs, w, rows: lax.map(lambda x: step(x, w, rows), xs)

    program = jax.jit(steps(ours), compiler_options=compiler_options)
    reference = jax.jit(steps(theirs))
    with launching(family):
        for _ in range(3):
            xs = jnp.asarray(signs(rng, 16, m, 2048)).astype(BF16)
            assert jnp.allclose(program(xs, w, rows), reference(xs, w, rows), rtol=1e-5, atol=0)


@on_streams_and_in_graphs
@pytest.mark.parametrize("m", [8, 512])
def test_dependent_launch_changes_no_bit(rng, m, compiler_options):
    """Each kernel reads what the one before it wrote, with nothing of XLA's between them."""
    x, w = normal(rng, m, 1024), jnp.asarray(np.linalg.qr(f64(normal(rng, 1024, 1024)))[0], BF16)

    def chain(x, w):
        return lax.fori_loop(
            0, 200, lambda _, h: mx.dot(mx.dot(h, w), w, recipe="fp8"), x, unroll=4
        )

    results = []
    for dependent_launch in True, False:
        with _options.override(dependent_launch=dependent_launch):
            results.append(jax.jit(chain, compiler_options=compiler_options)(x, w))
    assert np.isfinite(f64(results[0])).all()
    assert_same_bits(*results)
