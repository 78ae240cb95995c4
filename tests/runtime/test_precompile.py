"""`python -m mircuda_jax precompile`."""

import os
import subprocess
import sys

import pytest
from support import kernels, output_of, spec, start_python

import mircuda_jax as mx

pytestmark = pytest.mark.nvrtc


def precompile(cache, *arguments):
    return subprocess.run(
        [sys.executable, "-m", "mircuda_jax", "precompile", *arguments],
        env={**os.environ, "MIRCUDA_JAX_CACHE_DIR": str(cache)},
        capture_output=True,
        text=True,
    )


def test_a_later_process_compiles_nothing(tmp_path):
    shapes = "512x256x256", "4x512x256x256"
    done = precompile(tmp_path, *shapes, "--recipe", "none", "--forward-only")
    assert done.returncode == 0, done.stderr
    assert "[2/2]" in done.stdout and "ragged: compiled" in done.stdout
    (kernel,) = kernels(mx.dot, spec(512, 256), spec(256, 256))
    code = f"""
        from mircuda_jax import _ffi
        from mircuda_jax._cuda import runtime as _runtime
        _runtime.find_toolchain()
        _ffi.fill_cache({kernel!r}, 90)
        print(_ffi.compilation_count())
    """
    assert output_of(start_python(code, MIRCUDA_JAX_CACHE_DIR=tmp_path)) == "0"


@pytest.mark.parametrize(
    ("shape", "message"), [("16x0x16", "is not MxNxK"), ("16x16x16", "Could not fill")]
)
def test_failures_name_their_cause(tmp_path, shape, message):
    (tmp_path / "file").touch()
    done = precompile(tmp_path / "file" / "cache", shape)
    assert done.returncode != 0
    assert message in done.stderr and "Traceback" not in done.stderr


def test_the_kernels_of_one_lowering_are_compiled_by_other_processes(tmp_path):
    code = """
        import jax, mircuda_jax as mx
        from mircuda_jax import _ffi
        from mircuda_jax._cuda import compiling, runtime
        from mircuda_jax._planning.device import H100

        runtime.find_toolchain()
        x = jax.ShapeDtypeStruct((512, 256), "bfloat16")
        step = jax.jit(lambda x: (mx.quantize(x, (1, 128)), mx.quantize(x, (128, 128))))
        with compiling.compiling_together(H100):
            step.trace(x).lower(lowering_platforms=("cuda",))
        print(_ffi.compilation_count())
    """
    assert output_of(start_python(code, MIRCUDA_JAX_CACHE_DIR=tmp_path)) == "0"
    assert len(list(tmp_path.iterdir())) == 2
