"""Random shardings of random products, beside JAX's own.

`JAX_NUM_CPU_DEVICES=8 PYTHONPATH=.:tests python tests/sharding/sharding_sweep.py 1000` prints how
much data they move, compared with `jnp.einsum`.
"""

import functools
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from support import F32, uneven
from support.meshes import AUTO, EXPLICIT, QUICKLY, cpu_mesh, place, traffic

import mircuda_jax as mx

MESHES = [{"x": 8}, {"x": 2, "y": 4}, {"x": 4, "y": 2}, {"x": 2, "y": 2, "z": 2}]
SUBSCRIPTS = ["mk,kn->mn", "mk,kn->mn", "mk,nk->mn", "km,kn->mn", "bmk,kn->bmn", "bmk,bkn->bmn"]


class Case(NamedTuple):
    mesh: jax.sharding.Mesh
    subscripts: str
    operands: list[jax.Array]
    result: jax.P

    def compile(self, einsum):
        sharding = jax.NamedSharding(self.mesh, self.result)
        keywords = {"out_sharding": sharding} if self.mesh.explicit_axes else {}
        function = functools.partial(einsum, self.subscripts, **keywords)
        return jax.jit(function, out_shardings=sharding).lower(*self.operands).compile(QUICKLY)


def random_spec(rng, mesh, rank):
    """Each mesh axis splits any axis of the array, or none."""
    entries = [[] for _ in range(rank + 1)]
    for name in rng.permutation(mesh.axis_names).tolist():
        entries[rng.integers(rank + 1)].append(name)
    return jax.P(*(tuple(names) or None for names in entries[:rank]))


def random_case(seed, sizes=(32, 64, 128, 256)):
    rng = np.random.default_rng(seed)
    mesh = cpu_mesh([AUTO, EXPLICIT][seed % 2], **MESHES[rng.integers(len(MESHES))])
    subscripts = SUBSCRIPTS[rng.integers(len(SUBSCRIPTS))]
    terms = subscripts.replace("->", ",").split(",")
    size = {"b": 8, **{letter: int(rng.choice(sizes)) for letter in "mkn"}}
    *specs, result = (random_spec(rng, mesh, len(term)) for term in terms)
    arrays = [uneven(rng, *map(size.get, term), dtype=F32) for term in terms[:2]]
    return Case(mesh, subscripts, place(mesh, arrays, specs), result)


def traffic_ratio(ours, theirs):
    ours, theirs = traffic(ours), traffic(theirs)
    return ours / theirs if theirs else np.inf if ours else 1.0


if __name__ == "__main__":
    cases = map(random_case, range(int(sys.argv[1])))
    ratios = np.array([traffic_ratio(c.compile(mx.einsum), c.compile(jnp.einsum)) for c in cases])
    print(f"jax {jax.__version__}, {len(ratios)} cases: worst {ratios.max():.2f}", end=", ")
    print(f"{(ratios > 1.001).sum()} above 1, {(ratios < 0.999).sum()} below", end=", ")
    print(f"median {np.median(ratios):.2f}")
