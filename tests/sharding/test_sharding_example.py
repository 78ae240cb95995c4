"""The example of sharded training: it learns, and each of eight GPUs would run our kernels."""

import runpy
from pathlib import Path

import jax
import pytest
from support import output_of, start_python
from support.interpreter import interpreting
from support.meshes import QUICKLY, kernel_calls, kinds

EXAMPLE = Path(__file__).parents[2] / "examples" / "sharded_training.py"


def assert_every_product_is_ours(text, tokens, width, hidden):
    """For the example on 2 x 4 devices, given one device's sizes.

    A layer has nine products. The layers share a loop, from which XLA may peel an iteration.
    """
    calls = kernel_calls(text)
    found = [types[0] for family, types in calls if family != "quantize"]
    shapes = (tokens, hidden), (tokens, width), (width, hidden), (hidden, width)
    assert len(found) >= 9 and set(found) == {f"bf16[{m},{n}]" for m, n in shapes}
    assert all(types[0].startswith("f8e4m3fn") for family, types in calls if family == "quantize")
    assert len(calls) > len(found) and text.count("a=e4m3") >= len(found)
    assert " dot(" not in text and "__cublas" not in text and "CustomSPMDPartitioning" not in text


def test_the_example_compiles_to_our_kernels_on_each_shard():
    example = runpy.run_path(str(EXAMPLE))
    mesh = example["make_mesh"](jax.devices("cpu"))
    weights, batch = example["types"](example["Sizes"](), mesh)
    with jax.set_mesh(mesh), interpreting():
        compiled = example["train_step"].lower(weights, batch, batch).compile(QUICKLY)
    assert_every_product_is_ours(compiled.as_text(), 8192, 4096, 3584)
    assert set(kinds(compiled)) == {"all-gather", "all-reduce", "reduce-scatter"}


def test_the_example_trains():
    example = runpy.run_path(str(EXAMPLE))
    mesh = example["make_mesh"](jax.devices("cpu"))
    first, *_, last = example["train"](example["SMALL"], mesh, 5)
    assert last < 0.9 * first


@pytest.mark.gpu
def test_the_example_compiles_for_eight_gpus(tmp_path):
    """The other seven are mocked, so nothing may wait for them, as shared autotuning would."""
    code = f"""
    import pathlib, runpy, jax
    jax.config.update("jax_mock_gpu_topology", "8x1x1")
    import mircuda_jax as mx
    example = runpy.run_path({str(EXAMPLE)!r})
    assert [device.platform for device in jax.devices()] == ["gpu"] * 8, jax.devices()
    mesh = example["make_mesh"](jax.devices())
    weights, batch = example["types"](example["Sizes"](), mesh)
    with jax.set_mesh(mesh), mx.options(fallback="error"):
        compiled = example["train_step"].lower(weights, batch, batch).compile()
    pathlib.Path({str(tmp_path / "step.hlo")!r}).write_text(compiled.as_text())
    """
    flags = "--xla_gpu_shard_autotuning=false --xla_gpu_autotune_level=0"
    output_of(start_python(code, XLA_FLAGS=flags))
    text = (tmp_path / "step.hlo").read_text()
    assert_every_product_is_ours(text, 8192, 4096, 3584)
    assert any("all-gather" in line and "f8e4m3fn[" in line for line in text.splitlines())
