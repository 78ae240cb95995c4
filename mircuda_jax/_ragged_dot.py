"""The primitive for ragged products, `a @ b.T` group by group, with or without a recipe.

Along rows, `a` is [tokens, K] and `b` is [groups, N, K]. Along depth, which is the weight gradient,
they are [M, tokens] and [N, tokens], and the result is [groups, M, N]. The transposes of either
form are of these two forms again. Derivatives under a recipe are in `_training.py`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from mircuda_jax import _compat, _ragged_cuda, _ragged_reference
from mircuda_jax._groups import Groups, is_along_rows, ragged_shape
from mircuda_jax._lowering import Request, _report_fallback, is_transpose, lower_by_platform
from mircuda_jax._operands import Operand
from mircuda_jax._options import Options
from mircuda_jax._problems import NoKernel
from mircuda_jax._recipes import Recipe

ragged_dot_p = core.Primitive("mircuda_ragged_dot")


def ragged_product(
    a: Operand,
    b: Operand,
    groups: Groups,
    dtype: Any,
    options: Options,
    recipe: Recipe | None = None,
    precision: Any = None,
) -> jax.Array:
    """With a `recipe`, both operands are quantized or pending; without one, neither is."""
    leaves, tree = jax.tree.flatten((a, b, groups))
    parameters = {"options": options, "recipe": recipe, "precision": precision}
    return ragged_dot_p.bind(*leaves, tree=tree, dtype=np.dtype(dtype), **parameters)


@dataclasses.dataclass(frozen=True)
class RaggedRequest(Request):
    groups: Groups = dataclasses.field(kw_only=True)

    @property
    def is_empty(self) -> bool:
        return 0 in (self.a.rows, self.b.rows, self.groups.rows, self.a.depth, self.groups.count)

    def choose(self, obstacle: str | None = None) -> Any:
        if obstacle:
            raise NoKernel(obstacle)
        pair = self.a, self.b
        return _ragged_cuda.choose_ragged(
            *pair, self.groups, self.dtype, self.precision, self.options
        )


def request(
    avals: Sequence[_compat.Aval],
    *,
    tree: Any,
    dtype: np.dtype,
    options: Options,
    recipe: Recipe | None,
    precision: Any,
) -> RaggedRequest:
    """What an equation of this primitive asks for."""
    a, b, groups = tree.unflatten(avals)
    return RaggedRequest(a, b, dtype, precision, options, groups=groups)


def _result_type(*avals: Any, tree: Any, dtype: np.dtype, **_: Any) -> Any:
    return _compat.reshaped(avals[0], ragged_shape(*tree.unflatten(avals)), dtype)


def _lower(context: mlir.LoweringRuleContext, *values: Any, tree: Any, **parameters: Any) -> Any:
    flips = [is_transpose(operand.values) for operand in tree.unflatten(values)[:2]]

    def to_operands(*arrays: jax.Array) -> tuple[Operand, Operand, Groups]:
        a, b, groups = tree.unflatten(arrays)
        return a.laid(a.k_major != flips[0]), b.laid(b.k_major != flips[1]), groups

    shapes = _compat.shapes_of(context.avals_in)
    avals, laid_tree = jax.tree.flatten(jax.eval_shape(to_operands, *shapes))
    asked = request(avals, tree=laid_tree, **parameters)

    def through_xla(widened_precision: lax.Precision, *arrays: jax.Array) -> jax.Array:
        precision = widened_precision if asked.a.format else asked.precision

        dense = functools.partial(_ragged_reference.xla_dot, precision=precision)
        return _ragged_reference.product(*to_operands(*arrays), asked.dtype, dense)

    def on_kernels(choice: Any, *arrays: jax.Array) -> jax.Array:
        return _ragged_cuda.product(*to_operands(*arrays), asked.dtype, choice, asked.options)

    on_cuda = functools.partial(through_xla, lax.Precision.DEFAULT)
    if "cuda" in _compat.lowering_platforms(context) and not asked.is_empty:
        try:
            on_cuda = functools.partial(
                on_kernels,
                asked.choose("it is partitioned" if _compat.is_partitioned(context) else None),
            )
        except NoKernel as reason:
            _report_fallback(asked, reason)
    elsewhere = functools.partial(through_xla, lax.Precision.HIGHEST)
    return lower_by_platform(context, values, on_cuda, elsewhere)


def plain_jvp(leaves: Any, tangents: Any, **parameters: Any) -> Any:
    """The derivative with no recipe, where the first two leaves are the operands."""
    a, b, *groups = leaves
    pairs = (tangents[0], b), (a, tangents[1])
    parts = [
        ragged_dot_p.bind(*pair, *groups, **parameters)
        for pair, tangent in zip(pairs, tangents, strict=False)
        if type(tangent) is not ad.Zero
    ]
    y = ragged_dot_p.bind(*leaves, **parameters)
    return y, sum(parts[1:], parts[0]) if parts else ad.Zero(jax.typeof(y).to_tangent_aval())


def plain_transpose(
    cotangent: Any, *leaves: Any, tree: Any, dtype: np.dtype, **parameters: Any
) -> Any:
    gradients: list[Any] = [None] * len(leaves)
    if type(cotangent) is ad.Zero:
        return gradients
    a, b, groups = tree.unflatten(leaves)
    is_of_b = ad.is_undefined_primal(b.values)
    linear, other = (b, a) if is_of_b else (a, b)
    # The gradient is `g @ other`, where g's rows are the linear operand's.
    pair = Operand(cotangent, k_major=not is_of_b), other.T
    is_flipped = not linear.k_major
    if not pair[1].batch and (pair[0].batch or is_flipped):
        pair, is_flipped = pair[::-1], not is_flipped  # a stack comes second; see `is_along_rows`
    gradient = ragged_product(*pair, groups, linear.values.aval.dtype, **parameters)
    gradients[is_of_b] = gradient.mT if is_flipped else gradient
    return gradients


def one_at_a_time(bind: Callable[..., Any], leaves: Sequence[Any], axes: Sequence[Any]) -> Any:
    """Maps a primitive with a loop, in which operands that are not mapped stay as they are."""
    pairs = list(zip(leaves, axes, strict=True))

    def run(entries: Sequence[jax.Array]) -> Any:
        return bind(
            *(x if entry is None else entry for x, entry in zip(leaves, entries, strict=True))
        )

    return lax.map(run, [None if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs])


def _batch(leaves: Any, axes: Any, *, tree: Any, **parameters: Any) -> Any:
    a, b, groups = tree.unflatten(leaves)
    count = len(jax.tree.leaves(a))
    only_tokens = None not in axes[:count] and all(axis is None for axis in axes[count:])
    if not (only_tokens and is_along_rows(b) and (a.format is None or a.format.rows == 1)):
        bind = functools.partial(ragged_dot_p.bind, tree=tree, **parameters)
        return one_at_a_time(bind, leaves, axes), 0

    # More tokens for the same groups are more rows: one product, and one weight gradient.
    fronted = [jnp.moveaxis(x, axis, 0) for x, axis in zip(leaves[:count], axes, strict=False)]
    a = jax.tree.unflatten(jax.tree.structure(a), fronted).laid(True).scales_laid(True)
    taller = jax.tree.map(lambda x: lax.collapse(x.swapaxes(0, 1), 0, 2), a)
    y = ragged_product(taller, b, groups.repeated(*a.batch), **parameters)
    return y.reshape(a.rows, *a.batch, b.rows), 1


ragged_dot_p.def_abstract_eval(_result_type)
_compat.run_eagerly_through_jit(ragged_dot_p)
_compat.treat_as_dot_in_remat(
    ragged_dot_p, lambda _: {"dimension_numbers": (((1,), (1,)), ((), ()))}
)
batching.primitive_batchers[ragged_dot_p] = _batch
mlir.register_lowering(ragged_dot_p, _lower, cacheable=False)
