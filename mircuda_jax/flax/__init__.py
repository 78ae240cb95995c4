"""Flax layers on our kernels. Flax is optional, so import this as `mircuda_jax.flax`."""

import importlib
from typing import TYPE_CHECKING, Any

from mircuda_jax.flax._linen import Dense

if TYPE_CHECKING:
    from mircuda_jax.flax._moe import MoE
    from mircuda_jax.flax._nnx import Linear
    from mircuda_jax.flax._quantize_model import quantize_model

__all__ = ["Dense", "Linear", "MoE", "quantize_model"]

# NNX reads JAX's private modules, so a new jax can break it while linen still works.
_NEEDS_NNX = {"Linear": "._nnx", "MoE": "._moe", "quantize_model": "._quantize_model"}


def __getattr__(name: str) -> Any:
    if name not in _NEEDS_NNX:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_NEEDS_NNX[name], __name__), name)
