"""The planner against timings of shapes outside its fit, and the scripts in benchmarks/planner/."""

import dataclasses
import importlib.util
import statistics
import sys
from pathlib import Path

import numpy as np
import pytest

from mircuda_jax._planning.costs import Rates, microseconds
from mircuda_jax._planning.device import H100

# Without the checkout on the path, where its mircuda_jax would hide the installed one.
FOLDER = Path(__file__).parents[2] / "benchmarks"
package = importlib.util.spec_from_file_location("benchmarks", FOLDER / "__init__.py")
sys.modules["benchmarks"] = importlib.util.module_from_spec(package)

from benchmarks.planner import fit, sweep  # noqa: E402
from benchmarks.planner.cases import KINDS, MODELS, Case, draw_cases, layers  # noqa: E402
from benchmarks.planner.timings import Timings, read_timings  # noqa: E402
from benchmarks.products import shapes  # noqa: E402

SAVED = {file.name: read_timings(file) for file in sorted(FOLDER.glob("planner/*.jsonl"))}
HELD_OUT = [name for name, saved in SAVED.items() if all(x.case.is_held_out for x in saved)]


@pytest.mark.parametrize("name", HELD_OUT)
def test_the_choice_loses_little_on_measured_shapes_outside_the_fit(name):
    losses = {each.case: each.loss(each.chosen) for each in SAVED[name]}
    assert statistics.mean(losses.values()) <= 0.03, losses
    assert max(losses.values()) <= 0.12, losses


def test_held_out_layers_are_in_no_fit():
    seen = {*layers("fitted"), *shapes.LLAMA, *shapes.DEEPSEEK}
    assert not seen & set(layers("held-out"))
    assert all(each.is_held_out for each in draw_cases("held-out", 8, 0))
    assert len(layers("held-out")) == 4 * len(MODELS["held-out"])


@pytest.mark.parametrize("kind", KINDS)
def test_the_sweep_ranks_first_what_a_product_really_runs(kind):
    case = Case(kind, 777, 2560, 2560)
    first, second, *_ = sweep.ranked_plans(case, sweep._options.current().target())
    unforced, *forced = (x.as_text() for x in sweep.lower(case, [None, first, second]).values())
    assert unforced == forced[0] != forced[1]


def made_up_timings(cases, rates):
    """Not measurements: what the cost model says under these rates."""
    for case in cases:
        plans = sweep.ranked_plans(case, H100)
        times = {plan: microseconds(case.problem, plan, H100, rates) for plan in plans[:24:3]}
        yield Timings(case, H100, len(plans), times)


def test_the_fit_finds_the_rates_that_timings_were_made_up_from(tmp_path):
    true = dataclasses.replace(Rates(), tile_block=0.7, stream_per_mb=0.36, tile_store=5.0)
    made = list(made_up_timings(draw_cases("fitted", 24, 0), true))
    (file := tmp_path / "made_up.jsonl").write_text("".join(each.as_line() for each in made))
    saved = read_timings(file)
    assert [list(each.times) for each in saved] == [list(each.times) for each in made]

    found = fit.fit(saved, Rates())
    for name in "tile_block", "stream_per_mb", "tile_store":
        assert getattr(found, name) == pytest.approx(getattr(true, name), rel=0.05), name
    for unseen in made_up_timings(draw_cases("held-out", 8, 0), true):
        np.testing.assert_allclose(fit.predicted(unseen, found), list(unseen.times.values()), 0.03)
    assert max(fit.losses(saved, found)) < 0.005 < max(fit.losses(saved, Rates()))
