"""From statistics and limits to a checked choice of units and branches."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from secateurs._allocate.widths import choose_widths
from secateurs._costs.latency import Latency
from secateurs._data.calls import Call
from secateurs._pipeline.budget import Budget
from secateurs._pipeline.common import require_groups
from secateurs._pipeline.options import Options, list_options
from secateurs._scores.statistics import Statistics
from secateurs._structure.analysis import Analysis
from secateurs._structure.branches import Branch
from secateurs._structure.plan import StandIns
from secateurs._structure.removal import stands_in
from secateurs._structure.uniform import linked_groups, verify_linked


@dataclass(frozen=True)
class Allowance:
    """The shares to keep of two costs that only guide a measured budget."""

    time: float = 1.0
    weight_bytes: float = 1.0


@dataclass(frozen=True)
class Choice:
    analysis: Analysis
    sizes: np.ndarray  # each group's width, then 1 or 0 for each branch
    kept: np.ndarray
    stand_ins: StandIns
    used: Allowance
    is_narrowest: bool

    @property
    def removed(self) -> list[Branch]:
        flags = self.sizes[len(self.analysis.coupling.groups) :]
        return [
            branch for branch, stays in zip(self.analysis.branches, flags, strict=True) if not stays
        ]

    @property
    def is_whole(self) -> bool:
        return np.array_equal(self.sizes, self.analysis.sizes)

    def sketch(self) -> nn.Module:
        return self.analysis.sketch(self.kept, self.stand_ins)


class Chooser:
    """Remembers the options, and narrows them whenever a check refuses a choice."""

    def __init__(
        self,
        analysis: Analysis,
        statistics: Statistics,
        budget: Budget,
        latency: Latency | None,
        calls: Sequence[Call],
    ) -> None:
        """`calls` are those that the cut model must take."""
        self._statistics, self._budget, self._calls = statistics, budget, calls
        self._latency = latency
        self._stand_ins: dict[str, StandIns | None] = {}  # by a branch's last layer; None: it stays
        self._options = self._list(analysis)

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
                choice, analysis=analysis, stand_ins=self._all_stand_ins(choice.removed)
            )
            if self._branches_can_go(choice):
                return choice

    def _list(self, analysis: Analysis) -> Options:
        analysis, links = linked_groups(analysis)
        require_groups(analysis)
        return list_options(analysis, links, self._statistics, self._latency)

    def _propose(self, allowance: Allowance) -> Choice:
        options = self._options
        menus = options.menus_keeping(
            {key for key, found in self._stand_ins.items() if found is None}
        )
        whole = np.array([menu.widths[-1] for menu in menus])
        shares = self._budget.given | vars(allowance)
        limits = [
            (cost, shares[name] * cost(whole) * (1 - 1e-12))
            for name, cost in options.costs.items()
            if shares.get(name, 1) < 1
        ]
        picked = choose_widths(menus, limits)
        guides = {name: cost for name, cost in options.costs.items() if name in vars(allowance)}
        used = {name: cost(picked) / cost(whole) for name, cost in guides.items()}
        least = np.array([menu.widths[0] for menu in menus])
        is_narrowest = any(
            shares[name] < 1 and cost(picked) <= cost(least) for name, cost in guides.items()
        )
        sizes = options.spread @ picked
        kept = options.analysis.coupling.keeping(options.orders, sizes[: len(options.orders)])
        return Choice(options.analysis, sizes, kept, {}, Allowance(**used), is_narrowest)

    def _stand_ins_for(self, branch: Branch) -> StandIns | None:
        if branch.last_layer not in self._stand_ins:
            model, call = self._options.analysis.model, self._options.analysis.call
            working = (
                each for each in branch.replacements if stands_in(model, [branch], each, call)
            )
            self._stand_ins[branch.last_layer] = next(working, None)
        return self._stand_ins[branch.last_layer]

    def _all_stand_ins(self, branches: Sequence[Branch]) -> StandIns:
        return {
            path: kind
            for each in branches
            for path, kind in (self._stand_ins_for(each) or {}).items()
        }

    def _branches_can_go(self, choice: Choice) -> bool:
        """Each could go alone from the whole model. Can all go together from the narrow one?"""
        narrow, call = choice.analysis.sketch(choice.kept), choice.analysis.call

        def can_go(branches: Sequence[Branch]) -> bool:
            return stands_in(narrow, branches, self._all_stand_ins(branches), call, self._calls)

        if not choice.removed or can_go(choice.removed):
            return True
        guilty = [each for each in choice.removed if not can_go([each])]
        for branch in guilty or choice.removed[-1:]:
            self._stand_ins[branch.last_layer] = None
        return False
