"""The timings of one case's plans, and how files hold them: a line of JSON for each case."""

import dataclasses
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from benchmarks.planner.cases import Case
from mircuda_jax._planning.device import Device
from mircuda_jax._planning.planner import choose_plan
from mircuda_jax._planning.plans import PackedPlan, Plan, SplitPlan

_FAMILIES = {kind.family: kind for kind in (*get_args(Plan), SplitPlan) if kind is not PackedPlan}


@dataclasses.dataclass(frozen=True)
class Timings:
    """Microseconds for some or all of a case's `candidates` plans."""

    case: Case
    device: Device
    candidates: int
    times: dict[Plan, float]

    @property
    def best(self) -> Plan:
        return min(self.times, key=self.times.__getitem__)

    @property
    def chosen(self) -> Plan:
        """By today's planner, whichever one chose what to time."""
        plan = choose_plan(self.case.problem, self.device)
        if plan not in self.times:
            raise ValueError(f"the choice for {self.case}, {plan}, was not timed: sweep again")
        return plan

    def loss(self, plan: Plan) -> float:
        return self.times[plan] / self.times[self.best] - 1

    def as_line(self) -> str:
        times = [[plan.family, vars(plan), round(time, 2)] for plan, time in self.times.items()]
        fields = {"case": vars(self.case), "device": vars(self.device), "times": times}
        return json.dumps({"candidates": self.candidates, **fields}) + "\n"


def read_timings(file: Path) -> list[Timings]:
    return [_from_fields(**json.loads(line)) for line in file.read_text().splitlines() if line]


def _from_fields(case: Any, device: Any, candidates: int, times: Any) -> Timings:
    by_plan = {_FAMILIES[family](**fields): time for family, fields, time in times}
    return Timings(Case(**case), Device(**device), candidates, by_plan)


def summary(losses: Sequence[float]) -> str:
    return f"{statistics.mean(losses):.1%} on average, {max(losses):.1%} at worst"
