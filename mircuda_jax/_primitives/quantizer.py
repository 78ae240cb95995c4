"""The primitive that quantizes an operand, in one or both orientations and with any groups.

Its derivative is zero. Training is straight-through because a product passes derivatives on to
the `source` of each copy; see `product/derivatives.py`.
"""

import functools
from itertools import repeat
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from mircuda_jax._core.quantization import Copies, Quantization
from mircuda_jax._cuda.quantizer import quantize_on_cuda
from mircuda_jax._jax.avals import reshaped
from mircuda_jax._jax.equations import on_dead_results, through_jit
from mircuda_jax._jax.lowering import is_partitioned
from mircuda_jax._jax.producers import is_transpose
from mircuda_jax._jax.transforms import one_at_a_time, zero_tangent
from mircuda_jax._options import Options
from mircuda_jax._primitives.platforms import lower_by_platform
from mircuda_jax._sharding.cut_blocks import Factors, quantize_shard
from mircuda_jax._sharding.partitioning import (
    Partitioned,
    follow_types,
    lower_partitioned,
    obstacle_in,
)
from mircuda_jax._sharding.rules import quantization_rule
from mircuda_jax._sharding.shard import Shard
from mircuda_jax._xla.quantizer import quantize_in_xla

# The leaves of a `Quantization` whose operand is K-major -> each copy's values and scales.
quantize_p = core.Primitive("mircuda_quantize")
quantize_p.multiple_results = True


def quantize(request: Quantization, options: Options) -> Copies:
    if request.groups is None and not request.operand.k_major:
        return quantize(request.T, options)[::-1]
    request = request.replace(operand=request.operand.laid(True).replace(format=None))
    leaves, tree = jax.tree.flatten(request)
    return request.copies_from(quantize_p.bind(*leaves, tree=tree, options=options))


def _types(*avals: Any, tree: Any, options: Options) -> Any:
    request, x = tree.unflatten(avals), avals[0]
    follows = x.size and request.groups is None
    shardings = follow_types(quantization_rule(request), x) if follows else repeat(None)
    pairs = zip(jax.tree.leaves(request.copy_types()), shardings, strict=False)
    return [reshaped(x, y.shape, y.dtype, sharding) for y, sharding in pairs]


def _as_in_memory(tree: Any, is_flipped: bool, arrays: Any) -> Quantization:
    request = tree.unflatten(arrays)
    return request.replace(operand=request.operand.laid(not is_flipped).merged())


def _run(on_cuda: bool, tree: Any, is_flipped: bool, options: Options | None, *arrays: Any) -> Any:
    """With no `options`, XLA does it on any platform."""
    request = _as_in_memory(tree, is_flipped, arrays)
    return quantize_on_cuda(request, options) if on_cuda and options else quantize_in_xla(request)


def _lower(context: mlir.LoweringRuleContext, *values: Any, tree: Any, options: Options) -> Any:
    whole = tree.unflatten(context.avals_in)
    is_flipped = is_transpose(values[0], whole.operand.ranks(True))
    if not is_partitioned(context):
        return lower_by_platform(context, values, _run, tree, is_flipped, options)
    if obstacle_in(context) or not whole.operand.values.size:
        return lower_by_platform(context, values, _run, tree, is_flipped, None)

    def per_device(shard: Shard, *arrays: jax.Array) -> list[jax.Array]:
        request = _as_in_memory(tree, is_flipped, arrays)
        copies = quantize_shard(shard, request, Factors.of(whole.operand), options)
        pairs = enumerate(zip(jax.tree.leaves(copies), context.avals_out, strict=True))
        return [y.reshape(shard.part_of(like.shape, i)) for i, (y, like) in pairs]

    operation = Partitioned(quantization_rule(whole), per_device, (tree, options, options.target()))
    return lower_partitioned(context, values, operation)


def _jvp(primals: Any, _: Any, **parameters: Any) -> Any:
    results = quantize_p.bind(*primals, **parameters)
    return results, list(map(zero_tangent, results))


def _batch(leaves: Any, axes: Any, **parameters: Any) -> Any:
    bind = functools.partial(quantize_p.bind, **parameters)
    if parameters["tree"].unflatten(leaves).groups is None:
        results = bind(jnp.moveaxis(leaves[0], axes[0], 0))
    else:
        results = one_at_a_time(bind, leaves, axes)
    return results, [0] * len(results)


def _drop_unused_copy(used: list[bool], equation: core.JaxprEqn) -> core.JaxprEqn:
    """Under `jax.checkpoint` each pass needs only one of the two copies."""
    if len(used) == 2 or (any(used[:2]) and any(used[2:])):
        return equation
    unused, kept = ("transposed", slice(2)) if any(used[:2]) else ("straight", slice(2, 4))
    request = equation.params["tree"].unflatten(equation.invars).replace(**{unused: None})
    parameters = {**equation.params, "tree": jax.tree.structure(request)}
    return equation.replace(params=parameters, outvars=equation.outvars[kept])


quantize_p.def_abstract_eval(_types)
quantize_p.def_impl(through_jit(quantize_p))
ad.primitive_jvps[quantize_p] = _jvp
batching.primitive_batchers[quantize_p] = _batch
on_dead_results(quantize_p, _drop_unused_copy)
mlir.register_lowering(quantize_p, _lower, cacheable=False)
