"""One device's copy of each token to its slots' rows, as a custom call."""

import jax

from mircuda_jax._cuda.problems import TYPES
from mircuda_jax._cuda.runtime import call_kernel
from mircuda_jax._options import Options
from mircuda_jax._planning.problems import ALIGNMENT


def can_spread(x: jax.Array, options: Options) -> bool:
    if not all(isinstance(size, int) for size in x.shape) or not options.target().is_hopper:
        return False
    pitch = x.shape[1] * x.dtype.itemsize
    return x.dtype in TYPES and x.size > 0 and pitch % ALIGNMENT == 0 and pitch < 2**30


def call_spread(x: jax.Array, rows: jax.Array, options: Options) -> jax.Array:
    """Has `x[t]` in each of the `rows[t]` that is in range. The other rows are not written."""
    settings = {"max_sms": 0, "dependent_launch": options.dependent_launch}
    result = {"result": jax.ShapeDtypeStruct((rows.size, x.shape[1]), x.dtype)}
    constants, operands = {"type": TYPES[x.dtype]}, {"input": x, "rows": rows}
    return call_kernel("spread_rows", constants, settings, operands, result)["result"]
