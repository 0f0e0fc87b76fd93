"""Pruning by a published schedule, which chooses the units while the whole model trains."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import nn

from secateurs._costs.budget import Budget
from secateurs._data.models import own_copy
from secateurs._graph.analysis import Analysis
from secateurs._methods.baseline import Baseline
from secateurs._methods.channels.method import Channels
from secateurs._methods.channels.obs import UnitRanking
from secateurs._methods.edit import Edit
from secateurs._methods.repair import Repaired
from secateurs._papers.by_criterion import by_criterion
from secateurs._papers.options import TrainOptions
from secateurs._papers.schedules import SCHEDULES
from secateurs._papers.schedules.cost_targets import CostTargets, losses_by_width
from secateurs._papers.units import find_units
from secateurs._report.figures import Figures
from secateurs._search.allocator import Allocator, Proposal, Request
from secateurs._store.workdir import Workdir
from secateurs._train.coordinator import Coordinator
from secateurs._train.phase import Phase
from secateurs._train.state import RecipeSpec


class ScheduledPruning:
    def __init__(
        self,
        options: TrainOptions,
        coordinator: Coordinator,
        workdir: Workdir,
        baseline: Baseline,
        repair: Callable[[Edit], Repaired],
    ) -> None:
        self._options, self._coordinator = options, coordinator
        self._workdir, self._baseline, self._repair = workdir, baseline, repair
        self._trained: nn.Module | None = None
        self._figures = Figures()

    def train_with_gates(
        self, allocator: Allocator, request: Request, first: Proposal
    ) -> Allocator:
        """Take the steps before the cut, and return an allocator that goes by the gates' scores."""
        options, coordinator, edit = self._options, self._coordinator, first.edit
        if options.criterion:
            edit, self._figures = by_criterion(
                edit, options, coordinator.calibration, coordinator.progress
            )
        problem, coupling = allocator.problem(request.latency), edit.analysis.coupling
        effects = [each.effect for each in problem.decisions if each.effect]
        spread = np.array(
            [[e.groups.get(n, 0) for e in effects] for n in range(len(coupling.groups))]
        )
        kept = np.isin(np.arange(coupling.widths.sum()), coupling.unit_of[edit.kept])
        targets = CostTargets(problem.curves, spread, problem.limits(request.limits), kept)
        arguments = find_units(edit.analysis), targets
        schedule = RecipeSpec(
            options.schedule, SCHEDULES[options.schedule], options.schedule_options, arguments
        )
        self._trained = own_copy(edit.analysis.model)
        phase = Phase(range(options.gated_steps), schedule=schedule)
        _, scores = coordinator.train(self._trained, phase, self._workdir.folder)
        assert scores is not None
        channels, *others = allocator.methods
        scored = _ScoredChannels(
            channels.baseline, channels.budget, np.append(scores, 0)[coupling.unit_of]
        )
        baseline = replace(channels.baseline, analysis=allocator.analysis)
        return Allocator([scored, *others], baseline, is_thorough=True)

    def cut(self, edit: Edit) -> Repaired:
        """Cut the trained model, whose gates have silenced what goes, or repair the original.

        A short training finds the units, but does not make up for them as well as the repair does.
        """
        repaired = replace(self._repair(edit), figures=self._figures)
        if self._trained is None:
            return repaired
        trained = Repaired(edit, *edit.pruned(self._trained), self._figures)
        return min(trained, repaired, key=lambda each: self._baseline.divergence_of(each.model))


class _ScoredChannels(Channels):
    def __init__(self, baseline: Baseline, budget: Budget, by_label: np.ndarray) -> None:
        """Scores go by label, because a rejected edit changes the groups but not the labels."""
        super().__init__(baseline, budget)
        self._by_label = by_label

    def rankings(self, analysis: Analysis) -> list[UnitRanking | None]:
        coupling, scores = analysis.coupling, np.zeros(analysis.coupling.widths.sum() + 1)
        np.maximum.at(scores, coupling.unit_of, self._by_label)
        groups = np.split(scores[:-1], coupling.starts[1:])
        return [
            known and UnitRanking(np.argsort(-each, kind="stable"), losses_by_width(each))
            for known, each in zip(super().rankings(analysis), groups, strict=False)
        ]
