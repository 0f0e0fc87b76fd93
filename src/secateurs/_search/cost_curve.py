"""One curve of a measured cost against the predicted one, fitted to all the measurements.

It is a Gaussian process on their logarithms. So neighbouring rungs share their evidence, a plateau
is learnt from two rungs on it, and a rung that is slower than its neighbours can stay so.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from secateurs._search.budget import TIME
from secateurs._search.ladder import Rung
from secateurs._search.trials import NOISE, Trials

# At half of the uncut cost, predictions are off by about this much, and smoothly so.
_DRIFT = 0.3
# What a single rung adds of its own: kernels are faster at some widths, and a file has headers.
_ROUGHNESS = {TIME: 0.03, "size": 0.0003}
_NOISES = NOISE * 2.0 ** np.arange(-1, 4)  # that a machine may have. The timings tell which.
_LOG_SHARES = np.linspace(0, -20, 4001)  # at which the curve is drawn


@dataclass(frozen=True)
class Estimate:
    """The logarithm of a cost over its limit, so that the limit holds at 0 or less."""

    mean: float
    error: float = 0.0


class CostCurve:
    def __init__(self, trials: Trials, cost: str) -> None:
        self._cost, self._roughness = cost, _ROUGHNESS.get(cost, 0)
        self._rungs = [each.rung for each in trials]
        logs = [np.log(np.maximum(trials.loads(each, cost), 1e-30)) for each in trials]
        self._medians = {x.key: float(np.median(y)) for x, y in zip(self._rungs, logs, strict=True)}
        residuals = np.array([self._medians[x.key] - self._predicted(x) for x in self._rungs])
        covariance = np.array([self._covariances(each) for each in self._rungs])
        noise = _likely_noise(covariance, residuals, logs) if cost == TIME else 1e-6
        self._inverse = np.linalg.pinv(covariance + np.diag([noise**2 / len(x) for x in logs]))
        self._weights = self._inverse @ residuals

    def estimate(self, rung: Rung) -> Estimate:
        if self._cost != TIME and rung.key in self._medians:
            return Estimate(self._medians[rung.key])
        across = self._covariances(rung)
        mean = self._predicted(rung) + across @ self._weights
        if self._cost != TIME:
            return Estimate(mean + self._roughness)
        variance = _DRIFT**2 + NOISE**2 + self._roughness**2 - across @ self._inverse @ across
        return Estimate(mean, max(variance, 0) ** 0.5)

    def surprises(self) -> list[float]:
        """Return the standard errors by which each measured rung contradicts the others."""
        return np.abs(self._weights / np.sqrt(self._inverse.diagonal())).tolist()

    def share_at(self, uncut: Rung, level: float) -> float:
        """Return the largest predicted share at which the curve has fallen to this level."""
        fitted = (
            self._medians[uncut.key]
            + _LOG_SHARES
            + self._smooth(uncut, _LOG_SHARES) @ self._weights
        )
        level -= 0 if self._cost == TIME else self._roughness  # A size has no other margin.
        return float(np.exp(np.interp(-level, -np.minimum.accumulate(fitted), _LOG_SHARES)))

    def _predicted(self, rung: Rung) -> float:
        return self._medians[rung.uncut.key] + np.log(max(rung.share(self._cost), 1e-30))

    def _covariances(self, rung: Rung) -> np.ndarray:
        smooth = self._smooth(rung, np.log([max(rung.share(self._cost), 1e-30)]))[0]
        return smooth + self._roughness**2 * np.array([x.key == rung.key for x in self._rungs])

    def _smooth(self, rung: Rung, logs: np.ndarray) -> np.ndarray:
        """A Matérn kernel on the shares, and a shift that the rungs of one precision share."""
        known = np.log([max(each.share(self._cost), 1e-30) for each in self._rungs])
        distances = 3**0.5 * np.abs(logs[:, None] - known)
        is_alike = np.array([each.precision == rung.precision for each in self._rungs])
        return _DRIFT**2 * (1 + distances) * np.exp(-distances) + NOISE**2 * is_alike


def _likely_noise(covariance: np.ndarray, residuals: np.ndarray, logs: list[np.ndarray]) -> float:
    """Weigh each noise by how well it explains the spread between and within the rungs."""
    counts = np.array([*map(len, logs)])
    within = sum(np.square(each - each.mean()).sum() for each in logs)
    likelihoods = []
    for noise in _NOISES:
        total = covariance + np.diag(noise**2 / counts)
        between = residuals @ np.linalg.solve(total, residuals) + np.linalg.slogdet(total)[1]
        likelihoods.append(-(between + within / noise**2) / 2 - (counts - 1).sum() * np.log(noise))
    return float(softmax(likelihoods) @ _NOISES)
