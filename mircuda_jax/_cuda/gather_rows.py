"""One device's copy of a matrix's picked rows, as a custom call."""

import jax

from mircuda_jax._cuda.problems import TYPES
from mircuda_jax._cuda.runtime import call_kernel
from mircuda_jax._options import Options
from mircuda_jax._planning.plans import ALIGNMENT


def can_gather(x: jax.Array, options: Options) -> bool:
    if not all(isinstance(size, int) for size in x.shape) or not options.target().is_hopper:
        return False
    pitch = x.shape[1] * x.dtype.itemsize
    return x.dtype in TYPES and x.size > 0 and pitch % ALIGNMENT == 0 and pitch < 2**30


def call_gather(x: jax.Array, picks: jax.Array, live: jax.Array, options: Options) -> jax.Array:
    """`x[picks]`, with picks clamped. Only the first `live` rows are written."""
    settings = {"max_sms": 0, "dependent_launch": options.dependent_launch}
    operands = {"input": x, "picks": picks, "live_rows": live}
    result = {"result": jax.ShapeDtypeStruct((len(picks), x.shape[1]), x.dtype)}
    return call_kernel("gather_rows", {"type": TYPES[x.dtype]}, settings, operands, result)[
        "result"
    ]
