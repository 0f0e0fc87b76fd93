"""Finding the choice that meets a budget. Predictions propose, and measurements decide."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from torch import nn

from secateurs._costs.budget import MACS, PARAMS, SIZE, TIME, Budget
from secateurs._data.decoders import Passage
from secateurs._data.models import count_parameters
from secateurs._generation.audit import score_tokens
from secateurs._generation.choices import LOSS, Choice, TypeAllocator
from secateurs._generation.cutting import cut_model
from secateurs._generation.files import Builder, Files
from secateurs._generation.rounding import Rounder
from secateurs._graph.surgery.plan import Plan
from secateurs._runtimes.timing import TimingPair
from secateurs._search.cost_trials import MARGINS
from secateurs._store.stages import cached_timing

T = TypeVar("T")

_MOST_DRAFTS, _MOST_ROUNDINGS = 5, 3
_DRAFT_SECONDS = 2.0
_SPARE_BYTES = 512  # for the settings that a cut adds, and for alignment
_AIMED_DROP, _SNUG_DROP = 0.8, 0.55  # shares of `max_drop`
_DROP_EACH_NAT = {"divergence": 1, "perplexity": 20, "agreement": 4}  # before any is measured


@dataclass(frozen=True, eq=False)
class Candidate:
    choice: Choice
    model: nn.Module
    plan: Plan
    files: Files | None  # Of several processes, only the first writes them.
    size: int
    timing: TimingPair


@dataclass
class Search:
    budget: Budget
    allocator: TypeAllocator
    builder: Builder
    rounder: Rounder
    validation: Sequence[Passage]  # which steer a search for `max_drop` alone
    metric: str
    _timings: int = 0

    def run(self) -> Candidate:
        """Return the best candidate, or the closest if none meets the budget."""
        return self._within_drop() if self.budget.wants_fastest else self._within_costs()

    def counts(self, choice: Choice, model: nn.Module) -> dict[str, float]:
        macs = choice.cost(MACS) / self.allocator.whole.cost(MACS)
        return {MACS: macs, PARAMS: count_parameters(model) / count_parameters(self.builder.model)}

    def misses(self, candidate: Candidate) -> dict[str, float]:
        timing = candidate.timing.candidate
        return self.budget.misses(
            speedup=timing.speedup,
            latency_ms=timing.latency_ms,
            size_mb=candidate.size / 1e6,
            **self.counts(candidate.choice, candidate.model),
        )

    def _within_costs(self) -> Candidate:
        limits = self._counted_limits()
        if self.budget.is_timed:
            limits[TIME] = self._time_limit(limits)
        for _ in range(_MOST_ROUNDINGS):
            started, choice = self._clock_now(), self.allocator.best(LOSS, limits)
            candidate = self._finished(choice or self._closest(limits))
            if choice is None or not self.misses(candidate) or not self._has_time_for(started):
                break
            slack = self.budget.slack(candidate.size, candidate.timing.candidate)
            for name in (each for each in slack if slack[each] < 1):
                limits[name] = choice.cost(name) * slack[name] / MARGINS[name].aim
        return candidate

    def _counted_limits(self) -> dict[str, float]:
        """The limits are on the matrices, so what the model holds beside those is taken off."""
        whole, limits, counted = self.allocator.whole, {}, self.budget.counted
        if self.budget.size_mb is not None:
            limits[SIZE] = self.budget.size_mb * 1e6 - self._other_bytes() - _SPARE_BYTES
        if MACS in counted:
            limits[MACS] = counted[MACS] * whole.cost(MACS)
        if PARAMS in counted:
            limits[PARAMS] = whole.cost(PARAMS) - (1 - counted[PARAMS]) * count_parameters(
                self.builder.model
            )
        return {name: x for name, x in limits.items() if x < whole.cost(name)}

    def _other_bytes(self) -> float:
        smallest = self.allocator.smallest_uncut
        return self._on_leader(lambda: self._draft(smallest).size) - smallest.cost(SIZE)

    def _time_limit(self, others: dict[str, float]) -> float:
        """Correct the limit on the predicted time until a draft is just fast enough."""
        margin, points = MARGINS[TIME], list[tuple[float, float]]()
        limit = 1 / (self.budget.speedup or 1) / margin.aim
        for _ in range(_MOST_DRAFTS):
            found = self.allocator.best(LOSS, {**others, TIME: limit})
            choice = found or self._closest({**others, TIME: limit})
            timing = self._timed(lambda: self._draft(choice), choice, _DRAFT_SECONDS)  # noqa: B023
            points.append(
                (choice.cost(TIME), slack := self.budget.slack(1, timing.candidate)[TIME])
            )
            is_unchanged = not choice.types and choice.cost(LOSS) == 0
            if slack >= margin.least and (slack <= margin.most or is_unchanged):
                return limit if found else points[-1][0] * 1.001
            if found is None and slack < 1:
                break
            near = [(x, s) for x, s in points if abs(math.log(s / margin.aim)) < 0.2] or points[-1:]
            limit = sum(x * s for x, s in near) / len(near) / margin.aim
            if len(near) > 2:
                break
        return limit

    def _closest(self, limits: dict[str, float]) -> Choice:
        """Return the choice that costs least, in the cost that is furthest out of reach."""
        least = {name: self.allocator.cheapest(name) for name in limits}
        return least[max(limits, key=lambda x: least[x].cost(x) / max(limits[x], 1e-30))]

    def _within_drop(self) -> Candidate:
        allowed, best = self.budget.max_drop or 0, None
        limit = _AIMED_DROP * allowed / _DROP_EACH_NAT[self.metric]
        tried: set[str] = set()
        for _ in range(_MOST_ROUNDINGS):
            started, choice = self._clock_now(), self.allocator.best(TIME, {LOSS: limit})
            if choice is None or choice.key in tried:
                break
            tried.add(choice.key)
            drop = self._drop(candidate := self._finished(choice))
            if drop <= allowed and (best is None or candidate.timing.speedup > best.timing.speedup):
                best = candidate
            if _SNUG_DROP * allowed <= drop <= allowed or not self._has_time_for(started):
                break
            limit = choice.cost(LOSS) * min(_AIMED_DROP * allowed / max(drop, 1e-12), 8)
        return best or self._finished(self.allocator.whole)

    def _drop(self, candidate: Candidate) -> float:
        """Return the drop with one standard error added."""

        def measure() -> float:
            assert candidate.files is not None
            sides = self.rounder.stack, candidate.files.open()
            paired = score_tokens(*sides, self.validation, self.builder.progress).compared(
                self.metric
            )
            self.builder.progress.tell(
                f"At {candidate.timing.speedup:.2f}x, the drop is {paired.drop:.3g}"
            )
            return (
                math.inf if math.isnan(paired.drop) else paired.drop + (paired.standard_error or 0)
            )

        return self._on_leader(measure)

    def _cut(self, choice: Choice, refitted: dict) -> tuple[nn.Module, Plan]:
        rounder = self.rounder
        return cut_model(self.builder.model, rounder.stack, rounder.sensitivity, choice, refitted)

    def _draft(self, choice: Choice) -> Files:
        self.builder.progress.say("Trying a choice, for its time and size")
        kept = choice.tokens.ids if choice.tokens else None
        return self.builder.draft(self._cut(choice, {})[0], choice.types.get, kept)

    def _finished(self, choice: Choice) -> Candidate:
        weights, files = self.rounder(choice), None
        model, plan = self._cut(choice, weights.refitted)
        self.builder.progress.say("Writing and timing the result")
        if self.rounder.group.is_leader:
            files = self.builder.build(model, weights, choice.tokens.ids if choice.tokens else None)
        size = self._on_leader(lambda: files.size if files else 0)
        candidate = Candidate(choice, model, plan, files, size, self._timed(lambda: files, choice))
        if self.misses(candidate).keys() & {"speedup", "latency_ms"}:
            # Its draft passed, and two more timings cost less than another rounding.
            timings = [candidate.timing, *(self._timed(lambda: files, choice) for _ in range(2))]
            candidate = replace(candidate, timing=sorted(timings, key=lambda x: x.speedup)[1])
        return candidate

    def _timed(
        self, files: Callable[[], Files | None], choice: Choice, seconds: float | None = None
    ) -> TimingPair:
        def measure() -> TimingPair:
            built = files()
            assert built is not None
            timing = self.builder.time(built, seconds)
            self.builder.progress.tell(
                f"Measured: {built.size / 1e6:.4g} MB, {timing.speedup:.2f}x as fast"
            )
            return timing

        self._timings += 1
        name = f"{self._timings}-{choice.key}"
        return self._on_leader(lambda: cached_timing(self.rounder.workdir, name, measure))

    def _on_leader(self, measure: Callable[[], T]) -> T:
        group = self.rounder.group
        return group.broadcast(measure() if group.is_leader else None)

    def _clock_now(self) -> float:
        return self.builder.progress.clock.elapsed

    def _has_time_for(self, started: float) -> bool:
        """Whether the step that began then fits once more, with time left for the report."""
        return self.builder.progress.clock.left > 1.5 * (self._clock_now() - started)
