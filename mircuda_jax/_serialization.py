"""How pickles, exports and checkpoints record a `QuantizedArray`, apart from its leaves.

Users keep those files, so every later release must read their formats, and keep `restore` here.
"""

import copyreg
import dataclasses
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from mircuda_jax._packed_array import Layout, PackedArray
from mircuda_jax._quantized_array import QuantizedArray, is_quantized
from mircuda_jax._recipes import Recipe
from mircuda_jax._reshaped_array import ReshapedArray
from mircuda_jax._stored_order import Static

# Format 2 adds 4-bit arrays and weight-only recipes. What format 1 can hold is still written in it.
_VERSIONS = 1, 2


def encode(static: Static | Layout) -> bytes:
    fields = vars(static) if isinstance(static, Layout) else static._asdict()
    fields = {name: x for name, x in fields.items() if name not in ("shapes", "storage")}
    recipe = fields["recipe"] = static.recipe and dataclasses.asdict(static.recipe)
    version = 2 if static.recipe and static.recipe.is_decoded else 1
    if recipe and version == 1:
        del recipe["weight_only"], recipe["zero_points"]
    return json.dumps({"version": version, **fields}, default=str).encode()  # types go by name


def decode(text: bytes) -> Any:
    fields = json.loads(text)
    if (version := fields.pop("version")) not in _VERSIONS:
        raise ValueError(
            f"this QuantizedArray was saved in format {version}, and this release of mircuda_jax"
            f" reads up to {_VERSIONS[-1]}. Upgrade mircuda_jax."
        )
    dtype, recipe = np.dtype(fields.pop("dtype")), fields.pop("recipe")
    recipe = recipe and Recipe(**recipe)
    rest: Any = {name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()}
    return (Layout if recipe and recipe.is_packed else Static)(dtype=dtype, recipe=recipe, **rest)


def restore(text: bytes, *leaves: Any) -> QuantizedArray:
    static = decode(text)
    kind = PackedArray if isinstance(static, Layout) else QuantizedArray
    return kind.tree_unflatten(static, leaves)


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
        return _Leaves(*x.tree_flatten()[0]) if type(x) is QuantizedArray else x

    restored = read(jax.tree.map(unmarked, target, is_leaf=is_quantized))
    return jax.tree.unflatten(jax.tree.structure(target), jax.tree.leaves(restored))


def register() -> None:
    for kind in QuantizedArray, PackedArray:
        copyreg.pickle(kind, _reduce)
        jax.export.register_pytree_node_serialization(
            kind,
            serialized_name=f"mircuda_jax.{kind.__name__}",
            serialize_auxdata=encode,
            deserialize_auxdata=decode,
        )
    jax.export.register_pytree_node_serialization(
        ReshapedArray,
        serialized_name="mircuda_jax.ReshapedArray",
        serialize_auxdata=lambda static: json.dumps(static).encode(),
        deserialize_auxdata=lambda text: ReshapedArray(None, *json.loads(text)).tree_flatten()[1],
    )
