"""Trains a small transformer whose feed-forward layers are experts, on the bytes of a book.

Each layer is a `mircuda_jax.flax.MoE`, and a balancing loss keeps its router from favouring a few
experts. This writes the loss and the experts' loads, as JSON and as SVG. With no GPU the model is
smaller.
"""

import argparse
import dataclasses
import json
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import train_transformer as dense
from flax import nnx
from matplotlib.figure import Figure

import mircuda_jax as mx


@dataclasses.dataclass(frozen=True)
class Settings(dense.Settings):
    experts: int = 8
    top_k: int = 2
    hidden: int = 256
    balancing: float = 0.02
    recipe: str | None = None


SMALL = Settings(layers=2, width=64, hidden=64, context=64, batch=8, steps=600, rate=4e-3)


class Block(nnx.Module):
    def __init__(self, settings: Settings, rngs: nnx.Rngs) -> None:
        width, sizes = settings.width, (settings.hidden, settings.experts, settings.top_k)
        self.attention_norm = dense.Norm(width, rngs=rngs)
        self.qkv = dense.Linear(width, 3 * width, rngs=rngs)
        self.out = dense.Linear(width, width, rngs=rngs)
        self.experts_norm = dense.Norm(width, rngs=rngs)
        self.experts = mx.flax.MoE(width, *sizes, recipe=settings.recipe, rngs=rngs)

    def __call__(self, x: jax.Array) -> tuple[jax.Array, Any]:
        """Also gives the balancing loss and the loads."""
        qkv = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], 3, -1, dense.HEAD)
        q, k, v = jnp.unstack(qkv, axis=2)
        mixed = jax.nn.dot_product_attention(dense.rotate(q), dense.rotate(k), v, is_causal=True)
        x += self.out(mixed.reshape(x.shape))
        routes = self.experts.route(tokens := self.experts_norm(x))
        return x + self.experts(tokens, routes), (routes.balancing_loss(), routes.loads())


class Transformer(nnx.Module):
    def __init__(self, settings: Settings, rngs: nnx.Rngs) -> None:
        width, keys = settings.width, jax.random.split(rngs(), settings.layers)
        self.embed = nnx.Embed(256, width, dtype=jnp.bfloat16, rngs=rngs)
        self.blocks = nnx.vmap(lambda key: Block(settings, nnx.Rngs(key)))(keys)
        self.norm, self.head = dense.Norm(width, rngs=rngs), dense.Linear(width, 256, rngs=rngs)

    def __call__(self, text: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The loss, the mean balancing loss, and `[layers, experts]` loads."""
        axes: Any = nnx.Carry, 0
        through = nnx.scan(lambda x, block: block(x), in_axes=axes, out_axes=axes)
        x, (imbalances, loads) = through(self.embed(text[:, :-1]), self.blocks)
        logits = self.head(self.norm(x)).astype(jnp.float32)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, text[:, 1:])
        return losses.mean(), imbalances.mean(), loads


def train(text: bytes, settings: Settings) -> dict[str, list[Any]]:
    """Every step's training loss; and now and then the step, its held-out loss and its loads."""
    training, held_out = dense.batches(text, settings)
    steps = settings.steps
    rate = optax.warmup_cosine_decay_schedule(0, settings.rate, steps // 10, steps)
    adamw = optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate, b2=0.95, weight_decay=0.1))

    @nnx.jit
    def start() -> tuple[Transformer, nnx.Optimizer]:
        # This generator compiles several times faster than the default.
        model = Transformer(settings, nnx.Rngs(jax.random.key(0, impl="unsafe_rbg")))
        return model, nnx.Optimizer(model, adamw, wrt=nnx.Param)

    @mx.accelerate
    def objective(model: Transformer, text: jax.Array) -> tuple[jax.Array, jax.Array]:
        loss, imbalance, _ = model(text)
        return loss + settings.balancing * imbalance, loss

    @nnx.jit
    def step(model: Transformer, optimizer: nnx.Optimizer, text: jax.Array) -> jax.Array:
        gradients, loss = mx.fuse(nnx.grad(objective, has_aux=True))(model, text)
        optimizer.update(model, gradients)
        return loss

    @nnx.jit
    def evaluate(model: Transformer, texts: jax.Array) -> Any:
        each = nnx.scan(lambda model, text: model(text), in_axes=(None, 0), out_axes=0)
        return [x.mean(0) for x in each(model, texts)]

    model, optimizer = start()
    cached_step = nnx.cached_partial(step, model, optimizer)
    curves: dict[str, list[Any]] = {"training": [], "steps": [], "held_out": [], "loads": []}
    for part in np.array_split(training, settings.evaluations):
        curves["training"] += map(float, list(map(cached_step, part)))
        loss, _, loads = evaluate(model, held_out)
        curves["steps"].append(len(curves["training"]))
        curves["held_out"].append(float(loss))
        curves["loads"].append(loads.tolist())
    return curves


def plot(curves: dict[str, list[Any]]) -> Figure:
    """The losses, and beside them each layer's shares of the held-out tokens' slots."""
    loads = np.array(curves["loads"]).transpose(1, 2, 0)
    figure = Figure(figsize=(4 + 2 * len(loads), 3.2), layout="constrained")
    of_loss, *of_layers = figure.subplots(1, 1 + len(loads), width_ratios=[2] + [1] * len(loads))
    of_loss.plot(np.arange(1, curves["steps"][-1] + 1), curves["training"], "#9bb8dc", lw=0.8)
    of_loss.plot(curves["steps"], curves["held_out"], "o-", color="#1f5fa8")
    of_loss.set(xlabel="Step", ylabel="Loss, nats per byte")
    of_loss.legend(["training", f"held out: {curves['held_out'][-1]:.3f}"])
    for layer, (axes, shares) in enumerate(zip(of_layers, loads, strict=True)):
        axes.stackplot(curves["steps"], shares)
        axes.set(title=f"Experts' loads, layer {layer}", xlabel="Step", ylim=(0, 1), xmargin=0)
        axes.title.set_fontsize(10)
    return figure


def main() -> None:
    settings = Settings() if jax.default_backend() == "gpu" else SMALL
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("opticks.txt"))
    parser.add_argument("--steps", type=int, default=settings.steps)
    parser.add_argument("--recipe", choices=["fp8"], help="for the experts; by default bf16")
    parser.add_argument("--output", type=Path, default=Path("experts.json"))
    arguments, began = parser.parse_args(), time.perf_counter()
    if arguments.steps < settings.evaluations:
        parser.error(f"--steps must be at least {settings.evaluations}")

    settings = dataclasses.replace(settings, steps=arguments.steps, recipe=arguments.recipe)
    curves = train(arguments.text.read_bytes(), settings)
    arguments.output.write_text(json.dumps(curves) + "\n")
    plot(curves).savefig(arguments.output.with_suffix(".svg"))
    loads = np.array(curves["loads"][-1])
    print(f"{jax.devices()[0].device_kind}, {time.perf_counter() - began:.0f} s")
    print(f"Loss: {curves['training'][0]:.3f} at first, {curves['held_out'][-1]:.3f} held out")
    print(f"Experts' loads: {loads.min():.1%} to {loads.max():.1%}; even is {loads.mean():.1%}")


if __name__ == "__main__":
    main()
