"""Tails in sharded programs, after a product or by themselves."""

import jax
import numpy as np
import pytest
from jax import P
from support import E4M3
from support.meshes import (
    AUTO,
    EXPLICIT,
    both_kinds,
    compile_on,
    cpu_mesh,
    kernel_calls,
    kinds,
    run_on,
    traffic,
)
from support.tail_cases import EVERY_KIND, Case
from support.tails import SAMPLES, Sample, quantized, store, sums

from mircuda_jax._core.operands import Format
from mircuda_jax._core.tail import Domain
from mircuda_jax._xla.tail import tail_in_xla


def checked_on(mesh, case, operand_specs, result):
    """The results and the compiled program. `result` has an entry for each axis of the matrix."""
    sharding = jax.NamedSharding(mesh.abstract_mesh, result) if mesh.explicit_axes else None
    specs = [*operand_specs, *case.input_specs(result)]
    results, compiled = run_on(mesh, lambda *xs: case(*xs, sharding=sharding), case.arrays, specs)
    case.check(results)
    return results, compiled


@pytest.mark.interpreted
@pytest.mark.parametrize(("kind", "has_product"), [(AUTO, True), (EXPLICIT, False)])
def test_each_device_runs_the_tail_and_only_sums_travel(kind, has_product):
    sample = EVERY_KIND if has_product else EVERY_KIND.pointwise()
    case = Case(sample, Domain((), (2, 128), (256,)))
    operands = [P("x"), P("y")] if has_product else []
    results, compiled = checked_on(cpu_mesh(kind, x=2, y=2), case, operands, P("x", None, "y"))
    shapes = [y.addressable_shards[0].data.shape for y in results]
    copies = [(1, 128, 128), (1, 1, 128), (128, 1, 128), (1, 1, 128)]
    assert shapes == [(1, 128), *copies, (1, 128, 128), (128,)]
    assert kinds(compiled) == ["all-reduce"] * 2 and traffic(compiled) == 2 * 128 * 4


@pytest.mark.interpreted
def test_with_k_split_the_tail_runs_on_a_part_of_the_sum():
    case = Case(EVERY_KIND, Domain((), (256,), (128,)), 256, recipe="fp8")
    _, compiled = checked_on(cpu_mesh(EXPLICIT, k=2), case, [P(None, "k")] * 2, P("k", None))
    assert kinds(compiled) == ["all-reduce", "reduce-scatter"]
    assert "bf16[1,128,128]" in dict(kernel_calls(compiled.as_text()))["pointwise"]


def test_column_sums_do_not_take_the_split_of_a_weight_that_is_gathered():
    sample = Sample(lambda y, x: [sums(y * y + x, "column")], 1, "tile")
    case = Case(sample, Domain((), (512,), (64,)))
    (total,), compiled = checked_on(cpu_mesh(x=4), case, [P("x")] * 2, P("x", None))
    assert total.sharding.is_fully_replicated and kinds(compiled) == ["all-gather", "all-reduce"]


def test_shards_that_cut_blocks_change_no_scale():
    rowwise = Format(np.dtype(E4M3), 1, None)
    sample = Sample(lambda g, u: [quantized(g * u), quantized(g + u, rowwise, None)], 2)
    case = Case(sample, Domain((), (2, 80), (160,)))
    checked_on(cpu_mesh(EXPLICIT, x=2, y=2), case, [P("x"), P("y"), P("y")], P("x", None, "y"))


def test_padding_reaches_no_sum_and_no_scale():
    case, matrix = Case(EVERY_KIND, Domain((), (131,), (133,))), P("x", "y")
    specs = [P("x"), P("y"), *case.input_specs(matrix)]

    def uneven(*arrays):
        return case(*map(jax.lax.with_sharding_constraint, arrays, specs))

    results, compiled = run_on(cpu_mesh(x=2, y=2), uneven, case.arrays, [P()] * len(specs))
    assert "[66,67]" in compiled.as_text()
    case.check(results)


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("form", "domain", "operands", "result"),
    [
        ("rows", Domain((), (256,), (128,)), [P("x"), P("y")], P("x", None)),
        ("depth", Domain((4,), (16,), (256,)), [P(None, "x"), P("y", "x")], P("x", None, "y")),
    ],
    ids=["rows", "depth"],
)
def test_ragged_products(form, domain, operands, result):
    sample = Sample(lambda g, u, x: [store(g * u + x), sums(g * g + 1, "column")], 2, "tile")
    case = Case(sample, domain, form=form)
    checked_on(cpu_mesh(x=2, y=2), case, [*operands, operands[1]], result)


@both_kinds
def test_halves_of_a_split_array_travel_no_more_than_in_xla(kind):
    sample = Sample(lambda g, u: [store(g * g * u)], 0, "tile.f32.0 tile.f32.1")
    case = Case(sample, Domain((), (8,), (64,)))
    mesh, matrix = cpu_mesh(kind, x=2, y=2), P(None, ("y", "x"))
    _, compiled = checked_on(mesh, case, [], matrix)

    def unfused(*arrays):
        return tail_in_xla(case.tail, case.domain, (), arrays)

    reference, _ = compile_on(mesh, unfused, case.arrays, [matrix] * 2, matrix)
    assert traffic(compiled) <= traffic(reference)


@pytest.mark.interpreted
def test_halves_are_read_in_place_if_only_rows_are_split():
    case = Case(SAMPLES["swiglu halves fp8"], Domain((), (256,), (128,)))
    _, compiled = checked_on(cpu_mesh(x=2), case, [], P("x", None))
    assert not kinds(compiled) and " slice(" not in compiled.as_text()


@pytest.mark.interpreted
@pytest.mark.parametrize("sample", [EVERY_KIND, EVERY_KIND.pointwise()], ids=["product", "alone"])
def test_in_shard_map(sample):
    """Each of two devices has a copy of the whole problem."""
    case, mesh = Case(sample, Domain((), (128,), (128,))), cpu_mesh(EXPLICIT, x=2)

    @jax.shard_map(in_specs=P("x"), out_specs=P("x"))
    def own(*arrays):
        return [y[None] for y in case(*(x[0] for x in arrays))]

    arrays = [np.stack([x, x]) for x in case.arrays]
    results, _ = run_on(mesh, own, arrays, [P("x")] * len(arrays))
    case.check([np.asarray(y)[1] for y in results])
