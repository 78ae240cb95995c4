"""The sort of a mixture of experts' slots, after ffi/launch/sort_slots.cc and its kernel."""

import numpy as np

from support.interpreter.calls import ceil_div


def sort_slots(call):
    count, per_block = call.number("count"), call.number("per_block")
    call.require(0 < count < 2 ** call.number("key_bits"), "the keys cannot hold the experts")
    call.require(per_block > 0 and per_block % 256 == 0, "a block takes a multiple of 256 slots")
    (experts,) = call.take("experts", "s32")
    keys = np.minimum(experts.view(np.uint32), count).ravel()
    blocks = np.split(keys, np.arange(1, ceil_div(len(keys), per_block)) * per_block)
    counts = np.stack([np.bincount(block, minlength=count + 1) for block in blocks])

    def fill(slot, values):
        array = call.take(slot, "s32")
        call.require(array.shape == (1, 1, *values.shape)[-3:], f"'{slot}' does not fit")
        array[...] = values

    if call.number("counts"):
        return fill("block_counts", counts)
    if len(blocks) > 1:
        given = call.take("block_counts", "s32")
        call.require(np.array_equal(given, counts[None]), "these are not the blocks' counts")
    order = np.argsort(keys, kind="stable")
    fill("sizes", counts.sum(0)[:count])
    fill("slots", order)
    fill("tokens", order // experts.shape[1])
    return fill("rows", np.where(keys < count, np.argsort(order), -1).reshape(experts.shape))
