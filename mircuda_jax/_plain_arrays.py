"""A quantized model as plain arrays in dicts, which any library can save, and the way back.

A `QuantizedArray` becomes `{"mircuda_jax_<recipe>": {"format": text, "0_<type>": leaf, ...}}`, with
its text as bytes. Users keep such files, so every later release must read this.
"""

import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mircuda_jax._quantized_array import ARRAYS, QuantizedArray, is_quantized
from mircuda_jax._recipes import name_of
from mircuda_jax._reshaped_array import ReshapedArray
from mircuda_jax._serialization import encode, restore

_PREFIX = "mircuda_jax_"


def to_arrays(tree: Any) -> Any:
    """Replaces each `QuantizedArray` by a dict of plain arrays that says all about it.

    FP8 becomes uint8, which is a copy. Abstract leaves stay abstract, for a target to restore into.

    Example:
        >>> checkpointer.save(path, mx.to_arrays(params))
        >>> params = mx.from_arrays(checkpointer.restore(path))
    """
    return jax.tree.map(lambda x: _as_dict(x) if is_quantized(x) else x, tree, is_leaf=is_quantized)


def from_arrays(tree: Any, like: Any = None) -> Any:
    """The inverse of `to_arrays`.

    Args:
        tree: what `to_arrays` gave, perhaps saved and restored since.
        like: a tree to fill by the arrays' paths, for one that has come back as dicts and lists.
            Its arrays may be abstract, and must be shaped and quantized as the saved ones. With
            it, `tree` may also have been saved without `to_arrays`.
    """
    tree = jax.tree.map(lambda x: _from_dict(x) if _is_dict(x) else x, tree, is_leaf=_is_dict)
    if like is None:
        return tree
    saved = {_text(path): x for path, x in jax.tree.leaves_with_path(tree, is_leaf=is_quantized)}

    def fill(path: Any, wanted: Any) -> Any:
        if not (is_quantized(wanted) or isinstance(wanted, ARRAYS)):
            return wanted
        found = saved.get(_text(path))
        if found is None and is_quantized(wanted):
            found = _from_leaves(saved, path, wanted)
        if found is None or _types(found) != _types(wanted):
            raise ValueError(
                f"`like` has {_described(wanted)} at {_text(path)!r}, and the saved tree has"
                f" {_described(found)}"
            )
        return found

    return jax.tree.map_with_path(fill, like, is_leaf=is_quantized)


def _as_dict(array: Any) -> dict[str, Any]:
    texts, name = {}, name_of(array.recipe)
    if isinstance(array, ReshapedArray):
        (array,), axes = array.tree_flatten()
        texts["axes"] = json.dumps(axes).encode()
    leaves, static = array.tree_flatten()
    texts["format"] = encode(static)
    parts = {key: np.frombuffer(text, np.uint8) for key, text in texts.items()}
    for i, leaf in enumerate(leaves):
        is_fp8 = leaf.dtype.itemsize == 1 and jnp.issubdtype(leaf.dtype, jnp.floating)
        parts[f"{i}_{leaf.dtype}"] = _viewed(leaf, np.uint8) if is_fp8 else leaf
    return {_PREFIX + (name if isinstance(name, str) else "custom"): parts}


def _viewed(x: Any, dtype: Any) -> Any:
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.update(dtype=dtype)
    return x if x.dtype == dtype else x.view(dtype)


def _is_dict(x: Any) -> bool:
    return isinstance(x, Mapping) and [str(key).startswith(_PREFIX) for key in x] == [True]


def _from_dict(entry: Mapping[str, Any]) -> QuantizedArray:
    ((name, parts),) = entry.items()
    leaves = []
    for key in sorted(key for key in parts if key[0].isdigit()):
        dtype = np.dtype(key.partition("_")[2])
        if parts[key].dtype not in (dtype, np.uint8 if dtype.itemsize == 1 else dtype):
            raise ValueError(f"{name}/{key} has been cast to {parts[key].dtype} since it was saved")
        leaves.append(_viewed(parts[key], dtype))
    array = restore(np.asarray(parts["format"], np.uint8).tobytes(), *leaves)
    array.check()
    if "axes" not in parts:
        return array
    return ReshapedArray(array, *json.loads(np.asarray(parts["axes"], np.uint8).tobytes()))


def _from_leaves(saved: dict[str, Any], path: Any, wanted: QuantizedArray) -> Any:
    """For an array that was saved as a pytree, which says less of it."""
    pairs, structure = jax.tree.flatten_with_path(wanted)
    leaves = [saved.get(_text((*path, *inner))) for inner, _ in pairs]
    if all(
        x is not None and (x.shape, x.dtype) == (like.shape, like.dtype)
        for x, (_, like) in zip(leaves, pairs, strict=True)
    ):
        return jax.tree.unflatten(structure, leaves)
    start = _text(path) + "/"
    others = {key.removeprefix(start): x.shape for key, x in saved.items() if key.startswith(start)}
    if others:
        raise ValueError(
            f"`like` has {_described(wanted)} at {_text(path)!r}, and the saved array was quantized"
            f" by another recipe or has another shape: its leaves are {others}"
        )
    return None


def _text(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _types(x: Any) -> Any:
    """What must agree. A saved array keeps its own floating-point type."""
    if not is_quantized(x):
        return np.shape(x)
    return jax.tree.structure(x.astype(np.float32)), [leaf.shape for leaf in jax.tree.leaves(x)]


def _described(x: Any) -> str:
    if x is None:
        return "nothing"
    if not is_quantized(x):
        return f"a plain array of shape {np.shape(x)}"
    how = f"by {name_of(x.recipe)!r}" if x.recipe else f"in blocks of {x.block}"
    return f"an array of shape {x.shape} quantized {how}"
