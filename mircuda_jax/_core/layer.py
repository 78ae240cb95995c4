"""The tail of `linear` and `gated_linear`, which is the only kind with derivatives and `vmap`.

Its inputs are a bias and a residual, either of which may be absent. Its first output is the layer's
result. Any others keep the bare products for the backward pass.
"""

import numpy as np

from mircuda_jax._core.steps import RESIDUAL, Step
from mircuda_jax._core.tail import FIRST_INPUT, Input, Store, Tail

_BIAS, _RESIDUAL = Input("column"), Input("tile")


def layer_tail(
    steps: tuple[Step, ...], dtype: np.dtype, bias: bool, residual: bool, in_place: bool = False
) -> Tail:
    """The last step is the result, which takes the residual's buffer if it is made `in_place`."""
    inputs = _BIAS if bias else None, _RESIDUAL if residual else None
    result = Store(RESIDUAL + len(steps), dtype, RESIDUAL - FIRST_INPUT if in_place else None)
    return Tail(inputs, steps, (result,), rough=dtype.itemsize == 2)


def keeping_products(tail: Tail, count: int, dtype: np.dtype) -> Tail:
    return tail.replace(outputs=(tail.outputs[0], *(Store(i, dtype) for i in range(count))))


def is_layer(tail: Tail, weights: int, dtype: np.dtype) -> bool:
    """For a product with so many `weights`, whose bare results have this type."""
    if len(tail.inputs) != 2 or tail.inputs[0] not in (None, _BIAS):
        return False
    result = tail.outputs[0]
    if tail.inputs[1] not in (None, _RESIDUAL) or not isinstance(result, Store):
        return False
    is_last = bool(tail.steps) and result.value == RESIDUAL + len(tail.steps)
    return is_last and (len(tail.outputs) == 1 or tail == keeping_products(tail, weights, dtype))
