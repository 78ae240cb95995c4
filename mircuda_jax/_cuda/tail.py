"""A tail as a kernel's description has it; see ffi/runtime/description.h."""

from collections.abc import Sequence
from typing import Any

from mircuda_jax._core.operands import Format
from mircuda_jax._core.tail import Output, Store, Sums, Tail
from mircuda_jax._cuda.problems import TYPES
from mircuda_jax._planning.plans import Fields

MOST_INPUTS, MOST_OUTPUTS = 12, 8  # see ffi/kernels/tail.h

_EXTENTS: dict[Any, str] = {(1, 128): "line", (128, 128): "square"}


def extent_of(format: Format | None) -> str | None:
    """The kernels' name for a copy's block, or `None` if a tile does not hold whole ones."""
    return _EXTENTS.get((format.rows, format.depth)) if format else "no_copy"


def tail_constants(tail: Tail, arrays: Sequence[Any]) -> Fields:
    """`arrays` has one for each input, of which only the type is read."""
    pairs = zip(tail.inputs, arrays, strict=True)
    lists = {
        "inputs": [f"{x.kind}.{TYPES[array.dtype]}" if x else "absent" for x, array in pairs],
        "steps": list(map(str, tail.steps)),
        "outputs": list(map(_output, tail.outputs)),
    }
    return {"rough": tail.rough, **{name: ",".join(x) or "none" for name, x in lists.items()}}


def _output(output: Output) -> str:
    if isinstance(output, Store):
        return f"store.{output.value}.{TYPES[output.dtype]}"
    if isinstance(output, Sums):
        return f"{output.per}_sums.{output.value}.f32"
    format = output.straight or output.transposed
    assert format is not None
    types = f"{TYPES[output.dtype]}.{TYPES[format.storage]}"
    extents = f"{extent_of(output.straight)}.{extent_of(output.transposed)}"
    return f"quantized.{output.value}.{types}.{extents}.{int(format.power_of_two)}"
