"""Timing models side by side, so that a busy machine slows all of them alike."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import t as student

Run = Callable[[], object]
Opener = Callable[[], Run]  # opens a model anew

# Where a model's memory happens to lie moves its time by some percent, so each is opened often.
_LEAST_INSTANCES = 4
_MOST_INSTANCES = 12
_SECONDS_EACH_INSTANCE = 0.4
_PATIENCE_SECONDS = 10
_LEAST_ROUNDS = 5
# Calls as long as a whole generation average their own noise, and would take minutes to time.
_LONG_ROUND_SECONDS, _LEAST_LONG_ROUNDS = 1, 2
_SECONDS_EACH_TURN = 0.008
_SLOW_CALL_SECONDS = 0.02
# Half the width of the speed-up's interval, as a share of the speed-up.
_PRECISE = 0.015
_NOISY = 0.05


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


def time_side_by_side(openers: Sequence[Opener]) -> list[Timing]:
    instances: list[np.ndarray] = []  # each (rounds, models)
    calls: list[list[float]] = [[] for _ in openers]
    give_up = time.perf_counter() + _PATIENCE_SECONDS
    while len(instances) < _LEAST_INSTANCES or (
        len(instances) < _MOST_INSTANCES
        and time.perf_counter() < give_up
        and _uncertainty(instances).max() > _PRECISE
    ):
        instances.append(_rounds([each() for each in openers], calls))
    speedups = _speedups(np.concatenate(instances)).tolist()
    margins = np.exp(_uncertainty(instances)).tolist()
    return [
        Timing(
            latency_ms=1e3 * float(np.median(seconds)),
            p95_ms=1e3 * float(np.quantile(seconds, 0.95)),
            speedup=speedup,
            speedup_interval=(speedup / margin, speedup * margin),
        )
        for seconds, speedup, margin in zip(calls, speedups, margins, strict=True)
    ]


def _speedups(rounds: np.ndarray) -> np.ndarray:
    return np.median(rounds[:, :1] / rounds, axis=0)


def _uncertainty(instances: list[np.ndarray]) -> np.ndarray:
    """Of the logarithms of the speed-ups. The rounds of one instance are not independent."""
    logs, count = np.log([_speedups(rounds) for rounds in instances]), len(instances)
    return student.ppf(0.975, count - 1) * logs.std(0, ddof=1) / count**0.5


def _rounds(runs: list[Run], calls: list[list[float]]) -> np.ndarray:
    is_long = sum(sum(_turn(run)) for run in runs) > _LONG_ROUND_SECONDS
    for run in [] if is_long else runs:
        _turn(run)
    least = _LEAST_LONG_ROUNDS if is_long else _LEAST_ROUNDS
    rounds: list[list[float]] = []
    end = time.perf_counter() + _SECONDS_EACH_INSTANCE
    while len(rounds) < least or time.perf_counter() < end:
        turns = [_turn(run) for run in runs]
        rounds.append([float(np.median(turn)) for turn in turns])
        for seconds, turn in zip(calls, turns, strict=True):
            seconds += turn
    return np.array(rounds)


def _turn(run: Run) -> list[float]:
    """A few calls. The first only refills the caches that the other models emptied."""
    times: list[float] = []
    while sum(times[1:]) < _SECONDS_EACH_TURN and sum(times[:1]) < _SLOW_CALL_SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return times[1:] or times
