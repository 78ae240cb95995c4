"""Both fused layers as one function, the same written out, and whether they were fused."""

import functools
import re

import jax
import jax.numpy as jnp

import mircuda_jax as mx
from support import (
    F32,
    assert_rows_close,
    normal,
)

M, N, K = 24, 136, 160


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def count_fused(function, *args):
    found = equations(jax.make_jaxpr(function)(*args).jaxpr)
    return sum(bool("spec" in e.params and e.params["spec"].epilogue) for e in found)


def reasons(function, *args):
    stacks = (e.source_info.name_stack for e in equations(jax.make_jaxpr(function)(*args).jaxpr))
    return {reason for stack in stacks for reason in re.findall(r"unfused\[(.*?)\]", str(stack))}


def assert_trees_close(actual, expected, tolerance=4e-3):
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert got.dtype == wanted.dtype
        assert_rows_close(got, wanted, tolerance)


def layers(linear, gated_linear, activation):
    def both(x, w, up, bias, residual):
        return (
            linear(x, w, bias, activation=activation, residual=residual),
            gated_linear(x, w, up, activation=activation),
        )

    return both


def ours(activation=jax.nn.silu, **keywords):
    functions = (functools.partial(f, **keywords) for f in (mx.linear, mx.gated_linear))
    return layers(*functions, activation)


def written_out(activation=jax.nn.silu, dot=functools.partial(jnp.matmul, precision="highest")):  # noqa: B008
    return layers(
        lambda x, w, bias, activation, residual: activation(dot(x, w) + bias) + residual,
        lambda x, w, up, activation: activation(dot(x, w)) * dot(x, up),
        activation,
    )


def layer_arrays(rng):
    """x, two weights, a bias and a residual, in f32."""
    shapes = (M, K), (K, N), (K, N), (N,), (M, N)
    x, w, up, bias, residual = (normal(rng, *shape, dtype=F32) for shape in shapes)
    return x, w / K**0.5, up / K**0.5, bias, residual
