"""One device's tail with no product, as a custom call."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from mircuda_jax._core.steps import instructions
from mircuda_jax._core.tail import Domain, Input, Quantized, Sums, Tail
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
from mircuda_jax._planning.plans import Fields
from mircuda_jax._planning.problems import ceil_div

_MOST_TILES = 6  # as many as a kernel can copy to align them

# A thread's registers, with so many blocks on a multiprocessor.
_REGISTERS = {4: 64, 3: 80, 2: 128, 1: 255}
_SHARED_BYTES = 196 * 1024  # of a multiprocessor's 228 KiB, which leaves some L1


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
    if n % 8:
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
    return "it quantizes too many values" if _registers(tail) > _REGISTERS[1] else None


def _registers(tail: Tail) -> int:
    """About how many a thread needs. It holds 8 x 8 of each value that it quantizes."""
    patches = sum(16 * x.dtype.itemsize for x in tail.outputs if isinstance(x, Quantized))
    columns = sum(x is not None and x.kind == "column" for x in tail.inputs)
    sums = sum(isinstance(x, Sums) for x in tail.outputs)
    working = 48 if instructions(tail.steps) > 64 else 32
    return max(patches + 8 * (columns + sums) + working, 72 if patches else 0)


def variant_for(tail: Tail, dtypes: Sequence[Any], blocks: int | None = None) -> Fields:
    """As many resident blocks as have the registers, and as many rows in flight as fit beside."""
    blocks = blocks or max(x for x, most in _REGISTERS.items() if _registers(tail) <= most)
    pairs = zip(tail.inputs, dtypes, strict=True)
    sizes = [np.dtype(dtype).itemsize for x, dtype in pairs if x and x.kind == "tile"]
    room = _SHARED_BYTES // blocks - 1024 - 512 * (len(dtypes) - len(sizes))
    rows = room // (256 * 8 * sum(sizes) or 1)
    return {"resident_blocks": blocks, "rows_ahead": min(max(rows, 1), 8)}


def _aligned(input: Input | None, x: jax.Array, n: int) -> tuple[Input | None, jax.Array]:
    """XLA cuts out a tile whose rows start between multiples of 8 elements."""
    first = input and input.first_column
    if isinstance(first, int) and (first % 8 or x.shape[-1] % 8):
        return Input("tile"), x[..., first : first + n]
    return input, x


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
        variant: for benchmarks, replaces `variant_for`. It changes only the speed.
    """
    count, m, n = merged(domain)
    pairs = [_aligned(input, x, n) for input, x in zip(tail.inputs, arrays, strict=True)]
    tail, arrays = tail.replace(inputs=tuple(x for x, _ in pairs)), [x for _, x in pairs]
    slots = tail_slots(tail, domain, arrays, ceil_div(n, 128), ceil_div(m, 128))
    variant = variant or variant_for(tail, [x.dtype for x in arrays])
    is_transposed = any(isinstance(x, Quantized) and x.transposed for x in tail.outputs)
    constants = {**slots.constants, **variant, "aligned_rows": is_transposed and m % 16 == 0}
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
