"""One device's forward pass: a sort, two ragged products with tails, and each token's sum."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from mircuda_jax._core.operands import Format, Operand, weight_format
from mircuda_jax._core.product import Inputs, Spec
from mircuda_jax._core.quantization import Quantization, quantized
from mircuda_jax._core.steps import Program
from mircuda_jax._core.tail import FIRST_INPUT, Input, Output, Quantized, Store, Tail
from mircuda_jax._cuda.product import reads_windows
from mircuda_jax._cuda.spread_rows import can_spread
from mircuda_jax._experts import moves
from mircuda_jax._experts.device import Device
from mircuda_jax._experts.formats import copies_tokens, forward_recipe, token_format
from mircuda_jax._experts.layer import Layer, Settings
from mircuda_jax._experts.moves import Routing
from mircuda_jax._experts.views import Joined
from mircuda_jax._recipes import Recipe


class Kept(NamedTuple):
    """What the backward pass needs beside the arguments. `before` are the pre-activations."""

    routing: Routing
    before: tuple[jax.Array, ...]


class Pass:
    """What both passes know of one device's layer, whose tokens lie along one axis."""

    def __init__(
        self, layer: Layer, joined: Joined | None, settings: Settings, device: Device
    ) -> None:
        self.layer, self.joined, self.settings, self.device = layer, joined, settings, device
        self.dtype = np.dtype(layer.x.dtype)

    def as_weight(self, matrix: Operand, recipe: Recipe | None) -> Operand:
        """A plain matrix is quantized, or else takes the tokens' type."""
        if matrix.is_quantized:
            return matrix
        if recipe:
            return matrix.replace(format=weight_format(recipe))
        return matrix.replace(values=matrix.values.astype(self.dtype))

    def rows_of(self, x: jax.Array, routing: Routing, format: Format | None) -> Operand:
        """Each token is quantized once, before it is gathered for its slots."""
        tokens = Operand(x)
        if format:
            tokens, _ = self.device.quantize(Quantization(tokens, format, scales_k_major=True))
        return moves.gathered(tokens, routing)

    def plain_rows(self, x: jax.Array, routing: Routing, readers: int) -> Operand:
        """Each row's token, for so many products. A copy lasts only as long as they do."""
        options = self.device.kernels
        if options and can_spread(x, options) and copies_tokens(self.layer, readers):
            return moves.copied(x, routing, options)
        return self.rows_of(x, routing, None)

    def tail(self, inputs: Sequence[Input], program: Program, outputs: Sequence[Output]) -> Tail:
        return Tail(tuple(inputs), program.steps, tuple(outputs), rough=self.dtype.itemsize == 2)


class Forward(Pass):
    @functools.cached_property
    def routing(self) -> Routing:
        return moves.sort(self.layer.experts, self.layer.expert_count, self.device)

    def run(self, keeps: bool) -> tuple[jax.Array, Kept | None]:
        layer, recipe = self.layer, forward_recipe(self.layer, "down", self.settings)
        h, before = self._hidden(token_format(recipe), keeps)
        program, values, (kinds, extras) = self._biased(["down"])
        tail = self.tail(kinds, program, [Store(values[0], self.dtype)]) if kinds else None
        inputs = Inputs(h, (self.as_weight(layer.down, recipe),), self.routing.groups, extras)
        spec = self.settings.spec(self.dtype, recipe).replace(epilogue=tail)
        (rows,) = self.device.multiply("down", inputs, spec)
        y = moves.combine(rows, self.routing, layer.weights, self.dtype)
        return y, Kept(self.routing, tuple(before)) if keeps else None

    def kept(self) -> Kept:
        """For a backward pass that was left nothing."""
        program, before, (kinds, extras) = self._biased(self.layer.first)
        tail = self.tail(kinds, program, [Store(x, self.dtype) for x in before])
        return Kept(self.routing, tuple(self._first([tail], extras)[1]))

    def _biased(self, names: Sequence[str]) -> tuple[Program, list[int], tuple[Any, Any]]:
        """A program that adds these products' biases, its sums, and its inputs and their arrays."""
        biases = {i: x for i, x in enumerate(map(self.layer.bias, names)) if x is not None}
        program, values = Program(FIRST_INPUT + len(biases)), list(range(len(names)))
        for bias, product in enumerate(biases, FIRST_INPUT):
            values[product] = program.apply("add", product, bias)
        return program, values, ([Input("column")] * len(biases), tuple(biases.values()))

    def _hidden(self, format: Format | None, keeps: bool) -> tuple[Operand, list[jax.Array]]:
        """The down product's tokens, quantized or pending if it has a format."""
        program, before, (kinds, extras) = self._biased(self.layer.first)
        (h,) = self.settings.gating.forward.add_to(program, before)
        kept = [Store(x, self.dtype) for x in before] if keeps else []
        forms: list[Output] = [Store(h, self.dtype)]
        if format:
            forms.insert(0, Quantized(h, self.dtype, format, None, scales_k_major=True))
        tail, results = self._first([self.tail(kinds, program, [x, *kept]) for x in forms], extras)
        if isinstance(tail.outputs[0], Quantized):
            return Operand(results[0], results[1], format), results[2:]
        return Operand(results[0], format=format), results[1:]

    def _first(self, tails: Sequence[Tail], extras: Any) -> tuple[Tail, list[jax.Array]]:
        """The gate's and the up product, with the first of these tails that the kernel can run."""
        layer, device, groups = self.layer, self.device, self.routing.groups
        recipes = {name: forward_recipe(layer, name, self.settings) for name in layer.first}
        specs = {name: self.settings.spec(self.dtype, x) for name, x in recipes.items()}

        @functools.cache
        def rows_of(format: Format | None) -> Operand:
            if format:
                return self.rows_of(layer.x, self.routing, format)
            return self.plain_rows(layer.x, self.routing, len(layer.first))

        each = {
            name: Inputs(rows_of(token_format(x)), (self.as_weight(layer.matrix(name), x),), groups)
            for name, x in recipes.items()
        }
        both = each["up"]._replace(weights=tuple(x.weight for x in each.values()), extras=extras)
        if self.joined and len(set(recipes.values())) == 1:
            return self._of_one_array(self.joined, both, specs["up"], tails)
        if len(set(recipes.values())) == 1 and _are_alike(both.weights):
            tail, spec = self._with_tail(both, specs["up"], tails)
            return tail, device.multiply(" and ".join(each), both, spec)
        products = [device.multiply(name, x, specs[name])[0] for name, x in each.items()]
        return tails[0], device.finish(tails[0], products, extras, groups)

    def _of_one_array(
        self, joined: Joined, both: Inputs, bare: Spec, tails: Sequence[Tail]
    ) -> tuple[Tail, list[jax.Array]]:
        """The kernel reads both parts where they lie; or else the whole is one wide product."""
        device, groups, name = self.device, self.routing.groups, "gate and up"
        quantize = functools.partial(device.quantize, sizes=groups.sizes)
        whole = quantized(self.as_weight(joined.whole, bare.recipe), quantize)
        if joined.has_parts(whole):
            weights, windows = joined.parts(whole)
            inputs = both._replace(weights=tuple(weights))
            tail, spec = self._with_tail(inputs, bare, tails)
            if (choice := device.choice(inputs, spec)) and reads_windows(inputs, choice, windows):
                return tail, device.multiply(name, inputs, spec, windows)
        (y,) = device.multiply(name, Inputs(both.tokens, (whole,), groups), bare)
        return tails[0], device.finish(tails[0], joined.split(y), both.extras, groups)

    def _with_tail(self, inputs: Inputs, bare: Spec, tails: Sequence[Tail]) -> tuple[Tail, Spec]:
        choices = ((x, self.device.choice(inputs, bare.replace(epilogue=x))) for x in tails)
        tail = next((x for x, choice in choices if choice and choice.problem.fusion), tails[0])
        return tail, bare.replace(epilogue=tail)


def _are_alike(weights: Sequence[Operand]) -> bool:
    def kind(x: Operand) -> Any:
        return jax.tree.structure(x), [(y.shape, y.dtype) for y in jax.tree.leaves(x)]

    return kind(weights[0]) == kind(weights[-1])
