"""Settings that hold for the products traced inside a `with` block."""

import contextlib
import dataclasses
import numbers
import threading
from typing import Any, Literal, get_args

import jax

from mircuda_jax._planning.device import H100, Device, cuda_device
from mircuda_jax._planning.plans import Plan

Fallback = Literal["allow", "warn", "error"]


@dataclasses.dataclass(frozen=True)
class Options:
    """Every primitive keeps the options that it was traced under, and so do its derivatives."""

    fallback: Fallback = "allow"
    batch_invariant: bool = False
    max_sms: int | None = None

    # For tests and benchmarks, through `override`.
    device: Device | None = None
    plan: Plan | None = None
    rounds: int | None = None  # of a persistent grid
    dependent_launch: bool = True
    epilogue_bonus: float = 0  # microseconds that `fuse` credits to every epilogue

    def target(self) -> Device:
        """The GPU to plan for. A lowering cannot learn it, so the handler checks the guess."""
        return self.device or cuda_device() or H100


_context = jax.make_user_context(Options())


def current() -> Options:
    return _context.value


class _Override(contextlib.ContextDecorator, threading.local):
    """Can be entered any number of times, also nested. Each thread has its own attributes."""

    def __init__(self, changes: dict[str, Any]) -> None:
        self._changes = changes
        self._entered: list[Any] = []

    def __enter__(self) -> None:
        self._entered.append(_context(dataclasses.replace(current(), **self._changes)))
        self._entered[-1].__enter__()

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)


def override(**changes: Any) -> _Override:
    """Changes any field of `Options`, unchecked."""
    return _Override(changes)


_INHERIT: Any = object()


def options(
    *,
    fallback: Fallback = _INHERIT,
    batch_invariant: bool = _INHERIT,
    max_sms: int | None = _INHERIT,
) -> _Override:
    """Sets options for the products traced inside a `with` block; they are part of `jit`'s key.

    An option that is left out keeps the value of the enclosing block. The result may be entered
    again, and may decorate a function.

    Args:
        fallback: what happens when a product lowered for CUDA goes to XLA instead of our kernels:
            nothing (`"allow"`, the default), a `FallbackWarning`, or a `FallbackError`.
        batch_invariant: makes a row's bits independent of how many rows there are, on Hopper.
            Products of a few rows become slower.
        max_sms: the most multiprocessors that a Hopper product may occupy; `None` for all.

    Example:
        >>> with mx.options(fallback="error"):
        ...     y = mx.dot(x, w)
    """
    if fallback is not _INHERIT and fallback not in get_args(Fallback):
        raise ValueError(f"fallback must be one of {get_args(Fallback)}, not {fallback!r}")
    if batch_invariant is not _INHERIT and not isinstance(batch_invariant, bool):
        raise TypeError(f"batch_invariant must be True or False, not {batch_invariant!r}")
    if max_sms is not _INHERIT and max_sms is not None:
        is_integer = isinstance(max_sms, numbers.Integral) and not isinstance(max_sms, bool)
        if not (is_integer and 0 < max_sms < 2**31):
            raise ValueError(f"max_sms must be a positive integer or None, not {max_sms!r}")
        max_sms = int(max_sms)
    given = {"fallback": fallback, "batch_invariant": batch_invariant, "max_sms": max_sms}
    return override(**{name: value for name, value in given.items() if value is not _INHERIT})
