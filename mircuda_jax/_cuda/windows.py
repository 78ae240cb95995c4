"""Experts' weights that are parts of a larger array, which the ragged kernel reads in place.

A tensor map takes any run of columns, and any evenly spaced lines. It cannot skip columns, so a
gated layer's weights that are alternate columns are loaded together and parted in registers.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from mircuda_jax._planning.plans import Fields
from mircuda_jax._planning.problems import ALIGNMENT


class Window(NamedTuple):
    """For a weight whose values, as they lie, are `whole[:, lines, columns]`.

    With a `parity`, they are only the even or the odd ones of those columns.
    """

    whole: Any
    lines: range
    columns: range
    parity: int | None = None

    @property
    def is_aligned(self) -> bool:
        starts = self.columns.start, self.whole.shape[-1]
        return all(start * self.whole.dtype.itemsize % ALIGNMENT == 0 for start in starts)


def window_slots(
    windows: Sequence[Window], operands: Mapping[str, jax.Array]
) -> tuple[Fields, dict[str, jax.Array]]:
    """The settings, and a call's `operands` with the wholes in the place of its weights."""
    settings: dict[str, int] = {"windowed": True}
    slots = dict(operands)
    for name, x in zip(("b", "up"), windows, strict=False):
        del slots[name]
        if name == "b" or x.parity is None:
            slots[name] = x.whole
            lines = {"first_line": x.lines.start, "line_step": x.lines.step, "lines": len(x.lines)}
            columns = {"first_column": x.columns.start, "length": len(x.columns)}
            settings |= {f"{name}_{key}": value for key, value in (lines | columns).items()}
    return settings, slots
