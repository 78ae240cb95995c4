"""Random layers in each packed format, written from the formats' equations alone."""

from typing import NamedTuple

import jax
import numpy as np

from support.arrays import BF16, E4M3, F16, F32, INT8, f64
from support.checkpoints import load

LEVELS = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
N, K = 32, 256


class Layer(NamedTuple):
    tensors: dict
    settings: dict
    w: np.ndarray
    name: str = "a.weight"

    def load(self, folder, **keywords):
        return load(folder, self.tensors, {"quantization_config": self.settings}, **keywords)

    def changed(self, tensors=(), **settings):
        """A tensor of `None` is removed."""
        merged = self.tensors | {f"a.{name}": x for name, x in dict(tensors).items()}
        kept = {name: x for name, x in merged.items() if x is not None}
        return self._replace(tensors=kept, settings=self.settings | settings)


@jax.jit
def widened(array):
    return array.dequantize(F32)


def words(codes, bits=4, dtype=np.int32):
    count = 8 * np.dtype(dtype).itemsize // bits
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % count)])
    each = codes.reshape(*codes.shape[:-1], -1, count) << bits * np.arange(count)
    return each.sum(-1).astype(dtype)


def _integers(rng, n, k, group, symmetric, reordered, bits=4, dtype=F16, stack=()):
    g = np.arange(k) // (k if group == -1 else group)
    g = rng.permutation(g) if reordered else g
    q, shape = rng.integers(1 << bits, size=(*stack, n, k)), (*stack, n, g.max() + 1)
    z = np.full(shape, 1 << bits - 1) if symmetric else rng.integers(1 << bits, size=shape)
    s = rng.uniform(0.01, 0.1, shape).astype(dtype)
    return q, z, s, g.astype(np.int32), (q - z[..., g]) * f64(s)[..., g]


def gptq(rng, version="gptq", group=128, sym=False, desc_act=False, k=K):
    q, z, s, g, w = _integers(rng, N, k, group, sym, desc_act)
    zeros = (words(z.T).astype(np.int64) - 0x11111111 * (version == "gptq")).astype(np.int32)
    tensors = {"a.qweight": words(q).T, "a.qzeros": zeros, "a.scales": s.T, "a.g_idx": g}
    settings = {"quant_method": "gptq", "bits": 4, "group_size": group, "sym": sym}
    return Layer(tensors, settings | {"desc_act": desc_act, "checkpoint_format": version}, w)


def awq(rng, group=128):
    def interleaved(x):
        return words(x.T.reshape(-1, N // 8, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(-1, N))

    q, z, s, _, w = _integers(rng, N, K, group, False, False)
    tensors = {"a.qweight": interleaved(q), "a.qzeros": interleaved(z), "a.scales": s.T}
    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True}
    return Layer(tensors, settings | {"version": "gemm"}, w)


def one_group(format, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"g": group}}


def compressed(
    rng, bits=4, group=128, symmetric=True, reordered=False, inputs=None, shape=(N, K), packed=True
):
    *stack, n, k = shape
    q, z, s, g, w = _integers(rng, n, k, group, symmetric, reordered, bits, BF16, stack)
    tensors, middle = {"a.weight_scale": s}, 1 << bits - 1
    if packed:
        tensors |= {"a.weight_packed": words(q, bits), "a.weight_shape": np.array(shape)}
    else:
        tensors["a.weight"] = (q - middle).astype(INT8)
    if not symmetric:
        zeros = words(z.mT, bits).mT if packed else (z - middle).astype(INT8)
        tensors["a.weight_zero_point"] = zeros
    if reordered:
        tensors["a.weight_g_idx"] = g
    settings = one_group(
        "pack-quantized" if packed else "int-quantized",
        inputs,
        num_bits=bits,
        type="int",
        symmetric=symmetric,
        strategy="channel" if group == -1 else "group",
        group_size=None if group == -1 else group,
        actorder="group" if reordered else "weight",
    )
    return Layer(tensors, settings, w)


def _floats(rng, shape, group):
    q, counts = rng.integers(16, size=shape), (*shape[:-1], shape[-1] // group)
    if group == 32:
        s = rng.integers(115, 130, counts).astype(np.uint8)
        factors = 2 ** (f64(s) - 127)
    else:  # some are subnormal
        s = rng.integers(127, size=counts).astype(np.uint8).view(E4M3)
        factors = f64(s)
    return words(q, dtype=np.uint8), s, LEVELS[q] * np.repeat(factors, group, -1)


def mxfp4(rng):
    q, s, w = _floats(rng, (N, K), 32)
    weights = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
    settings = one_group("mxfp4-pack-quantized", **weights)
    return Layer({"a.weight_packed": q, "a.weight_scale": s}, settings, w)


def nvfp4(rng):
    (q, s, w), divisor = _floats(rng, (N, K), 16), np.float32([3001.7])
    weights = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
    tensors = {"a.weight_packed": q, "a.weight_scale": s, "a.weight_global_scale": divisor}
    return Layer(tensors, one_group("nvfp4-pack-quantized", weights, **weights), w / f64(divisor))


def modelopt(rng, algorithm="NVFP4"):
    """Its tensor scale is the reciprocal of no f32."""
    (q, s, w), factors = _floats(rng, (N, K), 16), rng.uniform(1e-4, 1e-3, 99).astype(F32)
    factor = np.asarray(factors[1 / (1 / factors) != factors][0])
    tensors = {"a.weight": q, "a.weight_scale": s, "a.weight_scale_2": factor}
    tensors |= {"a.input_scale": factors[0].reshape(())} if algorithm == "NVFP4" else {}
    return Layer(tensors, {"quant_method": "modelopt", "quant_algo": algorithm}, w * f64(factor))


def gpt_oss(rng):
    q, s, w = _floats(rng, (4, N, K), 32)
    tensors = {"a.up_blocks": q.reshape(4, N, -1, 16), "a.up_scales": s}
    tensors["a.up_bias"] = np.ones((4, N), BF16)
    return Layer(tensors, {"quant_method": "mxfp4"}, w, "a.up")


FP8_TOKENS = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
LAYERS = {
    "gptq v1, with borrows": gptq,
    "gptq v1 symmetric": lambda rng: gptq(rng, sym=True),
    "gptq v1 that holds eights": lambda rng: gptq(rng, "gptq_v2", sym=True).changed(
        checkpoint_format=None
    ),
    "gptq v2": lambda rng: gptq(rng, "gptq_v2").changed({"g_idx": None}),
    "gptq whole columns": lambda rng: gptq(rng, group=-1, desc_act=True),
    "gptq act-order": lambda rng: gptq(rng, desc_act=True),
    "gptq act-order symmetric": lambda rng: gptq(rng, sym=True, desc_act=True),
    "gptq groups of 48": lambda rng: gptq(rng, group=48, desc_act=True, k=104),
    "gptq dynamic": lambda rng: gptq(rng).changed(
        group_size=32, sym=True, dynamic={"-:b": {}, "+:a": {"group_size": 128, "sym": False}}
    ),
    "awq": awq,
    "awq in capitals": lambda rng: awq(rng, -1).changed(version="GEMM"),
    "int4": compressed,
    "int4 channel": lambda rng: compressed(rng, group=-1, symmetric=False),
    "int4 padded": lambda rng: compressed(rng, group=32, symmetric=False, shape=(3, 11, 75)),
    "int4 g_idx": lambda rng: compressed(rng, reordered=True),
    "int4 one to a byte": lambda rng: compressed(rng, inputs=FP8_TOKENS, packed=False),
    "int4 unpacked zeros": lambda rng: compressed(rng, symmetric=False, packed=False),
    "int8": lambda rng: compressed(rng, 8),
    "int8 padded": lambda rng: compressed(rng, 8, -1, shape=(11, 75)),
    "int8 with zeros": lambda rng: compressed(rng, 8, 32, symmetric=False, shape=(2, 11, 75)),
    "int8 with unpacked zeros": lambda rng: compressed(
        rng, 8, -1, symmetric=False, inputs={"num_bits": 8, "strategy": "token"}, packed=False
    ),
    "mxfp4": mxfp4,
    "nvfp4": nvfp4,
    "modelopt": modelopt,
    "modelopt weight-only": lambda rng: modelopt(rng, "W4A16_NVFP4"),
    "gpt-oss": gpt_oss,
}
