"""Seeded random products with weights in every 4-bit and weight-only format, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import BF16, F16, F32, TOLERANCE, assert_all_close, f64, normal, seeds, uneven
from support.decoded import act_order
from support.packed import KINDS, packed_weight
from support.packed_checkpoints import compressed

import mircuda_jax as mx

pytestmark = pytest.mark.interpreted

# Each is a product of tokens `[M, K]` and a stack `[3, K, N]`, for `mx` or for `Plain`.
FORMS = [
    lambda lib, x, w, sizes: lib.dot(x, w[1]),
    lambda lib, x, w, sizes: lib.dot(w[2].T, x.T).T,
    lambda lib, x, w, sizes: lib.dot(x, w[sizes[0] % 3]),
    lambda lib, x, w, sizes: lib.einsum("mk,ekn->emn", x, w),
    lambda lib, x, w, sizes: lib.einsum("emk,enk->emn", jnp.stack([x, -x, x[::-1]]), w.mT),
    lambda lib, x, w, sizes: jax.lax.map(lambda w: lib.dot(x, w), w),
    lambda lib, x, w, sizes: jax.vmap(lambda w: lib.linear(x, w))(w),
    lambda lib, x, w, sizes: lib.ragged_dot(x, w, sizes),
    lambda lib, x, w, sizes: lib.accelerate(lambda x, w: x @ w[0])(x, w),
]


class Plain:
    dot = linear = jnp.dot
    einsum, ragged_dot = jnp.einsum, jax.lax.ragged_dot

    def accelerate(function):
        return function


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", seeds(metafunc, 2))


def random_weight(rng, kind, k, n, dtype, folder):
    if kind == "act-order":
        return act_order(rng, 3, k, n, group=rng.choice([32, 128]), dtype=dtype)
    if kind == "int8 with zeros":
        layer = compressed(rng, 8, int(rng.choice([-1, 32, 128])), False, shape=(3, n, k))
        return layer.load(folder)["a.weight"].astype(dtype).mT
    return packed_weight(rng, kind, 3, k, n, dtype=dtype)


def test_a_random_product_and_its_gradient(seed, tmp_path):
    rng = np.random.default_rng(seed)
    kinds, form = [*KINDS, "act-order", "int8 with zeros"], rng.choice(FORMS)
    kind, dtype = kinds[-seed % len(kinds)], (BF16, BF16, F16, F32)[rng.integers(4)]
    m, n, k = (int(2 ** rng.uniform(low, high)) for low, high in [(0, 9), (0, 9), (3, 10.5)])
    n, k = (size + -size % int(rng.choice([1, 8, 32, 128])) for size in (n, k))
    x, w = uneven(rng, m, k, dtype=dtype), random_weight(rng, kind, k, n, dtype, tmp_path)
    sizes = rng.multinomial(m, rng.dirichlet([0.5] * 4))[:3].astype(np.int32)

    def step(lib, x, w, sizes, g):
        y, pull_back = jax.vjp(lambda x: form(lib, x, w, sizes), x)
        return y, *pull_back(g)

    g = normal(rng, *jax.eval_shape(lambda *xs: form(mx, *xs), x, w, sizes).shape, dtype=dtype)
    found = jax.jit(step, static_argnums=0)(mx, x, w, sizes, g)
    if not w.recipe.weight_only:
        x = jax.jit(lambda x: mx.quantize(x, w.recipe.activation_block).dequantize(F32))(x)
    exact = f64(x), f64(jax.jit(lambda w: w.dequantize(F32))(w)), sizes, f64(g)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(jax.jit(step, static_argnums=0)(Plain, *exact))
    assert_all_close(found, expected, 3 * TOLERANCE[np.dtype(dtype)])
