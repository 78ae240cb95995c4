"""Stock models of each library are quantized, served, saved and got back."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import BF16, F32, assert_same_bits, normal
from support.flax import import_nnx
from support.serving import (
    assert_near,
    assert_reads_in_place,
    every_other_on_a_gpu,
    quantized_paths,
    widened,
)

import mircuda_jax as mx

D, WORDS, TOKENS = 128, 160, np.arange(8)[None] * 20


def every_weight(product):
    return not product.batch


def filled(tree):
    """Random arrays for abstract ones, which compiles no initializer."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: normal(rng, *x.shape, dtype=x.dtype) / 11, tree)


def through_orbax(folder, tree):
    """Restores with no target."""
    with pytest.importorskip("orbax.checkpoint").StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "saved")


def assert_same_tree(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    jax.tree.map(assert_same_bits, found, expected)


@functools.cache
def linen_model(recipe):
    nn = pytest.importorskip("flax.linen")

    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x += nn.MultiHeadDotProductAttention(2, dtype=BF16)(x)
            return x + nn.Dense(D, dtype=BF16)(nn.relu(x)), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            table = nn.Embed(WORDS, D, dtype=BF16)
            axes = {"variable_axes": {"params": 1}, "split_rngs": {"params": True}}
            x, _ = nn.scan(nn.remat(Block), length=2, **axes)(name="blocks")(table(tokens), None)
            return table.attend(x)

    model = Model()
    params = filled(jax.eval_shape(model.init, jax.random.key(0), TOKENS))
    return model, mx.quantize_params(model.apply, params, TOKENS, recipe=recipe, where=every_weight)


@every_other_on_a_gpu("recipe", ["int4", "fp8"])
def test_linen(tmp_path, recipe):
    model, params = linen_model(recipe)
    assert len(quantized_paths(params)) == 6
    assert_reads_in_place(model.apply, params, TOKENS)
    assert_same_tree(mx.from_arrays(through_orbax(tmp_path, mx.to_arrays(params))), params)
    serialization = pytest.importorskip("flax.serialization")
    saved = serialization.msgpack_serialize(mx.to_arrays(params))
    assert_same_tree(mx.from_arrays(serialization.msgpack_restore(saved)), params)


@functools.cache
def nnx_classes():
    nnx = import_nnx()

    class Block(nnx.Module):
        def __init__(self, rngs):
            self.split = nnx.Einsum("btd,hdk->bthk", (2, D, 64), (2, 64), rngs=rngs)
            self.join = nnx.LinearGeneral((2, 64), D, axis=(-2, -1), rngs=rngs)

        def __call__(self, x):
            return x + self.join(nnx.relu(self.split(x)))

    class Model(nnx.Module):
        def __init__(self):
            self.table = nnx.Embed(WORDS, D, rngs=nnx.Rngs(0))
            self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(
                jax.random.split(jax.random.key(0))
            )
            self.calls = nnx.Variable(jnp.zeros(()))

        def __call__(self, tokens):
            self.calls[...] += 1
            step = nnx.remat(lambda block, x: block(x))
            over_blocks = nnx.scan(step, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
            return self.table.attend(over_blocks(self.blocks, self.table(tokens)))

    return nnx, Model


def quantized_nnx(model, recipe):
    return mx.quantize_params(
        type(model).__call__, model, TOKENS, recipe=recipe, where=every_weight
    )


@every_other_on_a_gpu("recipe", ["fp8", "int4"])
def test_nnx(tmp_path, recipe):
    nnx, Model = nnx_classes()
    plain = filled(nnx.eval_shape(Model))
    model = quantized_nnx(plain, recipe)
    assert len(quantized_paths(model)) == 3 and not quantized_paths(plain)
    call, before = nnx.jit(lambda model: model(TOKENS)), float(model.calls[...])
    assert_near(nnx.jit(mx.accelerate(Model.__call__))(model, TOKENS), call(widened(model)))
    assert len(quantized_paths(model)) == 3 and model.calls[...] == np.float32(before) + 1
    assert not mx.explain(mx.accelerate(model), TOKENS).dequantized

    saved = through_orbax(tmp_path, mx.to_arrays(nnx.to_pure_dict(nnx.state(model))))
    structure, state = nnx.split(nnx.eval_shape(Model))
    nnx.replace_by_pure_dict(state, mx.from_arrays(saved))
    assert_same_tree(nnx.state(nnx.merge(structure, state)), nnx.state(model))


@every_other_on_a_gpu("recipe", ["int4", "fp8"])
def test_quantize_model_takes_einsums(recipe):
    nnx, Model = nnx_classes()
    plain = filled(nnx.eval_shape(Model))
    model = mx.flax.quantize_model(nnx.clone(plain), recipe)
    assert quantized_paths(nnx.to_pure_dict(nnx.state(model))) == [
        "blocks/join/kernel",
        "blocks/split/kernel",
    ]
    assert model.blocks.split.kernel.get_value().shape == (2, 2, D, 64)
    call = nnx.jit(lambda model: model(TOKENS))
    found = call(model)
    assert_near(found, call(plain), 0.15)
    assert_near(nnx.jit(mx.accelerate(Model.__call__))(model, TOKENS), found, 1e-5)
    as_released = nnx.eval_shape(lambda: mx.flax.quantize_model(Model(), einsums=False))
    assert len(quantized_paths(as_released)) == 1


@every_other_on_a_gpu("recipe", ["fp8", "nvfp4"])
def test_equinox(tmp_path, recipe):
    eqx = pytest.importorskip("equinox")

    def make():
        key = jax.random.key(0)
        layers = eqx.nn.Embedding(WORDS, D, key=key), eqx.nn.MLP(D, D, 256, 1, key=key)
        return eqx.nn.Sequential([layers[0], eqx.nn.Lambda(layers[1])])

    def forward(model, tokens):
        return jax.vmap(model)(tokens[0])

    abstract = eqx.filter_eval_shape(make)
    types, rest = eqx.partition(abstract, lambda x: isinstance(x, jax.ShapeDtypeStruct))
    model = mx.quantize_params(forward, eqx.combine(filled(types), rest), TOKENS, recipe=recipe)
    assert len(quantized_paths(model)) == 2
    expected = eqx.filter_jit(forward)(widened(model), TOKENS)
    assert_near(eqx.filter_jit(mx.accelerate(forward))(model, TOKENS), expected)
    assert not mx.explain(mx.accelerate(forward), model, TOKENS).dequantized

    like = mx.quantize_params(forward, abstract, TOKENS, recipe=recipe)
    eqx.tree_serialise_leaves(tmp_path / "model.eqx", mx.to_arrays(model))
    own = mx.from_arrays(eqx.tree_deserialise_leaves(tmp_path / "model.eqx", mx.to_arrays(like)))
    saved = through_orbax(tmp_path, mx.to_arrays(eqx.filter(model, eqx.is_array)))
    for copy in own, mx.from_arrays(saved, like):
        assert_same_tree(*(eqx.filter(x, eqx.is_array) for x in (copy, model)))


@pytest.mark.parametrize("converts", [True, False])
def test_plain_functions_and_a_target_of_another_recipe(tmp_path, converts):
    def model(params, x):
        return jax.nn.relu(x @ params[0]) @ params[1]

    types, x = (jax.ShapeDtypeStruct((D, D), F32),) * 2, np.ones((2, D), F32)
    params = mx.quantize_params(model, filled(types), x)
    saved = through_orbax(tmp_path, mx.to_arrays(params) if converts else params)
    assert_same_tree(mx.from_arrays(saved, mx.quantize_params(model, types, x)), params)
    for recipe in "fp8_rowwise", "int4":
        with pytest.raises(ValueError, match=f"'{recipe}'.*" + ("'fp8'" if converts else "recipe")):
            mx.from_arrays(saved, mx.quantize_params(model, types, x, recipe=recipe))
    with pytest.raises(ValueError, match="plain array"):
        mx.from_arrays(saved, types)
