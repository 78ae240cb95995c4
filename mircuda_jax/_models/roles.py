"""What each product of a program is for, read from the flow of its data.

That is: which operand is a weight, and whether the product is attention, a router or a head.
"""

import enum
import itertools
import math
import re
from collections.abc import Hashable, Sequence

from mircuda_jax._jax.equations import DENSE, RAGGED
from mircuda_jax._models.flow import VIEWS, Found, Program, Value, downstream, upstream
from mircuda_jax._models.patterns import SCALINGS, SPREADING, Patterns, activates

NARROWEST = 128  # of the weights that a recipe pays for
VOCABULARY = 32000  # a last layer with so many outputs is taken for a language model's head

_STORED = ("input", "scan", "slice", "dynamic_slice")
# Names of arguments, which settle only what the flow of data leaves open.
_WEIGHT_NAMES = {"w", "weight", "weights", "kernel", "params", "parameters"}


class Role(enum.Enum):
    ACTIVATION, UNKNOWN, WEIGHT = range(3)  # in order of how likely to be a weight


class Roles:
    """`given` has a role for each input of the program, or else the name or number of its tree."""

    def __init__(self, program: Program, given: Sequence[Hashable]) -> None:
        self._patterns = patterns = Patterns(program, given)
        inputs = dict(zip(program.inputs, given, strict=True))
        varying = downstream(x for x in inputs if inputs[x] is not Role.WEIGHT)
        layers = [x for x in program.equations if x in varying]
        derived = downstream(layers)
        gathers = program.all("gather")
        lookups = [x for x in gathers if x.inputs[1] in varying and x.inputs[0] not in derived]
        tables = [x.inputs[0] for x in lookups if x.inputs[1] not in derived]
        lookups = [x for x in lookups if x.inputs[1] in derived or not _is_decoded(x, inputs)]
        rows = [x for x in program.all("dynamic_slice") if x.aval.shape[:-1] == (1,)]
        tables += [x.inputs[0] for x in rows if x.inputs[1] in varying and x not in derived]

        data = [x for x in inputs if inputs[x] is Role.ACTIVATION]
        activated = downstream([*data, *filter(activates, derived)])
        sure = activated | downstream([*lookups, *(x for x in patterns.selections if x in varying)])
        self._activations = sure | downstream(x for x in layers if not _may_be_adapter(x))

        doubted, unknown = self._without_weights(program, inputs, activated, sure)
        holds_data = lookups or any(x.aval.ndim for x in doubted)  # or else a tree holds both kinds
        self._varying = downstream(doubted if holds_data else unknown) | sure
        self._unmixed = upstream(program.outputs, lambda x: not self._is_residual_sum(x))
        self._find_embeddings([x for x in tables if x.aval.ndim > 1])
        self._outside_models = self._find_outside_models(inputs, layers, tables)
        named = [x for x in inputs if str(inputs[x]).lower() in _WEIGHT_NAMES]
        self._named_weights = downstream(named, _is_no_product)

    def _find_embeddings(self, tables: list[Value]) -> None:
        one_hot = [x.product for x in self._patterns.selections]
        self._vocabularies = {x.aval.shape[0] for x in tables} | {p.k for p in one_hot}
        self._widths = {x.aval.shape[-1] for x in tables if x not in self._varying}
        self._widths |= {p.n for p in one_hot}

    def _find_outside_models(
        self, inputs: dict[Value, Hashable], layers: list[Value], tables: list[Value]
    ) -> Found:
        """What comes from a tree that feeds no first layer, as a cache or candidates do."""
        first = [p for p in layers if self._activations.keys().isdisjoint(p.inputs)]
        models = {Role.WEIGHT, *(inputs[x] for x in upstream([*first, *tables]) if x in inputs)}
        return downstream(x for x in inputs if inputs[x] not in models)

    def _without_weights(
        self, program: Program, inputs: dict[Value, Hashable], activated: Found, sure: Found
    ) -> tuple[list[Value], list[Value]]:
        """The inputs that may be data: if a weight's whole tree is weights, and if it is not.

        What a sure activation is multiplied by is a weight. A mere lookup proves that only from the
        left, since `x @ codebook[codes]` is a layer too.
        """
        products = [p for p in program.all(DENSE, RAGGED) if "transpose(" not in p.site.names]
        others = self._patterns.attention | self._patterns.selections
        pairs = [p.inputs[:2] for p in products if p not in others]
        left = [x for x, y in pairs if y in activated and x not in self._activations]
        right = [y for x, y in pairs if x in sure and y not in self._activations]
        # Tokens meet activations too, as in `h @ x.T`, but they also enter a first layer.
        first = [p for p in products if self._activations.keys() & {p, *p.inputs[:2]} == {p}]
        weights = upstream([*left, *right]).keys() - upstream(first)
        tokens = upstream(p.inputs[0] for p in first if not left)  # where no weight comes first
        unknown = [x for x in inputs if inputs[x] is not Role.WEIGHT and x not in weights]
        trees = {inputs[x] for x in inputs if x in weights and not isinstance(inputs[x], Role)}
        return [x for x in unknown if inputs[x] not in trees or x in tokens], unknown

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
        for x in downstream([product], _is_no_product):
            is_layer = x.operation == DENSE and Role.WEIGHT in map(self.of, x.inputs)
            if is_layer and [p.m, p.n].count(x.product.k) == 1:  # it sums over features
                return int(p.n == x.product.k)
            if x.operation == "transpose" and x.inputs[0].aval.shape == product.aval.shape:
                if "vmap(" not in product.site.names and any(y.multiplies for y in x.readers):
                    continue  # as in `q @ k.T`
                # Programs keep their tokens in front.
                return int(x.parameters["permutation"][len(p.batch)] < len(p.batch) + left)
        left, right = (x in self._named_weights for x in product.inputs)
        if left != right:
            return int(right)
        return 0 if _has_bias_along_rows(product) else 1

    def is_of_ensemble(self, product: Value) -> bool:
        """Whether a batched product is a layer that `vmap` maps over the weights of models."""
        weight = product.inputs[self.weight_side(product)]
        is_layer = self.of(weight) is Role.WEIGHT and product not in self._patterns.attention
        is_mapped = "vmap(" in product.site.names and not _spells_batch_axis(product.site.scope)
        return is_layer and is_mapped and weight not in self._outside_models

    def may_have_weight(self, product: Value) -> bool:
        """Whether one operand is a weight, or could be for all that the flow of data says."""
        roles = [self.of(x) for x in product.inputs]
        if Role.WEIGHT in roles:
            return roles.count(Role.WEIGHT) == 1
        unknown = [x for x in product.inputs if self.of(x) is Role.UNKNOWN]
        if product.product.batch:  # that is usually attention, unless an operand is as it is stored
            unknown = [x for x in unknown if x.origin()[-1].operation in _STORED]
        return bool(unknown) and product not in self._patterns.attention

    def why_no_layer(self, product: Value, n: int, is_whole: bool) -> str | None:
        """Why a dense product, whose weight would have `n` outputs, is no ordinary layer.

        The program `is_whole` unless it is a derivative rule, whose results may go anywhere.
        """
        if all(self.of(x) is Role.WEIGHT for x in product.inputs):
            return "both operands are weights"
        if product in self._patterns.selections:
            return "an operand is a mask, which picks rows as an embedding or a dispatch does"
        if product in self._patterns.scores and Role.UNKNOWN in map(self.of, product.inputs):
            return "its result goes into a softmax, as attention's scores or a router's do"
        if not self.may_have_weight(product):
            return "neither operand is a weight, as in attention"
        if product in self._patterns.ranked:
            return "its result is ranked, as a router's or a vocabulary head's is"
        if product in self._patterns.scores:
            return "its result goes into a softmax, as a router's or a vocabulary head's does"
        if is_whole and is_wide(n) and self._is_head(product, n):
            return "it is a vocabulary head"
        return None

    def is_router_or_head(self, product: Value, n: int) -> bool:
        """For a product of ours, whose operands say less than those of JAX's."""
        patterns = self._patterns
        if product in patterns.ranked or product in patterns.scores:
            return True
        is_like_head = product in patterns.labelled or n >= VOCABULARY or n in self._vocabularies
        return is_like_head and product not in patterns.not_last

    def _is_head(self, product: Value, n: int) -> bool:
        if product in self._patterns.not_last:
            return False
        side, k = self.weight_side(product), product.product.k
        whole = _whole_size(n, product.inputs[side], product.inputs[1 - side])
        if product in self._patterns.labelled or whole >= VOCABULARY:
            return True
        # It has an embedding's rows, perhaps padded, or it leaves the embedding's width.
        sizes = filter(is_wide, self._vocabularies)
        has_rows = any(rows <= size <= 1.125 * rows for rows in sizes for size in (n, whole))
        return product in self._unmixed and (has_rows or (k in self._widths and k != whole))


def is_wide(size: object) -> bool:
    return isinstance(size, int) and size >= NARROWEST


def _spells_batch_axis(scope: str) -> bool:
    """Whether a scope ends in the subscripts of an `einsum` that has a batch axis of its own."""
    subscripts = re.search(r"([\w.]*),([\w.]*)->([\w.]*)\)*$", scope.replace(" ", ""))
    return bool(subscripts and set.intersection(*map(set, subscripts.groups())) - {"."})


def _is_no_product(value: Value) -> bool:
    return not value.multiplies


def _has_bias_along_rows(product: Value) -> bool:
    """Whether a vector is added that has an entry for each row, as in `w @ x + b[:, None]`."""
    terms = (x for y in product.readers if y.operation == "add" for x in y.inputs)
    column = (product.product.m, 1)
    return any(getattr(y.aval, "shape", None) == column for x in terms for y in x.origin(SPREADING))


def _is_decoded(lookup: Value, trees: dict[Value, Hashable]) -> bool:
    """Whether the indices came with the table, as the codes of a model's own quantization do."""
    table, indices = ({trees[x] for x in upstream([y]) if x in trees} for y in lookup.inputs)
    return indices <= table


def _may_be_adapter(product: Value) -> bool:
    """Whether this may be LoRA's `a @ b`: it is narrow, or updates a matrix with no other use."""
    if product.operation != DENSE or not is_wide(product.product.k):
        return product.operation == DENSE
    scaled = downstream([product], lambda x: x.operation in SCALINGS)
    sums = [x for x in scaled if x.operation == "add" and x.aval.ndim == 2]
    terms = [y.origin()[-1] for x in sums for y in x.inputs if y.aval.ndim == 2]
    return any(x.operation in _STORED and len(x.readers) == 1 for x in terms)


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
