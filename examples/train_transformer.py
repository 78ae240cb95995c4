"""Trains a small Flax NNX transformer on the bytes of a book, in bf16 and then in FP8.

Each seed gives a pair of runs that differ in `mx.accelerate`'s recipe alone. One pair is a noisy
measure of so small a model, so the curves are means over the seeds. This writes them, as JSON and
as SVG, and exits with 1 if the final losses on held-out text differ by over 1%.
"""

import argparse
import dataclasses
import functools
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from plot_losses import plot

import mircuda_jax as mx


@dataclasses.dataclass(frozen=True)
class Settings:
    layers: int = 4
    width: int = 256
    context: int = 256
    batch: int = 16
    steps: int = 800
    rate: float = 1e-3
    evaluations: int = 10
    seeds: int = 3
    recipes: tuple[str | None, ...] = (None, "fp8")


HEAD = 64
Linear = functools.partial(
    nnx.Linear, use_bias=False, dtype=jnp.bfloat16, kernel_init=nnx.initializers.normal(0.02)
)
Norm = functools.partial(nnx.RMSNorm, dtype=jnp.bfloat16)


def rotate(x: jax.Array) -> jax.Array:
    angles = jnp.arange(x.shape[1])[:, None, None] * 10000.0 ** -(jnp.arange(0, HEAD, 2) / HEAD)
    (first, second), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
    return rotated.astype(x.dtype)


class Block(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.attention_norm, self.mlp_norm = Norm(width, rngs=rngs), Norm(width, rngs=rngs)
        self.qkv, self.out = Linear(width, 3 * width, rngs=rngs), Linear(width, width, rngs=rngs)
        self.up, self.down = (
            Linear(width, 3 * width, rngs=rngs),
            Linear(3 * width, width, rngs=rngs),
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        qkv = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], 3, -1, HEAD)
        q, k, v = jnp.unstack(qkv, axis=2)
        scores = jnp.einsum("bthd,bshd->bhts", rotate(q), rotate(k)).astype(jnp.float32)
        weights = jax.nn.softmax(scores / HEAD**0.5, where=jnp.tri(x.shape[1], dtype=bool))
        x += self.out(jnp.einsum("bhts,bshd->bthd", weights.astype(v.dtype), v).reshape(x.shape))
        return x + self.down(jax.nn.gelu(self.up(self.mlp_norm(x))))


class Transformer(nnx.Module):
    def __init__(self, settings: Settings, rngs: nnx.Rngs) -> None:
        width, keys = settings.width, jax.random.split(rngs(), settings.layers)
        self.embed = nnx.Embed(256, width, dtype=jnp.bfloat16, rngs=rngs)
        self.blocks = nnx.vmap(lambda key: Block(width, nnx.Rngs(key)))(keys)
        self.norm, self.head = Norm(width, rngs=rngs), Linear(width, 256, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        through = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        x = self.norm(through(self.embed(tokens), self.blocks))
        with jax.named_scope("head"):
            return self.head(x)


def loss(model: Transformer, text: jax.Array) -> jax.Array:
    logits = model(text[:, :-1]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:]).mean()


def batches(text: bytes, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    """Every step's batch, and the held-out batches, which are from each tenth page of the text."""
    page, length = 4096, settings.context + 1
    pages = np.frombuffer(text, np.uint8)[: len(text) // page * page].reshape(-1, page)
    training, held_out = np.delete(pages, np.s_[9::10], 0).ravel(), pages[9::10].ravel()
    count = len(held_out) // (settings.batch * length)
    if not count:
        raise ValueError(f"a text of {len(text)} bytes is too short to hold out a batch")
    starts = np.random.default_rng(0).integers(
        len(training) - length, size=(settings.steps, settings.batch, 1)
    )
    held_out = held_out[: count * settings.batch * length].reshape(count, settings.batch, length)
    return training[starts + np.arange(length)].astype(np.int32), held_out.astype(np.int32)


def compare(text: bytes, settings: Settings) -> dict[str, dict[str, list[Any]]]:
    """For each precision: every step's training loss, (step, held-out loss) now and then, and
    each seed's final held-out loss.
    """
    training, held_out = batches(text, settings)
    rate = optax.warmup_cosine_decay_schedule(
        0, settings.rate, settings.steps // 10, settings.steps
    )
    adamw = optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate, b2=0.95, weight_decay=0.1))

    @nnx.jit
    def start(seed: int) -> tuple[Transformer, nnx.Optimizer]:
        # This generator compiles several times faster than the default.
        model = Transformer(settings, nnx.Rngs(jax.random.key(seed, impl="unsafe_rbg")))
        return model, nnx.Optimizer(model, adamw, wrt=nnx.Param)

    def train(recipe: str | None) -> dict[str, list[Any]]:
        # A vocabulary of bytes is too small for the default rule to leave its head alone.
        fast_loss = mx.accelerate(loss, recipe=recipe, where=lambda p: "head" not in p.scope)
        evaluate = nnx.jit(fast_loss)

        @nnx.jit
        def step(model: Transformer, optimizer: nnx.Optimizer, text: jax.Array) -> jax.Array:
            value, gradients = mx.fuse(nnx.value_and_grad(fast_loss))(model, text)
            optimizer.update(model, gradients)
            return value

        parts = np.array_split(training, settings.evaluations)

        def run(seed: int) -> tuple[list[jax.Array], list[list[jax.Array]]]:
            (model, optimizer), losses, scores = start(seed), [], []
            cached_step = nnx.cached_partial(step, model, optimizer)
            for part in parts:
                losses += map(cached_step, part)
                scores.append([evaluate(model, text) for text in held_out])
            return jax.device_get((losses, scores))

        losses, scores = map(np.float64, zip(*map(run, range(settings.seeds)), strict=True))
        steps = np.cumsum([len(part) for part in parts]).tolist()
        return {
            "training": losses.mean(0).round(4).tolist(),
            "held_out": list(zip(steps, scores.mean((0, 2)).round(5).tolist(), strict=True)),
            "finals": scores[:, -1].mean(1).round(5).tolist(),
        }

    with ThreadPoolExecutor() as threads:  # so that one compiles while the other does
        runs = {recipe or "bf16": threads.submit(train, recipe) for recipe in settings.recipes}
    return {name: run.result() for name, run in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("opticks.txt"))
    parser.add_argument("--steps", type=int, default=Settings.steps)
    parser.add_argument("--seeds", type=int, default=Settings.seeds)
    parser.add_argument("--output", type=Path, default=Path("losses.json"))
    arguments, began = parser.parse_args(), time.perf_counter()
    if arguments.steps < Settings.evaluations:
        parser.error(f"--steps must be at least {Settings.evaluations}")
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")

    settings = Settings(steps=arguments.steps, seeds=arguments.seeds)
    curves = compare(arguments.text.read_bytes(), settings)
    arguments.output.write_text(json.dumps(curves) + "\n")
    plot(curves).savefig(arguments.output.with_suffix(".svg"))
    bf16, fp8 = (curve["held_out"][-1][1] for curve in curves.values())
    print(f"{jax.devices()[0].device_kind}, {time.perf_counter() - began:.0f} s")
    for name, curve in curves.items():
        print(f"{name}, each seed:", *(f"{final:.4f}" for final in curve["finals"]))
    gaps = np.divide(curves["fp8"]["finals"], curves["bf16"]["finals"]) - 1
    print("fp8 over bf16, each seed:", *(f"{gap:+.2%}" for gap in gaps))
    print(f"Held-out loss: bf16 {bf16:.4f}, fp8 {fp8:.4f} ({fp8 / bf16 - 1:+.2%})")
    sys.exit(not abs(fp8 / bf16 - 1) <= 0.01)


if __name__ == "__main__":
    main()
