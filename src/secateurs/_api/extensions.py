"""What `shrink` does only on request: training, published methods, rollouts, several processes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from secateurs._api.memory import batch_size_for
from secateurs._audit.held_out import HeldOut
from secateurs._costs.budget import Budget
from secateurs._data.batches import Reader
from secateurs._data.devices import to_users_device
from secateurs._data.sources import Source
from secateurs._data.split import split
from secateurs._errors import BudgetError
from secateurs._fit.calibration import Calibration
from secateurs._fit.statistics import Statistics
from secateurs._graph.analysis import Analysis
from secateurs._inputs.user_data import HELD_OUT, UserData
from secateurs._methods.baseline import Baseline
from secateurs._methods.edit import Edit
from secateurs._methods.reconstruction import reconstructed
from secateurs._methods.repair import Repaired, repair
from secateurs._papers.by_criterion import repaired_by_criterion
from secateurs._papers.by_schedule import ScheduledPruning
from secateurs._papers.options import TrainOptions
from secateurs._progress import Progress
from secateurs._search.evaluator import Hooks
from secateurs._store.result import Result
from secateurs._store.workdir import Workdir
from secateurs._train.coordinator import Coordinator
from secateurs._train.data import ExamplePool
from secateurs._train.phase import require_trainable
from secateurs._train.refinement import Refinement
from secateurs._train.rendezvous import join_processes, process_count
from secateurs._train.rollouts import (
    Collector,
    Rollouts,
    as_collector,
    collected,
    repaired_on_rollouts,
)


class Extensions:
    """`shrink` calls these methods in their order. By default each changes nothing."""

    _coordinator: Coordinator

    def __init__(
        self,
        model: nn.Module,
        options: TrainOptions,
        max_examples: int,
        seed: int,
        progress: Progress,
    ) -> None:
        self._model, self._options, self._max_examples = model, options, max_examples
        self._seed, self._progress = seed, progress
        self._collect: Collector | None = None
        self._rollouts: Rollouts | None = None
        self._pool: ExamplePool | None = None
        self.steps = options.steps
        self.needs_a_cut = bool(options.steps or options.criterion)  # of weights, to act on
        self.can_rank_experts = not (options.criterion or options.has_gates)

    def first_rollout(self, given: UserData) -> UserData:
        """Call `data` with the original if it is a function."""
        self._collect = as_collector(given.calibration)
        if self._collect is None:
            return given
        return replace(given, calibration=collected(self._collect, self._model, self._seed))

    def keep_for_rollouts(self, given: UserData, read: Reader) -> UserData:
        """Hold out the report's examples first, since rollouts use all the others again."""
        if self._collect and given.evaluation is None:
            held, rest = split(given.calibration, HELD_OUT, self._seed)
            given = replace(given, calibration=rest, evaluation=held)
        if self._collect:
            self._rollouts = Rollouts(self._collect, read, self._seed, (given.calibration,))
        return given

    def keep_for_training(self, source: Source) -> Source:
        """Return a source that keeps the examples of a stream as they are read."""
        if self._options.steps:
            self._pool = ExamplePool(source, self._options.steps * process_count(), self._seed)
        return self._pool.source if self._pool else source

    def start(
        self,
        analysis: Analysis,
        calibration: Calibration,
        held_out: HeldOut,
        settings: dict[str, Any],
    ) -> None:
        """Join the other processes, which must have the same job, and prepare any training."""
        shared = analysis.model, settings, replace(self._options, augment=None)
        processes, config = join_processes(analysis.model, chain(shared, calibration.batches)), None
        if self._pool:
            train_data = self._pool.split(held_out.set_aside, calibration.batches)
            config = self._options.config(train_data, self._seed, processes)
            require_trainable(analysis.model, config, analysis.protected)
        self._statistics_seed = int(torch.randint(2**31, ()))
        self._coordinator = Coordinator(processes, analysis, calibration, config, self._progress)

    def run(self, work: Callable[[], Result]) -> Result:
        """Do the work in the first process. Any others help it, and get its result."""
        try:
            result = self._coordinator.run(work)
        except BudgetError as error:
            to_users_device(error.best.model, self._model)
            raise
        to_users_device(result.model, self._model)
        return result

    def collect_statistics(self) -> Statistics:
        return self._coordinator.collect_statistics(self._statistics_seed)

    def fits_blocks(self, budget: Budget) -> bool:
        """Only a search that ends with one candidate can give it all the time that is left."""
        has_one_result = bool(budget.given) and not budget.wants_fastest
        is_trained_first = self._options.has_gates or self._options.schedule == "rounds"
        can_be_fitted = not (is_trained_first or self._rollouts)
        return self._progress.clock.is_limited and has_one_result and can_be_fitted

    def hooks(self, baseline: Baseline, workdir: Workdir, budget: Budget) -> Hooks:
        options, calibration, progress = self._options, baseline.calibration, self._progress

        def least_squares(edit: Edit) -> Repaired:
            if not edit.needs_repair:  # and so no statistics
                return Repaired(edit, *edit.applied())
            return repair(edit, baseline.statistics, calibration, workdir, progress)

        hooks = Hooks(least_squares)
        if options.has_gates:
            gated = ScheduledPruning(options, self._coordinator, workdir, baseline, hooks.repair)
            hooks = Hooks(gated.cut, reallocate=gated.train_with_gates)
        elif options.criterion:
            hooks = Hooks(
                partial(repaired_by_criterion, options, calibration, progress, hooks.repair)
            )
        if options.steps:
            done = options.gated_steps if options.has_gates else 0
            how = options.schedule, done, self._rollouts, self.fits_blocks(budget)
            training = Refinement(self._coordinator, baseline, workdir, *how)
            return replace(hooks, refine=training)
        if self._rollouts:
            sizes = self._max_examples, batch_size_for(baseline.analysis)
            return replace(
                hooks, refine=partial(repaired_on_rollouts, self._rollouts, *sizes, progress)
            )
        if self.fits_blocks(budget):
            return replace(hooks, refine=partial(reconstructed, baseline))
        return hooks
