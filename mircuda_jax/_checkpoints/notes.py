"""What no public layout records of a `QuantizedArray`, kept as JSON in a file's metadata.

Other tools ignore it, and no value depends on it. Users store these keys: never change a meaning.
"""

import dataclasses
import json

import jax.numpy as jnp
import numpy as np

from mircuda_jax._checkpoints.safetensors import Tensor, parse_json
from mircuda_jax._quantized_array import QuantizedArray, as_float
from mircuda_jax._recipes import Block, Recipe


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
            gradients = None if recipe.weight_only else self.gradient_storage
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
    try:
        note = Note(**parse_json(tensor.note.encode(), source))
        as_float(jnp.dtype(note.dtype))
    except (TypeError, AttributeError) as error:
        raise ValueError(f"{source} is damaged, or from a later mircuda_jax: {error}") from None
    return note
