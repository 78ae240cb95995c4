"""Chooses among a test's cases, where there is no time for all of them."""

import collections
import random

DEFAULT_PROBLEMS = 8


def by_test(items):
    tests = collections.defaultdict(list)
    for item in items:
        tests[item.nodeid.partition("[")[0]].append(item)
    return list(tests.values())


def evenly_spread(cases, most):
    """With the last among them."""
    return cases[:: -len(cases) // most][::-1]


def thinned(cases):
    """The cases that a test's `sweep` mark keeps, or all if it has none."""
    mark = cases[0].get_closest_marker("sweep")
    if mark is None:
        return cases
    return evenly_spread(covering(cases), mark.kwargs.get("cases", len(cases)))


def covering(cases):
    """A few cases that between them have every row of each `parametrize`, about equally often."""
    rows = {case: _rows(case) for case in cases}
    # Tests with the same parameters get different pairs of them, and the same in every process.
    shuffled = random.Random(cases[0].originalname).sample(cases, len(cases))
    uses, chosen = collections.Counter(), set()
    while unused := {row for case in cases for row in rows[case] if not uses[row]}:
        best = min(shuffled, key=lambda x: (-len(rows[x] & unused), sum(uses[r] for r in rows[x])))
        uses.update(rows[best])
        chosen.add(best)
    return [case for case in cases if case in chosen]


def _rows(case):
    names = (mark.args[0] for mark in case.iter_markers("parametrize"))
    groups = ((group,) if isinstance(group, str) else group for group in names)
    return {repr([(name, case.callspec.params[name]) for name in group]) for group in groups}


def seeds(metafunc, quick):
    """As many as `--problems` asks for, or only the `quick` number at its default."""
    count = metafunc.config.getoption("problems")
    return range(quick if count == DEFAULT_PROBLEMS else count)
