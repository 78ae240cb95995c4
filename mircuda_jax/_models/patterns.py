"""For `roles`: what the operations around a product show, before any operand's role is known."""

import math
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from jax.extend import core

from mircuda_jax._jax.equations import DENSE
from mircuda_jax._models.flow import VIEWS, Found, Program, Value, downstream, upstream

SCALINGS = {*VIEWS, "mul", "div", "select_n"}
SPREADING = {*VIEWS, "broadcast_in_dim"}
_MASKING = {*SPREADING, "mul", "add", "reduce_sum"}
_CUTS = {*VIEWS, "slice", "split"}
_RANKING = ("top_k", "approx_top_k", "sort", "argmax", "argmin")
_COMPARING = ("eq", "ne", "ge", "gt", "le", "lt")
_ATTENTION_NAMES = {"q", "k", "v", "query", "key", "value", "queries", "keys", "values"}
# What is applied to the results of layers, and not in preparing a weight from its factors.
_ACTIVATING = ("tanh", "logistic", "exp", "expm1", "erf", "erfc", "sin", "conv_general_dilated")


class Patterns:
    """Each set holds the products that match, and may hold other values too.

    `names` has one for each input of the program: that of the argument that it is in.
    """

    def __init__(self, program: Program, names: Sequence[Hashable]) -> None:
        summed = upstream(program.all("reduce_sum"), lambda x: x.operation in {*VIEWS, "select_n"})
        softmaxes = [x for x in program.all("exp") if x in summed]
        labels = [x for x in program.all("gather") if set(x.parameters["slice_sizes"]) == {1}]
        comparisons = program.all(*_COMPARING)
        self.ranked = _leading_to([*program.all(*_RANKING), *filter(_finds_extreme, comparisons)])
        self.scores, self.labelled = _leading_to(softmaxes), _leading_to(labels)
        self.selections = _selections(program)
        self.not_last = upstream(x for p in program.values if p.multiplies for x in p.inputs)

        linear = [*_linear_scores(program, names), *_causally_masked(program, comparisons)]
        self.attention = set(self.scores).union(*map(_weighed_by, [*softmaxes, *linear]))


def activates(value: Value) -> bool:
    if value.operation == "max":  # ReLU, but not the floor under a norm
        return any(isinstance(x, core.Literal) and not np.any(x.val) for x in value.equation.invars)
    return value.operation.startswith("dot_product") or value.operation in _ACTIVATING


def _weighed_by(scores: Value) -> list[Value]:
    """The products that take these scores, but not the larger arrays that they are gates of."""
    size = math.prod(scores.aval.shape)

    def only_scales(value: Value) -> bool:
        return value.operation in SCALINGS and math.prod(getattr(value.aval, "shape", ())) == size

    return [x for x in downstream([scores], only_scales) if x.multiplies]


def _leading_to(ends: Iterable[Value]) -> Found:
    """What these are computed from, with no product between, nor a sum over all its outputs."""

    def keeps_outputs(value: Value) -> bool:
        if value.operation == "reduce_sum":
            return any(map(_makes_groups, value.inputs[0].origin()))
        return not value.multiplies

    return upstream(ends, keeps_outputs)


def _makes_groups(value: Value) -> bool:
    if value.operation != "reshape" or value.aval.ndim <= value.inputs[0].aval.ndim:
        return False
    return value.aval.shape[-1:] != value.inputs[0].aval.shape[-1:]


def _finds_extreme(comparison: Value) -> bool:
    """Whether this is `x == x.max()`, or the like."""
    pair = [x.origin(SPREADING)[-1] for x in comparison.inputs]
    return any(
        x.operation in ("reduce_max", "reduce_min") and x.inputs[0].origin(SPREADING)[-1] is y
        for x, y in (pair, pair[::-1])
    )


def _selections(program: Program) -> set[Value]:
    """The products with an operand that is made of truth values alone, as `one_hot`'s is."""
    numbers = {x for x in program.values if getattr(x.aval, "dtype", None) != np.bool_}
    made = downstream((x for x in numbers if x.operation not in _MASKING), numbers.__contains__)
    numbers.intersection_update(made)
    return {p for p in program.all(DENSE) if not numbers.issuperset(p.inputs)}


def _linear_scores(program: Program, names: Sequence[Hashable]) -> list[Value]:
    """The first products of attention that has no softmax, on arrays that no layer has made."""
    derived = downstream(program.equations)
    mapped = downstream(x for x in program.values if x not in derived and activates(x))
    # With no feature map or mask, nothing else tells `q @ k.T @ v` from two layers.
    pairs = zip(program.inputs, names, strict=True)
    arguments = [x for x, name in pairs if name in _ATTENTION_NAMES]
    named = downstream(x for x in arguments if x.aval.ndim > 1)  # a random `key` is no matrix

    def matches(product: Value) -> bool:
        if any(x in derived for x in product.inputs):
            return False
        left, right = (x.origin(_CUTS)[-1] for x in product.inputs)
        if left is right or any(all(x in kind for x in product.inputs) for kind in (mapped, named)):
            return True
        # `q @ (k.T @ v)`: a layer's tokens are not summed over, and its result is not a weight.
        following = downstream([product], lambda x: x.operation in SCALINGS)
        return not any(_sums_last_axis(product, side) for side in (0, 1)) and any(
            x.operation == DENSE and y not in derived and _sums_last_axis(x, side)
            for x in following
            for side, y in enumerate(x.inputs)
        )

    return list(filter(matches, program.all(DENSE)))


def _sums_last_axis(product: Value, side: int) -> bool:
    """Whether a product sums over the axis that an operand ended in before any transposes."""
    operand, axes = product.inputs[side], product.parameters["dimension_numbers"][0][side]
    for transpose in operand.origin({"transpose"})[:-1]:
        axes = [transpose.parameters["permutation"][axis] for axis in axes]
    return operand.aval.ndim - 1 in axes


def _causally_masked(program: Program, comparisons: list[Value]) -> list[Value]:
    """The products whose results are masked by a comparison of two positions, as `tril` does."""
    counting = {*SPREADING, "add", "sub"}
    positions = downstream(program.all("iota"), lambda x: x.operation in counting)
    causal = [x for x in comparisons if all(y in positions for y in x.inputs)]
    masked = downstream(causal, lambda x: x.operation in {*SCALINGS, *SPREADING, "and"})
    ends = (x for x in masked if x.operation in ("mul", "select_n"))
    return [x for x in upstream(ends, lambda x: x.operation in SCALINGS) if x.operation == DENSE]
