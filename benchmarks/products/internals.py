"""The one operation of the suites that no public function gives."""

from typing import Any

import jax

import mircuda_jax as mx
from mircuda_jax import _options, _recipes
from mircuda_jax._core.operands import Operand
from mircuda_jax._primitives import quantizer


def quantize_both_ways(x: jax.Array) -> Any:
    """What FP8 training does to its activations."""
    format = _recipes.activation_format(mx.Recipe())
    return quantizer.quantize(Operand(x), format, format, _options.current())
