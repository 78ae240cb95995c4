"""`Linear`, `quantize_model`, and our products as the hooks of NNX's own layers."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint
import pytest
from support import (
    BF16,
    F32,
    assert_rows_close,
    assert_same_bits,
    f64,
    families,
    lower_for_cuda,
    normal,
    recipe_product,
    rounded,
    spec,
    uneven,
)
from support.flax import INIT, assert_only_our_kernels, import_nnx, ramp, zero_product

import mircuda_jax as mx
import mircuda_jax.flax

nnx = import_nnx()
Linear, quantize_model = mircuda_jax.flax.Linear, mircuda_jax.flax.quantize_model


def call(model, *args):
    return model(*args)


def is_quantized(layer):
    return isinstance(layer.kernel.get_value(), mx.QuantizedArray)


@pytest.mark.parametrize(
    "keywords",
    [{}, {"dtype": BF16, "use_bias": False}, {"dtype": BF16, "preferred_element_type": F32}],
)
def test_linear_is_nnxs(rng, keywords):
    x = normal(rng, 2, 8, 64)
    ours, theirs = (cls(64, 48, rngs=nnx.Rngs(0), **keywords) for cls in (Linear, nnx.Linear))
    jax.tree.map(assert_same_bits, nnx.state(ours), nnx.state(theirs))
    y, expected = ours(x), theirs(x)
    assert y.dtype == expected.dtype
    assert_rows_close(y, f64(expected), 5e-3)
    assert_only_our_kernels(call, ours, x, count=1)


def test_linear_with_a_recipe_and_an_activation(rng):
    x, keywords = uneven(rng, 128, 256, dtype=F32), {"recipe": "fp8", "activation": jax.nn.relu}
    layer = Linear(256, 128, rngs=nnx.Rngs(0), **INIT, **keywords)
    w, b = layer.kernel[...], layer.bias[...]
    expected = np.maximum(recipe_product(x, w, "fp8") + f64(b), 0)
    assert_rows_close(layer(x), expected)

    gradients = nnx.jit(nnx.grad(lambda layer: layer(x).sum()))(layer)
    is_active = f64(layer(x)) > 0
    assert_rows_close(gradients["kernel"][...], rounded(x, (128, 1)).T @ is_active)


def test_a_hook_of_the_users_own_is_called():
    x, keywords = jnp.ones((2, 8)), {"dot_general": zero_product, "activation": jnp.cos}
    assert (Linear(8, 8, rngs=nnx.Rngs(0), **keywords)(x) == 1).all()
    with pytest.raises(ValueError, match="not both"):
        Linear(8, 8, rngs=nnx.Rngs(0), recipe="fp8", **keywords)
    with pytest.raises(ValueError, match="unknown recipe"):
        Linear(8, 8, rngs=nnx.Rngs(0), recipe="fp4")


def hooked_nnx(dot, einsum):
    keywords = {"rngs": nnx.Rngs(0), **INIT}
    return nnx.Sequential(
        nnx.Linear(32, 32, dot_general=dot, preferred_element_type=F32, **keywords),
        nnx.LinearGeneral(32, (2, 16), dot_general=dot, **keywords),
        nnx.Einsum("bthk,hkd->btd", (2, 16, 32), einsum_op=einsum, **keywords),
        nnx.MultiHeadAttention(
            2, 32, qkv_dot_general=dot, out_dot_general=dot, decode=False, **keywords
        ),
    )


def test_our_products_are_the_hooks_of_nnx_layers(rng):
    x, ours = normal(rng, 2, 8, 32, dtype=F32), hooked_nnx(mx.dot_general, mx.einsum)
    # NNX has no hook for the attention scores.
    assert len(families(call, ours, x)) == 7
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(call)(hooked_nnx(jax.lax.dot_general, jnp.einsum), x)
        assert_rows_close(jax.jit(call)(ours, x), f64(expected))


class Model(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List(
            [
                nnx.Linear(128, 256, rngs=rngs, **INIT),
                Linear(256, 128, activation=jax.nn.relu, recipe="int8", rngs=rngs, **INIT),
                nnx.Linear(128, 8, rngs=rngs, **INIT),
            ]
        )

    def __call__(self, x):
        return functools.reduce(lambda x, layer: layer(x), self.layers, x)


@pytest.mark.parametrize("recipe", ["fp8_tensorwise", "int8"])
def test_a_quantized_layer_gives_the_recipes_product(rng, recipe):
    x, layer = uneven(rng, 16, 256, dtype=F32), nnx.Linear(256, 192, rngs=nnx.Rngs(0), **INIT)
    expected = recipe_product(x, layer.kernel[...], recipe) + f64(layer.bias[...])
    quantize_model(layer, recipe)
    assert_rows_close(nnx.jit(call)(layer, x), expected)


def test_which_layers_are_quantized():
    model, seen = Model(nnx.Rngs(0)), []
    quantize_model(model, where=lambda path: seen.append(path) or path[-1] == 2)
    assert seen == [("layers", 0), ("layers", 1), ("layers", 2)]
    assert list(map(is_quantized, model.layers)) == [False, False, True]
    model = quantize_model(quantize_model(Model(nnx.Rngs(0))))
    assert list(map(is_quantized, model.layers)) == [True, True, False]
    assert [p.recipe for p in mx.explain(model, spec(4, 128))] == ["fp8", "fp8", None]
    head = nnx.eval_shape(lambda: nnx.Linear(128, 32000, rngs=nnx.Rngs(0)))
    assert not is_quantized(quantize_model(head))


@pytest.mark.parametrize(
    ("x_shape", "inputs", "outputs", "keywords", "product"),
    [
        ((16, 256), 256, (4, 48), {}, "td,dhk->thk"),
        ((16, 4, 48), (4, 48), 256, {"axis": (-2, -1)}, "thk,hkd->td"),
        ((4, 16, 64), (4, 64), (2, 80), {"axis": (0, 2)}, "atb,abhk->thk"),
        ((2, 16, 256), 256, (2, 64), {"batch_axis": {0: 2}}, "btd,bdhk->bthk"),
    ],
)
def test_linear_general(rng, x_shape, inputs, outputs, keywords, product):
    layer = nnx.LinearGeneral(
        inputs, outputs, use_bias=False, dtype=BF16, rngs=nnx.Rngs(0), **INIT, **keywords
    )
    x, w = uneven(rng, *x_shape), layer.kernel[...]
    y = nnx.jit(call)(quantize_model(layer), x)
    assert (y.shape, y.dtype) == (np.einsum(product, f64(x), f64(w)).shape, BF16)
    batch, k = x_shape[: len(layer.batch_axis)], np.prod(inputs)
    tokens = (x.swapaxes(0, 1) if product.startswith("atb") else x).reshape(*batch, 16, k)
    expected = recipe_product(tokens, w.reshape(*batch, k, -1), "fp8")
    assert_rows_close(y.reshape(expected.shape), expected)
    assert_only_our_kernels(call, layer, x, count=1)
    assert not re.search(r"(transpose|convert|pad) .*f8E4M3", lower_for_cuda(call, layer, x))


def test_stacked_layers_under_scan_and_vmap(rng):
    @nnx.vmap
    def stack(w):
        return nnx.LinearGeneral(
            (2, 64), (2, 64), axis=(-2, -1), kernel_init=lambda *_: w, rngs=nnx.Rngs(0)
        )

    layers, x = stack(uneven(rng, 3, 128, 128, dtype=F32)), uneven(rng, 16, 2, 64, dtype=F32)
    flat = x.reshape(16, 128)
    expected = [recipe_product(flat, w.reshape(128, 128), "fp8") for w in layers.kernel[...]]
    layers = nnx.merge(*nnx.split(quantize_model(layers)))
    for transform in nnx.vmap, functools.partial(nnx.scan, out_axes=0):
        y = nnx.jit(transform(call, in_axes=(0, None)))(layers, x)
        assert_rows_close(y.reshape(3, 16, 128), np.stack(expected))


def test_the_state_round_trips_through_orbax_into_an_abstract_model(rng, tmp_path):
    def build():
        return quantize_model(Model(nnx.Rngs(0)))

    model, x = build(), normal(rng, 4, 128)
    structure, abstract = nnx.split(nnx.eval_shape(build))
    late = quantize_model(nnx.eval_shape(lambda: Model(nnx.Rngs(0))))
    assert jax.tree.structure(late) == jax.tree.structure(model)
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.state(model))
        checkpointer.wait_until_finished()
        restored = nnx.merge(structure, checkpointer.restore(tmp_path / "model", abstract))
    assert list(map(is_quantized, restored.layers)) == [True, True, False]
    assert_same_bits(nnx.jit(call)(restored, x), nnx.jit(call)(model, x))


def test_shared_weights_stay_shared_and_an_embedding_keeps_its_own():
    model = Model(nnx.Rngs(0))
    model.twin = nnx.Linear(128, 256, rngs=nnx.Rngs(0), **INIT)
    model.table = model.twin.kernel = model.layers[0].kernel
    quantize_model(model)
    assert is_quantized(model.twin)
    assert model.twin.kernel is model.layers[0].kernel
    assert isinstance(model.table.get_value(), jax.Array)


def test_lora_trains_over_a_quantized_layer(rng):
    layer = quantize_model(nnx.LoRALinear(128, 128, lora_rank=4, rngs=nnx.Rngs(0)))
    x = normal(rng, 16, 128, dtype=F32)
    gradient = nnx.grad(lambda layer: layer(x).sum(), argnums=nnx.DiffState(0, nnx.LoRAParam))
    expected = (f64(x) @ f64(layer.lora.lora_a[...])).T @ np.ones((16, 128))
    assert_rows_close(nnx.jit(gradient)(layer)["lora"]["lora_b"][...], expected, 1e-2)


@pytest.mark.parametrize("wrapper", ["WeightNorm", "SpectralNorm"])
def test_normalized_layers_keep_their_weights(rng, wrapper):
    rngs, x = nnx.Rngs(0), normal(rng, 4, 128, dtype=F32)
    first, second = (nnx.Linear(128, 128, rngs=rngs) for _ in range(2))
    model = nnx.Sequential(getattr(nnx, wrapper)(first, rngs=rngs), second)
    with pytest.raises(ValueError, match=f"layer_instance.*{wrapper}"):
        quantize_model(model, where=lambda path: True)
    expected = nnx.clone(model)(x)
    assert_rows_close(quantize_model(model)(x), expected, 0.06)
    assert (is_quantized(first), is_quantized(second)) == (False, True)


@pytest.mark.parametrize("names", [(None, "model", None), (None, None, "model")])
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharding_metadata_is_kept(rng, kind, names):
    def build():
        metadata = {"out_sharding": names, "note": "kept"}
        return nnx.LinearGeneral(
            128, (4, 64), kernel_metadata=metadata, kernel_init=ramp, rngs=nnx.Rngs(0)
        )

    mesh = jax.make_mesh((2,), ("model",), (kind,), devices=jax.devices("cpu")[:2])
    x = np.asarray(uneven(rng, 16, 128, dtype=F32))
    with jax.set_mesh(mesh):
        layer = build()
        expected = recipe_product(x, f64(layer.kernel[...]).reshape(128, 256), "fp8")
        abstract = nnx.eval_shape(lambda: quantize_model(build()))
        for model in quantize_model(layer), abstract:
            assert is_quantized(model)
            assert model.kernel.get_metadata("out_sharding") == (None, "model")
            assert model.kernel.get_metadata("note") == "kept"
        state = nnx.state(layer)
        nnx.update(layer, mx.device_put(state, nnx.get_named_sharding(state, mesh)))
        assert layer.kernel[...].values.sharding.shard_shape((128, 256)) == (128, 128)
        wanted = jax.P(None, "model") if kind.name == "Explicit" else None
        y = nnx.jit(lambda layer, x: layer(x, wanted))(layer, x)
    assert_rows_close(np.asarray(y).reshape(16, 256), expected)


def test_quantize_model_refuses_what_it_cannot_do():
    model = Model(nnx.Rngs(0))
    model.layers[1].kernel = nnx.Param(jnp.zeros((256, 3, 128)))
    with pytest.raises(ValueError, match=r"\('layers', 1\).*leading axes"):
        quantize_model(model)
    assert not is_quantized(model.layers[0])
    with pytest.raises(ValueError, match="already quantized"):
        quantize_model(quantize_model(model.layers[0]), "int8")
    with pytest.raises(ValueError, match="needs a recipe"):
        quantize_model(model, None)
    with pytest.raises(TypeError, match="NNX module"):
        quantize_model({"kernel": jnp.zeros((128, 128))})


def test_explain_takes_a_module_with_state():
    rngs = nnx.Rngs(0)
    layer = nnx.Linear(16, 8, dot_general=mx.dot_general, rngs=rngs)
    (product,) = mx.explain(nnx.Sequential(layer, nnx.Dropout(0.5, rngs=rngs)), spec(4, 16))
    assert (product.m, product.n, product.k) == (4, 8, 16)


def test_precision_and_variables_as_operands(rng):
    x = normal(rng, 5, 128, dtype=F32)
    layer = nnx.Linear(128, 64, dot_general=mx.dot_general, precision="highest", rngs=nnx.Rngs(0))
    assert_rows_close(layer(x), f64(x) @ f64(layer.kernel[...]), 1e-5)
    assert_rows_close(mx.dot(x, layer.kernel), f64(x) @ f64(layer.kernel[...]))
