"""The disk cache, the runtime's errors, importing, and the command line. None needs a GPU."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from cuda import pathfinder
from support import kernels, output_of, spec, start_python

import mircuda_jax as mx
from mircuda_jax import __main__ as command_line
from mircuda_jax import _ffi, _options
from mircuda_jax._cuda import runtime as _runtime
from mircuda_jax._planning.device import H100


@pytest.fixture(scope="module")
def kernel():
    """The description of a kernel that is quick to compile."""
    with _options.override(device=H100):
        (description,) = kernels(mx.quantize, spec(256, 256))
    return description


@pytest.fixture
def patch():
    """A `monkeypatch` after which the runtime gets its usual toolchain back."""
    with pytest.MonkeyPatch.context() as patch:
        yield patch
    _runtime.find_toolchain()


@pytest.fixture
def cache(patch, tmp_path):
    """The runtime's cache folder, which does not exist yet."""
    folder = tmp_path / "nested" / "cache"
    patch.setenv("MIRCUDA_JAX_CACHE_DIR", str(folder))
    _runtime.find_toolchain()
    return folder


def compilations(kernel, capability=90):
    """How many times NVRTC runs to provide this kernel."""
    before = _ffi.compilation_count()
    _ffi.fill_cache(kernel, capability)
    return _ffi.compilation_count() - before


def start_filling(kernel, cache):
    """A process that asks for a kernel and prints how many it compiled."""
    code = f"""
        from mircuda_jax import _ffi
        from mircuda_jax._cuda import runtime as _runtime

        _runtime.find_toolchain()
        _ffi.fill_cache({kernel!r}, 90)
        print(_ffi.compilation_count())
    """
    return start_python(code, MIRCUDA_JAX_CACHE_DIR=cache, JAX_PLATFORMS="cpu")


@pytest.mark.nvrtc
def test_a_kernel_is_compiled_once_for_all_processes(kernel, cache):
    assert [compilations(kernel), compilations(kernel)] == [1, 0]
    assert output_of(start_filling(kernel, cache)) == "0"
    assert len(list(cache.iterdir())) == 1


@pytest.mark.nvrtc
def test_a_kernel_compiles_if_nvrtc_was_loaded_before_the_import(kernel):
    """As JAX's CUDA backend does when it starts."""
    code = f"""
        import ctypes

        ctypes.CDLL({_runtime.toolchain()[0]!r})
        from mircuda_jax import _ffi
        from mircuda_jax._cuda import runtime as _runtime

        _runtime.find_toolchain()
        _ffi.compile({kernel!r}, 90, False)
        print(_ffi.compilation_count())
    """
    assert output_of(start_python(code, JAX_PLATFORMS="cpu", LD_LIBRARY_PATH="")) == "1"


@pytest.mark.nvrtc
def test_constants_are_in_the_key_and_settings_are_not(kernel, cache):
    other_setting = kernel.replace("dependent_launch=true", "dependent_launch=false")
    other_constant = kernel.replace("storage=e4m3", "storage=e5m2")
    assert len({kernel, other_setting, other_constant}) == 3
    assert [compilations(each) for each in (kernel, other_setting, other_constant)] == [1, 0, 1]


@pytest.mark.nvrtc
def test_an_edited_header_is_compiled_afresh(kernel, cache, patch, tmp_path):
    include = tmp_path / "include"
    shutil.copytree(_runtime._INCLUDE / "ffi", include / "ffi")
    (include / "cutlass").symlink_to(_runtime._INCLUDE / "cutlass")
    assert compilations(kernel) == 1
    patch.setattr(_runtime, "_INCLUDE", include)
    _runtime.find_toolchain()
    assert compilations(kernel) == 0

    with open(include / "ffi" / "kernels" / "quantize" / "rounding.cuh", "a") as header:
        header.write('#error "the edit is seen"\n')
    _runtime.find_toolchain()
    with pytest.raises(RuntimeError, match="the edit is seen"):
        compilations(kernel)


def test_a_checkout_refuses_kernels_that_were_built_from_other_sources(tmp_path):
    leave_out = shutil.ignore_patterns("*.so", "include")
    shutil.copytree(Path(mx.__file__).parent, tmp_path / "mircuda_jax", ignore=leave_out)
    shutil.copytree(_runtime._INCLUDE / "ffi", tmp_path / "ffi")
    code = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        import mircuda_jax

        print(mircuda_jax.__file__)
        with open({str(tmp_path / "ffi" / "launch" / "product.cc")!r}, "a") as source:
            source.write("// edited")
        try:
            mircuda_jax._runtime.start()
        except ImportError as error:
            print(error)
    """
    path, message = output_of(start_python(code)).splitlines()
    assert Path(path).is_relative_to(tmp_path)
    assert "Run `pip install .`" in message


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: b"",
        lambda entry: entry[:50],
        lambda entry: entry[:-1],
        lambda entry: entry[:-1000] + bytes([entry[-1000] ^ 1]) + entry[-999:],
        lambda entry: entry.replace(b"storage = e4m3", b"storage = e5m2", 1),
    ],
    ids=["empty", "cut_in_the_key", "cut_in_the_code", "flipped_bit", "another_key"],
)
def test_a_damaged_entry_is_replaced(kernel, cache, damage):
    assert compilations(kernel) == 1
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compilations(kernel), compilations(kernel)] == [1, 0]


@pytest.mark.nvrtc
def test_an_unwritable_cache_only_costs_time(kernel, cache):
    cache.parent.write_text("a file, where even root cannot make a folder")
    assert [compilations(kernel), compilations(kernel)] == [1, 1]


@pytest.mark.nvrtc
def test_cold_processes_share_a_cache(kernel, cache):
    processes = [start_filling(kernel, cache) for _ in range(3)]
    counts = [int(output_of(process)) for process in processes]
    assert max(counts) == 1
    assert [entry.suffix for entry in cache.iterdir()] == [".kernel"]
    assert compilations(kernel) == 0


def test_the_cache_folder_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.delenv("MIRCUDA_JAX_CACHE_DIR", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert _runtime.cache_folder() == tmp_path / ".cache" / "mircuda_jax"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert _runtime.cache_folder() == tmp_path / "xdg" / "mircuda_jax"
    monkeypatch.setenv("MIRCUDA_JAX_CACHE_DIR", str(tmp_path / "chosen"))
    assert _runtime.cache_folder() == tmp_path / "chosen"


@pytest.mark.nvrtc
def test_a_compile_error_has_the_compilers_message(kernel, cache):
    message = r'(?s)NVRTC_ERROR_COMPILATION.*identifier "e9m9" is undefined'
    with pytest.raises(RuntimeError, match=message):
        _ffi.fill_cache(kernel.replace("storage=e4m3", "storage=e9m9"), 90)
    assert not list(cache.glob("*"))


def test_a_missing_nvrtc_names_its_package(kernel, patch):
    def find_nothing(name):
        raise pathfinder.DynamicLibNotFoundError(name)

    patch.setattr(pathfinder, "load_nvidia_dynamic_lib", find_nothing)
    _runtime.find_toolchain()
    with pytest.raises(RuntimeError, match=r"NVRTC.* not found.*pip install.*nvidia-cuda-nvrtc"):
        _ffi.fill_cache(kernel, 90)


@pytest.mark.nvrtc
def test_missing_cuda_headers_name_their_package(patch):
    with _options.override(device=H100):
        (portable,) = kernels(
            lambda x: mx.dot(x, x, precision="highest"), spec(64, 64, dtype="float32")
        )
    patch.setattr(pathfinder, "find_nvidia_header_directory", lambda name: None)
    _runtime.find_toolchain()
    with pytest.raises(RuntimeError, match=r"(?s)open source file.*nvidia-cuda-runtime"):
        _ffi.compile(portable, 90)


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ("", "format ''"),
        ("v3 hopper tile_m=64 ;", "format 'v3'.*Upgrade"),
        ("v2 blackwell tile_m=64 ;", "no kernel family 'blackwell'.*Upgrade"),
        ("v2", "no kernel family ''"),
        ("v2 hopper tile_m ;", "malformed field 'tile_m'"),
        ("v2 hopper tile_m= ;", "malformed field 'tile_m='"),
        ("v2 hopper =64 ;", "malformed field '=64'"),
        ("v2 hopper tile_m=f(64) ;", "malformed field"),
        ("v2 hopper tile_m=64 ; band=-1", "malformed field 'band=-1'"),
    ],
)
def test_a_bad_description_never_reaches_the_compiler(description, message):
    before = _ffi.compilation_count()
    with pytest.raises(RuntimeError, match=message):
        _ffi.compile(description, 90)
    assert _ffi.compilation_count() == before


def test_importing_starts_no_backend():
    """JAX refuses to change its number of devices once a backend has started."""
    code = """
        import jax
        import mircuda_jax

        jax.config.update("jax_num_cpu_devices", 3)
        print(len(jax.devices("cpu")))
    """
    assert output_of(start_python(code)) == "3"


def test_too_old_a_jax_is_refused_and_left_usable():
    code = """
        import jax

        jax.__version__, jax.__version_info__ = "0.10.1", (0, 10, 1)
        try:
            import mircuda_jax
        except ImportError as error:
            print(error)
        print(jax.numpy.arange(4).sum())
    """
    lines = output_of(start_python(code)).splitlines()
    assert lines == ["mircuda_jax needs jax 0.10.2 or later, not 0.10.1", "6"]


def test_no_module_uses_jaxs_private_package():
    def names(node):
        if isinstance(node, ast.ImportFrom):
            return [f"{node.module}.{alias.name}" for alias in node.names]
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        return [ast.unparse(node)] if isinstance(node, ast.Attribute) else []

    paths = list(Path(mx.__file__).parent.rglob("*.py"))
    assert len(paths) > 1
    for path in paths:
        used = [name for node in ast.walk(ast.parse(path.read_text())) for name in names(node)]
        assert not [name for name in used if name.startswith("jax._src")], path


def test_the_command_line_passes_without_a_gpu():
    output = subprocess.check_output(
        [sys.executable, "-m", "mircuda_jax"], env={**os.environ, "JAX_PLATFORMS": "cpu"}, text=True
    )
    assert "no CUDA GPU" in output
    assert output.rstrip().endswith("All checks passed.")


@pytest.mark.parametrize("factor", [1.2, float("nan")])
def test_the_command_line_fails_on_one_wrong_row(monkeypatch, capsys, factor):
    dot = mx.dot

    def spoil_last_row(*args, **kwargs):
        return dot(*args, **kwargs).at[-1].multiply(factor)

    monkeypatch.setattr(mx, "dot", spoil_last_row)
    monkeypatch.setattr(sys, "argv", ["mircuda_jax"])
    for shapes in "CPU_SHAPES", "GPU_SHAPES":
        monkeypatch.setattr(command_line, shapes, [(32, 128, 256)])
    assert command_line.main() == 1
    lines = capsys.readouterr().out.splitlines()
    assert {"FAILED" in line for line in lines if "mx.dot" in line} == {True}
    assert {"FAILED" in line for line in lines if "jnp.dot" in line} == {False}
