"""From statistics and limits to a checked choice of units and branches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from secateurs._allocate.widths import Limits, LossCurve, choose_in_steps, choose_widths, loss_at
from secateurs._calibrate.statistics import Statistics
from secateurs._costs.latency import Latency
from secateurs._graph.analysis import DENSE, Analysis
from secateurs._graph.branches import Branch
from secateurs._graph.surgery.factored import Ranks, swap_in_factors
from secateurs._graph.surgery.plan import Placeholders
from secateurs._graph.verify.removal import can_remove
from secateurs._graph.verify.uniform import linked_groups, verify_linked
from secateurs._papers.schedules.cost_targets import CostTargets
from secateurs._pipeline.common import require_groups
from secateurs._pipeline.factoring import ranks_at
from secateurs._pipeline.job import Job
from secateurs._pipeline.methods import Methods
from secateurs._pipeline.options import Options, estimate_losses, list_options, scored_curves


@dataclass(frozen=True)
class Allowance:
    """The shares to keep of two costs that only guide a measured budget."""

    time: float = 1.0
    weight_bytes: float = 1.0


@dataclass(frozen=True)
class Choice:
    analysis: Analysis
    sizes: np.ndarray  # as in `Analysis.sizes`
    kept: np.ndarray
    placeholders: Placeholders
    ranks: Ranks
    used: Allowance
    is_narrowest: bool
    orders: Sequence[np.ndarray] = ()  # each group's units, the most needed first

    @property
    def removed(self) -> list[Branch]:
        flags = self.sizes[len(self.analysis.coupling.groups) :]
        return [each for number, each in enumerate(self.analysis.branches) if not flags[number]]

    @property
    def is_pruned(self) -> bool:
        return bool(self.removed) or not self.kept.all()

    @property
    def is_whole(self) -> bool:
        return not self.is_pruned and not self.ranks

    def unrepaired(self) -> nn.Module:
        small = self.analysis.unrepaired(self.kept, self.placeholders)
        swap_in_factors(small, self.ranks, keep_values=True)
        return small


def whole_choice(analysis: Analysis) -> Choice:
    kept = np.ones(len(analysis.coupling.group_of_label), bool)
    return Choice(analysis, analysis.sizes, kept, {}, {}, Allowance(), is_narrowest=False)


class Chooser:
    """Remembers the options, and narrows them whenever a check refuses a choice."""

    def __init__(self, job: Job, statistics: Statistics, latency: Latency | None) -> None:
        self._job, self._statistics, self._latency = job, statistics, latency
        self._calls = [job.original.timed, job.examples.calibration[0].call]  # that a cut must take
        self._stand_ins: dict[
            str, Placeholders | None
        ] = {}  # by a branch's last layer; None: it stays
        self._scores: np.ndarray | None = None
        self._options = self._list(job.analysis)

    def __call__(self, allowance: Allowance) -> Choice:
        while True:
            choice = self._propose(allowance)
            if any(self._stand_ins_for(branch) is None for branch in choice.removed):
                continue
            links = self._options.links
            analysis, sound = verify_linked(choice.analysis, choice.kept, links, self._calls)
            if not sound:
                self._options = self._list(analysis)
                continue
            self._options = replace(self._options, analysis=analysis)
            choice = replace(
                choice, analysis=analysis, placeholders=self._all_stand_ins(choice.removed)
            )
            if self._branches_can_go(choice):
                return self._with_ranks(choice)

    def loss(self, allowance: Allowance) -> float:
        """As predicted, over all the examples. Infinite if the allowance is out of reach."""
        menus, limits = self._problem(allowance)
        picked = choose_widths(menus, limits)
        fits = all(cost(picked) <= limit for cost, limit in limits)
        return loss_at(menus, picked) if fits else math.inf

    def retime(self, latency: Latency) -> None:
        """Go by the times of another precision from now on."""
        self._latency, options = latency, self._options
        self._options = list_options(options.analysis, options.links, options.losses, latency)

    def cost_targets(self, allowance: Allowance, suggested: Choice) -> CostTargets:
        menus, limits = self._problem(allowance)
        coupling = suggested.analysis.coupling
        alive = np.isin(np.arange(coupling.widths.sum()), coupling.unit_of[suggested.kept])
        return CostTargets(menus, self._options.spread[: len(coupling.groups)], limits, alive)

    def rescore(self, scores: np.ndarray) -> None:
        """Go by these scores of the labels from now on, not by the statistics."""
        self._scores = scores
        self._options = self._list(self._options.analysis)

    def _list(self, analysis: Analysis) -> Options:
        analysis, links = linked_groups(analysis)
        if self._job.methods == Methods(prune=True):
            require_groups(analysis)
        losses = estimate_losses(analysis, self._statistics, self._job.methods.prune)
        if self._job.approach.masks:
            losses = replace(losses, removals=[math.inf] * len(losses.removals))
        if self._scores is not None:
            losses = replace(losses, curves=scored_curves(analysis, self._scores, losses.curves))
        return list_options(analysis, links, losses, self._latency)

    def _problem(self, allowance: Allowance) -> tuple[list[LossCurve], Limits]:
        staying = {key for key, found in self._stand_ins.items() if found is None}
        menus = self._options.menus_keeping(staying)
        whole = np.array([menu.widths[-1] for menu in menus], int)
        shares = self._job.budget.given | vars(allowance)
        return menus, [
            (cost, shares[name] * cost(whole) * (1 - 1e-12))
            for name, cost in self._options.costs.items()
            if shares.get(name, 1) < 1
        ]

    def _propose(self, allowance: Allowance) -> Choice:
        options, shares = self._options, vars(allowance)
        menus, limits = self._problem(allowance)
        picked = choose_in_steps(menus, limits, options.steps)
        least, whole = (np.array([menu.widths[end] for menu in menus], int) for end in (0, -1))
        guides = {name: cost for name, cost in options.costs.items() if name in shares}
        used = Allowance(**{name: cost(picked) / cost(whole) for name, cost in guides.items()})
        is_narrowest = any(
            shares[name] < 1 and cost(picked) <= cost(least) for name, cost in guides.items()
        )
        sizes, orders = options.spread @ picked, options.orders
        kept = options.analysis.coupling.keeping(orders, sizes[: len(orders)])
        return Choice(options.analysis, sizes, kept, {}, {}, used, is_narrowest, orders)

    def _with_ranks(self, choice: Choice) -> Choice:
        analysis = choice.analysis
        others, densities = np.split(choice.sizes, [len(choice.sizes) - len(analysis.factorable)])
        if (densities == DENSE).all():
            return choice
        ranks, densities = ranks_at(analysis, densities, choice.unrepaired(), bool(self._latency))
        return replace(choice, sizes=np.append(others, densities), ranks=ranks)

    def _stand_ins_for(self, branch: Branch) -> Placeholders | None:
        if branch.last_layer not in self._stand_ins:
            model, call = self._options.analysis.model, self._options.analysis.call
            working = (
                each for each in branch.replacements if can_remove(model, [branch], each, call)
            )
            self._stand_ins[branch.last_layer] = next(working, None)
        return self._stand_ins[branch.last_layer]

    def _all_stand_ins(self, branches: Sequence[Branch]) -> Placeholders:
        return {
            path: kind
            for each in branches
            for path, kind in (self._stand_ins_for(each) or {}).items()
        }

    def _branches_can_go(self, choice: Choice) -> bool:
        """Each could go alone from the whole model. Can all go together from the narrow one?"""
        narrow, call = choice.analysis.unrepaired(choice.kept), choice.analysis.call

        def can_go(branches: Sequence[Branch]) -> bool:
            return can_remove(narrow, branches, self._all_stand_ins(branches), call, self._calls)

        if not choice.removed or can_go(choice.removed):
            return True
        guilty = [each for each in choice.removed if not can_go([each])]
        for branch in guilty or choice.removed[-1:]:
            self._stand_ins[branch.last_layer] = None
        return False
