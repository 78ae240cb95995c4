"""`accelerate` on the models of Flax NNX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import errors
from support import F32, assert_rows_close, f64, normal, recipe_product, spec
from support.flax import import_nnx

import mircuda_jax as mx

nnx = import_nnx()


class Calls(nnx.Variable):
    pass


class Block(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(jax.random.key(0, impl="unsafe_rbg"))  # quick to compile
        kernel = normal(np.random.default_rng(1), 128, 128, dtype=F32)
        self.linear = nnx.Linear(128, 128, kernel_init=lambda *_: kernel, rngs=rngs)
        self.norm = nnx.BatchNorm(128, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.calls = Calls(jnp.zeros((), jnp.int32))

    def __call__(self, x):
        self.calls[...] += 1
        return self.dropout(self.norm(self.linear(x)))

    def forward(self, x):
        return self(x)


def apply(model, x):
    return model(x)


WAYS = {
    "module": lambda model, x: mx.accelerate(model)(x),
    "method": lambda model, x: mx.accelerate(model.forward)(x),
    "partial": lambda model, x: mx.accelerate(functools.partial(apply, model))(x),
    "keyword": lambda model, x: mx.accelerate(apply)(x=x, model=model),
    "twice": lambda model, x: mx.accelerate(mx.accelerate(model))(x),
    "argument of nnx.jit": lambda model, x: nnx.jit(apply)(mx.accelerate(model), x),
    "method as argument": lambda model, x: nnx.jit(apply)(mx.accelerate(model.forward), x),
    "inside nnx.jit": nnx.jit(mx.accelerate(apply)),
    "around nnx.jit": mx.accelerate(nnx.jit(apply)),
}


@pytest.mark.parametrize("way", WAYS)
def test_updates_reach_the_caller(rng, way):
    x, model, twin = normal(rng, 16, 128, dtype=F32), Block(), Block()
    mean = model.norm.mean
    with jax.default_matmul_precision("highest"):
        for _ in range(2):  # the second call draws another mask
            assert_rows_close(WAYS[way](model, x), f64(twin(x)))
    assert model.calls[...] == 2
    assert model.norm.mean is mean
    assert_rows_close(mean[...], f64(twin.norm.mean[...]))


def test_variables_that_are_references():
    with nnx.var_defaults(ref=True):
        calls = Calls(jnp.zeros(()))

    def count(calls):
        calls[...] += jnp.dot(jnp.ones(8), jnp.ones(8))

    mx.accelerate(count)(calls)
    assert calls[...] == 8


def test_training_step(rng):
    x, model, twin = normal(rng, 128, 128, dtype=F32), Block(), Block()
    twin.linear.dot_general = functools.partial(mx.dot_general, recipe="fp8")

    def loss(model, x):
        return (model(x) * x).sum()

    gradients = nnx.jit(nnx.grad(mx.accelerate(loss, recipe="fp8")))(model, x)
    expected = nnx.jit(nnx.grad(loss))(twin, x)
    assert_rows_close(gradients["linear"]["kernel"][...], f64(expected["linear"]["kernel"][...]))
    assert model.calls[...] == 1


def test_new_attributes_and_returned_objects():
    def grow(model, x):
        model.seen = nnx.Intermediate(model.linear(x))
        return {"same": model, "new": Calls(x + 1), "text": "kept"}

    model, x = Block(), jnp.ones((1, 128))
    result = mx.accelerate(grow)(model, x)
    assert result["same"] is model
    assert (result["new"][...].sum(), result["text"]) == (256, "kept")
    result["new"][...] += 1  # it belongs to the caller's trace
    assert_rows_close(model.seen[...], f64(model.linear.kernel[...]).sum(0)[None])


def test_a_model_from_an_outer_trace_may_be_read_but_not_changed(rng):
    x, model = normal(rng, 16, 128, dtype=F32), Block()
    y = jax.jit(mx.accelerate(model.linear, recipe="fp8"))(x)
    assert_rows_close(y, recipe_product(x, model.linear.kernel[...], "fp8"))
    with pytest.raises(errors.TraceContextError):
        jax.jit(mx.accelerate(model))(x)
    assert model.calls[...] == 0


def test_one_model_may_change_beside_a_frozen_one_from_an_outer_trace():
    student, teacher = Block(), Block().linear
    student.total = jnp.zeros(())  # state that is not a variable

    @mx.accelerate
    def distil(student, teacher):
        student.calls[...] += 1
        student.total += 2
        return teacher(jnp.ones(128))

    nnx.jit(lambda student: distil(student, teacher))(student)
    assert (student.calls[...], student.total) == (1, 2)


def test_explain_changes_nothing_and_names_the_line_that_calls_the_layer():
    line = Block.__call__.__code__.co_firstlineno + 2
    for model in Block(), nnx.eval_shape(Block):
        (product,) = mx.explain(mx.accelerate(model.forward, recipe="fp8"), spec(16, 128))
        assert (product.recipe, product.source) == ("fp8", f"{__file__}:{line}")
        assert isinstance(model.calls.get_value(), jax.ShapeDtypeStruct) or model.calls[...] == 0
