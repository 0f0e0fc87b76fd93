"""The budget as a function of which units are kept, for the schedules that prune in training."""

from dataclasses import dataclass

import numpy as np

from secateurs._search.solver import Limits, LossCurve, choose_widths


@dataclass(frozen=True)
class CostTargets:
    curves: list[LossCurve]
    spread: np.ndarray  # (groups, curves): from the curves' widths to the groups'
    limits: Limits
    suggested: np.ndarray  # the units that would stay without a schedule

    def progress(self, alive: np.ndarray) -> float:
        """Return 0 for the whole model and 1 at the budget, on a logarithmic scale."""
        widths, whole = self._widths(alive), self._whole
        return min(
            np.log(cost(widths) / cost(whole)) / np.log(limit / cost(whole))
            for cost, limit in self.limits
        )

    def prices(self, alive: np.ndarray) -> np.ndarray:
        """Return what each unit costs, as a share of the whole model's cost."""
        slopes = sum(
            cost.slopes(self._widths(alive)) / cost(self._whole) for cost, _ in self.limits
        )
        by_group = (self.spread > 0) @ (slopes / np.maximum(self.spread.sum(0), 1))
        return np.repeat(by_group, self.spread @ self._whole)

    def best(self, scores: np.ndarray, progress: float) -> np.ndarray:
        """Return the units with the highest sum of scores, at that progress towards the budget."""
        groups = self._by_group(scores)
        lost = [losses_by_width(each) for each in groups]
        curves = []
        for curve, units in zip(self.curves, self.spread.T, strict=True):
            losses = [lost[group][curve.widths * units[group]] for group in units.nonzero()[0]]
            curves.append(LossCurve(curve.widths, np.sum(losses, 0)) if losses else curve)
        limits = [(c, c(self._whole) ** (1 - progress) * most**progress) for c, most in self.limits]
        widths = self.spread @ choose_widths(curves, limits)
        ranks = (np.argsort(-each, kind="stable").argsort() for each in groups)
        return np.hstack([rank < width for rank, width in zip(ranks, widths, strict=True)])

    @property
    def _whole(self) -> np.ndarray:
        return np.array([curve.widths[-1] for curve in self.curves])

    def _by_group(self, by_unit: np.ndarray) -> list[np.ndarray]:
        return np.split(by_unit, np.cumsum(self.spread @ self._whole)[:-1])

    def _widths(self, alive: np.ndarray) -> np.ndarray:
        counts, units = np.array([*map(np.sum, self._by_group(alive))]), self.spread.sum(0)
        widths = np.ceil(counts @ (self.spread > 0) / np.maximum(units, 1))
        return np.where(units > 0, np.maximum(widths, 1), self._whole).astype(int)


def losses_by_width(scores: np.ndarray) -> np.ndarray:
    """Return the sum of the scores that are left out, for each width from 0 to all."""
    return np.append(np.sort(scores).cumsum()[::-1], 0)
