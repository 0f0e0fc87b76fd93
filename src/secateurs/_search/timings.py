"""The search's timings, each of which is taken again if it contradicts its neighbours."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count

from secateurs._costs.latency import LatencyModel, measure_latency
from secateurs._progress import Progress
from secateurs._runtimes.protocol import Artifact, Runtime
from secateurs._runtimes.timing import Timing, TimingPair
from secateurs._store.stages import cached_timing
from secateurs._store.workdir import Workdir

_CONTRADICTION = 1.18  # the ratio of two speeds that should have been equal


@dataclass(eq=False)
class Readings:
    """All the timings of one artifact."""

    artifact: Artifact
    key: str
    is_rough: bool = False  # as suits a draft, whose timing is pooled with those of others
    pairs: list[TimingPair] = field(default_factory=list)

    @property
    def timing(self) -> TimingPair:
        """The latest reading, or the median where two disagreed and a third was taken."""
        if len(self.pairs) < 3:
            return self.pairs[-1]
        return sorted(self.pairs, key=lambda pair: pair.speedup)[len(self.pairs) // 2]


class Timer:
    def __init__(
        self, runtime: Runtime, original: Artifact, workdir: Workdir, progress: Progress
    ) -> None:
        self._runtime, self._original = runtime, original
        self._workdir, self._progress = workdir, progress
        self._numbers = count()
        self._latencies: dict[Readings, LatencyModel] = {}

    @cached_property
    def original(self) -> Readings:
        return self._add_reading(Readings(self._original, "original"))

    def time(self, artifact: Artifact, key: str, is_rough: bool = False) -> Readings:
        if artifact is self._original:
            return self.original
        return self._add_reading(Readings(artifact, key, is_rough))

    def latency(self, uncut: Readings) -> LatencyModel:
        if uncut not in self._latencies:
            self._progress.say("Timing the layers")
            total_ms = uncut.timing.candidate.latency_ms
            self._latencies[uncut] = measure_latency(self._runtime, uncut.artifact, total_ms)
        return self._latencies[uncut]

    def retake_strays(
        self, trials: Sequence[tuple[float, Readings]], speed: Callable[[Timing], float]
    ) -> None:
        """Time again, once, each trial that contradicts both its neighbours.

        A trial comes with its predicted share of the uncut model's time. If predictions and timings
        were exact, that share times the measured speed would be the same for all the trials.
        """
        ordered = sorted(trials, key=lambda trial: trial[0])
        levels = [share * speed(each.timing.candidate) for share, each in ordered]
        for number, (_, readings) in enumerate(ordered):
            neighbours = [*levels[:number][-1:], *levels[number + 1 :][:1]]
            # Against one neighbour alone, the prediction is as likely to be wrong as the timing.
            times = 3 - len(neighbours)
            is_stray = neighbours and all(_differ(levels[number], x, times) for x in neighbours)
            if is_stray and len(readings.pairs) == 1 and readings is not self.original:
                self._progress.say("A timing contradicts its neighbours, so it is taken again")
                first, second = (speed(x.candidate) for x in self._add_reading(readings).pairs)
                if _differ(first, second):
                    self._add_reading(readings)

    def settle(self, readings: Readings) -> None:
        """Bring the readings up to three, so that their median counts."""
        while len(readings.pairs) < 3:
            self._add_reading(readings)

    def _add_reading(self, readings: Readings) -> Readings:
        def measure() -> TimingPair:
            return self._runtime.time(self._original, readings.artifact, readings.is_rough)

        name = f"{next(self._numbers)}-{readings.key}"
        readings.pairs.append(cached_timing(self._workdir, name, measure))
        return readings


def _differ(first: float, second: float, times: int = 1) -> bool:
    return abs(math.log(first / second)) > times * math.log(_CONTRADICTION)
