"""An operand that is a part of another, which a `scan` has sliced, compiles for a GPU."""

import jax
from jax import lax
from support import BF16, h100

import mircuda_jax as mx

LAYERS = {
    "a bias from the weight": lambda x, w: mx.linear(x, w[0], w[1, 0], activation=jax.nn.silu),
    "tokens from the stack": lambda x, w: x + mx.dot(w[0, :24], w[1]),
    "both transposed": lambda x, w: x + mx.dot(w[0].T, w[1].T)[:24],
}


def kernels_of_scans():
    place = jax.sharding.SingleDeviceSharding(h100.devices(1)[0])
    shapes = [jax.ShapeDtypeStruct(x, BF16, sharding=place) for x in [(24, 128), (3, 2, 128, 128)]]

    def kernels(layer):
        step = jax.jit(lambda x, ws: lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0])
        return step.lower(*shapes).compile().as_text().count('custom_call_target="mircuda')

    return {name: kernels(layer) for name, layer in LAYERS.items()}


def test_each_layer_is_one_kernel():
    assert h100.in_compiler_process(kernels_of_scans) == dict.fromkeys(LAYERS, 1)
