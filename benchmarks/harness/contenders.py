"""What a suite builds for each shape: contenders, on random operands."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.harness.clock import Thunk

_seeds = itertools.count()


@dataclasses.dataclass(frozen=True)
class Race:
    """Each of `ours` is compared with the fastest of `rivals`; `others` are only shown."""

    ours: dict[str, Thunk]
    rivals: dict[str, Thunk]
    others: dict[str, Thunk] = dataclasses.field(default_factory=dict)


def normal(*shape: int, dtype: Any = jnp.bfloat16) -> jax.Array:
    # This generator compiles several times faster than the default.
    return jax.random.normal(jax.random.key(next(_seeds), impl="rbg"), shape, dtype)


def jitted(function: Callable[..., Any], *args: Any) -> Thunk:
    return functools.partial(jax.jit(function), *args)
