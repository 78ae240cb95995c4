"""Tells the recipes in an Orbax checkpoint from its leaves' names, shapes and types."""

import collections
import re
from collections.abc import Mapping
from typing import Any

import jax

from mircuda_jax._core.operands import block_count
from mircuda_jax._recipes import PRESETS, STORAGES
from mircuda_jax._reshaped_array import is_stored

_TAGGED = re.compile(r"(?:packed|values)_(?!axes_)(.+?)(?:_n\d+k[\dx]*)?(?:_axes_\d+)?")
_PLAIN = "no recipe"


def check_recipes(saved: Any, target: Any) -> None:
    """Raises `ValueError`, naming both recipes, if Orbax saved a weight of `target` by another.

    Orbax itself reports only a name or a shape that differs, and casts `"int8"` to `"fp8_rowwise"`.

    Args:
        saved: the checkpoint's metadata, or the tree that it restores to with no target.
        target: the tree to restore into.

    Example:
        >>> mx.check_recipes(checkpointer.metadata(path), state)
        >>> state = checkpointer.restore(path, state)
    """
    saved = getattr(saved, "item_metadata", saved)
    leaves = dict(_with_names(getattr(saved, "tree", saved)))
    parts: dict[tuple[str, ...], dict[str, Any]] = collections.defaultdict(dict)
    for path, leaf in leaves.items():
        parts[path[:-1]]["".join(path[-1:])] = leaf
    for path, x in _with_names(target, is_leaf=is_stored):
        if path not in leaves and path not in parts:
            continue  # Orbax says that it is missing
        found = _PLAIN if path in leaves else _recipe_of(parts[path])
        wanted = _recipe_of({k[0]: y for k, y in _with_names(x)}) if is_stored(x) else _PLAIN
        if found != wanted:
            raise ValueError(
                f"{'/'.join(path) or 'the array'} was saved with {found}, and the target has"
                f" {wanted}. Quantize the target as the saved one was."
            )


def _with_names(tree: Any, is_leaf: Any = None) -> list[tuple[tuple[str, ...], Any]]:
    def name(key: Any) -> str:
        return jax.tree_util.keystr((key,), simple=True)

    return [(tuple(map(name, path)), x) for path, x in jax.tree.leaves_with_path(tree, is_leaf)]


def _recipe_of(parts: Mapping[str, Any]) -> str:
    """In words, for the leaves of one array. The first recipes' names are not in the leaves'."""
    name = next((name for name in parts if name.startswith(("packed_", "values"))), None)
    if name is None or "scales" not in parts:
        return _PLAIN
    if tagged := _TAGGED.fullmatch(name):
        return f"the recipe {tagged[1]!r}"
    values, scales = parts[name], parts["scales"]
    if values.dtype not in STORAGES:
        return _PLAIN

    def fits(block: Any) -> bool:
        return tuple(map(block_count, values.shape[-2:], block)) == tuple(scales.shape[-2:])

    names = [
        repr(name)
        for name, recipe in PRESETS.items()
        if recipe.storage == values.dtype and not recipe.is_decoded
        if fits(recipe.weight_block) or fits(recipe.weight_block[::-1])
    ]
    own = f"{values.dtype} values with scales of shape {tuple(scales.shape)}"
    return f"the recipe {' or '.join(names)}" if names else own
