"""Timing two models that are open already, in the little time that an audit can spare."""

import time

import numpy as np
from scipy.special import stdtrit

from secateurs._runtimes.timing import Run, Timing

_BLOCKS = 6  # of rounds. Neighbouring rounds share their noise, so blocks give the interval.
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 300


def time_briefly(original: Run, candidate: Run, seconds: float) -> list[Timing]:
    end = time.perf_counter() + seconds
    original(), candidate()
    rounds: list[list[float]] = []
    while len(rounds) < _LEAST_ROUNDS or (time.perf_counter() < end and len(rounds) < _MOST_ROUNDS):
        rounds.append([_timed(original), _timed(candidate)])
    times = np.array(rounds)
    logs = np.log(times[:, 0] / times[:, 1])
    blocks = [np.median(block) for block in np.array_split(logs, min(_BLOCKS, len(logs)))]
    error = np.std(blocks, ddof=1) / len(blocks) ** 0.5
    speedup, margin = np.exp([np.median(logs), stdtrit(len(blocks) - 1, 0.975) * error]).tolist()
    before, after = (1e3 * np.quantile(times, [0.5, 0.95], axis=0).T).tolist()
    return [
        Timing(before[0], before[1], 1.0, (1.0, 1.0)),
        Timing(after[0], after[1], speedup, (speedup / margin, speedup * margin)),
    ]


def _timed(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start
