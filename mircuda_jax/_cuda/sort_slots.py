"""One device's stable sort of a mixture of experts' slots, as one custom call or two."""

from typing import Any

import jax
import numpy as np

from mircuda_jax._cuda.problems import LONGEST_AXIS
from mircuda_jax._cuda.runtime import call_kernel
from mircuda_jax._options import Options
from mircuda_jax._planning.problems import ceil_div, round_up

_MOST_EXPERTS = 4095  # whose counts, for each warp, fit shared memory
_IN_ONE_BLOCK = 4096  # up to so many slots, a second launch would cost more than it saves
_LEAST_PER_BLOCK, _MOST_BLOCKS = 1024, 128


def can_sort(slots: Any, count: Any, options: Options) -> bool:
    is_known = isinstance(slots, int) and isinstance(count, int)
    fits = is_known and 0 < slots <= LONGEST_AXIS and 0 < count <= _MOST_EXPERTS
    return fits and options.target().is_hopper


def call_sort(experts: jax.Array, count: int, options: Options) -> dict[str, jax.Array]:
    """Sorts int32 `[tokens, k]` slots into rows. Those of none of the `count` experts go last.

    Gives the experts' `sizes`, the rows' `slots` and `tokens`, and the slots' `rows`, or else -1.
    """
    slots = experts.size
    shared_out = max(_LEAST_PER_BLOCK, ceil_div(slots, _MOST_BLOCKS))
    per_block = round_up(slots if slots <= _IN_ONE_BLOCK else shared_out, 256)
    settings = {"max_sms": 0, "dependent_launch": options.dependent_launch}
    settings |= {"count": count, "per_block": per_block}
    operands = {"experts": experts}

    def launch(counts: bool, **shapes: tuple[int, ...]) -> dict[str, jax.Array]:
        constants = {"counts": counts, "key_bits": max(count.bit_length(), 5)}
        results = {name: jax.ShapeDtypeStruct(shape, np.int32) for name, shape in shapes.items()}
        return call_kernel("sort_slots", constants, settings, operands, results)

    if slots > per_block:
        operands |= launch(True, block_counts=(ceil_div(slots, per_block), count + 1))
    return launch(False, sizes=(count,), slots=(slots,), tokens=(slots,), rows=experts.shape)
