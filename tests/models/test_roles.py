"""Under a recipe, the flow of data picks the products, and the weight of each."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax
from support import F32, assert_rows_close, assert_same_bits, normal, recipe_product, spec, uneven
from support.meshes import cpu_mesh

import mircuda_jax as mx
from mircuda_jax import _options
from mircuda_jax._planning.device import H100

D = 256
X, W, IDS = spec(512, D), spec(D, D), spec(512, dtype=jnp.int32)
gelu = jax.nn.gelu


def listed(function, *args, around=lambda f: f, **keywords):
    with _options.override(device=H100):
        return mx.explain(around(mx.accelerate(function, recipe="fp8", **keywords)), *args)


def treatment(*args, **keywords):
    """A letter for each product: W for a weight's scales, I for independent ones, - for none."""
    products = listed(*args, **keywords)
    assert all(bool(p.recipe) != bool(p.why_no_recipe) for p in products)
    return "".join("-" if not p.recipe else "I" if "column" in p.kernel else "W" for p in products)


def attention(w, x):
    return jax.nn.softmax((x @ w["q"]) @ (x @ w["k"]).T) @ (x @ w["v"]) @ w["out"]


def linear_attention(w, x):
    q, k = (jax.nn.elu(x @ w[name]) + 1 for name in "qk")
    return q @ (k.T @ (x @ w["v"])) @ w["out"]


def mlp(w, x):
    return gelu(x @ w[0]) @ w[1]


def routed(w, x):
    weights, chosen = lax.top_k(jax.nn.sigmoid(x @ w[2]), 2)
    return mlp(w, x) * (weights * chosen).sum(-1, keepdims=True).astype(x.dtype)


def routed_by(choose, w, x):
    return mlp(w, x) * choose(jax.nn.sigmoid(x @ w[2])).sum(-1, keepdims=True).astype(x.dtype)


def best(scores):
    return scores * (scores == scores.max(-1, keepdims=True))


def best_groups(scores):
    return lax.top_k(scores.reshape(len(scores), 8, -1).sum(-1), 2)[0]


def language_model(w, ids, head=None):
    x = w["table"][ids]
    x += mlp(w["mlp"], x)
    return x @ w["table"].T if head is None else head(w, x)


def adapted(merge, w, x):
    return merge(gelu(merge(x, *w[0])), *w[1])


def one_hot_model(w, ids):
    x = jax.nn.one_hot(ids, 1024, dtype=w["table"].dtype) @ w["table"]
    return (x + mlp(w["mlp"], x)) @ w["table"].T


def dispatched(w, x):
    mask = jax.nn.one_hot(jax.nn.softmax(x @ w[2]).argmax(1), 128, dtype=x.dtype)
    return mask @ mlp(w, mask.T @ x)


PROJECTIONS = dict.fromkeys(("q", "k", "v", "out"), W)
LANGUAGE = {"table": spec(1024, D), "mlp": [W, W], "head": spec(D, 1024)}
ADAPTERS = [(W, spec(D, 16), spec(16, D))] * 2

# Each model, its weights, its data, and what becomes of its products.
CASES = {
    "attention": (attention, PROJECTIONS, X, "WW-W-W"),
    "linear attention": (linear_attention, PROJECTIONS, X, "WWW--W"),
    "router": (routed, [W, W, spec(D, 384)], X, "-WW"),
    "router by maximum": (functools.partial(routed_by, best), [W] * 3, X, "WW-"),
    "router by groups": (functools.partial(routed_by, best_groups), [W] * 3, X, "WW-"),
    "wide inner layer": (mlp, [spec(4096, 53248), spec(53248, 4096)], spec(8, 4096), "WW"),
    "tied head": (language_model, LANGUAGE, IDS, "WW-"),
    "one-hot embedding": (one_hot_model, LANGUAGE, IDS, "-WW-"),
    "one-hot dispatch": (dispatched, [W] * 3, X, "--WW-"),
    "small head": (
        functools.partial(language_model, head=lambda w, x: x @ w["head"]),
        LANGUAGE,
        IDS,
        "WW-",
    ),
    "padded head": (
        functools.partial(language_model, head=lambda w, x: (x @ w["head"])[:, :1000]),
        LANGUAGE | {"table": spec(1000, D)},
        IDS,
        "WW-",
    ),
    "padded head of another width": (
        lambda w, ids: mlp(w[1:], w[0][ids]),
        [spec(1000, 128), spec(128, D), spec(D, 1024)],
        IDS,
        "W-",
    ),
    "head for one token": (language_model, LANGUAGE, spec(dtype=jnp.int32), "WW-"),
    "no head": (
        functools.partial(language_model, head=lambda w, x: x),
        LANGUAGE | {"table": W},
        IDS,
        "WW",
    ),
    "large head": (mlp, [W, spec(D, 32000)], X, "W-"),
    "classifier": (lambda w, x: jax.nn.logsumexp(mlp(w, x) @ w[2], -1), [W] * 3, X, "WW-"),
    "label lookup": (lambda w, x: mlp(w, x)[jnp.arange(512), x.argmax(1)], [W, W], X, "W-"),
    "adapters": (
        functools.partial(adapted, lambda x, w, a, b: x @ w + x @ a @ b),
        ADAPTERS,
        X,
        "W--W--",
    ),
    "merged adapters": (
        functools.partial(adapted, lambda x, w, a, b: x @ (w + a @ b)),
        ADAPTERS,
        X,
        "-W-W",
    ),
    "merged adapters of a high rank": (
        functools.partial(adapted, lambda x, w, a, b: x @ (w + 2 * a @ b)),
        [(W, spec(D, 128), spec(128, D))] * 2,
        X,
        "-W-W",
    ),
    "scan and remat": (
        lambda w, x: lax.scan(jax.checkpoint(lambda x, w: (x + mlp(w, x), None)), x, w)[0],
        [spec(3, D, D)] * 2,
        X,
        "WW",
    ),
    "while": (
        lambda w, x: lax.while_loop(lambda c: c[1].sum() < 1, lambda c: (c[0], mlp(*c)), (w, x)),
        [W, W],
        X,
        "WW",
    ),
    "master weights": (
        lambda w, x: mlp([each.astype(x.dtype) for each in w], x),
        [spec(D, D, dtype=F32)] * 2,
        X,
        "WW",
    ),
    "weights from a codebook": (
        lambda w, x: mlp([book[codes] for book, codes in w], x),
        [(spec(16), spec(D, D, dtype=jnp.int32))] * 2,
        spec(8, D),
        "WW",
    ),
    "ensemble": (jax.vmap(mlp, (0, None)), [spec(4, D, D)] * 2, X, "WW"),
    "ensemble with its own data": (jax.vmap(mlp), [spec(4, D, D)] * 2, spec(4, 64, D), "WW"),
    "experts under vmap": (
        jax.vmap(lambda w, x: jnp.einsum("ecd,edf->ecf", gelu(x @ w[0]), w[1]), (None, 0)),
        [W, spec(4, D, D)],
        spec(2, 4, 64, D),
        "W-",
    ),
    "experts that are all weighed": (
        lambda w, x: jnp.einsum(
            "tef,efd->td",
            gelu(jnp.einsum("td,def->tef", x, w[1])) * jax.nn.softmax(x @ w[0])[..., None],
            w[2],
        ),
        [spec(D, 4), spec(D, 4, D), spec(4, D, D)],
        X,
        "W-W",
    ),
    "experts with a batch axis": (mlp, [spec(4, D, D)] * 2, spec(4, 64, D), "--"),
}


@pytest.mark.parametrize("weights", [None, 0])
@pytest.mark.parametrize("case", CASES)
def test_the_default(case, weights):
    model, w, x, expected = CASES[case]
    assert treatment(model, w, x, weights=weights) == expected


def test_reasons():
    def reasons(case):
        return [p.why_no_recipe for p in listed(*CASES[case][:3]) if not p.recipe]

    assert all("attention" in reason for reason in reasons("attention"))
    assert "router" in reasons("router")[0]
    assert "head" in reasons("tied head")[0]
    assert "both operands are weights" in reasons("merged adapters")[0]
    assert reasons("router")[0] in str(listed(*CASES["router"][:3]))


@pytest.mark.parametrize(
    "model",
    [
        lambda a, b, c: jax.nn.softmax(a @ b.T) @ c,
        lambda a, b, c: (jax.nn.elu(a) + 1) @ (jax.nn.elu(b) + 1).T @ c,
        lambda a, b, c: a @ (b.T @ c / 512),
        lambda a, b, c: jnp.tril(a @ b.T / 16) @ c,
        lambda a, b, c: (a @ b.T * jnp.tri(512, dtype=a.dtype)) @ c,
        lambda a, b, c: a @ a.T @ c,
        lambda q, k, v: q @ k.T @ v,
    ],
    ids=["softmax", "features", "sum over tokens", "tril", "mask", "with itself", "names"],
)
def test_attention_on_arguments_is_skipped(model):
    assert treatment(model, X, X, X) == "--"


def test_layers_of_attentions_shape_are_not_skipped():
    assert "-" not in treatment(lambda x, up, down: x @ up.T @ down, X, X, X)
    assert treatment(lambda x, order, w: x[order] @ w, X, IDS, spec(D, 1024)) != "-"


def test_projections_keep_their_tokens_whatever_they_are_named():
    products = listed(lambda q, k, v, x: (x @ q) @ (x @ k).T @ (x @ v), W, W, W, spec(64, D))
    assert [p.m for p in products if p.recipe] == [64] * 3


def test_each_examples_own_candidates_are_no_ensemble():
    model = jax.vmap(lambda w, x, candidates: mlp(w, x) @ candidates.T, (None, 0, 0))
    assert treatment(model, [W, W], spec(4, 64, D), spec(4, 512, D)) == "WW-"


def test_where_needs_a_recipe():
    with pytest.raises(ValueError, match="get a recipe"):
        mx.accelerate(mlp, where=bool)
    assert not any(
        p.recipe for p in mx.explain(mx.accelerate(mlp, recipe=None, where=bool), [W, W], X)
    )


def test_a_loop_carries_an_activation_into_what_began_as_a_weight():
    def model(w, x):
        return lax.fori_loop(0, 3, lambda _, c: (c[1], x @ c[0]), (w, w)), x @ w

    assert treatment(model, W, W, weights=0) == "-W"


def test_where_picks_a_batched_product_only_if_it_has_a_weight():
    def model(w, x):
        y = jnp.einsum("ecd,edf->ecf", x, w)
        return jnp.einsum("ecf,ebf->ecb", y, y)

    arguments = spec(4, D, D), spec(4, 512, D)
    assert treatment(model, *arguments, weights=0, where=lambda _: True) == "W-"
    assert treatment(model, *arguments, where=lambda _: True) == "I-"
    heads = [spec(4, 512, D)] * 3
    assert treatment(lambda q, k, v: jax.nn.softmax(q @ k.mT) @ v, *heads, where=bool) == "--"


@pytest.mark.parametrize("tokens", [1, 64, 128, 4096, 32768])
@pytest.mark.parametrize("outputs", [8, 4096])
def test_the_number_of_tokens_changes_nothing(tokens, outputs):
    equinox = pytest.importorskip("equinox")
    layer = equinox.filter_eval_shape(equinox.nn.Linear, 4096, outputs, key=jax.random.key(0))
    x, w = spec(tokens, 4096, dtype=F32), layer.weight

    def mapped(f):
        return jax.vmap(f, (None, 0))

    def closed_over(layer, x):
        return mx.accelerate(lambda x: jax.vmap(layer)(x), recipe="fp8")(x)

    ways = [
        mx.explain(closed_over, layer, x),
        listed(mapped(lambda layer, x: layer(x)), layer, x),
        listed(lambda layer, x: layer(x), layer, x, around=mapped),
        listed(mapped(lambda w, x: jnp.tanh(w @ x + 1)), w, x),
        listed(lambda w, x: jnp.einsum("nk,tk->nt", w, x), w, x, weights=0),
        listed(lambda w, x: w @ x.T, w, x),
        listed(lambda a, b, c: a @ b.T + c[:, None], w, x, layer.bias),
    ]
    assert [p.recipe for (p,) in ways] == ["fp8" if outputs == 4096 else None] * len(ways)


@pytest.mark.parametrize("tokens", [64, 32768])
def test_tokens_that_come_last_through_layers_that_are_closed_over(tokens):
    first, second = jnp.ones((D, 128)), jnp.ones((128, D))
    model = jax.vmap(lambda x: second @ gelu(first @ x))
    assert [p.recipe for p in listed(model, spec(tokens, 128, dtype=F32))] == ["fp8"] * 2


@pytest.mark.parametrize("inside", [True, False])
def test_a_sharded_head_is_skipped(inside):
    specs = {"in_specs": (jax.P(None, "x"), jax.P()), "out_specs": jax.P(None, "x")}
    sharded = functools.partial(jax.shard_map, mesh=cpu_mesh(x=4), **specs)

    def recipe(outputs):
        def layer(w, x):
            return x @ w

        ways = {"around": sharded} if inside else {}
        (p,) = listed(layer if inside else sharded(layer), spec(D, outputs), X, weights=0, **ways)
        return p.recipe

    assert [recipe(16000), recipe(64000)] == ["fp8", None]


def test_a_derivative_rule_follows_its_function():
    product = jax.custom_vjp(jnp.matmul)
    product.defvjp(lambda x, w: (x @ w, (x, w)), lambda xw, g: (g @ xw[1].T, xw[0].T @ g))

    def loss(w, x):
        return lax.top_k(product(gelu(product(x, w[0])), w[1]), 2)[0].astype(F32).sum()

    products = listed(loss, [spec(D, 32768), spec(32768, D)], X, around=jax.grad)
    assert [p.recipe for p in products[:5]] == ["fp8", None, None, None, "fp8"]


def test_linen_says_which_are_its_parameters():
    layer = linen.Dense(D)
    variables = jax.eval_shape(layer.init, jax.random.key(0), X)
    assert treatment(layer.apply, variables, X) == "W"
    assert treatment(lambda p, x: layer.apply({"params": p}, x), variables["params"], X) == "W"


def test_equinox_says_so_through_vmap():
    equinox = pytest.importorskip("equinox")
    layer = equinox.nn.Linear(D, D, key=jax.random.key(0, impl="unsafe_rbg"))
    assert treatment(jax.vmap(layer), spec(64, D, dtype=F32)) == "W"


def test_a_weight_that_comes_first_gets_a_weights_scales(rng):
    x, w = uneven(rng, 16, D), uneven(rng, 128, D)
    y = jax.jit(mx.accelerate(lambda w, x: w @ x.T, recipe="fp8", weights=0))(w, x)
    assert_rows_close(y.T, recipe_product(x, w.T, "fp8"))


def test_tokens_stay_independent_where_the_roles_are_unknown(rng):
    a, b = normal(rng, 128, 128), normal(rng, 128, 128)
    product = jax.jit(mx.accelerate(jnp.matmul, recipe="fp8"))
    assert treatment(jnp.matmul, a, b) == "I"
    assert_same_bits(product(a.at[0].multiply(1e6), b)[1:], product(a, b)[1:])
    assert_same_bits(product(a, b.at[:, 0].multiply(1e6))[:, 1:], product(a, b)[:, 1:])


@pytest.mark.parametrize(
    "model",
    [
        lambda v, w, x: x @ jnp.vstack([v, w])[w.argsort(1)[0]],
        lambda v, w, x: (y := mlp([v, w], x)) + (y @ x.T)[:, :1] * 0,
        lambda v, w, x: x @ v + jnp.einsum("td,tdf->tf", x, jnp.stack([v, w])[x.argmax(1) % 2]),
    ],
    ids=["a weight that is looked up", "similarity to the input", "gathered experts"],
)
def test_tokens_that_meet_an_activation_are_not_taken_for_a_weight(rng, model):
    v, w, x = (normal(rng, 128, 128) for _ in range(3))
    fast = jax.jit(mx.accelerate(model, recipe="fp8"))
    assert_same_bits(fast(v, w, x.at[0].multiply(1e6))[1:], fast(v, w, x)[1:])


def test_tokens_in_one_tree_with_candidates_are_not_taken_for_a_weight():
    assert treatment(lambda w, batch: gelu(batch[0] @ w) @ batch[1].T, W, [X, X]) == "IW"


def test_data_may_be_numpys_or_closed_over_or_the_weight_itself():
    w, ids = jax.tree.map(lambda x: jnp.ones(x.shape, x.dtype), LANGUAGE), np.arange(512)

    def recipes(model, *args):
        fast = mx.accelerate(model, recipe="fp8", weights=0)
        return [p.recipe for p in mx.explain(lambda: fast(*args))]

    assert recipes(language_model, w, ids) == ["fp8", "fp8", None]
    assert recipes(lambda v: mlp(v, w["table"]), w["mlp"]) == ["fp8", "fp8"]
    assert recipes(jnp.matmul, w["mlp"][0], w["mlp"][0]) == ["fp8"]


@pytest.mark.parametrize(
    ("weights", "error", "words"),
    [
        ("w", TypeError, "an argument's position"),
        ((), ValueError, "matches nothing"),
        (4, ValueError, "the call has 4 positional arguments"),
        (3, ValueError, "none that holds an array"),
        ((0, 2), ValueError, "weights=2 names an argument that is not an operand of any product"),
    ],
)
def test_bad_weights(weights, error, words):
    with pytest.raises(error, match=words):
        listed(lambda w, x, bias, _: x @ w + bias, W, X, spec(D), "name", weights=weights)


def test_the_time_is_linear_in_the_depth():
    def seconds(depth):
        def model(layers, x):
            return functools.reduce(lambda x, w: x + lax.dot(lax.tanh(lax.dot(x, w)), w), layers, x)

        start = time.process_time()
        jax.eval_shape(mx.accelerate(model), [spec(D, D, dtype=F32)] * depth, spec(8, D, dtype=F32))
        return time.process_time() - start

    seconds(1)
    assert seconds(800) < 30 * seconds(80)
