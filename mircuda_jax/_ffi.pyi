"""The C++ runtime in ffi/. A `kernel` is a description, and a `capability` is 90 for sm_90."""

def handlers() -> dict[str, object]:
    """The XLA FFI handler of each stage, as capsules."""

def set_toolchain(
    nvrtc: str, advice: str, include_folders: list[str], headers_digest: str, cache_folder: str
) -> None:
    """Says where NVRTC ("" for nowhere), the headers and the disk cache are."""

def compile(kernel: str, capability: int) -> tuple[bytes, str]:
    """Compiles without the cache; returns the cubin and the compiler's log."""

def fill_cache(kernel: str, capability: int) -> None:
    """Compiles into the disk cache, unless the kernel is there."""

def compilation_count() -> int:
    """How many times this process has run NVRTC."""

def launch_counts() -> dict[str, int]:
    """This process's launches by family, and under "captured" those into a CUDA graph."""
