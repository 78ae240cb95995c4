"""Products whose weights are decoded in registers, after ffi/launch/packed.cc and their kernel."""

import numpy as np

from mircuda_jax._core.packing import unpack
from support.interpreter.calls import DTYPES, ceil_div
from support.interpreter.products import (
    finish_with,
    ragged_sums,
    shape_of_result,
    take_groups,
    take_scales,
    take_side,
)
from support.interpreter.tails import entries

_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _by_groups(call, slot, type, weight, depth):
    """One value for each weight, [count, N, K]."""
    array, group = call.take(slot, type), call.number("group") or depth
    count, rows, _ = weight.values.shape
    call.require_aligned(slot, array)
    fits = array.shape[:2] == (count, ceil_div(depth, group)) and array.shape[2] >= rows
    call.require(fits, f"'{slot}' does not have a value for each group of each channel")
    return array[..., :rows].mT.astype(np.float64).repeat(group, -1)[..., :depth]


def _rounded(call, weights):
    """Their further rounding to tf32 is left out."""
    type = call.word("stands_for" if call.word("a") == "f32" else "a")
    return weights.astype(DTYPES[type]).astype(np.float64)


def _decode_nibbles(call, slot, weight, depth):
    is_fp8, scale_type = call.word("a") == "e4m3", call.word("b_scales")
    call.require(weight.depth * 8 == depth, "the tokens and the packed weights differ in depth")
    codes = unpack(np.ascontiguousarray(weight.values), "quads" if is_fp8 else "pairs")
    if call.word("b") == "e2m1":
        call.require(not is_fp8 and not call.number("zero_points"), "e2m1 is decoded to 16 bits")
        levels = _E2M1[codes]
    elif call.number("zero_points"):
        levels = codes - _by_groups(call, f"{slot}_zeros", "u8", weight, depth)
    else:
        levels = codes - 8.0
    scales = _by_groups(call, f"{slot}_scales", scale_type, weight, depth)
    if scale_type == "e8m0":
        scales = np.where(scales == 255, np.nan, 2 ** (scales - 127))
    values = levels * scales
    if not is_fp8 and not (scale_type == "e4m3" and call.word("a") == "f32"):
        values = _rounded(call, values)
    if call.has(f"{slot}_tensor_scales"):
        factors = call.take(f"{slot}_tensor_scales", "f32")
        call.require(factors.shape == (1, 1, len(values)), "one tensor scale for each matrix")
        values = values * factors.reshape(-1, 1, 1)
    weight.values = values


def _decode_bytes(call, slot, weight, depth):
    in_blocks = call.number("group")
    call.require(in_blocks in (0, 128), "8-bit weights have blocks of 128")
    take_scales(
        call, slot, weight, ceil_div(min(depth, weight.depth), 128) if in_blocks else 1, "b"
    )
    if in_blocks:
        values = np.stack([weight.read(i, depth) for i in range(len(weight.values))])
        weight.values, weight.scales = _rounded(call, values), None


def _check(call, shape, depth):
    call.require_fields("band", "head_start", "streams", "resident")
    call.require_fields(*["rounds"] * (call.family in ("packed", "packed_ragged")))
    call.require(call.number("a_k_major"), "the tokens must be K-major")
    call.require(call.number("b_k_major") != (call.word("b") == "f32"), "only codes are K-major")
    stage, group = call.number("depth"), call.number("group")
    call.require(group % stage == 0 or stage % group == 0, "a stage must not cut a group")
    call.require(ceil_div(depth, stage) >= call.number("split"), "each split needs a stage of K")
    size = np.dtype(DTYPES[call.word("result")]).itemsize
    is_aligned = call.number("aligned_result")
    call.require(not is_aligned or shape[2] * size % 16 == 0, "the rows are not aligned")
    kinds = [x[0] for x in entries(call, "outputs")] if call.number("fused") else ["store"]
    call.require(set(kinds) == {"store"}, "a packed kernel only stores")
    if call.number("line_stores"):
        call.require(len(kinds) == 1 and size == 2 and is_aligned, "this cannot be stored in lines")


def packed(call):
    result, shape = shape_of_result(call)
    (batch, m, n), is_ragged = shape, call.family == "packed_ragged"
    a = take_side(call, "a", m, batch)
    if call.word("a") == "e4m3":
        take_scales(call, "a", a, ceil_div(a.depth, 128) if call.number("token_blocks") else 1)
    groups = take_groups(call, m) if is_ragged else None

    def sums_of(slot):
        weight = take_side(call, slot, n, None if is_ragged else batch, like="b")
        has_nibbles = call.word("b") in ("u4", "e2m1")
        _check(call, shape, min(a.depth, weight.depth * (8 if has_nibbles else 1)))
        if call.word("b") != "f32":
            (_decode_nibbles if has_nibbles else _decode_bytes)(call, slot, weight, a.depth)
        if not is_ragged:
            pairs = ((a.matrix(i), weight.matrix(i)) for i in range(batch))
            return np.stack([a.read(i, a.depth) @ weight.read(j, a.depth).T for i, j in pairs])
        fits = batch == 1 and len(weight.values) == len(groups) and weight.index is None
        call.require(fits, "one matrix for each group")
        return ragged_sums(shape, groups, a.read(0, a.depth), lambda i: weight.read(i, a.depth))

    slots = ("b", "up") if call.number("gated") else ("b",)
    finish_with(call, result, shape, list(map(sums_of, slots)), groups)
