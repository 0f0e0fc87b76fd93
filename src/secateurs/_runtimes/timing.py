"""Timing two models side by side, so that a busy machine slows both alike."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.stats import binom

# Opens a model anew, and returns the call to time.
Opener = Callable[[], Callable[[], object]]

_INSTANCES = 3  # where a model's memory happens to lie moves its time by some percent
_LEAST_ROUNDS = 6
_SECONDS_EACH_INSTANCE = 0.6
_SECONDS_EACH_TURN = 0.008


@dataclass(frozen=True)
class Comparison:
    original_ms: float
    candidate_ms: float
    speedup: float  # the median of the rounds' ratios
    interval: tuple[float, float]  # 95%, of that median


def compare_speed(original: Opener, candidate: Opener) -> Comparison:
    rounds = np.array(
        [each for _ in range(_INSTANCES) for each in _rounds(original(), candidate())]
    )
    ratios = np.sort(rounds[:, 0] / rounds[:, 1])
    outside = max(0, int(binom.ppf(0.025, len(ratios), 0.5)) - 1)
    original_ms, candidate_ms = (1e3 * np.median(rounds, axis=0)).tolist()
    interval = float(ratios[outside]), float(ratios[-1 - outside])
    return Comparison(original_ms, candidate_ms, float(np.median(ratios)), interval)


def _rounds(first: Callable[[], object], second: Callable[[], object]) -> list[tuple[float, float]]:
    for run in (first, second) * 2:
        _turn(run)
    rounds: list[tuple[float, float]] = []
    end = time.perf_counter() + _SECONDS_EACH_INSTANCE
    while len(rounds) < _LEAST_ROUNDS or time.perf_counter() < end:
        rounds.append((_turn(first), _turn(second)))
    return rounds


def _turn(run: Callable[[], object]) -> float:
    """The median of a few calls. The first only refills the caches that the other model emptied."""
    times: list[float] = []
    while sum(times) < _SECONDS_EACH_TURN or (len(times) < 4 and sum(times) < 0.2):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return float(np.median(times[1:] or times))
