"""How many microseconds a region takes an H100 as a pass over memory, in XLA or in our kernel.

These are rough. They only have to tell which way is faster, and XLA gets the benefit of the doubt.
"""

import math
from collections.abc import Iterable

from mircuda_jax._core import steps
from mircuda_jax._core.tail import Quantized, Sums
from mircuda_jax._fusion.graph import Node, Value
from mircuda_jax._fusion.reach import needs_array
from mircuda_jax._fusion.regions import Region

LAUNCH = 2.5
_PER_BYTE = 1 / 2.85e6
_PER_INSTRUCTION = 4e-8  # for one element
_INSTRUCTIONS_PER_COPY = 7


def moving(value: Value) -> float:
    """To read or write an array once."""
    return float(value.aval.size * value.aval.dtype.itemsize * _PER_BYTE)


def _copies(quantizer: Node) -> float:
    assert quantizer.request is not None
    count = bool(quantizer.request.straight) + bool(quantizer.request.transposed)
    return float(count * quantizer.inputs[0].aval.size * _PER_BYTE)


def by_themselves(nodes: Iterable[Node]) -> float:
    """For sums and quantizers whose operands lie in memory."""
    return sum(LAUNCH + moving(x.inputs[0]) + (_copies(x) if x.request else 0) for x in nodes)


def _reading(region: Region) -> float:
    size = math.prod(region.domain.shape)
    tiles = [x.value for x in region.sources if x.kind == "tile"]
    products = [x.outputs[0] for x in region.products]
    return sum(size * x.aval.dtype.itemsize * _PER_BYTE for x in (*tiles, *products))


def _new_stores(region: Region) -> list[Value]:
    return [x for x in region.stored if x.maker not in region.products]


def beside_the_kernel(region: Region, stored: set[Value]) -> float:
    """What any kernel of ours adds: XLA writes out the tiles that it would have computed in
    passing, and adds up the partial sums."""
    tiles = [x.value.origin for x in region.sources if x.kind == "tile"]
    unmade = [
        x
        for x in tiles
        if x.maker and x.maker.is_cheap and x not in stored
        if not any(map(needs_array, x.all_readers))
    ]
    has_sums = any(isinstance(x, Sums) for x in region.tail.outputs)
    return sum(LAUNCH + 2 * moving(x) for x in unmade) + (LAUNCH if has_sums else 0)


def in_xla(region: Region) -> float:
    """After any bare products have been stored, and with the quantizers that then follow."""
    stores = dict.fromkeys(_new_stores(region))
    if not region.is_needed:  # a later pass reads the inputs, instead of the stores
        return _reading(region) - sum(map(moving, stores))
    quantizers = [x for x in region.absorbed if x.request]
    stores |= {x.inputs[0].origin: None for x in quantizers}
    stores = {x: None for x in stores if x.maker in region.operations}
    directions = {x.per for x in region.tail.outputs if isinstance(x, Sums)}
    passes = max(len(directions), 1 if region.operations else 0)
    memory = passes * _reading(region) + sum(map(moving, stores))
    instructions = steps.instructions(region.tail.steps) * (2 if region.tail.rough else 1)  # exact
    arithmetic = instructions * math.prod(region.domain.shape) * _PER_INSTRUCTION
    return passes * LAUNCH + max(memory, arithmetic) + by_themselves(quantizers)


def in_pointwise_kernel(region: Region) -> float:
    quantizers = [x for x in region.absorbed if x.request]
    memory = (
        _reading(region) + sum(map(moving, _new_stores(region))) + sum(map(_copies, quantizers))
    )
    instructions = steps.instructions(region.tail.steps) + len(region.sources)
    for output in region.tail.outputs:
        is_both = isinstance(output, Quantized) and output.straight and output.transposed
        copies = 2 if is_both else isinstance(output, Quantized)
        instructions += 1 + copies * _INSTRUCTIONS_PER_COPY
    return LAUNCH + max(memory, instructions * math.prod(region.domain.shape) * _PER_INSTRUCTION)


def folded_by_xla(region: Region, done: set[Node]) -> float:
    """What XLA saves by doing the region's first operations inside its own product."""
    product = region.products[0].outputs[0]
    tiles = [x.value for x in region.sources if x.kind == "tile"]
    if len(product.all_readers) > 1 or len(region.products) > 1:
        return 0
    # It adds to an array in place, and so has to copy one that is still needed.
    readers = {x for tile in tiles for x in tile.all_readers} - done - set(region.operations)
    is_in_place = bool(tiles) and not readers
    if len(region.gives) == 1 and len(tiles) <= 1:
        return LAUNCH + (0 if readers else 2 * moving(product))
    is_added = product.all_readers[0].name in ("add", "add_any", "sub")
    return 2 * moving(product) if is_added and is_in_place else 0
