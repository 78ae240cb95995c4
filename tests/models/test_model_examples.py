"""The examples of whole models, at sizes that need no GPU and no download."""

import importlib
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from support.flax import import_nnx

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def test_gpt2_with_random_weights(rng, example, monkeypatch):
    gpt2, width = example("gpt2_perplexity"), 128
    monkeypatch.setattr(gpt2, "RECIPES", ("fp8",))
    shapes = {"wte": (64, width), "wpe": (16, width), "ln_f": (width,)}
    for layer in "h.0", "h.1":
        shapes |= {f"{layer}.{name}": (width,) for name in ("ln_1", "ln_2")}
        shapes |= {f"{layer}.{name}": (width, width) for name in ("attn.c_proj", "mlp.c_proj")}
        shapes |= {f"{layer}.attn.c_attn": (width, 3 * width), f"{layer}.mlp.c_fc": (width, width)}
    checkpoint = {}
    for name, shape in shapes.items():
        weight = rng.normal(0, 0.05, shape) + (len(shape) == 1)
        checkpoint[f"{name}.weight"] = jnp.asarray(weight, np.float32)
        checkpoint[f"{name}.bias"] = np.zeros(shape[-1], np.float32)
    results = gpt2.perplexities(gpt2.stack_blocks(checkpoint, 2), rng.integers(64, size=(4, 16)), 2)
    assert 0 < abs(results["fp8"] / results["f32"] - 1) < 0.06


def test_the_nnx_transformer_learns_in_fp8(example):
    import_nnx()
    training = example("train_transformer")
    settings = training.Settings(
        layers=1,
        width=128,
        context=32,
        batch=4,
        steps=10,
        rate=2e-3,
        evaluations=2,
        seeds=1,
        recipes=("fp8",),
    )
    curves = training.compare((EXAMPLES / "opticks.txt").read_bytes()[:41000], settings)
    assert curves["fp8"]["held_out"][-1][1] < 0.8 * curves["fp8"]["training"][0]
    held_out, _ = training.plot(curves).axes[0].lines
    assert held_out.get_xydata().tolist() == list(map(list, curves["fp8"]["held_out"]))


@pytest.mark.gpu
def test_the_model_of_experts_learns(example):
    import_nnx()
    experts = example("mixture_of_experts")
    settings = experts.Settings(
        layers=1, width=128, context=32, batch=4, steps=20, rate=2e-3, evaluations=2, recipe="fp8"
    )
    curves = experts.train((EXAMPLES / "opticks.txt").read_bytes()[:41000], settings)
    assert curves["held_out"][-1] < 0.8 * curves["training"][0]
    assert np.allclose(np.sum(curves["loads"], -1), 1) and len(experts.plot(curves).axes) == 2
