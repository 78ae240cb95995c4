"""Fast matrix products for JAX on Hopper GPUs: bf16 and block-scaled FP8, as easy as `jnp.dot`."""

import importlib.util
import pkgutil
from types import ModuleType

import jax

# An older XLA rejects our handlers, and may then fail to start at all.
if jax.__version_info__ < (0, 10, 2):
    raise ImportError(f"mircuda_jax needs jax 0.10.2 or later, not {jax.__version__}")

# In a checkout, this folder hides the installed package, which alone has the compiled module.
# `_runtime.start` refuses one that was built from other sources.
__path__ = pkgutil.extend_path(__path__, __name__)
if not importlib.util.find_spec("._ffi", __name__):
    raise ImportError("mircuda_jax has not been built. Run `pip install .` in its checkout.")

from mircuda_jax import _serialization
from mircuda_jax._checkpoints.loading import load_safetensors
from mircuda_jax._checkpoints.saving import save_safetensors
from mircuda_jax._cuda import runtime as _runtime
from mircuda_jax._cuda.runtime import export_checks
from mircuda_jax._experts.moe import moe
from mircuda_jax._jax.versions import hide_own_frames
from mircuda_jax._layers import gated_linear, linear
from mircuda_jax._loss.cross_entropy import linear_cross_entropy
from mircuda_jax._models.accelerate import accelerate
from mircuda_jax._models.explain import Explanation, Product, explain
from mircuda_jax._models.fuse import fuse
from mircuda_jax._models.quantize_params import quantize_params
from mircuda_jax._options import options
from mircuda_jax._placement import device_put, shard_map
from mircuda_jax._plain_arrays import from_arrays, to_arrays
from mircuda_jax._primitives.product.lowering import FallbackError, FallbackWarning
from mircuda_jax._products import dot, dot_general, einsum, matmul
from mircuda_jax._quantize import quantize, quantize_weight
from mircuda_jax._quantized_array import QuantizedArray
from mircuda_jax._ragged import ragged_dot
from mircuda_jax._recipes import Recipe
from mircuda_jax._saved_recipes import check_recipes
from mircuda_jax._serialization import restore_format_1

__version__ = "0.2.0"

__all__ = [
    "Explanation",
    "FallbackError",
    "FallbackWarning",
    "Product",
    "QuantizedArray",
    "Recipe",
    "accelerate",
    "check_recipes",
    "device_put",
    "dot",
    "dot_general",
    "einsum",
    "explain",
    "export_checks",
    "from_arrays",
    "fuse",
    "gated_linear",
    "linear",
    "linear_cross_entropy",
    "load_safetensors",
    "matmul",
    "moe",
    "options",
    "quantize",
    "quantize_params",
    "quantize_weight",
    "ragged_dot",
    "restore_format_1",
    "save_safetensors",
    "shard_map",
    "to_arrays",
]


def __getattr__(name: str) -> ModuleType:
    """Flax is optional, so `mircuda_jax.flax` is imported when it is first used."""
    if name == "flax":
        return importlib.import_module("mircuda_jax.flax")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


hide_own_frames()
_serialization.register()
_runtime.start()
