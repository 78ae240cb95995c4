"""Trains gated MLP layers in FP8, with FSDP over one mesh axis and tensor parallelism over another.

Nothing in the model names a mesh axis for the sake of `mx.dot`: it is written as for `jnp.dot`.
With no GPU this runs a small model on eight CPU devices.
"""

import argparse
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import mircuda_jax as mx

Weights = dict[str, jax.Array]

# Each weight is stacked over the layers. "data" splits it only for storage.
WEIGHT_SPECS = {
    "gate": P(None, "data", "model"),
    "up": P(None, "data", "model"),
    "down": P(None, "model", "data"),
}
BATCH_SPEC = P("data")


@dataclasses.dataclass(frozen=True)
class Sizes:
    layers: int = 4
    batch: int = 8
    sequence: int = 2048
    width: int = 4096
    hidden: int = 14336


SMALL = Sizes(layers=2, batch=2, sequence=128, width=256, hidden=512)


def make_mesh(devices: list[Any]) -> jax.sharding.Mesh:
    grid = np.reshape(devices, (-1, math.gcd(len(devices), 4)))
    return jax.sharding.Mesh(grid, ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)


def types(sizes: Sizes, mesh: jax.sharding.Mesh) -> tuple[Any, Any]:
    """The shapes, types and shardings of the weights, and of a batch."""
    wide = sizes.layers, sizes.width, sizes.hidden
    shapes = {"gate": wide, "up": wide, "down": (sizes.layers, sizes.hidden, sizes.width)}

    def array(shape: tuple[int, ...], dtype: Any, spec: P) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))

    weights = {name: array(shapes[name], jnp.float32, spec) for name, spec in WEIGHT_SPECS.items()}
    return weights, array((sizes.batch, sizes.sequence, sizes.width), jnp.bfloat16, BATCH_SPEC)


def layer(x: jax.Array, weights: Weights) -> tuple[jax.Array, None]:
    def dot(x: jax.Array, name: str) -> jax.Array:
        return mx.dot(x, weights[name].astype(x.dtype), recipe="fp8")

    y = x + dot(jax.nn.silu(dot(x, "gate")) * dot(x, "up"), "down")
    return lax.with_sharding_constraint(y, BATCH_SPEC), None


def loss(weights: Weights, x: jax.Array, target: jax.Array) -> jax.Array:
    y, _ = lax.scan(layer, x, weights)
    return jnp.square(y.astype(jnp.float32) - target).mean()


@jax.jit
def train_step(weights: Weights, x: jax.Array, target: jax.Array) -> tuple[Weights, jax.Array]:
    value, gradients = jax.value_and_grad(loss)(weights, x, target)
    return jax.tree.map(lambda w, g: w - 2 * g, weights, gradients), value


def train(sizes: Sizes, mesh: jax.sharding.Mesh, steps: int) -> list[float]:
    """Fits one batch, and returns each step's loss."""
    rng = np.random.default_rng(0)

    def normal(like: jax.ShapeDtypeStruct, scale: float) -> jax.Array:
        values = rng.standard_normal(like.shape, np.float32) * np.float32(scale)
        return jax.device_put(values.astype(like.dtype), like.sharding)

    weight_types, batch = types(sizes, mesh)
    weights = jax.tree.map(lambda w: normal(w, w.shape[1] ** -0.5), weight_types)
    x, target = normal(batch, 1), normal(batch, 1)
    losses = []
    with jax.set_mesh(mesh), mx.options(fallback="error"):
        for _ in range(steps):
            weights, value = train_step(weights, x, target)
            losses.append(float(value))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    steps = parser.parse_args().steps
    jax.config.update("jax_num_cpu_devices", 8)
    mesh = make_mesh(jax.devices())
    losses = train(SMALL if jax.default_backend() == "cpu" else Sizes(), mesh, steps)
    print(f"{dict(mesh.shape)}: the loss went from {losses[0]:.3f} to {losses[-1]:.3f}")


if __name__ == "__main__":
    main()
