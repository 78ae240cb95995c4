"""Meshes of CPU devices, and what a program compiled for them holds."""

import math
import re
from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import mircuda_jax as mx
from support.arrays import F32, uneven
from support.checks import assert_all_close
from support.interpreter import interpreting, is_interpreting

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
both_kinds = pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=["auto", "explicit"])

# On axes "data" and "model": the specs of tokens [B, S, K], of a weight, and of their product.
PARALLELISMS = {
    "data": (P(("data", "model")), P(), P(("data", "model"))),
    "column": (P("data"), P(None, "model"), P("data", None, "model")),
    "row": (P("data", None, "model"), P("model"), P("data")),
    "sequence": (P("data", "model"), P(), P("data", "model")),
    "sequence and column": (P("data", "model"), P(None, "model"), P("data", None, "model")),
    "row and sequence": (P("data", None, "model"), P("model"), P("data", "model")),
    "fsdp": (P(("data", "model")), P(("data", "model")), P(("data", "model"))),
    "fsdp and column": (P("data"), P("data", "model"), P("data", None, "model")),
}

# Most of a test's time would go to optimizing CPU code that runs once.
QUICKLY = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}

_COLLECTIVES = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"


def cpu_mesh(kind=AUTO, **sizes):
    kinds = kind if isinstance(kind, tuple) else (kind,) * len(sizes)
    devices = jax.devices("cpu")[: math.prod(sizes.values())]
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), kinds, devices=devices)


def mesh_of_this_machine(kind):
    """One axis "x" of up to four devices: GPUs, if there are any."""
    devices = jax.devices("cpu" if is_interpreting() else None)[:4]
    return jax.make_mesh((len(devices),), ("x",), (kind,), devices=devices)


def place(mesh, arrays, specs):
    pairs = zip(arrays, specs, strict=True)
    return [mx.device_put(jax.device_get(x), jax.NamedSharding(mesh, spec)) for x, spec in pairs]


def on(*entries):
    """A sharding over 2 x 4 CPU devices, on the axes "x" and "y"."""
    return jax.NamedSharding(cpu_mesh(x=2, y=4), P(*entries))


def shard_shape(x):
    return x.addressable_shards[0].data.shape


class Collective(NamedTuple):
    """`size` is the bytes of its results; `received` is what a device receives in a ring."""

    kind: str
    size: int
    received: float


def collectives(compiled):
    """In the order of the text. One inside a loop counts once."""
    found = []
    pattern = rf"= (\(.*?\)|\S+) ({_COLLECTIVES})(?:-start)?\((.*)"
    for types, kind, rest in re.findall(pattern, compiled.as_text()):
        size = sum(_bytes(*array) for array in re.findall(r"\b[a-z]+(\d+)\w*\[([\d,]*)\]", types))
        devices = _group_size(rest)
        share = {"all-reduce": 2, "reduce-scatter": devices}.get(kind, 1)
        found.append(Collective(kind, size, size * share * (1 - 1 / devices)))
    return found


def _bytes(bits, shape):
    return int(bits) // 8 * math.prod(map(int, filter(None, shape.split(","))))


def _group_size(text):
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", text):
        return listed[1].count(",") + 1
    if counted := re.search(r"replica_groups=\[\d+,(\d+)\]", text):
        return int(counted[1])
    if named := re.search(r"replica_groups=mesh\[(.*?)\].*? \{(.*?)\}", text):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
        parts = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", named[2])
        return math.prod(int(part or sizes[name]) for name, part in parts)
    assert "source_target_pairs" in text, text
    return math.inf


def kinds(compiled):
    return sorted(collective.kind for collective in collectives(compiled))


def traffic(compiled):
    return sum(collective.received for collective in collectives(compiled))


def kernel_calls(text):
    """The family and the result shapes of each of our custom calls in compiled HLO."""
    calls = re.findall(r'= (.*) custom-call\(.*custom_call_target="mircuda_(\w+)"', text)
    return [(family, re.findall(r"\w+\[[\d,]*\]", types)) for types, family in calls]


def compile_on(mesh, function, arrays, specs, out_specs=None):
    """The compiled function, and its arguments. With no `out_specs`, XLA chooses them."""
    arguments = place(mesh, arrays, specs)
    with jax.set_mesh(mesh):
        keywords = {} if out_specs is None else {"out_shardings": out_specs}
        return jax.jit(function, **keywords).lower(*arguments).compile(QUICKLY), arguments


def run_on(mesh, function, arrays, specs, out_specs=None):
    """The results, and the compiled function."""
    compiled, arguments = compile_on(mesh, function, arrays, specs, out_specs)
    return compiled(*arguments), compiled


def kernels_on(mesh, function, arrays, specs, out_specs=None):
    """What each GPU would call, with `kernel_calls`. No product may be left to XLA."""
    with interpreting():
        text = compile_on(mesh, lambda *xs: function(*xs), arrays, specs, out_specs)[0].as_text()
    assert " dot(" not in text
    return kernel_calls(text)


def products(calls):
    """The first result's type of each call that is not a quantizer, in sorted order."""
    return sorted(types[0] for family, types in calls if not family.startswith("quantize"))


def giving(mesh, spec):
    """The keywords that give a product's result this spec on Explicit axes."""
    return {"out_sharding": spec} if mesh.explicit_axes else {}


def assert_close_in_f32(actual, expected, tolerance=1e-5):
    """CPU devices multiply in true f32, unless they interpret our kernels."""
    assert_all_close(actual, expected, max(tolerance, 2e-3) if is_interpreting() else tolerance)


def host_arrays(rng, *shapes):
    """In f32, and on no device."""
    return [np.asarray(uneven(rng, *shape, dtype=F32)) for shape in shapes]
