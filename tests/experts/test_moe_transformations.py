"""`moe` under JAX's transformations and ours, on meshes, and as a Flax layer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from support.experts import arguments, assert_close, cases, compare, reference, with_gradients
from support.flax import import_nnx
from support.meshes import AUTO, EXPLICIT, cpu_mesh, kinds

import mircuda_jax as mx


def tokens_mapped(layer, a, experts):
    def one(x, experts, weights):
        return layer(**{**a, "x": x, "weights": weights}, experts=experts)

    return jax.vmap(one, 1, 1)(a["x"], experts, a["weights"])


def experts_mapped(layer, a, experts):
    return jax.vmap(lambda w: layer(**{**a, "w_up": w}, experts=experts))(
        jnp.stack([a["w_up"], a["w_gate"]])
    )


def gradient_of_each(layer, a, experts):
    def one(x):
        return jax.grad(lambda w: layer(**{**a, "x": x, "w_up": w}, experts=experts).sum())(
            a["w_up"]
        )

    return jax.vmap(one)(jnp.stack([a["x"], a["x"] ** 2]))


def scanned(layer, a, experts):
    @jax.checkpoint
    def step(x, w):
        return x + layer(**{**a, "x": x, "w_gate": w}, experts=experts), None

    return jax.lax.scan(step, a["x"], jnp.stack([a["w_gate"], a["w_up"]]))[0]


def saved(layer, a, experts):
    policy = jax.checkpoint_policies.dots_saveable
    return jax.checkpoint(lambda a: jnp.sin(layer(experts=experts, **a)), policy=policy)(a)


def forward_mode(layer, a, experts):
    return jax.jvp(lambda a: layer(experts=experts, **a), [a], [jax.tree.map(jnp.cos, a)])[1]


def accelerated(layer, a, experts):
    def model(a):
        return layer(**{**a, "x": a["x"] @ a["w_up"][0, :, :32]}, experts=experts)

    return (mx.fuse(mx.accelerate(model)) if layer is mx.moe else model)(a)


@cases(
    "form",
    [tokens_mapped],
    [scanned, experts_mapped, gradient_of_each, saved, forward_mode, accelerated],
)
def test_transformations_and_their_gradients(rng, form):
    arrays, experts = arguments(rng, tokens=(5, 3))
    compare(lambda layer, a: form(layer, a, experts), arrays, 1e-5)


@pytest.mark.gpu
def test_second_derivatives(rng):
    arrays, experts = arguments(rng, tokens=(6,), width=8, hidden=8, count=2)

    @jax.jit
    def curvatures(x):
        def of(layer):
            gradient = jax.grad(lambda x: (layer(**{**arrays, "x": x}, experts=experts) ** 2).sum())
            return jax.jvp(gradient, [x], [x])

        return of(mx.moe), of(reference)

    with jax.default_matmul_precision("highest"):
        assert_close(*curvatures(arrays["x"]), 1e-5)


@pytest.mark.gpu
def test_export_with_any_number_of_tokens(rng):
    arrays, experts = arguments(rng)
    (tokens,) = jax.export.symbolic_shape("tokens")
    given = arrays.pop("x"), experts, arrays.pop("weights")
    types = [jax.ShapeDtypeStruct((tokens, x.shape[1]), x.dtype) for x in given]

    def layer(x, experts, weights, function=mx.moe):
        return function(x, experts=experts, weights=weights, **arrays)

    with mx.options(fallback="allow"), jax.default_matmul_precision("highest"):
        exported = jax.export.export(jax.jit(layer))(*types)
    assert_close(exported.call(*given), jax.jit(layer, static_argnums=3)(*given, reference), 1e-5)


# The mesh axes of the tokens, the experts, the hidden width, and the matrices' other width.
SPLITS = {
    "all three": ("a", "b", "c", None),
    "experts where the tokens are": (("a", "b"), ("a", "b"), None, None),
    "fsdp": (("a", "b"), None, "c", "a"),
}
MESHES = [(split, kind) for split in SPLITS for kind in (AUTO, EXPLICIT)]


def placed(mesh, arrays, tokens, experts, hidden, width):
    first = P(experts, width, hidden)
    specs = {"w_gate": first, "w_up": first, "w_down": P(experts, hidden, width)}
    specs |= {"b_gate": P(experts, hidden), "b_up": P(experts, hidden), "b_down": P(experts)}
    specs = {name: specs.get(name, P(tokens)) for name in arrays}
    shardings = {name: jax.NamedSharding(mesh, spec) for name, spec in specs.items()}
    return {name: mx.device_put(x, shardings[name]) for name, x in arrays.items()}, specs


@cases(("split", "kind"), [MESHES[0], MESHES[2]], [MESHES[1], *MESHES[3:]])
def test_on_a_mesh(rng, split, kind):
    arrays, experts = jax.device_get(arguments(rng, tokens=(4, 6), biases=True))

    def step(arrays, layer=mx.moe):
        arrays = dict(arrays)
        experts = arrays.pop("experts")
        return with_gradients(lambda a: layer(experts=experts, **a), arrays)

    arrays["experts"] = experts
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(step, static_argnums=1)(arrays, reference)
    with (
        jax.set_mesh(mesh := cpu_mesh(kind, a=2, b=2, c=2)),
        jax.default_matmul_precision("highest"),
    ):
        given, _ = placed(mesh, arrays, *SPLITS[split])
        compiled = jax.jit(step).lower(given).compile()
        found = compiled(given)
    assert_close(found, expected, 1e-5)
    assert split != "all three" or set(kinds(compiled)) == {"all-reduce"}


@pytest.mark.gpu
def test_vmap_over_a_sharded_batch(rng):
    arrays, experts = jax.device_get(arguments(rng, tokens=(2, 4)))
    expected = jax.jit(reference)(experts=experts, **arrays)
    with (
        jax.set_mesh(mesh := cpu_mesh(EXPLICIT, a=2, b=2)),
        jax.default_matmul_precision("highest"),
    ):
        given, _ = placed(mesh, {**arrays, "experts": experts}, "a", "b", None, None)
        axes = {name: None if name.startswith("w_") else 0 for name in given}
        assert_close(jax.jit(jax.vmap(lambda a: mx.moe(**a), [axes]))(given), expected, 1e-5)


@pytest.mark.gpu
def test_each_device_adds_its_own_experts_in_shard_map(rng):
    arrays, experts = jax.device_get(arguments(rng))
    mesh = cpu_mesh(a=2, b=2)
    arrays, specs = placed(mesh, arrays, "a", "b", None, None)

    def call(layer, arrays):
        if layer is reference:
            return layer(experts=experts, **arrays)

        @jax.shard_map(mesh=mesh, in_specs=(specs, P("a")), out_specs=P("a"))
        def parts(arrays, experts):
            offset = jax.lax.axis_index("b") * len(arrays["w_up"])
            return jax.lax.psum(layer(experts=experts, expert_offset=offset, **arrays), "b")

        return parts(arrays, experts)

    compare(call, arrays, 1e-5)


def test_the_flax_router_learns_with_one_expert_for_each_token(rng):
    nnx = import_nnx()
    keys = nnx.Rngs(jax.random.key(0, impl="unsafe_rbg"))
    layer = nnx.jit(lambda rngs: mx.flax.MoE(32, 16, 4, 1, rngs=rngs))(keys)
    x = rng.standard_normal((2, 5, 32)).astype(np.float32)

    @nnx.jit
    def run(layer):
        gradients = nnx.grad(lambda layer: (layer(x) ** 2).sum())(layer)
        return layer(x)[1, 2], layer(x[1, 2]), gradients["router"][...], layer.route(x).loads()

    with jax.default_matmul_precision("highest"):
        in_a_batch, alone, of_router, loads = jax.device_get(run(layer))
    assert_close(alone, in_a_batch, 1e-5)
    assert np.abs(of_router).min() > 0 and np.isclose(loads.sum(), 1)
    with pytest.raises(ValueError, match="top_k=5"):
        mx.flax.MoE(32, 16, 4, 5, rngs=keys)


@pytest.mark.gpu
def test_quantize_model_takes_the_experts_and_not_the_router(rng):
    nnx = import_nnx()
    layer = mx.flax.MoE(128, 128, 4, 2, recipe="fp8", rngs=nnx.Rngs(0))
    x = jnp.asarray(rng.standard_normal((9, 128)), jnp.bfloat16)
    run = nnx.jit(lambda layer: layer(x))
    before = run(layer)
    mx.flax.quantize_model(layer, "int8_weights")
    assert isinstance(layer.w_down[...], mx.QuantizedArray)
    assert isinstance(layer.router[...], jax.Array)
    assert_close(run(layer), before, 0.09)
