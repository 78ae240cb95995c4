"""Seeded random layers of experts and routings, against every expert on every token."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import BF16, F16, F32, f64, seeds
from support.decoded import DECODED, weight
from support.experts import arguments, assert_close, reference, with_gradients

import mircuda_jax as mx

pytestmark = pytest.mark.interpreted

MATRICES = "w_gate", "w_up", "w_down"
# Each gives the experts of `[tokens, k]` slots, among `count`.
ROUTINGS = [
    lambda rng, shape, count: rng.integers(count, size=shape),
    lambda rng, shape, count: rng.integers(-2, count + 2, shape),
    lambda rng, shape, count: np.full(shape, rng.integers(count)),
    lambda rng, shape, count: rng.zipf(1.5, shape).clip(0, count) - 1,
    lambda rng, shape, count: np.sort(rng.integers(count, size=shape), None).reshape(shape),
    lambda rng, shape, count: np.where(rng.random(shape) < 0.9, -1, rng.integers(count)),
    lambda rng, shape, count: np.arange(np.prod(shape)).reshape(shape) // 64 % count,
    lambda rng, shape, count: rng.choice([0, count - 1, -(2**31), 2**31 - 1], shape),
]
FORMS = [
    {},
    {"activation": jax.nn.gelu},
    {"gating": lambda gate, up: jnp.tanh(gate) * (up + 1)},
    {"w_gate": None, "activation": jax.nn.gelu},
]
TOLERANCES = {None: 0.02, "int8": 0.06, "fp8": 0.15, "fp8_rowwise": 0.15, "int4_fp8": 0.15}


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", seeds(metafunc, 1))


def test_a_random_routing(seed):
    rng = np.random.default_rng(seed)
    tokens, count, k = (int(2 ** rng.uniform(0, most)) for most in (9.5, 5, 3.2))
    width, hidden = rng.choice([24, 33, 64, 128, 200, 256, 384], 2).tolist()
    dtype, form = (BF16, BF16, F16, F32)[rng.integers(4)], rng.choice(FORMS)
    arrays, _ = arguments(rng, (tokens,), width, hidden, count, k, dtype, rng.random() < 0.5)
    if "w_gate" in form:
        arrays = {name: x for name, x in arrays.items() if not name.endswith("_gate")}
    recipe = rng.choice([None, None, None, None, "fp8", "fp8", "fp8_rowwise", "int8"])
    stored, kind = {}, recipe
    if rng.random() < 0.3:
        recipe, kind = None, rng.choice([*DECODED, "fp8", "act_order"])
        stored = {x: _quantized(rng, arrays.pop(x), kind) for x in MATRICES if x in arrays}
    offset = np.int32(rng.choice([0, 0, 3]))

    @jax.jit
    def ours(arrays, stored, routing):
        return with_gradients(
            lambda a: mx.moe(recipe=recipe, **a, **stored, **routing, **form), arrays
        )

    @jax.jit
    def plain(arrays, stored, routing):
        wide = {name: x.dequantize() for name, x in stored.items()}
        return with_gradients(lambda a: reference(**a, **wide, **routing, **form), arrays)

    for route in ROUTINGS:
        own = route(rng, (tokens, k), count)
        experts = np.where((own < 0) | (own > 2**30), own, own + offset).astype(np.int32)
        given = arrays, stored, {"experts": experts, "expert_offset": offset}
        found, expected = jax.device_get((ours(*given), plain(*given)))
        is_used = (own >= 0) & (own < count)
        assert not found["weights"][~is_used].any()
        assert not any(found[name][~is_used.any(-1)].any() for name in ("y", "x"))
        idle = ~np.isin(np.arange(count), own)
        assert not any(x[idle].any() for name, x in found.items() if name[:2] in ("w_", "b_"))
        assert_close(ours(*given), found, 0)
        # The gradient of a slot's weight is one sum, which may be small by cancellation.
        tolerance, size = TOLERANCES.get(kind, 0.02), np.linalg.norm(f64(expected["y"]))
        shares, right = found.pop("weights"), expected.pop("weights")
        assert np.linalg.norm(shares - right) <= tolerance * (np.linalg.norm(right) + 10 * size)
        assert_close(found, expected, tolerance)


def _quantized(rng, w, kind):
    if kind != "act_order":
        return jax.jit(mx.quantize_weight, static_argnums=1)(w, str(kind))
    q = weight(rng, kind, *w.shape, dtype=w.dtype)
    return jax.tree.map(lambda x: x / 16 if x.dtype == F16 else x, q)
