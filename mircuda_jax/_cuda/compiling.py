"""Fills the kernel cache from several processes: NVRTC compiles one kernel at a time in each."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from mircuda_jax import _ffi
from mircuda_jax._cuda import runtime
from mircuda_jax._planning.device import Device

# It loads the extension by itself, which spares it the second that importing JAX takes.
_WORKER = """
import importlib.util, json, sys
sys.path[:], path, toolchain, kernel, capability = json.load(sys.stdin)
from cuda import pathfinder
pathfinder.load_nvidia_dynamic_lib("nvrtc")  # and the library that it needs
spec = importlib.util.spec_from_file_location("_ffi", path)
ffi = importlib.util.module_from_spec(spec)
spec.loader.exec_module(ffi)
ffi.set_toolchain(*toolchain)
try:
    ffi.fill_cache(kernel, capability)
except RuntimeError as error:
    sys.exit(str(error))
"""


def fill_cache(
    kernels: Iterable[str], capability: int, jobs: int | None = None
) -> Iterator[tuple[str, bool]]:
    """Each kernel once it is in the cache, and whether it was compiled. Raises `RuntimeError`."""
    toolchain = runtime.toolchain()

    def fill(kernel: str) -> tuple[str, bool]:
        if _ffi.is_cached(kernel, capability):
            return kernel, False
        job = json.dumps([sys.path, _ffi.__file__, toolchain, kernel, capability])
        command = [sys.executable, "-I", "-c", _WORKER]
        done = subprocess.run(command, input=job, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr.strip())
        return kernel, True

    with ThreadPoolExecutor(jobs or len(os.sched_getaffinity(0))) as threads:
        yield from threads.map(fill, kernels)


@contextlib.contextmanager
def compiling_together(device: Device | None) -> Iterator[None]:
    """Compiles the kernels that are called in this block, which a first run would do in turn."""
    if device is None or runtime.called.get() is not None:
        yield
        return
    kernels: set[str] = set()
    with runtime.setting(runtime.called, kernels):
        yield
    # The first run repeats whatever failed here, and then reports it.
    with contextlib.suppress(RuntimeError, OSError):
        missing = [x for x in kernels if not _ffi.is_cached(x, device.capability)]
        if len(missing) > 1:
            list(fill_cache(missing, device.capability))
