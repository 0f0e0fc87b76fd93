"""Timing models side by side, so that a busy machine slows all of them alike."""

import time
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np
from scipy.special import stdtrit

from secateurs._runtimes.turns import Instance, Opener, take_turns

# Where a model's memory happens to lie moves its time by some percent, so each is opened often.
ROUGH, SHORT, THOROUGH = 2, 4, 12  # the most instances of a timing
_LEAST_INSTANCES = SHORT
_PATIENCE_SECONDS = 10
# Half the width of the speed-up's interval, as a share of the speed-up.
_PRECISE = 0.015
_NOISY = 0.05
_BRIEF_BLOCKS = 3


@dataclass(frozen=True)
class Timing:
    """How long one model takes, beside the first of those that it was timed with.

    Attributes:
        latency_ms: The median time of a call in a steady loop. Over calls of several sizes, it is
            their mean.
        p95_ms: The time within which 95% of those calls ended.
        speedup: How many times as fast as the first model: the median ratio over the rounds.
        speedup_interval: The 95% interval of `speedup`.
        first_call_ms: The median time of a loop's first call, after the other models have run.
    """

    latency_ms: float
    p95_ms: float
    speedup: float
    speedup_interval: tuple[float, float]
    _: KW_ONLY
    first_call_ms: float | None = None

    @property
    def noisy(self) -> bool:
        """Whether the machine was too busy to give the speed-up within 5%."""
        return self.speedup_interval[1] > self.speedup * (1 + _NOISY)


@dataclass(frozen=True)
class TimingPair:
    """The original's timing and a candidate's, taken in turns."""

    original: Timing
    candidate: Timing
    _: KW_ONLY
    was_busy: bool = False  # whether other programs took much of the CPU meanwhile

    @property
    def speedup(self) -> float:
        return self.candidate.speedup


def faster(timing: Timing, gain: float) -> Timing:
    low, high = timing.speedup_interval
    times = timing.latency_ms / gain, timing.p95_ms / gain
    return Timing(*times, timing.speedup * gain, (low * gain, high * gain))


def time_side_by_side(openers: Sequence[Opener], most: int = THOROUGH) -> list[Timing]:
    return time_instances(lambda: take_turns([each() for each in openers]), most)


def time_briefly(openers: Sequence[Opener], seconds: float) -> list[Timing]:
    """Time for about so long, with each model opened only once."""
    models = [each() for each in openers]
    return _summary([take_turns(models, seconds / _BRIEF_BLOCKS) for _ in range(_BRIEF_BLOCKS)])


def time_instances(measure: Callable[[], Instance], most: int) -> list[Timing]:
    """Measure instances until the speed-ups are precise, or there are `most`."""
    give_up = time.perf_counter() + _PATIENCE_SECONDS
    instances = [measure() for _ in range(min(most, _LEAST_INSTANCES))]
    while (
        len(instances) < most
        and time.perf_counter() < give_up
        and _uncertainty(instances).max() > _PRECISE
    ):
        instances.append(measure())
    return _summary(instances)


def _summary(instances: list[Instance]) -> list[Timing]:
    rounds = [turns for each in instances for turns in each]
    speedups, margins = _speedups(rounds).tolist(), np.exp(_uncertainty(instances)).tolist()
    timings = []
    for turns, speedup, margin in zip(zip(*rounds, strict=True), speedups, margins, strict=True):
        passes = 1e3 * np.concatenate([steady for _, steady in turns])
        timing = Timing(
            latency_ms=float(np.median(passes, axis=0).mean()),
            p95_ms=float(np.quantile(passes, 0.95)),
            speedup=speedup,
            speedup_interval=(speedup / margin, speedup * margin),
            first_call_ms=1e3 * float(np.median([first for first, _ in turns])),
        )
        timings.append(timing)
    return timings


def _speedups(rounds: Instance) -> np.ndarray:
    seconds = np.array([[np.median(x, axis=0).mean() for _, x in turns] for turns in rounds])
    return np.median(seconds[:, :1] / seconds, axis=0)


def _uncertainty(instances: list[Instance]) -> np.ndarray:
    """Return half the interval of each log speed-up. An instance's rounds count as one sample."""
    logs, count = np.log([_speedups(rounds) for rounds in instances]), len(instances)
    return stdtrit(count - 1, 0.975) * logs.std(0, ddof=1) / count**0.5
