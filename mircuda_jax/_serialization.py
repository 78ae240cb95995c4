"""How pickles, exports and checkpoints record a `QuantizedArray`, apart from its two leaves.

Users keep those files, so every later release must read this format, and `restore` must stay here.
"""

import copyreg
import dataclasses
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from mircuda_jax._quantized_array import QuantizedArray, Static, is_quantized
from mircuda_jax._recipes import Recipe

_VERSION = 1


def encode(static: Static) -> bytes:
    recipe = static.recipe and dataclasses.asdict(static.recipe)
    if recipe and not recipe["weight_only"]:
        del recipe["weight_only"], recipe["zero_points"]
    fields = {"version": _VERSION, **static._asdict(), "recipe": recipe}
    del fields["shapes"]
    return json.dumps(fields, default=str).encode()  # types are written by name


def decode(text: bytes) -> Static:
    fields = json.loads(text)
    if (version := fields.pop("version")) != _VERSION:
        raise ValueError(
            f"this QuantizedArray was saved in format {version}, and this release of mircuda_jax"
            f" reads {_VERSION}. Upgrade mircuda_jax."
        )
    dtype, recipe = fields.pop("dtype"), fields.pop("recipe")
    axes = {name: tuple(sizes) for name, sizes in fields.items()}
    return Static(dtype=np.dtype(dtype), recipe=recipe and Recipe(**recipe), **axes)


def restore(text: bytes, values: Any, scales: Any) -> QuantizedArray:
    return QuantizedArray.tree_unflatten(decode(text), (values, scales))


def _reduce(array: QuantizedArray) -> tuple[Any, ...]:
    leaves, static = array.tree_flatten()
    return restore, (encode(static), *leaves)


class _Leaves(NamedTuple):
    values: Any
    scales: Any


def restore_format_1(read: Callable[[Any], Any], target: Any) -> Any:
    """Restores a checkpoint of release 0.1.0, whose square arrays do not say how they lie.

    Args:
        read: restores the checkpoint into the tree that it is given.
        target: a tree whose quantized arrays are made as the saved ones were.

    Example:
        >>> state = mx.restore_format_1(lambda tree: checkpointer.restore(path, tree), state)
    """

    def unmarked(x: Any) -> Any:
        return _Leaves(*x.tree_flatten()[0]) if is_quantized(x) else x

    restored = read(jax.tree.map(unmarked, target, is_leaf=is_quantized))
    return jax.tree.unflatten(jax.tree.structure(target), jax.tree.leaves(restored))


def register() -> None:
    copyreg.pickle(QuantizedArray, _reduce)
    jax.export.register_pytree_node_serialization(
        QuantizedArray,
        serialized_name="mircuda_jax.QuantizedArray",
        serialize_auxdata=encode,
        deserialize_auxdata=decode,
    )
