"""What no public layout records of a `QuantizedArray`, kept as JSON in a file's metadata.

Other tools ignore it, and no value depends on it. Users store these keys: never change a meaning.
"""

import dataclasses
import json
import re
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from mircuda_jax._checkpoints.safetensors import Tensor, parse_json
from mircuda_jax._quantized_array import QuantizedArray
from mircuda_jax._recipes import E4M3, E5M2, INT8, Block, Recipe

_FLOATS = [name for name in dir(jnp) if re.match(r"b?float\d", name)]
_CHOICES: dict[str, Sequence[object]] = {
    "dtype": _FLOATS,
    "is_transposed": (False, True),
    "has_recipe": (None, False, True),
    "gradient_storage": (None, E4M3.name, E5M2.name),
    "power_of_two_scales": (False, True),
}


@dataclasses.dataclass(frozen=True)
class Note:
    """The defaults are for other tools' files."""

    dtype: str = "bfloat16"
    is_transposed: bool = False  # it was `[..., K, N]`
    has_recipe: bool | None = None
    gradient_storage: str | None = None
    power_of_two_scales: bool = False

    def __str__(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    def recipe(self, configured: Recipe | None, storage: np.dtype, block: Block) -> Recipe | None:
        """The array's, given the one that the configuration amounts to, if any."""
        if self.has_recipe:
            recipe = configured or Recipe(storage, None, (1, block[1]), block[::-1])
            gradients = None if recipe.is_decoded or storage == INT8 else self.gradient_storage
            rounding = self.power_of_two_scales
            return dataclasses.replace(
                recipe, gradient_storage=gradients, power_of_two_scales=rounding
            )
        is_needed = configured and (configured.weight_only or configured.is_packed)
        return configured if self.has_recipe is None or is_needed else None


def note_on(array: QuantizedArray, is_transposed: bool) -> Note:
    if (recipe := array.recipe) is None:
        return Note(array.dtype.name, is_transposed, has_recipe=False)
    gradients = None if recipe.gradient_storage is None else np.dtype(recipe.gradient_storage).name
    return Note(array.dtype.name, is_transposed, True, gradients, recipe.power_of_two_scales)


def read_note(tensor: Tensor) -> Note:
    if tensor.note is None:
        return Note()
    source = f"the metadata of {tensor}"
    if not isinstance(tensor.note, str):
        raise ValueError(f"{source} is damaged: it is {tensor.note!r:.80}, not text")
    fields = parse_json(tensor.note.encode(errors="replace"), source)
    for name, value in fields.items():
        if value not in _CHOICES.get(name, ()):
            raise ValueError(
                f"{source} is damaged, or from a later mircuda_jax: {name!r:.80} is {value!r:.80}"
            )
    return Note(**fields)
