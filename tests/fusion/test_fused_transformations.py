"""A fused function is still a function: whatever JAX can do with the original, it can with it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from support import F32, assert_all_close, assert_same_bits, kernels, normal, spec
from support.flax import import_nnx
from support.fusion import eagerly_fusing

import mircuda_jax as mx


@pytest.fixture(autouse=True)
def fusing():
    with eagerly_fusing():
        yield


@pytest.fixture
def arrays(rng):
    return normal(rng, 40, 128, dtype=F32) / 8, normal(rng, 128, 128, dtype=F32)


def layer(x, w, recipe=None):
    return jax.nn.relu(mx.dot(x, w, recipe=recipe) + 1) * 2


def total(function):
    return lambda *xs: (function(*xs) ** 2).sum()


def is_fused(function, *args):
    """By what is lowered for a GPU, and by what `explain` says."""
    in_kernels = any("fused=true" in kernel for kernel in kernels(function, *args))
    assert in_kernels == any(product.fused for product in mx.explain(function, *args))
    return in_kernels


TRANSFORMATIONS = {
    "grad": lambda f: jax.grad(total(f), (0, 1)),
    "grad of jit": lambda f: jax.grad(total(jax.jit(f)), (0, 1)),
    "grad of checkpoint": lambda f: jax.grad(total(jax.checkpoint(f)), (0, 1)),
    "jvp": lambda f: lambda x, w: jax.jvp(jax.jit(f), (x, w), (x, w)),
    "vmap": lambda f: lambda x, w: jax.vmap(jax.jit(f), (None, 0))(x, jnp.stack([w, -w])),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_a_transformation_sees_the_program_as_it_was_written(arrays, name):
    function = functools.partial(layer, recipe="fp8" if name == "grad of jit" else None)
    fused, plain = (jax.jit(TRANSFORMATIONS[name](f)) for f in (mx.fuse(function), function))
    jax.tree.map(assert_same_bits, fused(*arrays), plain(*arrays))


def test_a_linear_function_is_transposed(arrays):
    x, w = arrays
    fused, plain = (
        jax.linear_transpose(jax.jit(wrap(lambda x: mx.dot(x, w) * 3)), x)(x)
        for wrap in (mx.fuse, lambda f: f)
    )
    assert_all_close(fused, plain)


def test_a_fused_rule_for_a_derivative_is_recomputed(arrays):
    function = jax.custom_jvp(layer, nondiff_argnums=(2,))
    function.defjvp(mx.fuse(lambda _, primals, tangents: jax.jvp(layer, primals, tangents)))
    ours = jax.grad(total(jax.checkpoint(lambda x, w: function(x, w, None))))
    assert_all_close(jax.jit(ours)(*arrays), jax.jit(jax.grad(total(layer)))(*arrays))


def with_own_rule(x, w):
    function = jax.custom_vjp(layer, nondiff_argnums=(2,))
    function.defvjp(lambda x, w, _: (layer(x, w), w), lambda _, w, g: (layer(g, w), w))
    return jax.grad(total(lambda x: function(x, w, None)))(x)


BODIES = {
    "jit": jax.jit(layer),
    "scan": lambda x, w: jax.lax.scan(lambda h, _: (layer(h, w) / 32, h), x, length=2),
    "while": lambda x, w: jax.lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, layer(c[1], w) / 32), (0, x)
    )[1],
    "cond": lambda x, w: jax.lax.cond(x[0, 0] < 9, layer, lambda x, w: x, x, w),
    "checkpoint": jax.grad(total(jax.checkpoint(layer))),
    "custom_vjp": with_own_rule,
    "fuse": mx.fuse(layer),
    "accelerate": mx.accelerate(mx.fuse(layer)),
}


@pytest.mark.interpreted
@pytest.mark.parametrize("name", BODIES)
def test_work_is_found_inside_other_bodies(arrays, name):
    function = BODIES[name]
    assert is_fused(mx.fuse(function), *arrays)
    assert_all_close(jax.jit(mx.fuse(function))(*arrays), jax.jit(function)(*arrays))


def test_accelerate_fuses_the_forward_program_that_it_sees():
    model = mx.accelerate(lambda x, w: jax.nn.gelu(x @ w))
    assert is_fused(model, spec(512, 256), spec(256, 256))
    assert not is_fused(jax.grad(total(model)), spec(512, 256), spec(256, 256))


def test_arguments_and_results_may_be_any_objects(arrays):
    def function(x, *, weights, name):
        return {name: layer(x, weights["w"]), "same": x, "number": 3, "nothing": None}

    x, w = arrays
    found = []
    jax.jit(lambda x: found.append(mx.fuse(function)(x, weights={"w": w}, name="y"))).trace(x)
    assert (sorted(found[0]), found[0]["number"]) == (["nothing", "number", "same", "y"], 3)
    assert_same_bits(mx.fuse(function)(x, weights={"w": w}, name="y")["y"], layer(x, w))
    with pytest.raises(TypeError, match="fuse needs a function"):
        mx.fuse(x)


def test_results_that_go_unused_are_not_computed(arrays):
    both = mx.fuse(lambda x, w: (layer(x, w), layer(w, w)))
    assert len(kernels(lambda x, w: both(x, w)[0], *arrays)) == 1


def test_callbacks_keep_their_order(arrays):
    seen = []

    def function(x, w):
        jax.debug.callback(lambda: seen.append("first"), ordered=True)
        y = layer(x, w)
        jax.debug.callback(lambda y: seen.append(y.shape), y, ordered=True)
        return y

    assert mx.explain(mx.fuse(function), *arrays)[0].fused
    jax.jit(mx.fuse(function))(*arrays)
    jax.effects_barrier()
    assert seen == ["first", (40, 128)]


def test_references_are_updated(arrays):
    def function(reference, x, w):
        reference[...] += layer(x, w)

    reference = jax.new_ref(jnp.ones((40, 128)))
    jax.jit(mx.fuse(function))(reference, *arrays)
    assert_all_close(reference[...], layer(*arrays) + 1)
    (product,) = mx.explain(mx.fuse(lambda x, w: function(jax.new_ref(x), x, w)), *arrays)
    assert "references" in product.why_not_fused


def test_checkify_sees_the_operations(arrays):
    function = jax.jit(mx.fuse(lambda x, w, i: layer(x, w)[i]))
    checked = checkify.checkify(function, checkify.index_checks)
    assert checked(*arrays, 39)[0].get() is None
    assert "out-of-bounds" in checked(*arrays, 40)[0].get()


def test_a_fused_step_is_exported(arrays):
    step = jax.jit(mx.fuse(jax.grad(total(layer), 1)))
    exported = jax.export.export(step, disabled_checks=mx.export_checks())(*arrays)
    assert_same_bits(exported.call(*arrays), step(*arrays))


def test_a_symbolic_shape_is_left_as_it_is(arrays):
    types = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 128"), F32), arrays[1]
    step = jax.jit(mx.fuse(jax.grad(total(functools.partial(layer, recipe="fp8")))))
    with mx.options(fallback="allow"):
        exported = jax.export.export(step, disabled_checks=mx.export_checks())(*types)
    assert np.isfinite(exported.call(*arrays)).all()


def test_a_donated_array_is_updated_in_place():
    step = jax.jit(mx.fuse(lambda w, x, g: w - 0.1 * mx.dot(x.T, g)), donate_argnums=0)
    types = spec(256, 256, dtype=F32), spec(512, 256), spec(512, 256)
    assert (
        "output_operand_alias<" in step.trace(*types).lower(lowering_platforms=("cuda",)).as_text()
    )


def test_numbers_that_print_alike_are_kept_apart(arrays):
    def function(x, w):
        y = mx.dot(x, w)
        return y * np.array(1.001, np.float32) - y * np.array(1.002, np.float32)

    with np.printoptions(precision=1):
        assert_all_close(jax.jit(mx.fuse(function))(*arrays), function(*arrays))


def test_an_nnx_model_takes_its_updates():
    nnx = import_nnx()
    model = nnx.Sequential(nnx.Linear(128, 128, rngs=nnx.Rngs(0)), jax.nn.gelu)
    before = model.layers[0].kernel[...]

    def step(model, x):
        loss = mx.accelerate(lambda model: model(x).sum(), recipe="fp8")
        model.layers[0].kernel[...] -= nnx.grad(loss)(model)["layers"][0]["kernel"][...]

    x = jnp.ones((64, 128))
    assert mx.explain(mx.fuse(step), model, x)[0].fused
    nnx.jit(mx.fuse(step))(model, x)
    assert not np.allclose(model.layers[0].kernel[...], before)


def test_work_is_found_in_what_jax_remat3_hides(arrays):
    step, before = jax.grad(total(jax.checkpoint(layer)), 1), jax.config.jax_remat3
    expected = jax.jit(step)(*arrays)
    jax.config.update("jax_remat3", True)
    try:
        step = mx.fuse(lambda *xs: jax.grad(total(jax.checkpoint(layer)), 1)(*xs))
        assert is_fused(step, *arrays)
        assert_all_close(jax.jit(step)(*arrays), expected)
    finally:
        jax.config.update("jax_remat3", before)
