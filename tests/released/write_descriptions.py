"""Prints the kernel descriptions that the installed release emits, for every family and feature.

With the release installed, and from outside any checkout:

    python -P tests/released/write_descriptions.py > tests/released/v1.txt

It uses the public interface alone, but for the device to plan for.
"""

import functools
import re

import jax
import jax.numpy as jnp

import mircuda_jax as mx
from mircuda_jax import _options

ROWWISE = mx.Recipe(activation_block=(1, None), weight_block=(None, 1))


def spec(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def weight(*shape, recipe="fp8"):
    return jax.eval_shape(lambda w: mx.quantize_weight(w, recipe), spec(*shape))


def tokens(*shape):
    return jax.eval_shape(mx.quantize, spec(*shape))


def trained(function, count=2, **keywords):
    """The function, and its gradients in the first `count` arguments."""

    def step(*arguments):
        y, pull_back = jax.vjp(
            lambda *first: function(*first, *arguments[count:], **keywords), *arguments[:count]
        )
        return y, pull_back(y)

    return step


def experts_on_a_mesh(x, w, sizes):
    """Each device skips the rows of the experts before its own."""
    mesh = jax.sharding.AbstractMesh((2,), ("experts",), (jax.sharding.AxisType.Auto,))

    def local(x, w, sizes):
        first = jax.lax.axis_index("experts") * len(w)
        return mx.ragged_dot(x, w, sizes, group_offset=first)

    specs = jax.P(), jax.P("experts"), jax.P()
    return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=specs[1])(x, w, sizes)


def gelu_layer(x, w, bias, residual, **keywords):
    return mx.linear(x, w, bias, activation=jax.nn.gelu, residual=residual, **keywords)


def two_of_a_stack(x, stack, i):
    return mx.gated_linear(x, stack[i], stack[i + 1])


def programs():
    x, w, few = spec(4096, 4096), spec(4096, 4096), spec(16, 4096)
    index, sizes, experts = spec(dtype=jnp.int32), spec(8, dtype=jnp.int32), spec(8, 4096, 4096)
    codes, wide = spec(4096, 4096, dtype=jnp.int8), spec(512, 512, dtype=jnp.float32)

    yield trained(mx.dot), x, w
    yield trained(mx.dot, recipe="fp8"), x, w
    yield mx.dot, tokens(4096, 4096), weight(4096, 4096)
    yield mx.dot, spec(510, 4096), weight(4096, 1024)
    yield mx.dot, x, weight(4096, 4096, recipe=ROWWISE)
    yield functools.partial(mx.dot, preferred_element_type=jnp.int32), codes, codes
    yield mx.dot, wide, spec(512, 1027, dtype=jnp.float32)
    yield functools.partial(mx.dot, precision="highest"), wide, wide

    yield mx.dot, spec(256, 65536), spec(65536, 256)
    yield mx.dot, spec(1536, 32768), weight(32768, 4544)

    yield mx.dot, few, w
    yield lambda x, stack, i: mx.dot(x, stack[i]), few, weight(3, 4096, 4096), index
    yield mx.dot, tokens(32, 4096), weight(4096, 4096)
    yield mx.dot, few, weight(4096, 4096, recipe="int8")

    yield trained(mx.ragged_dot), spec(16384, 4096), experts, sizes
    yield trained(mx.ragged_dot, recipe="fp8"), spec(16384, 4096), experts, sizes
    yield functools.partial(mx.ragged_dot, recipe="fp8"), spec(4, 4096), experts, sizes
    yield experts_on_a_mesh, spec(256, 4096), spec(8, 4096, 4096), sizes

    yield gelu_layer, x, w, spec(4096), x
    yield lambda *layer: jax.vjp(gelu_layer, *layer), few, w, spec(4096), few
    yield lambda *layer: jax.vjp(functools.partial(mx.gated_linear, recipe="fp8"), *layer), x, w, w
    yield two_of_a_stack, x, weight(3, 4096, 4096, recipe=ROWWISE), index
    yield two_of_a_stack, few, weight(3, 4096, 4096), index

    yield (
        functools.partial(mx.quantize, power_of_two_scales=True),
        spec(131, 203, dtype=jnp.float32),
    )
    yield mx.dot, spec(4096, 4096), weight(4096, 4096, recipe="int8")
    yield lambda w: jax.tree.leaves(mx.quantize_weight(w, "fp8_rowwise")), w


def descriptions(function, *arguments):
    module = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    return re.findall(r'kernel = "([^"]*)"', module)


if __name__ == "__main__":
    found = [kernel for program in programs() for kernel in descriptions(*program)]
    ampere = type(_options.current().target())(80, 108)
    with _options.override(device=ampere):
        found += descriptions(mx.dot, spec(16, 4096), spec(4096, 4096))
    print("\n".join(sorted(set(found))))
