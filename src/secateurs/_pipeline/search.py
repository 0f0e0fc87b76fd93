"""Correcting the cut until a measured budget holds, without cutting more than it needs.

Time does not depend on the weights' values, so the search times cuts that have not been repaired.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from secateurs._pipeline.choices import Allowance, Choice, Chooser
from secateurs._pipeline.job import Job
from secateurs._pipeline.precision import Precision
from secateurs._runtimes.deployment import Deployment
from secateurs._runtimes.timing import Timing
from secateurs._store.stages import digest, kept_timings

_TRIES = 6  # after which the best so far will do
_MOST_TRIES = 12
# How far beyond the budget to land: the least, the aim and the most. Timed again, a cut that only
# just met it would miss every other time.
MARGINS = {"time": (1.04, 1.06, 1.095), "weight_bytes": (1.0, 1.005, 1.03)}


@dataclass(frozen=True)
class _Trial:
    choice: Choice
    slack: dict[str, float]


class Search:
    def __init__(
        self, job: Job, choose: Chooser, uncut: Precision, deploy: Callable[[Choice], Deployment]
    ) -> None:
        self._job, self._budget, self._choose, self._deploy = job, job.budget, choose, deploy
        self._uncut = uncut
        self._trials: list[_Trial] = []
        self._whole = job.budget.slack(uncut.deployment.size, uncut.timings[1])
        self._margins = {name: MARGINS[name] for name in self._whole}

    def best(self) -> Choice:
        """The largest cut model that meets the budget with a margin, or else the closest."""
        if not self._budget.is_measured:
            return self._choose(Allowance())
        for _ in range(_MOST_TRIES):
            choice = self._choose(
                Allowance(**{name: self._next_share(name) for name in self._margins})
            )
            if choice.is_whole and not self._trials and self._passes(_Trial(choice, self._whole)):
                return choice
            repeated = any(np.array_equal(choice.sizes, each.choice.sizes) for each in self._trials)
            if repeated and self._passing():
                break
            trial = self._measure(choice)
            if choice.is_narrowest and not self._passes(trial):
                break
            if self._is_snug(trial) or (self._passing() and len(self._trials) >= _TRIES):
                break
        if passing := self._passing():
            return max(passing, key=lambda trial: sum(vars(trial.choice.used).values())).choice
        return max(self._trials, key=lambda trial: min(trial.slack.values())).choice

    def allowance_of(self, choice: Choice) -> Allowance:
        """What it uses of the costs that steer this budget."""
        return Allowance(**{name: getattr(choice.used, name) for name in self._margins})

    def revise(self, choice: Choice, candidate: Deployment, timing: Timing) -> bool:
        """Take in a final measurement that missed. False if trying again could not help."""
        self._trials = [trial for trial in self._trials if trial.choice is not choice]
        self._trials.append(trial := _Trial(choice, self._budget.slack(candidate.size, timing)))
        stuck = any(each.choice.is_narrowest and not self._passes(each) for each in self._trials)
        return not self._passes(trial) and not stuck

    def _measure(self, choice: Choice) -> _Trial:
        job, candidate, timing, speed = self._job, self._deploy(choice), None, ""
        if self._budget.is_timed:
            name = digest(len(self._trials), choice.sizes)
            here = kept_timings(job.workdir, name, lambda: candidate.against(job.original))
            timing = self._uncut.on_target(here, choice)[1]
            speed = f", {timing.latency_ms:.3g} ms, {timing.speedup:.2f}x as fast"
        job.progress.say(f"Measured a cut: {candidate.size / 1e6:.3g} MB{speed}")
        self._trials.append(_Trial(choice, self._budget.slack(candidate.size, timing)))
        return self._trials[-1]

    def _passes(self, trial: _Trial) -> bool:
        return all(trial.slack[name] >= least for name, (least, _, _) in self._margins.items())

    def _passing(self) -> list[_Trial]:
        return [trial for trial in self._trials if self._passes(trial)]

    def _is_snug(self, trial: _Trial) -> bool:
        tight = any(trial.slack[name] <= most for name, (_, _, most) in self._margins.items())
        return self._passes(trial) and (tight or trial.choice.is_whole)

    def _next_share(self, name: str) -> float:
        points = [(getattr(each.choice.used, name), each.slack[name]) for each in self._trials]
        return next_share([(1.0, self._whole[name]), *points], *self._margins[name][:2])


def next_share(points: list[tuple[float, float]], least: float, aim: float) -> float:
    """The share of a cost at which the slack should reach `aim`, given (share, slack) so far."""
    failing = [point for point in points if point[1] < least]
    if not failing:
        return 1.0
    high, high_slack = min(failing)
    passing = [point for point in points if point[1] >= least and point[0] < high]
    # What is measured is the inverse of the slack, and is about linear in the share.
    if passing:
        low, low_slack = max(passing)
        part = (1 / aim - 1 / low_slack) / (1 / high_slack - 1 / low_slack)
        return low + float(np.clip(part, 0.1, 0.9)) * (high - low)
    slope = (1 / points[0][1] - 1 / high_slack) / (1 - high) if high < 1 else 1 / high_slack
    step = (1 / high_slack - 1 / aim) / slope if slope > 0 else high
    # Steps grow with each failure, so that a budget out of reach is soon known to be.
    boldness = len(failing) - 1
    return high - float(
        np.clip(
            step,
            high * min(1, 0.01 * 2**boldness),
            high * min(1, 0.6 + 0.2 * boldness) if high < 1 else 1,
        )
    )
