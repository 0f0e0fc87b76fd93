"""Choosing every group's width.

A layer costs the product of two widths, so the costs of the groups do not add up. A greedy descent
that follows the true cost gets within the limits. Knapsacks on the cost as linearised around that
point then improve it, for as long as their answer really fits.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from secateurs._allocate.knapsack import knapsack
from secateurs._costs.polynomial import Cost

_REACH = 3  # options on either side that a knapsack may move to
_ROUNDS = 6


@dataclass(frozen=True)
class Menu:
    """One group's ascending widths, and the loss at each."""

    widths: np.ndarray
    losses: np.ndarray


Limits = Sequence[tuple[Cost, float]]


def choose_widths(menus: Sequence[Menu], limits: Limits) -> np.ndarray:
    """The widths that lose least within the limits, or if there are none the cheapest."""
    picks = _descend(menus, limits)
    if limits and _fits(_widths(menus, picks), limits):
        picks = _polish(menus, limits, picks)
    return _widths(menus, picks)


def _widths(menus: Sequence[Menu], picks: Sequence[int]) -> np.ndarray:
    return np.array([menu.widths[pick] for menu, pick in zip(menus, picks, strict=True)])


def _loss(menus: Sequence[Menu], picks: Sequence[int]) -> float:
    return sum(menu.losses[pick] for menu, pick in zip(menus, picks, strict=True))


def _fits(widths: np.ndarray, limits: Limits) -> bool:
    return all(cost(widths) <= limit for cost, limit in limits)


def _descend(menus: Sequence[Menu], limits: Limits) -> list[int]:
    """Always take the step that loses least for what it saves."""
    picks = [len(menu.widths) - 1 for menu in menus]
    widths = _widths(menus, picks)
    rates = np.array([_best_rate(menu, pick) for menu, pick in zip(menus, picks, strict=True)])
    while broken := [cost for cost, limit in limits if cost(widths) > limit]:
        savings = sum(cost.slopes(widths) / cost(widths) for cost in broken)
        prices = np.divide(rates, savings, np.full(len(menus), np.inf), where=savings > 0)
        group = int(prices.argmin())
        if prices[group] == np.inf:
            break
        # One option at a time towards the best, so as to stop as soon as the limits hold.
        picks[group] -= 1
        widths[group] = menus[group].widths[picks[group]]
        rates[group] = _best_rate(menus[group], picks[group])
    return picks


def _best_rate(menu: Menu, pick: int) -> float:
    """The least loss for each unit removed, over all narrower options."""
    rates = (menu.losses[:pick] - menu.losses[pick]) / (menu.widths[pick] - menu.widths[:pick])
    return rates.min(initial=np.inf)


def _polish(menus: Sequence[Menu], limits: Limits, picks: list[int]) -> list[int]:
    allowance = np.array([limit for _, limit in limits], float)
    for _ in range(_ROUNDS):
        widths = _widths(menus, picks)
        slopes = np.array([cost.slopes(widths) for cost, _ in limits])
        near = [slice(max(0, pick - _REACH), pick + _REACH + 1) for pick in picks]
        chosen = knapsack(
            [menu.losses[window] for menu, window in zip(menus, near, strict=True)],
            [
                np.outer(slopes[:, g], menu.widths[near[g]] - widths[g])
                for g, menu in enumerate(menus)
            ],
            allowance - [cost(widths) for cost, _ in limits],
        )
        if chosen is None:
            break
        proposal = [window.start + pick for window, pick in zip(near, chosen, strict=True)]
        excess = [cost(_widths(menus, proposal)) - limit for cost, limit in limits]
        if _loss(menus, proposal) >= _loss(menus, picks):
            break
        if max(excess) <= 0:
            picks = proposal
        else:
            allowance -= np.maximum(excess, 0)
    return picks
