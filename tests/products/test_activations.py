"""Activations as steps: each one that can be fused agrees with JAX, special values included."""

import functools
import re

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import BF16, F16, F32, f64, kernels, launching, lower_for_cuda, spec

import mircuda_jax as mx
from mircuda_jax import _options
from mircuda_jax._core import steps as _steps
from mircuda_jax._planning.plans import FewRowsPlan

NAMES = """celu elu gelu hard_sigmoid hard_silu hard_tanh identity leaky_relu log_sigmoid log1mexp
    mish relu relu6 selu sigmoid silu soft_sign softplus sparse_plus sparse_sigmoid squareplus
    tanh""".split()  # noqa: SIM905

LIBRARY = {name: getattr(jax.nn, name) for name in NAMES}
LIBRARY["exact gelu"] = functools.partial(jax.nn.gelu, approximate=False)

# Together these use every step. Each has few, so that no error is amplified.
STEPS = {
    **{
        name: getattr(lax, name)
        for name in """neg abs sign floor ceil round sqrt rsqrt exp exp2 expm1 log log1p tanh
            logistic erf erfc atan sinh cosh sin cos""".split()  # noqa: SIM905
    },
    "copy": jax.checkpoint(lax.stop_gradient),
    "rint": jnp.rint,
    "clamp": lambda y: lax.clamp(y.dtype.type(-2), y, y.dtype.type(3)),
    "powers": lambda y: y**-3,
    "pow": lambda y: y**1.5,
    "pow of a constant": lambda y: 0.5**y,
    "sub": lambda y: jnp.float32(2).astype(y.dtype) - y,
    "narrow": lambda y: y.astype(BF16).astype(y.dtype),
    "narrower": lambda y: y.astype(F16).astype(y.dtype),
    "comparisons": lambda y: jnp.where((y > 1) & (y <= 3) | (y < -4) ^ ~(y >= -2), y, 7),
    "equalities": lambda y: y * jnp.where((y == 1) | (y != y), 2, -1) * jnp.isfinite(y),
}

SPECIAL = [
    0.0,
    np.inf,
    np.nan,
    0.5,
    1,
    1.5,
    2.5,
    3,
    1e-20,
    1e-6,
    1e-3,
    7e-3,
    9e-3,
    80,
    1e4,
    3e8,
    1e30,
]
VALUES = np.array([*SPECIAL, *np.linspace(0.01, 9, 64 - len(SPECIAL))], np.float32)
VALUES = np.concatenate([VALUES, -VALUES])


def on_values(activation, dtype):
    """Operands whose product is zero and whose bias has the values, and the expected result."""
    bias = VALUES.astype(dtype)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = activation(jnp.asarray(bias.astype(np.float32) + 0))
    return (jnp.zeros((1, 64), BF16), jnp.zeros((64, bias.size), BF16), bias), np.asarray(expected)


def steps_of(activation):
    layer = functools.partial(mx.linear, activation=activation)
    (kernel,) = kernels(layer, spec(8, 64), spec(64, 64))
    return re.search(r" steps=(\S+)", kernel)[1]


@pytest.mark.interpreted
@pytest.mark.parametrize("name", LIBRARY)
def test_every_elementwise_function_of_jax_nn(name):
    assert steps_of(LIBRARY[name])
    operands, expected = on_values(LIBRARY[name], F32)
    with launching("few_rows"), _options.override(plan=FewRowsPlan(8, 64, 4)):
        y = jax.jit(functools.partial(mx.linear, activation=LIBRARY[name]))(*operands)
        y = f64(y[0])
    size = np.clip(np.abs(np.nan_to_num(VALUES)), 1, 1e30)  # of the terms that may cancel
    np.testing.assert_allclose(y / size, expected / size, rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", [F32, pytest.param(BF16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", STEPS)
def test_every_step(name, dtype):
    """A 16-bit result takes other device functions."""
    operands, expected = on_values(STEPS[name], dtype)
    with launching("few_rows"), _options.override(plan=FewRowsPlan(8, 64, 4)):
        y = f64(jax.jit(functools.partial(mx.linear, activation=STEPS[name]))(*operands)[0])
    floor = 3e-7 if name in ("sin", "cos") else 1e-36
    np.testing.assert_allclose(y, expected, rtol=2e-5 if dtype == F32 else 5e-3, atol=floor)
    zeros = expected == 0
    np.testing.assert_array_equal(np.signbit(y[zeros]), np.signbit(expected[zeros]))


def test_those_cover_every_step():
    used = {step.split(".")[0] for f in STEPS.values() for step in steps_of(f).split(",")}
    assert used | {"add"} == {*_steps.OPERATIONS, "constant"}


def test_constants_are_not_rounded_to_the_layer_s_type():
    assert steps_of(lambda y: y * 0.1) == f"constant.{np.float32(0.1).view(np.uint32)},mul.0.4"


def test_no_name_of_the_user_s_reaches_the_module():
    def secret_name(y):
        return jax.ad_checkpoint.checkpoint_name(jnp.tanh(y), 'secret"); trap(); //')

    layer = functools.partial(mx.linear, activation=jax.jit(secret_name))
    assert steps_of(jax.jit(secret_name)) == "tanh.0"
    assert "secret" not in lower_for_cuda(layer, spec(8, 64), spec(64, 64))
