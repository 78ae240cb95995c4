"""What only a Hopper GPU can show of ragged products: each tiling, graphs, races and sizes."""

import dataclasses
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import (
    BF16,
    GRAPHS,
    alone,
    assert_all_close,
    assert_same_bits,
    f64,
    launching,
    normal,
    some_recipes,
    spec,
    uneven,
)
from support.ragged import (
    expected_step,
    on_dirty_memory,
    random_sizes,
    spans,
    step,
    with_nan_padding,
)

import mircuda_jax as mx
from mircuda_jax import _options
from mircuda_jax._planning.device import Device
from mircuda_jax._planning.plans import RaggedPlan

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("axis", ["along_rows", "along_depth"])
@pytest.mark.parametrize(
    ("recipe", "plan"),
    [
        (None, RaggedPlan(128, 256, 4, cluster_m=2)),
        (None, RaggedPlan(192, 128, 4, cluster_m=2)),
        (None, RaggedPlan(64, 64, 8, store_buffers=1)),
        ("fp8", RaggedPlan(128, 256, 4, cluster_m=2, store_buffers=1)),
        ("fp8", RaggedPlan(128, 96, 5)),
        ("fp8_rowwise", RaggedPlan(128, 128, 5, cluster_m=2)),
    ],
    ids=str,
)
def test_tilings(rng, axis, recipe, plan):
    """Odd tile counts, several bands, more than 32 groups; few blocks, so that each loops."""
    x, w, g = uneven(rng, 2500, 400), uneven(rng, 37, 400, 656), uneven(rng, 2500, 656)
    plan, function = dataclasses.replace(plan, ragged=axis, band=1), step(recipe=recipe)
    for sizes in random_sizes(rng, 2400, 37), [*[0] * 33, 384, 1300, 640, 65]:
        groups = spans(sizes, 2500)
        arrays = with_nan_padding(x, groups), w, with_nan_padding(g, groups)
        with _options.override(plan=plan, max_sms=6), launching("ragged"):
            results = jax.block_until_ready(on_dirty_memory(function, *arrays, sizes))
        assert_all_close(results, expected_step(x, w, g, groups, recipe))


@pytest.mark.parametrize(
    "plan",
    [
        RaggedPlan(128, 256, 4, cluster_m=2, boxed_scales=True),
        RaggedPlan(128, 192, 3, boxed_scales=True),
        RaggedPlan(128, 256, 3, cluster_m=2, bulk_scales=True, ragged="along_depth"),
    ],
    ids=str,
)
def test_scales_that_tma_loads(rng, plan):
    """Groups start on any row, and the last tile overhangs the scales."""
    x, w, g = uneven(rng, 901, 1000), uneven(rng, 9, 1000, 500), uneven(rng, 901, 500)
    for sizes in random_sizes(rng, 850, 9), [0, 1, 0, 700, 65, 0, 0, 130, 5]:
        groups = spans(sizes, 901)
        arrays = with_nan_padding(x, groups), w, with_nan_padding(g, groups)
        with _options.override(plan=plan, max_sms=6), launching("ragged"):
            results = jax.block_until_ready(on_dirty_memory(step(recipe="fp8"), *arrays, sizes))
        assert_all_close(results, expected_step(x, w, g, groups, "fp8"))


@some_recipes
@pytest.mark.parametrize(("k", "n", "sizes"), [(1408, 1408, [384, 256]), (192, 3072, [128, 256])])
def test_odd_tile_counts_in_the_weight_gradient(rng, recipe, k, n, sizes):
    x, w, g = normal(rng, sum(sizes), k), normal(rng, 2, k, n), normal(rng, sum(sizes), n)
    results = on_dirty_memory(step(recipe=recipe), x, w, g, sizes)
    assert_all_close(results, expected_step(x, w, g, spans(sizes, len(x)), recipe))


@some_recipes
def test_what_an_ampere_card_would_run(rng, recipe):
    x, w, g = normal(rng, 300, 256), normal(rng, 3, 256, 136), normal(rng, 300, 136)
    with _options.override(device=Device(80, 108)), launching("portable"):
        results = jax.block_until_ready(step(recipe=recipe)(x, w, g, np.array([200, 0, 70])))
    assert_all_close(results, expected_step(x, w, g, spans([200, 0, 70], 300), recipe), 8e-3)


@some_recipes
def test_a_cuda_graph_follows_new_routing(rng, recipe):
    x, w, g = normal(rng, 600, 256), normal(rng, 8, 256, 384), normal(rng, 600, 384)
    graphed = jax.jit(step(recipe=recipe), compiler_options=GRAPHS)
    with launching("captured"):
        for rows in 600, 500, 3, 590, 0:
            sizes = random_sizes(rng, rows, 8)
            expected = expected_step(x, w, g, spans(sizes, 600), recipe)
            assert_all_close(graphed(x, w, g, sizes), expected)


def test_dependent_launch_changes_no_bit(rng):
    """The sizes are written by the kernel just before, anew in every step."""
    x = normal(rng, 4096, 256)
    w = jnp.asarray(np.linalg.qr(f64(normal(rng, 8, 256, 256)))[0], BF16)
    routes = jnp.asarray(rng.integers(0, 8, (1000, 4096)), np.int8)

    def layer(h, route):
        sizes = jnp.bincount(route, length=8)
        return mx.ragged_dot(mx.ragged_dot(h, w, sizes), w.mT, sizes), None

    results = []
    for dependent_launch in True, False:
        with _options.override(dependent_launch=dependent_launch):
            no_graphs = {"xla_gpu_enable_command_buffer": ""}
            chain = jax.jit(lambda x: lax.scan(layer, x, routes)[0], compiler_options=no_graphs)
            results.append(chain(x))
    assert np.isfinite(f64(results[0])).all()
    assert_same_bits(*results)


@some_recipes
def test_more_than_2_to_the_31_weights(recipe):
    @jax.jit
    def last_rows(sizes):
        x, w = jnp.ones((256, 4096), BF16), jnp.ones((129, 4096, 4096), BF16).at[-1].set(2)
        y, dx, dw = step(recipe=recipe)(x, w, x, sizes)
        return y[-1], dx[-1], dw[-2:, -1]

    y, dx, dw = last_rows(np.array([0] * 128 + [256]))
    np.testing.assert_array_equal(f64(jnp.stack([y, dx])), 8192)
    np.testing.assert_array_equal(f64(dw), np.ones((2, 4096)) * [[0], [256]])


@some_recipes
def test_temporaries_are_only_the_quantized_copies(recipe):
    x, w = spec(32768, 1024), spec(64, 1024, 1024)
    compiled = step(recipe=recipe).lower(x, w, x, spec(64, dtype=np.int32)).compile()
    copies = 2 * (2 * x.size + 64 * 128 * 1024 + w.size) if recipe else 0
    assert compiled.memory_analysis().temp_size_in_bytes < 1.04 * copies + 2**16


@some_recipes
def test_the_weight_gradient_of_wide_experts(rng, recipe):
    sizes = [700, 0, 129, 1219]
    x, w, g = normal(rng, 2048, 2048), normal(rng, 4, 2048, 768), normal(rng, 2048, 768)
    results = step(recipe=recipe)(x, w, g, np.array(sizes, np.int32))
    assert_all_close(results, expected_step(x, w, g, spans(sizes, 2048), recipe))


@alone
def test_ragged_time_follows_the_live_rows():
    x, w = jnp.ones((65536, 8192), BF16), jnp.ones((8, 8192, 2048), BF16)
    product = jax.jit(mx.ragged_dot)

    def seconds(rows):
        sizes, times = jnp.full(8, rows // 8, np.int32), []
        for _ in range(10):
            start = time.perf_counter()
            product(x, w, sizes).block_until_ready()
            times.append(time.perf_counter() - start)
        return min(times)

    assert seconds(512) < seconds(65536) / 2
