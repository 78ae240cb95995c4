"""Reads compressed-tensors' layouts. `scales.py` reads those that are only values times scales."""

from collections.abc import Callable

import numpy as np

from mircuda_jax._checkpoints.bits import unpack
from mircuda_jax._checkpoints.config import UNPACKED_FORMATS
from mircuda_jax._checkpoints.packed import E8M0, FLOATS, STACK, WORDS, PackedWeight, Parts
from mircuda_jax._checkpoints.safetensors import Tensor
from mircuda_jax._checkpoints.schemes import Scheme
from mircuda_jax._core.operands import block_count
from mircuda_jax._recipes import E2M1, E4M3, INT4, INT8

Shape = tuple[int, ...]


def read_packed(scheme: Scheme, parts: Parts) -> PackedWeight:
    """`weight_packed`: words of offset integers, or bytes of e2m1."""
    codes = parts.take_codes("_packed", [np.uint8] if scheme.storage == E2M1 else WORDS, STACK)
    if scheme.storage == E2M1 and scheme.format not in ("pack-quantized", *UNPACKED_FORMATS):
        return _floats(scheme, parts, _shape(parts, codes, 2))
    if scheme.storage not in (INT4, INT8) or scheme.format not in ("pack-quantized", None):
        parts.contradict(f"its group has {scheme}")
    bits = 4 if scheme.storage == INT4 else 8
    shape = _shape(parts, codes, 32 // bits)
    return _integers(scheme, parts, shape, lambda x, some: unpack(x[some], bits)[:, : shape[-1]])


def is_unpacked(scheme: Scheme) -> bool:
    """Whether an int8 `weight` of this scheme is for `read_unpacked`."""
    is_asymmetric = scheme.is_symmetric is False and scheme.format in (*UNPACKED_FORMATS, None)
    return scheme.storage == INT4 or (scheme.storage == INT8 and is_asymmetric)


def read_unpacked(scheme: Scheme, parts: Parts) -> PackedWeight:
    """`weight`: signed integers, one to a byte, that have four bits or else zero points."""
    codes = parts.take_codes("", [INT8], STACK)

    def offset(values: np.ndarray, some: slice) -> np.ndarray:
        return _offset(values[some], 4 if scheme.storage == INT4 else 8, codes, parts)

    return _integers(scheme, parts, codes.shape, offset)


def _offset(signed: np.ndarray, bits: int, tensor: Tensor, parts: Parts) -> np.ndarray:
    codes = signed.view(np.uint8) + np.uint8(1 << bits - 1)
    if np.any(codes >> bits):
        parts.contradict(f"it has values that do not fit in {bits} bits", tensor)
    return codes


def _shape(parts: Parts, codes: Tensor, per_word: int) -> Shape:
    *lead, words = codes.shape
    if not parts.has("_shape"):
        return (*lead, words * per_word)
    shape = tuple(parts.take("_shape", (np.int64, np.int32), (len(codes.shape),)).read().tolist())
    if (*shape[:-1], block_count(shape[-1], per_word)) != codes.shape:
        parts.contradict(f"it holds {shape}, and {codes.name!r} has the shape {codes.shape}")
    return shape


def _floats(scheme: Scheme, parts: Parts, shape: Shape) -> PackedWeight:
    is_mx = scheme.format == "mxfp4-pack-quantized" if scheme.format else scheme.block == (1, 32)
    block = scheme.block or (1, 32 if is_mx else 16)
    scales = _take_by_blocks(parts, "_scale", E8M0 if is_mx else [E4M3], shape, block)
    return parts.weight(
        shape,
        E2M1,
        block,
        unpack=lambda data, some: unpack(data[some])[:, : shape[-1]],
        scales=(lambda: scales().view(np.uint8)) if is_mx else scales,
        tensor_scale=None if is_mx else parts.take_tensor_scale("_global_scale", shape[:-2], -1),
        power_of_two_scales=is_mx,
    )


def _integers(
    scheme: Scheme, parts: Parts, shape: Shape, codes: Callable[[np.ndarray, slice], np.ndarray]
) -> PackedWeight:
    block, storage = scheme.block or (None, None), INT4 if scheme.storage == INT4 else INT8
    scales = _take_by_blocks(parts, "_scale", FLOATS, shape, block)
    order = None
    # Groups that were never set are all -1.
    is_unset = parts.has("_g_idx") and (parts.take("_g_idx", (np.int32, np.int64)).read() < 0).all()
    if (scheme.has_order or parts.has("_g_idx")) and not is_unset:
        order = parts.take_order("_g_idx", shape[-1], block[1])
    return parts.weight(
        shape,
        storage,
        block,
        unpack=codes,
        scales=scales,
        zero_points=_take_zero_points(scheme, parts, shape),
        order=order,
        **scheme.activations(storage),
    )


def _take_zero_points(
    scheme: Scheme, parts: Parts, shape: Shape
) -> Callable[[], np.ndarray] | None:
    if scheme.is_symmetric is not False and not parts.has("_zero_point"):
        return None
    bits, block = 4 if scheme.storage == INT4 else 8, scheme.block or (None, None)
    tensor = parts.take("_zero_point", (*WORDS, INT8))
    if tensor.dtype == INT8:  # as older files have them, and those with no groups
        signed = _take_by_blocks(parts, "_zero_point", [INT8], shape, block)

        def read() -> np.ndarray:
            return _offset(signed(), bits, tensor, parts)
    else:
        *stack, rows, groups = _counts(shape, block)
        parts.take("_zero_point", WORDS, (*stack, block_count(rows, 32 // bits), groups))

        def read() -> np.ndarray:
            return unpack(tensor.read().mT, bits)[..., :rows].mT

    if scheme.is_symmetric and (read() != 1 << bits - 1).any():
        parts.contradict("symmetric is true, but it has zero points that are not zero")
    return None if scheme.is_symmetric else read


def _counts(shape: Shape, block: tuple[int | None, ...]) -> Shape:
    return (*shape[:-2], *map(block_count, shape[-2:], block))


def _take_by_blocks(
    parts: Parts, suffix: str, dtypes: tuple | list, shape: Shape, block: tuple[int | None, ...]
) -> Callable[[], np.ndarray]:
    """A tensor with a value for each block. Files leave out trailing axes of one."""
    counts = _counts(shape, block)
    shapes = [counts[:rank] for rank in range(len(counts), -1, -1) if set(counts[rank:]) <= {1}]
    tensor = parts.take(suffix, dtypes, *shapes)
    return lambda: tensor.read().reshape(counts)
