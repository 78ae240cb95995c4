"""How one device's data moves between its tokens and its experts' rows. Nothing scatters.

A token has k slots, each of which names an expert. Sorted by expert, the slots are the rows of the
ragged products. All of this is traced while lowering, and so needs no derivatives.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mircuda_jax._core.groups import Groups
from mircuda_jax._core.operands import Operand, Picks
from mircuda_jax._cuda.sort_slots import call_sort, can_sort
from mircuda_jax._cuda.spread_rows import call_spread
from mircuda_jax._experts.device import Device
from mircuda_jax._options import Options


class Routing(NamedTuple):
    """The slots in the order of their experts. Each array is int32.

    Attributes:
        sizes: `[E]`, how many rows each expert has. The rows after the last expert's are dead.
        slots: `[T * k]`, each row's slot, as `token * k + i`. A dead row's is any valid one.
        tokens: `[T * k]`, each row's token. A dead row's is any valid one.
        rows: `[T, k]`, each slot's row, or -1 if it names none of the experts.
    """

    sizes: jax.Array
    slots: jax.Array
    tokens: jax.Array
    rows: jax.Array

    @property
    def groups(self) -> Groups:
        return Groups(self.sizes, None, self.slots.shape[0])


def sort(experts: jax.Array, count: int, device: Device) -> Routing:
    """Sorts `[T, k]` slots stably. Those that name none of the `count` experts come last."""
    if device.kernels and can_sort(experts.size, count, device.kernels):
        return Routing(**call_sort(experts, count, device.kernels))
    is_ours = (experts >= 0) & (experts < count)
    keys = jnp.where(is_ours, experts, count).ravel()
    index = lax.iota(np.int32, keys.size)
    _, slots = lax.sort((keys, index), num_keys=1, is_stable=True)
    _, rows = lax.sort((slots, index), num_keys=1)
    sizes = (keys == lax.iota(np.int32, count)[:, None]).sum(1, dtype=np.int32)
    tokens = slots // jnp.asarray(experts.shape[1], np.int32)
    return Routing(sizes, slots, tokens, jnp.where(is_ours, rows.reshape(experts.shape), -1))


def gathered(x: Operand, routing: Routing) -> Operand:
    """Each row's token of a K-major `[T, D]`, which may be quantized with scales for each token.

    It is a ragged product's tokens; or, as `.T`, either side of a weight gradient. The caller may
    give it a format, and so make it pending. The kernel that reads it does the gathering.
    """
    return x.replace(picks=Picks(routing.tokens))


def copied(x: jax.Array, routing: Routing, options: Options) -> Operand:
    """The same as a copy, whose dead rows hold anything."""
    return Operand(call_spread(x, routing.rows, options))


def combine(
    y: jax.Array, routing: Routing, weights: jax.Array | None, dtype: np.dtype
) -> jax.Array:
    """`[T, N]`: each token's sum of its slots' rows of `y`, times any `[T, k]` weights.

    The sum is in f32, from the first slot to the last. A slot that has no row adds nothing,
    whatever its weight and the dead rows hold.
    """
    # XLA makes one pass of this. Slicing the rows and the weights instead takes a kernel for each.
    terms = jnp.take(y, routing.rows, 0, mode="clip").astype(np.float32)
    if weights is not None:
        terms *= weights[:, :, None].astype(np.float32)
    terms = jnp.where(routing.rows[:, :, None] >= 0, terms, 0)
    zeros = jnp.zeros((terms.shape[0], y.shape[1]), np.float32)
    return sum((terms[:, i] for i in range(terms.shape[1])), zeros).astype(dtype)
