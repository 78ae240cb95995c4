"""What a `QuantizedArray` records beside its leaves, and the guards of their order of axes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mircuda_jax._jax.mapped_axes import maps_one_of_last
from mircuda_jax._recipes import CENTRED, E4M3, Block, Recipe, tag_of

WRONG_AXIS = (
    "this QuantizedArray is stored transposed, and vmap, pmap, scan or shard_map has split or"
    " joined one of its transposed axes, which they see in stored order. Pass its .mT instead, with"
    " axes or specs to match, and take .mT again on the other side; or use mircuda_jax.shard_map."
)


class Static(NamedTuple):
    """What is not an array. It speaks only of trailing axes, so `vmap` and `scan` keep it true."""

    block: Block
    # The size of each axis's partial last block. If it changes, a block has been cut in two.
    remainders: tuple[int, ...]
    # Where each of the last `len(order)` axes is stored, counted from the end.
    order: tuple[int, ...]
    dtype: np.dtype
    # The stored sizes of those axes. If they change, a spec has been applied to the wrong axis.
    reordered_sizes: tuple[int, ...] = ()
    # What `quantize_weight` was given, since the block alone does not tell all of it.
    recipe: Recipe | None = None
    # The leaves' shapes and the values' type when they last were arrays: not compared, nor stored.
    shapes: tuple[tuple[int, ...], ...] = ()
    storage: np.dtype = E4M3

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self[:-2] == other[:-2]

    def __ne__(self, other: object) -> bool:
        return self is not other and not self == other  # `jit` asks on every call

    def __hash__(self) -> int:
        return hash(self[:-2])


def check_mapped_axis(count: int, before: Sequence[tuple[int, ...]], leaves: Sequence[Any]) -> None:
    """Refuses a map along the last `count` stored axes, which equal sizes would hide."""
    if maps_one_of_last(count, before, leaves):
        raise ValueError(WRONG_AXIS)


def name_of_values(static: Static) -> str:
    """Orbax records only names and shapes, so orders that equal sizes confuse get different names.

    Format 1 called them all `values`. Of a square matrix's two orders, the likelier keeps that
    name: the transposed one if its scales could be a preset's weight's. Later recipes are in the
    name too, so that Orbax names both if it is to restore one as another.
    """
    if static.recipe and static.recipe.weight_only:
        zeros = "_with_zero_points" if static.storage == CENTRED else ""
        return f"values_{tag_of(static.recipe)}{zeros}{name_of_order(static.order)}"
    if not static.shapes or min(map(len, static.shapes)) < 2:
        return "values"
    (values, scales), order = static.shapes, static.order
    if order in ((), (-1, -2)):
        is_like_a_weight = scales[-1] in (1, scales[-2])
        keeps_name = values[-1] != values[-2] or is_like_a_weight == bool(order)
    else:
        keeps_name = len(set(values)) == len(values)
    axes = "".join(str(len(order) + axis) for axis in order) or "01"
    return "values" if keeps_name else f"values_axes_{axes}_see_restore_format_1"


def name_of_order(order: Sequence[int]) -> str:
    return "_axes_" + "".join(str(len(order) + axis) for axis in order) if order else ""
