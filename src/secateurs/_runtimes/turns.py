"""Running models in turns. The processes that do only this must start quickly.

Each model's turn is a plain loop of calls, as a user would run it. Only its steady state counts: a
model that fits the CPU's cache gets up to twice as fast over its first twenty calls.
"""

import time
from collections.abc import Callable, Sequence

import numpy as np

Run = Callable[[], object]
Opener = Callable[[], Sequence[Run]]  # opens a model anew, and gives a run for each timed call
# The seconds of a turn's first call, and then of its steady calls by pass through the workload.
Turn = tuple[float, list[list[float]]]
Instance = list[list[Turn]]  # by round and by model, from one opening of the models


class DeviceSeconds(float):
    """What a run returns if a GPU has timed it."""


_SECONDS_EACH_INSTANCE = 0.4
# A loop ends after so many calls or seconds. Slower models do not fit a cache, and settle at once.
_LOOP_CALLS, _LOOP_SECONDS = 20, 0.1
_LEAST_LAYER_RUNS, _MOST_LAYER_RUNS, _SECONDS_FOR_LAYERS = 6, 60, 1.5


def take_turns(models: Sequence[Sequence[Run]], seconds: float | None = None) -> Instance:
    end = time.perf_counter() + (_SECONDS_EACH_INSTANCE if seconds is None else seconds)
    rounds: Instance = []
    while not rounds or time.perf_counter() < end:
        rounds.append([*map(_turn, models)])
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


def _turn(runs: Sequence[Run]) -> Turn:
    warm_up = _loop(runs, 1)
    return warm_up[0], np.reshape(_loop(runs, len(runs)), (-1, len(runs))).tolist()


def _loop(runs: Sequence[Run], multiple: int) -> list[float]:
    """Go round the runs, for a number of calls that `multiple` divides."""
    times = [_seconds(runs[0])]
    while len(times) % multiple or (len(times) < _LOOP_CALLS and sum(times) < _LOOP_SECONDS):
        times.append(_seconds(runs[len(times) % len(runs)]))
    return times


def _seconds(run: Run) -> float:
    start = time.perf_counter()
    found = run()
    return float(found) if isinstance(found, DeviceSeconds) else time.perf_counter() - start
