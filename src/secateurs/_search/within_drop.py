"""The objective of `max_drop` alone: the fastest model whose metric falls by no more than that."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from secateurs._costs.budget import MACS, TIME, Budget
from secateurs._errors import option_name
from secateurs._search.allocator import Allocator, Proposal, Request
from secateurs._search.evaluator import Candidate, Evaluator, step_for
from secateurs._search.pace import Step, cut_not_tried, no_time_to_cut

_MOST_CUTS = 6
_FIRST_SHARE = 0.7  # of the time
_CLOSE_ENOUGH, _SAME_SHARE = 1.1, 1.002  # ratios of two speeds, and of two shares of the time
_MISLED = 4  # a measured divergence over the predicted one, after the usual correction
_SHALLOWEST = 0.95  # the share of the time that is worth a cut


class WithinDrop:
    def __init__(self, allocator: Allocator, evaluator: Evaluator, budget: Budget) -> None:
        self._allocator, self._evaluator = allocator, evaluator
        self._max_drop = budget.max_drop or 0
        self.notes: list[str] = []
        self._was_misled = False

    def needs_gentler(self, tried: Sequence[Candidate]) -> bool:
        return _cautious_drop(tried[-1]) > self._max_drop

    def proposals(self, candidates: list[Candidate]) -> Iterator[Proposal]:
        """Narrow down the share of the time between cuts that passed and cuts that failed."""
        if not self._allocator.cutting_methods:
            return
        base, timer = self.ranked(candidates)[0], self._evaluator.timer
        if (left_out := self._left_out()) >= {*self._allocator.cutting_methods}:
            return
        corrections = self._allocator.corrections(left_out)
        request = Request(base.allocation.config, {}, timer.latency(base.readings), corrections)
        cuts: list[Candidate] = []
        passed, failed = 1.0, 0.0
        while (
            len(cuts) < _MOST_CUTS
            and passed > failed * _SAME_SHARE
            and not self._is_close(base, cuts)
        ):
            share = self._next_share(request, base, cuts, passed, failed)
            if share is None:
                return
            proposal = self._allocator.propose(replace(request, limits={TIME: share}))
            if not proposal.edit.is_cut:
                return
            latest = next(
                (each for each in cuts if each.allocation.config == proposal.allocation.config),
                None,
            )
            if latest is None and not self._evaluator.pace.allows(step_for(proposal.edit)):
                self.notes.append(
                    f"The search ended early, to stay within {option_name('minutes')}."
                )
                return
            if latest is None:
                yield proposal
                cuts.append(latest := candidates[-1])
                timed = [(each.allocation.shares[TIME], each.readings) for each in (base, *cuts)]
                timer.retake_strays(timed, lambda timing: timing.speedup)
            if not self._passes(latest) and (corrected := self._corrected(request, base, latest)):
                request, cuts, failed = corrected, [*filter(self._passes, cuts)], 0.0
            elif not self._passes(latest):
                failed = share
            elif latest.allocation.is_smallest:
                return
            else:
                passed = min(share, latest.allocation.shares[TIME])

    def ranked(self, candidates: list[Candidate]) -> list[Candidate]:
        """The unchanged model always passes, and comes last."""
        original, *others = candidates
        passing = [x for x in others if self._passes(x) and self._evaluator.saves_anything(x)]
        return [*sorted(passing, key=lambda each: -each.timing.speedup), original]

    def _corrected(self, request: Request, base: Candidate, cut: Candidate) -> Request | None:
        """Where cutting weights lost far more than predicted, the other methods get their turn."""
        slow, losses = self._allocator.slow_methods, cut.allocation.losses
        predicted = sum(request.corrections[name] * x for name, x in losses.items() if x)
        is_misled = cut.edit.needs_repair and cut.divergence - base.divergence > _MISLED * predicted
        if not (is_misled and predicted and self._allocator.has_quick_methods) or self._was_misled:
            return None
        self._was_misled, factor = True, min((cut.divergence - base.divergence) / predicted, 1e6)
        changed = {name: request.corrections[name] * factor for name in slow}
        return replace(request, corrections={**request.corrections, **changed})

    def _left_out(self) -> frozenset[str]:
        allocator, pace = self._allocator, self._evaluator.pace
        if allocator.slow_methods and not pace.allows(Step.STATISTICS, Step.REPAIRED):
            self.notes.append(no_time_to_cut())
        elif allocator.slow_methods and not (allocator.is_thorough or pace.clock.is_limited):
            # Skipping unread rows alone saves too little to do without the slow methods.
            quick = Request(
                {}, {MACS: _FIRST_SHARE}, None, allocator.corrections(allocator.slow_methods)
            )
            self.notes += [cut_not_tried()] * allocator.allocate(quick).fits
        return allocator.slow_methods if self.notes else frozenset()

    def _passes(self, candidate: Candidate) -> bool:
        assert candidate.drop is not None
        # The deepest cut that seems to pass has probably been lucky, so cuts need a margin.
        drop = _cautious_drop(candidate) if candidate.edit.is_cut else candidate.drop.drop
        return max(drop, candidate.drop.worst_group) <= self._max_drop

    def _is_close(self, base: Candidate, cuts: list[Candidate]) -> bool:
        """Whether a cut has failed that is hardly faster than the fastest one that passed."""
        fastest = max(each.timing.speedup for each in (base, *filter(self._passes, cuts)))
        return any(x.timing.speedup < fastest * _CLOSE_ENOUGH for x in cuts if not self._passes(x))

    def _next_share(
        self, request: Request, base: Candidate, cuts: list[Candidate], passed: float, failed: float
    ) -> float | None:
        """Predict where the drop reaches its limit. Return None if the base leaves no room."""
        halfway = math.sqrt(passed * failed) if failed else min(passed**2, _FIRST_SHARE)
        known = [x for x in (base, *cuts) if 0 < _cautious_drop(x) < math.inf and x.divergence]
        if not (known and self._max_drop):
            return halfway
        # The drop grows about as the divergence does, and that as the predicted loss does.
        nearest = min(known, key=lambda x: abs(math.log(_cautious_drop(x) / self._max_drop)))
        room = nearest.divergence * self._max_drop / _cautious_drop(nearest) - base.divergence
        added = nearest.divergence - base.divergence
        allowed = room * sum(nearest.allocation.losses.values()) / added if added > 0 else room

        def is_allowed(share: float) -> bool:
            found = self._allocator.allocate(replace(request, limits={TIME: share}))
            return sum(found.losses.values()) <= allowed

        if not cuts and not is_allowed(_SHALLOWEST):
            return None
        # The prediction may move the next share only part of the way from the middle.
        low, high = (halfway * (passed / halfway) ** power for power in (-0.6, 0.6))
        for _ in range(4):
            middle = math.sqrt(low * high)
            low, high = (low, middle) if is_allowed(middle) else (middle, high)
        return high


def _cautious_drop(candidate: Candidate) -> float:
    assert candidate.drop is not None
    # The expected drop's error is so small that a wider margin costs little speed.
    errors = 1.645 if candidate.drop.is_expected else 1
    overall = candidate.drop.drop + errors * (candidate.drop.standard_error or 0)
    return max(overall, candidate.drop.worst_group)
