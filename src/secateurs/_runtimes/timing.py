"""Timing models side by side, so that a busy machine slows all of them alike."""

import time
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from statistics import median

import numpy as np
from scipy.special import stdtrit

Run = Callable[[], object]
Opener = Callable[[], Run]  # opens a model anew
# The seconds of each call, by round and by model, from one opening of the models.
Instance = list[list[list[float]]]

# Where a model's memory happens to lie moves its time by some percent, so each is opened often.
_LEAST_INSTANCES = 4
_MOST_INSTANCES = 12
_SECONDS_EACH_INSTANCE = 0.4
_PATIENCE_SECONDS = 10
_LEAST_ROUNDS = 5
# Calls as long as a whole generation average their own noise, and would take minutes to time.
_LONG_ROUND_SECONDS, _LEAST_LONG_ROUNDS = 1, 2
_SECONDS_EACH_TURN = 0.008
_SLOW_CALL_SECONDS = 0.1
# Half the width of the speed-up's interval, as a share of the speed-up.
_PRECISE = 0.015
_NOISY = 0.05
_BRIEF_ROUNDS, _BRIEF_BLOCKS = (3, 300), 6
_LEAST_LAYER_RUNS, _MOST_LAYER_RUNS, _SECONDS_FOR_LAYERS = 6, 60, 1.5


@dataclass(frozen=True)
class Timing:
    """How long one model takes, beside the first of those that it was timed with.

    Attributes:
        latency_ms: The median time of a call.
        p95_ms: The time within which 95% of the calls ended.
        speedup: How many times as fast as the first model: the median ratio over the rounds.
        speedup_interval: The 95% interval of `speedup`.
    """

    latency_ms: float
    p95_ms: float
    speedup: float
    speedup_interval: tuple[float, float]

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


def time_side_by_side(
    openers: Sequence[Opener], seconds: float | None = None, is_rough: bool = False
) -> list[Timing]:
    """Time until the speed-ups are precise, or for about `seconds` with each model opened once.

    A rough timing stops at the least number of instances, however much they differ.
    """
    if seconds is None:
        return time_instances(lambda: take_turns([each() for each in openers]), is_rough)
    return _summary(_for_a_while([each() for each in openers], seconds))


def time_instances(measure: Callable[[], Instance], is_rough: bool = False) -> list[Timing]:
    """Measure more instances until the speed-ups are precise, or patience ends."""
    instances: list[Instance] = []
    give_up = time.perf_counter() + (0 if is_rough else _PATIENCE_SECONDS)
    while len(instances) < _LEAST_INSTANCES or (
        len(instances) < _MOST_INSTANCES
        and time.perf_counter() < give_up
        and _uncertainty(instances).max() > _PRECISE
    ):
        instances.append(measure())
    return _summary(instances)


def take_turns(runs: Sequence[Run], seconds_each: float = _SECONDS_EACH_TURN) -> Instance:
    turn = partial(_turn, seconds=seconds_each)
    is_long = sum(sum(turn(run)) for run in runs) > _LONG_ROUND_SECONDS
    for run in [] if is_long else runs:
        turn(run)
    least = _LEAST_LONG_ROUNDS if is_long else _LEAST_ROUNDS
    rounds: Instance = []
    end = time.perf_counter() + _SECONDS_EACH_INSTANCE
    while len(rounds) < least or time.perf_counter() < end:
        rounds.append([*map(turn, runs)])
    return rounds


def time_in_sequence(runs: Sequence[Run]) -> list[list[float]]:
    """Return the milliseconds of several calls of each run. They follow each other, so that
    their weights compete for the caches as the layers of a model do."""
    rounds: list[list[float]] = []
    repeat_briefly(lambda: rounds.append([1e3 * _seconds(run) for run in runs]))
    return np.array(rounds).T.tolist()


def repeat_briefly(run: Run) -> None:
    end = time.perf_counter() + _SECONDS_FOR_LAYERS
    for count in range(_MOST_LAYER_RUNS):
        if count < _LEAST_LAYER_RUNS or time.perf_counter() < end:
            run()


def _summary(instances: list[Instance]) -> list[Timing]:
    rounds = [turns for each in instances for turns in each]
    calls = [np.concatenate(turns) for turns in zip(*rounds, strict=True)]
    speedups = _speedups(rounds).tolist()
    margins = np.exp(_uncertainty(instances)).tolist()
    return [
        Timing(
            latency_ms=1e3 * float(np.median(times)),
            p95_ms=1e3 * float(np.quantile(times, 0.95)),
            speedup=speedup,
            speedup_interval=(speedup / margin, speedup * margin),
        )
        for times, speedup, margin in zip(calls, speedups, margins, strict=True)
    ]


def _for_a_while(runs: list[Run], seconds: float) -> list[Instance]:
    """Return the rounds in blocks, because neighbouring rounds share their noise."""
    end = time.perf_counter() + seconds
    for run in runs:
        run()
    rounds: Instance = []
    least, most = _BRIEF_ROUNDS
    while len(rounds) < least or (len(rounds) < most and time.perf_counter() < end):
        rounds.append([[_seconds(run)] for run in runs])
    blocks = np.array_split(np.array(rounds), min(_BRIEF_BLOCKS, len(rounds)))
    return [each.tolist() for each in blocks]


def _speedups(rounds: Instance) -> np.ndarray:
    seconds = np.array([[*map(median, turns)] for turns in rounds])
    return np.median(seconds[:, :1] / seconds, axis=0)


def _uncertainty(instances: list[Instance]) -> np.ndarray:
    """Return half the interval of each log speed-up. An instance's rounds count as one sample."""
    logs, count = np.log([_speedups(rounds) for rounds in instances]), len(instances)
    return stdtrit(count - 1, 0.975) * logs.std(0, ddof=1) / count**0.5


def _turn(run: Run, seconds: float) -> list[float]:
    """Time a few calls. The first only refills the caches that the other models emptied."""
    times: list[float] = []
    while sum(times[1:]) <= seconds and sum(times[:1]) < _SLOW_CALL_SECONDS:
        times.append(_seconds(run))
    return times[1:] or times


def _seconds(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
