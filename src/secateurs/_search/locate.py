"""Finding the least lossy rung that meets limits on the costs, with few measurements.

Time and size do not depend on the weights' values, so rungs are measured on drafts. Each has a
regret: its loss, raised by the risk that a new timing misses the budget. So a margin is bought only
where it is cheap. Measuring goes on while the best rung's regret may still be much higher, or
another's much lower (the LUCB rule; Kalyanakrishnan et al., 2012).
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr

from secateurs._search.budget import TIME
from secateurs._search.cost_curve import CostCurve
from secateurs._search.ladder import HARD_TO_BEAT, HARMLESS, WORTH_MORE_WORK, Rung
from secateurs._search.pace import Work
from secateurs._search.trials import NOISE, Trials

# Regrets are logarithms of losses.
_PRICE_OF_A_MISS = 1.0  # That buys a margin of 4% where the loss is smooth, and none at a cliff.
_WORTH_A_DRAFT = 0.02  # by which a new rung must beat a measured one, or the search never settles
_CONFIDENCE = 1.3  # standard errors, so that a rung is misjudged one time in ten
_MOST_OWN_TIMINGS = 5  # Their median is right unless most of them are wrong.
_MOST_MEASUREMENTS = 16  # On a machine with a noise of 10%, more hardly change the choice.


class Outlook:
    """What the measurements so far say about any rung."""

    def __init__(self, trials: Trials, uncut: Sequence[Rung]) -> None:
        self._trials, self._ladder, self._uncut = trials, trials.ladder, uncut
        self._curves = {cost: CostCurve(trials, cost) for cost in trials.budget.limited}

    def load(self, rung: Rung, errors: float = 0) -> float:
        """The logarithm of the cost that is furthest over its limit, plus some standard errors."""
        estimates = (curve.estimate(rung) for curve in self._curves.values())
        return max(each.mean + errors * each.error for each in estimates)

    def regret(self, rung: Rung, errors: float = 0) -> float:
        if self.load(rung, errors) > 0:
            return math.inf
        regret = math.log(self._trials.loss(rung) + HARMLESS)
        if TIME in self._curves:
            time = self._curves[TIME].estimate(rung)
            regret += _PRICE_OF_A_MISS * ndtr((time.mean + errors * time.error) / NOISE)
        return regret + _WORTH_A_DRAFT * (self._trials.of(rung) is None)

    def best(self, rungs: Sequence[Rung], errors: float = 0) -> Rung:
        """Return the rung with the least regret, or the closest if none meets the budget."""
        return min(rungs, key=lambda each: (self.regret(each, errors), self.load(each)))

    def outlier(self) -> Rung | None:
        """Return a rung whose time contradicts the others, unless three timings agree on that."""
        surprises = self._curves[TIME].surprises() if TIME in self._curves else []
        cuts = zip(surprises, self._trials, strict=False)
        odd = [
            (z, x.rung)
            for z, x in cuts
            if z > 2 * _CONFIDENCE and x.rung.config and len(x.timings) < 3
        ]
        return max(odd, key=lambda pair: pair[0])[1] if odd else None

    def rungs(self) -> list[Rung]:
        """List the measured rungs, and new ones on both sides of the budget."""
        known = [each.rung for each in self._trials if each.rung.uncut in self._uncut]
        known = [*filter(self._ladder.has, known)]
        meeting = [each for each in known if self.load(each) <= 0]
        if any(each in self._uncut and self._trials.loss(each) <= HARD_TO_BEAT for each in meeting):
            return known
        best = self.best([self.rung_at(each, -NOISE) for each in self._uncut])
        if self._ladder.consider_repairs(best, has_result=bool(meeting)):
            return self.rungs()
        if TIME not in self._curves:
            return [*known, best]
        doubt = _CONFIDENCE * self._curves[TIME].estimate(best).error
        levels = -2 * NOISE, 0, doubt / 2, doubt
        return [*known, best, *(self.rung_at(best.uncut, each) for each in levels)]

    def rung_at(self, uncut: Rung, time: float) -> Rung:
        """Return the rung at this level of the time, which just meets the other limits."""
        shares = {
            cost: curve.share_at(uncut, time if cost == TIME else 0)
            for cost, curve in self._curves.items()
        }
        if TIME in shares:  # Each new share costs an allocation, and none is known to within 1%.
            shares[TIME] = math.exp(np.floor(100 * math.log(shares[TIME])) / 100)
        return self._ladder.rung(uncut, shares)


def locate(trials: Trials, uncut: Sequence[Rung]) -> Rung:
    """Return the best rung that starts from one of these uncut ones."""
    while True:
        outlook = Outlook(trials, uncut)
        rungs = outlook.rungs()
        rungs = [each for each in rungs if _may_pass(trials, each)] or rungs
        best = outlook.best(rungs)
        if not trials.pace.allows(Work.DRAFT, best.work):  # So the rung must pass unmeasured.
            doubtful, best = None, outlook.best(rungs, _CONFIDENCE)
        elif _needs_confirming(trials, outlook, best):
            doubtful = best
        elif trials.count < _MOST_MEASUREMENTS:
            doubtful = outlook.outlier() or _doubtful(trials, outlook, best, rungs)
        else:
            doubtful = None
        if not trials.ladder.accepts(doubtful or best):
            continue
        if doubtful is None:
            return best
        trials.measure(doubtful)


def _can_time_again(trials: Trials, rung: Rung) -> bool:
    """Whether the rung is finished, and its own timings could still change."""
    count = len(trial.own_timings) if (trial := trials.of(rung)) else 0
    is_timed = TIME in trials.budget.limited
    return is_timed and 0 < count < _MOST_OWN_TIMINGS and trials.pace.allows(Work.DRAFT)


def _may_pass(trials: Trials, rung: Rung) -> bool:
    return not trials.has_missed(rung) or _can_time_again(trials, rung)


def _needs_confirming(trials: Trials, outlook: Outlook, rung: Rung) -> bool:
    """The report rests on the finished candidate's own timings, whatever its drafts' were."""
    is_unsure = trials.has_missed(rung) or outlook.load(rung, _CONFIDENCE) > 0
    return is_unsure and outlook.load(rung) <= 0 and _can_time_again(trials, rung)


def _doubtful(trials: Trials, outlook: Outlook, best: Rung, rungs: list[Rung]) -> Rung | None:
    """Return the rung to measure next, if a measurement could still change the choice much."""
    regret = outlook.regret(best)
    if not trials.of(best):
        return best
    rival = outlook.best([each for each in rungs if each.key != best.key] or [best], -_CONFIDENCE)
    if math.isinf(regret):  # The budget seems out of reach.
        return next((x for x in (best, rival) if outlook.load(x, -_CONFIDENCE) <= 0), None)
    stakes = [
        (outlook.regret(best, _CONFIDENCE) - regret, best),
        (regret - outlook.regret(rival, -_CONFIDENCE), rival),
    ]
    doubtful = (rung for stake, rung in stakes if stake > WORTH_MORE_WORK)
    return max(doubtful, key=lambda each: outlook.load(each, 1) - outlook.load(each), default=None)
