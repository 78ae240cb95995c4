"""One clock for every contender: how long the GPU is busy for one call, starting on a cold L2.

JAX's profiler sees every kernel and copy of the process, PyTorch's too.
"""

import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

Thunk = Callable[[], Any]
Label = TypeVar("Label")
Span = tuple[float, float]


@jax.jit
def evict_l2(filler: jax.Array) -> jax.Array:
    """Reads: lines that a write had dirtied would be written back inside the timed call."""
    return filler.sum()


def race(contenders: Mapping[Label, Thunk], rounds: int = 15) -> dict[Label, float]:
    """Each contender's median in microseconds. They take turns, so they share the card's mood."""
    filler = jnp.ones(128 << 20, jnp.float32)
    thunks = list(contenders.values())
    for thunk in (lambda: evict_l2(filler), *thunks):
        _finish(thunk)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for thunk in thunks * rounds:
                evict_l2(filler).block_until_ready()
                _finish(thunk)
        (trace,) = Path(folder).rglob("*.xplane.pb")
        calls = _calls(jax.profiler.ProfileData.from_file(str(trace)))
    if len(calls) != rounds * len(thunks):
        raise RuntimeError(f"the profile shows {len(calls)} calls, not {rounds * len(thunks)}")
    return {
        label: statistics.median(map(_busy, calls[turn :: len(thunks)])) / 1000
        for turn, label in enumerate(contenders)
    }


def _finish(thunk: Thunk) -> None:
    jax.block_until_ready(thunk())
    if torch := sys.modules.get("torch"):
        torch.cuda.synchronize()


def _calls(profile: Any) -> list[list[Span]]:
    """The GPU's activity, cut at each eviction."""
    events = [
        event
        for plane in profile.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
    ]
    calls: list[list[Span]] = [[]]
    for event in sorted(events, key=lambda event: event.start_ns):
        if dict(event.stats).get("hlo_module") == "jit_evict_l2":
            calls.append([])
        else:
            calls[-1].append((event.start_ns, event.end_ns))
    return [call for call in calls if call]


def _busy(spans: Iterable[Span]) -> float:
    """The time that sorted spans cover; kernels that overlap count once."""
    total = covered_to = 0.0
    for start, end in spans:
        total += max(end, covered_to) - max(start, covered_to)
        covered_to = max(end, covered_to)
    return total
