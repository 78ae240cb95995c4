"""The copy of each token to its slots' rows, after ffi/launch/spread_rows.cc and its kernel."""

import numpy as np


def spread_rows(call):
    (x,), (result,) = (call.take(slot, call.word("type")) for slot in ("input", "result"))
    (rows,) = call.take("rows", "s32")
    call.require_aligned("input", x)
    call.require(len(rows) == len(x) and result.shape[1] == x.shape[1], "the arrays do not fit")
    tokens, slots = np.nonzero((rows >= 0) & (rows < len(result)))
    result[rows[tokens, slots]] = x[tokens]
