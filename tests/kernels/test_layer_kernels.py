"""What fused layers are lowered to, and their kernels forced through the planner's tilings."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from machine_code import fields
from support import (
    BF16,
    F16,
    F32,
    INT8,
    assert_rows_close,
    dequantized,
    f64,
    families,
    kernels,
    launching,
    lower_for_cuda,
    rounded,
    spec,
    uneven,
)

import mircuda_jax as mx
from mircuda_jax import _ffi, _options
from mircuda_jax._core.layer import keeping_products
from mircuda_jax._cuda.choice import choose
from mircuda_jax._planning import planner as _planner
from mircuda_jax._planning.device import H100, Device
from mircuda_jax._planning.plans import FewRowsPlan, HopperPlan, SplitPlan
from mircuda_jax._primitives.plain_dot import as_product
from mircuda_jax._primitives.product import product_p
from mircuda_jax._primitives.product.lowering import matrix_types

RECIPES = {
    "block": mx.Recipe(),
    "raw": mx.Recipe(),
    "column": mx.Recipe(weight_block=(128, 1)),
    "outer": mx.Recipe(activation_block=(1, None), weight_block=(None, 1)),
    "int8": mx.Recipe(INT8, None, (1, None), (None, 1)),
}

gelu_layer = functools.partial(mx.linear, activation=jax.nn.gelu)


@pytest.mark.parametrize("m", [16, 8192])
@pytest.mark.parametrize("quantized", [False, True])
def test_a_layer_is_one_kernel_and_nothing_else(m, quantized):
    x, w = spec(2, m // 2, 4096), spec(4096, 14336)
    w = jax.eval_shape(mx.quantize_weight, w) if quantized else w

    def block(x, w, up, bias):
        return gelu_layer(x, w, bias, residual=mx.gated_linear(x, w, up))

    text = lower_for_cuda(block, x, w, w, spec(14336))
    found = [fields(k) for k in re.findall(r'kernel = "(v2 (?:hopper|few_rows) [^"]*)"', text)]
    assert [(k["gated"], k["inputs"], k["outputs"].count("store")) for k in found] == [
        ("true", "absent,absent", 1),
        ("false", "column.bf16,tile.bf16", 1),
    ]
    assert not re.search(r"stablehlo\.(add|multiply|pad|transpose|convert|broadcast)", text)


def test_transposes_and_slices_of_stacks_are_read_in_place():
    def transposed(x, w):
        return mx.gated_linear(x.T, w.T, w.T)

    (kernel,) = kernels(transposed, spec(512, 256), spec(384, 512))
    assert (fields(kernel)["a_k_major"], fields(kernel)["b_k_major"]) == ("false", "true")

    def sliced(x, stack, i):
        return mx.gated_linear(x, stack[i], stack[2])

    for stack in spec(3, 512, 384), jax.eval_shape(mx.quantize_weight, spec(3, 512, 384)):
        (kernel,) = kernels(sliced, spec(8, 512), stack, spec(dtype=jnp.int32))
        assert "b_index" in kernel and "up_index" in kernel


def test_a_training_step_quantizes_each_array_once():
    def step(x, w, up, g):
        y, pull_back = jax.vjp(functools.partial(mx.gated_linear, recipe="fp8"), x, w, up)
        return y, pull_back(g)

    arrays = spec(1024, 512), spec(512, 768), spec(512, 768), spec(1024, 768)
    found = kernels(step, *arrays)
    assert [fields(k)["outputs"].count("store") for k in found if "steps=" in k] == [3]
    assert sorted(k.split()[1] for k in found) == ["hopper"] * 5 + ["quantize"] * 5


def test_products_that_no_derivative_reads_are_not_stored():
    def step(x, w, bias):
        return jax.vjp(mx.linear, x, w, bias)

    (kernel,) = kernels(step, spec(256, 256), spec(256, 256), spec(256))
    assert fields(kernel)["results"] == "output0"


def test_vmap_and_shard_map_stay_fused():
    mesh = jax.make_mesh((2,), "i", (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    mapped = jax.vmap(gelu_layer, (1, None, None))
    manual = jax.shard_map(
        mapped, mesh=mesh, in_specs=(jax.P(None, "i"), jax.P(), jax.P()), out_specs=jax.P("i")
    )
    (kernel,) = kernels(manual, spec(64, 4, 256), spec(256, 256), spec(256))
    assert fields(kernel)["fused"] == "true"


def test_explain_says_what_is_fused_and_why_not():
    x, w = spec(256, 256, dtype=F32), spec(256, 256, dtype=F32)

    def layers(x, w):
        gated = mx.gated_linear(x, w, w)
        exact = gelu_layer(x, w, precision="highest")
        return gated, exact, mx.linear(x, w, activation=jax.nn.softmax)

    with _options.override(device=H100):
        gate, up, exact, softmax = mx.explain(layers, x, w)
    assert gate == up and gate.kernel.endswith("fused and gated")
    assert "unfused: the portable kernels" in exact.kernel
    assert softmax.kernel.startswith("packed") and "reduce_max" in softmax.reason


def test_where_no_kernel_has_an_epilogue_xla_applies_the_tail():
    x = spec(512, 512)
    with _options.override(device=Device(80, 108)):
        assert families(mx.gated_linear, x, x, x) == ["portable"] * 2
    with _options.override(device=Device(100, 148)), pytest.raises(mx.FallbackError):
        lower_for_cuda(gelu_layer, x, x)
    codes = spec(512, 512, dtype=INT8)
    (kernel,) = kernels(functools.partial(gelu_layer, preferred_element_type=F32), codes, codes)
    assert "steps=" not in kernel


@pytest.mark.parametrize(
    "steps", ["add.0.4", "tanh", "tanh(v0);trap.0", "tanh.v0", "constant.-1", ""]
)
def test_the_runtime_refuses_malformed_steps(steps):
    with pytest.raises(RuntimeError, match=r"step|number"):
        _ffi.compile(f"v2 hopper inputs=absent,absent outputs=store.0.f32 steps={steps}", 90)


@dataclasses.dataclass(frozen=True)
class Case:
    """A layer, its arguments, and in float64 its result and then each product."""

    function: object
    arguments: tuple
    expected: list

    def trace(self):
        """The layer's equation, and the jaxpr that makes its operands."""
        jaxpr = jax.make_jaxpr(lambda *args: self.function(*args))(*self.arguments).jaxpr
        *before, equation = jaxpr.eqns
        assert equation.primitive is product_p
        return equation, jaxpr.replace(eqns=before, outvars=equation.invars)

    def check(self, plan, keeps=False):
        """On memory that the same kernel has just filled with NaN."""
        with _options.override(plan=plan):
            equation, prelude = self.trace()

        @jax.jit
        def run(*leaves):
            operands = jax.core.eval_jaxpr(prelude, [], *leaves)
            tree, spec = equation.params["tree"], equation.params["spec"]
            kept = len(tree.unflatten(operands).weights) if keeps else 0
            tail = keeping_products(spec.epilogue, kept, spec.dtype)
            return product_p.bind(*operands, tree=tree, spec=spec.replace(epilogue=tail))

        leaves = jax.tree.leaves(self.arguments)
        spoiled = [x if x.dtype == INT8 else np.full(x.shape, np.nan, x.dtype) for x in leaves]
        with launching(plan.family):
            jax.block_until_ready(run(*spoiled))
            results = jax.block_until_ready(run(*leaves))
        expected = self.expected if keeps else self.expected[:1]
        for actual, wanted in zip(results, expected, strict=True):
            assert_rows_close(actual, wanted, 6e-3)

    def plans(self, family):
        shapes, wanted = as_product(self.trace()[0])
        problem = choose(matrix_types(shapes), wanted).problem
        return [plan for plan in _planner.candidates(problem, H100) if plan.family == family]


def case(rng, kind, gated, m, n, k, addends=BF16):
    """`kind` is a recipe's, or "nn" or "nt" for the layout of bf16 weights."""
    x, weights = uneven(rng, m, k), [uneven(rng, k, n) / (8 * k**0.5) for _ in range(1 + gated)]
    if recipe := RECIPES.get(kind):
        weights = [mx.quantize_weight(w, recipe) for w in weights]
        block, storage = recipe.activation_block, recipe.storage
        products = [rounded(x, block, storage) @ dequantized(w) for w in weights]
        x = x if kind == "raw" else mx.quantize(x, block, storage=storage)
    else:
        products = [f64(x) @ f64(w) for w in weights]
        weights = [w.T if kind == "nt" else w for w in weights]
    if gated:
        rest, y = (), products[0] / (1 + np.exp(-products[0])) * products[1]
    else:
        rest = uneven(rng, n, dtype=addends), uneven(rng, m, n, dtype=addends)
        y = np.tanh(products[0] + f64(rest[0])) + f64(rest[1])

    def layer(x, weights, *rest):
        weights = [w.T if kind == "nt" else w for w in weights]
        if gated:
            return mx.gated_linear(x, *weights)
        return mx.linear(x, *weights, rest[0], activation=jnp.tanh, residual=rest[1])

    return Case(layer, (x, weights, *rest), [y, *products])


both_layers = pytest.mark.parametrize("gated", [False, True], ids=["linear", "gated"])


@pytest.mark.gpu
@both_layers
@pytest.mark.parametrize("kind", ["nn", "nt", "block", "column", "outer", "int8"])
def test_hopper_tiles(rng, kind, gated):
    """Odd tile counts and ragged edges; few multiprocessors, so that each block loops."""
    layer = case(rng, kind, gated, 600, 680, 656)
    plans = layer.plans("hopper")
    widest = [plan for plan in plans if plan.tile_m == 128][-1]
    others = [plans[i] for i in np.random.default_rng(list(kind.encode())).choice(len(plans), 2)]
    with mx.options(max_sms=6):
        for turn, plan in enumerate([widest, *others]):
            layer.check(dataclasses.replace(plan, band=2), keeps=turn != 1)


@pytest.mark.gpu
@both_layers
def test_tiles_whose_scales_come_in_boxes(rng, gated):
    layer = case(rng, "block", gated, 601, 680, 1024)
    plans = [plan for plan in layer.plans("hopper") if plan.boxed_scales]
    with mx.options(max_sms=6):
        for turn, plan in enumerate(plans):
            layer.check(plan, keeps=turn % 2 == 0)
    assert plans


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "gated", "n", "addends", "plan"),
    [
        ("nt", False, 331, BF16, HopperPlan(128, 256, 3, cluster_m=2)),
        ("nt", False, 331, F32, HopperPlan(64, 64, 4)),
        ("nn", False, 332, F16, HopperPlan(192, 192, 3, store_buffers=1)),
        ("block", False, 328, F32, HopperPlan(128, 192, 4, head_start=2)),
        ("nt", True, 331, None, HopperPlan(128, 64, 4, 2)),
        ("nn", True, 328, None, HopperPlan(128, 128, 4, 2, head_start=2)),
        ("block", True, 331, None, HopperPlan(128, 192, 4, cluster_m=2)),
        ("column", True, 331, None, HopperPlan(64, 128, 4)),
    ],
    ids=str,
)
def test_unaligned_results_wide_addends_and_other_clusters(rng, kind, gated, n, addends, plan):
    case(rng, kind, gated, 333, n, 400, addends).check(plan, keeps=True)


@pytest.mark.gpu
@both_layers
@pytest.mark.parametrize(
    ("kind", "m"),
    [
        ("nn", 1),
        ("nt", 100),
        ("raw", 13),
        ("raw", 27),
        ("block", 50),
        ("column", 5),
        ("outer", 27),
        ("int8", 13),
    ],
)
def test_few_rows_tiles(rng, kind, m, gated):
    layer = case(rng, kind, gated, m, 331, 1296)
    plans = layer.plans("few_rows")
    for plan in plans[0], plans[-1 - m % 4]:
        layer.check(dataclasses.replace(plan, stages=4), keeps=plan.split > 1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "plan", [HopperPlan(64, 128, 4), FewRowsPlan(16, 128, 4, split=2)], ids=str
)
@pytest.mark.parametrize("recipe", [None, "fp8", "fp8_rowwise"])
def test_each_weight_has_its_own_index(rng, plan, recipe):
    x, stack = uneven(rng, 16, 512), uneven(rng, 3, 512, 256) / 64
    stack = mx.quantize_weight(stack, recipe) if recipe else stack
    with _options.override(plan=plan), launching(plan.family):
        in_place = jax.jit(lambda x, stack, i: mx.gated_linear(x, stack[i], stack[i + 1]))
        assert_rows_close(in_place(x, stack, 1), mx.gated_linear(x, stack[1], stack[2]), 1e-3)


@pytest.mark.gpu
@both_layers
@pytest.mark.parametrize("kind", ["nn", "block"])
def test_a_layer_whose_last_wave_is_split(rng, kind, gated):
    """The last tiles move back from both edges."""
    plan = SplitPlan.of(HopperPlan(128, 128, 4, cluster_m=2), 5, 4, 2, 3)
    case(rng, kind, gated, 600, 424, 1168).check(plan, keeps=True)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [None, "fp8", "fp8_rowwise"])
@pytest.mark.parametrize(
    ("plan", "m", "n"),
    [
        (HopperPlan(128, 128, 4, cluster_m=2, head_start=2), 300, 328),
        (HopperPlan(64, 128, 4), 100, 331),
        (FewRowsPlan(16, 128, 4, split=2, head_start=2), 13, 328),
    ],
    ids=str,
)
def test_each_entry_of_a_batch_has_its_own_arrays_or_shares_them(rng, plan, m, n, recipe):
    x, residual, bias = uneven(rng, 3, m, 512), uneven(rng, 3, m, n), uneven(rng, 3, n)
    w, up = (uneven(rng, 3, 512, n) / 64 for _ in range(2))

    def linear(x, w, bias, residual):
        return mx.linear(x, w, bias, activation=jnp.tanh, residual=residual, recipe=recipe)

    gated = functools.partial(mx.gated_linear, recipe=recipe)
    for layer, arrays, axes in [
        (linear, (x, w, bias, residual), (0, 0, 0, 0)),
        (linear, (x[0], w, bias[0], residual), (None, 0, None, 0)),
        (gated, (x, w, up), (0, 0, 0)),
        (gated, (x, w, up[0]), (0, 0, None)),
        (gated, (x[0], w[0], up), (None, None, 0)),
    ]:
        with _options.override(plan=plan), launching(plan.family):
            assert fields(kernels(jax.vmap(layer, axes), *arrays)[-1])["batched"] == "true"
            together = jax.block_until_ready(jax.jit(jax.vmap(layer, axes))(*arrays))
            for i in range(3):
                own = [x if axis is None else x[i] for x, axis in zip(arrays, axes, strict=True)]
                assert_rows_close(together[i], jax.jit(layer)(*own))
