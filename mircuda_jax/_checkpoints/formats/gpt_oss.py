"""gpt-oss's MXFP4: `_blocks` `[E, N, K / 32, 16]` and `_scales` `[E, N, K / 32]`."""

import numpy as np

from mircuda_jax._checkpoints.bits import pack, unpack
from mircuda_jax._checkpoints.outgoing import Layout, Outgoing
from mircuda_jax._checkpoints.packed import E8M0, PackedWeight, Parts
from mircuda_jax._recipes import E2M1


def read(parts: Parts) -> PackedWeight:
    *lead, groups, size = parts.take_codes("_blocks", [np.uint8], range(3, 65)).shape
    if size != 16:
        parts.contradict(f"its blocks have {size} bytes, not 16")
    scales = parts.take("_scales", E8M0, (*lead, groups))
    return parts.weight(
        (*lead, 32 * groups),
        E2M1,
        (1, 32),
        unpack=lambda blocks, some: unpack(blocks[some]).reshape(-1, 32 * groups),
        scales=lambda: scales.read().view(np.uint8),
        power_of_two_scales=True,
    )


def holds(weight: Outgoing) -> bool:
    is_mxfp4 = weight.recipe.storage == E2M1 and weight.recipe.power_of_two_scales
    is_experts = len(weight.shape) == 3 and not weight.name.endswith(".weight")
    return is_mxfp4 and is_experts and weight.block[1] == 32 and weight.shape[-1] % 32 == 0


def layout(plain_layers: list[str]) -> Layout:
    return Layout({"quant_method": "mxfp4", "modules_to_not_convert": plain_layers}, _tensors)


def _tensors(weight: Outgoing) -> dict[str, np.ndarray]:
    blocks = weight.packed(lambda codes: pack(codes, np.uint8)).reshape(*weight.shape[:2], -1, 16)
    return {f"{weight.name}_blocks": blocks, f"{weight.name}_scales": weight.small().scales}
