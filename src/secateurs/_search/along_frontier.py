"""The search of `explore`: the cheap, good candidates first, and then the curve's widest gaps."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Protocol

from secateurs._costs.budget import SIZE, TIME
from secateurs._search.allocator import Allocator, Request
from secateurs._search.evaluator import Candidate, Evaluator
from secateurs._search.pace import Step, cut_not_tried, no_time_to_cut
from secateurs._search.search import useful_options
from secateurs._store.frontier_folder import Trial

_MOST_RESULTS = 12
_BEFORE_SMALL_FORMATS = 6  # results, before the precisions that save only size are tried
_HARMLESS, _TOLERABLE = 4e-3, 0.04  # divergences of an uncut candidate
# A gap is the log of the ratio of two costs, plus this times the difference of their errors.
_PER_ERROR = 3
_OPEN_END, _NARROWEST_GAP = 1.0, 0.22
_SECOND_CHOICE = 0.4  # a factor on the gaps of a curve that another is likely to beat


class Results(Protocol):
    """Where the finished candidates go."""

    @property
    def trials(self) -> list[Trial]:
        """All that have been added, also by an earlier run."""

    def add(self, candidate: Candidate | None, trial: Trial) -> None:
        """Audit and keep the candidate. Without one, only note the trial."""


@dataclass(frozen=True)
class _Curve:
    """The cuts that lower one cost of one uncut candidate."""

    cost: str
    base: Candidate
    left_out: frozenset[str]
    repairs: bool

    @property
    def name(self) -> str:
        return _name(self.cost, self.repairs)


def _name(cost: str, repairs: bool) -> str:
    return f"{cost}, {'with' if repairs else 'without'} a repair"


class AlongFrontier:
    def __init__(
        self, allocator: Allocator, evaluator: Evaluator, results: Results, most: int | None = None
    ) -> None:
        self._allocator, self._evaluator, self._results = allocator, evaluator, results
        self._most, self._pace = most or _MOST_RESULTS, evaluator.pace
        self.notes: list[str] = []

    def run(self) -> None:
        original = self._evaluator.evaluate(self._allocator.uncut({}))
        bases = [original, *(x for x in self._uncut(TIME) if x.divergence <= _TOLERABLE)]
        curves = self._curves(bases)
        self._fill(curves, min(_BEFORE_SMALL_FORMATS, self._most))
        if self._count < self._most and self._pace.allows(Step.ADAPTED, Step.QUANTIZED):
            list(self._uncut(SIZE))
        self._fill(curves, self._most)

    @property
    def _count(self) -> int:
        return len({each.key for each in self._results.trials})

    def _uncut(self, cost: str) -> Iterator[Candidate]:
        """Measure the precisions that save time, or else those that save only size."""

        def needs_gentler(tried: Sequence[Candidate]) -> bool:
            return tried[-1].divergence > (_HARMLESS if len(tried) < 2 else _TOLERABLE)

        allocator, evaluator = self._allocator, self._evaluator
        methods = [
            x for x in allocator.methods if not x.cuts and (TIME in x.saves) == (cost == TIME)
        ]
        for decision in (each for method in methods for each in allocator.decisions_of(method)):
            for each in useful_options(decision, allocator, evaluator, needs_gentler, self.notes):
                if not self._known(each.edit.key):
                    self._results.add(each, Trial(each.edit.key, "uncut", 1, each.divergence))
                yield each

    def _curves(self, bases: list[Candidate]) -> list[_Curve]:
        allocator, curves = self._allocator, []
        starts = {
            TIME: max(bases, key=lambda each: each.timing.speedup / (1 + each.divergence**0.5)),
            SIZE: min(bases, key=lambda each: each.artifact.size),
        }
        for cost, base in starts.items():
            if any(each.adapts and cost in each.saves for each in allocator.methods):
                curves.append(_Curve(cost, base, allocator.slow_methods, repairs=False))
            if allocator.slow_methods:
                curves.append(_Curve(cost, base, frozenset(), repairs=True))
        return curves

    def _fill(self, curves: list[_Curve], most: int) -> None:
        while self._count < most:
            gaps = [(*self._widest_gap(each), each) for each in curves if self._may_follow(each)]
            gaps = [gap for gap in gaps if gap[0] >= _NARROWEST_GAP]
            if not gaps:
                return
            _, share, curve = max(gaps, key=lambda gap: gap[0] * self._weight(gap[2]))
            self._try(curve, share)

    def _try(self, curve: _Curve, share: float) -> None:
        allocator, evaluator = self._allocator, self._evaluator
        latency = evaluator.timer.latency(curve.base.readings) if curve.cost == TIME else None
        corrections = allocator.corrections(curve.left_out)
        request = Request(curve.base.allocation.config, {curve.cost: share}, latency, corrections)
        proposal = allocator.propose(request)
        allocation, key = proposal.allocation, proposal.edit.key
        has_ended = any(x.is_last and x.curve == curve.name for x in self._results.trials)
        if not (allocation.fits or has_ended):
            share = allocation.shares.get(curve.cost, 1)
        trial = Trial(key, curve.name, share, curve.base.divergence, not allocation.fits)
        if not proposal.edit.is_cut:
            self._results.add(None, replace(trial, is_last=True))
        elif same := self._known(key):
            self._results.add(None, replace(trial, divergence=same.divergence))
        else:
            candidate = evaluator.refined(evaluator.evaluate(proposal))
            self._results.add(candidate, replace(trial, divergence=candidate.divergence))

    def _known(self, key: str) -> Trial | None:
        return next((each for each in self._results.trials if each.key == key), None)

    def _may_follow(self, curve: _Curve) -> bool:
        steps = (Step.STATISTICS, Step.REPAIRED) if curve.repairs else (Step.ADAPTED,)
        is_optional = not (self._allocator.is_thorough or self._pace.clock.is_limited)
        if curve.repairs and is_optional and self._saves_time_without_repair:
            reason = cut_not_tried()
        elif self._count and not self._pace.allows(*steps):
            has_cut = any(each.curve == _name(TIME, True) for each in self._results.trials)
            reason = no_time_to_cut() if curve.repairs and not has_cut else ""
        else:
            return True
        self.notes += [reason] * bool(reason and reason not in self.notes)
        return False

    @property
    def _saves_time_without_repair(self) -> bool:
        trials = [each for each in self._results.trials if each.curve == _name(TIME, False)]
        return any(each.share < 0.7 and each.divergence < _TOLERABLE * 2 for each in trials)

    def _weight(self, curve: _Curve) -> float:
        if not curve.repairs:
            return 1.01
        return _SECOND_CHOICE if curve.cost == SIZE or self._saves_time_without_repair else 1

    def _widest_gap(self, curve: _Curve) -> tuple[float, float]:
        """Return its width, and the share of the cost in its middle."""
        trials = [each for each in self._results.trials if each.curve == curve.name]
        points = sorted([(1.0, curve.base.divergence), *((x.share, x.divergence) for x in trials)])
        gaps = [(0.0, 1.0)]
        for (low, worse), (high, better) in pairwise(points):
            if (ratio := math.log(high / low)) > _NARROWEST_GAP / 2:
                errors = min(worse, 1) ** 0.5 - min(better, 1) ** 0.5
                gaps.append((ratio + _PER_ERROR * min(abs(errors), ratio / 3), (low * high) ** 0.5))
        if not any(each.is_last for each in trials):
            gaps.append((_OPEN_END, points[0][0] / 2))
        return max(gaps)
