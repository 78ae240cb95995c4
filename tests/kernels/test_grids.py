"""Persistent grids, on more or fewer multiprocessors than the card has. Needs a Hopper GPU."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import BF16, F32, STREAM, alone, signs

import mircuda_jax as mx
from mircuda_jax import _options
from mircuda_jax._planning.device import Device

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("multiprocessors", [1, 2, 77, 78, 114, 132])
def test_a_plan_for_another_number_of_multiprocessors(rng, multiprocessors):
    x, w = (signs(rng, 2048, 2048).astype(np.float32) for _ in range(2))
    with _options.override(device=Device(90, multiprocessors)):
        y = mx.dot(x.astype(BF16), w.astype(BF16), preferred_element_type=F32)
    np.testing.assert_array_equal(y, x @ w)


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
