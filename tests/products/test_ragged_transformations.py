"""`ragged_dot` under JAX's transformations, and what it is lowered to for a GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    F32,
    assert_rows_close,
    f64,
    families,
    lower_for_cuda,
    normal,
    spec,
)
from support.ragged import assert_all_close, expected_step, spans, step

import mircuda_jax as mx
from mircuda_jax import _options
from mircuda_jax._planning.device import H100, Device

some_recipes = pytest.mark.parametrize("recipe", [None, "fp8"])
SIZES = np.array([5, 0, 16], np.int32)


def masked(x, w, sizes):
    """The product in JAX's own operations, for its derivatives."""
    group = jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(len(x)), side="right")
    return jnp.einsum("mg,mk,gkn->mn", jax.nn.one_hot(group, len(w)), x, w, precision="highest")


def assert_near(actual, expected, recipe):
    """As whole arrays: for derivatives that quantization only disturbs."""
    for x, y in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert_rows_close(x.ravel(), f64(y).ravel(), 0.12 if recipe else 3e-3)


@pytest.mark.parametrize(
    ("recipe", "axes"),
    [
        (None, (1, None, None)),
        (None, (None, 2, None)),
        (None, (None, None, 0)),
        ("fp8", (0, None, None)),
        ("fp8", (0, 0, 1)),
        ("fp8_tensorwise", (0, None, None)),
    ],
)
def test_vmap_equals_a_loop(rng, recipe, axes):
    stacks = normal(rng, 2, 24, 32), normal(rng, 2, 3, 32, 16), np.array([[5, -1, 16], [9, 9, 9]])
    pairs = list(zip(stacks, axes, strict=True))
    mapped = [x[0] if axis is None else np.moveaxis(x, 0, axis) for x, axis in pairs]
    y = jax.jit(jax.vmap(functools.partial(mx.ragged_dot, recipe=recipe), axes))(*mapped)
    for i in range(2):
        x, w, sizes = (x[0 if axis is None else i] for x, axis in pairs)
        assert_all_close([y[i]], expected_step(x, w, y[i], spans(sizes, 24), recipe)[:1])


@some_recipes
def test_derivatives_in_every_order(rng, recipe):
    x, w = normal(rng, 24, 16, dtype=F32), normal(rng, 3, 16, 8, dtype=F32)
    directions = normal(rng, *x.shape, dtype=F32), normal(rng, *w.shape, dtype=F32)

    def derivatives(product, x, w):
        def loss(x, w):
            return (product(x, w, SIZES) ** 2).sum()

        def slope(x, w):
            pairs = zip(jax.grad(loss, (0, 1))(x, w), directions, strict=True)
            return sum((gradient * direction).sum() for gradient, direction in pairs)

        return (
            jax.jvp(lambda x, w: product(x, w, SIZES), (x, w), directions)[1],
            jax.jvp(jax.grad(loss, (0, 1)), (x, w), directions)[1],
            jax.grad(slope, (0, 1))(x, w),
        )

    ours = functools.partial(mx.ragged_dot, recipe=recipe)
    actual, expected = (jax.jit(derivatives, static_argnums=0)(f, x, w) for f in (ours, masked))
    assert_near(actual, expected, recipe)


@some_recipes
def test_hessian_and_gradients_for_each_example(rng, recipe):
    x, w = normal(rng, 2, 24, 4, dtype=F32), normal(rng, 3, 4, 2, dtype=F32)

    def derivatives(product, x, w):
        def loss(w, x):
            return (product(x, w, SIZES) ** 2).sum()

        return jax.hessian(loss)(w, x[0]), jax.vmap(jax.grad(loss), (None, 0))(w, x)

    ours = functools.partial(mx.ragged_dot, recipe=recipe)
    actual, expected = (jax.jit(derivatives, static_argnums=0)(f, x, w) for f in (ours, masked))
    assert_near(actual, expected, recipe)


@some_recipes
def test_remat_inside_scan(rng, recipe):
    x, w = normal(rng, 24, 16, dtype=F32), normal(rng, 2, 3, 16, 16, dtype=F32) / 4
    routes = np.array([[5, 0, 16], [20, 4, 0]])

    def gradients(product, x, w):
        layer = jax.checkpoint(lambda h, each: (jnp.tanh(product(h, *each)), None))
        return jax.grad(lambda x, w: lax.scan(layer, x, (w, routes))[0].sum(), (0, 1))(x, w)

    ours = functools.partial(mx.ragged_dot, recipe=recipe)
    actual, expected = (jax.jit(gradients, static_argnums=0)(f, x, w) for f in (ours, masked))
    assert_near(actual, expected, recipe)


@some_recipes
def test_expert_parallelism_in_shard_map(rng, recipe):
    x, w, g = normal(rng, 40, 32), normal(rng, 4, 32, 16), normal(rng, 40, 16)
    mesh, sizes = jax.sharding.Mesh(jax.devices("cpu")[:2], "experts"), np.array([3, 20, 0, 11])

    @functools.partial(
        jax.shard_map, mesh=mesh, in_specs=(jax.P(), jax.P("experts")), out_specs=jax.P()
    )
    def layer(x, w):
        offset = lax.axis_index("experts") * len(w)
        return lax.psum(mx.ragged_dot(x, w, sizes, group_offset=offset, recipe=recipe), "experts")

    def forward_and_backward(x, w, g):
        y, pull_back = jax.vjp(layer, x, w)
        return y, *pull_back(g)

    on_cpus = jax.device_put((x, w, g), jax.NamedSharding(mesh, jax.P()))
    results = jax.jit(forward_and_backward)(*on_cpus)
    assert_all_close(results, expected_step(x, w, g, spans(sizes, 40), recipe))


ARGUMENTS = spec(32768, 1024), spec(64, 1024, 1024), spec(32768, 1024), spec(64, dtype=np.int32)


@pytest.fixture
def h100():
    with _options.override(device=H100):
        yield


def test_a_bf16_step_is_three_kernels_and_nothing_else(h100):
    text = lower_for_cuda(step(), *ARGUMENTS)
    assert text.count("@mircuda_ragged(") == 3
    assert set(re.findall(r"stablehlo\.(\w+)", text)) <= {"custom_call", "optimization_barrier"}


@pytest.mark.parametrize("recipe", ["fp8", "fp8_rowwise", "fp8_tensorwise"])
def test_an_fp8_step_quantizes_each_array_once(h100, recipe):
    found = sorted(families(step(recipe=recipe), *ARGUMENTS))
    assert found == ["quantize", *["quantize_groups"] * 2, *["ragged"] * 3]


@some_recipes
@pytest.mark.parametrize(("policy", "count"), [("dots_saveable", 3), ("nothing_saveable", 4)])
def test_remat_policies(h100, recipe, policy, count):
    @functools.partial(jax.checkpoint, policy=getattr(jax.checkpoint_policies, policy))
    def loss(x, w, _, sizes):
        return jnp.sin(mx.ragged_dot(x, w, sizes, recipe=recipe)).sum()

    assert families(jax.value_and_grad(loss, (0, 1)), *ARGUMENTS).count("ragged") == count


def test_transposed_experts_are_read_in_place(h100):
    x, w, _, sizes = ARGUMENTS
    (kernel,) = re.findall(
        "b_k_major=(true|false)",
        lower_for_cuda(lambda x, w, s: mx.ragged_dot(x, w.mT, s), x, w, sizes),
    )
    assert kernel == "true"


@some_recipes
def test_no_temporary_has_groups_by_rows_on_cpu(recipe):
    x, w, sizes = spec(4096, 64), spec(256, 64, 64), spec(256, dtype=np.int32)
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = step(recipe=recipe).lower(x, w, x, sizes).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 256 * x.size * 2 / 2


def test_other_cards_and_types():
    x, w, _, sizes = ARGUMENTS
    with _options.override(device=Device(80, 108)):
        assert families(mx.ragged_dot, x, w, sizes) == ["portable"]
    with (
        _options.override(device=Device(100, 148)),
        pytest.raises(mx.FallbackError, match="sm_100"),
    ):
        lower_for_cuda(mx.ragged_dot, x, w, sizes)


def test_export_with_a_symbolic_number_of_rows(rng):
    (rows,) = jax.export.symbolic_shape("rows")
    x, w = normal(rng, 24, 16), normal(rng, 3, 16, 8)
    with mx.options(fallback="allow"):
        exported = jax.export.export(jax.jit(mx.ragged_dot))(spec(rows, 16), w, SIZES)
    y = exported.call(x, w, SIZES)
    assert_all_close([y], expected_step(x, w, y, spans(SIZES, 24))[:1])


@pytest.mark.parametrize("recipe", ["fp8", "fp8_tensorwise"])
def test_a_step_needs_no_rank_promotion(recipe):
    def loss(x, w):
        return mx.ragged_dot(x, w, SIZES, recipe=recipe).sum()

    with jax.numpy_rank_promotion("raise"):
        traced = jax.jit(jax.grad(loss, (0, 1))).trace(spec(24, 128), spec(3, 128, 128))
        assert "f8E4M3" in traced.lower(lowering_platforms=("cpu",)).as_text()
