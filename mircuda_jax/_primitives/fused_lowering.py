"""Lowers a fused layer to one kernel, or to its products and XLA's own operations."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from mircuda_jax._core import steps as _steps
from mircuda_jax._core.operands import Operand
from mircuda_jax._cuda import fused as _fused_cuda
from mircuda_jax._cuda.in_place import append_stacks, find_stack, flips_of, use_stacks
from mircuda_jax._cuda.problems import TYPES, Choice, NoKernel, choose_fused
from mircuda_jax._jax.avals import Aval, shapes_of
from mircuda_jax._jax.lowering import device_count, is_partitioned, lower_first, lowering_platforms
from mircuda_jax._planning.plans import Fusion
from mircuda_jax._primitives import lowering as _lowering
from mircuda_jax._primitives import plain_dot as _plain_dot
from mircuda_jax._primitives import scaled_dot as _scaled_dot
from mircuda_jax._primitives.bare_products import Parameters, as_equation, product_type
from mircuda_jax._primitives.fused_dot import Layer, Tail, finish, fused_dot_p, unfused
from mircuda_jax._primitives.lowering import Request
from mircuda_jax._sharding.cut_blocks import with_whole_blocks
from mircuda_jax._sharding.partitioning import Partitioned, lower_partitioned
from mircuda_jax._sharding.shard import Shard
from mircuda_jax._sharding.splits import Rule


@dataclasses.dataclass(frozen=True, kw_only=True)
class FusedRequest(Request):
    """A layer's first product, and what follows it. `dtype` is still the product's."""

    fusion: Fusion
    result: np.dtype

    def choose(self, obstacle: str | None = None) -> Choice:
        """The problem has no `fusion` if XLA must apply the tail."""
        return choose_fused(super().choose(obstacle), self.fusion, self.result, self.options)


def _merged_operands(layer: Layer, flips: Sequence[bool]) -> tuple[Operand, ...]:
    """The tokens and each weight, as matrices that lie as they do in memory."""
    leaves, tree = jax.tree.flatten((layer.tokens, *layer.weights))
    return _scaled_dot.to_operands(tree, flips, *leaves)


def request(
    avals: Sequence[Aval],
    flips: Sequence[bool] | None = None,
    *,
    tree: Any,
    product: Parameters,
    tail: Tail,
    keeps: bool,
) -> FusedRequest:
    """What an equation of the primitive asks for."""
    layer = tree.unflatten(avals)
    first = layer.tokens, layer.weights[0], product
    primitive, pair, parameters = as_equation(*first)
    if primitive is _scaled_dot.scaled_dot_p:
        bare = _scaled_dot.request(pair, **parameters)
    else:
        bare = _plain_dot.request(pair, product_type(*first), **parameters)
    if flips is not None:
        a, b, *_ = _operand_shapes(avals, tree, flips)
        bare = dataclasses.replace(bare, a=a, b=b)
    bias, residual = (None if x is None else TYPES[x.dtype] for x in (layer.bias, layer.residual))
    steps, instructions = _steps.as_text(tail.steps), _steps.instructions(tail.steps)
    fusion = Fusion(steps, instructions, len(layer.weights) == 2, bias, residual, keeps)
    return FusedRequest(**vars(bare), fusion=fusion, result=tail.dtype)


def _operand_shapes(avals: Sequence[Aval], tree: Any, flips: Sequence[bool]) -> Any:
    layer = tree.unflatten(shapes_of(avals))
    return jax.eval_shape(functools.partial(_merged_operands, flips=flips), layer)


def _lower(context: mlir.LoweringRuleContext, *values: Any, **parameters: Any) -> Any:
    layer = parameters["tree"].unflatten(values)
    flips = flips_of([layer.tokens, *layer.weights])
    asked, choice = request(context.avals_in, flips, **parameters), None
    is_split = is_partitioned(context)
    if not asked.is_empty and (is_split or "cuda" in lowering_platforms(context)):
        with contextlib.suppress(NoKernel):  # the products report it themselves
            choice = asked.choose(_lowering.partitioning_obstacle(context))
    if choice is None or choice.problem.fusion is None:
        return mlir.lower_fun(functools.partial(unfused, **parameters))(context, *values)
    if is_split:
        return _lower_partitioned(context, values, asked, parameters["tree"], parameters["tail"])
    return _lower_on_one_device(context, values, flips, asked, choice, parameters)


def _lower_partitioned(
    context: mlir.LoweringRuleContext,
    values: Sequence[Any],
    asked: FusedRequest,
    tree: Any,
    tail: Tail,
) -> Any:
    """A device that has only part of K runs bare products, and the tail comes after their sum."""
    options, devices = asked.options, device_count(context)

    def early(*arrays: jax.Array) -> Layer:
        layer = tree.unflatten(arrays)
        weights = tuple(_scaled_dot.quantized_early(w, options) for w in layer.weights)
        tokens = _scaled_dot.quantized_early(layer.tokens, options, devices)
        return layer._replace(tokens=tokens, weights=weights)

    context, values, types = lower_first(context, values, early)
    structure: Any = jax.tree.structure(types)
    whole = structure.unflatten(values)
    flips = flips_of([whole.tokens, *whole.weights])
    factors = _scaled_dot.factors_of([types.tokens, *types.weights])

    def per_device(shard: Shard, *arrays: jax.Array) -> list[jax.Array]:
        layer, shape = structure.unflatten(arrays), shard.result_shape()
        tokens, *weights = _merged_operands(layer, flips)
        if tokens.format is not None:
            tokens, *weights = with_whole_blocks(shard, [tokens, *weights], factors, options)
        choice = dataclasses.replace(asked, a=tokens, b=weights[0]).choose()
        if shard.on_cuda and choice.problem.fusion and not shard.is_partial:
            ys = _fused_cuda.layer(tokens, weights, layer.bias, layer.residual, choice, options)
            pairs = zip(ys, shapes_of(context.avals_out), strict=True)
            return [y.reshape(shape).astype(like.dtype) for y, like in pairs]
        terms = [_lowering.device_product(asked, tokens, w, shard.on_cuda) for w in weights]
        products = [shard.sum(y.reshape(shape)) for y in terms]
        return [finish(products, layer, tail), *products * asked.fusion.keeps_products]

    key = structure, asked.fusion, asked.dtype, asked.precision, options, options.target()
    rule = _rule(types, len(context.avals_out))
    return lower_partitioned(context, values, Partitioned(rule, per_device, key))


def _rule(layer: Layer, results: int) -> Rule:
    bare = _scaled_dot.rule([layer.tokens, *layer.weights])
    (result,) = bare.results
    addends = (result[-1:],) * (layer.bias is not None) + (result,) * (layer.residual is not None)
    operands = bare.operands + addends
    late = tuple(range(len(bare.operands), len(operands)))
    return Rule(operands, (result,) * results, bare.summed, late, work=len(layer.weights))


def _lower_on_one_device(
    context: mlir.LoweringRuleContext,
    values: Sequence[Any],
    flips: Sequence[bool],
    asked: Request,
    choice: Choice,
    parameters: dict[str, Any],
) -> Any:
    tree, count = parameters["tree"], len(values)
    _, *shapes = _operand_shapes(context.avals_in, tree, flips)
    given, types = tree.unflatten(values).weights, tree.unflatten(context.avals_in).weights
    stacks = [
        find_stack(shape, jax.tree.leaves(weight), jax.tree.leaves(avals)[-1], choice)
        for shape, weight, avals in zip(shapes, given, types, strict=True)
    ]
    context, values = append_stacks(context, values, stacks)

    def on_cuda(*arrays: jax.Array) -> list[jax.Array]:
        layer = tree.unflatten(arrays[:count])
        tokens, *weights = _merged_operands(layer, flips)
        weights, indices = use_stacks(weights, stacks, arrays[count:])
        results = _fused_cuda.layer(
            tokens, weights, layer.bias, layer.residual, choice, asked.options, indices
        )
        pairs = zip(results, context.avals_out, strict=True)
        return [y.reshape(aval.shape).astype(aval.dtype) for y, aval in pairs]

    def elsewhere(*arrays: jax.Array) -> list[jax.Array]:
        return unfused(*arrays[:count], **parameters)

    return _lowering.lower_by_platform(context, values, on_cuda, elsewhere)


# Not cached, because the rule looks at the operations that made its operands.
mlir.register_lowering(fused_dot_p, _lower, cacheable=False)
