"""Correcting the predicted costs until the measured ones hold, without cutting more than needed.

Time and size do not depend on the weights' values, so the trials are drafts without a repair.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import nn

from secateurs._costs.budget import SIZE, TIME
from secateurs._runtimes.timing import Timing
from secateurs._search.allocator import Allocator, Proposal, Request, Shares
from secateurs._search.evaluator import Candidate, Evaluator, step_for
from secateurs._search.pace import Step
from secateurs._search.timings import Readings

_TRIES = {TIME: 3, SIZE: 6}  # After so many, the best so far will do if it is near the aim.
_MOST_TRIES = 12
_MOST_RECOUNTS = 4
_STEPS_UP = 16
_HURRIED = 0.85
_NEAR = 1.25  # Within this factor of the aim, a measured time is about proportional to its share.


class Margin(NamedTuple):
    """How far beyond the budget to land."""

    least: float
    aim: float
    most: float


# A cut that only just met a timed budget would miss it in every other new timing.
MARGINS = {TIME: Margin(1.04, 1.06, 1.095), SIZE: Margin(1.0, 1.005, 1.03)}
_STEADY, _WIDEST_MARGIN = 0.015, 1.06  # the half-width of an interval that the margin above covers
_BARELY = 1.02  # A finished cut with less slack is timed twice more.


@dataclass(frozen=True, eq=False)
class _Trial:
    proposal: Proposal
    size: int
    readings: Readings | None


class CostTrials:
    """The trials of cuts that all start from one uncut candidate."""

    def __init__(
        self,
        allocator: Allocator,
        evaluator: Evaluator,
        request: Request,
        base: Candidate,
        first: Shares | None = None,
    ) -> None:
        """`first` holds the shares of the costs to try first, if another cut has fitted there."""
        self._first = first or {}
        self._allocator, self._evaluator, self._request = allocator, evaluator, request
        self._budget = evaluator.budget
        self._uncut = _Trial(
            Proposal(base.allocation, base.edit), base.artifact.size, base.readings
        )
        self._cuts: list[_Trial] = []
        self._latest = self._uncut.proposal
        self._has_missed = False  # whether a finished cut has

    @property
    def margins(self) -> dict[str, Margin]:
        """The margin on time grows with the spread of the timings so far."""
        readings = [each.readings for each in self._cuts or [self._uncut] if each.readings]
        timed = time_margin([each.timing.candidate for each in readings])
        return {name: timed if name == TIME else MARGINS[name] for name in self._slack(self._uncut)}

    def best(self) -> Proposal:
        """Return the largest model that meets the budget with a margin, or else the closest."""
        self._latest = self._find_best()
        return self._latest

    def needs_another(self, candidate: Candidate) -> bool:
        """Take in the candidate of the latest proposal. Tell if it missed and another could fit."""
        finished = _Trial(self._latest, candidate.artifact.size, candidate.readings)
        self._retake_strays([self._uncut, *self._cuts, finished])
        drafts = [each for each in self._passing() if each.proposal is self._latest]
        if drafts and self._slack(finished).get(TIME, _BARELY) < _BARELY:
            # Its draft had the same shapes and passed. Two timings cost less than another repair.
            self._evaluator.timer.settle(candidate.readings)
        if not self._evaluator.misses(candidate):
            return False
        self._has_missed = True
        if self._latest.edit.is_cut:
            self._cuts = [each for each in self._cuts if each.proposal is not self._latest]
            self._cuts.append(finished)
        else:
            self._uncut = finished
        is_stuck = any(
            x.proposal.allocation.is_smallest and not self._passes(x) for x in self._cuts
        )
        can_go_on = self._latest.allocation.fits and self._allocator.cutting_methods
        is_recounted = self._tighten_counts(candidate.artifact.model)
        has_time = self._evaluator.pace.allows(step_for(self._latest.edit))
        return (
            bool(can_go_on and has_time)
            and not is_stuck
            and (is_recounted or not self._passes(finished))
        )

    def _find_best(self) -> Proposal:
        for _ in range(_MOST_TRIES):
            proposal = self._propose()
            if not self.margins or not proposal.edit.is_cut:
                return proposal
            if not self._evaluator.pace.allows(Step.DRAFT, step_for(proposal.edit)):
                return self._largest_passing() or self._propose(hurried=True)
            if self._is_repeated(proposal) and self._passing():
                if (larger := self._next_larger()) is None:
                    break
                proposal = larger
            trial = self._measure(proposal)
            if proposal.allocation.is_smallest and not self._passes(trial):
                break
            has_tried_enough = len(self._cuts) >= max(_TRIES[name] for name in self.margins)
            if self._is_snug(trial):
                break
            if has_tried_enough and self._has_near_pass:
                if self._pooled_share() and self.margins.keys() == {TIME}:
                    pooled = self._propose()  # Together the drafts say more than another would.
                    return (self._is_repeated(pooled) and self._largest_passing()) or pooled
                break
        closest = max(self._cuts, key=lambda each: min(self._slack(each).values()))
        return self._largest_passing() or closest.proposal

    def _is_repeated(self, proposal: Proposal) -> bool:
        return any(x.proposal.allocation.config == proposal.allocation.config for x in self._cuts)

    def _next_larger(self) -> Proposal | None:
        """Where options are coarse, the predicted share of the time may lie between two of them."""
        if self.margins.keys() != {TIME} or any(map(self._is_snug, self._cuts)):
            return None
        low = max(each.proposal.allocation.shares[TIME] for each in self._passing())
        shares = (each.proposal.allocation.shares[TIME] for each in self._cuts)
        high = min((each for each in shares if each > low), default=1)
        for share in np.geomspace(low, high, _STEPS_UP + 1)[1:-1].tolist():
            limits = {**self._request.limits, TIME: share}
            proposal = self._allocator.propose(replace(self._request, limits=limits))
            if proposal.edit.is_cut and not self._is_repeated(proposal):
                return proposal
        return None

    def _largest_passing(self) -> Proposal | None:
        """Only the budget's costs count: under a timed one, a larger file may lose far more."""
        passing = [each.proposal for each in self._passing()]
        return max(
            passing, key=lambda x: sum(x.allocation.shares[n] for n in self.margins), default=None
        )

    def _propose(self, hurried: bool = False) -> Proposal:
        """A `hurried` cut gets no draft and perhaps no second attempt, so it is made deeper."""
        shares = {name: self._next_share(name) for name in self.margins}
        if hurried:
            shares = {name: share * _HURRIED if share < 1 else 1 for name, share in shares.items()}
        for _ in range(_MOST_RECOUNTS):
            limits = {**self._request.limits, **shares}
            proposal = self._allocator.propose(replace(self._request, limits=limits))
            is_counted = self._budget.counted and proposal.allocation.fits
            if not (is_counted and self._tighten_counts(proposal.edit.unrepaired())):
                break
        return proposal

    def _tighten_counts(self, model: nn.Module) -> bool:
        """Lower each limit on a count that the model exceeds, as one with routing may."""
        counted, limits = self._evaluator.counted_shares(model), self._request.limits
        lower = {
            n: limits[n] * self._budget.counted[n] / counted[n] * 0.995
            for n in self._budget.misses(**counted)
        }
        self._request = replace(self._request, limits={**limits, **lower})
        return bool(lower)

    def _measure(self, proposal: Proposal) -> _Trial:
        self._evaluator.progress.say("Trying a cut, for its time and size")
        with self._evaluator.pace.timing(Step.DRAFT):
            artifact, readings, speed = self._evaluator.draft(proposal.edit), None, ""
            if self._budget.is_timed:
                readings = self._evaluator.timer.time(artifact, proposal.edit.key, is_rough=True)
        self._cuts.append(trial := _Trial(proposal, artifact.size, readings))
        self._retake_strays([self._uncut, *self._cuts])
        if readings:
            timing = readings.timing.candidate
            speed = f", {timing.latency_ms:.3g} ms, {timing.speedup:.2f}x as fast"
        self._evaluator.progress.tell(f"Measured a cut: {trial.size / 1e6:.3g} MB{speed}")
        return trial

    def _retake_strays(self, trials: list[_Trial]) -> None:
        if self._budget.is_timed and not self._evaluator.pace.clock.is_up:
            timed = [(x.proposal.allocation.shares[TIME], x.readings) for x in trials if x.readings]
            self._evaluator.timer.retake_strays(timed, lambda x: self._budget.slack(1, x)[TIME])

    def _slack(self, trial: _Trial) -> dict[str, float]:
        timing = trial.readings.timing.candidate if trial.readings else None
        return self._budget.slack(trial.size, timing)

    def _passes(self, trial: _Trial) -> bool:
        return all(slack >= self.margins[name].least for name, slack in self._slack(trial).items())

    def _passing(self) -> list[_Trial]:
        return [*filter(self._passes, self._cuts)]

    def _is_snug(self, trial: _Trial) -> bool:
        slacks = self._slack(trial).items()
        return self._passes(trial) and any(each <= self.margins[n].most for n, each in slacks)

    @property
    def _has_near_pass(self) -> bool:
        """A cut that passes but is much deeper than the budget needs may have lost everything."""
        slacks = (pair for each in self._passing() for pair in self._slack(each).items())
        return any(slack < _NEAR * self.margins[name].aim for name, slack in slacks)

    def _next_share(self, name: str) -> float:
        if name in self._first and not self._cuts:
            return self._first[name]
        if name == TIME and self._has_near_pass and (pooled := self._pooled_share()):
            return pooled
        trials = [self._uncut, *self._cuts]
        points = [(x.proposal.allocation.shares[name], self._slack(x)[name]) for x in trials]
        return next_share(points, self.margins[name])

    def _pooled_share(self) -> float | None:
        """Once a finished cut has missed, only one that was itself timed as passing will do."""
        if self._has_missed or TIME not in self.margins:
            return None
        points = [(x.proposal.allocation.shares[TIME], self._slack(x)[TIME]) for x in self._cuts]
        return pooled_share(points, self.margins[TIME].aim)


def time_margin(timings: Sequence[Timing]) -> Margin:
    spread = np.median([each.speedup_interval[1] / each.speedup - 1 for each in timings] or [0])
    margin = MARGINS[TIME]
    extra = float(np.clip(spread - _STEADY, 0, _WIDEST_MARGIN - margin.least))
    return Margin(margin.least + extra, margin.aim + extra, margin.most + extra)


def pooled_share(points: list[tuple[float, float]], aim: float) -> float | None:
    """Average the shares of the time that the trials near the aim point to, if there are several.

    Interpolating between the two closest trials would follow their noise.
    """
    shares = [share * slack / aim for share, slack in points if 1 / _NEAR < slack / aim < _NEAR]
    return min(float(np.mean(shares)), 0.99) if len(shares) > 1 else None


def next_share(points: list[tuple[float, float]], margin: Margin) -> float:
    """Return the share of a cost at which the slack should reach its aim.

    `points` holds each trial's share and slack, and starts with the uncut model's.
    """
    failing = [point for point in points if point[1] < margin.least]
    if not failing:
        return 1.0
    high, high_slack = min(failing)
    passing = [point for point in points if point[1] >= margin.least and point[0] < high]
    # The measured cost is the inverse of the slack, and is about linear in the share.
    if passing:
        low, low_slack = max(passing)
        part = (1 / margin.aim - 1 / low_slack) / (1 / high_slack - 1 / low_slack)
        # Where it is not linear, interpolation would creep up from the failing side.
        is_creeping = len(failing) > 2 and low_slack > _NEAR * margin.aim
        return low + float(np.clip(part, 0.1, 0.5 if is_creeping else 0.9)) * (high - low)
    slope = (1 / points[0][1] - 1 / high_slack) / (1 - high) if high < 1 else 1 / high_slack
    step = (1 / high_slack - 1 / margin.aim) / slope if slope > 0 else high
    # Steps grow with each failure, so that a budget that is out of reach is soon known to be.
    failures = len(failing) - 1
    longest = min(1, 0.6 + 0.2 * failures) if high < 1 else 1
    return high - float(np.clip(step, high * min(1, 0.01 * 2**failures), high * longest))
