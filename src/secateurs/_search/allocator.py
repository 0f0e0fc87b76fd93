"""From limits on the predicted costs to the config that should lose least within them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from secateurs._search.polynomial import Cost
from secateurs._search.solver import Limits, LossCurve, choose_in_steps, losses_at

Config = Mapping[str, int]  # an option by its decision's key; a missing key changes nothing
Shares = Mapping[str, float]  # of the uncut model's costs, by the cost's name


@dataclass(frozen=True)
class Variable:
    """A decision as the solver sees it. The last option of its curve changes nothing."""

    key: str
    method: str
    curve: LossCurve
    step: int = 1  # Multiples of this are preferred, because kernels run faster at them.


@dataclass(frozen=True)
class Problem:
    """All that can be cut from one model, with costs that are functions of all the options."""

    variables: Sequence[Variable] = ()
    costs: Mapping[str, Cost] = field(default_factory=dict)
    whole: np.ndarray = field(default_factory=lambda: np.zeros(0))  # the uncut model's options
    # The methods that reduce the input. They need no repair, and their losses were measured.
    reductions: frozenset[str] = frozenset()

    def limits(self, shares: Shares) -> Limits:
        pairs = [(self.costs[name], share) for name, share in shares.items() if share < 1]
        return [(cost, share * cost(self.whole) * (1 - 1e-12)) for cost, share in pairs]


@dataclass(frozen=True)
class Allocation:
    """A cut, with what is predicted of it. By default nothing is cut."""

    config: Config = field(default_factory=dict)
    shares: Shares = field(default_factory=dict)
    losses: Mapping[str, float] = field(default_factory=dict)  # by the method that causes them
    reductions: frozenset[str] = frozenset()
    fits: bool = True  # If the limits are out of reach, it is the cut that comes closest.

    @property
    def repaired_methods(self) -> set[str]:
        return self.losses.keys() - self.reductions

    def loss(self, weights: Mapping[str, float]) -> float:
        """Add up the methods' losses, each multiplied by its weight."""
        losses = {name: weights.get(name, 1) * max(x, 0) for name, x in self.losses.items()}
        # Fewer pixels and fewer tokens use up the same redundancy, so their errors add up in full.
        reduced = sum(losses[name] ** 0.5 for name in losses.keys() & self.reductions) ** 2
        return reduced + sum(losses[name] for name in self.repaired_methods)


def allocate(problem: Problem, shares: Shares, weights: Mapping[str, float]) -> Allocation:
    """Return the cut that keeps at most these shares of the costs, and should lose least."""
    fits = all(share >= 1 for share in shares.values())
    if fits or not problem.variables:
        return Allocation(fits=fits)
    found = [mix := _solved(problem, shares, weights, set())]
    # The solver adds losses up, which flatters a mix of reductions. So each is also tried alone.
    if len(mixed := {name for name in problem.reductions if mix.losses.get(name)}) > 1:
        found += [_solved(problem, shares, weights, mixed - {name}) for name in sorted(mixed)]
    return min((x for x in found if x.fits), key=lambda each: each.loss(weights), default=mix)


def _solved(
    problem: Problem, shares: Shares, weights: Mapping[str, float], left_out: set[str]
) -> Allocation:
    variables, limits = problem.variables, problem.limits(shares)
    curves = [
        each.curve.fixed_at(-1)
        if each.method in left_out
        else replace(each.curve, losses=each.curve.losses * weights.get(each.method, 1))
        for each in variables
    ]
    steps = {n: each.step for n, each in enumerate(variables) if each.step > 1}
    options = choose_in_steps(curves, limits, steps)
    config, losses = {}, dict[str, float]()
    lost = losses_at([each.curve for each in variables], options)
    for number in np.flatnonzero(options != problem.whole).tolist():
        config[variables[number].key], method = int(options[number]), variables[number].method
        losses[method] = losses.get(method, 0) + float(lost[number])
    kept = {
        name: cost(options) / max(cost(problem.whole), 1e-30)
        for name, cost in problem.costs.items()
    }
    fits = all(cost(options) <= limit for cost, limit in limits)
    return Allocation(config, kept, losses, problem.reductions, fits)
