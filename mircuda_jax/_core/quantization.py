"""The one description of a quantization, which its primitive and both its backends read."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np

from mircuda_jax._core.groups import PADDING, Groups
from mircuda_jax._core.operands import STATIC, Format, Operand, block_counts

# The straight and the transposed copy: each an `Operand`, or `None` if it was not asked for.
Copies = tuple[Any, Any]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantization:
    """Asks for K-major copies of an operand in `straight`, and of its transpose in `transposed`.

    The two formats have the same storage and rounding, and both copies come from one read.

    Attributes:
        groups: divide the rows. Each is quantized as it would be alone, and is padded in the
            transposed copy. Rows that no group has may be left unwritten.
        scales_k_major: scales that are not are a little faster to write and to read.
        maxima: for each copy whose blocks reach onto other devices, their largest magnitudes,
            lying as the operand does.
    """

    operand: Operand
    straight: Format | None = dataclasses.field(metadata=STATIC)
    transposed: Format | None = dataclasses.field(default=None, metadata=STATIC)
    groups: Groups | None = None
    scales_k_major: bool = dataclasses.field(default=False, metadata=STATIC)
    maxima: tuple[Any, Any] = (None, None)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def T(self) -> Self:
        """Asks for the same copies in the other order. There must be no groups."""
        formats = {"straight": self.transposed, "transposed": self.straight}
        return self.replace(operand=self.operand.T, maxima=self.maxima[::-1], **formats)

    @property
    def sides(self) -> tuple[tuple[Operand, Format | None], ...]:
        """For each copy, what it is a copy of, and in which format."""
        return (self.operand, self.straight), (self.operand.T, self.transposed)

    def copy_types(self) -> Copies:
        """The copies, holding shapes and types."""
        x, straight, transposed = self.operand, self.straight, self.transposed
        tokens = x.row_shape
        if self.groups is not None:
            # A block of tokens starts with its group, so each row has a scale. In the transposed
            # copy, a long block repeats its scale in each tile.
            straight = straight and dataclasses.replace(straight, rows=1)
            transposed = transposed and padded_format(transposed)
            tokens = (self.groups.padded_rows,)
        return (
            straight and self._copy_type(straight, x.row_shape, x.depth_shape, False),
            transposed and self._copy_type(transposed, x.depth_shape, tokens, bool(self.groups)),
        )

    def _copy_type(self, format: Format, rows: Any, depth: Any, is_padded: bool) -> Operand:
        counts = [block_counts(rows, format.rows), block_counts(depth, format.depth)]
        first, second = counts if self.scales_k_major else counts[::-1]
        values = jax.ShapeDtypeStruct((*self.operand.batch, *rows, *depth), format.storage)
        scales = jax.ShapeDtypeStruct((*self.operand.batch, *first, *second), np.float32)
        layout = True, self.scales_k_major, is_padded, len(rows), len(depth)
        return Operand(values, scales, format, *layout)

    def copies_from(self, arrays: Any) -> Copies:
        """The copies, from their values and scales in turn."""
        return jax.tree.unflatten(jax.tree.structure(self.copy_types()), arrays)


def unit_of(tokens: int | None) -> int:
    """The longest run of padded tokens that lies in one block of so many `tokens`."""
    return math.gcd(tokens or PADDING, PADDING)


def padded_format(format: Format) -> Format:
    return dataclasses.replace(format, depth=unit_of(format.depth))


def quantized(
    x: Operand,
    quantize: Callable[[Quantization], Copies],
    groups: Groups | None = None,
    groups_divide_depth: bool = False,
) -> Operand:
    """The operand, quantized if it is pending."""
    if not x.is_pending:
        return x
    if x.picks and not groups_divide_depth and x.format and x.format.rows == 1:
        once = quantize(Quantization(x.replace(picks=None), x.format))[0]
        return once.replace(picks=x.picks)
    if groups_divide_depth:
        return quantize(Quantization(x.T, None, x.format, groups))[1]
    return quantize(Quantization(x, x.format, None, groups))[0]
