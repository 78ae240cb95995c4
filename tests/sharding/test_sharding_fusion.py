"""`fuse` on sharded training steps gives the same values, with no more traffic."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from support import BF16, F32, f64
from support.fusion import eagerly_fusing, layer_norm, rms_norm
from support.meshes import AUTO, EXPLICIT, cpu_mesh, giving, run_on, traffic

import mircuda_jax as mx

WIDTH, HIDDEN, TOKENS = 128, 256, (2, 128)

# The specs of the residual stream, of the hidden activations, and of the weights up and down.
LAYOUTS = {
    "data": (P("x"), P("x"), P(), P()),
    "tensor": (P(), P(None, None, "x"), P(None, "x"), P("x")),
    "fully sharded": (P("x"), P("x"), P("x"), P(None, "x")),
}


def decoder(up, down, p, x):
    h = rms_norm(x, p["gain"])
    return x + down(jax.nn.silu(up(h, p["gate"])) * up(h, p["up"]), p["down"])


def encoder(up, down, p, x):
    h = jax.nn.gelu(up(x, p["up"]) + p["up_bias"])
    return layer_norm(x + down(h, p["down"]) + p["down_bias"], p["gain"], 0)


def arrays_and_specs(layout):
    """A block's parameters, and the tokens."""
    rng, (stream, _, up, down) = np.random.default_rng(0), LAYOUTS[layout]
    parts = {
        "gate": ((WIDTH, HIDDEN), up),
        "up": ((WIDTH, HIDDEN), up),
        "down": ((HIDDEN, WIDTH), down),
        "up_bias": ((HIDDEN,), P(*tuple(up)[1:])),
        "down_bias": ((WIDTH,), P()),
        "gain": ((WIDTH,), P()),
    }

    def random(shape):
        scale = shape[0] ** -0.5 if len(shape) == 2 else 1
        return (rng.standard_normal(shape) * scale).astype(BF16)

    parameters = {name: random(shape) for name, (shape, _) in parts.items()}
    specs = {name: spec for name, (_, spec) in parts.items()}
    return (parameters, random((*TOKENS, WIDTH))), (specs, stream)


def training_step(block, recipe, keywords=({}, {})):
    # Without a recipe, `accelerate` would leave such small products to XLA.
    up, down = (functools.partial(jnp.dot if recipe else mx.dot, **x) for x in keywords)

    def loss(parameters, x):
        return jnp.sin(block(up, down, parameters, x).astype(F32) / 4).sum()

    return jax.grad(mx.accelerate(loss, recipe=recipe))


def compare(mesh, step, layout, recipe):
    """Runs the step with `fuse` and without, and gives the fused program's text."""
    arrays, specs = arrays_and_specs(layout)
    leaves, tree = jax.tree.flatten(arrays)

    def run(function):
        def flat(*leaves):
            return function(*tree.unflatten(leaves))

        return run_on(mesh, flat, leaves, jax.tree.leaves(specs), specs[0])

    with eagerly_fusing():
        (found, compiled), (wanted, reference) = run(mx.fuse(step)), run(step)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        error = np.linalg.norm(f64(x) - f64(y))
        assert error <= (0.1 if recipe else 0.02) * np.linalg.norm(f64(y))
    assert traffic(compiled) <= traffic(reference)
    return compiled.as_text()


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("block", "layout", "kind", "recipe"),
    [
        (decoder, "fully sharded", AUTO, None),
        (encoder, "tensor", EXPLICIT, "fp8"),
    ],
)
def test_training_steps(block, layout, kind, recipe):
    mesh, (stream, hidden, *_) = cpu_mesh(kind, x=2), LAYOUTS[layout]
    step = training_step(block, recipe, (giving(mesh, hidden), giving(mesh, stream)))
    assert "steps=" in compare(mesh, step, layout, recipe)


@pytest.mark.interpreted
def test_a_training_step_in_shard_map():
    step = jax.shard_map(training_step(encoder, None), in_specs=(P(), P("x")), out_specs=P())
    assert "_sums." in compare(cpu_mesh(EXPLICIT, x=2), step, "data", None)


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_a_tile_is_added_to_a_split_product_as_on_one_device(dtype):
    """The products are exact. Only a sum that is stored in bf16 may be rounded."""
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-1, 2, (WIDTH, WIDTH)).astype(BF16) for _ in range(2))
    tile = rng.standard_normal((WIDTH, WIDTH)).astype(BF16)

    def layer(x, w, tile):
        y = mx.dot(x, w).astype(dtype) + tile.astype(dtype)
        return y, y * y

    with eagerly_fusing():
        assert mx.explain(mx.fuse(layer), x, w, tile)[0].fused
        specs = P(None, "x"), P("x"), P()
        (y, squares), _ = run_on(cpu_mesh(AUTO, x=2), mx.fuse(layer), (x, w, tile), specs)
    wanted = (f64(x) @ f64(w) + f64(tile)).astype(dtype)
    np.testing.assert_array_equal(f64(y), f64(wanted))
    np.testing.assert_array_equal(f64(squares), f64(wanted * wanted))


def test_work_is_fused_across_a_sharding_constraint_which_still_holds():
    mesh = cpu_mesh(AUTO, x=2)
    by_columns = jax.NamedSharding(mesh, P(None, "x"))

    def layer(x, w):
        return jnp.tanh(jax.lax.with_sharding_constraint(mx.dot(x, w), by_columns))

    x = np.eye(WIDTH, dtype=BF16)
    with eagerly_fusing():
        assert mx.explain(mx.fuse(layer), x, x)[0].fused == "tanh"
        y = jax.jit(mx.fuse(layer))(*jax.device_put((x, x), jax.NamedSharding(mesh, P())))
    assert y.sharding.is_equivalent_to(by_columns, 2)
    np.testing.assert_allclose(f64(y), np.tanh(f64(x)), rtol=2**-8)
