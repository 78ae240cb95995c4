"""The functions that a Flax layer calls: its `dot_general`, `promote_dtype` and activation."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from mircuda_jax._products import dot_general
from mircuda_jax._quantized_array import QuantizedArray
from mircuda_jax._recipes import RecipeLike, as_recipe

Activation = Callable[[jax.Array], jax.Array]


def is_foreign(hook: Any) -> bool:
    """Whether the user gave the layer a `dot_general` of their own, which must then be called."""
    return hook not in (None, lax.dot_general, dot_general) and not isinstance(hook, QuantizedDot)


def activated(y: jax.Array, activation: Activation | None) -> jax.Array:
    return y if activation is None else activation(y)


def check_layer(recipe: RecipeLike, activation: Any, hook: Any) -> None:
    if as_recipe(recipe) is not None and is_foreign(hook):
        raise ValueError("a layer takes a recipe or a dot_general of its own, not both")
    if activation is not None and not callable(activation):
        raise TypeError(f"activation must be a function or None, not {activation!r}")


def merged_sharding(sharding: Any, runs: Sequence[int], rank: int = 0) -> Any:
    """A sharding with its last runs of axes merged, each split as its first split axis was."""
    if isinstance(sharding, jax.NamedSharding):
        return sharding.update(spec=merged_sharding(sharding.spec, runs, rank))
    names = [*sharding, *[None] * (max(rank, sum(runs)) - len(sharding))]
    merged: list[Any] = []
    for run in reversed(runs):
        merged.insert(0, next(filter(None, names[-run:]), None))
        del names[-run:]
    return jax.P(*names, *merged) if isinstance(sharding, jax.P) else (*names, *merged)


@dataclasses.dataclass(frozen=True)
class QuantizedDot:
    """A layer's `dot_general`, for a kernel whose input axes and output axes are each merged."""

    outputs: tuple[int, ...]

    def __call__(
        self,
        x: jax.Array,
        kernel: QuantizedArray,
        dimension_numbers: Any,
        out_sharding: Any = None,
        **keywords: Any,
    ) -> jax.Array:
        (contracted, _), batch = dimension_numbers
        last = range(x.ndim - len(contracted), x.ndim)
        x = lax.collapse(jnp.moveaxis(x, contracted, last), last.start)
        numbers = ((last.start,), (len(batch[1]),)), batch
        if out_sharding is not None:
            rank = last.start + len(self.outputs)
            keywords["out_sharding"] = merged_sharding(out_sharding, [len(self.outputs)], rank)
        y = dot_general(x, kernel, numbers, **keywords)
        return lax.reshape(y, (*y.shape[:-1], *self.outputs), out_sharding=out_sharding)


@dataclasses.dataclass(frozen=True)
class KeepQuantized:
    """A layer's `promote_dtype`, which would otherwise dequantize the kernel."""

    promote: Callable[..., Any]

    @classmethod
    def of(cls, promote: Callable[..., Any]) -> "KeepQuantized":
        return promote if isinstance(promote, cls) else cls(promote)

    def __call__(self, arrays: Sequence[Any], /, **keywords: Any) -> tuple[Any, ...]:
        stand_ins = (jnp.zeros((), x.dtype) if isinstance(x, QuantizedArray) else x for x in arrays)
        pairs = zip(arrays, self.promote(tuple(stand_ins), **keywords), strict=True)
        return tuple(x.astype(y.dtype) if isinstance(x, QuantizedArray) else y for x, y in pairs)
