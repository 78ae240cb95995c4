"""Products side by side, after ffi/launch/side_by_side.cc."""

from support.interpreter.packed import packed
from support.interpreter.products import few_rows


def side_by_side(call):
    count = call.number("products")
    call.require(1 <= count <= 4, "one launch takes up to 4 products")
    is_packed = call.family == "packed_side_by_side"
    family = "packed_few_rows" if is_packed else "few_rows"
    for i in range(count):
        own = call.part(family, f"p{i}_", shared=("a", "a_scales"))
        (packed if is_packed else few_rows)(own)
        own.require_all_taken()
    call.take("a", call.word("a"))
    if call.has("a_scales"):
        call.take("a_scales", "f32")
