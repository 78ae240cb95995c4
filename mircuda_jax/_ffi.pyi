"""The C++ runtime in ffi/. A `kernel` is a description, and a `capability` is 90 for sm_90."""

def handlers() -> dict[str, object]:
    """The XLA FFI handler of each stage, as capsules."""

def set_toolchain(
    nvrtc: str, advice: str, include_folders: list[str], headers_digest: str, cache_folder: str
) -> None:
    """Says where NVRTC ("" for nowhere), the headers and the disk cache are."""

def upgraded(kernel: str) -> str:
    """A description of any released format, in the current one."""

def alignment(kernel: str, slot: str) -> int:
    """A buffer is staged through a copy unless it starts on a multiple of so many bytes."""

def compile(kernel: str, capability: int, copying: bool = False) -> tuple[bytes, str]:
    """The cubin and the log, without the cache. See ffi/runtime/staging.h for `copying`."""

def shared_bytes(cubin: bytes) -> int:
    """The shared memory that a kernel from `compile` asks for."""

def fill_cache(kernel: str, capability: int) -> None:
    """Compiles into the disk cache, unless the kernel is there."""

def is_cached(kernel: str, capability: int) -> bool:
    """Whether the disk cache has the kernel."""

def compilation_count() -> int:
    """How many times this process has run NVRTC."""

def launch_counts() -> dict[str, int]:
    """This process's launches by family, those "captured" in a graph, and the buffers "staged"."""
