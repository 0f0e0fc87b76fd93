"""The objective of a timed, sized or counted budget: the least divergence within those costs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from secateurs._costs.budget import TIME, Budget
from secateurs._costs.nominal_latency import nominal_latency
from secateurs._search.allocator import Allocator, Proposal, Request
from secateurs._search.cost_trials import MARGINS, CostTrials
from secateurs._search.evaluator import Candidate, Evaluator
from secateurs._search.faster_cuts import faster_request
from secateurs._search.pace import Step, cut_not_tried, no_time_to_cut

_MOST_APPROACHES = 3
_MOST_ATTEMPTS = 4  # to meet the budget with one approach
_USUAL_ERRORS = 1.2, 5  # measured divergences over predicted ones
_FITTING_ROUNDS = 8
_WORTH_A_REPAIR = 0.8  # the share of the best divergence so far that a cut must promise
_CLOSE_CALL = 0.8  # A mix of methods must be predicted to win by this much, or both are measured.
# Divergences that are not worth lowering: by any means, and by a cut.
_HARMLESS, _HARD_TO_BEAT = 1e-3, 4e-3
_SEVERE = 0.1  # Below it, a large job that names no slow method does without them.
_TOLERABLE = 0.04  # of a quantization that no budget calls for


@dataclass(frozen=True)
class _Approach:
    """An uncut candidate to start from, and the cut that it is predicted to need."""

    base: Candidate
    left_out: frozenset[str]  # the names of methods
    losses: Mapping[str, float]  # by method, before any correction
    expected: float  # the divergence, which is infinite if the budget seems out of reach
    slack: float
    needs_repair: bool = False


class WithinCosts:
    def __init__(self, allocator: Allocator, evaluator: Evaluator, budget: Budget) -> None:
        self._allocator, self._evaluator, self._budget = allocator, evaluator, budget
        self._corrections, self._slow = allocator.first_corrections, allocator.slow_methods
        self.notes: list[str] = []
        self._finished: list[tuple[_Approach, Candidate]] = []

    def needs_gentler(self, tried: Sequence[Candidate]) -> bool:
        if not self._budget.is_measured:
            return tried[-1].divergence > _TOLERABLE
        if self._slack(tried[-1]) >= 1:
            return tried[-1].divergence > _HARMLESS
        if tried[-1].divergence <= _HARD_TO_BEAT:
            return False
        # From here on, each layer that goes back to float is paid for with a deeper cut.
        has_choice = len(tried) == 1 and self._slow and self._allocator.has_quick_methods
        if has_choice and math.isfinite(self._approach(tried[0], self._slow).expected):
            return True  # The next option may make the slow methods' statistics needless.
        approaches = self._approaches(tried)
        *earlier, latest = (
            min((x for x in approaches if x.base is each), key=self._promise) for each in tried
        )
        is_best = all(latest.expected <= each.expected for each in earlier)
        can_fit = math.isfinite(latest.expected) or math.isinf(latest.base.divergence)
        return is_best and can_fit

    def proposals(self, candidates: list[Candidate]) -> Iterator[Proposal]:
        bases = [each for each in candidates if math.isfinite(each.divergence)]
        if not self._budget.is_measured:
            tolerable = (each for each in bases if each.divergence <= _TOLERABLE)
            bases = [max(tolerable, key=lambda each: each.timing.speedup)]
        elif not self._budget.counted:
            # No cut is likely to beat these, and predicting its loss would take most of the time.
            enough = [x for x in bases if self._needs_no_cut(x) and x.divergence <= _HARD_TO_BEAT]
            bases = enough or bases
        while approach := self._next_approach(bases):
            trials = self._trials(approach)
            for _ in range(_MOST_ATTEMPTS):
                yield trials.best()
                if not trials.needs_another(candidates[-1]):
                    break
            self._finished.append((approach, candidates[-1]))
            self._correct_predictions()

    def ranked(self, candidates: list[Candidate]) -> list[Candidate]:
        closest = max((each for _, each in self._finished), key=self._slack)
        return [self._evaluator.refined(self._best() or closest)]

    def _best(self) -> Candidate | None:
        within = (each for _, each in self._finished if not self._evaluator.misses(each))
        return min(within, key=lambda each: each.divergence, default=None)

    def _next_approach(self, bases: list[Candidate]) -> _Approach | None:
        """Return the most promising one, if it is the first or may well beat those before it."""
        if len(self._finished) == (1 if self._evaluator.hooks.reallocate else _MOST_APPROACHES):
            return None
        if len(bases) == 1 and len(self._corrections) < 2:
            return None if self._finished else _Approach(bases[0], frozenset(), {}, 0, 0)
        if (best := self._best()) and best.divergence <= _HARMLESS:
            return None
        if self._finished and not self._evaluator.pace.allows(Step.ADAPTED):
            return None
        tried = [(each.base, each.left_out) for each, _ in self._finished]
        approaches = self._approaches(bases)
        if not self._finished:
            return min(approaches, key=lambda each: (self._promise(each), -each.slack))
        if best is None:
            slack = max(each.slack for each, _ in self._finished)
            # The slow methods reach further than the others do alone.
            done = [base for base, left_out in tried if self._slow and left_out >= self._slow]
            deeper = [x for x in approaches if not x.left_out and x.base in done]
            faster = [x for x in approaches if x.slack > slack and math.isfinite(x.expected)]
            untried = [x for x in faster + deeper if (x.base, x.left_out) not in tried]
            return min(untried, key=self._promise, default=None)
        # Methods' predictions are wrong by different factors, so a mix may lose to a part of it.
        base = next(each.base for each, candidate in self._finished if candidate is best)
        used = [name for name, loss in best.allocation.losses.items() if loss]
        if len(self._corrections) > 1 and (best.edit.needs_repair or len(used) > 1):
            unused = frozenset() if best.edit.needs_repair else self._slow
            parts = [unused | {name} for name in used]
            approaches += [self._approach(base, x) for x in parts if (base, x) not in tried]
        approaches = [x for x in approaches if x.needs_repair or (x.base, x.left_out) not in tried]
        approaches = [x for x in approaches if not x.needs_repair or self._has_time_to_repair]
        challenger = min(approaches, key=self._promise, default=None)
        return challenger if challenger and self._promise(challenger) < best.divergence else None

    def _approaches(self, bases: Sequence[Candidate]) -> list[_Approach]:
        """Consider the slow methods only if the others are not likely to be enough."""
        quick: list[_Approach] = []
        if self._slow and (self._allocator.has_quick_methods or not self._has_time_to_repair):
            quick = [x for each in bases for x in self._with_single_adapters(each, self._slow)]
            tried = [(each.base, each.left_out) for each, _ in self._finished]
            reached = [x.expected for x in quick if (x.base, x.left_out) not in tried]
            if best := self._best():
                reached.append(best.divergence)
            elif self._finished:  # They were predicted to reach the budget, and did not.
                reached = []
            least = min(reached, default=math.inf)
            if least <= _HARD_TO_BEAT:
                return quick
            if reason := self._why_not_slow(least):
                self.notes = [reason]
                return quick
        self.notes = []
        reachable = [each for each in quick if math.isfinite(each.expected)]
        return reachable + [
            x for each in bases for x in self._with_single_adapters(each, frozenset())
        ]

    def _with_single_adapters(self, base: Candidate, left_out: frozenset[str]) -> list[_Approach]:
        """Where the allocator mixes adapters, also offer each without the others."""
        mix = self._approach(base, left_out)
        used = {name for name, loss in mix.losses.items() if loss} - self._slow
        singles = (self._approach(base, left_out | (used - {name})) for name in sorted(used))
        return [mix, *singles] if len(used) > 1 else [mix]

    def _why_not_slow(self, divergence: float) -> str | None:
        """`divergence` is the least with which the budget can be met without the slow methods."""
        if self._evaluator.pace.clock.is_limited:
            can_do_without = math.isfinite(divergence) or self._finished
            return no_time_to_cut() if can_do_without and not self._has_time_to_repair else None
        return None if self._allocator.is_thorough or divergence > _SEVERE else cut_not_tried()

    @property
    def _has_time_to_repair(self) -> bool:
        return self._evaluator.pace.allows(Step.STATISTICS, Step.DRAFT, Step.REPAIRED)

    def _promise(self, approach: _Approach) -> float:
        """Return the divergence by which an approach is compared with others."""
        if not approach.needs_repair:
            return approach.expected
        # Where a repair takes minutes, a close call goes by the predictions.
        baseline = self._evaluator.baseline
        if approach.left_out and not baseline.calibration.is_large(baseline.analysis):
            return approach.expected * _CLOSE_CALL
        return approach.expected / _WORTH_A_REPAIR

    def _approach(self, base: Candidate, left_out: frozenset[str]) -> _Approach:
        """Predict with the float model's layer times, since other precisions' are not yet known."""
        slack = self._budget.slack(base.artifact.size, base.timing.candidate)
        limits = {
            name: each / MARGINS[name].aim
            for name, each in slack.items()
            if each < (MARGINS[name].least if self._corrections else 1)
        }
        request = self._request(base, left_out, in_float=True)
        found = self._allocator.allocate(replace(request, limits={**request.limits, **limits}))
        losses = {name: self._corrections[name] * each for name, each in found.losses.items()}
        # Fewer pixels and fewer tokens use up the same redundancy, so their errors add up in full.
        loss = sum(max(x, 0) ** 0.5 for name, x in losses.items() if name not in self._slow) ** 2
        loss += sum(x for name, x in losses.items() if name in self._slow)
        expected = base.divergence + loss if found.fits else math.inf
        needs_repair = any(found.losses.get(name) for name in self._slow)
        return _Approach(base, left_out, found.losses, expected, self._slack(base), needs_repair)

    def _request(
        self, base: Candidate, left_out: frozenset[str], in_float: bool = False
    ) -> Request:
        timer, latency = self._evaluator.timer, None
        if TIME in self._budget.costs and self._corrections:
            is_fast_enough = self._needs_no_cut(base) and not self._budget.counted
            latency = timer.latency(timer.original if in_float or is_fast_enough else base.readings)
        corrections = self._corrections | dict.fromkeys(left_out, math.inf)
        return Request(base.allocation.config, self._budget.counted, latency, corrections)

    def _trials(self, approach: _Approach) -> CostTrials:
        allocator, request = self._allocator, self._request(approach.base, approach.left_out)
        if self._prefers_fast_cuts:
            latency = nominal_latency(self._evaluator.baseline.runtime, allocator.analysis)
            request = faster_request(allocator, request, latency)
        fitted = [x for a, x in self._finished if a.base is approach.base and x is self._best()]
        shares = fitted[0].allocation.shares if fitted and self._budget.costs == {TIME} else None
        trials = CostTrials(allocator, self._evaluator, request, approach.base, shares)
        reallocate = self._evaluator.hooks.reallocate
        if reallocate is None or not (first := trials.best()).edit.is_cut:
            return trials
        limits = {**request.limits, **{n: first.allocation.shares[n] for n in trials.margins}}
        allocator = reallocate(allocator, replace(request, limits=limits), first)
        return CostTrials(allocator, self._evaluator, request, approach.base)

    @property
    def _prefers_fast_cuts(self) -> bool:
        """MACs stand in for time, unless time itself is measured. Schedules keep their own way."""
        on_cpu = str(self._evaluator.baseline.runtime.target.device) == "cpu"
        stands_in = self._budget.macs is not None and not self._budget.is_measured
        return stands_in and on_cpu and not self._evaluator.hooks.reallocate

    def _correct_predictions(self) -> None:
        """Fit each method's factor to the divergences that the finished cuts have added."""
        cuts = [
            (np.array([approach.losses.get(name, 0) for name in self._corrections]), added)
            for approach, candidate in self._finished
            if any(approach.losses.values())
            and 0 < (added := candidate.divergence - approach.base.divergence) < math.inf
        ]
        if not cuts:
            return
        # A usual error is put down to the statistics, and the rest to each method by its share.
        usual = np.clip(np.mean([added / losses.sum() for losses, added in cuts]), *_USUAL_ERRORS)
        factors = np.array([usual if name in self._slow else 1.0 for name in self._corrections])
        for losses, added in cuts * _FITTING_ROUNDS:
            shares = factors * losses / (factors @ losses)
            factors *= (added / (factors @ losses)) ** shares
        self._corrections = dict(zip(self._corrections, factors.tolist(), strict=True))

    def _needs_no_cut(self, candidate: Candidate) -> bool:
        slack = self._budget.slack(candidate.artifact.size, candidate.timing.candidate)
        return all(each >= MARGINS[name].least for name, each in slack.items())

    def _slack(self, candidate: Candidate) -> float:
        slack = self._budget.slack(candidate.artifact.size, candidate.timing.candidate)
        return min(slack.values(), default=1)
