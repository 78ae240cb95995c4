"""Measures each recipe's error in a layer's three products: `python -m benchmarks.accuracy`.

It runs on any device. An error is |ours - exact| / |exact| over the whole result, where exact is
the float64 product of the same bf16 inputs.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import mircuda_jax as mx

M, N, K = 1024, 1024, 2048

RECIPES = {
    "`None` (bf16)": None,
    **{f'`"{name}"`': name for name in ("fp8", "fp8_rowwise", "fp8_tensorwise", "int8")},
    "`gradient_storage=e5m2`": mx.Recipe(gradient_storage=jnp.float8_e5m2),
    "`power_of_two_scales=True`": mx.Recipe(power_of_two_scales=True),
    "`activation_block=(128, 128)`": mx.Recipe(activation_block=(128, 128)),
    **{f'`"{name}"`': name for name in ("int4", "int4_fp8", "mxfp4", "nvfp4")},
    **{f'`"{name}"`': name for name in ("int8_weights", "fp8_weights")},
}


def errors(recipe: mx.Recipe | str | None, outliers: bool) -> list[float]:
    """Of y, dx and dw. With `outliers`, one feature in 100 is 100 times larger in x and g."""
    rng = np.random.default_rng(0)
    x, w, g = (rng.standard_normal(shape) for shape in ((M, K), (K, N), (M, N)))
    if outliers:
        x[:, ::100] *= 100
        g[:, ::100] *= 100
    inputs = [jnp.asarray(array, jnp.bfloat16) for array in (x, w, g)]
    result, pull_back = jax.vjp(functools.partial(mx.dot, recipe=recipe), *inputs[:2])
    x, w, g = (np.asarray(array, np.float64) for array in inputs)
    pairs = zip((result, *pull_back(inputs[2])), (x @ w, g @ w.T, x.T @ g), strict=True)
    return [
        float(np.linalg.norm(np.asarray(ours, np.float64) - exact) / np.linalg.norm(exact))
        for ours, exact in pairs
    ]


def main() -> None:
    print(f"{jax.devices()[0].device_kind}, {M}x{N}x{K}\n")
    print("| Recipe | y | dx | dw | y, outliers | dx, outliers | dw, outliers |")
    print("|---" * 7 + "|")
    for name, recipe in RECIPES.items():
        cells = [f"{error:.2%}" for outliers in (False, True) for error in errors(recipe, outliers)]
        print(f"| {name} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
