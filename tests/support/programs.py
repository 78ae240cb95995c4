"""Programs that tests share, and which kernels a program holds and launches."""

import contextlib
import functools
import re

import jax
import pytest

import mircuda_jax as mx
from mircuda_jax import _ffi
from mircuda_jax._planning.device import cuda_device
from support import interpreter

ON_HOPPER = cuda_device() is not None and cuda_device().is_hopper


# Compiler options that put even one of our calls in a CUDA graph, or none.
GRAPHS = {"xla_gpu_graph_min_graph_size": 1}
STREAM = {"xla_gpu_enable_command_buffer": ""}


some_recipes = pytest.mark.parametrize("recipe", [None, "fp8"])


def with_gradients(product):
    """A function of the operands and then a cotangent, which gives the result and the gradients."""

    def step(*arrays):
        y, pull_back = jax.vjp(product, *arrays[:-1])
        return y, *pull_back(arrays[-1])

    return step


def training_step(recipe):
    """A dense product and both gradients. The cotangent is `g`, or else the product itself."""

    def step(x, w, g=None):
        y, pull_back = jax.vjp(functools.partial(mx.dot, recipe=recipe), x, w)
        return y, *pull_back(y if g is None else g)

    return step


def lower_for_cuda(function, *args):
    """The StableHLO for a GPU, which needs none."""
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def kernels(function, *args):
    """The description of each kernel that a function calls on a GPU."""
    return re.findall(r'kernel = "(v\d+ [^"]*)"', lower_for_cuda(function, *args))


def families(function, *args):
    return [kernel.split()[1] for kernel in kernels(function, *args)]


def count_products(function, *args):
    """How many of a function's kernels multiply."""
    return sum(not family.startswith("quantize") for family in families(function, *args))


@contextlib.contextmanager
def launching(*names):
    """Where kernels run or are interpreted, fails unless the block launches each family."""
    is_interpreted = interpreter.is_interpreting()
    launch_counts = interpreter.launch_counts if is_interpreted else _ffi.launch_counts
    before = launch_counts()
    yield
    after = launch_counts()
    for name in names if ON_HOPPER or is_interpreted else ():
        assert after.get(name, 0) > before.get(name, 0), f"no {name} kernel ran"
