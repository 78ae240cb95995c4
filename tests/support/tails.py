"""The tails that matter most in a transformer, with random inputs and a float64 reference."""

import dataclasses
import math

import jax
import numpy as np

from mircuda_jax import _options
from mircuda_jax._core.operands import Format
from mircuda_jax._core.steps import Step
from mircuda_jax._core.tail import FIRST_INPUT, Input, Quantized, Store, Sums, Tail
from mircuda_jax._cuda.pointwise import call_pointwise, why_no_kernel
from support.arrays import BF16, E4M3, F32, f64
from support.interpreter.steps import values_of

LINE, SQUARE = Format(np.dtype(E4M3), 1, 128), Format(np.dtype(E4M3), 128, 128)


@dataclasses.dataclass(frozen=True)
class Value:
    """A value of a tail. Operators and calls, as in `x.then("tanh")`, add steps."""

    steps: dict
    first_step: int
    number: int

    def _step(self, name, *operands):
        number = self.steps.setdefault(Step(name, operands), self.first_step + len(self.steps))
        return dataclasses.replace(self, number=number)

    def then(self, name, *others):
        return self._step(name, self.number, *(self._value(x).number for x in others))

    def _value(self, x):
        if isinstance(x, Value):
            return x
        return self._step("constant", np.float32(x).view(np.uint32).item())

    def __add__(self, other):
        return self.then("add", other)

    def __sub__(self, other):
        return self.then("sub", other)

    def __rsub__(self, other):
        return self._value(other) - self

    def __mul__(self, other):
        return self.then("mul", other)


def store(x, dtype=BF16, overwrites=None):
    return Store(x.number, np.dtype(dtype), overwrites)


def sums(x, per):
    return Sums(x.number, per)


def quantized(x, straight=LINE, transposed=LINE, dtype=BF16, scales_k_major=False):
    return Quantized(x.number, np.dtype(dtype), straight, transposed, scales_k_major)


@dataclasses.dataclass(frozen=True)
class Sample:
    """`function` takes the products and then the inputs, and gives the outputs.

    `inputs` has a word for each, such as `tile`, `row.f32`, or `tile.bf16.1` for the second half of
    an array that is twice as wide.
    """

    function: object
    products: int
    inputs: str = ""
    rough: bool = True

    def pointwise(self):
        """The same work, on products that lie in memory as bf16."""
        return dataclasses.replace(self, products=0, inputs="tile " * self.products + self.inputs)

    def _inputs(self):
        for word in self.inputs.split():
            kind, type, half = [*word.split("."), None, None][:3]
            yield (
                kind,
                np.dtype({"f32": F32, "f16": np.float16}.get(type, BF16)),
                half and int(half),
            )

    @property
    def dtypes(self):
        return [dtype for _, dtype, _ in self._inputs()]

    def tail(self, domain):
        inputs = tuple(
            Input(kind, None if half is None else half * domain.columns[0])
            for kind, _, half in self._inputs()
        )
        steps, first_step = {}, FIRST_INPUT + len(inputs)
        numbers = [*range(self.products), *range(FIRST_INPUT, first_step)]
        outputs = self.function(*(Value(steps, first_step, number) for number in numbers))
        return Tail(inputs, tuple(steps), tuple(outputs), self.rough)

    def types(self, domain):
        shapes = {
            "tile": domain.shape,
            "row": (*domain.batch, *domain.rows),
            "column": domain.columns,
            "scalar": (),
        }
        wide = (*domain.shape[:-1], 2 * domain.shape[-1])
        return [
            jax.ShapeDtypeStruct(shapes[kind] if half is None else wide, dtype)
            for kind, dtype, half in self._inputs()
        ]

    def arrays(self, rng, domain):
        """Random inputs, in NumPy."""
        return [
            np.asarray(rng.standard_normal(x.shape)).astype(x.dtype) for x in self.types(domain)
        ]


def pointwise_program(sample, domain, **keywords):
    """A function of the inputs that runs a sample's tail in the pointwise kernel."""
    tail = sample.tail(domain)
    assert why_no_kernel(tail, domain, sample.dtypes, _options.current()) is None
    return lambda *arrays: call_pointwise(tail, domain, arrays, _options.current(), **keywords)


def reference(tail, domain, products, arrays):
    """Each output in float64, in the domain's shapes: a quantized one before it is rounded."""
    shape = tuple(map(math.prod, [domain.batch, domain.rows, domain.columns]))
    first = [*(f64(y).reshape(shape) for y in products), np.nan, np.nan][:FIRST_INPUT]
    for input, x in zip(tail.inputs, arrays, strict=True):
        first.append(np.nan if input is None else _spread(input, f64(x), shape))
    with np.errstate(all="ignore"):
        values = values_of(",".join(map(str, tail.steps)) or "none", first, np.float64)
    results = []
    for output in tail.outputs:
        value = np.broadcast_to(values[output.value], shape)
        if isinstance(output, Sums):
            total = value.sum(2 if output.per == "row" else 1)
            results.append(total.reshape(domain.types_of(output)[0].shape))
        else:
            results.append(value.reshape(domain.shape))
    return results


def _spread(input, x, shape):
    count, m, n = shape
    if input.kind == "tile":
        return x.reshape(count, m, -1)[..., input.first_column or 0 :][..., :n]
    return x.reshape({"row": (-1, m, 1), "column": (-1, 1, n), "scalar": (-1, 1, 1)}[input.kind])


def swiglu(g, u):
    return g * g.then("logistic") * u


def swiglu_gradients(dh, g, u):
    s = g.then("logistic")
    d = dh * u
    return d * s + d * g * (s * (1 - s)), dh * (g * s)


def _gelu_parts(z):
    return z * z, (z * (z * z * 0.035677408 + 0.79788456)).then("tanh")


def gelu(z):
    return z * (_gelu_parts(z)[1] * 0.5 + 0.5)


def gelu_gradient(dh, z):
    square, t = _gelu_parts(z)
    return dh * (t * 0.5 + 0.5 + z * (1 - t * t) * (square * 0.053516112 + 0.39894228))


def exact_gelu(z):
    return z * 0.5 * (z * -0.70710678).then("erfc")


def exact_gelu_gradient(dh, z):
    density = (z * z * -0.5).then("exp") * 0.39894228
    return dh * ((z * -0.70710678).then("erfc") * 0.5 + z * density)


def _bias_gradient(gradient, write):
    def function(dh, z, bias):
        dz = gradient(dh, z + bias)
        return write(dz), sums(dz, "column")

    return function


def _residual(product, bias, x):
    y = (product + bias + x).then("round_to_bf16")
    return store(y), sums(y * y, "row"), sums(y, "row")


def _norm_backward_sums(dy, x, mean, r, gain):
    normed, scaled = (x - mean) * r, dy * gain
    per_row = sums(scaled, "row"), sums(scaled * normed, "row")
    return store(dy), *per_row, sums(dy, "column"), sums(dy * normed, "column")


def _norm_backward(dy, x, skipped, mean, r, first, second, gain):
    dx = skipped + r * (dy * gain - first - (x - mean) * r * second)
    return store(dx), quantized(dx), sums(dx, "column")


def _activated(activation, write):
    return lambda z, bias: [store(z), write(activation(z + bias))]


SAMPLES = {
    "swiglu": Sample(lambda g, u: [store(g), store(u), store(swiglu(g, u))], 2),
    "swiglu fp8": Sample(lambda g, u: [store(g), store(u), quantized(swiglu(g, u))], 2),
    "swiglu serving": Sample(lambda g, u: [store(swiglu(g, u))], 2),
    "swiglu serving fp8": Sample(lambda g, u: [quantized(swiglu(g, u), LINE, None)], 2),
    "swiglu backward": Sample(lambda *x: map(store, swiglu_gradients(*x)), 1, "tile tile"),
    "swiglu backward fp8": Sample(lambda *x: map(quantized, swiglu_gradients(*x)), 1, "tile tile"),
    "gelu": Sample(_activated(gelu, store), 1, "column"),
    "gelu fp8": Sample(_activated(gelu, quantized), 1, "column"),
    "exact gelu": Sample(_activated(exact_gelu, store), 1, "column"),
    "gelu backward": Sample(_bias_gradient(gelu_gradient, store), 1, "tile column"),
    "gelu backward fp8": Sample(_bias_gradient(gelu_gradient, quantized), 1, "tile column"),
    "exact gelu backward fp8": Sample(
        _bias_gradient(exact_gelu_gradient, quantized), 1, "tile column"
    ),
    "residual": Sample(_residual, 1, "column tile"),
    "norm backward sums": Sample(_norm_backward_sums, 1, "tile row.f32 row.f32 column"),
    "weight gradient": Sample(lambda dw: [store(dw, F32)], 1, rough=False),
    "accumulated gradient": Sample(lambda dw, x: [store(dw + x, F32, 0)], 1, "tile.f32", False),
    # These have no product.
    "swiglu halves fp8": Sample(
        lambda g, u: [quantized(swiglu(g, u))], 0, "tile.bf16.0 tile.bf16.1"
    ),
    "gelu alone fp8": Sample(lambda z, bias: [quantized(gelu(z + bias))], 0, "tile column"),
    "norm fp8": Sample(
        lambda x, mean, r, gain, bias: [quantized((x - mean) * r * gain + bias)],
        0,
        "tile row.f32 row.f32 column column",
    ),
    "norm backward fp8": Sample(_norm_backward, 0, "tile " * 3 + "row.f32 " * 4 + "column"),
    "master weight": Sample(lambda w: [quantized(w, SQUARE, SQUARE)], 0, "tile.f32"),
}
