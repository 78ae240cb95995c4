"""The primitive for ragged products, `a @ b.T` group by group, with or without a recipe.

Along rows, `a` is [tokens, K] and `b` is [groups, N, K]. Along depth, which is the weight gradient,
they are [M, tokens] and [N, tokens], and the result is [groups, M, N]. The transposes of either
form are of these two forms again. Derivatives under a recipe are in `_training.py`.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from mircuda_jax._core.groups import Groups, is_along_rows, ragged_shape
from mircuda_jax._core.operands import Operand
from mircuda_jax._cuda import ragged as _ragged_cuda
from mircuda_jax._cuda.in_place import flips_of
from mircuda_jax._cuda.problems import NoKernel
from mircuda_jax._jax.avals import (
    Aval,
    cotangent_type,
    reshaped,
    shapes_of,
    spec_entries,
    typed_sharding,
    with_auto_axes,
    with_axis,
)
from mircuda_jax._jax.equations import run_eagerly_through_jit, treat_as_dot_in_remat
from mircuda_jax._jax.lowering import is_partitioned, lower_first
from mircuda_jax._jax.transforms import (
    added,
    first_mapped,
    is_live,
    mapped_in_front,
    mapped_size,
    one_at_a_time,
    zero_tangent,
)
from mircuda_jax._options import Options
from mircuda_jax._primitives.lowering import Request, choose_or_report, lower_by_platform
from mircuda_jax._primitives.scaled_dot import quantized_early
from mircuda_jax._recipes import Recipe
from mircuda_jax._sharding import ragged_shards as _ragged_shards
from mircuda_jax._sharding.partitioning import Partitioned, lower_partitioned
from mircuda_jax._sharding.shard import Shard
from mircuda_jax._xla import ragged as _ragged_reference

ragged_dot_p = core.Primitive("mircuda_ragged_dot")


def ragged_product(
    a: Operand,
    b: Operand,
    groups: Groups,
    dtype: Any,
    options: Options,
    recipe: Recipe | None = None,
    precision: Any = None,
    sharding: jax.NamedSharding | None = None,
) -> jax.Array:
    """With a `recipe`, both operands are quantized or pending; without one, neither is.

    `sharding` is the result's, on a mesh with Explicit axes.
    """
    leaves, tree = jax.tree.flatten((a, b, groups))
    return ragged_dot_p.bind(
        *leaves,
        tree=tree,
        dtype=np.dtype(dtype),
        options=options,
        recipe=recipe,
        precision=precision,
        sharding=sharding,
    )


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
    avals: Sequence[Aval],
    *,
    tree: Any,
    dtype: np.dtype,
    options: Options,
    recipe: Recipe | None,
    precision: Any,
    **_: Any,
) -> RaggedRequest:
    """What an equation of this primitive asks for."""
    a, b, groups = tree.unflatten(avals)
    return RaggedRequest(a, b, dtype, precision, options, groups=groups)


def _result_type(*avals: Any, tree: Any, dtype: np.dtype, sharding: Any, **_: Any) -> Any:
    return reshaped(avals[0], ragged_shape(*tree.unflatten(avals)), dtype, sharding)


def _laid(tree: Any, flips: Sequence[bool], *arrays: jax.Array) -> tuple[Operand, Operand, Groups]:
    a, b, groups = tree.unflatten(arrays)
    return a.laid(a.k_major != flips[0]), b.laid(b.k_major != flips[1]), groups


def _through_xla(asked: RaggedRequest, on_cuda: bool, *operands: Any) -> jax.Array:
    widened_precision = lax.Precision.DEFAULT if on_cuda else lax.Precision.HIGHEST
    precision = widened_precision if asked.a.format else asked.precision
    dense = functools.partial(_ragged_reference.xla_dot, precision=precision)
    a, b, groups = operands
    return _ragged_reference.product(a, b, groups, asked.dtype, dense)


def _on_kernels(asked: RaggedRequest, a: Operand, b: Operand, groups: Groups) -> jax.Array:
    choice = dataclasses.replace(asked, a=a, b=b, groups=groups).choose()
    return _ragged_cuda.product(a, b, groups, asked.dtype, choice, asked.options)


def _lower(context: mlir.LoweringRuleContext, *values: Any, tree: Any, **parameters: Any) -> Any:
    laid = functools.partial(_laid, tree, flips_of(tree.unflatten(values)[:2]))
    avals, laid_tree = jax.tree.flatten(jax.eval_shape(laid, *shapes_of(context.avals_in)))
    asked = request(avals, tree=laid_tree, **parameters)
    has_kernel = choose_or_report(context, asked) is not None
    if has_kernel and is_partitioned(context):
        return _lower_partitioned(context, values, tree, asked)

    def on_cuda(*arrays: jax.Array) -> jax.Array:
        if has_kernel:
            return _on_kernels(asked, *laid(*arrays))
        return _through_xla(asked, True, *laid(*arrays))

    def elsewhere(*arrays: jax.Array) -> jax.Array:
        return _through_xla(asked, False, *laid(*arrays))

    return lower_by_platform(context, values, on_cuda, elsewhere)


def _lower_partitioned(
    context: mlir.LoweringRuleContext, values: Sequence[Any], tree: Any, asked: RaggedRequest
) -> Any:
    def early(*arrays: jax.Array) -> tuple[Operand, Operand, Groups]:
        a, b, groups = tree.unflatten(arrays)
        return a, quantized_early(b, asked.options) if is_along_rows(b) else b, groups

    context, values, operands = lower_first(context, values, early)
    structure: Any = jax.tree.structure(operands)
    flips = flips_of(structure.unflatten(values)[:2])

    def per_device(shard: Shard, *arrays: jax.Array) -> jax.Array:
        own = _ragged_shards.on_device(shard, *_laid(structure, flips, *arrays), asked.options)
        y = _on_kernels(asked, *own) if shard.on_cuda else _through_xla(asked, False, *own)
        return shard.sum(y)

    key = structure, asked.precision, asked.options, asked.options.target()
    operation = Partitioned(_ragged_shards.rule(*operands), per_device, key)
    return lower_partitioned(context, values, operation)


def plain_jvp(leaves: Any, tangents: Any, **parameters: Any) -> Any:
    """The derivative with no recipe, where the first two leaves are the operands."""
    a, b, *groups = leaves
    pairs = (tangents[0], b), (a, tangents[1])
    parts = [
        ragged_dot_p.bind(*pair, *groups, **parameters)
        for pair, tangent in zip(pairs, tangents, strict=False)
        if is_live(tangent)
    ]
    y = ragged_dot_p.bind(*leaves, **parameters)
    return y, added(parts) if parts else zero_tangent(y)


def plain_transpose(
    cotangent: Any, *leaves: Any, tree: Any, dtype: np.dtype, **parameters: Any
) -> Any:
    gradients: list[Any] = [None] * len(leaves)
    if not is_live(cotangent):
        return gradients
    a, b, groups = tree.unflatten(leaves)
    is_of_b = ad.is_undefined_primal(b.values)
    linear, other = (b, a) if is_of_b else (a, b)
    # The gradient is `g @ other`, where g's rows are the linear operand's.
    pair = Operand(cotangent, k_major=not is_of_b), other.T
    is_flipped = not linear.k_major
    if not pair[1].batch and (pair[0].batch or is_flipped):
        pair, is_flipped = pair[::-1], not is_flipped  # a stack comes second; see `is_along_rows`
    like = cotangent_type(linear.values)
    parameters["sharding"] = typed_sharding(like, is_flipped)
    gradient = ragged_product(*pair, groups, like.dtype, **parameters)
    gradients[is_of_b] = gradient.mT if is_flipped else gradient
    return gradients


def _batch(leaves: Any, axes: Any, *, sharding: Any, **parameters: Any) -> Any:
    if sharding is None:
        return _batch_untyped(leaves, axes, sharding=None, **parameters)

    def in_front(*leaves: jax.Array) -> jax.Array:
        y, axis = _batch_untyped(leaves, axes, sharding=None, **parameters)
        return jnp.moveaxis(y, axis, 0)

    leaf, axis = first_mapped(leaves, axes)
    mapped = jax.typeof(leaf)
    spec = with_axis(sharding, 0, spec_entries(mapped)[axis]).spec
    return with_auto_axes(in_front, mapped, spec)(*leaves), 0


def _batch_untyped(leaves: Any, axes: Any, *, tree: Any, **parameters: Any) -> Any:
    a, b, groups = tree.unflatten(leaves)
    count = len(jax.tree.leaves(a))
    only_tokens = None not in axes[:count] and all(axis is None for axis in axes[count:])
    if not (only_tokens and is_along_rows(b) and (a.format is None or a.format.rows == 1)):
        bind = functools.partial(ragged_dot_p.bind, tree=tree, **parameters)
        return one_at_a_time(bind, leaves, axes), 0

    # More tokens for the same groups are more rows: one product, and one weight gradient.
    a = mapped_in_front(a, axes[:count], mapped_size(leaves, axes)).laid(True).scales_laid(True)
    taller = jax.tree.map(lambda x: lax.collapse(x.swapaxes(0, 1), 0, 2), a)
    y = ragged_product(taller, b, groups.repeated(*a.batch), **parameters)
    return y.reshape(a.rows, *a.batch, b.rows), 1


ragged_dot_p.def_abstract_eval(_result_type)
run_eagerly_through_jit(ragged_dot_p)
treat_as_dot_in_remat(ragged_dot_p, lambda _: {"dimension_numbers": (((1,), (1,)), ((), ()))})
batching.primitive_batchers[ragged_dot_p] = _batch
mlir.register_lowering(ragged_dot_p, _lower, cacheable=False)
