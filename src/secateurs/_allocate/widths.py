"""Choosing every group's width.

A layer costs the product of two widths, so the costs of the groups do not add up. A greedy descent
that follows the true cost gets within the limits. Knapsacks on the cost as linearised around that
point then improve it, for as long as their answer really fits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from secateurs._allocate.knapsack import knapsack
from secateurs._allocate.polynomial import Cost

_REACH = 4  # options on either side that a knapsack may move to
_ROUNDS = 6
_PRICE_OF_STEPS = 1.1


@dataclass(frozen=True)
class LossCurve:
    """One group's ascending widths, and the loss at each. A branch has the widths 0 and 1."""

    widths: np.ndarray
    losses: np.ndarray
    inner: tuple[int, ...] = ()  # a branch's own curves, whose loss it takes over when it goes

    def fixed_at(self, pick: int) -> "LossCurve":
        return LossCurve(self.widths[[pick]], np.zeros(1))

    def in_steps(self, step: int) -> "LossCurve":
        """With only the multiples of the step, and the whole width."""
        wanted = (self.widths % step == 0) | (self.widths == self.widths[-1])
        return LossCurve(self.widths[wanted], self.losses[wanted], self.inner)


Limits = Sequence[tuple[Cost, float]]


def choose_widths(curves: Sequence[LossCurve], limits: Limits) -> np.ndarray:
    """The widths that lose least within the limits, or if there are none the cheapest."""
    picks, last = _descend(curves, limits)
    if last is None or not _fits(_widths(curves, picks), limits):
        return _widths(curves, picks)
    best, least = _settled(curves, limits, picks)
    if curves[last].widths[0] == 0:
        # The last step took a whole branch, which may be far more than was needed.
        curves = [curve.fixed_at(-1) if n == last else curve for n, curve in enumerate(curves)]
        picks, _ = _descend(curves, limits)
        other, loss = _settled(curves, limits, picks)
        if loss < least and _fits(other, limits):
            return other
    return best


def choose_in_steps(
    curves: Sequence[LossCurve], limits: Limits, steps: Mapping[int, int]
) -> np.ndarray:
    """The same, but with these curves' widths in their steps if that loses little more."""
    free = choose_widths(curves, limits)
    if not steps:
        return free
    rounded = choose_widths(
        [each.in_steps(steps.get(n, 1)) for n, each in enumerate(curves)], limits
    )
    is_cheap = loss_at(curves, rounded) <= _PRICE_OF_STEPS * loss_at(curves, free)
    return rounded if is_cheap and _fits(rounded, limits) else free


def loss_at(curves: Sequence[LossCurve], widths: np.ndarray) -> float:
    gone = {
        inner for curve, n in zip(curves, widths, strict=True) if not n for inner in curve.inner
    }
    picks = (np.searchsorted(curve.widths, n) for curve, n in zip(curves, widths, strict=True))
    return sum(curves[n].losses[pick] for n, pick in enumerate(picks) if n not in gone)


def _settled(
    curves: Sequence[LossCurve], limits: Limits, picks: list[int]
) -> tuple[np.ndarray, float]:
    """The polished widths, and their loss."""
    # Whole branches are too coarse for a linearised cost, and stay as the descent left them.
    settled = {number for number, curve in enumerate(curves) if curve.widths[0] == 0}
    settled.update(*(curves[number].inner for number in settled if picks[number] == 0))
    lost = sum(
        curves[number].losses[picks[number]] for number in settled if curves[number].widths[0] == 0
    )
    curves = [curve.fixed_at(picks[n]) if n in settled else curve for n, curve in enumerate(curves)]
    picks = _polish(curves, limits, [0 if n in settled else pick for n, pick in enumerate(picks)])
    return _widths(curves, picks), lost + _loss(curves, picks)


def _widths(curves: Sequence[LossCurve], picks: Sequence[int]) -> np.ndarray:
    return np.array([curve.widths[pick] for curve, pick in zip(curves, picks, strict=True)])


def _loss(curves: Sequence[LossCurve], picks: Sequence[int]) -> float:
    return sum(curve.losses[pick] for curve, pick in zip(curves, picks, strict=True))


def _fits(widths: np.ndarray, limits: Limits) -> bool:
    return all(cost(widths) <= limit for cost, limit in limits)


def _descend(curves: Sequence[LossCurve], limits: Limits) -> tuple[list[int], int | None]:
    """Always take the step that loses least for what it saves. Also says who took the last."""
    last = None
    picks = [len(curve.widths) - 1 for curve in curves]
    widths = _widths(curves, picks)
    # Of the costs that bind, at most one is uneven: that of time.
    sizes = [
        np.max([cost.charged(number, curve.widths) for cost, _ in limits] or [curve.widths], axis=0)
        for number, curve in enumerate(curves)
    ]
    rates = np.array([_best_rate(curves, picks, n, sizes[n]) for n in range(len(curves))])
    outer = {inner: number for number, curve in enumerate(curves) for inner in curve.inner}
    while broken := [cost for cost, limit in limits if cost(widths) > limit]:
        savings = sum(cost.slopes(widths) / cost(widths) for cost in broken)
        prices = np.divide(rates, savings, np.full(len(curves), np.inf), where=savings > 0)
        group = int(prices.argmin())
        if prices[group] == np.inf:
            break
        # One option at a time towards the best, so as to stop as soon as the limits hold.
        picks[last := group] -= 1
        widths[group] = curves[group].widths[picks[group]]
        for changed in (group, outer.get(group, group)):
            rates[changed] = _best_rate(curves, picks, changed, sizes[changed])
    return picks, last


def _best_rate(
    curves: Sequence[LossCurve], picks: list[int], number: int, sizes: np.ndarray
) -> float:
    """The least loss for each unit removed, over all narrower options."""
    curve, pick = curves[number], picks[number]
    lost = curve.losses[pick] + sum(curves[each].losses[picks[each]] for each in curve.inner)
    saved = sizes[pick] - sizes[:pick]
    return ((curve.losses[:pick] - lost)[saved > 0] / saved[saved > 0]).min(initial=np.inf)


def _polish(curves: Sequence[LossCurve], limits: Limits, picks: list[int]) -> list[int]:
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
