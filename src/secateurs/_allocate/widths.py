"""Choosing every group's width.

A layer costs the product of two widths, so the costs of the groups do not add up. A greedy descent
that follows the true cost gets within the limits. Knapsacks on the cost as linearised around that
point then improve it, for as long as their answer really fits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from secateurs._allocate.knapsack import knapsack
from secateurs._costs.polynomial import Cost

_REACH = 4  # options on either side that a knapsack may move to
_ROUNDS = 6
_PRICE_OF_STEPS = 1.1


@dataclass(frozen=True)
class Menu:
    """One group's ascending widths, and the loss at each. A branch has the widths 0 and 1."""

    widths: np.ndarray
    losses: np.ndarray
    inner: tuple[int, ...] = ()  # a branch's own menus, whose loss it takes over when it goes

    def fixed_at(self, pick: int) -> "Menu":
        return Menu(self.widths[[pick]], np.zeros(1))

    def in_steps(self, step: int) -> "Menu":
        """With only the multiples of the step, and the whole width."""
        wanted = (self.widths % step == 0) | (self.widths == self.widths[-1])
        return Menu(self.widths[wanted], self.losses[wanted], self.inner)


Limits = Sequence[tuple[Cost, float]]


def choose_widths(menus: Sequence[Menu], limits: Limits) -> np.ndarray:
    """The widths that lose least within the limits, or if there are none the cheapest."""
    picks, last = _descend(menus, limits)
    if last is None or not _fits(_widths(menus, picks), limits):
        return _widths(menus, picks)
    best, least = _settled(menus, limits, picks)
    if menus[last].widths[0] == 0:
        # The last step took a whole branch, which may be far more than was needed.
        menus = [menu.fixed_at(-1) if n == last else menu for n, menu in enumerate(menus)]
        picks, _ = _descend(menus, limits)
        other, loss = _settled(menus, limits, picks)
        if loss < least and _fits(other, limits):
            return other
    return best


def choose_in_steps(menus: Sequence[Menu], limits: Limits, steps: Mapping[int, int]) -> np.ndarray:
    """The same, but with these menus' widths in their steps if that loses little more."""
    free = choose_widths(menus, limits)
    if not steps:
        return free
    rounded = choose_widths(
        [each.in_steps(steps.get(n, 1)) for n, each in enumerate(menus)], limits
    )
    is_cheap = loss_at(menus, rounded) <= _PRICE_OF_STEPS * loss_at(menus, free)
    return rounded if is_cheap and _fits(rounded, limits) else free


def loss_at(menus: Sequence[Menu], widths: np.ndarray) -> float:
    gone = {inner for menu, n in zip(menus, widths, strict=True) if not n for inner in menu.inner}
    picks = (np.searchsorted(menu.widths, n) for menu, n in zip(menus, widths, strict=True))
    return sum(menus[n].losses[pick] for n, pick in enumerate(picks) if n not in gone)


def _settled(menus: Sequence[Menu], limits: Limits, picks: list[int]) -> tuple[np.ndarray, float]:
    """The polished widths, and their loss."""
    # Whole branches are too coarse for a linearised cost, and stay as the descent left them.
    settled = {number for number, menu in enumerate(menus) if menu.widths[0] == 0}
    settled.update(*(menus[number].inner for number in settled if picks[number] == 0))
    lost = sum(
        menus[number].losses[picks[number]] for number in settled if menus[number].widths[0] == 0
    )
    menus = [menu.fixed_at(picks[n]) if n in settled else menu for n, menu in enumerate(menus)]
    picks = _polish(menus, limits, [0 if n in settled else pick for n, pick in enumerate(picks)])
    return _widths(menus, picks), lost + _loss(menus, picks)


def _widths(menus: Sequence[Menu], picks: Sequence[int]) -> np.ndarray:
    return np.array([menu.widths[pick] for menu, pick in zip(menus, picks, strict=True)])


def _loss(menus: Sequence[Menu], picks: Sequence[int]) -> float:
    return sum(menu.losses[pick] for menu, pick in zip(menus, picks, strict=True))


def _fits(widths: np.ndarray, limits: Limits) -> bool:
    return all(cost(widths) <= limit for cost, limit in limits)


def _descend(menus: Sequence[Menu], limits: Limits) -> tuple[list[int], int | None]:
    """Always take the step that loses least for what it saves. Also says who took the last."""
    last = None
    picks = [len(menu.widths) - 1 for menu in menus]
    widths = _widths(menus, picks)
    # Of the costs that bind, at most one is uneven: that of time.
    sizes = [
        np.max([cost.charged(number, menu.widths) for cost, _ in limits] or [menu.widths], axis=0)
        for number, menu in enumerate(menus)
    ]
    rates = np.array([_best_rate(menus, picks, n, sizes[n]) for n in range(len(menus))])
    outer = {inner: number for number, menu in enumerate(menus) for inner in menu.inner}
    while broken := [cost for cost, limit in limits if cost(widths) > limit]:
        savings = sum(cost.slopes(widths) / cost(widths) for cost in broken)
        prices = np.divide(rates, savings, np.full(len(menus), np.inf), where=savings > 0)
        group = int(prices.argmin())
        if prices[group] == np.inf:
            break
        # One option at a time towards the best, so as to stop as soon as the limits hold.
        picks[last := group] -= 1
        widths[group] = menus[group].widths[picks[group]]
        for changed in (group, outer.get(group, group)):
            rates[changed] = _best_rate(menus, picks, changed, sizes[changed])
    return picks, last


def _best_rate(menus: Sequence[Menu], picks: list[int], number: int, sizes: np.ndarray) -> float:
    """The least loss for each unit removed, over all narrower options."""
    menu, pick = menus[number], picks[number]
    lost = menu.losses[pick] + sum(menus[each].losses[picks[each]] for each in menu.inner)
    saved = sizes[pick] - sizes[:pick]
    return ((menu.losses[:pick] - lost)[saved > 0] / saved[saved > 0]).min(initial=np.inf)


def _polish(menus: Sequence[Menu], limits: Limits, picks: list[int]) -> list[int]:
    allowance = np.array([limit for _, limit in limits], float)
    for _ in range(_ROUNDS):
        widths = _widths(menus, picks)
        slopes = np.array([cost.slopes(widths) for cost, _ in limits])
        near = [slice(max(0, pick - _REACH), pick + _REACH + 1) for pick in picks]
        changes = [
            slopes[:, [g]]
            * [c.charged(g, menu.widths[near[g]]) - c.charged(g, widths[g]) for c, _ in limits]
            for g, menu in enumerate(menus)
        ]
        chosen = knapsack(
            [menu.losses[window] for menu, window in zip(menus, near, strict=True)],
            changes,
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
