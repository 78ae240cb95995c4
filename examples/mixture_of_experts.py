"""Trains a top-k mixture-of-experts layer with `lax.ragged_dot`, then ours in bf16 and in FP8.

The layer learns to imitate another of its kind. This prints each run's time for a step, and its
first and last loss. With no GPU it runs a small layer.
"""

import argparse
import dataclasses
import functools
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

import mircuda_jax as mx

Weights = dict[str, jax.Array]
RaggedDot = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

PRODUCTS: dict[str, RaggedDot] = {
    "lax.ragged_dot": lax.ragged_dot,
    "mx.ragged_dot": mx.ragged_dot,
    "mx.ragged_dot, fp8": functools.partial(mx.ragged_dot, recipe="fp8"),
}


@dataclasses.dataclass(frozen=True)
class Sizes:
    tokens: int = 8192
    width: int = 2048
    hidden: int = 1024
    experts: int = 16
    top: int = 4


SMALL = Sizes(tokens=128, width=64, hidden=32, experts=4, top=2)


def layer(ragged_dot: RaggedDot, top: int, weights: Weights, x: jax.Array) -> jax.Array:
    """Sends each token through its `top` experts. No token is dropped and no group is padded."""
    scores, chosen = lax.top_k(x.astype(jnp.float32) @ weights["router"], top)
    order = jnp.argsort(chosen.ravel())
    sizes = jnp.bincount(chosen.ravel(), length=len(weights["up"]))
    up, down = (weights[name].astype(x.dtype) for name in ("up", "down"))

    gate, value = jnp.split(ragged_dot(x[order // top], up, sizes), 2, axis=-1)
    y = ragged_dot(jax.nn.silu(gate) * value, down, sizes)

    y = y.at[jnp.argsort(order)].get(unique_indices=True).reshape(len(x), top, -1)
    return (y * jax.nn.softmax(scores)[..., None]).sum(1)


@functools.partial(jax.jit, static_argnums=0)
def make_task(sizes: Sizes) -> tuple[Weights, jax.Array, jax.Array]:
    """The starting weights, the tokens, and what a layer with other experts makes of them."""
    keys = iter(jax.random.split(jax.random.key(0, impl="rbg"), 5))

    def matrices(*shape: int) -> jax.Array:
        return jax.random.normal(next(keys), shape) * shape[-2] ** -0.5

    weights = {
        "router": matrices(sizes.width, sizes.experts),
        "up": matrices(sizes.experts, sizes.width, 2 * sizes.hidden),
        "down": matrices(sizes.experts, sizes.hidden, sizes.width),
    }
    teacher = {**weights, "down": matrices(*weights["down"].shape)}
    x = jax.random.normal(next(keys), (sizes.tokens, sizes.width), jnp.bfloat16)
    return weights, x, layer(mx.ragged_dot, sizes.top, teacher, x)


def train(ragged_dot: RaggedDot, sizes: Sizes, steps: int) -> tuple[float, list[float]]:
    """The seconds that a step takes once it is compiled, and each step's loss."""

    def loss(weights: Weights, x: jax.Array, target: jax.Array) -> jax.Array:
        return ((layer(ragged_dot, sizes.top, weights, x) - target) ** 2).sum(-1).mean()

    @functools.partial(jax.jit, donate_argnums=0)
    def step(weights: Weights, x: jax.Array, target: jax.Array) -> tuple[Weights, jax.Array]:
        value, gradients = jax.value_and_grad(loss)(weights, x, target)
        # Descent by the gradient's sign needs no state, and no tuning to the sizes.
        rate = 0.2 / sizes.width
        return jax.tree.map(lambda w, g: w - rate * jnp.sign(g), weights, gradients), value

    weights, x, target = make_task(sizes)
    weights, first = jax.block_until_ready(step(weights, x, target))
    losses, start = [first], time.perf_counter()
    for _ in range(steps):
        weights, value = step(weights, x, target)
        losses.append(value)
    jax.block_until_ready(weights)
    return (time.perf_counter() - start) / steps, list(map(float, losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")
    sizes = Sizes() if jax.default_backend() == "gpu" else SMALL
    print(f"{jax.devices()[0].device_kind}: {sizes}")
    for name, ragged_dot in PRODUCTS.items():
        seconds, losses = train(ragged_dot, sizes, steps)
        print(f"{name:20}{seconds * 1e3:8.2f} ms a step, loss {losses[0]:.2f} to {losses[-1]:.2f}")


if __name__ == "__main__":
    main()
