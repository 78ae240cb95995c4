"""Derivatives of derivatives under a recipe, against the same programs with no recipe."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import E5M2, F32, f64, lower_for_cuda, normal, spec

import mircuda_jax as mx

SIZES = np.array([9, 0, 13], np.int32)

# Each takes [24, 128] tokens and a [128, 128] weight.
PRODUCTS = {
    "dense": mx.dot,
    "ragged": lambda x, w, **how: mx.ragged_dot(x, jnp.stack([w, -w, w.T]), SIZES, **how),
    "linear": lambda x, w, **how: mx.linear(x, w, w[0], activation=jnp.tanh, residual=x, **how),
    "gated": lambda x, w, **how: mx.gated_linear(x, w, w.T, **how),
}


def squares(tree):
    return sum((leaf**2).sum() for leaf in jax.tree.leaves(tree))


def one_pullback_twice(product):
    def penalty(x, w):
        y, pull_back = jax.vjp(product, x, w)
        return squares(pull_back(y)) + squares(pull_back(1000 * y[::-1])) / 1e6

    return jax.grad(penalty, (0, 1))


def a_weight_shared_across_scan(product):
    def loss(x, w):
        return squares(lax.scan(lambda h, _: (h + product(h, w) / 4, None), x, length=3)[0])

    return jax.grad(lambda x, w: squares(jax.grad(loss, (0, 1))(x, w)), (0, 1))


def learning_to_learn(product):
    """The inner gradient is traced before the outer one exists, under `jit` and `checkpoint`."""

    def loss(w, x):
        return squares(jax.checkpoint(product)(x, w)) / x.size

    inner = jax.jit(jax.grad(loss))
    return jax.grad(lambda x, w: loss(w - inner(w, x) / 4, x[::-1]), (0, 1))


def a_third_derivative(product):
    def first(x, w):
        return squares(jax.grad(lambda x: squares(product(x, w)))(x))

    return jax.grad(lambda x, w: squares(jax.grad(first)(x, w)), (0, 1))


def assert_like_no_recipe(rng, program, product, recipe, tolerance=0.12):
    arguments = normal(rng, 24, 128, dtype=F32), normal(rng, 128, 128, dtype=F32) / 12
    ours, plain = (
        jax.jit(program(functools.partial(product, recipe=chosen)))(*arguments)
        for chosen in (recipe, None)
    )
    for actual, expected in zip(ours, plain, strict=True):
        error = np.linalg.norm(f64(actual) - f64(expected)) / np.linalg.norm(f64(expected))
        assert 0 < error < tolerance


@pytest.mark.interpreted
@pytest.mark.parametrize("product", PRODUCTS)
def test_one_pullback_called_twice(rng, product):
    assert_like_no_recipe(rng, one_pullback_twice, PRODUCTS[product], "fp8")


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("program", "product", "recipe"),
    [
        (a_weight_shared_across_scan, "dense", "fp8"),
        (a_weight_shared_across_scan, "gated", "fp8_rowwise"),
        (learning_to_learn, "linear", "fp8_tensorwise"),
        (learning_to_learn, "ragged", mx.Recipe(gradient_storage=E5M2)),
        (a_third_derivative, "dense", "fp8"),
        (a_third_derivative, "dense", "int8"),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_reverse_over_reverse(rng, program, product, recipe):
    assert_like_no_recipe(rng, program, PRODUCTS[product], recipe, 0.16)


def arrays_read_by_the_backward_pass(function, *args):
    """The size and the type of each residual that the compiled pullback would read."""
    y, pull_back = jax.eval_shape(functools.partial(jax.vjp, function), *args)
    text = lower_for_cuda(lambda pull_back, g: pull_back(g), pull_back, y)
    main = text[text.index("@main") :].split("func.func")[0]
    arguments = re.findall(r"(%arg\d+): tensor<([\dx]+)x([a-z]\w+)>", main)[:-1]
    used = [
        (shape, type) for name, shape, type in arguments if len(re.findall(rf"{name}\b", main)) > 1
    ]
    return sorted((np.prod(list(map(int, shape.split("x")))), type) for shape, type in used)


@pytest.mark.parametrize("recipe", ["fp8", "fp8_rowwise", "fp8_tensorwise"])
def test_the_backward_pass_reads_only_fp8_copies_and_scales(recipe):
    x, w = spec(512, 1024), spec(1024, 256)
    read = arrays_read_by_the_backward_pass(functools.partial(mx.dot, recipe=recipe), x, w)
    assert read[2:] == [(w.size, "f8E4M3FN"), (x.size, "f8E4M3FN")]
    assert all(type == "f32" and size <= x.size / 128 for size, type in read[:2])


def test_a_gated_layer_keeps_only_its_products_and_fp8_copies():
    x, w = spec(256, 128), spec(128, 384)
    read = arrays_read_by_the_backward_pass(
        functools.partial(mx.gated_linear, recipe="fp8"), x, w, w
    )
    copies = [(size, "f8E4M3FN") for size in (x.size, w.size, w.size)]
    assert [array for array in read if array[0] > 1024] == [*copies, *[(256 * 384, "bf16")] * 2]
