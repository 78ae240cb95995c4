"""One device's tail with no product, as a custom call."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from mircuda_jax._core.tail import Domain, Quantized, Tail
from mircuda_jax._cuda.problems import LONGEST_AXIS, TYPES
from mircuda_jax._cuda.runtime import call_kernel
from mircuda_jax._cuda.tail import (
    MOST_INPUTS,
    MOST_OUTPUTS,
    extent_of,
    merged,
    tail_results,
    tail_slots,
)
from mircuda_jax._options import Options
from mircuda_jax._planning.plans import Fields, ceil_div

_MOST_TILES = 6  # as many as a kernel can copy to align them


def why_no_kernel(
    tail: Tail, domain: Domain, dtypes: Sequence[Any], options: Options
) -> str | None:
    """`dtypes` has one for each input."""
    if not options.target().is_hopper:
        return "the pointwise kernel needs a Hopper GPU"
    count, m, n = sizes = merged(domain)
    if not all(isinstance(size, int) and 0 < size <= LONGEST_AXIS for size in sizes):
        return "an axis is empty, symbolic or too long"
    if count * ceil_div(m, 128) * ceil_div(n, 128) > LONGEST_AXIS:
        return "the array is too large"
    tiles = [x for x in tail.inputs if x and x.kind == "tile"]
    if n % 8 or any((x.first_column or 0) % 8 for x in tiles):
        return "rows are not a multiple of 8 elements long"
    if len(tail.inputs) > MOST_INPUTS or len(tiles) > _MOST_TILES:
        return "it reads too many arrays"
    if not 0 < len(tail.outputs) <= MOST_OUTPUTS:
        return "it writes too many arrays, or none"
    for dtype in *dtypes, *(getattr(x, "dtype", np.float32) for x in tail.outputs):
        if TYPES.get(np.dtype(dtype)) not in ("bf16", "f16", "f32"):
            return f"it has an array of {np.dtype(dtype)}"
    quantized = [x for x in tail.outputs if isinstance(x, Quantized)]
    if not all(extent_of(x.straight) and extent_of(x.transposed) for x in quantized):
        return "its blocks are neither 1 x 128 nor 128 x 128"
    return None


def call_pointwise(
    tail: Tail,
    domain: Domain,
    arrays: Sequence[jax.Array],
    options: Options,
    releases_early: bool = False,
    variant: Fields | None = None,
) -> list[jax.Array]:
    """The tail's results.

    Args:
        releases_early: lets the next kernel start before this one ends. Only our kernels may read
            the results then.
        variant: replaces constants that change only the speed.
    """
    count, m, n = merged(domain)
    slots = tail_slots(tail, domain, arrays, ceil_div(n, 128), ceil_div(m, 128))
    speed = {"resident_blocks": 2, "rows_ahead": 4, **(variant or {})}
    constants = {**slots.constants, **speed, "aligned_rows": m % 16 == 0}
    settings = {
        **slots.settings,
        "count": count,
        "rows": m,
        "columns": n,
        "max_sms": 0,
        "dependent_launch": options.dependent_launch,
        "releases_early": releases_early and options.dependent_launch,
    }
    buffers = slots.operands, slots.results, slots.reused
    return tail_results(tail, domain, call_kernel("pointwise", constants, settings, *buffers))
