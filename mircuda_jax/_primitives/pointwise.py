"""The primitive for a tail with no product, and what a product's tail shares with it.

Only `fuse` makes it, after every transformation, so it has no derivatives and no rule for `vmap`.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from jax.extend import core
from jax.interpreters import mlir

from mircuda_jax._core.tail import Domain, Tail
from mircuda_jax._jax.avals import Aval, reshaped
from mircuda_jax._jax.equations import on_dead_results, through_jit
from mircuda_jax._options import Options
from mircuda_jax._primitives.platforms import lower_by_platform
from mircuda_jax._sharding.tails import result_shardings
from mircuda_jax._xla.tail import tail_in_xla

# An array for each of the tail's inputs -> `tail.result_types(domain)`.
pointwise_p = core.Primitive("mircuda_pointwise")
pointwise_p.multiple_results = True


def tail_types(tail: Tail, domain: Domain, matrix: Aval) -> list[Aval]:
    """The results' types, which follow the sharding of the tail's `matrix`."""
    pairs = zip(tail.result_types(domain), result_shardings(tail, domain, matrix), strict=True)
    return [reshaped(matrix, y.shape, y.dtype, sharding) for y, sharding in pairs]


def pruned(
    tail: Tail, domain: Domain, used: Sequence[bool], equation: core.JaxprEqn
) -> tuple[Tail, list[int], list[core.Var]]:
    """`Tail.pruned` for an equation whose results are `used`, and the results that remain."""
    owners = [i for i, output in enumerate(tail.outputs) for _ in domain.types_of(output)]
    live = set(itertools.compress(owners, used))
    results = [y for y, owner in zip(equation.outvars, owners, strict=True) if owner in live]
    return *tail.pruned([i in live for i in range(len(tail.outputs))]), results


def _types(*avals: Aval, tail: Tail, domain: Domain, options: Options) -> list[Aval]:
    tiles = (
        x for x, input in zip(avals, tail.inputs, strict=True) if input and input.kind == "tile"
    )
    tile = next(tiles, None)
    like = avals[0] if tile is None else tile
    matrix = reshaped(like, domain.shape, like.dtype, None if tile is None else tile.sharding)
    return tail_types(tail, domain, matrix)


def _run(on_cuda: bool, tail: Tail, domain: Domain, options: Options, *arrays: Any) -> Any:
    return tail_in_xla(tail, domain, (), arrays)


def _lower(
    context: mlir.LoweringRuleContext, *values: Any, tail: Tail, domain: Domain, options: Options
) -> Any:
    return lower_by_platform(context, values, _run, tail, domain, options)


def _drop_unused(used: list[bool], equation: core.JaxprEqn) -> core.JaxprEqn:
    parameters = equation.params
    tail, kept, results = pruned(parameters["tail"], parameters["domain"], used, equation)
    if not any(x and x.kind == "tile" for x in tail.inputs):  # the results' types follow a tile
        return equation
    operands = [equation.invars[i] for i in kept]
    return equation.replace(params={**parameters, "tail": tail}, invars=operands, outvars=results)


pointwise_p.def_abstract_eval(_types)
pointwise_p.def_impl(through_jit(pointwise_p))
on_dead_results(pointwise_p, _drop_unused)
mlir.register_lowering(pointwise_p, _lower, cacheable=False)
