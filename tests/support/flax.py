"""What the tests of linen and of NNX share."""

import jax
import numpy as np
import pytest

from support import F32, families, lower_for_cuda, uneven


def ramp(key, shape, dtype=F32):
    """An initializer that compiles nothing."""
    return uneven(np.random.default_rng(len(shape)), *shape, dtype=dtype) / 16


INIT = {"kernel_init": ramp, "bias_init": ramp}


def assert_only_our_kernels(function, *args, count):
    assert len([f for f in families(function, *args) if f != "quantize"]) == count
    assert "dot_general" not in lower_for_cuda(function, *args)


def zero_product(*args, **keywords):
    return jax.lax.dot_general(*args, **keywords) * 0


def import_nnx():
    """Skips the caller on a jax that is too new for the installed Flax."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)
