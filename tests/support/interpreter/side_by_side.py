"""Products side by side, after ffi/launch/side_by_side.cc."""

from support.interpreter.products import few_rows


def side_by_side(call):
    count = call.number("products")
    call.require(1 <= count <= 4, "one launch takes up to 4 products")
    for i in range(count):
        own = call.part("few_rows", f"p{i}_", shared=("a", "a_scales"))
        few_rows(own)
        own.require_all_taken()
    call.take("a", call.word("a"))
    if call.has("a_scales"):
        call.take("a_scales", "f32")
