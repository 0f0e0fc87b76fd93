"""Measuring rungs, and keeping every measurement."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import count

from secateurs._progress import Progress
from secateurs._report.figures import Compression
from secateurs._runtimes.protocol import Artifact, QuantizationError, Runtime
from secateurs._runtimes.timing import ROUGH, SHORT, TimingPair
from secateurs._search.budget import SIZE, TIME, Budget
from secateurs._search.ladder import HARMLESS, Ladder, Rung
from secateurs._search.pace import Pace, Work
from secateurs._search.space import Candidate, SearchSpace
from secateurs._store.stages import cached_timing
from secateurs._store.workdir import Workdir

NOISE = 0.025  # the usual standard deviation of a timing, between one process and the next
# A loss, relative to the spread of the outputs, below which classifiers have lost under a point.
_SLIGHT = 0.03


@dataclass(eq=False)
class Trial:
    """What has been measured of one rung: on a draft, and then on the finished candidate."""

    rung: Rung
    artifact: Artifact | None = None
    candidate: Candidate | None = None
    loss: float = math.nan
    timings: list[TimingPair] = field(default_factory=list)  # of the draft and the candidate
    own_timings: list[TimingPair] = field(default_factory=list)  # of the candidate
    costs: dict[str, float] = field(default_factory=dict)  # the others, named as a budget's parts

    @property
    def timing(self) -> TimingPair:
        """The candidate's median timing, with an interval that covers the others."""
        ordered = sorted(self.own_timings, key=lambda each: each.speedup)
        median = ordered[(len(ordered) - 1) // 2]
        low, high = median.candidate.speedup_interval
        interval = min(low, ordered[0].speedup), max(high, ordered[-1].speedup)
        return replace(median, candidate=replace(median.candidate, speedup_interval=interval))

    @property
    def reached(self) -> dict[str, float]:
        """The candidate's costs, named as a budget's parts."""
        timing = self.timing.candidate
        return self.costs | {"speedup": timing.speedup, "latency_ms": timing.latency_ms}

    @property
    def compression(self) -> Compression:
        return (self.candidate and self.candidate.figures.compression) or Compression()


class Trials:
    def __init__(
        self,
        space: SearchSpace,
        runtime: Runtime,
        budget: Budget,
        pace: Pace,
        workdir: Workdir,
        progress: Progress,
    ) -> None:
        self.space, self.budget, self.pace, self.progress = space, budget, pace, progress
        self.ladder, self.notes = Ladder(space, pace), list[str]()
        self.runtime, self._workdir, self._numbers = runtime, workdir, count()
        self._trials: dict[frozenset, Trial] = {}
        self.count = 0  # of the calls of `measure`
        self._precisions: set[frozenset] = set()  # that have been tried
        self._original = self.finish(Rung())

    @property
    def original(self) -> Trial:
        """It is timed alone only if nothing has been timed beside it yet."""
        if not self._original.timings:
            self._time(self._original)
        return self._original

    def __iter__(self) -> Iterator[Trial]:
        return iter([*self._trials.values()])

    def of(self, rung: Rung) -> Trial | None:
        return self._trials.get(rung.key)

    def loss(self, rung: Rung) -> float:
        """Return the rung's loss: as measured if it is finished, and otherwise as predicted."""
        if (trial := self.of(rung)) and trial.candidate:
            return trial.loss
        return self._trials[rung.uncut.key].loss + self.ladder.loss(rung.cut)

    def loads(self, trial: Trial, cost: str) -> list[float]:
        """Divide each measurement of a cost by its limit. At 1 or less, the limit holds."""
        if cost == TIME:
            return [self.budget.time_load(each.candidate) for each in trial.timings]
        name = "size_mb" if cost == SIZE else cost
        return [trial.costs[name] / self.budget.given[name]]

    def has_missed(self, rung: Rung) -> bool:
        """Whether the rung is finished, and its candidate was measured as missing the budget."""
        trial = self.of(rung)
        return bool(trial and trial.candidate and self.budget.misses(trial.reached))

    def all_notes(self) -> list[str]:
        return [*self.notes, *self.space.notes, *self.ladder.notes]

    def start_from(self, uncut: Trial) -> Trial:
        """Predict the times of cuts from this uncut model's layers."""
        assert uncut.artifact is not None
        self.ladder.predict_times_from(uncut.artifact, uncut.timing.candidate.latency_ms)
        return uncut

    def forget_cuts(self) -> None:
        """Start again from the uncut models, since the space has changed."""
        self._trials = {key: x for key, x in self._trials.items() if not x.rung.cut.config}
        self._precisions, self.count = set(), 0
        self.ladder.start_over()

    def precisions(self, cost: str, is_enough: Callable[[Trial], bool]) -> Iterator[Trial]:
        """Finish the uncut model in each precision, with ever more layers left in float."""
        for options in self.space.precisions(cost):
            if (first := Rung(options[0]).key) in self._precisions:
                continue
            self._precisions.add(first)
            for rung in map(Rung, options):
                try:
                    trial = self.of(rung) or self.finish(rung)
                except QuantizationError as error:
                    self.notes.append(str(error))
                    break
                if not self.saves_anything(trial):
                    is_first = rung.key == first
                    self.notes += [f"{self._in_words(trial)}, so that was not used."] * is_first
                    del self._trials[rung.key]
                    break
                yield trial
                has_time = self.pace.allows(Work.QUANTIZED, Work.REDUCED)
                is_harmless = trial.loss <= HARMLESS and self.hardly_moves(trial)
                if is_harmless or not has_time or is_enough(trial):
                    break

    def hardly_moves(self, trial: Trial) -> bool:
        return trial.loss <= _SLIGHT * self.space.spread()

    def saves_anything(self, trial: Trial) -> bool:
        is_smaller = trial.costs["size_mb"] < self._original.costs["size_mb"]
        return trial.timing.speedup > 1 + NOISE or (is_smaller and SIZE in self.budget.costs)

    def measure(self, rung: Rung) -> None:
        """Measure the limited costs on a draft, or time a rung that has been measured again."""
        trial = self._trials.setdefault(rung.key, Trial(rung))
        self.count += 1
        if trial.candidate:
            return self._time(trial)
        if not trial.costs:
            trial.costs = self._counted(rung)
        if not {TIME, SIZE}.isdisjoint(self.budget.limited):
            self.progress.say("Trying a cut, for its time and size")
            with self.pace.timing(Work.DRAFT):
                trial.artifact = trial.artifact or self.space.draft(rung.config)
                trial.costs["size_mb"], speed = trial.artifact.size / 1e6, ""
                if TIME in self.budget.limited:
                    self._time(trial)
                    speed = f", {trial.timings[-1].speedup:.2f}x as fast"
                else:
                    trial.artifact = None  # It may be large, and has nothing more to tell.
            self.progress.tell(f"Measured a cut: {trial.costs['size_mb']:.4g} MB{speed}")

    def finish(self, rung: Rung, refines: bool = False) -> Trial:
        """Repair, build, time and score the rung."""
        with self.pace.timing(rung.work) if rung.config else nullcontext():
            candidate = self.space.finish(rung.config)
            trial = self._trials.setdefault(rung.key, Trial(rung))
            trial.candidate, trial.artifact = candidate, candidate.artifact
            trial.costs = self._counted(rung) | {"size_mb": candidate.artifact.size / 1e6}
            if rung.config:
                self.progress.say("Measuring the result")
                self._time(trial)
            if refines:
                self.refine(trial)
            trial.loss = self.space.loss(trial.candidate) if rung.config else 0
        trial.loss = math.inf if math.isnan(trial.loss) else trial.loss
        if rung.config:
            self.progress.tell(f"{self._in_words(trial)}, at {trial.costs['size_mb']:.4g} MB")
            self.ladder.reweight(rung.cut, trial.loss - self._trials[rung.uncut.key].loss)
        return trial

    def refine(self, trial: Trial) -> None:
        """The timings stand, since the shapes do."""
        assert trial.candidate is not None
        trial.candidate = self.space.refine(trial.candidate)
        trial.artifact = trial.candidate.artifact
        trial.costs |= self._counted(trial.rung) | {"size_mb": trial.candidate.artifact.size / 1e6}

    def _counted(self, rung: Rung) -> dict[str, float]:
        if not self.budget.counted:
            return {}
        own, whole = self.space.counts(rung.config), self.space.counts({})
        return {name: own[name] / max(whole[name], 1) for name in self.budget.counted}

    def _time(self, trial: Trial) -> None:
        original = self._original

        def measure() -> TimingPair:
            assert trial.artifact and original.artifact
            # Where a short timing leaves the choice in doubt, the search asks for another.
            instances = SHORT if trial.candidate and trial is not original else ROUGH
            return self.runtime.time(original.artifact, trial.artifact, instances)

        name = f"{next(self._numbers)}-{trial.rung.name}"
        trial.timings.append(timing := cached_timing(self._workdir, name, measure))
        trial.own_timings += [timing] * bool(trial.candidate)
        if not original.timings:
            original.timings.append(replace(timing, candidate=timing.original))
            original.own_timings += original.timings

    def _in_words(self, trial: Trial) -> str:
        used = trial.compression
        form = used.quantization or "float"
        form += f" with {len(used.float_layers)} layers in float" if used.float_layers else ""
        speed = (
            f"ran {trial.timing.speedup:.2f}x as fast, with" if self.runtime.is_timed else "gave"
        )
        return (
            f"In {form} the {'cut ' * bool(trial.rung.cut.config)}model {speed} outputs that "
            f"moved by {trial.loss**0.5:.1%}"
        )
