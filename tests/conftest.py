import contextlib
import gc
import itertools
import os
from pathlib import Path

# Several test processes may share one GPU, and the sharding tests want eight CPU devices.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
# Beside a driver NVRTC keeps a cache of its own, whose hits take no time and have no report.
os.environ["CUDA_CACHE_DISABLE"] = "1"
# On a CPU, a quarter of the time would go to optimizing code that runs once.
if not os.path.exists("/dev/nvidiactl"):
    quickly = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
    os.environ["XLA_FLAGS"] = f"{quickly} {os.environ.get('XLA_FLAGS', '')}"
    # A sixth would go to NumPy's idle threads, which spin, and to looking for garbage.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000, 50)

import numpy as np
import pytest
from support import ON_HOPPER
from support.interpreter import interpreting
from support.thinning import DEFAULT_PROBLEMS, by_test, evenly_spread, thinned

import mircuda_jax as mx


def pytest_addoption(parser):
    parser.addoption(
        "--problems", type=int, default=DEFAULT_PROBLEMS, help="how many random problems to try"
    )
    parser.addoption("--cases", type=int, help="run only so many cases of each test, evenly spread")
    parser.addoption("--list-skipped", help="a file for what was skipped but needs no GPU")
    parser.addoption("--whole-sweeps", action="store_true", help="as on a GPU, thin no sweep")
    parser.addoption(
        "--interpret",
        action="store_true",
        help="run the GPU's lowering on the CPU; with `-m gpu`, that of the GPU's own tests",
    )


def pytest_collection_modifyitems(config, items):
    tests = by_test(items)
    if not (ON_HOPPER or config.getoption("whole_sweeps")):
        tests = list(map(thinned, tests))
    if most := config.getoption("cases"):
        tests = [evenly_spread(cases, most) for cases in tests]
    items[:] = itertools.chain(*tests)
    interprets_gpu_tests = config.getoption("interpret") and config.getoption("markexpr") == "gpu"
    for item in items:
        if item.get_closest_marker("gpu") and not (ON_HOPPER or interprets_gpu_tests):
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("list_skipped"):
        skipped = terminalreporter.stats.get("skipped", [])
        # The report of a skipped module has no keywords.
        names = {x.nodeid for x in skipped if "gpu" not in getattr(x, "keywords", ())}
        Path(path).write_text("".join(f"{name}\n" for name in sorted(names)))


@pytest.fixture(autouse=True)
def no_fallback():
    """On a GPU, a product that reached XLA fails its test, unless the test allows that."""
    with mx.options(fallback="error"):
        yield


@pytest.fixture(autouse=True)
def interpreted_if_asked(request):
    is_marked = request.node.get_closest_marker("interpreted") and not ON_HOPPER
    is_asked = is_marked or request.config.getoption("interpret")
    with interpreting() if is_asked else contextlib.nullcontext():
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)
