"""The primitive that quantizes a ragged product's tokens, each group by itself.

Its derivatives follow `_quantizer.py`. Only a ragged product with the same groups may read its
copies: on a GPU, whatever no group has is left unwritten.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from mircuda_jax._core.groups import Groups
from mircuda_jax._core.operands import Format, Operand
from mircuda_jax._cuda import ragged as _ragged_cuda
from mircuda_jax._jax.avals import reshaped, shapes_of
from mircuda_jax._jax.equations import on_dead_results, run_eagerly_through_jit
from mircuda_jax._jax.lowering import is_partitioned
from mircuda_jax._jax.transforms import added, is_live, one_at_a_time
from mircuda_jax._options import Options
from mircuda_jax._primitives import quantizer as _quantizer
from mircuda_jax._primitives.lowering import lower_by_platform, partitioning_obstacle
from mircuda_jax._sharding.partitioning import Partitioned, lower_partitioned
from mircuda_jax._sharding.shard import Shard
from mircuda_jax._sharding.splits import Axis, Rule
from mircuda_jax._xla import ragged as _ragged_reference

# x and the groups -> values and scales of x in `straight`, then of x.T, padded, in `transposed`.
quantize_groups_p = core.Primitive("mircuda_quantize_groups")
quantize_groups_p.multiple_results = True


def quantize_groups(
    tokens: Operand,
    groups: Groups,
    forward: Format | None,
    backward: Format | None,
    options: Options,
) -> tuple[Any, Any]:
    """K-major copies of the tokens in `forward` and their transpose in `backward`, or `None`."""
    if forward is None and backward is None:
        return None, None
    x = tokens.laid(True).values
    leaves, tree = jax.tree.flatten((x, groups))
    formats = {"straight": forward, "transposed": backward}
    arrays = quantize_groups_p.bind(*leaves, tree=tree, sealed=False, options=options, **formats)
    types = _ragged_reference.copy_types(x, groups, forward, backward)
    return jax.tree.unflatten(jax.tree.structure(types), arrays)


def _types(
    *avals: Any, tree: Any, straight: Format | None, transposed: Format | None, **_: Any
) -> Any:
    x, groups = tree.unflatten(avals)
    types = _ragged_reference.copy_types(x, groups, straight, transposed)
    return [reshaped(avals[0], x.shape, x.dtype) for x in jax.tree.leaves(types)]


def _lower(
    context: mlir.LoweringRuleContext,
    *values: Any,
    tree: Any,
    straight: Format | None,
    transposed: Format | None,
    sealed: bool,
    options: Options,
) -> Any:
    def run(quantize: Any, *arrays: jax.Array) -> list[Any]:
        copies = quantize(*tree.unflatten(arrays), straight, transposed)
        return [(q.values, _quantizer.seal(q.scales) if sealed else q.scales) for q in copies if q]

    elsewhere = functools.partial(run, _ragged_reference.quantize)
    on_cuda = functools.partial(run, functools.partial(_ragged_cuda.quantize, options=options))
    if not is_partitioned(context):
        return lower_by_platform(context, values, on_cuda, elsewhere)
    if partitioning_obstacle(context):
        return lower_by_platform(context, values, elsewhere, elsewhere)

    # Only where the mesh was not known while tracing. Every device then quantizes all the tokens.
    def per_device(shard: Shard, *arrays: jax.Array) -> list[Any]:
        return (on_cuda if shard.on_cuda else elsewhere)(*arrays)

    operands, results = (
        tuple((Axis(),) * x.ndim for x in shapes_of(avals))
        for avals in (context.avals_in, context.avals_out)
    )
    key = tree, straight, transposed, sealed, options, options.target()
    return lower_partitioned(context, values, Partitioned(Rule(operands, results), per_device, key))


def _jvp(primals: Any, tangents: Any, **parameters: Any) -> Any:
    tangent = ad.instantiate_zeros(tangents[0])
    return (
        quantize_groups_p.bind(*primals, **parameters),
        quantize_groups_p.bind(tangent, *primals[1:], **{**parameters, "sealed": True}),
    )


def _transpose(
    cotangents: Any,
    *leaves: Any,
    tree: Any,
    straight: Format | None,
    transposed: Format | None,
    **rest: Any,
) -> Any:
    x, groups = tree.unflatten(leaves)
    types = _ragged_reference.copy_types(x.aval, groups, straight, transposed)
    parts = []
    for copy in jax.tree.unflatten(jax.tree.structure(types), cotangents):
        if copy and is_live(copy.values):
            how = {"format": copy.format, "dtype": x.aval.dtype, "scales_k_major": False, **rest}
            part = _quantizer.dequantize_p.bind(copy.values, copy.scales, ranks=(1, 1), **how)
            in_a_group = groups.is_live()[:, None]
            parts.append(groups.unpad(part.T) if copy.is_padded else jnp.where(in_a_group, part, 0))
    return [added(parts) if parts else None, *[None] * (len(leaves) - 1)]


def _batch(leaves: Any, axes: Any, **parameters: Any) -> Any:
    results = one_at_a_time(functools.partial(quantize_groups_p.bind, **parameters), leaves, axes)
    return results, [0] * len(results)


quantize_groups_p.def_abstract_eval(_types)
run_eagerly_through_jit(quantize_groups_p)
ad.primitive_jvps[quantize_groups_p] = _jvp
ad.primitive_transposes[quantize_groups_p] = _transpose
batching.primitive_batchers[quantize_groups_p] = _batch
on_dead_results(quantize_groups_p, _quantizer.drop_unused_copy)
mlir.register_lowering(quantize_groups_p, _lower, cacheable=False)
