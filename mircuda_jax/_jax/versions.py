"""What differs between releases of JAX, or may, outside any one subject."""

import importlib
import os
import pkgutil
from pathlib import Path
from typing import Any

import jax
from jax.extend import source_info_util

# `jit`'s `inline` argument, for inlining while tracing and while lowering. From jax 0.11 on, `True`
# means the second; before, it meant the first and there was no second.
_Inline = getattr(jax, "Inline", None)
INLINE_EARLY: Any = _Inline.JAX_EARLY if _Inline else True
INLINE_LATE = _Inline.JAX_LATE if _Inline else None

PACKAGE = Path(__file__).parent.parent


def has_cuda_plugin() -> bool:
    """Whether JAX could start a CUDA backend. Asking JAX would start it."""
    try:
        plugins = importlib.import_module("jax_plugins")
    except ModuleNotFoundError:
        return False
    return any("cuda" in plugin.name for plugin in pkgutil.iter_modules(plugins.__path__))


def hide_own_frames() -> None:
    """Makes JAX attribute our operations to the user's line, as it does its own."""
    source_info_util.register_exclusion(str(PACKAGE) + os.sep)
