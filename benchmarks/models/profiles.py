"""Where a call's time goes on the GPU: its kernels by kind and by name, and the gaps between."""

import collections
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

import jax

from benchmarks.harness.clock import Thunk

CALLS = 3

# A kernel is of the first kind whose pattern its name has.
KINDS = {
    "our quantizers and pointwise kernels": r"^mircuda.*(quantize|pointwise)",
    "our products": r"^mircuda",
    "attention": r"cudnn|sdpa|flash|fmha",
    "XLA's products": r"gemm|gemv|nvjet|cutlass|xmma|cublas|splitK",
    "XLA's glue": r"",
}

Launch = tuple[float, float, str]  # its start and end in microseconds, and its name


def _launches(thunk: Thunk) -> list[Launch]:
    jax.block_until_ready(thunk())
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready([thunk() for _ in range(CALLS)])
        (trace,) = Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(trace))
    planes = [plane for plane in profile.planes if plane.name.startswith("/device:GPU")]
    lines = [line for plane in planes for line in plane.lines if line.name.startswith("Stream")]
    events = [event for line in lines for event in line.events]
    return sorted((x.start_ns / 1e3, (x.start_ns + x.duration_ns) / 1e3, x.name) for x in events)


def _own_times(launches: list[Launch]) -> list[tuple[str, float]]:
    """A kernel that starts early waits for the one before, which alone is charged for that time."""
    times, busy_until = [], launches[0][0]
    for start, end, name in launches:
        if start > busy_until:
            times.append(("idle", start - busy_until))
        times.append((name, max(0.0, end - max(start, busy_until))))
        busy_until = max(busy_until, end)
    return times


def _kind_of(name: str) -> str:
    if name == "idle":
        return name
    return next(kind for kind, pattern in KINDS.items() if re.search(pattern, name))


def _print_row(name: str, times: list[float]) -> None:
    print(f"| {name} | {len(times) / CALLS:.4g} | {sum(times) / CALLS:.1f} |")


def print_profile(label: str, launches: list[Launch]) -> None:
    kinds: dict[str, dict[str, list[float]]] = {}
    for name, time in _own_times(launches):
        kinds.setdefault(_kind_of(name), collections.defaultdict(list))[name[:80]].append(time)
    print(f"\n### {label}\n\n| Kernel | Launches | Microseconds |\n| --- | --- | --- |")
    for kind in filter(kinds.__contains__, [*KINDS, "idle"]):
        _print_row(f"**{kind}**", [time for times in kinds[kind].values() for time in times])
        for name, times in sorted(kinds[kind].items(), key=lambda item: -sum(item[1])):
            if name != "idle":
                _print_row(name, times)


def print_timeline(launches: list[Launch]) -> None:
    """The last call's launches in order, which tells apart those of one name."""
    last = launches[-len(launches) // CALLS :]
    print("\nStart, length and kernel:\n")
    for start, end, name in last:
        print(f"    {start - last[0][0]:9.1f} {end - start:8.1f} {name[:80]}")


def print_profiles(thunks: Mapping[str, Thunk], timelines: bool = False) -> None:
    for label, thunk in thunks.items():
        if not (launches := _launches(thunk)):
            print(f"\n{label}: no kernel ran on a GPU")
            continue
        print_profile(label, launches)
        if timelines:
            print_timeline(launches)
