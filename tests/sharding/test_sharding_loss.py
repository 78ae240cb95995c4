"""`linear_cross_entropy` with its tokens and its vocabulary split over CPU devices."""

import jax
import numpy as np
import pytest
from jax import P, lax
from support.cross_entropy import expected_step, loss_step, problem, small_chunks  # noqa: F401
from support.meshes import (
    AUTO,
    EXPLICIT,
    assert_close_in_f32,
    collectives,
    cpu_mesh,
    run_on,
)

import mircuda_jax as mx


@pytest.mark.parametrize(
    ("kind", "reduction", "shape", "tokens", "vocabulary"),
    [
        (AUTO, "mean", (502,), P("data"), "model"),
        (AUTO, "none", (4, 126), P("data", "model"), None),
        (EXPLICIT, "none", (4, 125), P("data"), "model"),
        (EXPLICIT, "mean", (500,), P(("data", "model")), None),
    ],
)
def test_nothing_is_gathered(rng, kind, reduction, shape, tokens, vocabulary):
    x, w, bias, labels, g = problem(rng, shape, vocabulary=202)
    g, of_loss = (g, tokens) if reduction == "none" else (np.float32(2), P())
    specs = tokens, P(vocabulary), P(vocabulary), tokens, of_loss
    mesh, step = cpu_mesh(kind, data=2, model=2), loss_step(tied=True, reduction=reduction)
    arrays = x, w.T, bias, labels, g
    (loss, dx, dw, db), compiled = run_on(mesh, step, arrays, specs, (of_loss, *specs[:3]))
    expected = expected_step(x, w, bias, labels, g, reduction)
    assert_close_in_f32((loss, dx, dw.T, db), expected)
    assert {collective.kind for collective in collectives(compiled)} == {"all-reduce"}


def test_fsdp_weight_is_gathered_once(rng):
    x, w, bias, labels, _ = problem(rng, (500,), vocabulary=202)
    arrays, specs = (x, w, bias, labels, np.float32(1)), (P("data"), P("data"), P(), P("data"), P())
    step = loss_step(reduction="mean")
    actual, compiled = run_on(cpu_mesh(AUTO, data=2), step, arrays, specs, (P(), *specs[:3]))
    assert_close_in_f32(actual, expected_step(*arrays, "mean"))
    assert [c.size for c in collectives(compiled) if c.kind == "all-gather"] == [w.nbytes]


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_inside_shard_map(rng, reduction):
    """The weight's gradient is summed over the devices once, after the last chunk."""
    x, w, _, labels, _ = problem(rng, (262,))

    @jax.shard_map(in_specs=(P("data"), P(), P("data")), out_specs=P())
    def loss(x, w, labels):
        return lax.psum(mx.linear_cross_entropy(x, w, labels, reduction=reduction).sum(), "data")

    step, specs = jax.value_and_grad(loss, (0, 1)), (P("data"), P(), P("data"))
    actual, compiled = run_on(cpu_mesh(EXPLICIT, data=2), step, (x, w, labels), specs)
    assert_close_in_f32(actual, expected_step(x, w, None, labels, 1, "sum")[:3])
    assert sum(collective.size for collective in collectives(compiled)) == w.nbytes + 4
