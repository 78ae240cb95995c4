"""`moe`'s values and gradients against every expert on every token, and its bad input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import count_products, launching, lower_for_cuda, spec
from support.experts import (
    arguments,
    assert_close,
    cases,
    clamped,
    compare,
    reference,
    with_gradients,
)

import mircuda_jax as mx
from mircuda_jax._experts import forward

BF16 = jnp.bfloat16
WIDE = {"tokens": (3, 50), "width": 256, "hidden": 128, "dtype": BF16}
TOLERANCES = {"fp8": 0.09, None: 0.01, "int8": 0.03}
KINDS = [(x, y) for x in ("swiglu", "clamped, with biases", "no gate") for y in TOLERANCES]


def normalized(x):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True))


@pytest.mark.interpreted
@cases(("form", "recipe"), KINDS[:1], KINDS[1:])
def test_the_kernels(rng, form, recipe):
    tolerance = TOLERANCES[recipe]
    arrays, experts = arguments(rng, biases="biases" in form, **WIDE)
    keywords = {"experts": experts, "recipe": recipe}
    if form == "no gate":
        arrays["w_gate"], keywords["activation"] = None, jax.nn.gelu
    elif form != "swiglu":
        keywords["gating"], tolerance = clamped, tolerance + 0.08  # whose derivative jumps
    with launching("ragged"):
        found, expected = compare(lambda layer, a: layer(**a, **keywords), arrays, tolerance)
    error = np.linalg.norm(np.float32(found["y"]) - np.float32(expected["y"]))
    assert recipe != "fp8" or error > 0.02 * np.linalg.norm(np.float32(expected["y"]))


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [None, "fp8", "fp8_rowwise", "fp8_tensorwise"])
@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
@pytest.mark.parametrize("sizes", [(1, 128, 64, 8, 8), (301, 200, 136, 5, 3), (77, 33, 21, 3, 1)])
def test_other_sizes_and_types(rng, sizes, dtype, recipe):
    tokens, width, hidden, count, k = sizes
    arrays, experts = arguments(rng, (tokens,), width, hidden, count, k, dtype, biases=True)

    def call(layer, arrays):
        return layer(experts=experts, recipe=recipe, **arrays)

    with launching("ragged"):
        first, _ = compare(call, arrays, 0.12 if recipe else 0.015, precision=None)
    assert_close(compare(call, arrays, 1, precision=None)[0], first, 0)


@pytest.mark.gpu
def test_a_traced_offset_and_a_gating_that_has_no_steps(rng):
    arrays, experts = arguments(rng, biases=True)

    def call(layer, arrays):
        arrays = dict(arrays)
        slope, offset = arrays.pop("slope"), jnp.int32(1)

        def gating(gate, up):
            return normalized(jnp.tanh(slope * gate)) * up

        return layer(experts=experts, expert_offset=offset, gating=gating, **arrays)

    compare(call, {**arrays, "slope": jnp.float32(0.7)}, 1e-5)


@pytest.mark.interpreted
@cases("recipe", [None], ["fp8", "fp8_tensorwise"])
def test_any_routing_and_a_nan(rng, recipe):
    arrays, experts = arguments(rng, biases=True, dtype=BF16)

    @jax.jit
    def run(arrays, experts):
        return with_gradients(lambda a: mx.moe(experts=experts, recipe=recipe, **a), arrays)

    # All tokens go to one expert, twice; the first two name none.
    same = np.full(experts.shape, 2, np.int32)
    same[:2] = [[-1, 4], [-(2**31), 2**31 - 1]]
    found = jax.device_get(run(arrays, same))
    assert_close(found["y"], jax.jit(reference)(experts=same, **arrays), 0.08)
    assert not any(found[name][:2].any() for name in ("y", "x", "weights"))
    assert not any(x[[0, 1, 3]].any() for name, x in found.items() if name[:2] in ("w_", "b_"))

    # What those two hold reaches nothing, and nor does an expert that has no tokens.
    spoilt = {name: np.array(x) for name, x in arrays.items()}
    for name, index in ("x", 0), ("weights", 1), ("w_up", 3), ("w_down", 0), ("b_down", 3):
        spoilt[name][index] = np.nan
    assert_close(run(spoilt, same), found, 0)

    spoilt = {**arrays, "x": np.array(arrays["x"])}
    spoilt["x"][5, 3] = np.nan
    ours = np.clip(experts, 0, 3)
    clean, found = (jax.device_get(run(x, ours)) for x in (arrays, spoilt))
    assert np.isnan(found["y"][5].astype(np.float32)).all()
    for name in "y", "x", "weights":
        assert_close(np.delete(found[name], 5, 0), np.delete(clean[name], 5, 0), 0)


@cases("empty", [{"tokens": (2, 0)}], [{"k": 0}, {"count": 0}, {"hidden": 0}])
def test_empty_axes(rng, empty):
    arrays, experts = arguments(rng, biases=True, **empty)
    compare(lambda layer, a: layer(experts=experts, **a), arrays, 1e-6)


def test_indices_of_any_type_mean_the_same(rng):
    arrays, experts = arguments(rng)
    wide = np.where(np.asarray(experts) < 0, 2**32 + 1, np.asarray(experts, np.int64))
    expected = mx.moe(experts=experts, **arrays)
    for indices in wide, wide.tolist(), np.asarray(experts).astype(np.uint8):
        assert_close(mx.moe(experts=indices, **arrays), expected, 0)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("x", np.zeros((24, 32), np.int32), TypeError),
        ("w_gate", np.zeros((4, 32, 47)), ValueError),
        ("w_up", np.zeros((32, 48)), ValueError),
        ("w_up", None, TypeError),
        ("w_down", np.zeros((4, 32, 48)), ValueError),
        ("experts", np.zeros((24, 2)), TypeError),
        ("experts", np.zeros(24, int), ValueError),
        ("weights", np.zeros((24, 1)), ValueError),
        ("b_gate", np.zeros(48), ValueError),
        ("b_down", np.zeros((4, 48)), ValueError),
        ("expert_offset", 1.0, TypeError),
        ("expert_offset", [1, 2], ValueError),
        ("expert_offset", -1, ValueError),
        ("activation", "silu", TypeError),
        ("gating", lambda gate, up: gate[:, :1], ValueError),
        ("recipe", "fp7", ValueError),
    ],
)
def test_a_bad_argument_is_named(rng, name, value, error):
    arrays, experts = arguments(rng)
    with pytest.raises(error, match=rf"\b{name}\b"):
        jax.eval_shape(lambda: mx.moe(**{**arrays, "experts": experts, name: value}))


def large(tokens, count, dtype=BF16, width=2048, hidden=1024, k=4):
    shapes = {"w_gate": (count, width, hidden), "w_down": (count, hidden, width)}
    arrays = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}
    arrays["w_up"], arrays["x"] = arrays["w_gate"], jax.ShapeDtypeStruct((tokens, width), BF16)
    arrays["weights"] = jax.ShapeDtypeStruct((tokens, k), np.float32)
    return arrays, jax.ShapeDtypeStruct((tokens, k), np.int32)


def test_the_backward_pass_keeps_no_copy_of_the_tokens_and_does_not_scatter():
    def pull_back(arrays, experts):
        return jax.vjp(lambda a: mx.moe(experts=experts, **a), arrays)[1]

    def gradients(arrays, experts):
        return pull_back(arrays, experts)(arrays["x"])

    arrays, experts = large(512, 16)
    kept = jax.tree.leaves(jax.eval_shape(pull_back, arrays, experts))
    assert [x.shape for x in kept if x.shape[0] == 2048 and x.ndim > 1] == [(2048, 1024)] * 2
    assert "scatter" not in lower_for_cuda(gradients, arrays, experts)
    assert count_products(gradients, arrays, experts) >= 7


def test_one_kernel_sums_the_gradients_of_x_through_the_gate_and_the_up_matrix():
    def gradient(arrays, experts):
        return jax.vjp(lambda x: mx.moe(experts=experts, **{**arrays, "x": x}), arrays["x"])[1](
            arrays["x"]
        )

    assert lower_for_cuda(gradient, *large(4096, 16)).count("two_terms=true") == 1


def test_only_wide_matrices_products_read_a_copy_of_the_tokens():
    def copies(hidden):
        def gradients(arrays, experts):
            return jax.vjp(lambda a: mx.moe(experts=experts, **a), arrays)[1](arrays["x"])

        arrays, experts = large(16384, 16)
        arrays |= dict.fromkeys(["w_gate", "w_up"], spec(16, arrays["x"].shape[1], hidden))
        arrays["w_down"] = spec(16, hidden, arrays["x"].shape[1])
        return lower_for_cuda(gradients, arrays, experts).count("@mircuda_spread_rows")

    assert (copies(1024), copies(8192)) == (0, 3)


@pytest.mark.interpreted
def test_the_gradients_from_a_copy_of_the_tokens(rng, monkeypatch):
    """Some slots name no expert, so some rows of the copies are never written."""
    monkeypatch.setattr(forward, "copies_tokens", lambda *_: True)
    arrays, experts = arguments(rng, (77,), 136, 72, dtype=BF16, biases=True)
    with launching("spread_rows"):
        jax.block_until_ready(compare(lambda f, a: f(**a, experts=experts), arrays, 0.01))


def test_a_recipe_is_left_out_where_experts_get_few_rows():
    def products(*arguments):
        return mx.explain(lambda a, e: mx.moe(experts=e, recipe="fp8", **a), *arguments)

    assert [p.recipe for p in products(*large(16384, 8))] == ["fp8"] * 3
    for p in products(*large(256, 128)):
        assert p.recipe is None and "longer than it saves" in p.why_no_recipe
    with mx.options(batch_invariant=True):
        assert [p.recipe for p in products(*large(256, 128))] == ["fp8"] * 3
