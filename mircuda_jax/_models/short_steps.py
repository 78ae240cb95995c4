"""Finds the products of a decoding step that is too short to keep the GPU busy.

Such a step takes as long as the host needs to launch it. In a CUDA graph, a custom call costs the
host about four times what one of XLA's own kernels does, so faster kernels would make it slower.
"""

import math

from mircuda_jax._jax.equations import DENSE
from mircuda_jax._models.flow import Program, Value
from mircuda_jax._models.neighbours import cut_from_stack
from mircuda_jax._planning.costs import least_microseconds

REASON = "the step is so short that it waits for the host, which launches XLA's kernels faster"

_MOST_TOKENS = 64
_FEWEST_PRODUCTS = 8  # a function with fewer may be one layer of a longer step
# On a slow host, with the arguments and XLA's kernels that go with a product.
_STEP_MICROSECONDS, _PRODUCT_MICROSECONDS = 100, 10


def bound_by_host(program: Program) -> set[Value]:
    """Leaves out a weight that is cut from a stack, which XLA would copy."""
    products = program.all(DENSE)
    if not all(isinstance(size, int) for x in products for y in x.inputs for size in y.aval.shape):
        return set()
    short = {x for x in products if not x.product.batch and _has_few_tokens(x)}
    short -= {x for x in short for y in x.inputs if cut_from_stack(y.origin({"transpose"})[-1])}
    host = _STEP_MICROSECONDS + _PRODUCT_MICROSECONDS * len(short)
    is_bound = len(short) >= _FEWEST_PRODUCTS and sum(map(_microseconds, products)) < host
    return short if is_bound else set()


def _has_few_tokens(product: Value) -> bool:
    return min(product.product.m, product.product.n) <= _MOST_TOKENS


def _microseconds(product: Value) -> float:
    size = sum(x.aval.size * x.aval.dtype.itemsize for x in (product, *product.inputs))
    return least_microseconds(size, math.prod(product.aval.shape) * product.product.k)
