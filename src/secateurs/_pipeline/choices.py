"""From statistics and limits to a checked choice of units."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from secateurs._allocate.widths import Menu, choose_widths
from secateurs._costs import counts
from secateurs._costs.steps import width_choices
from secateurs._data.calls import Call
from secateurs._pipeline.budget import Budget
from secateurs._pipeline.common import require_groups
from secateurs._recover.refit import refittable
from secateurs._scores.statistics import Statistics
from secateurs._scores.surgeon import loss_curves
from secateurs._structure.analysis import Analysis, verify


@dataclass(frozen=True)
class Allowance:
    """The shares to keep of two costs that only guide a measured budget."""

    effort: float = 1.0
    weight_bytes: float = 1.0


@dataclass(frozen=True)
class Choice:
    analysis: Analysis
    widths: np.ndarray
    kept: np.ndarray
    used: Allowance
    is_narrowest: bool


class Chooser:
    """Remembers the loss curves, and renews them when a check changes the groups."""

    def __init__(
        self, analysis: Analysis, statistics: Statistics, budget: Budget, calls: Sequence[Call]
    ) -> None:
        """`calls` are those that the cut model must take, the timed one first."""
        self._statistics, self._budget, self._calls = statistics, budget, calls
        self._score(analysis)

    def __call__(self, allowance: Allowance) -> Choice:
        while True:
            shares = self._budget.given | vars(allowance)
            whole = self.analysis.coupling.widths
            limits = [
                (cost, np.floor(shares[name] * cost(whole)))
                for name, cost in self._costs.items()
                if shares.get(name, 1) < 1
            ]
            widths = choose_widths(self._menus, limits)
            kept = self.analysis.coupling.keeping(self._orders, widths)
            analysis, sound = verify(self.analysis, kept, self._calls)
            if sound:
                self.analysis = analysis
                return Choice(
                    analysis, widths, kept, self._shares(widths), self._is_narrowest(widths)
                )
            require_groups(analysis)
            self._score(analysis)

    def _score(self, analysis: Analysis) -> None:
        self.analysis, self._menus, self._orders = analysis, [], []
        curves = loss_curves(analysis, self._statistics.layers, refittable(analysis))
        for group, curve in zip(analysis.coupling.groups, curves, strict=True):
            widths = width_choices(group, self._budget.is_timed)
            self._menus.append(
                Menu(widths, curve.losses[widths]) if curve else Menu(widths[-1:], np.zeros(1))
            )
            self._orders.append(curve.order if curve else np.arange(group.width))
        self._costs = {
            "macs": counts.macs(analysis),
            "params": counts.parameters(analysis),
            "effort": counts.effort(analysis, self._calls[0].size),
            "weight_bytes": counts.weight_bytes(analysis),
        }

    def _shares(self, widths: np.ndarray) -> Allowance:
        whole = self.analysis.coupling.widths
        costs = self._costs["effort"], self._costs["weight_bytes"]
        return Allowance(*(cost(widths) / cost(whole) for cost in costs))

    def _is_narrowest(self, widths: np.ndarray) -> bool:
        return all(width == menu.widths[0] for width, menu in zip(widths, self._menus, strict=True))
