"""Removing whole residual branches: one decision for each, with the options 0 and 1."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from secateurs._graph.analysis import Analysis
from secateurs._graph.branches import Branch
from secateurs._graph.surgery.plan import Placeholders
from secateurs._graph.verify.removal import can_remove
from secateurs._methods.baseline import Baseline
from secateurs._methods.channels.obs import removal_loss
from secateurs._methods.costs.terms import branch_effect
from secateurs._methods.edit import Edit
from secateurs._methods.protocol import Decision, EditRejected, Method
from secateurs._search.allocator import Config
from secateurs._search.budget import Budget


class Depth(Method):
    name, subject = "prune", "removing branches"

    def __init__(self, baseline: Baseline, budget: Budget) -> None:
        super().__init__(baseline, budget)
        self._placeholders = cache(self._find_placeholders)

    @classmethod
    def obstacle(cls, analysis: Analysis) -> str | None:
        return None if analysis.branches else "it has no residual branch that can be removed."

    def decisions(self, analysis: Analysis) -> list[Decision]:
        layers, decisions = self.baseline.statistics.layers, []
        for branch in analysis.branches:
            if math.isfinite(loss := removal_loss(analysis, layers, branch)):
                key, effect = f"depth/{branch.last_layer}", branch_effect(analysis, branch)
                decisions.append(Decision(key, np.arange(2), np.array([loss, 0]), effect, branch))
        return decisions

    def edit(self, edit: Edit, decisions: list[Decision], config: Config) -> Edit:
        removed = {each.key: each.detail for each in decisions if each.is_changed(config)}
        if stuck := [key for key, each in removed.items() if self._placeholders(each) is None]:
            raise EditRejected(keys=tuple(stuck))
        narrow, call = edit.analysis.unrepaired(edit.kept), edit.analysis.call

        def can_go(branches: Sequence[Branch]) -> bool:
            return can_remove(narrow, branches, self._of_all(branches), call, self.baseline.calls)

        # Each could go alone from the whole model. Here all must go together from the narrow one.
        if not can_go(branches := [*removed.values()]):
            failing = [key for key, each in removed.items() if not can_go([each])]
            raise EditRejected(keys=tuple(failing or [*removed][-1:]))
        return replace(edit, removed=branches, placeholders=self._of_all(branches))

    def _of_all(self, branches: Sequence[Branch]) -> Placeholders:
        return {k: v for each in branches for k, v in (self._placeholders(each) or {}).items()}

    def _find_placeholders(self, branch: Branch) -> Placeholders | None:
        """Return the cheapest modules that can take the branch's place."""
        model, call = self.baseline.analysis.model, self.baseline.analysis.call
        working = (each for each in branch.replacements if can_remove(model, [branch], each, call))
        return next(working, None)
