"""`python -m mircuda_jax precompile`: fills the kernel cache for given shapes. It needs no GPU."""

import argparse
import functools
import itertools
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from mircuda_jax import _options
from mircuda_jax._cuda import runtime as _runtime
from mircuda_jax._cuda.compiling import fill_cache
from mircuda_jax._products import dot
from mircuda_jax._quantize import quantize_weight
from mircuda_jax._ragged import ragged_dot
from mircuda_jax._recipes import PRESETS

Shape = tuple[int, ...]


def _shape(text: str) -> Shape:
    if not re.fullmatch(r"([1-9]\d{0,9}x){2,3}[1-9]\d{0,9}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not MxNxK or GxMxNxK, with positive sizes")
    return tuple(map(int, text.split("x")))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "shapes", nargs="+", type=_shape, help="MxNxK for dot, or GxMxNxK for ragged_dot"
    )
    parser.add_argument(
        "--recipe",
        action="append",
        choices=["none", *PRESETS],
        help="may be repeated; by default none and fp8",
    )
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--forward-only", action="store_true", help="leave out the gradients")
    parser.add_argument(
        "--jobs", type=int, default=len(os.sched_getaffinity(0)), help="how many processes"
    )


def _programs(
    shape: Shape, dtype: str, recipe: str | None, gradients: bool
) -> Iterator[tuple[Callable[..., Any], tuple[Any, ...]]]:
    """The ways in which a layer of this shape is used, each with its arguments' types."""
    *groups, m, n, k = shape
    x, w = jax.ShapeDtypeStruct((m, k), dtype), jax.ShapeDtypeStruct((*groups, k, n), dtype)
    sizes = [jax.ShapeDtypeStruct(groups, np.int32)] if groups else []
    product = functools.partial(ragged_dot if groups else dot, recipe=recipe)

    def serve(x: jax.Array, w: jax.Array, *sizes: jax.Array) -> jax.Array:
        return product(x, quantize_weight(w, recipe), *sizes)

    def train(x: jax.Array, w: jax.Array, *sizes: jax.Array) -> Any:
        y, pull_back = jax.vjp(lambda x, w: product(x, w, *sizes), x, w)
        return y, pull_back(y)

    for function, is_wanted in (product, True), (serve, recipe), (train, gradients):
        if is_wanted:
            yield function, (x, w, *sizes)


def _kernels(function: Callable[..., Any], arguments: tuple[Any, ...]) -> set[str]:
    """The part of each description that is compiled."""
    module = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    return set(re.findall(r'kernel = "([^";]*);', module))


def run(arguments: argparse.Namespace) -> None:
    """Raises `OSError` or `RuntimeError` if the cache cannot be written or a kernel compiled."""
    folder, began = _runtime.cache_folder(), time.perf_counter()
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()  # the runtime itself ignores a read-only cache
    capability = _options.current().target().capability

    kernels: set[str] = set()
    for shape, name in itertools.product(arguments.shapes, arguments.recipe or ["none", "fp8"]):
        recipe = None if name == "none" else name
        for program in _programs(shape, arguments.dtype, recipe, not arguments.forward_only):
            kernels |= _kernels(*program)
    print(f"{len(kernels)} kernels for sm_{capability}, into {folder}", flush=True)

    _runtime.find_toolchain()
    filled = fill_cache(sorted(kernels), capability, max(1, arguments.jobs))
    for done, (kernel, is_new) in enumerate(filled, 1):
        outcome = "compiled" if is_new else "already cached"
        print(f"[{done}/{len(kernels)}] {kernel.split()[1]}: {outcome}", flush=True)
    print(f"Done in {time.perf_counter() - began:.1f} s.")
