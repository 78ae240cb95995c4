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
from mircuda_jax._models.flow import VIEWS, Program, Value, downstream, upstream
from mircuda_jax._models.listing import dense_product

NARROWEST = 128  # of the weights that a recipe pays for
VOCABULARY = 32000  # a last layer with so many outputs is taken for a language model's head

_RANKING = ("top_k", "approx_top_k", "sort", "argmax", "argmin")
# What is applied to the results of layers, and not in preparing a weight from its factors.
_ACTIVATING = ("tanh", "logistic", "exp", "expm1", "erf", "erfc", "sin", "conv_general_dilated")


class Role(enum.Enum):
    WEIGHT = enum.auto()
    ACTIVATION = enum.auto()
    UNKNOWN = enum.auto()


class Roles:
    """`given` has a role for each input of the program, or else a key for the tree that it is in.

    An input of unknown role is a weight if it is multiplied by what is surely an activation, and
    then so is the rest of its tree.
    """

    def __init__(self, program: Program, given: Sequence[Hashable]) -> None:
        inputs = dict(zip(program.inputs, given, strict=True))
        products = program.all(DENSE, RAGGED)
        self._varying = downstream(x for x in inputs if inputs[x] is not Role.WEIGHT)
        self._not_last = upstream(x for p in program.values if p.multiplies for x in p.inputs)

        gathers = [x for x in program.all("gather") if x.inputs[1] in self._varying]
        layers = [x for x in program.equations if x in self._varying]
        derived = downstream(layers)
        lookups = [x for x in gathers if x.inputs[0] not in derived]
        tables = [x.inputs[0] for x in lookups if x.inputs[1] not in derived]
        self._vocabularies = {size for x in tables for size in x.aval.shape[:1]}
        labelled = [x for x in gathers if math.prod(x.equation.params["slice_sizes"]) == 1]
        summed = upstream(program.all("reduce_sum"), lambda x: x.operation in {*VIEWS, "select_n"})
        softmaxes = [x for x in program.all("exp") if x in summed]
        self._ranked = upstream(program.all(*_RANKING), _keeps_scores)
        self._scores = upstream(softmaxes, _keeps_scores)
        self._labelled = upstream(labelled, _keeps_scores)
        scalings = {*VIEWS, "mul", "div", "select_n"}
        scaled = downstream(softmaxes, lambda x: x.operation in scalings)
        self._attention = {x for x in scaled if x.multiplies} | self._scores.keys()

        data = [x for x in inputs if inputs[x] is Role.ACTIVATION]
        sure = downstream([*data, *lookups, *filter(_activates, derived)])
        # The product of an adapter's narrow factors may well be a weight.
        wide = [x for x in layers if x.operation != DENSE or is_wide(_depth(x))]
        self._activations = sure | downstream(wide)

        weights = upstream(
            x
            for p in products
            # A weight's gradient is a product of the data, too.
            if p not in self._attention and "transpose(" not in p.site.names
            for x, other in (p.inputs[:2], p.inputs[1::-1])
            if other in sure and x not in self._activations
        )
        unknown = [x for x in inputs if inputs[x] is not Role.WEIGHT and x not in weights]
        trees = {inputs[x] for x in inputs if x in weights and not isinstance(inputs[x], Role)}
        rest = [x for x in unknown if inputs[x] not in trees]
        holds_data = lookups or any(x.aval.ndim for x in rest)  # or else a tree holds both kinds
        self._varying = downstream(rest if holds_data else unknown) | sure
        self._unmixed = upstream(program.outputs, lambda x: not self._is_residual_sum(x))

    def _is_residual_sum(self, value: Value) -> bool:
        return value.operation == "add" and all(x in self._activations for x in value.inputs)

    def of(self, value: Value) -> Role:
        if value not in self._varying:
            return Role.WEIGHT
        return Role.ACTIVATION if value in self._activations else Role.UNKNOWN

    def weight_side(self, product: Value) -> int:
        """Which operand of a dense product is the weight, or is more likely to be."""
        left, right = (_LIKELIHOOD[self.of(x)] for x in product.inputs)
        if left != right:
            return int(right > left)
        sizes = dense_product(product.equation, product.site)
        numbers = product.equation.params["dimension_numbers"]
        left, right = (x.aval.ndim - len(numbers[0][0]) - len(sizes.batch) for x in product.inputs)
        if not (left and right):  # a lone vector is a token
            return int(right > 0)
        if self.of(product.inputs[0]) is Role.UNKNOWN:
            # The next layer sums over this one's features, and not over its tokens.
            for later in downstream([product], lambda x: not x.multiplies):
                is_layer = later.operation == DENSE and Role.WEIGHT in map(self.of, later.inputs)
                if is_layer and (sizes.m == _depth(later)) != (sizes.n == _depth(later)):
                    return int(sizes.n == _depth(later))
        # Programs keep their tokens in front.
        orders = [x.equation.params["permutation"] for x in product.readers if _is_transpose(x)]
        return int(not orders or orders[0][len(sizes.batch)] < len(sizes.batch) + left)

    def why_no_layer(self, product: Value, n: int, is_whole: bool) -> str | None:
        """Why a dense product, whose weight would have `n` outputs, is no ordinary layer.

        The program `is_whole` unless it is a derivative rule, whose results may go anywhere.
        """
        roles = [self.of(x) for x in product.inputs]
        if roles == [Role.WEIGHT] * 2:
            return "both operands are weights"
        if roles == [Role.ACTIVATION] * 2 or (
            Role.WEIGHT not in roles and product in self._attention
        ):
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


_LIKELIHOOD = {Role.ACTIVATION: 0, Role.UNKNOWN: 1, Role.WEIGHT: 2}


def is_wide(size: object) -> bool:
    return isinstance(size, int) and size >= NARROWEST


def _depth(product: Value) -> int:
    return dense_product(product.equation, product.site).k


def _is_transpose(value: Value) -> bool:
    return value.operation == "transpose"


def _keeps_scores(value: Value) -> bool:
    return not value.multiplies and value.operation != "reduce_sum"


def _activates(value: Value) -> bool:
    if value.operation == "max":  # ReLU, but not the floor under a norm
        return any(isinstance(x, core.Literal) and not np.any(x.val) for x in value.equation.invars)
    return value.operation.startswith("dot_product") or value.operation in _ACTIVATING


def _whole_size(n: int, weight: Value, tokens: Value) -> int:
    """A weight's `n` outputs before any `shard_map` split them."""
    chain = weight.origin()
    for inner, outer in itertools.pairwise(chain):
        if inner.operation == "call" and outer.aval and inner.aval.shape != outer.aval.shape:
            sizes = zip(inner.aval.shape, outer.aval.shape, strict=True)
            return min((whole for part, whole in sizes if part == n), default=n)
    # The function itself may run inside one.
    own, shared = (x.origin(VIEWS - {"call"})[-1].aval for x in (weight, tokens))
    axes = own.manual_axis_type.varying - shared.manual_axis_type.varying
    return n * math.prod(own.sharding.mesh.shape[axis] for axis in axes)
