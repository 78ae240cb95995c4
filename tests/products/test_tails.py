"""Tails on one device: after each kind of product, with no kernel, exported, and partly unused."""

import jax
import numpy as np
import pytest
from support import E4M3, families, kernels, launching
from support.tail_cases import EVERY_KIND, Case
from support.tails import SAMPLES, Sample, quantized, store, sums

import mircuda_jax as mx
from mircuda_jax._core.operands import Format
from mircuda_jax._core.tail import Domain, Input, Store

SQUARE = Domain((), (128,), (128,))


@pytest.mark.interpreted
@pytest.mark.parametrize(
    "case",
    [
        (EVERY_KIND, Domain((2,), (2, 36), (136,)), 128, "dense", "fp8"),
        (SAMPLES["swiglu fp8"], Domain((), (200,), (128,)), 128, "rows"),
        (EVERY_KIND, Domain((4,), (16,), (128,)), 256, "depth"),
    ],
    ids=["batched", "ragged rows", "ragged depth"],
)
def test_after_each_kind_of_product(case):
    case = Case(*case)
    case.check(jax.jit(case.__call__)(*case.arrays))


@pytest.mark.interpreted
def test_blocks_that_no_tile_holds_go_to_the_quantizer():
    rowwise = Format(np.dtype(E4M3), 1, None)
    sample = Sample(lambda y, x: [quantized(y + x, rowwise, rowwise)], 1, "tile")
    case = Case(sample, Domain((), (136,), (256,)))
    with launching("quantize"):
        case.check(jax.jit(case.__call__)(*case.arrays))


@pytest.mark.parametrize("sample", [EVERY_KIND, EVERY_KIND.pointwise()], ids=["product", "alone"])
def test_exported_for_two_platforms(sample):
    case = Case(sample, SQUARE)
    how = {"platforms": ("cpu", "cuda"), "disabled_checks": mx.export_checks()}
    exported = jax.export.export(jax.jit(case.__call__), **how)(*case.arrays)
    assert "mircuda_" in exported.mlir_module()
    case.check(exported.call(*case.arrays))


def test_pruning_renumbers_what_remains():
    def both(y, unused, x, other):
        return sums(unused * 3, "row"), store(y * 2 + x, overwrites=1), store(y, overwrites=2)

    tail = Sample(both, 1, "row tile tile").tail(SQUARE)
    pruned, kept = tail.pruned([False, True, True])
    assert (kept, pruned.inputs) == ([1], (Input("tile"),))
    assert list(map(str, pruned.steps)) == ["constant.1073741824", "mul.0.3", "add.4.2"]
    dtype = tail.outputs[1].dtype
    assert pruned.outputs == (Store(5, dtype, 0), Store(0, dtype))


def test_unused_results_take_their_steps_and_inputs_with_them():
    case = Case(SAMPLES["norm backward sums"].pointwise(), SQUARE)
    (kernel,) = kernels(lambda *arrays: case(*arrays)[1], *case.arrays)
    assert "inputs=tile.bf16,column.bf16 " in kernel and "steps=mul.2.3 " in kernel
    case = Case(SAMPLES["gelu fp8"], SQUARE)
    assert families(lambda *arrays: case(*arrays)[0], *case.arrays) in (["hopper"], ["few_rows"])
