"""Choosing every width, for the least predicted loss within limits on the costs.

A layer costs the product of two widths, so the costs of the groups do not add up. A greedy descent
that follows the true cost gets within the limits. Knapsacks on the cost as linearised around that
point then improve it, for as long as their answer really fits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from secateurs._knapsack import knapsack
from secateurs._search.polynomial import Cost

_REACH = 4  # options on either side that a knapsack may move to
_ROUNDS = 6
_PRICE_OF_STEPS = 1.1


@dataclass(frozen=True)
class LossCurve:
    """One group's ascending widths, and the loss at each. A branch has the widths 0 and 1."""

    widths: np.ndarray
    losses: np.ndarray
    inner: tuple[int, ...] = ()  # the curves inside a branch, whose losses vanish with it

    def fixed_at(self, pick: int) -> "LossCurve":
        return LossCurve(self.widths[[pick]], np.zeros(1))

    def up_to(self, width: float) -> "LossCurve":
        count = max(int((self.widths <= width).sum()), 1)
        return LossCurve(self.widths[:count], self.losses[:count], self.inner)

    def in_steps(self, step: int) -> "LossCurve":
        """Keep only the multiples of the step, and the whole width."""
        wanted = (self.widths % step == 0) | (self.widths == self.widths[-1])
        return LossCurve(self.widths[wanted], self.losses[wanted], self.inner)


Limits = Sequence[tuple[Cost, float]]


def choose_widths(curves: Sequence[LossCurve], limits: Limits) -> np.ndarray:
    """Return the widths that lose least within the limits, or the cheapest if none fit."""
    picks, last = _descend(curves, limits)
    if last is None or not _fits(_widths(curves, picks), limits):
        return _widths(curves, picks)
    best, least = _improved(curves, limits, picks)
    if curves[last].widths[0] == 0:
        # The last step took a whole branch, which may be far more than was needed.
        curves = [curve.fixed_at(-1) if n == last else curve for n, curve in enumerate(curves)]
        picks, _ = _descend(curves, limits)
        other, loss = _improved(curves, limits, picks)
        if loss < least and _fits(other, limits):
            return other
    return best


def choose_in_steps(
    curves: Sequence[LossCurve], limits: Limits, steps: Mapping[int, int]
) -> np.ndarray:
    """Choose widths that are multiples of `steps`, unless that loses much more than any widths."""
    free = choose_widths(curves, limits)
    if not steps:
        return free
    rounded = choose_widths(
        [each.in_steps(steps.get(n, 1)) for n, each in enumerate(curves)], limits
    )
    is_cheap = losses_at(curves, rounded).sum() <= _PRICE_OF_STEPS * losses_at(curves, free).sum()
    return rounded if is_cheap and _fits(rounded, limits) else free


def losses_at(curves: Sequence[LossCurve], widths: np.ndarray) -> np.ndarray:
    """Return each curve's loss, which is 0 for those inside a branch that is gone."""
    pairs = list(zip(curves, widths.tolist(), strict=True))
    losses = np.array([curve.losses[np.searchsorted(curve.widths, n)] for curve, n in pairs], float)
    losses[[inner for curve, width in pairs if not width for inner in curve.inner]] = 0
    return losses


def _improved(
    curves: Sequence[LossCurve], limits: Limits, picks: list[int]
) -> tuple[np.ndarray, float]:
    """Improve the picks by knapsacks, and return the widths with their loss."""
    # Whole branches are too coarse for a linearised cost, and stay as the descent left them.
    settled = {number for number, curve in enumerate(curves) if curve.widths[0] == 0}
    settled.update(*(curves[number].inner for number in settled if picks[number] == 0))
    lost = sum(
        curves[number].losses[picks[number]] for number in settled if curves[number].widths[0] == 0
    )
    curves = [curve.fixed_at(picks[n]) if n in settled else curve for n, curve in enumerate(curves)]
    picks = _by_knapsacks(
        curves, limits, [0 if n in settled else pick for n, pick in enumerate(picks)]
    )
    return _widths(curves, picks), lost + _loss(curves, picks)


def _widths(curves: Sequence[LossCurve], picks: Sequence[int]) -> np.ndarray:
    return np.array([curve.widths[pick] for curve, pick in zip(curves, picks, strict=True)])


def _loss(curves: Sequence[LossCurve], picks: Sequence[int]) -> float:
    return sum(curve.losses[pick] for curve, pick in zip(curves, picks, strict=True))


def _fits(widths: np.ndarray, limits: Limits) -> bool:
    return all(cost(widths) <= limit for cost, limit in limits)


def _descend(curves: Sequence[LossCurve], limits: Limits) -> tuple[list[int], int | None]:
    """Narrow greedily by loss for each saving. Return the picks, and the last curve narrowed."""
    picks, last = np.array([len(curve.widths) - 1 for curve in curves]), None
    rows, options = np.arange(len(curves)), np.arange(picks.max() + 1)
    padded = np.minimum(options, picks[:, None])
    widths = np.array([curve.widths[padded[n]] for n, curve in enumerate(curves)])
    losses = np.array([curve.losses[padded[n]] for n, curve in enumerate(curves)])
    charged = [np.array([cost.charged(n, x) for n, x in enumerate(widths)]) for cost, _ in limits]
    encloses = np.array([np.isin(rows, curve.inner) for curve in curves])
    while not _fits(chosen := widths[rows, picks], limits):
        saved = sum(
            cost.slopes(chosen)[:, None] / cost(chosen) * (sizes[rows, picks, None] - sizes)
            for (cost, limit), sizes in zip(limits, charged, strict=True)
            if cost(chosen) > limit
        )
        lost = losses[rows, picks] + encloses @ losses[rows, picks]
        helps = (saved > 0) & (options < picks[:, None])
        if not helps.any():
            break
        prices = np.divide(losses - lost[:, None], saved, np.full(helps.shape, np.inf), where=helps)
        # One option at a time towards the best, so as to stop as soon as the limits hold.
        last = int(prices.min(1).argmin())
        picks[last] -= 1
    return picks.tolist(), last


def _by_knapsacks(curves: Sequence[LossCurve], limits: Limits, picks: list[int]) -> list[int]:
    allowance = np.array([limit for _, limit in limits], float)
    for _ in range(_ROUNDS):
        widths = _widths(curves, picks)
        slopes = np.array([cost.slopes(widths) for cost, _ in limits])
        near = [slice(max(0, pick - _REACH), pick + _REACH + 1) for pick in picks]
        changes = [
            slopes[:, [g]]
            * [c.charged(g, curve.widths[near[g]]) - c.charged(g, widths[g]) for c, _ in limits]
            for g, curve in enumerate(curves)
        ]
        chosen = knapsack(
            [curve.losses[window] for curve, window in zip(curves, near, strict=True)],
            changes,
            allowance - [cost(widths) for cost, _ in limits],
        )
        if chosen is None:
            break
        proposal = [window.start + pick for window, pick in zip(near, chosen, strict=True)]
        excess = [cost(_widths(curves, proposal)) - limit for cost, limit in limits]
        if _loss(curves, proposal) >= _loss(curves, picks):
            break
        if max(excess) <= 0:
            picks = proposal
        else:
            allowance -= np.maximum(excess, 0)
    return picks
