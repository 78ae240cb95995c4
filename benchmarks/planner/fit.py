"""Fits the planner's rates to the timings of `python -m benchmarks.planner --models fitted --save`.

It needs no GPU, and prints the fields for `Rates` in mircuda_jax/_planning/costs.py.
"""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import scipy.optimize

from benchmarks.planner.timings import Timings, read_timings, summary
from mircuda_jax._planning.costs import Rates, microseconds

# What an error counts for, beside one in the ratio of two plans' times.
_LEVEL_WEIGHT = 0.3  # in all of a case's times together, which changes no choice
_START_WEIGHT = 0.003  # in a rate, so that one which no timing tells stays as it is
_NOISE = 0.03  # larger errors count linearly, so that a few odd plans do not pull the rest


def predicted(timings: Timings, rates: Rates) -> np.ndarray:
    problem = timings.case.problem
    return np.array([microseconds(problem, plan, timings.device, rates) for plan in timings.times])


def _errors(timings: Timings, rates: Rates) -> np.ndarray:
    """In logarithms. Plans count for less the further they are from the best."""
    measured = np.array(list(timings.times.values()))
    errors, weights = np.log(predicted(timings, rates) / measured), (measured.min() / measured) ** 2
    level = np.average(errors, weights=weights)
    return np.append((errors - level) * weights, level * _LEVEL_WEIGHT)


def fit(measured: Sequence[Timings], start: Rates) -> Rates:
    """Least squares over the logarithm of each rate's change, which keeps rates positive."""
    first = np.array(dataclasses.astuple(start))

    def rates(changes: np.ndarray) -> Rates:
        return Rates(*(first * np.exp(changes)).tolist())

    def residuals(changes: np.ndarray) -> np.ndarray:
        trial = rates(changes)
        return np.concatenate([*(_errors(x, trial) for x in measured), changes * _START_WEIGHT])

    found = scipy.optimize.least_squares(
        residuals, np.zeros(len(first)), loss="soft_l1", f_scale=_NOISE, ftol=1e-4, max_nfev=40
    )
    return rates(found.x)


def losses(measured: Sequence[Timings], rates: Rates) -> list[float]:
    """Of the timed plan that these rates would choose."""
    return [each.loss(list(each.times)[predicted(each, rates).argmin()]) for each in measured]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planner.fit", description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    measured = [each for file in parser.parse_args().files for each in read_timings(file)]
    if not measured or any(each.case.is_held_out for each in measured):
        parser.error("give timings from --models fitted: the held-out ones are to test the fit")
    rates = fit(measured, Rates())
    for name, rate in vars(rates).items():
        print(f"{name}: float = {rate:.3g}")
    print(f"\nLoss on these {len(measured)} shapes before: {summary(losses(measured, Rates()))}")
    print(f"After: {summary(losses(measured, rates))}")


if __name__ == "__main__":
    main()
