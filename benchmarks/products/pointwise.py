"""Times each variant of the pointwise kernel, beside XLA followed by the quantizer.

    python -m benchmarks.products.pointwise

A variant is resident blocks x rows in flight, and the first is the one that is chosen. Times are
in microseconds, and TB/s count one read of each input and one write of each result.
"""

import concurrent.futures
import functools
import sys
from pathlib import Path
from typing import Any

import jax

from benchmarks.harness.clock import Thunk, race
from benchmarks.harness.contenders import jitted, normal
from mircuda_jax._core.tail import Domain
from mircuda_jax._cuda.pointwise import variant_for
from mircuda_jax._cuda.quantizer import quantize_on_cuda
from mircuda_jax._options import Options
from mircuda_jax._xla.tail import tail_in_xla

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.tails import SAMPLES, pointwise_program  # type: ignore[import-not-found]

LARGE, NARROW = (16384, 4096), (16384, 768)
CASES = [
    ("swiglu halves fp8", LARGE),
    ("swiglu backward fp8", LARGE),
    ("swiglu backward", LARGE),
    ("gelu alone fp8", LARGE),
    ("gelu backward fp8", LARGE),
    ("exact gelu backward fp8", LARGE),
    ("residual", LARGE),
    ("norm backward sums", LARGE),
    ("master weight", LARGE),
    ("norm fp8", LARGE),
    ("norm fp8", NARROW),
    ("norm backward fp8", LARGE),
    ("norm backward fp8", NARROW),
]
RIVAL = "XLA"


@functools.cache
def _array(shape: tuple[int, ...], dtype: Any, position: int) -> jax.Array:
    """Cases share arrays, but no two of one case's inputs do."""
    return normal(*shape, dtype=dtype)


def _contenders(name: str, shape: tuple[int, int]) -> tuple[dict[str, Thunk], int]:
    """And how many bytes each must move."""
    sample, domain = SAMPLES[name].pointwise(), Domain((), shape[:1], shape[1:])
    tail = sample.tail(domain)
    positions = [0 if x.first_column is not None else i for i, x in enumerate(tail.inputs)]
    types = zip(sample.types(domain), positions, strict=True)
    arrays = [_array(x.shape, x.dtype, position) for x, position in types]

    chosen = variant_for(tail, sample.dtypes)
    blocks = int(chosen["resident_blocks"])
    others = [variant_for(tail, sample.dtypes, x) for x in (blocks - 1, blocks + 1) if 2 <= x <= 4]
    thunks = {
        "{resident_blocks}x{rows_ahead}".format(**variant): jitted(
            pointwise_program(sample, domain, variant=variant), *arrays
        )
        for variant in (chosen, {**chosen, "rows_ahead": 3}, *others)
    }
    quantize = functools.partial(quantize_on_cuda, options=Options())
    thunks[RIVAL] = jitted(lambda *xs: tail_in_xla(tail, domain, (), xs, quantize), *arrays)
    moved = [*{id(x): x for x in arrays}.values(), *tail.result_types(domain)]
    return thunks, sum(x.size * x.dtype.itemsize for x in moved)


def _compile(thunk: Thunk) -> None:
    jax.block_until_ready(thunk())


def main() -> None:
    cases = {case: _contenders(*case) for case in CASES}
    thunks = {(case, label): x for case, (each, _) in cases.items() for label, x in each.items()}
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        list(pool.map(_compile, thunks.values()))
    times = race(thunks, rounds=7)
    for case, (labels, size) in cases.items():
        cells = [f"{x} {times[case, x]:6.1f} ({size / times[case, x] / 1e6:.2f})" for x in labels]
        name, (m, n) = case
        print(f"{name:24}{f'{m}x{n}':12}", " | ".join(cells))


if __name__ == "__main__":
    main()
