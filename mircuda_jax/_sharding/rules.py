"""How the axes of a product or a quantization may be split, and what a device then has to do."""

from mircuda_jax._core.product import Inputs
from mircuda_jax._core.quantization import Quantization
from mircuda_jax._core.tail import Tail
from mircuda_jax._options import Options
from mircuda_jax._sharding import ragged_shards, tails
from mircuda_jax._sharding.cut_blocks import Factors, with_whole_blocks
from mircuda_jax._sharding.shard import Shard
from mircuda_jax._sharding.splits import Rule, plain_axes, unsplit_axes


def _factors(inputs: Inputs) -> list[Factors]:
    return [Factors.of(inputs.tokens, "m"), *(Factors.of(x, "n") for x in inputs.weights)]


def product_rule(inputs: Inputs, tail: Tail | None) -> Rule:
    if inputs.groups is not None:
        return ragged_shards.rule(inputs)
    factors = of_a, of_b, *_ = _factors(inputs)
    pairs = zip(factors, inputs.operands, strict=True)
    operands = [axes for names, x in pairs for axes in names.axes(x)]
    result, count = plain_axes(*(of_a.batch or of_b.batch), *of_a.rows, *of_b.rows), len(operands)
    names = tails.factors_of(inputs.domain)
    operands += tails.input_axes(tail, names, inputs.extras) if tail else ()
    results = tails.result_axes(tail, inputs.domain, names) if tail else (result,)
    late = tuple(range(count, len(operands)))
    return Rule(tuple(operands), results, of_a.depth, late, work=len(inputs.weights))


def on_device(shard: Shard, matrices: Inputs, whole: Inputs, options: Options) -> Inputs:
    """This device's merged operands, which the kernels can take as if there were no others."""
    if matrices.groups is not None:
        return ragged_shards.on_device(shard, matrices, options)
    operands = with_whole_blocks(shard, matrices.operands, _factors(whole), options)
    return matrices.with_operands(operands)


def quantization_rule(request: Quantization) -> Rule:
    copies = request.copy_types()
    if request.groups is not None:
        # Only where the mesh was not known while tracing. Every device quantizes all the tokens.
        return Rule(unsplit_axes(request), unsplit_axes(copies))
    factors = Factors.of(request.operand)
    pairs = zip((factors, factors.T), copies, strict=True)
    results = tuple(axes for names, copy in pairs if copy for axes in names.axes(copy))
    # Reading and writing a value takes about as long as this many multiplications.
    return Rule(tuple(factors.axes(request.operand)), results, work=400)
