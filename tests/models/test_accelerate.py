"""`accelerate` reaches every product of a program, and quantizes the right ones."""

import functools
import inspect
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    BF16,
    F32,
    assert_rows_close,
    assert_same_bits,
    f64,
    families,
    kernels,
    launching,
    lower_for_cuda,
    normal,
    recipe_product,
    rounded,
    spec,
    uneven,
)
from support.meshes import cpu_mesh

import mircuda_jax as mx

X, W = spec(64, 256), spec(256, 256)


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


def recipes(function, *args, **keywords):
    return [p.recipe for p in mx.explain(mx.accelerate(function, recipe="fp8", **keywords), *args)]


def with_custom_jvp():
    function = jax.custom_jvp(lambda x, w: x @ w)
    function.defjvp(lambda xs, ts: (function(*xs), 2 * ts[0] @ xs[1]))
    return function


def with_custom_vjp(**keywords):
    function = jax.custom_vjp(lambda x, w: x @ w)
    function.defvjp(lambda x, w: (x @ w, w), lambda w, g: (2 * g @ w.T, None), **keywords)
    return function


def in_shard_map():
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))
    inner = jax.jit(jax.checkpoint(jnp.dot))
    return jax.shard_map(inner, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))


def in_solve(x, w):
    return lax.custom_linear_solve(lambda v: v, x, lambda _, v: v @ w, lambda _, v: 2 * v @ w.T)


# Each makes a function that hides `x @ w`. In the second group a rule doubles the gradient.
NESTS = {
    "jit": lambda: jax.jit(lambda x, w: x @ w),
    "scan": lambda: lambda x, w: lax.scan(lambda h, w: (h @ w, None), x, w[None])[0],
    "cond": lambda: lambda x, w: lax.cond(x[0, 0] < 1e9, lambda: x @ w, lambda: x),
    "checkpoint": lambda: jax.checkpoint(lambda x, w: x @ w),
    "shard_map": in_shard_map,
}
RULES = {
    "custom_jvp": with_custom_jvp,
    "custom_vjp": with_custom_vjp,
    "optimize_remat": lambda: jax.checkpoint(with_custom_vjp(optimize_remat=True)),
    "custom_linear_solve": lambda: in_solve,
}
NESTS |= RULES


@pytest.mark.parametrize("nest", NESTS)
def test_a_product_and_its_gradient_are_quantized_wherever_they_are(rng, nest):
    x, w, g = (uneven(rng, 128, 128, dtype=F32) for _ in range(3))
    model = mx.accelerate(NESTS[nest](), recipe="fp8", weights=1)

    @jax.jit
    def step(x, w, g):
        y, pull_back = jax.vjp(lambda x: model(x, w), x)
        return y, *pull_back(g)

    y, dx = step(x, w, g)
    assert_rows_close(y, recipe_product(x, w, "fp8"))
    assert_rows_close(dx, recipe_product(g, w.T, "fp8") * (2 if nest in RULES else 1))
    assert "dot_general" not in lower_for_cuda(step, x, w, g)


def test_while_loops(rng):
    def loop(x, w):
        def step(carry):
            return carry[0] + 1, carry[1] @ w

        return lax.while_loop(lambda c: (c[0] < 1) & ((c[1] @ w).sum() < 1e30), step, (0, x))[1]

    x, w = uneven(rng, 64, 256), uneven(rng, 256, 256)
    assert recipes(loop, x, w) == ["fp8", "fp8"]
    with launching("quantize"):
        y = mx.accelerate(loop, recipe="fp8", weights=1)(x, w)
    assert_rows_close(y, recipe_product(x, w, "fp8"))


def test_with_no_recipe_the_answer_is_jaxs(rng):
    def loss(w, x):
        h = jax.nn.relu(jnp.einsum("btd,dhk->bthk", x, w))
        return jax.nn.softmax(jnp.einsum("bthk,bshk->bhts", h, h) / 64).var()

    x, w = normal(rng, 2, 16, 32, dtype=F32), normal(rng, 32, 2, 16, dtype=F32) / 4
    with jax.default_matmul_precision("highest"), mx.options(batch_invariant=True):  # takes all
        expected = jax.jit(jax.grad(loss))(w, x)
        for ours in jax.grad(mx.accelerate(loss)), mx.accelerate(jax.grad(loss)):
            assert "dot_general" not in lower_for_cuda(ours, w, x)
            assert_rows_close(jax.jit(ours)(w, x), f64(expected), 1e-3)


def test_the_default_rule():
    def recipe_of(k, n, dtype=BF16, **keywords):
        dot = functools.partial(jnp.dot, **keywords)
        return recipes(dot, spec(8, k, dtype=dtype), spec(k, n, dtype=dtype))[0]

    assert [recipe_of(128, n) for n in (127, 128, 31999, 32000)] == [None, "fp8", "fp8", None]
    assert recipe_of(127, 128) is None
    assert recipe_of(128, 128, F32, precision="high") == "fp8"
    assert recipe_of(128, 128, jnp.int8, preferred_element_type=F32) is None
    assert recipe_of(128, 128, jnp.float8_e4m3fn, preferred_element_type=F32) is None


def test_where_replaces_the_rule_of_sizes_and_no_other():
    seen = []

    def model(x, w):
        with jax.named_scope("block"):
            y = jax.jit(jax.named_call(jnp.matmul, name="router"))(x, w[:, :8])
        with jax.default_matmul_precision("highest"):
            exact = x @ w
        model.line = next_line()
        z = jnp.einsum("mk,kn->mn", x, w)
        batched = jnp.matmul(jnp.stack([x, x]), jnp.stack([w, w]))
        return y, z, exact, batched, jnp.dot(x, w, precision="F32_F32_F32")

    def where(product):
        seen.append(product)
        return "router" in product.scope

    assert recipes(model, X, W, where=where) == ["fp8", None, None, None, None]
    sizes = [(p.m, p.n, p.k, p.batch) for p in seen]
    assert sizes == [(64, 8, 256, ()), (64, 256, 256, ())]
    assert (seen[0].scope, seen[1].source) == ("block/router", model.line)


def test_one_body_in_two_scopes_is_decided_twice():
    layer = jax.jit(lambda x, w: x @ w)

    def model(x, w):
        return jax.named_call(layer, name="a")(x, w) + jax.named_call(layer, name="b")(x, w)

    assert recipes(model, X, W, where=lambda p: p.scope.startswith("b")) == [None, "fp8"]


def test_explain_gives_the_users_line_for_a_product_and_its_gradients():
    def loss(x, w):
        with jax.named_scope("first"):
            loss.first = next_line()
            h = x @ w
        loss.second = next_line()
        return (h @ w).astype(F32).sum()

    for recipe in None, "fp8":
        products = mx.explain(jax.grad(mx.accelerate(loss, recipe=recipe), (0, 1)), X, W)
        first, second = loss.first, loss.second
        assert [p.source for p in products] == [first, second, second, second, first, first]
        assert ["first" in p.scope for p in products] == [True, False, False, False, True, True]


@pytest.mark.parametrize(
    ("function", "left_block"),
    [
        (lambda x, w: (x @ w.T).T.T, (1, 128)),
        (functools.partial(jnp.einsum, "mk,nk->nm"), (1, 128)),
        (functools.partial(jnp.einsum, "km,kn->mn"), (128, 1)),
    ],
)
def test_a_weight_has_its_blocks_in_any_form_of_product(rng, function, left_block):
    x, w = uneven(rng, 256, 256), uneven(rng, 256, 256)
    with jax.default_matmul_precision("highest"):
        expected = function(*(np.float32(rounded(*a)) for a in ((x, left_block), (w, (128, 128)))))
    assert_rows_close(mx.accelerate(function, recipe="fp8", weights=1)(x, w), f64(expected))


@pytest.mark.parametrize("inside", [True, False])
def test_tokens_stay_independent_when_the_weight_comes_first(rng, inside):
    first, second, x = (normal(rng, 128, 128) for _ in range(3))

    def layers(token):
        return second @ jax.nn.relu(first @ token)

    fp8 = functools.partial(mx.accelerate, recipe="fp8", where=lambda _: True)
    model = jax.jit(fp8(jax.vmap(layers)) if inside else jax.vmap(fp8(layers)))
    assert [(p.recipe, p.batch) for p in mx.explain(model, x)] == [("fp8", ())] * 2
    assert_same_bits(model(x.at[0].multiply(1000))[1:], model(x)[1:])


def test_our_own_products_stay_as_they_are():
    def model(x, w):
        kept = mx.accelerate(jnp.dot)(x, w)
        left = mx.accelerate(jnp.dot)(x.astype(F32), w)  # to XLA
        return mx.dot(x, w), mx.dot(x, w, recipe="int8"), kept, left, x @ w

    assert recipes(model, X, W) == [None, None, None, "int8", "fp8"]


def test_arguments_and_results_need_not_be_arrays(rng):
    @functools.partial(mx.accelerate, recipe="fp8", weights=1)
    def model(x, layers, *, name, scale=np.float32(1), key=None):  # noqa: B008
        """Its documentation."""
        for w in layers["weights"][: layers["count"]]:
            x = x @ w
        return {
            "y": x,
            "name": name,
            "key": jax.random.split(key),
            "one": jnp.ones(()),
            "none": None,
        }

    x, w = uneven(rng, 8, 128), np.asarray(uneven(rng, 128, 128))
    result = model(x, {"weights": [w, w], "count": 1}, name="text", key=jax.random.key(0))
    assert_rows_close(result["y"], recipe_product(x, w, "fp8"))
    assert (result["name"], result["none"], result["key"].shape) == ("text", None, (2,))
    assert isinstance(result["one"], jax.Array)
    assert (model.__name__, model.__doc__) == ("model", "Its documentation.")
    assert "layers" in inspect.signature(model).parameters


def test_it_decorates_a_method():
    class Model:
        @mx.accelerate
        def forward(self, x, w):
            return x @ w

    assert len(kernels(Model().forward, X, W)) == 1


def test_references_and_callbacks_keep_their_effects(rng):
    x, seen = normal(rng, 16, 16, dtype=F32), []

    def model(total, x):
        def step(_, row):
            total[...] += jnp.dot(row, x, precision="highest")
            jax.debug.callback(seen.append, row[0], ordered=True)
            return None, None

        lax.scan(step, None, x)

    total = jax.new_ref(jnp.zeros(16))
    mx.accelerate(model)(total, x)
    jax.effects_barrier()
    assert_rows_close(total[...], (f64(x) @ f64(x)).sum(0))
    np.testing.assert_array_equal(seen, x[:, 0])


def test_a_second_eager_call_compiles_nothing_and_sees_new_values(rng, caplog):
    layer, weights = jax.jit(lambda x, w: jax.nn.relu(x @ w)), [normal(rng, 128, 128)]
    x = normal(rng, 8, 128)

    def model(x):
        return layer(x, weights[0]) @ weights[0]

    first = mx.accelerate(model, recipe="fp8")(x)
    weights[0] *= 2
    with jax.log_compiles():
        second = mx.accelerate(model, recipe="fp8")(x)
    assert not [record for record in caplog.records if "Compiling" in record.message]
    assert_same_bits(second, first * 4)


def test_an_inlined_jit_keeps_its_shardings():
    sharding, x = jax.NamedSharding(cpu_mesh(x=2), jax.P("x")), np.ones((8, 8), np.float32)
    layer = jax.jit(lambda x, w: x @ w, inline=True, out_shardings=sharding)
    assert mx.accelerate(layer)(x, x).sharding == sharding


def test_options_are_honoured():
    model = mx.accelerate(jax.jit(lambda x, w: x @ w))
    x, w = spec(8, 4096), spec(4096, 4096)
    assert families(model, x, w) == ["few_rows"]
    with mx.options(batch_invariant=True):
        assert families(model, x, w) == ["hopper"]
        with pytest.raises(mx.FallbackError, match="int32"):
            lower_for_cuda(model, spec(64, 64, dtype=jnp.int32), spec(64, 64, dtype=jnp.int32))


def test_a_result_that_is_used_beside_its_transpose(rng):
    def both(x, w):
        y = x @ w
        return y.T, y

    x, w = normal(rng, 16, 128), normal(rng, 128, 128)
    transposed, y = mx.accelerate(both, recipe="fp8", weights=1)(x, w)
    assert_rows_close(y, recipe_product(x, w, "fp8"))
    assert_same_bits(transposed.T, y)


def projections(x, w):
    q, k, v = (jnp.einsum("btd,dhk->bthk", x, w[name]) for name in "qkv")
    x = jnp.einsum("bthk,hkd->btd", jax.nn.silu(q) * k * v, w["out"])
    return jax.checkpoint(lambda x, w: x @ w.T)(x, w["head"]).astype(F32).var()


PROJECTIONS = (
    spec(2, 256, 512),
    {**dict.fromkeys("qkv", spec(512, 4, 64)), "out": spec(4, 64, 512), "head": spec(384, 512)},
)


@pytest.mark.parametrize("recipe", [None, "fp8"])
def test_a_training_step_transposes_and_pads_nothing(recipe):
    step = jax.grad(mx.accelerate(projections, recipe=recipe, weights=1), (0, 1))
    assert sum(family != "quantize" for family in families(step, *PROJECTIONS)) == 15
    assert not re.search(
        r"stablehlo\.(transpose|pad|dot_general)", lower_for_cuda(step, *PROJECTIONS)
    )


@pytest.mark.gpu
def test_an_input_that_three_products_share_is_quantized_once():
    def attention(x, w):
        return sum(jnp.einsum("btd,dhk->bthk", x, w[name]) for name in "qkv").astype(F32).var()

    step = jax.jit(jax.grad(mx.accelerate(attention, recipe="fp8", weights=1), (0, 1)))
    compiled = step.lower(*PROJECTIONS).compile().as_text()
    # The input, three weights, and the one cotangent.
    assert compiled.count('custom_call_target="mircuda_quantize"') == 5


@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))))
def test_transposed_operands(rng, axes):
    def function(x, w):
        x, w = x.transpose(axes), w.transpose(axes)
        return jnp.matmul(x, w), jnp.dot(x, w), jnp.tensordot(x, w, 2).T

    x, w = normal(rng, 8, 8, 8), normal(rng, 8, 8, 8)
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(function)(x.astype(F32), w.astype(F32))
    with mx.options(batch_invariant=True):  # which takes every product
        results = jax.jit(mx.accelerate(function))(x, w)
    for actual, wanted in zip(results, expected, strict=True):
        assert_rows_close(actual, f64(wanted))


def test_explain_says_why_a_pallas_product_is_not_ours():
    from jax.experimental import pallas

    def kernel(x, w, y):
        y[...] = x[...] @ w[...]

    model = mx.accelerate(pallas.pallas_call(kernel, out_shape=X, interpret=True))
    (product,) = mx.explain(model, X, W)
    assert product.kernel is None
    assert "pallas_call" in product.reason


@pytest.mark.parametrize(
    ("flag", "nest"), [("jax_remat3", "checkpoint"), ("jax_custom_vjp3", "custom_vjp")]
)
def test_explain_shows_products_that_a_flag_hides(flag, nest):
    before = getattr(jax.config, flag)
    jax.config.update(flag, True)
    try:
        (product,) = mx.explain(mx.accelerate(NESTS[nest]()), X, W)
    finally:
        jax.config.update(flag, before)
    assert product.kernel is None
    assert flag in product.reason


def test_explain_lists_jaxs_scaled_dot():
    (product,) = mx.explain(mx.accelerate(lax.scaled_dot), X, W)
    assert (product.m, product.n, product.k, product.kernel) == (64, 256, 256, None)
    assert "scaled_dot" in product.reason


def test_bad_arguments():
    with pytest.raises(TypeError, match="needs a function"):
        mx.accelerate("fp8")
    with pytest.raises(TypeError, match="where must be a function"):
        mx.accelerate(jnp.dot, where=True)
    with pytest.raises(ValueError, match="unknown recipe"):
        mx.accelerate(jnp.dot, recipe="fp4")


@pytest.mark.parametrize("around", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_product_of_two_numpy_arguments_is_not_left_to_numpy(rng, around):
    x, w = (np.asarray(uneven(rng, *shape, dtype=F32)) for shape in ((8, 128), (128, 128)))
    product = mx.accelerate(lambda x, w, rows: (x @ w)[: rows[0, 0]], recipe="fp8", weights=1)
    y = around(lambda: product(x, w, np.array([[5]])))()
    assert_rows_close(y, recipe_product(x, w, "fp8")[:5])
