"""What `shrink` does only on request: training, published methods, rollouts, several processes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import nn

from secateurs._api.job import Options
from secateurs._api.memory import batch_size_for
from secateurs._audit.held_out import HeldOut
from secateurs._data.batches import Reader
from secateurs._data.sources import Source
from secateurs._data.split import split
from secateurs._fit.calibration import Calibration
from secateurs._fit.statistics import Statistics
from secateurs._graph.analysis import Analysis
from secateurs._inputs.user_data import HELD_OUT, UserData
from secateurs._methods.baseline import Baseline
from secateurs._methods.edit import Edit
from secateurs._methods.reconstruction import reconstructed
from secateurs._methods.repair import Repaired, repair
from secateurs._methods.traced_space import Stages, TracedSpace
from secateurs._papers.by_criterion import repaired_by_criterion
from secateurs._papers.by_schedule import ScheduledPruning
from secateurs._progress import Progress
from secateurs._search.trials import Trials
from secateurs._store.workdir import Workdir
from secateurs._train.coordinator import Coordinator, shaped_by
from secateurs._train.data import ExamplePool
from secateurs._train.phase import Phase, require_trainable, train_phase
from secateurs._train.refinement import Refinement
from secateurs._train.rendezvous import join_processes, process_count
from secateurs._train.rollouts import (
    Collector,
    Rollouts,
    as_collector,
    collected,
    repaired_on_rollouts,
)
from secateurs._train.shared_statistics import shared_statistics
from secateurs._train.state import TrainConfig


class Extensions:
    """A traced job calls these methods in their order. By default each changes nothing."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        self._model, self._options, self._training = model, options, options.training
        self._seed, self._progress = options.seed, options.progress
        self._collect: Collector | None = None
        self._rollouts: Rollouts | None = None
        self._pool: ExamplePool | None = None
        self._config: TrainConfig | None = None
        self._gated: ScheduledPruning | None = None

    def first_rollout(self, given: UserData) -> UserData:
        """Call `data` with the original if it is a function."""
        self._collect = as_collector(given.calibration)
        if self._collect is None:
            return given
        return replace(given, calibration=collected(self._collect, self._model, self._seed))

    def keep_for_rollouts(self, given: UserData, read: Reader) -> UserData:
        """Hold out the report's examples first, since rollouts use all the others again."""
        if self._collect and given.evaluation is None:
            held, rest = split(given.calibration, HELD_OUT, self._seed, read.required_arguments())
            given = replace(given, calibration=rest, evaluation=held)
        if self._collect:
            self._rollouts = Rollouts(self._collect, read, self._seed, (given.calibration,))
        return given

    @property
    def functions(self) -> tuple[Any, ...]:
        """Those of the user that get the model or its inputs."""
        return self._collect, self._training.own_augment

    def keep_for_training(self, source: Source) -> Source:
        """Return a source that keeps the examples of a stream as they are read."""
        if self._training.steps:
            self._pool = ExamplePool(source, self._training.steps * process_count(), self._seed)
        return self._pool.source if self._pool else source

    def start(
        self,
        analysis: Analysis,
        calibration: Calibration,
        held_out: HeldOut,
        settings: dict[str, Any],
    ) -> Coordinator:
        """Join the other processes, which must have the same job, and prepare any training."""
        shared = analysis.model, settings, replace(self._training, augment=None)
        processes = join_processes(analysis.model, chain(shared, calibration.batches))
        progress = self._progress if processes.is_leader else Progress(shown=False)
        if self._pool:
            train_data = self._pool.split(held_out.set_aside, calibration)
            self._config = self._training.config(train_data, self._seed, processes)
            require_trainable(analysis.model, self._config, analysis.protected)
        seed = int(torch.randint(2**31, ()))

        def train(
            phase: Phase, student: nn.Module | None = None, folder: Path | None = None
        ) -> Any:
            assert self._config is not None
            student = shaped_by(phase.plan, analysis.model) if student is None else student
            return train_phase(student, analysis.model, self._config, phase, progress, folder)

        collect = partial(shared_statistics, analysis, calibration, seed, progress, processes)
        tasks: dict[str, Callable[..., Any]] = {"collect": collect, "train": train}
        self._coordinator = Coordinator(processes, analysis.model, analysis.example, tasks)
        return self._coordinator

    def halve_batches(self) -> bool:
        return bool(self._pool and self._pool.halve_pieces())

    def collect_statistics(self) -> Statistics:
        return self._coordinator.shared("collect")()

    @property
    def fits_blocks(self) -> bool:
        """Only a search that ends with one cut can give it all the time that is left."""
        is_trained_first = self._training.has_gates or self._training.schedule == "rounds"
        can_be_fitted = bool(self._options.budget.limited) and not (
            is_trained_first or self._rollouts
        )
        return self._progress.clock.is_limited and can_be_fitted

    def stages(self, baseline: Baseline, workdir: Workdir) -> Stages:
        training, calibration, progress = self._training, baseline.calibration, self._progress
        train = self._coordinator.shared("train")

        def least_squares(edit: Edit) -> Repaired:
            if not edit.needs_repair:  # and so no statistics
                return Repaired(edit, *edit.applied())
            return repair(edit, baseline.statistics, calibration, workdir, progress)

        is_named = bool(self._options.method_names & {"prune", "lowrank"})
        wants_repair = is_named or bool(training.steps or training.criterion)
        stages = Stages(least_squares, wants_repair=wants_repair, has_own_widths=training.has_gates)
        if training.has_gates:
            self._gated = ScheduledPruning(training, train, workdir, baseline, least_squares)
            stages = replace(stages, repair=self._gated.cut)
        elif training.criterion:
            by_criterion = partial(
                repaired_by_criterion, training, calibration, progress, least_squares
            )
            stages = replace(stages, repair=by_criterion)
        if self._config:
            done = training.gated_steps if training.has_gates else 0
            how = training.schedule, done, self._rollouts, self.fits_blocks
            return replace(stages, refine=Refinement(train, self._config, baseline, workdir, *how))
        if self._rollouts:
            sizes = self._options.max_examples, batch_size_for(baseline.analysis)
            return replace(
                stages, refine=partial(repaired_on_rollouts, self._rollouts, *sizes, progress)
            )
        return (
            replace(stages, refine=partial(reconstructed, baseline)) if self.fits_blocks else stages
        )

    def before_the_search(self, space: TracedSpace, trials: Trials) -> None:
        if self._gated:
            self._gated.train_with_gates(space, trials)
