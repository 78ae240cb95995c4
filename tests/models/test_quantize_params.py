"""`quantize_params` on plain functions: which leaves it takes, and along which axes."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import BF16, F32, assert_same_bits, normal
from support.serving import (
    assert_near,
    assert_reads_in_place,
    every_other_on_a_gpu,
    quantized_paths,
)

import mircuda_jax as mx

D = 128


def scan_over(layer):
    return lambda stack, x: lax.scan(lambda h, w: (layer(w, h), None), x, stack)[0]


def heads_in(w, x):
    return jnp.einsum("thk,hkd->td", x.reshape(-1, 2, 64), w)


def thirds(w, x):
    return sum(x @ part for part in jnp.split(w, 3, 1))


def experts(w, x):
    return lax.ragged_dot(x, w.reshape(2, D, D), jnp.array([3, 5]))


def same(w):
    return w


# A leaf's shape, a model, and the matrices `[..., K, N]` that it must be quantized as.
LAYOUTS = {
    "matrix": ((D, 256), lambda w, x: x @ w, same),
    "outputs first": ((256, D), lambda w, x: jax.vmap(lambda row: w @ row)(x), jnp.transpose),
    "heads out": (
        (2, D, 64),
        lambda w, x: jnp.einsum("td,hdk->thk", x, w),
        lambda w: w.transpose(1, 0, 2).reshape(D, D),
    ),
    "heads in": ((2, 64, D), heads_in, lambda w: w.reshape(D, D)),
    "scanned heads": ((3, 2, 64, D), scan_over(heads_in), lambda w: w.reshape(3, D, D)),
    "one scanned layer": ((1, 2, 64, D), scan_over(heads_in), lambda w: w.reshape(1, D, D)),
    "layers second": (
        (D, 2, D),
        lambda w, x: scan_over(lambda w, h: h @ w)(w.swapaxes(0, 1), x),
        lambda w: w.swapaxes(0, 1),
    ),
    "some layers": ((3, D, D), lambda w, x: scan_over(lambda w, h: h @ w)(w[1:], x), same),
    "cast by a jit": ((2, D, D), lambda w, x: x @ jax.jit(lambda w: w.astype(BF16))(w)[1], same),
    "q, k and v": ((D, 3 * D), thirds, lambda w: w.reshape(D, 3, D).swapaxes(0, 1)),
    "flat experts": ((2 * D, D), experts, lambda w: w.reshape(2, D, D)),
}


@pytest.mark.sweep
@pytest.mark.parametrize("recipe", ["fp8", "int8", "int4"])
@every_other_on_a_gpu("name", LAYOUTS)
def test_a_leaf_is_quantized_along_its_contraction(rng, name, recipe):
    shape, model, as_matrices = LAYOUTS[name]
    w, x = normal(rng, *shape, dtype=F32) / 11, normal(rng, 8, D, dtype=F32)
    q = mx.quantize_params(model, w, x, recipe=recipe)
    assert isinstance(q, mx.QuantizedArray) and (q.shape, q.dtype) == (w.shape, w.dtype)
    both = jax.jit(
        lambda: (as_matrices(q.dequantize()), mx.quantize_weight(as_matrices(w), recipe))
    )
    found, expected = both()
    assert_near(found, expected.dequantize(), 1e-6)
    assert_reads_in_place(model, q, x)


def language_model(params, tokens, scale=1.0):
    x = params["table"][tokens] * scale + params["positions"][: len(tokens)]
    x = (
        jax.nn.relu(x @ params["up"] + params["bias"]) @ params["down"]
        + x @ params["a"] @ params["b"]
    )
    x *= lax.top_k(x @ params["router"], 1)[0]
    return x @ params["table"].T


SHAPES = {"table": (300, D), "positions": (D, D), "up": (D, 256), "bias": (256,), "down": (256, D)}
SHAPES |= {"a": (D, 8), "b": (8, D), "router": (D, D), "unused": (D, D)}
TYPES = {name: jax.ShapeDtypeStruct(shape, F32) for name, shape in SHAPES.items()}
TOKENS = np.arange(8) * 40


def test_the_default_rule_is_accelerates_and_leaves_may_be_abstract():
    found = mx.quantize_params(language_model, TYPES, TOKENS, scale=2.0)
    assert quantized_paths(found) == ["down", "up"]
    assert {name: x.shape for name, x in found.items()} == SHAPES
    assert all(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(found))
    again = mx.quantize_params(
        language_model, found, TOKENS, recipe="int8", where=lambda p: p.n > D
    )
    assert [again[name].recipe.storage for name in ("up", "table")] == [jnp.float8_e4m3fn, np.int8]


@every_other_on_a_gpu("recipe", ["int4", "fp8"])
def test_a_tied_embedding_is_one_quantized_array(rng, recipe):
    params = {name: normal(rng, *shape, dtype=F32) / 11 for name, shape in SHAPES.items()}
    found = mx.quantize_params(
        language_model, params, TOKENS, recipe=recipe, where=lambda p: p.n > D
    )
    assert quantized_paths(found) == ["table", "up"] and found["bias"] is params["bias"]
    assert_reads_in_place(language_model, found, TOKENS)


def test_the_weights_of_our_own_layers_are_found():
    w, x = jax.ShapeDtypeStruct((3, 2, D, D), BF16), jax.ShapeDtypeStruct((8, D), BF16)

    def model(params, x):
        x = mx.linear(x, params["in"][0, 0], x[0], activation=jax.nn.relu)
        weights, chosen = lax.top_k(mx.dot(x, params["router"][0, 0]), 1)
        return mx.moe(x, *params["experts"], chosen, weights)

    found = mx.quantize_params(model, dict.fromkeys(("in", "router", "experts"), w), x)
    assert quantized_paths(found) == ["experts", "in"]
    assert not mx.explain(mx.accelerate(model), found, x).dequantized


def test_a_weight_of_several_axes_is_an_ordinary_quantized_array(rng):
    w, x = normal(rng, 3, 2, 64, D, dtype=F32), normal(rng, 8, 2, 64, dtype=F32)
    q = mx.quantize_params(scan_over(heads_in), w, x.reshape(8, D))

    @jax.jit
    def pairs(q):
        wide, product = q.dequantize(), mx.einsum("thk,hkd->td", x, q[1])
        views = q[1], q.T, q.transpose((0, 3, 1, 2))[2], q.astype(BF16)
        found = [view.dequantize() for view in views], product
        plain = wide[1], wide.T, wide.transpose(0, 3, 1, 2)[2], wide.astype(BF16)
        return found, (list(plain), jnp.einsum("thk,hkd->td", x, wide[1]))

    assert_near(*pairs(q))
    exported = jax.export.deserialize(jax.export.export(jax.jit(lambda q: q))(q).serialize())
    for copy in pickle.loads(pickle.dumps(q)), exported.call(q):
        assert jax.tree.structure(copy) == jax.tree.structure(q)
        jax.tree.map(assert_same_bits, copy, q)
    with pytest.raises(IndexError):
        q[0, 1]


@pytest.mark.sweep
@pytest.mark.parametrize("recipe", ["int8", "int4"])
@pytest.mark.parametrize("how", ["Explicit", "shard_map", "Auto"])
def test_sharded_weights_stay_sharded(rng, how, recipe):
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    kind = jax.sharding.AxisType.Explicit if how == "Explicit" else jax.sharding.AxisType.Auto
    specs = {"in": jax.P(None, "model"), "out": jax.P("model"), "table": jax.P()}

    def layer(w, tokens):
        h = jnp.tanh(jnp.einsum("td,dhk->thk", w["table"][tokens], w["in"]))
        placed = {"out_sharding": jax.P()} if how == "Explicit" else {}
        y = jnp.einsum("thk,hkd->td", h, w["out"], **placed)
        return (lax.psum(y, "model") if how == "shard_map" else y) @ w["table"].T

    is_mapped = how == "shard_map"
    model = (
        jax.shard_map(layer, in_specs=(specs, jax.P()), out_specs=jax.P()) if is_mapped else layer
    )
    shapes = {"in": (D, 4, 64), "out": (4, 64, D), "table": (300, D)}
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (kind,))):
        w = jax.device_put({k: normal(rng, *x, dtype=F32) / 11 for k, x in shapes.items()}, specs)
        q = mx.quantize_params(model, w, TOKENS, recipe=recipe, where=lambda p: True)
        assert quantized_paths(q) == ["in", "out", "table"]
        assert not any(jax.tree.leaves(q[x])[0].is_fully_replicated for x in ("in", "out"))
        assert_reads_in_place(model, q, TOKENS)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"recipe": None}, "needs a recipe"), ({"recipe": "fp3"}, "unknown"), ({"where": 1}, "where")],
)
def test_bad_arguments(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mx.quantize_params(language_model, TYPES, TOKENS, **keywords)
