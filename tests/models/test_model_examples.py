"""The examples of whole models, at sizes that need no GPU and no download."""

import importlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.flax import import_nnx

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


@pytest.fixture
def random_gpt2(rng, example):
    width = 128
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
    return example("gpt2").stack_blocks(checkpoint, 2)


def test_gpt2_under_a_recipe(rng, example, random_gpt2, monkeypatch):
    script = example("gpt2_perplexity")
    monkeypatch.setattr(script, "RECIPES", ("fp8",))
    results = script.perplexities(random_gpt2, rng.integers(64, size=(4, 16)), 2)
    assert 0 < abs(results["fp8"] / results["f32"] - 1) < 0.06


def test_gpt2_generates_from_quantized_weights(rng, example, random_gpt2):
    gpt2, prompt, text = example("gpt2"), np.arange(3), rng.integers(64, size=(1, 8))
    found = example("gpt2_generate").serve(random_gpt2, "int8_weights", 2, prompt, 5, text)
    assert found.weight_bytes < 0.35 * sum(x.nbytes for x in jax.tree.leaves(random_gpt2))
    # With no cache and the plain weights, each token is the likeliest, or as good as.
    tokens = np.array([*prompt, *found.tokens])
    logits = np.asarray(jax.jit(gpt2.forward, static_argnums=2)(random_gpt2, tokens, 2)[0])[2:-1]
    assert (logits[range(5), found.tokens] > logits.max(1) - 0.05).all()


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
