"""Pruning by a published schedule, which chooses the units while the whole model trains."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import nn

from secateurs._data.models import own_copy
from secateurs._graph.analysis import Analysis
from secateurs._methods.baseline import Baseline
from secateurs._methods.channels.method import Channels
from secateurs._methods.channels.obs import UnitRanking
from secateurs._methods.edit import Edit
from secateurs._methods.repair import Repaired
from secateurs._methods.traced_space import TracedSpace
from secateurs._papers.by_criterion import by_criterion
from secateurs._papers.options import TrainOptions
from secateurs._papers.schedules import SCHEDULES
from secateurs._papers.schedules.cost_targets import CostTargets, losses_by_width
from secateurs._papers.units import find_units
from secateurs._report.figures import Figures
from secateurs._search.budget import Budget
from secateurs._search.locate import locate
from secateurs._search.search import uncut_rungs
from secateurs._search.trials import Trials
from secateurs._store.workdir import Workdir
from secateurs._train.phase import Phase
from secateurs._train.refinement import Trainer
from secateurs._train.state import RecipeSpec


class ScheduledPruning:
    def __init__(
        self,
        options: TrainOptions,
        train: Trainer,
        workdir: Workdir,
        baseline: Baseline,
        repair: Callable[[Edit], Repaired],
    ) -> None:
        self._options, self._train = options, train
        self._workdir, self._baseline, self._repair = workdir, baseline, repair
        self._trained: nn.Module | None = None
        self._figures = Figures()

    def train_with_gates(self, space: TracedSpace, trials: Trials) -> None:
        """Train towards the cut that the budget needs, and rank the units by their gates."""
        options, rung = self._options, locate(trials, uncut_rungs(trials))
        if not rung.cut.config:
            return
        edit, problem = space.edit(rung.config), trials.ladder.problem
        if options.criterion:
            edit, self._figures = by_criterion(
                edit, options, self._baseline.calibration, self._baseline.progress
            )
        channels, coupling = space.methods[0], edit.analysis.coupling
        effects = [each.effect for each in space.decisions_of(channels) if each.effect]
        spread = np.array(
            [[e.groups.get(n, 0) for e in effects] for n in range(len(coupling.groups))]
        )
        kept = np.isin(np.arange(coupling.widths.sum()), coupling.unit_of[edit.kept])
        limits = problem.limits(
            {name: rung.share(name) for name in trials.budget.limited} | trials.budget.counted
        )
        targets = CostTargets([each.curve for each in problem.variables], spread, limits, kept)
        arguments = find_units(edit.analysis), targets
        schedule = RecipeSpec(
            options.schedule, SCHEDULES[options.schedule], options.schedule_options, arguments
        )
        self._trained = own_copy(edit.analysis.model)
        phase = Phase(
            range(options.gated_steps), protected=edit.analysis.protected, schedule=schedule
        )
        _, scores = self._train(phase, student=self._trained, folder=self._workdir.folder)
        assert scores is not None
        by_label = np.append(scores, 0)[coupling.unit_of]
        space.replace_method(
            channels, _ScoredChannels(channels.baseline, channels.budget, by_label)
        )
        trials.forget_cuts()

    def cut(self, edit: Edit) -> Repaired:
        """Cut the trained model, whose gates have silenced what goes, or repair the original.

        A short training finds the units, but does not make up for them as well as the repair does.
        """
        repaired = replace(self._repair(edit), figures=self._figures)
        if self._trained is None:
            return repaired
        trained = Repaired(edit, *edit.pruned(self._trained), self._figures)
        return min(trained, repaired, key=lambda each: self._baseline.loss_of(each.model))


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
