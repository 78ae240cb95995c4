"""What each product of a program is for, read from the flow of its data.

That is: which operand is a weight, and whether the product is attention, a router or a head.
"""

import enum
import itertools
import math
from collections.abc import Hashable, Sequence

import numpy as np
from jax.extend import core

from mircuda_jax._jax.equations import DENSE, RAGGED
from mircuda_jax._models.flow import VIEWS, Found, Program, Value, downstream, upstream

NARROWEST = 128  # of the weights that a recipe pays for
VOCABULARY = 32000  # a last layer with so many outputs is taken for a language model's head

_SCALINGS = {*VIEWS, "mul", "div", "select_n"}
_MASKING = {*VIEWS, "broadcast_in_dim", "mul", "add", "reduce_sum"}
_STORED = ("input", "scan", "slice", "dynamic_slice")
_RANKING = ("top_k", "approx_top_k", "sort", "argmax", "argmin")
# What is applied to the results of layers, and not in preparing a weight from its factors.
_ACTIVATING = ("tanh", "logistic", "exp", "expm1", "erf", "erfc", "sin", "conv_general_dilated")


class Role(enum.Enum):
    ACTIVATION, UNKNOWN, WEIGHT = range(3)  # in order of how likely to be a weight


class Roles:
    """`given` has a role for each input of the program, or else a key for the tree it is in."""

    def __init__(self, program: Program, given: Sequence[Hashable]) -> None:
        self._find_scores(program)
        inputs = dict(zip(program.inputs, given, strict=True))
        varying = downstream(x for x in inputs if inputs[x] is not Role.WEIGHT)
        layers = [x for x in program.equations if x in varying]
        derived = downstream(layers)
        gathers = program.all("gather")
        lookups = [x for x in gathers if x.inputs[1] in varying and x.inputs[0] not in derived]
        tables = [x.inputs[0] for x in lookups if x.inputs[1] not in derived]
        lookups = [x for x in lookups if x.inputs[1] in derived or not _is_decoded(x, inputs)]
        self._selections = _selections(program)
        self._vocabularies = {size for x in tables for size in x.aval.shape[:1]}
        self._vocabularies |= {x.product.k for x in self._selections}

        data = [x for x in inputs if inputs[x] is Role.ACTIVATION]
        activated = downstream([*data, *filter(_activates, derived)])
        sure = activated | downstream([*lookups, *(x for x in self._selections if x in varying)])
        self._activations = sure | downstream(x for x in layers if not _may_be_adapter(x))

        doubted, unknown = self._without_weights(program, inputs, activated, sure)
        holds_data = lookups or any(x.aval.ndim for x in doubted)  # or else a tree holds both kinds
        self._varying = downstream(doubted if holds_data else unknown) | sure
        self._unmixed = upstream(program.outputs, lambda x: not self._is_residual_sum(x))

    def _without_weights(
        self, program: Program, inputs: dict[Value, Hashable], activated: Found, sure: Found
    ) -> tuple[list[Value], list[Value]]:
        """The inputs that may be data: if a weight's whole tree is weights, and if it is not.

        What a sure activation is multiplied by is a weight. A mere lookup proves that only from the
        left, since `x @ codebook[codes]` is a layer too.
        """
        products = [p for p in program.all(DENSE, RAGGED) if "transpose(" not in p.site.names]
        pairs = [
            p.inputs[:2] for p in products if not (p in self._attention or p in self._selections)
        ]
        left = [x for x, y in pairs if y in activated and x not in self._activations]
        right = [y for x, y in pairs if x in sure and y not in self._activations]
        # Tokens meet activations too, as in `h @ x.T`, but they also enter a first layer.
        first = [p for p in products if self._activations.keys() & {p, *p.inputs[:2]} == {p}]
        weights = upstream([*left, *right]).keys() - upstream(first)
        tokens = upstream(p.inputs[0] for p in first if not left)  # where no weight comes first
        unknown = [x for x in inputs if inputs[x] is not Role.WEIGHT and x not in weights]
        trees = {inputs[x] for x in inputs if x in weights and not isinstance(inputs[x], Role)}
        return [x for x in unknown if inputs[x] not in trees or x in tokens], unknown

    def _find_scores(self, program: Program) -> None:
        """Finds the products whose results are ranked, go into a softmax, or are looked up in."""
        summed = upstream(program.all("reduce_sum"), lambda x: x.operation in {*VIEWS, "select_n"})
        softmaxes = [x for x in program.all("exp") if x in summed]
        probabilities = downstream(softmaxes, lambda x: x.operation in _SCALINGS)
        labels = [x for x in program.all("gather") if set(x.parameters["slice_sizes"]) == {1}]
        self._ranked, self._scores, self._labelled = (
            upstream(ends, lambda x: not x.multiplies and x.operation != "reduce_sum")
            for ends in (program.all(*_RANKING), softmaxes, labels)
        )
        self._attention = {x for x in probabilities if x.multiplies} | self._scores.keys()
        self._not_last = upstream(x for p in program.values if p.multiplies for x in p.inputs)

    def _is_residual_sum(self, value: Value) -> bool:
        return value.operation == "add" and all(x in self._activations for x in value.inputs)

    def of(self, value: Value) -> Role:
        if value not in self._varying:
            return Role.WEIGHT
        return Role.ACTIVATION if value in self._activations else Role.UNKNOWN

    def weight_side(self, product: Value) -> int:
        """Which operand of a dense product is the weight, or is more likely to be."""
        left, right = (self.of(x).value for x in product.inputs)
        if left != right:
            return int(right > left)
        p, (left, right) = product.product, (len(axes.free) for axes in product.axes)
        if not (left and right):  # a lone vector is a token
            return int(right > 0)
        for x in downstream([product], lambda x: not x.multiplies):
            is_layer = x.operation == DENSE and Role.WEIGHT in map(self.of, x.inputs)
            if is_layer and [p.m, p.n].count(x.product.k) == 1:  # it sums over features
                return int(p.n == x.product.k)
            if x.operation == "transpose" and x.inputs[0].aval.shape == product.aval.shape:
                # Programs keep their tokens in front.
                return int(x.parameters["permutation"][len(p.batch)] < len(p.batch) + left)
        return 1

    def may_have_weight(self, product: Value) -> bool:
        """Whether one operand is a weight, or could be for all that the flow of data says."""
        roles = [self.of(x) for x in product.inputs]
        if Role.WEIGHT in roles:
            return roles.count(Role.WEIGHT) == 1
        unknown = [x for x in product.inputs if self.of(x) is Role.UNKNOWN]
        if product.product.batch:  # that is usually attention, unless an operand is as it is stored
            unknown = [x for x in unknown if x.origin()[-1].operation in _STORED]
        return bool(unknown) and product not in self._attention

    def why_no_layer(self, product: Value, n: int, is_whole: bool) -> str | None:
        """Why a dense product, whose weight would have `n` outputs, is no ordinary layer.

        The program `is_whole` unless it is a derivative rule, whose results may go anywhere.
        """
        if all(self.of(x) is Role.WEIGHT for x in product.inputs):
            return "both operands are weights"
        if product in self._selections:
            return "an operand is a mask, which picks rows as an embedding or a dispatch does"
        if not self.may_have_weight(product):
            return "neither operand is a weight, as in attention"
        if product in self._ranked:
            return "its result is ranked, as a router's or a vocabulary head's is"
        if product in self._scores:
            return "its result goes into a softmax, as a router's or a vocabulary head's does"
        if is_whole and is_wide(n) and product not in self._not_last:
            side = self.weight_side(product)
            whole = _whole_size(n, product.inputs[side], product.inputs[1 - side])
            has_its_size = product in self._unmixed and {n, whole} & self._vocabularies
            if product in self._labelled or has_its_size or whole >= VOCABULARY:
                return "it is a vocabulary head"
        return None


def is_wide(size: object) -> bool:
    return isinstance(size, int) and size >= NARROWEST


def _is_decoded(lookup: Value, trees: dict[Value, Hashable]) -> bool:
    """Whether the indices came with the table, as the codes of a model's own quantization do."""
    table, indices = ({trees[x] for x in upstream([y]) if x in trees} for y in lookup.inputs)
    return indices <= table


def _selections(program: Program) -> set[Value]:
    """The products with an operand that is made of truth values alone, as `one_hot`'s is."""
    numbers = {x for x in program.values if getattr(x.aval, "dtype", None) != np.bool_}
    made = downstream((x for x in numbers if x.operation not in _MASKING), numbers.__contains__)
    numbers.intersection_update(made)
    return {p for p in program.all(DENSE) if not numbers.issuperset(p.inputs)}


def _may_be_adapter(product: Value) -> bool:
    """Whether this may be LoRA's `a @ b`: it is narrow, or updates a matrix with no other use."""
    if product.operation != DENSE or not is_wide(product.product.k):
        return product.operation == DENSE
    scaled = downstream([product], lambda x: x.operation in _SCALINGS)
    sums = [x for x in scaled if x.operation == "add" and x.aval.ndim == 2]
    terms = [y.origin()[-1] for x in sums for y in x.inputs if y.aval.ndim == 2]
    return any(x.operation in _STORED and len(x.readers) == 1 for x in terms)


def _activates(value: Value) -> bool:
    if value.operation == "max":  # ReLU, but not the floor under a norm
        return any(isinstance(x, core.Literal) and not np.any(x.val) for x in value.equation.invars)
    return value.operation.startswith("dot_product") or value.operation in _ACTIVATING


def _whole_size(n: int, weight: Value, tokens: Value) -> int:
    """A weight's `n` outputs before any `shard_map` split them."""
    for inner, outer in itertools.pairwise(weight.origin()):
        if inner.operation == "call" and outer.aval and inner.aval.shape != outer.aval.shape:
            sizes = zip(inner.aval.shape, outer.aval.shape, strict=True)
            return min((whole for part, whole in sizes if part == n), default=n)
    # The function itself may run inside one.
    own, shared = (x.origin(VIEWS - {"call"})[-1].aval for x in (weight, tokens))
    axes = own.manual_axis_type.varying - shared.manual_axis_type.varying
    return n * math.prod(own.sharding.mesh.shape[axis] for axis in axes)
