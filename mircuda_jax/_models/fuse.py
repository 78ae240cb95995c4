"""Moves the elementwise work of a whole step into the kernels of its products."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from mircuda_jax._fusion.primitive import call_fused
from mircuda_jax._jax.calls import is_staging
from mircuda_jax._models.stateful import Call, Wrapper, keeping_updates

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def fuse(fn: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Returns `fn` with the operations around our products and quantizers inside those kernels.

    Activations, biases, residuals, norms, casts and their derivatives then take no passes over
    memory of their own, wherever that is faster. Put it outside `grad` and `vmap`, just inside
    `jit`: under any other transformation, or with none, `fn` runs as it is. It takes the functions
    and arguments that `accelerate` takes.

    Example:
        >>> step = jax.jit(mx.fuse(jax.grad(mx.accelerate(loss, recipe="fp8"))))
    """
    if not callable(fn):
        raise TypeError(f"fuse needs a function, not {fn!r}")
    return functools.update_wrapper(Wrapper(Call.of(fn, (), {}), _run), fn, updated=())


def _run(call: Call, _: int) -> Any:
    return keeping_updates(call_fused, call) if is_staging() else call()
