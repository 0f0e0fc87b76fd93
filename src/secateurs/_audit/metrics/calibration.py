"""Calibration: the expected calibration error (ECE), and temperature scaling.

The estimators of ECE follow Posocco and Bonnefoy, Estimating Expected Calibration Errors (2021).
"""

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from scipy.ndimage import gaussian_filter1d
from torch import Tensor

from secateurs._report.figures import ReliabilityBin

ESTIMATORS = ("adaptive", "uniform", "convex", "adaptive-convex", "kernel")
BINS = 15
_GRID = 3000
_LEAST_BANDWIDTH = 0.001
_REDRAWS = 20
_LOG_SCALES = np.linspace(-3, 3, 25)  # of the logits; a scale is 1 / temperature


def ece(confidence: np.ndarray, right: np.ndarray, estimator: str, bins: int = BINS) -> float:
    if estimator == "kernel":
        return kernel_ece(confidence, right)
    edges, gaps = _edges(confidence, estimator, bins), right - confidence
    if estimator.endswith("convex"):
        centres = (edges[:-1] + edges[1:]) / 2
        place = np.interp(confidence, centres, np.arange(len(centres)))
        lower, upper_share = place.astype(int), place % 1
        sums = np.bincount(
            np.r_[lower, lower + 1], np.r_[1 - upper_share, upper_share] * np.r_[gaps, gaps]
        )
    else:
        sums = np.bincount(np.searchsorted(edges[1:-1], confidence), gaps)
    return float(np.abs(sums).sum() / len(confidence))


def _edges(confidence: np.ndarray, estimator: str, bins: int) -> np.ndarray:
    edges = np.linspace(0, 1, bins + 1)
    if estimator.startswith("adaptive"):
        edges[1:-1] = np.quantile(confidence, edges[1:-1])
    return np.unique(edges)


def kernel_ece(confidence: np.ndarray, right: np.ndarray, bandwidth: float | None = None) -> float:
    """Estimate ECE with a Gaussian kernel, mirrored at 0 and 1, by default of Silverman's width."""
    if bandwidth is None:
        low, high = np.quantile(confidence, [0.25, 0.75])
        spread = min(confidence.std(), (high - low) / 1.34)
        bandwidth = max(0.9 * spread * len(confidence) ** -0.2, _LEAST_BANDWIDTH)
    cells = (confidence * _GRID).astype(int).clip(0, _GRID - 1)
    all_mass, right_mass = (
        gaussian_filter1d(np.bincount(cells, weights, _GRID), bandwidth * _GRID, truncate=6)
        for weights in (np.ones(len(cells)), right)
    )
    centres = (np.arange(_GRID) + 0.5) / _GRID
    return float(np.abs(right_mass - centres * all_mass).sum() / len(cells))


def noise_floor(confidence: np.ndarray, estimator: str, seed: int) -> float:
    """Simulate the ECE of a perfectly calibrated model with these confidences."""
    random = np.random.default_rng(seed)
    draws = (random.random(len(confidence)) < confidence for _ in range(_REDRAWS))
    return float(np.mean([ece(confidence, right * 1.0, estimator) for right in draws]))


def reliability(confidence: np.ndarray, right: np.ndarray) -> tuple[ReliabilityBin, ...]:
    """Return the mean confidence and the accuracy in ten bins of equal width."""
    bins = np.searchsorted(np.linspace(0, 1, 11)[1:-1], confidence)
    members = (bins == number for number in np.unique(bins))
    return tuple(
        ReliabilityBin(confidence[each].mean(), right[each].mean(), each.sum()) for each in members
    )


def tempered_sums(margins: Tensor) -> Tensor:
    """Return the log-sum-exp of `margins` (logits minus their maximum) at a grid of temperatures.

    Temperature scaling needs only these, so the logits need not be kept.
    """
    sums = [(margins * scale).clamp_(min=-80).exp_().sum(-1) for scale in np.exp(_LOG_SCALES)]
    return torch.stack(sums, -1).log()


def scale_temperature(sums: np.ndarray, true_margin: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the temperature that minimises the NLL, and the confidences at that temperature."""
    fine = np.linspace(_LOG_SCALES[0], _LOG_SCALES[-1], 1201)
    weights = CubicSpline(_LOG_SCALES, np.eye(len(_LOG_SCALES)))(fine)
    best = np.argmin(weights @ sums.mean(0) - np.exp(fine) * true_margin.mean())
    return float(np.exp(-fine[best])), np.exp(-sums @ weights[best]).clip(0, 1)
