"""One device's share of a fused layer, as a custom call; see `_cuda.py`."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from mircuda_jax._core.operands import Operand
from mircuda_jax._cuda import dense as _cuda
from mircuda_jax._cuda import runtime as _runtime
from mircuda_jax._cuda.problems import DTYPES, Choice
from mircuda_jax._jax.lowering import safe_to_update
from mircuda_jax._options import Options
from mircuda_jax._planning.plans import describe, product_constants


def layer(
    tokens: Operand,
    weights: Sequence[Operand],
    bias: jax.Array | None,
    residual: jax.Array | None,
    choice: Choice,
    options: Options,
    indices: Sequence[Any] = (None, None),
) -> Sequence[jax.Array]:
    """The `[M, N]` result and then any products that are kept, all in the result's type.

    A weight with an index is a stack, of which only that matrix is read.
    """
    problem, plan = choice.problem, choice.plan
    assert problem.fusion is not None
    operands, settings = _cuda.tma_operands(tokens, weights[0], choice, options, indices[0])
    if problem.fusion.gated:
        up = _cuda.conform_weight(weights[1], choice, options)
        operands += [_cuda.padded(up.values, [-1]), *_cuda.scale_operands(None, up)[0]]
        operands += [] if indices[1] is None else [indices[1].astype(np.int32)]
        settings["up_indexed"] = indices[1] is not None
    operands += [] if bias is None else [bias]
    operands += [] if residual is None else [residual.reshape(problem.m, problem.n)]

    result = jax.ShapeDtypeStruct((problem.m, problem.n), DTYPES[problem.result])
    description = describe(plan.family, product_constants(problem, plan), settings)
    results = _runtime.call(description, operands, [result] * problem.results)
    return list(map(safe_to_update, results))
