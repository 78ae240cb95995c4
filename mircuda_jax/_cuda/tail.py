"""A tail as a kernel's description and slots have it; see ffi/runtime/description.h."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from mircuda_jax._core.operands import Format
from mircuda_jax._core.tail import Domain, Input, Output, Quantized, Store, Sums, Tail
from mircuda_jax._cuda.problems import TYPES
from mircuda_jax._jax.lowering import safe_to_update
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


class TailSlots(NamedTuple):
    """What a tail adds to the arguments of `call_kernel`."""

    constants: Fields
    settings: Fields
    operands: dict[str, jax.Array]
    results: dict[str, jax.ShapeDtypeStruct]
    reused: dict[str, str]


def merged(domain: Domain) -> tuple[int, int, int]:
    """The batch, M and N."""
    return math.prod(domain.batch), math.prod(domain.rows), math.prod(domain.columns)


def tail_slots(
    tail: Tail, domain: Domain, arrays: Sequence[Any], row_parts: int, column_parts: int
) -> TailSlots:
    """For a kernel that writes so many partial sums for each row and for each column."""
    count, m, n = merged(domain)
    settings: dict[str, Any] = {}
    operands, results, reused = {}, {}, {}
    for i, (input, array) in enumerate(zip(tail.inputs, arrays, strict=True)):
        if input is not None:
            operands[f"input{i}"] = _as_matrices(input, array, domain)
            if input.first_column is not None:
                settings[f"input{i}_first_column"] = input.first_column
    for i, output in enumerate(tail.outputs):
        name = f"output{i}"
        if isinstance(output, Store):
            results[name] = jax.ShapeDtypeStruct((count, m, n), output.dtype)
            old = operands.get(f"input{output.overwrites}")
            if old is not None and (old.shape, old.dtype) == ((count, m, n), output.dtype):
                reused[f"input{output.overwrites}"] = name
        elif isinstance(output, Sums):
            shape = (row_parts, m) if output.per == "row" else (column_parts, n)
            results[name] = jax.ShapeDtypeStruct((count, *shape), np.float32)
        else:
            settings[f"{name}_scales_k_major"] = output.scales_k_major
            types = Domain((count,), (m,), (n,)).types_of(output)
            results |= zip(_slots_of(name, output), types, strict=True)
    return TailSlots(tail_constants(tail, arrays), settings, operands, results, reused)


def tail_results(
    tail: Tail,
    domain: Domain,
    written: Mapping[str, jax.Array],
    guard: Callable[[Any], Any] = safe_to_update,
) -> list[jax.Array]:
    """Those of `Tail.result_types`, from what the kernel wrote."""
    results = [
        written[slot].sum(1) if isinstance(output, Sums) else guard(written[slot])
        for i, output in enumerate(tail.outputs)
        for slot in _slots_of(f"output{i}", output)
    ]
    return [y.reshape(x.shape) for y, x in zip(results, tail.result_types(domain), strict=True)]


def _as_matrices(input: Input, x: jax.Array, domain: Domain) -> jax.Array:
    count, m, n = merged(domain)
    if input.kind == "tile":
        return x.reshape(count, m, -1)
    return x.reshape(-1, 1, {"row": m, "column": n, "scalar": 1}[input.kind])


def _slots_of(name: str, output: Output) -> list[str]:
    if not isinstance(output, Quantized):
        return [name]
    copies = {"straight": output.straight, "transposed": output.transposed}
    return [f"{name}_{x}{end}" for x, format in copies.items() if format for end in ("", "_scales")]
