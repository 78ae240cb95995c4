"""DeepSeek's FP8: an e4m3 `weight` and a `weight_scale_inv` by blocks. `scales.py` reads it."""

import numpy as np

from mircuda_jax._checkpoints.outgoing import Layout, Outgoing
from mircuda_jax._recipes import E4M3


def holds(weights: list[Outgoing]) -> bool:
    """It has one block, and scales activations in groups as deep as that."""
    rows, depth = block = weights[0].block
    return (
        rows not in (None, 1)
        and depth is not None
        and all(
            (x.recipe.storage, x.block, x.recipe.activation_block) == (E4M3, block, (1, depth))
            for x in weights
        )
    )


def layout(weights: list[Outgoing], plain_layers: list[str]) -> Layout:
    settings = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(weights[0].block),
        "modules_to_not_convert": plain_layers,
        "ignored_layers": plain_layers,  # vLLM's name for the same
    }
    return Layout(settings, _tensors)


def _tensors(weight: Outgoing) -> dict[str, np.ndarray]:
    values, scales = weight.values_and_scales()
    return {weight.name: values, f"{weight.name}_scale_inv": scales}
