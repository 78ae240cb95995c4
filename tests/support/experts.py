"""Layers of experts for the tests, and what they mean, with no sort and no ragged product."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mircuda_jax as mx


def arguments(rng, tokens=(24,), width=32, hidden=48, count=4, k=2, dtype=np.float32, biases=False):
    """The arrays that have gradients, by their names in `moe`, and the experts."""

    def normal(*shape, scale=1.0):
        return jnp.asarray((rng.standard_normal(shape) * scale).astype(dtype))

    arrays = {
        "x": normal(*tokens, width),
        "w_gate": normal(count, width, hidden, scale=width**-0.5),
        "w_up": normal(count, width, hidden, scale=width**-0.5),
        "w_down": normal(count, hidden, width, scale=max(hidden, 1) ** -0.5),
        "weights": jnp.asarray(rng.uniform(0.1, 1, (*tokens, k)).astype(np.float32)),
    }
    if biases:
        arrays |= {"b_gate": normal(count, hidden), "b_up": normal(count, hidden)}
        arrays["b_down"] = normal(count, width)
    return arrays, jnp.asarray(rng.integers(-1, count + 1, (*tokens, k)).astype(np.int32))


def clamped(gate, up):
    """gpt-oss's gating, with a limit that these small values reach."""
    gate, up = jnp.minimum(gate, 1.5), jnp.clip(up, -1.5, 1.5)
    return gate * jax.nn.sigmoid(1.702 * gate) * (up + 1)


def reference(x, w_gate, w_up, w_down, experts, weights, **keywords):
    """Every expert on every token, in f32."""
    activation, gating = keywords.get("activation", jax.nn.silu), keywords.get("gating")

    def linear(a, w, bias):
        w = w.dequantize(np.float32) if isinstance(w, mx.QuantizedArray) else w.astype(np.float32)
        y = jnp.einsum("...ek,ekn->...en", a, w, precision="highest")
        return y if keywords.get(bias) is None else y + keywords[bias]

    count = w_up.shape[0]
    each = jnp.repeat(x[..., None, :].astype(np.float32), count, -2)
    up = linear(each, w_up, "b_up")
    if w_gate is None:
        h = activation(up)
    else:
        gate = linear(each, w_gate, "b_gate")
        h = gating(gate, up) if gating else activation(gate) * up
    is_chosen = (experts - keywords.get("expert_offset", 0))[..., None] == jnp.arange(count)
    shares = jnp.where(is_chosen, weights[..., None], 0).sum(-2)
    return (shares[..., None] * linear(h, w_down, "b_down")).sum(-2).astype(x.dtype)


def with_gradients(function, arrays):
    """`function(arrays)`, and the gradients of a fixed weighted sum of it."""
    y, pull_back = jax.vjp(function, arrays)
    dy = np.cos(np.arange(y.size, dtype=np.float32) ** 1.3).reshape(y.shape)
    return {"y": y, **pull_back(jnp.zeros_like(y) + dy.astype(y.dtype))[0]}


def assert_close(found, expected, tolerance):
    """Each array's error, relative to its norm."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True
    ):
        name = jax.tree_util.keystr(path)
        assert (a.shape, a.dtype) == (b.shape, b.dtype), name
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        error, norm = np.linalg.norm(a - b), np.linalg.norm(b)
        assert error <= tolerance * norm, f"{name} is off by {error:.3g} in {norm:.3g}"


def compare(call, arrays, tolerance, precision="highest"):
    """`call(layer, arrays)` and its gradients, for `mx.moe` and for the reference."""

    def both(arrays):
        layers = mx.moe, reference
        return [with_gradients(lambda a, f=f: call(f, a), arrays) for f in layers]

    with jax.default_matmul_precision(precision):
        found, expected = jax.jit(both)(arrays)
    assert_close(found, expected, tolerance)
    return found, expected


def cases(names, quick, others):
    """Parametrizes a test. Without a GPU, the `others` run only under `--interpret -m gpu`."""
    rows = (x if isinstance(x, tuple) else (x,) for x in others)
    slow = [pytest.param(*row, marks=pytest.mark.gpu) for row in rows]
    return pytest.mark.parametrize(names, [*quick, *slow])
