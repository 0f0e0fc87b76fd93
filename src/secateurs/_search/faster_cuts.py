"""Among the cuts that meet a budget in MACs with nearly equal losses, choosing a fast one.

A CPU's time also goes into each layer's call and into unused parts of its vectors. So a first
allocation saves some time by a nominal latency model, and the cut for the MACs starts from there.
"""

from dataclasses import replace

import numpy as np

from secateurs._costs.budget import MACS, TIME
from secateurs._costs.latency import LatencyModel
from secateurs._methods.protocol import Config
from secateurs._search.allocator import Allocation, Allocator, Request

_STEP = 0.95  # from one share of the time to the next
_MOST_LOSS = 1.25  # times the least predicted loss
_TIME_EXPONENT = 2  # Saving 1% of the time is worth 2% more loss.


def faster_request(allocator: Allocator, request: Request, latency: LatencyModel) -> Request:
    """Return the request, with bounds on its options if those make its cut faster."""
    problem = allocator.problem(latency, request.left_out)

    def share(cost: str, config: Config) -> float:
        options = np.array([config[each.key] for each in problem.decisions])
        return problem.costs[cost](options) / problem.costs[cost](problem.whole)

    def loss(allocation: Allocation) -> float:
        return sum(request.corrections.get(n, 1) * x for n, x in allocation.losses.items() if x)

    plain = allocator.allocate(request)
    if not (plain.fits and loss(plain) > 0):
        return request
    best, time = request, share(TIME, plain.config)
    least = loss(plain) * time**_TIME_EXPONENT
    while True:
        time *= _STEP
        first = allocator.allocate(replace(request, limits={TIME: time}, latency=latency))
        # A cut below the budget's MACs would be faster only because it is deeper.
        if not first.fits or share(MACS, first.config) < request.limits[MACS]:
            return best
        found = allocator.allocate(bounded := replace(request, at_most=first.config))
        if not (found.fits and loss(found) <= _MOST_LOSS * loss(plain)):
            return best
        if (score := loss(found) * share(TIME, found.config) ** _TIME_EXPONENT) < least:
            best, least = bounded, score
