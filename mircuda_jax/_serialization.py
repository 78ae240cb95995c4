"""How pickles and exported modules record a `QuantizedArray`, apart from its two leaves.

Users keep those files, so every later release must read this format, and `restore` must stay here.
"""

import copyreg
import dataclasses
import json
from typing import Any

import jax
import numpy as np

from mircuda_jax._quantized_array import QuantizedArray, Static
from mircuda_jax._recipes import Recipe

_VERSION = 1


def encode(static: Static) -> bytes:
    recipe = static.recipe and dataclasses.asdict(static.recipe)
    fields = {"version": _VERSION, **static._asdict(), "recipe": recipe}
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
    keyed_leaves, static = array.tree_flatten_with_keys()
    return restore, (encode(static), *(leaf for _, leaf in keyed_leaves))


def register() -> None:
    copyreg.pickle(QuantizedArray, _reduce)
    jax.export.register_pytree_node_serialization(
        QuantizedArray,
        serialized_name="mircuda_jax.QuantizedArray",
        serialize_auxdata=encode,
        deserialize_auxdata=decode,
    )
