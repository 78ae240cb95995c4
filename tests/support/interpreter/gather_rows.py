"""The copy of picked rows, after ffi/launch/gather_rows.cc and its kernel."""


def gather_rows(call):
    (source,), (result,) = (call.take(slot, call.word("type")) for slot in ("input", "result"))
    call.require_aligned("input", source)
    picks, live = call.take_picks(len(source)), max(call.take_integer("live_rows"), 0)
    call.require(result.shape == (len(picks), source.shape[1]), "the result does not fit")
    result[:live] = source[picks[:live]]
