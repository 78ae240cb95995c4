"""A race by the wall clock: the contenders take turns, in bursts that keep the GPU busy."""

import math
import time
from collections.abc import Callable, Sequence

import jax

from benchmarks.harness.clock import Thunk

BURST_SECONDS = 0.025


def _seconds(thunk: Thunk, calls: int) -> float:
    running = thunk()
    queued = thunk()  # so that the clock starts on a busy GPU
    jax.block_until_ready(running)
    start = time.perf_counter()
    for _ in range(calls - 1):
        queued = thunk()
    jax.block_until_ready(queued)
    return (time.perf_counter() - start) / calls


def _seconds_from_rest(thunk: Thunk, calls: int) -> float:
    jax.block_until_ready(thunk())
    start = time.perf_counter()
    for _ in range(calls):
        queued = thunk()
    jax.block_until_ready(queued)
    return (time.perf_counter() - start) / calls


def _take_turns(
    seconds: Callable[[Thunk, int], float], thunks: Sequence[Thunk], calls: list[int], rounds: int
) -> list[list[float]]:
    times: list[list[float]] = [[] for _ in thunks]
    sides = range(len(thunks))
    for number in range(rounds):
        for side in sides if number % 2 else reversed(sides):
            times[side].append(seconds(thunks[side], calls[side]))
    return times


def race(thunks: Sequence[Thunk], rounds: int, from_rest: bool = False) -> list[list[float]]:
    """Each contender's seconds for a call, round by round. Every other round is in reverse.

    A call that waits for the GPU, as one with a `cond` does, must be timed `from_rest`: it cannot
    be queued before the clock starts.
    """
    seconds = _seconds_from_rest if from_rest else _seconds
    jax.block_until_ready([thunk() for thunk in thunks])
    calls = max(2, round(BURST_SECONDS / seconds(thunks[0], 2)))
    return _take_turns(seconds, thunks, [calls] * len(thunks), rounds)


def sustained_race(thunks: Sequence[Thunk], rounds: int, burst: float) -> list[list[float]]:
    """As `race`, but every contender's bursts last `burst` seconds, and the card is warm first."""
    calls = [max(2, math.ceil(burst / _seconds_from_rest(thunk, 2))) for thunk in thunks]
    _seconds(thunks[0], calls[0])
    return _take_turns(_seconds_from_rest, thunks, calls, rounds)
