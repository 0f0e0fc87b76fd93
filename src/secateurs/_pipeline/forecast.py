"""From times taken here to those that a profile predicts for another machine.

A cut is still timed here, which catches what the cost model misses on any machine. That time is
then corrected by how differently the two machines' cost models see the cut.
"""

from dataclasses import dataclass, replace
from functools import cached_property

from secateurs._costs.latency import Latency, measure_latency, profiled_latency
from secateurs._pipeline.choices import Choice
from secateurs._pipeline.job import Job
from secateurs._runtimes.profile import Profile
from secateurs._runtimes.timing import Timing


@dataclass(frozen=True)
class Forecast:
    """For one precision."""

    job: Job
    profile: Profile
    uncut: Timing  # here
    gain: float  # the uncut model's speed-up there, as a multiple of that here
    in_int8: frozenset[str] = frozenset()

    @cached_property
    def there(self) -> Latency:
        total_ms = self.profile.latency_ms / (self.uncut.speedup * self.gain)
        job = self.job
        return profiled_latency(job.analysis, job.original, total_ms, self.in_int8, self.profile)

    @cached_property
    def _here(self) -> Latency:
        job = self.job
        return measure_latency(job.analysis, job.original, self.uncut.latency_ms, self.in_int8)

    def timings(self, here: list[Timing], choice: Choice | None = None) -> list[Timing]:
        gain = self.gain
        if choice and not choice.is_whole:
            local, remote = (
                each.cost(choice.analysis)(choice.sizes) / each.total_ms
                for each in (self._here, self.there)
            )
            gain *= local / remote
        return [self._moved(here[0], 1), self._moved(here[1], gain)]

    def _moved(self, timing: Timing, gain: float) -> Timing:
        (low, high), speedup = timing.speedup_interval, timing.speedup * gain
        ms = self.profile.latency_ms / speedup
        p95_ms = timing.p95_ms * ms / timing.latency_ms
        moved = replace(timing, latency_ms=ms, p95_ms=p95_ms, speedup=speedup)
        return replace(moved, speedup_interval=(low * gain, high * gain))
