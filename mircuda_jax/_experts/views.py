"""Matrices that are views of other arrays, which XLA would copy before a custom call."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from mircuda_jax._core.operands import STATIC, Operand
from mircuda_jax._cuda.windows import Window
from mircuda_jax._experts.layer import MATRICES, Layer
from mircuda_jax._jax.producers import View, lies_swapped


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Joined:
    """The matrix whose halves, or whose `alternate` outputs, are the gate and the up matrix."""

    whole: Operand
    alternate: bool = dataclasses.field(metadata=STATIC)
    gate_first: bool = dataclasses.field(metadata=STATIC)

    def split(self, y: jax.Array) -> list[jax.Array]:
        """A product with the whole, as those with the gate and the up matrix."""
        parts = [y[:, 0::2], y[:, 1::2]] if self.alternate else jnp.split(y, 2, 1)
        return parts if self.gate_first else parts[::-1]

    def has_parts(self, whole: Operand) -> bool:
        """Whether the whole, or its copy, can be taken apart again."""
        return not whole.is_packed and _has_whole_blocks(whole, whole.rows // 2, self.alternate)

    def parts(self, whole: Operand) -> tuple[list[Operand], list[Window]]:
        """The gate and the up matrix of the whole or of its copy, and where their values lie."""

        def part(x: jax.Array, k_major: bool, which: int) -> jax.Array:
            axis = 1 if k_major else 2
            if x.shape[axis] == 1:  # a scale that covers both
                return x
            kept = self._indices(x.shape[axis])[which]
            return lax.slice_in_dim(x, kept.start, kept.stop, kept.step, axis)

        def matrix(which: int) -> Operand:
            scales = part(whole.scales, whole.scales_k_major, which) if whole.is_quantized else None
            return whole.replace(values=part(whole.values, whole.k_major, which), scales=scales)

        def window(kept: range) -> Window:
            if whole.k_major:
                return Window(whole.values, kept, range(whole.depth))
            if self.alternate:
                return Window(whole.values, range(whole.depth), range(whole.rows), kept.start)
            return Window(whole.values, range(whole.depth), kept)

        return [matrix(0), matrix(1)], list(map(window, self._indices(whole.rows)))

    def _indices(self, size: int) -> list[range]:
        """The gate's and the up matrix's, among so many."""
        halves = [range(size // 2), range(size // 2, size)]
        parts = [range(0, size, 2), range(1, size, 2)] if self.alternate else halves
        return parts if self.gate_first else parts[::-1]

    def join(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        both = jnp.stack([gate, up] if self.gate_first else [up, gate], 2 if self.alternate else 1)
        return both.reshape(gate.shape[0], 2 * gate.shape[1])


class Views(NamedTuple):
    """How a layer's matrices lie in memory.

    Attributes:
        flipped: the matrices that are transposes.
        parts: if the gate and the up matrix are parts of one, `alternate` and `gate_first`.
        layouts: then, for each array of that one, the shape and permutation of its views.
    """

    flipped: tuple[str, ...] = ()
    parts: tuple[bool, bool] | None = None
    layouts: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...] = ()

    def in_memory(self, layer: Layer) -> Layer:
        """Matrices, or their gradients, transposed as in memory; or back again."""
        present = {name: x for name in self.flipped if (x := layer.matrix(name))}
        return layer._replace(**{name: x.laid(not x.k_major) for name, x in present.items()})

    def joined(self, layer: Layer, wholes: Sequence[jax.Array]) -> Joined | None:
        if self.parts is None:
            return None
        pairs = zip(wholes, self.layouts, strict=True)
        leaves = [x.reshape(shape).transpose(permutation) for x, (shape, permutation) in pairs]
        whole = jax.tree.unflatten(jax.tree.structure(layer.up), leaves)
        return Joined(self.in_memory(Layer(up=whole)).up, *self.parts)


def find_views(types: Layer, values: Layer, view_of: Callable[[Any], View]) -> tuple[Views, Any]:
    """For arrays as a program has them. Also gives the arrays that `Views.joined` takes."""

    def is_flipped(name: str) -> bool:
        x, view = types.matrix(name), view_of(values.matrix(name).values)
        return not x.is_packed and lies_swapped(x.values.shape, view.order, (1, 1))

    flipped = tuple(name for name in MATRICES if types.matrix(name) and is_flipped(name))
    structure: Any = jax.tree.structure(types.up)
    if structure != jax.tree.structure(types.gate):
        return Views(flipped), []
    gates, ups = ([*map(view_of, jax.tree.leaves(x))] for x in (values.gate, values.up))
    parts, cut = _parts(gates[0], ups[0]), ups[0].cut
    is_of_outputs = cut is not None and cut.axis == (1 if types.up.k_major else 2)
    if not (parts and is_of_outputs and _has_whole_blocks(types.up, types.up.rows, parts[0])):
        return Views(flipped), []
    # Scales are cut as the values are, unless each covers all of the outputs.
    for gate, up in zip(gates, ups, strict=True):
        if _parts(gate, up) != parts and (gate != up or up.cut):
            return Views(flipped), []
    layouts = tuple((x.shape, x.permutation) for x in ups)
    return Views(flipped, parts, layouts), [x.base for x in ups]


def _has_whole_blocks(matrix: Operand, rows: int, alternate: bool) -> bool:
    """Whether two parts of so many `rows` cut none of a matrix's blocks."""
    block = matrix.format.rows if matrix.format else None
    return block is None or block == 1 or not (alternate or rows % block)


def _parts(gate: View, up: View) -> tuple[bool, bool] | None:
    """`alternate` and `gate_first`, if two views are all of one array between them."""
    if gate._replace(cut=None) != up._replace(cut=None) or not (gate.cut and up.cut):
        return None
    size, cuts = up.cut.size, {gate.cut.indices, up.cut.indices}
    if gate.cut.axis != up.cut.axis or size % 2:
        return None
    gate_first = gate.cut.indices.start == 0
    if cuts == {range(size // 2), range(size // 2, size)}:
        return False, gate_first
    return (True, gate_first) if cuts == {range(0, size, 2), range(1, size, 2)} else None
