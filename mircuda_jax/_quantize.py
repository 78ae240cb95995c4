"""Making quantized arrays."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from mircuda_jax import _options
from mircuda_jax._core.operands import Format, Operand
from mircuda_jax._core.quantization import Quantization
from mircuda_jax._jax.avals import shapes_of, spec_entries, with_auto_axes, without_mesh
from mircuda_jax._jax.lowering import safe_to_update
from mircuda_jax._jax.versions import INLINE_EARLY
from mircuda_jax._packed_array import PackedArray, from_codes, leaf_specs
from mircuda_jax._primitives import quantizer
from mircuda_jax._quantized_array import QuantizedArray, fit_block, with_recipe
from mircuda_jax._recipes import E4M3, Block, Recipe, RecipeLike, as_recipe, as_storage
from mircuda_jax._xla.blocks import quantize_blocks
from mircuda_jax._xla.four_bits import round_to_codes


def quantize(
    x: ArrayLike,
    block: Sequence[int | None] = (1, 128),
    *,
    storage: DTypeLike = E4M3,
    power_of_two_scales: bool = False,
) -> QuantizedArray:
    """Quantizes `x` with a scale of `amax / 448` (for e4m3) in each block.

    No gradient flows through it; to train through quantization, give a product a `recipe`.

    Args:
        x: a floating-point array.
        block: how many values one scale covers along each trailing axis; `None` for all of them.
        storage: e4m3, e5m2 or int8.
        power_of_two_scales: rounds each scale up to a power of two.

    Example:
        >>> q = mx.quantize(x)  # [M, K] -> values [M, K], scales [M, ceil(K / 128)]
    """
    x = _as_floats(x, "quantize")
    block = fit_block(block, x.shape)
    values, scales = _quantize(x, block, as_storage(storage), bool(power_of_two_scales), False)
    return QuantizedArray(values, scales, block, x.dtype)


def quantize_weight(w: ArrayLike, recipe: RecipeLike = "fp8") -> QuantizedArray:
    """Quantizes a `[..., K, N]` weight once, and stores it as the kernels read it.

    Example:
        >>> q = mx.quantize_weight(w)
        >>> y = mx.dot(x, q)  # x is quantized on the fly, by the same recipe
        >>> y = mx.dot(x, mx.quantize_weight(w, "int4"))  # x stays as it is
    """
    chosen = as_recipe(recipe)
    if chosen is None:
        raise ValueError("quantize_weight needs a recipe, not None")
    w = _as_floats(w, "quantize_weight")
    if w.ndim < 2:
        raise ValueError(f"quantize_weight needs a weight of shape [..., K, N], not {w.shape}")
    if chosen.is_packed:
        return quantize_packed(w, chosen, (w.ndim - 2,), tuple(range(w.ndim - 2)))
    block = tuple(chosen.weight_block)
    values, scales = _quantize(w, block, np.dtype(chosen.storage), chosen.power_of_two_scales, True)
    return with_recipe(QuantizedArray(values, scales, block[::-1], w.dtype).mT, chosen)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def quantize_packed(
    w: jax.Array, recipe: Recipe, contracted: tuple[int, ...], stacked: tuple[int, ...] = ()
) -> PackedArray:
    """A 4-bit weight of `w`'s shape, whose groups run through the `contracted` axes, merged.

    The `stacked` axes part matrices, which `scan`, `vmap`, indexing and `ragged_dot` can tell
    apart. The others are the outputs.
    """
    rows = tuple(axis for axis in range(w.ndim) if axis not in (*stacked, *contracted))
    stored, first = (*stacked, *rows, *contracted), w.ndim - len(contracted)

    def run(w: jax.Array) -> PackedArray:
        w = lax.stop_gradient(w).transpose(stored)
        parts = round_to_codes(lax.collapse(w, first), recipe, len(rows))
        how: dict[str, Any] = {"row_axes": len(rows), "depth": w.shape[first:]}
        array = from_codes(*parts, recipe=recipe, dtype=w.dtype, **how)
        return array.transpose(np.argsort(stored).tolist())

    like = jax.typeof(w)
    if not like.sharding.mesh.explicit_axes:
        return run(w)
    with without_mesh():
        types = jax.eval_shape(run, *shapes_of([like]))
    return with_auto_axes(run, like, leaf_specs(types, spec_entries(like), like.sharding.mesh))(w)


def _as_floats(x: ArrayLike, function: str) -> jax.Array:
    if isinstance(x, QuantizedArray):
        raise TypeError(f"{function} got an array that is already quantized")
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{function} needs a floating-point array, not {x.dtype}")
    return x


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4), inline=INLINE_EARLY)
def _quantize(
    x: jax.Array, block: Block, storage: np.dtype, power_of_two: bool, transposed: bool
) -> tuple[jax.Array, jax.Array]:
    """The values and scales of `x`, with their last two axes swapped if `transposed`."""
    x = lax.stop_gradient(x)
    if x.ndim == 0 or any(extent != 1 for extent in block[:-2]):
        return _quantize_in_xla(x, block, storage, power_of_two)
    rows, depth = (1, 1, *block)[-2:]
    format = Format(storage, rows, depth, power_of_two)
    # Rows that are scaled alone need no batch axis to keep them apart.
    row_axes = x.ndim - 1 if format.rows == 1 and not transposed else 1
    source = Operand(x, k_major=not transposed, row_axes=row_axes)
    request = Quantization(source, format.T if transposed else format, scales_k_major=True)
    copy, _ = quantizer.quantize(request, _options.current())
    return safe_to_update((copy.values, copy.scales))


def _quantize_in_xla(
    x: jax.Array, block: Block, storage: np.dtype, power_of_two: bool
) -> tuple[jax.Array, jax.Array]:
    """For blocks that span more axes than a matrix has."""
    like = jax.typeof(x)
    entries = spec_entries(like)
    pairs = zip(entries, (1,) * (x.ndim - len(block)) + block, strict=True)
    specs = jax.P(*entries), jax.P(*(names if extent == 1 else None for names, extent in pairs))

    def run(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        return quantize_blocks(x, block, storage, power_of_two)

    return with_auto_axes(run, like, specs)(x)
