"""Persistent grids, on more or fewer multiprocessors than the card has. Needs a Hopper GPU."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from every_family import PACKED_GROUPS, PACKED_PAIRS, first_run, normal, packed, product
from support import (
    BF16,
    F32,
    GRAPHS,
    STREAM,
    alone,
    assert_rows_close,
    assert_same_bits,
    launching,
    signs,
)

import mircuda_jax as mx
from mircuda_jax import _options
from mircuda_jax._planning.device import Device
from mircuda_jax._planning.plans import HopperPlan, SplitPlan

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("multiprocessors", [1, 2, 77, 78, 114, 132])
def test_a_plan_for_another_number_of_multiprocessors(rng, multiprocessors):
    x, w = (signs(rng, 2048, 2048).astype(np.float32) for _ in range(2))
    with _options.override(device=Device(90, multiprocessors)):
        y = mx.dot(x.astype(BF16), w.astype(BF16), preferred_element_type=F32)
    np.testing.assert_array_equal(y, x @ w)


def experts_and_gradient(x, w):
    sizes = np.int32([1500, 0, 3, 2100])
    y, pull_back = jax.vjp(lambda w: mx.ragged_dot(x, w, sizes), w)
    return y, *pull_back(y)


PAIRS = HopperPlan(128, 128, 4, cluster_m=2)
# Each has 5 or more waves, on a card with 132 multiprocessors.
MANY_WAVES = {
    "hopper": (["hopper"], PAIRS, product(4000, 4104, 136)),
    "fp8": (["hopper"], None, product(8000, 4104, 256, recipe="fp8")),
    "split_k": (["split_k"], SplitPlan.of(PAIRS, 16, 50, 3, 2), product(4096, 3328, 1024)),
    "ragged": (["ragged"], None, (experts_and_gradient, normal(4000, 1024), normal(4, 1024, 6000))),
    "packed": (["packed"], PACKED_PAIRS, packed(mx.dot, "int4", 4000, (256, 4104))),
    "packed_ragged": (
        ["packed_ragged"],
        PACKED_GROUPS,
        packed(lambda x, w: mx.ragged_dot(x, w, [900, 0, 1, 2000]), "mxfp4", 3000, (4, 256, 4104)),
    ),
}


@pytest.mark.parametrize("name", MANY_WAVES)
def test_rounds_change_no_bit(name):
    expected = jax.device_get(first_run(name, MANY_WAVES)[1])
    for rounds in 2, 3, 5:
        # So that a tile which no round takes does not find the last run's result in its place.
        jax.block_until_ready(jax.tree.map(lambda y: jnp.full_like(y, np.nan), expected))
        with _options.override(rounds=rounds):
            jax.tree.map(assert_same_bits, first_run(name, MANY_WAVES)[1], expected)


def test_a_grid_in_rounds_copies_a_slice_that_is_not_aligned():
    flat, w = normal(4096 * 256 + 128), normal(256, 4096)
    with _options.override(rounds=3, plan=PAIRS), launching("staged", "captured"):
        program = jax.jit(
            lambda flat, w: mx.dot(flat[1:-127].reshape(4096, 256), w), compiler_options=GRAPHS
        )
        for sign in 1, -1, 1:
            expected = sign * np.float32(flat[1:-127]).reshape(4096, 256) @ np.float32(w)
            assert_rows_close(program((sign * flat).astype(BF16), w), expected)


def grids(folder):
    """How many blocks each kernel in a profile was launched with."""
    (trace,) = folder.rglob("*.xplane.pb")
    details = [
        str(dict(event.stats).get("kernel_details"))
        for plane in jax.profiler.ProfileData.from_file(str(trace)).planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
        if "mircuda" in event.name
    ]
    found = (re.search(r"grid:(\d+),(\d+),(\d+)", text) for text in details)
    return [math.prod(map(int, grid.groups())) for grid in found if grid]


@alone
@pytest.mark.parametrize("max_sms", [1, 77])
def test_the_grid_stays_within_max_sms(tmp_path, max_sms):
    x, experts = jnp.ones((2048, 2048), BF16), jnp.ones((2, 2048, 2048), BF16)

    @functools.partial(jax.jit, compiler_options=STREAM)
    def both(x, experts):
        return mx.dot(x, x), mx.ragged_dot(x, experts, [1000, 1048])

    with mx.options(max_sms=max_sms):
        jax.block_until_ready(both(x, experts))
        with jax.profiler.trace(str(tmp_path)):
            jax.block_until_ready(both(x, experts))
    found = grids(tmp_path)
    assert len(found) == 2 and max(found) <= max_sms
