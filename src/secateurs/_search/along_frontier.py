"""`explore`: finishing rungs all along the ladder, each time in its widest gap."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from secateurs._search.budget import SIZE, TIME
from secateurs._search.ladder import Rung
from secateurs._search.pace import Work
from secateurs._search.trials import Trial, Trials
from secateurs._search.within_drop import FIRST_SHARE
from secateurs._store.frontier_folder import Visit

_NARROWEST_GAP = 1.2  # the ratio of two costs. Nobody would choose between closer results.
_UNCUT = "uncut"


def along_frontier(
    trials: Trials,
    visits: Sequence[Visit],
    lost: Sequence[Visit],
    keep: Callable[[Trial], bool],
    most: int,
) -> Iterator[Visit]:
    """Yield what to append to `visits`, which may hold those of an earlier run.

    That run's `lost` visits are made again. `keep` gets each finished trial, and tells whether a
    deeper cut could still be of use. Time matters most to most users, so size gets only a quarter
    of the results.
    """

    def has_room(wanted: int) -> bool:
        return len({each.key for each in (*visits, *lost)} - {Rung().name}) < wanted

    uncut = [trials.original]
    again = {cost: [each.share for each in lost if each.curve == cost] for cost in (TIME, SIZE)}
    for cost, wanted in ((TIME, most - most // 4), (SIZE, most), (TIME, most)):
        if visits and not ((lost or has_room(wanted)) and trials.pace.allows(Work.QUANTIZED)):
            continue
        for trial in trials.precisions(cost, trials.hardly_moves):
            uncut += [trial] * (trials.hardly_moves(trial))
            if all(each.key != trial.rung.name for each in visits):
                keep(trial)
                yield Visit(trial.rung.name, _UNCUT, 1, trial.loss)
        if cost == TIME:
            start = trials.start_from(max(uncut, key=lambda each: each.timing.speedup))
        else:
            start = min(uncut, key=lambda each: each.costs["size_mb"])
        while again[cost] or has_room(wanted):
            if not (share := again[cost].pop() if again[cost] else _widest_gap(visits, cost)):
                break
            if (rung := _rung_at(trials, start.rung, cost, share, visits)) is None:
                break
            is_last = not (rung.cut.fits and rung.cut.config)
            if not rung.cut.config or any(each.key == rung.name for each in visits):
                yield Visit(rung.name, cost, share, 0, is_last)
            elif trials.ladder.accepts(rung):
                trial = trials.finish(rung, refines=True)
                is_last |= not keep(trial)
                yield Visit(rung.name, cost, max(share, rung.share(cost)), trial.loss, is_last)


def _rung_at(
    trials: Trials, uncut: Rung, cost: str, share: float, visits: Sequence[Visit]
) -> Rung | None:
    """Return None if there is no time for it. A large model's first cut decides on repairs."""
    ladder, has_result = trials.ladder, any(each.divergence for each in visits)
    if not (ladder.prefers_no_repair and any(x.curve != _UNCUT for x in visits)):
        ladder.consider_repairs(ladder.rung(uncut, {cost: max(share, FIRST_SHARE)}), has_result)
    rung = ladder.rung(uncut, {cost: share})
    return rung if trials.pace.allows(rung.work) or not has_result else None


def _widest_gap(visits: Sequence[Visit], cost: str) -> float | None:
    """Return half the lowest share until the ladder ends, and then the middle of its widest gap."""
    own = [each for each in visits if each.curve == cost]
    end = max((each.share for each in own if each.is_last), default=0)
    shares = sorted({1.0, *(each.share for each in own if each.share >= end)})
    if not end:
        return shares[0] / 2
    low, high = max(pairwise(shares), key=lambda pair: pair[1] / pair[0], default=(1, 1))
    return math.sqrt(low * high) if high / low > _NARROWEST_GAP else None
