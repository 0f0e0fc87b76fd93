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
    preferred: Shares = field(default_factory=dict)  # further limits, wherever they can be kept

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
    def methods(self) -> frozenset[str]:
        return frozenset(self.losses)

    @property
    def needs_repair(self) -> bool:
        return bool(self.methods - self.reductions)

    @property
    def loss(self) -> float:
        # Fewer pixels and fewer tokens use up the same redundancy, so their errors add up in full.
        reduced = sum(self.losses[name] ** 0.5 for name in self.methods & self.reductions) ** 2
        return reduced + sum(self.losses[name] for name in self.methods - self.reductions)


def allocate(
    problem: Problem, shares: Shares, left_out: frozenset[str] = frozenset()
) -> Allocation:
    """Return the cut that keeps at most these shares of the costs, and should lose least."""
    if problem.preferred:
        plain = replace(problem, preferred={})
        found = allocate(plain, {**problem.preferred, **shares}, left_out)
        return found if found.fits else allocate(plain, shares, left_out)
    variables, limits = problem.variables, problem.limits(shares) if problem.variables else []
    if not limits:
        return Allocation(fits=all(share >= 1 for share in shares.values()))
    curves = [x.curve.fixed_at(-1) if x.method in left_out else x.curve for x in variables]
    steps = {n: each.step for n, each in enumerate(variables) if each.step > 1}
    options = choose_in_steps(curves, limits, steps)
    config, losses = {}, dict[str, float]()
    lost = losses_at([each.curve for each in variables], options)
    for number in np.flatnonzero(options != problem.whole).tolist():
        config[variables[number].key], method = int(options[number]), variables[number].method
        losses[method] = losses.get(method, 0) + max(float(lost[number]), 0)
    kept = {
        name: cost(options) / max(cost(problem.whole), 1e-30)
        for name, cost in problem.costs.items()
    }
    fits = all(cost(options) <= limit for cost, limit in limits)
    return Allocation(config, kept, losses, problem.reductions, fits)
