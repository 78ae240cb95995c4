"""JAX's transformations: one suite that dense, ragged and fused products all pass."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from support import (
    BF16,
    F32,
    RECIPES,
    assert_rows_close,
    count_products,
    f64,
    normal,
    some_recipes,
)
from support.meshes import AUTO, both_kinds, mesh_of_this_machine, place

import mircuda_jax as mx

pytestmark = pytest.mark.sweep

exact_dot = functools.partial(jnp.dot, precision="highest")


@dataclasses.dataclass(frozen=True)
class Dense:
    """A product of tokens `[M, K]` and weights `[*stack, K, N]`, and what it should be near."""

    recipe: str | None = None
    stack = ()
    gradient_products = 2
    quantized_tolerance = 0.08

    def ours(self, x, w):
        return mx.dot(x, w, recipe=self.recipe)

    def reference(self, x, w):
        return exact_dot(x, w)

    def operands(self, rng, m, k, n, dtype=F32):
        w = rng.standard_normal((*self.stack, k, n)) / k**0.5
        return normal(rng, m, k, dtype=dtype), jnp.asarray(w.astype(dtype))

    def check(self, program, *args, slack=1, wrap=jax.jit):
        """Compares `program(product)(*args)` for ours and for the reference, as whole arrays."""
        actual, expected = wrap(program(self.ours))(*args), jax.jit(program(self.reference))(*args)
        assert jax.tree.structure(actual) == jax.tree.structure(expected)
        tolerance = slack * (self.quantized_tolerance if self.recipe else 3e-3)
        for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            assert np.linalg.norm(f64(ours) - f64(theirs)) < tolerance * np.linalg.norm(f64(theirs))


class Ragged(Dense):
    """The second group is empty, and the last rows are in none."""

    stack = (3,)
    quantized_tolerance = 0.12

    def ours(self, x, w):
        return mx.ragged_dot(x, w, [len(x) // 4, 0, len(x) // 2], recipe=self.recipe)

    def reference(self, x, w):
        row, first, second = np.arange(len(x))[:, None], len(x) // 4, len(x) // 2
        y = jnp.where(row < first, exact_dot(x, w[0]), exact_dot(x, w[2]))
        return jnp.where(row < first + second, y, 0)


class Linear(Dense):
    """Under a recipe, its reference is written out with the dense product of that recipe."""

    quantized_tolerance = 0.02

    def dot(self, x, w):
        return mx.dot(x, w, recipe=self.recipe) if self.recipe else exact_dot(x, w)

    def ours(self, x, w):
        return mx.linear(x, w, w[0], activation=jax.nn.silu, residual=x[:, :1], recipe=self.recipe)

    def reference(self, x, w):
        return jax.nn.silu(self.dot(x, w) + w[0]) + x[:, :1]


class Gated(Linear):
    stack = (2,)
    gradient_products = 4

    def ours(self, x, w):
        return mx.gated_linear(x, w[0], w[1], recipe=self.recipe)

    def reference(self, x, w):
        return jax.nn.silu(self.dot(x, w[0])) * self.dot(x, w[1])


each_form = pytest.mark.parametrize("form", [Dense, Ragged, Linear, Gated])
any_recipe = pytest.mark.parametrize("recipe", [None, *RECIPES])


@pytest.fixture
def product(form, recipe):
    return form(recipe)


@pytest.fixture
def pair(rng):
    return Dense().operands(rng, 48, 136, 72)


def squares(dot):
    return lambda x, w: (dot(x, w) ** 2).sum()


def with_both_gradients(dot):
    return jax.value_and_grad(squares(dot), (0, 1))


@each_form
@any_recipe
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_grad(rng, product, wrap):
    product.check(with_both_gradients, *product.operands(rng, 48, 136, 72), wrap=wrap)


@pytest.mark.interpreted
@each_form
@any_recipe
def test_jvp(rng, product):
    pair, tangents = (product.operands(rng, 48, 136, 72) for _ in range(2))
    product.check(lambda dot: functools.partial(jax.jvp, dot), pair, tangents)


@pytest.mark.interpreted
@each_form
@some_recipes
@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_jacobians(rng, product, jacobian):
    product.check(lambda dot: jacobian(dot, (0, 1)), *product.operands(rng, 4, 8, 8))


@pytest.mark.interpreted
@any_recipe
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_hessians_of_small_tokens(rng, recipe, outer, inner):
    x, w = normal(rng, 2, 8, dtype=F32) / 1000, normal(rng, 8, 8, dtype=F32)
    Dense(recipe).check(lambda dot: outer(inner(squares(dot), (0, 1)), (0, 1)), x, w)


@pytest.mark.interpreted
@each_form
@some_recipes
def test_second_derivatives_along_a_direction(rng, product):
    """Forward over reverse, and reverse over reverse."""

    def program(dot):
        gradient = jax.grad(squares(dot), (0, 1))

        def slope(pair, direction):
            return sum(map(jnp.vdot, gradient(*pair), direction))

        return lambda *pairs: (jax.jvp(gradient, *pairs)[1], jax.grad(slope)(*pairs))

    product.check(program, *(product.operands(rng, 24, 32, 24) for _ in range(2)))


@pytest.mark.interpreted
@some_recipes
def test_a_ragged_hessian(rng, recipe):
    product = Ragged(recipe)
    product.check(lambda dot: jax.hessian(squares(dot), 1), *product.operands(rng, 24, 4, 2))


@pytest.mark.interpreted
@some_recipes
def test_gradient_penalty_through_scan(rng, recipe):
    x, ws = normal(rng, 16, 64, dtype=F32), normal(rng, 2, 64, 64, dtype=F32) / 8

    def program(dot):
        def loss(x, ws):
            return lax.scan(lambda h, w: (jnp.tanh(dot(h, w)), None), x, ws)[0].sum()

        return jax.jit(jax.grad(lambda ws: (jax.grad(loss)(x, ws) ** 2).sum()))

    Dense(recipe).check(program, ws, slack=2)


@some_recipes
def test_linear_transpose(pair, recipe):
    def program(dot):
        return lambda x, w: jax.linear_transpose(lambda x: dot(x, w), x)(exact_dot(x, w))

    Dense(recipe).check(program, *pair)


@pytest.mark.interpreted
@each_form
@any_recipe
def test_vmap_and_grad_in_either_order(rng, product):
    def program(dot):
        return lambda xs, ws: (
            jax.vmap(jax.grad(squares(dot), (0, 1)), (0, None))(xs, ws[0]),
            jax.grad(squares(jax.vmap(dot, (0, None))), (0, 1))(xs, ws[0]),
            jax.grad(squares(jax.vmap(dot, (None, 0))), (0, 1))(xs[0], ws),
        )

    pairs = [product.operands(rng, 8, 136, 72) for _ in range(3)]
    product.check(program, *map(np.stack, zip(*pairs, strict=True)))


@pytest.mark.interpreted
@each_form
@some_recipes
@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "remat"])
def test_scan(rng, product, wrap):
    xs, ws = zip(*(product.operands(rng, 24, 128, 128) for _ in range(3)), strict=True)

    def program(dot):
        layer = wrap(lambda h, w: (h + jnp.tanh(dot(h, w)), None))
        return with_both_gradients(lambda x, ws: lax.scan(layer, x, ws)[0])

    product.check(program, xs[0], np.stack(ws), slack=1.5)


@pytest.mark.interpreted
@each_form
@some_recipes
@pytest.mark.parametrize(
    ("policy", "forward_passes"), [("dots_saveable", 1), ("nothing_saveable", 2)]
)
def test_remat_policies_see_our_products(rng, product, policy, forward_passes):
    def program(dot):
        chosen = getattr(jax.checkpoint_policies, policy)
        return with_both_gradients(jax.checkpoint(lambda *xs: jnp.sin(dot(*xs)), policy=chosen))

    pair = product.operands(rng, 48, 136, 72)
    product.check(program, *pair, slack=2)
    count = count_products(program(product.ours), *pair)
    assert count == forward_passes + product.gradient_products


@some_recipes
def test_a_dense_product_has_no_batch_for_remat(pair, recipe):
    policy = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
    layer = jax.checkpoint(lambda *xs: jnp.sin(mx.dot(*xs, recipe=recipe)), policy=policy)
    assert count_products(with_both_gradients(layer), *pair) == 3


@pytest.mark.interpreted
@each_form
@some_recipes
def test_results_can_be_updated_in_place(rng, product):
    def results(x, w):
        y, pull_back = jax.vjp(product.ours, x, w)
        return y, *pull_back(x[:, :128]), mx.quantize(x).values

    pair = product.operands(rng, 256, 256, 128, BF16)
    updated = jax.jit(lambda *pair: [y.at[1].set(0) for y in results(*pair)])(*pair)
    for actual, whole in zip(updated, map(f64, jax.jit(results)(*pair)), strict=True):
        whole[1] = 0
        assert_rows_close(actual, whole, 1e-2)


@pytest.mark.interpreted
@each_form
@some_recipes
@pytest.mark.parametrize("split", ["rows", "depth"])
def test_shard_map(rng, product, split):
    def program(dot):
        mapped = functools.partial(jax.shard_map, mesh=mesh_of_this_machine(AUTO))
        if split == "rows":
            return with_both_gradients(mapped(dot, in_specs=(P("x"), P()), out_specs=P("x")))
        specs = P(None, "x"), P(*[None] * len(product.stack), "x")
        summed = mapped(lambda x, w: lax.psum(dot(x, w), "x"), in_specs=specs, out_specs=P())
        return with_both_gradients(summed)

    pair = product.operands(rng, 128, 512, 72)
    product.check(program, *pair)
    assert count_products(program(product.ours), *pair) == 1 + product.gradient_products


@each_form
@some_recipes
@both_kinds
def test_sharded_jit_gives_the_right_answer_and_type(rng, product, kind):
    mesh = mesh_of_this_machine(kind)
    pair = place(mesh, product.operands(rng, 128, 256, 72), (P("x"), P()))
    with jax.set_mesh(mesh):
        ours, theirs = (jax.eval_shape(f, *pair) for f in (product.ours, product.reference))
        assert (ours.shape, ours.dtype, ours.sharding) == (
            theirs.shape,
            theirs.dtype,
            theirs.sharding,
        )
        product.check(with_both_gradients, *pair)


@both_kinds
def test_sharded_arrays_are_quantized_and_multiplied_eagerly(rng, kind):
    mesh, arrays = mesh_of_this_machine(kind), (normal(rng, 4, 32, 256), normal(rng, 256, 72))
    x, w = place(mesh, arrays, (P("x"), P()))
    with jax.set_mesh(mesh):
        q = mx.quantize(x)
        assert_rows_close(mx.dot(q, mx.quantize_weight(w)), f64(x) @ f64(w), 0.08)
        assert_rows_close(q.dequantize(), f64(x), 0.05)


@each_form
@some_recipes
def test_export_round_trip(rng, product):
    pair, function = product.operands(rng, 136, 256, 72, BF16), jax.jit(product.ours)
    how = {"platforms": ("cpu", "cuda"), "disabled_checks": mx.export_checks()}
    exported = jax.export.deserialize(jax.export.export(function, **how)(*pair).serialize())
    assert "@mircuda_" in exported.mlir_module()
    assert_rows_close(exported.call(*pair), function(*pair), 1e-2)
