"""One device's quantization of a merged operand, as a custom call where a kernel can do it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mircuda_jax._core.groups import PADDING
from mircuda_jax._core.operands import Format, Operand, covers
from mircuda_jax._core.quantization import Copies, Quantization
from mircuda_jax._cuda.problems import LONGEST_AXIS, TYPES
from mircuda_jax._cuda.runtime import call_kernel
from mircuda_jax._options import Options
from mircuda_jax._planning.plans import Fields
from mircuda_jax._planning.problems import ceil_div
from mircuda_jax._xla.blocks import block_maxima
from mircuda_jax._xla.quantizer import quantize_in_xla, row_maxima, unit_maxima

_COPIES = "straight", "transposed"


def quantize_on_cuda(
    request: Quantization,
    options: Options,
    sizes: jax.Array | None = None,
    releases_early: bool = False,
) -> Copies:
    """The copies, from one read.

    Args:
        sizes: for a stack of experts. Those that have no rows may be left unread and unwritten.
        releases_early: lets the next kernel start before this one ends. Only our kernels may read
            the copies then: XLA's may load their operands before they wait.
    """
    if request.groups is None:
        request = request.replace(operand=request.operand.gathered())
    if request.groups is None and not request.operand.k_major:
        return quantize_on_cuda(request.T, options, sizes, releases_early)[::-1]
    extents = _extents(request) if _fits_the_kernel(request, options) else None
    if extents is None:
        return quantize_in_xla(request)

    x, groups = request.operand.laid(True).values, request.groups
    x = x if TYPES.get(x.dtype) in ("bf16", "f16") else x.astype(np.float32)
    operands, picks = {"input": x}, request.operand.picks
    results: dict[str, jax.ShapeDtypeStruct] = {}
    for i, (name, copy) in enumerate(zip(_COPIES, request.copy_types(), strict=True)):
        if copy:
            results |= {name: copy.values, f"{name}_scales": copy.scales}
        if extents[name] == "given":
            operands[f"{name}_maxima"] = _maxima(
                request, Operand(x, picks=picks).gathered().values, i
            )
    if sizes is not None:
        operands["sizes"] = sizes
    constants: dict[str, Any] = {**_constants(request, x), **extents}
    if picks:
        operands["picks"] = picks.indices
    if groups is not None:
        constants["gathered"] = bool(picks)
        tiles = groups.tiles()
        operands["tiles"] = jnp.stack([tiles.begin, tiles.end], axis=1)
    settings = {
        "max_sms": 0,
        "dependent_launch": options.dependent_launch,
        "releases_early": releases_early and options.dependent_launch,
        "scales_k_major": request.scales_k_major,
    }
    family = "quantize_groups" if groups else "quantize"
    written = call_kernel(family, constants, settings, operands, results)
    return request.copies_from([written[name] for name in results])


def _constants(request: Quantization, x: jax.Array) -> Fields:
    format = request.straight or request.transposed
    assert format is not None
    return {
        "input": TYPES[x.dtype],
        "storage": TYPES[format.storage],
        "power_of_two": format.power_of_two,
        "aligned_rows": bool(request.groups) or not request.transposed or x.shape[-2] % 16 == 0,
        "aligned_columns": x.shape[-1] % 8 == 0,
    }


def _fits_the_kernel(request: Quantization, options: Options) -> bool:
    x, groups = request.operand, request.groups
    rows = groups.padded_rows if groups else x.rows
    sizes = math.prod(x.batch), rows, x.depth, groups.count if groups else 1
    if not all(isinstance(size, int) and 0 < size <= LONGEST_AXIS for size in sizes):
        return False
    blocks = sizes[0] * ceil_div(rows, 128) * ceil_div(x.depth, 128)
    return blocks <= LONGEST_AXIS and options.target().is_hopper


def _extents(request: Quantization) -> dict[str, str] | None:
    """The kernel's name for each copy's block, or `None` if it cannot make both."""
    names: dict[str, Any] = {}
    for name, (x, format), maxima in zip(_COPIES, request.sides, request.maxima, strict=True):
        if format is None:
            names[name] = "no_copy"
        elif request.groups:
            names[name] = _grouped_extent(x, format, name)
        else:
            names[name] = _extent(x, format, maxima)
    return None if None in names.values() else names


def _extent(x: Operand, format: Format, maxima: jax.Array | None) -> str | None:
    """A block within the kernel's tile is a `line` or a `square`. A larger one is `given`."""

    def is_128(block: int | None, size: int) -> bool:
        return block == 128 or (covers(128, size) and covers(block, size))

    if is_128(format.depth, x.depth) and maxima is None:
        if format.rows == 1:
            return "line"
        if is_128(format.rows, x.rows):
            return "square"
    is_line_or_matrix = format.rows == 1 or covers(format.rows, x.rows)
    return "given" if is_line_or_matrix and covers(format.depth, x.depth) else None


def _grouped_extent(x: Operand, format: Format, copy: str) -> str | None:
    if format.depth == 128 and format.rows in (1, 128):
        return "line" if format.rows == 1 else "square"
    if copy == "straight":
        return "given" if covers(format.depth, x.depth) else None
    spans_tiles = format.rows in (1, None) and (format.depth or PADDING) % PADDING == 0
    return "given" if spans_tiles else None


def _maxima(request: Quantization, x: jax.Array, copy: int) -> jax.Array:
    """XLA finds those of large blocks first, which is a second read of `x`."""
    (side, format), known, groups = request.sides[copy], request.maxima[copy], request.groups
    assert format is not None
    if groups is None:
        return block_maxima(x, side.replace(format=format).block) if known is None else known
    if copy == 0:
        return row_maxima(x, groups, format)
    return unit_maxima(x, groups, format.depth, format.rows)
