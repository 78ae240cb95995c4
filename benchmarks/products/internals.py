"""The one operation of the suites that no public function gives."""

from typing import Any

import jax

import mircuda_jax as mx
from mircuda_jax import _options
from mircuda_jax._core.operands import Operand, activation_format
from mircuda_jax._core.quantization import Quantization
from mircuda_jax._primitives import quantizer


def quantize_both_ways(x: jax.Array) -> Any:
    """What FP8 training does to its activations."""
    format = activation_format(mx.Recipe())
    return quantizer.quantize(Quantization(Operand(x), format, format), _options.current())
