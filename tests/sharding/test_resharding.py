"""From one sharding to another, and from XLA's tilings to a mesh."""

import functools

import jax
import numpy as np
from sharding_sweep import random_spec
from support.meshes import (
    QUICKLY,
    cpu_mesh,
)

from mircuda_jax._sharding import resharding as _resharding
from mircuda_jax._sharding.tilings import find_mesh


def test_every_route_ends_at_its_target(rng):
    mesh, x = cpu_mesh(a=2, b=2, c=2), np.arange(8**3, dtype=np.float32).reshape(8, 8, 8)
    pairs = [(random_spec(rng, mesh, 3), random_spec(rng, mesh, 3)) for _ in range(16)]

    def names(spec):
        return tuple((entry,) if isinstance(entry, str) else entry or () for entry in spec)

    def moved(x, source, target):
        route = _resharding.route(names(source), names(target), x.shape, mesh.shape)
        follow = functools.partial(_resharding.follow, specs=route, mesh=mesh.shape)
        keywords = {"in_specs": source, "out_specs": target, "check_vma": False}
        return route and jax.shard_map(follow, mesh=mesh, **keywords)(x)

    lowered = jax.jit(lambda x: [moved(x, *pair) for pair in pairs]).lower(x)
    results = jax.tree.leaves(lowered.compile(QUICKLY)(x))
    assert len(results) > 10
    for y in results:
        np.testing.assert_array_equal(y, x)


def test_tilings_that_share_no_mesh_are_replicated():
    two_by_three, three_by_two = (np.arange(6).reshape(*s, 1) for s in [(2, 3), (3, 2)])
    shuffled = np.array([0, 2, 1, 5, 3, 4]).reshape(6, 1)
    mesh, specs = find_mesh([two_by_three, three_by_two, shuffled], 6)
    assert mesh == {"by3": 2, "by1": 3}
    assert specs == [(("by3",), ("by1",)), ((), ()), ((),)]
