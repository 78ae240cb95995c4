"""A boolean `one_hot` in one equation, so that `grad` cannot hoist its iota out of a loop.

XLA would store that iota, which is twice as large as the logits. Unlike a gather, the comparison
needs nothing from another shard of the vocabulary.
"""

import jax
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import batching, mlir

from mircuda_jax._jax.avals import Aval, reshaped, spec_entries, with_entries

_one_hot_p = core.Primitive("mircuda_one_hot")


def one_hot(labels: jax.Array, size: int) -> jax.Array:
    return _one_hot_p.bind(labels, size=size)


def _compare(labels: jax.Array, *, size: int) -> jax.Array:
    return labels[..., None] == lax.iota(labels.dtype, size).reshape(*[1] * labels.ndim, size)


def _type(labels: Aval, *, size: int) -> Aval:
    sharding = with_entries(labels.sharding, [*spec_entries(labels), None])
    return reshaped(labels, (*labels.shape, size), np.dtype(bool), sharding)


_one_hot_p.def_impl(_compare)
_one_hot_p.def_abstract_eval(_type)
batching.primitive_batchers[_one_hot_p] = lambda xs, axes, size: (one_hot(xs[0], size), axes[0])
mlir.register_lowering(_one_hot_p, mlir.lower_fun(_compare, multiple_results=False))
