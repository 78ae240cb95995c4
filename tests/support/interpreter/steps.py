"""What follows a fused layer's products, after ffi/kernels/epilogue/steps.cuh but exact."""

import math

import ml_dtypes
import numpy as np


def _max(x, y):
    return np.where((x == 0) & (y == 0), x + y, np.maximum(x, y))


STEPS = {
    **{
        name: getattr(np, name)
        for name in ["abs", "floor", "ceil", "sqrt", "pow", "log", "atan", "sinh", "cosh", "cos"]
    },
    **{name: getattr(np, name) for name in ["sin", "exp2", "exp", "tanh", "expm1", "log1p"]},
    "copy": lambda x: x,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "sign": lambda x: np.where(np.abs(x) > 0, np.copysign(1, x), x),
    "max": _max,
    "min": lambda x, y: -_max(-x, -y),
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "is_finite": np.isfinite,
    "select": lambda which, if_false, if_true: np.where(which != 0, if_true, if_false),
    "round_away": lambda x: np.trunc(x + np.copysign(0.5, x.astype(np.float64))),
    "round_to_even": np.rint,
    "round_to_bf16": lambda x: x.astype(ml_dtypes.bfloat16),
    "round_to_f16": lambda x: x.astype(np.float16),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf, [float]),
    "erfc": np.vectorize(math.erfc, [float]),
}


def values_of(text, first, dtype=np.float32):
    """The `first` values, and then one for each step."""
    values = [np.asarray(x, dtype) for x in first]
    for step in [] if text == "none" else text.split(","):
        name, *numbers = step.split(".")
        if name == "constant":
            value = np.uint32(*numbers).view(np.float32)
        else:
            value = STEPS[name](*(values[int(number)] for number in numbers))
        values.append(np.asarray(value, dtype))
    return values
