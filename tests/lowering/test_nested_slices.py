"""An operand that is a part of another, which a `scan` has sliced, compiles for a GPU."""

import jax
from jax import lax
from support import h100, spec

import mircuda_jax as mx

LAYERS = {
    "a bias from the weight": lambda x, w: mx.linear(x, w[0], w[1, 0], activation=jax.nn.silu),
    "tokens from the stack": lambda x, w: x + mx.dot(w[0, :24], w[1]),
    "both transposed": lambda x, w: x + mx.dot(w[0].T, w[1].T)[:24],
}


def kernels_of_scans():
    def kernels(layer):
        def step(x, ws):
            return lax.scan(lambda x, w: (layer(x, w), None), x, ws)[0]

        compiled = h100.on_one_card(step, spec(24, 128), spec(3, 2, 128, 128))
        return compiled.as_text().count('custom_call_target="mircuda')

    return {name: kernels(layer) for name, layer in LAYERS.items()}


def test_each_layer_is_one_kernel():
    assert h100.in_compiler_process(kernels_of_scans) == dict.fromkeys(LAYERS, 1)
