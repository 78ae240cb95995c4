"""Runs on a CPU what the package would tell a GPU to do.

Inside `interpreting()` the package lowers for CUDA, XLA compiles that for CPU devices, and each of
our custom calls is computed in NumPy from its description and its buffers alone. The arithmetic
follows the launchers and kernels of ffi/, and refuses what they refuse or would get wrong. Whatever
a kernel leaves unwritten is NaN. Tiles, barriers and the hardware's approximations are left out.
"""

import collections
import contextlib
import functools
import sys

import jax
import numpy as np
import pytest

from mircuda_jax._cuda import runtime
from mircuda_jax._jax.lowering import is_exported, lowering_platforms
from support.interpreter import products, quantizers, tails
from support.interpreter.calls import Call
from support.interpreter.handler import as_ffi_handler
from support.interpreter.packed import packed
from support.interpreter.side_by_side import side_by_side
from support.interpreter.sort_slots import sort_slots
from support.interpreter.spread_rows import spread_rows

FAMILIES = {
    "hopper": products.hopper,
    "split_k": products.split_k,
    "few_rows": products.few_rows,
    "side_by_side": side_by_side,
    "ragged": products.ragged,
    "packed": packed,
    "packed_few_rows": packed,
    "packed_side_by_side": side_by_side,
    "packed_ragged": packed,
    "portable": products.portable,
    "quantize": quantizers.quantize,
    "quantize_groups": quantizers.quantize_groups,
    "pointwise": tails.pointwise,
    "sort_slots": sort_slots,
    "spread_rows": spread_rows,
}

# As a part of jit's key, this keeps the two lowerings of a function apart.
_is_on = jax.make_user_context(False)
_launches = []


def interpret(description, operands, results):
    """Fills the NumPy arrays `results`, as the described kernel would."""
    operands = [
        x.copy() if any(np.may_share_memory(x, y) for y in results) else x for x in operands
    ]
    for result in results:
        result.reshape(-1).view(np.uint8).fill(0xFF)  # NaN in every float type
    call = Call(description, operands, results)
    with np.errstate(all="ignore"):
        FAMILIES[call.family](call)
    call.require_all_taken()
    _launches.append(call.description)


def is_interpreting():
    return _is_on.value


def launches():
    """The description of every call so far, once the running programs have ended."""
    for array in jax.live_arrays("cpu"):
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # an error is for its reader to see
            array.block_until_ready()
    return list(_launches)


def launch_counts():
    return collections.Counter(description.split()[1] for description in launches())


@functools.cache
def _register():
    handler = as_ffi_handler(interpret)
    for family in FAMILIES:
        jax.ffi.register_ffi_target(runtime.target(family), jax.ffi.pycapsule(handler), "cpu")
    return handler  # which the cache keeps alive


def _cuda_for_cpu(context):
    platforms = lowering_platforms(context)
    is_replaced = is_interpreting() and tuple(platforms) == ("cpu",) and not is_exported(context)
    return ("cuda",) if is_replaced else platforms


@contextlib.contextmanager
def interpreting():
    """Programs lowered in this block, for CPU devices, hold our custom calls and can be run."""
    _register()
    with pytest.MonkeyPatch.context() as patch:
        for name, module in list(sys.modules.items()):
            if name.startswith("mircuda_jax") and "lowering_platforms" in vars(module):
                patch.setattr(module, "lowering_platforms", _cuda_for_cpu)
        with _is_on(True), jax.default_device(jax.devices("cpu")[0]):
            yield
