"""What the tests of linen and of NNX share."""

import jax
import numpy as np
import pytest

from support import F32, count_products, lower_for_cuda, uneven


def ramp(key, shape, dtype=F32):
    """An initializer that compiles nothing."""
    return uneven(np.random.default_rng(len(shape)), *shape, dtype=dtype) / 16


INIT = {"kernel_init": ramp, "bias_init": ramp}


def assert_only_our_kernels(function, *args, count):
    assert count_products(function, *args) == count
    assert "dot_general" not in lower_for_cuda(function, *args)


def zero_product(*args, **keywords):
    return jax.lax.dot_general(*args, **keywords) * 0


def import_nnx():
    """Skips the caller where NNX asks for a private name that jax 0.12.2 no longer has."""
    __tracebackhide__ = True  # or xdist would report the skips of two modules as one
    try:
        from flax import nnx
    except ImportError as error:
        if jax.__version_info__ < (0, 12, 2) or "'_registry' from 'jax._src" not in str(error):
            raise
        pytest.skip(f"NNX does not import on jax {jax.__version__}", allow_module_level=True)
    return nnx
