"""Writes what users may have stored with a release, for `test_stored.py` to open in later ones.

Run it with that release installed, on a CPU, with the oldest supported jax, since no jax reads the
exports of a newer one: `python -P write_fixtures.py 0.1.0`. That folder is commit fa9fbc6's. Never
write a folder again, and never change an entry below: the tests make their inputs with them.
"""

import functools
import gzip
import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import mircuda_jax as mx

BF16, F32 = jnp.bfloat16, jnp.float32
PRESETS = "fp8", "fp8_rowwise", "fp8_tensorwise", "int8"
RECIPE = mx.Recipe(
    gradient_storage=jnp.float8_e5m2, weight_block=(128, 64), power_of_two_scales=True
)


def data(*shape, dtype=BF16, seed=0):
    """Values whose size changes along both axes. NumPy never changes this generator."""
    random = np.random.RandomState([seed, *shape])
    x = random.standard_normal(shape) * random.uniform(0.5, 2, (*shape[:-1], 1))
    return (x * np.linspace(0.5, 2, shape[-1])).astype(dtype)


def sketch(x):
    """Four random sums of each row, which stand for it in far fewer bytes."""
    x = np.asarray(x.dequantize(F32) if isinstance(x, mx.QuantizedArray) else x, np.float64)
    return (x @ np.random.RandomState(0).standard_normal((x.shape[-1], 4))).astype(F32)


def arrays():
    made = {}
    for recipe in PRESETS:
        for name, shape in ("square", (130, 130)), ("tall", (130, 8)), ("cube", (6, 6, 6)):
            q = mx.quantize_weight(data(*shape), recipe)
            made |= {f"{recipe} {name}": q, f"{recipe} {name} mT": q.mT}
    stack = mx.quantize_weight(data(2, 130, 8))
    plain = mx.quantize(data(40, 40, dtype=F32), (16, 16), storage=jnp.float8_e5m2)
    return made | {
        "stack": stack,
        "stack T": stack.T,
        "cube T": made["fp8_rowwise cube"].T,
        "plain": plain,
        "plain T": plain.T,
        "rows": mx.quantize(data(3, 200)),
        "own recipe": mx.quantize_weight(data(130, 70), RECIPE),
    }


def model(kind):
    from flax import nnx

    def ramp(key, shape, dtype):
        return jnp.asarray(data(*shape, dtype=dtype) / 16)

    keywords = {"kernel_init": ramp, "bias_init": ramp, "rngs": nnx.Rngs(0)}
    if kind == "linear":
        return mx.flax.Linear(128, 16, recipe="fp8", activation=jax.nn.gelu, **keywords)
    if kind == "hooks":
        in_fp8 = functools.partial(mx.dot_general, recipe=RECIPE)
        return nnx.Sequential(
            nnx.Linear(128, 16, dot_general=in_fp8, **keywords),
            nnx.Linear(16, 16, dot_general=mx.dot_general, **keywords),
        )
    layers = nnx.Sequential(
        mx.flax.Linear(128, 128, activation=jax.nn.gelu, **keywords),
        nnx.Linear(128, 24, **keywords),
        nnx.LinearGeneral(24, (2, 12), **keywords),
    )
    return mx.flax.quantize_model(layers, where=lambda path: True)


MODELS = "linear", "hooks", "quantized"
TOKENS = data(8, 128, dtype=F32)


def trained(function, **keywords):
    """`function` and its gradients, for the cotangent that comes first."""

    def step(g, *args):
        y, pull_back = jax.vjp(functools.partial(function, **keywords), *args)
        return y, *pull_back(g)

    return step


def layer(x, w, bias, residual, **keywords):
    return mx.linear(x, w, bias, activation=jax.nn.gelu, residual=residual, **keywords)


def ragged_step(recipe, g, x, w, sizes):
    return trained(mx.ragged_dot, group_sizes=sizes, recipe=recipe)(g, x, w)


def offset_groups(x, w, sizes, first):
    return mx.ragged_dot(x, w, sizes, group_offset=first)


def operands(m, n, k, dtype=BF16):
    return data(m, k, dtype=dtype), data(k, n, dtype=dtype, seed=1)


def quantized(x, w, recipe="fp8"):
    return x, mx.quantize_weight(w, recipe)


def programs():
    """Each one's function, and a function that makes its arguments."""
    (x, w), g, few = operands(200, 264, 384), data(200, 264), data(4, 384)
    small, other = (data(384, 264, seed=seed) / np.array(16, BF16) for seed in (1, 2))
    stack, sizes, one = data(3, 384, 264), np.int32([70, 0, 110]), np.int32(1)
    rows = [np.int8(each.astype(F32) * 5) for each in (x, w)]
    return {
        "dense": (mx.dot, lambda: (x, w)),
        "transposed": (lambda x, w: mx.dot(x.T, w.T), lambda: (x.T, w.T)),
        "batched": (mx.matmul, lambda: (data(3, 136, 384), stack)),
        "tf32": (mx.dot, lambda: operands(200, 264, 384, F32)),
        "integers": (functools.partial(mx.dot, preferred_element_type=np.int32), lambda: rows),
        "split": (mx.dot, lambda: operands(256, 256, 8192)),
        "few_rows": (mx.dot, lambda: operands(4, 256, 4096)),
        "few_rows_fp8": (mx.dot, lambda: quantized(*operands(4, 256, 4096))),
        "portable": (
            functools.partial(mx.dot, precision="highest"),
            lambda: operands(9, 7, 5, F32),
        ),
        "quantized_arguments": (mx.dot, lambda: quantized(mx.quantize(x), w)),
        "quantized_results": (lambda x, w: quantized(mx.quantize(x), w), lambda: (x, w)),
        **{f"train_{name}": (trained(mx.dot, recipe=name), lambda: (g, x, w)) for name in PRESETS},
        "indexed": (lambda x, stack, i: mx.dot(x, stack[i]), lambda: (x, stack, one)),
        "indexed_fp8": (lambda x, q, i: mx.dot(x, q[i]), lambda: (*quantized(few, stack), one)),
        "ragged_train": (functools.partial(ragged_step, None), lambda: (g, x, stack, sizes)),
        "ragged_train_fp8": (functools.partial(ragged_step, "fp8"), lambda: (g, x, stack, sizes)),
        "ragged_offset": (offset_groups, lambda: (*quantized(x, stack), np.r_[one, sizes], one)),
        "fused": (layer, lambda: (x, small, g[0], g)),
        "fused_few_rows": (layer, lambda: (*quantized(few, small), g[0], g[:4])),
        "fused_train": (trained(layer), lambda: (g, x, small, g[0], g)),
        "gated": (mx.gated_linear, lambda: (x, small, other)),
        "gated_few_rows": (mx.gated_linear, lambda: (few, small, other)),
        "gated_train_fp8": (trained(mx.gated_linear, recipe="fp8"), lambda: (g, x, small, other)),
    }


def results(tree):
    return jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, mx.QuantizedArray))


def main(folder):
    import orbax.checkpoint
    from flax import nnx

    folder.mkdir()
    made, models = arrays(), {kind: model(kind) for kind in MODELS}
    (folder / "arrays.pickle").write_bytes(pickle.dumps(made))
    (folder / "recipe.pickle").write_bytes(pickle.dumps(RECIPE))
    (folder / "models.pickle").write_bytes(pickle.dumps(models))
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "arrays.orbax", made)
        checkpointer.save(folder / "model.orbax", nnx.state(models["quantized"]))
    for marker in folder.glob("*.orbax/commit_success.txt"):
        marker.write_text("")  # Orbax puts the folder's path there, and never reads it
    expected = {f"array {name}": q for name, q in made.items()}
    expected |= {f"model {kind}": each(TOKENS) for kind, each in models.items()}

    (folder / "exports").mkdir()
    for name, (function, make_arguments) in programs().items():
        jitted, arguments = jax.jit(function), make_arguments()
        export = jax.export.export(
            jitted, platforms=("cpu", "cuda"), disabled_checks=mx.export_checks()
        )
        module = gzip.compress(export(*arguments).serialize(), mtime=0)
        (folder / "exports" / f"{name}.gz").write_bytes(module)
        expected |= {f"{name} {i}": y for i, y in enumerate(results(jitted(*arguments)))}
    np.savez_compressed(folder / "sketches.npz", **{key: sketch(x) for key, x in expected.items()})


if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # which would store this file's path
    main(Path(sys.argv[1]).resolve())
