"""Among the cuts that meet a budget in MACs with nearly equal losses, choosing a fast one.

A CPU's time also goes into each layer's call and into unused parts of its vectors. So a first
allocation saves some time by a nominal latency model, and the cut for the MACs starts from there.
"""

from dataclasses import replace

import numpy as np

from secateurs._search.allocator import Config, Problem, Shares, allocate
from secateurs._search.budget import MACS, TIME

TIME_STEP = 0.95  # from one share of the time to the next. Finer steps find the same cuts.
_MOST_LOSS = 1.25  # times the least predicted loss, since the user has asked for MACs
TIME_EXPONENT = 2  # Saving 1% of the time is worth 2% more loss.


def preferring_fast_cuts(problem: Problem, nominal: Problem, limits: Shares) -> Problem:
    """Return the problem, with bounds on its options if those make its cut faster."""

    def options(config: Config) -> np.ndarray:
        return np.array([config.get(x.key, x.curve.widths[-1]) for x in nominal.variables])

    def time_of(config: Config) -> float:
        return nominal.costs[TIME](options(config)) / nominal.costs[TIME](nominal.whole)

    plain = allocate(problem, limits)
    if not (plain.fits and plain.loss > 0):
        return problem
    best, time = problem, time_of(plain.config)
    least = plain.loss * time**TIME_EXPONENT
    while True:
        time *= TIME_STEP
        first = allocate(nominal, {TIME: time})
        # A cut below the budget's MACs would be faster only because it is deeper.
        if not first.fits or first.shares[MACS] < limits[MACS]:
            return best
        bounds = zip(problem.variables, options(first.config), strict=True)
        bounded = replace(
            problem, variables=[replace(x, curve=x.curve.up_to(n)) for x, n in bounds]
        )
        found = allocate(bounded, limits)
        if not (found.fits and found.loss <= _MOST_LOSS * plain.loss):
            return best
        if (score := found.loss * time_of(found.config) ** TIME_EXPONENT) < least:
            best, least = bounded, score
