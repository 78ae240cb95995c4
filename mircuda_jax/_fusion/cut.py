"""The cheapest set of values from which some others can be computed: a minimum cut."""

import collections
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

V = TypeVar("V", bound=Hashable)

_START, _END = "start", "end"


def cheapest_cut(
    wanted: Iterable[V], operands: Callable[[V], list[V] | None], price: Callable[[V], int]
) -> list[V]:
    """`operands` gives `None` for a value that cannot be computed. Of equal cuts, the earliest."""
    # Each value is an edge, from its way in to its way out, as wide as its price.
    room: dict[Any, dict[Any, float]] = collections.defaultdict(dict)

    def connect(source: Any, target: Any, width: float = math.inf) -> None:
        room[source][target] = width
        room[target].setdefault(source, 0)

    values = list(dict.fromkeys(wanted))
    for value in values:
        connect((value, "out"), _END)
    seen = set(values)
    for value in values:
        connect((value, "in"), (value, "out"), price(value))
        before = operands(value)
        if before is None:
            connect(_START, (value, "in"))
        for operand in before or ():
            connect((operand, "out"), (value, "in"))
            if operand not in seen:
                seen.add(operand)
                values.append(operand)

    while _END in (came_from := _search(room)):
        path, place = [], _END
        while place != _START:
            path.append((came_from[place], place))
            place = came_from[place]
        flow = min(room[source][target] for source, target in path)
        for source, target in path:
            room[source][target] -= flow
            room[target][source] += flow
    return [x for x in values if (x, "in") in came_from and (x, "out") not in came_from]


def _search(room: dict[Any, dict[Any, float]]) -> dict[Any, Any]:
    """Each place that can still be reached, and the one before it."""
    came_from: dict[Any, Any] = {_START: None}
    queue = [_START]
    for place in queue:
        for target, width in room[place].items():
            if width > 0 and target not in came_from:
                came_from[target] = place
                queue.append(target)
    return came_from
