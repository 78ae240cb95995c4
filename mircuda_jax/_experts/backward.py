"""One device's backward pass, from the arguments, the routing and the pre-activations."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mircuda_jax._core.operands import Format, Operand
from mircuda_jax._core.product import Inputs
from mircuda_jax._core.quantization import Quantization
from mircuda_jax._core.steps import Program
from mircuda_jax._core.tail import FIRST_INPUT, Input, Output, Store, Sums
from mircuda_jax._experts import moves
from mircuda_jax._experts.formats import (
    backward_recipe,
    gradient_format,
    gradient_recipe,
    token_format,
)
from mircuda_jax._experts.forward import Kept, Pass
from mircuda_jax._experts.layer import Layer
from mircuda_jax._jax.tracers import varying_alike
from mircuda_jax._recipes import Recipe

_FLOAT32 = np.dtype(np.float32)
_FEWEST_ROWS = 8  # of an operand that TMA can read across its lines


class Backward(Pass):
    def __init__(self, kept: Kept, dy: jax.Array, *others: Any) -> None:
        super().__init__(*others)
        self.routing, self.before, self.dy = kept.routing, kept.before, dy
        self.groups = kept.routing.groups

    def run(self, wanted: Collection[str]) -> Layer:
        """The gradients of these fields. That of `weights` is f32."""
        layer = self.layer
        found: dict[str, Any] = {}
        is_plain = not gradient_format(backward_recipe(layer, "down", self.settings))
        readers = self._unquantized(["down"], wanted) + is_plain
        dy = self.plain_rows(self.dy, self.routing, readers)
        hidden = self._of_hidden(dy, wanted) if set(wanted) != {"b_down"} else {}
        if "weights" in wanted:
            found["weights"] = self._of_weights(hidden["weights"])
        if "down" in wanted:
            found["down"] = self._of_down(dy, hidden["down"])
        if "b_down" in wanted:
            found["b_down"] = self._of_bias("b_down", dy, self._weights_of_rows)
        found, x = self._after(found, layer.x, dy)
        x = self.plain_rows(x, self.routing, self._unquantized(layer.first, wanted))
        straight, tokens = (
            {},
            functools.cache(lambda recipe: self._by_depth(x, token_format(recipe))),
        )
        for name in (x for x in layer.first if x in hidden):
            recipe = gradient_recipe(layer, name, self.settings) if name in wanted else None
            for_x = (
                "x" in wanted and not self.joined and backward_recipe(layer, name, self.settings)
            )
            straight[name], transposed = self._copies(hidden[name], for_x or None, recipe)
            if name in wanted:
                found[name] = self._of_matrix(name, transposed, tokens(recipe), recipe)
            if (bias := f"b_{name}") in wanted:
                found[bias] = self._of_bias(bias, Operand(hidden[name]), None)
        if "x" in wanted:
            found, straight = self._after(found, straight, x, dy)
            found["x"] = moves.combine(self._of_rows(straight), self.routing, None, self.dtype)
        return Layer(**found)

    def _after(self, found: Any, later: Any, *rows: Operand) -> tuple[Any, Any]:
        """Finishes the gradients that read copies of the rows, before `later` is used. Left free,
        XLA would hold both copies and the rows' gradients at once. But only those gradients
        can run beside a collective that follows the gradient of `x`."""
        if self.device.may_overlap or all(x.picks for x in rows):
            return found, later
        return lax.optimization_barrier((found, later))

    @functools.cached_property
    def _weights_of_rows(self) -> jax.Array:
        weights = self.layer.weights.ravel().astype(np.float32)
        return jnp.take(weights, self.routing.slots, mode="clip")

    def _unquantized(self, names: Sequence[str], wanted: Collection[str]) -> int:
        """How many of these matrices' gradients are wanted, and have no recipe."""
        return sum(x in wanted and not gradient_recipe(self.layer, x, self.settings) for x in names)

    def _of_hidden(self, dy: Operand, wanted: Collection[str]) -> dict[str, jax.Array]:
        """One product, whose tail makes `h` again. By the field whose gradient needs it, it gives
        each pre-activation's gradient, `weight * h`, and each row's gradient of its weight."""
        layer, count = self.layer, len(self.before)
        program, weight = Program(FIRST_INPUT + count + 1), FIRST_INPUT + count
        operands = [*range(FIRST_INPUT, weight), program.apply("mul", 0, weight)]
        h, *gradients = self.settings.gating.backward.add_to(program, operands)
        outputs: dict[str, Output] = {
            name: Store(gradient, self.dtype, overwrites=i)
            for i, (name, gradient) in enumerate(zip(layer.first, gradients, strict=True))
            if {"x", name, f"b_{name}"}.intersection(wanted)
        }
        if "down" in wanted or not outputs:  # a kernel must store something
            outputs["down"] = Store(program.apply("mul", h, weight), self.dtype)
        if "weights" in wanted:
            outputs["weights"] = Sums(program.apply("mul", 0, h), "row")
        whole = self.tail([*[Input("tile")] * count, Input("row")], program, [*outputs.values()])
        tail, read = whole.pruned([True] * len(outputs))
        extras = tuple((*self.before, self._weights_of_rows)[i] for i in read)

        recipe = backward_recipe(layer, "down", self.settings)
        if format := gradient_format(recipe):
            dy = self.rows_of(self.dy, self.routing, format)
        inputs = Inputs(dy, (self.as_weight(layer.down.T, recipe),), self.groups, extras)
        spec = self.settings.spec(self.dtype, recipe).replace(epilogue=tail)
        results = self.device.multiply_within("gradient of h", inputs, spec)
        return dict(zip(outputs, results, strict=True))

    def _of_weights(self, of_rows: jax.Array) -> jax.Array:
        layer, rows = self.layer, self.routing.rows
        total = jnp.take(of_rows, rows, mode="clip")
        if layer.b_down is not None:
            numbers, bias = (((1,), (1,)), ((), ())), layer.b_down.astype(self.dtype)
            of_each = lax.dot_general(self.dy, bias, numbers, self.settings.precision, np.float32)
            total += jnp.take_along_axis(of_each, layer.experts, 1, mode="clip")
        return jnp.where(rows >= 0, total, 0)

    def _copies(self, g: jax.Array, for_x: Recipe | None, for_matrix: Recipe | None) -> Any:
        """A gradient as the product for `x` takes it, and as the matrix's does, from one read."""
        straight, transposed = map(gradient_format, (for_x, for_matrix))
        if not (straight and transposed):
            return Operand(g, format=straight), Operand(g).T.replace(format=transposed)
        return self.device.quantize(Quantization(Operand(g), straight, transposed, self.groups))

    def _by_depth(self, rows: Operand, format: Format | None) -> Operand:
        """The rows along a contraction."""
        if format is None:
            return rows.T
        return self.device.quantize(Quantization(rows, None, format, self.groups))[1]

    def _of_down(self, dy: Operand, weighted: jax.Array) -> Operand:
        recipe = gradient_recipe(self.layer, "down", self.settings)
        dy = self._by_depth(dy, gradient_format(recipe))
        h = Operand(weighted).T.replace(format=token_format(recipe))
        return self._of_matrix("down", dy, h, recipe)

    def _of_matrix(self, name: str, g: Operand, x: Operand, recipe: Recipe | None) -> Operand:
        """A matrix's gradient, lying as the matrix does."""
        matrix = self.layer.matrix(name)
        a, b = (g, x) if matrix.k_major else (x, g)
        dtype = matrix.values.dtype
        is_direct = dtype in (self.dtype, _FLOAT32)  # no operand is converted to the result's type
        spec = self.settings.spec(dtype if is_direct else _FLOAT32, recipe)
        (y,) = self.device.multiply(f"gradient of w_{name}", Inputs(a, (b,), self.groups), spec)
        return matrix.replace(values=y.astype(dtype))

    def _of_bias(self, name: str, g: Operand, weights: jax.Array | None) -> jax.Array:
        """Each expert's sum of its rows, as a product. Weights are split into two narrow terms."""
        terms = jnp.ones((self.groups.rows, 1), self.dtype)
        if weights is not None:
            limits = jnp.finfo(self.dtype)
            high = lax.reduce_precision(weights, limits.nexp, limits.nmant)
            terms = jnp.stack([high, weights - high], 1).astype(self.dtype)
        left = Operand(jnp.pad(terms, [(0, 0), (0, _FEWEST_ROWS - terms.shape[1])])).T
        inputs, spec = (
            varying_alike(Inputs(left, (g.T,), self.groups)),
            self.settings.spec(_FLOAT32),
        )
        (sums,) = self.device.multiply(f"gradient of {name}", inputs, spec)
        return sums[:, : terms.shape[1]].sum(1).astype(getattr(self.layer, name).dtype)

    def _of_rows(self, gradients: dict[str, Operand]) -> jax.Array:
        """The gradient of each row's token: one kernel's sum, or two that add in place."""
        layer, name = self.layer, "gradient of x"
        parts = [(matrix, g, layer.matrix(matrix)) for matrix, g in gradients.items()]
        if self.joined:
            recipe = backward_recipe(layer, "up", self.settings)
            both = self.joined.join(*(g.values for g in gradients.values()))
            parts = [("up", Operand(both, format=gradient_format(recipe)), self.joined.whole)]
        terms, specs = [], []
        for which, g, matrix in parts:
            recipe = backward_recipe(layer, which, self.settings)
            terms.append(Inputs(g, (self.as_weight(matrix.T, recipe),), self.groups))
            specs.append(self.settings.spec(self.dtype, recipe))
        if (
            specs[0] == specs[-1]
            and (y := self.device.sum_within(name, terms, specs[0])) is not None
        ):
            return y
        (total,) = self.device.multiply_within(name, terms[0], specs[0])
        if len(terms) == 2:
            program = Program(FIRST_INPUT + 1)
            result = Store(program.apply("add", 0, FIRST_INPUT), self.dtype, overwrites=0)
            spec = specs[1].replace(epilogue=self.tail([Input("tile")], program, [result]))
            (total,) = self.device.multiply_within(name, terms[1]._replace(extras=(total,)), spec)
        return total
