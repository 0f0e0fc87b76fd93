"""Training a repaired candidate of `shrink`: after its cut, and for a deep cut also halfway."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from secateurs._audit.costs.timed import count_macs
from secateurs._data.fingerprint import fingerprint
from secateurs._methods.baseline import Baseline
from secateurs._methods.reconstruction import reconstructed
from secateurs._methods.repair import Repaired, repair
from secateurs._report.figures import Figures, TrainingFigures, merged
from secateurs._store.plan_file import attach
from secateurs._store.workdir import Workdir
from secateurs._train.best_checkpoint import restore, snapshot
from secateurs._train.loop import TrainResult
from secateurs._train.phase import Phase, phase_seconds
from secateurs._train.rollouts import Rollouts, train_on_rollouts
from secateurs._train.rounds import first_round, second_round
from secateurs._train.shared_statistics import shared_statistics
from secateurs._train.state import TrainConfig

# Takes a phase, and the `student` and the `folder` for checkpoints. All the processes take part.
Trainer = Callable[..., tuple[TrainResult, np.ndarray | None]]

_DEEP = 0.15  # the share of MACs below which a cut is made in two rounds
_SLOWER_TRAINING = 1.1  # than its first steps suggest


@dataclass(frozen=True)
class Refinement:
    train: Trainer
    config: TrainConfig
    baseline: Baseline
    workdir: Workdir
    schedule: str  # empty for the default
    steps_done: int  # before the cut
    rollouts: Rollouts | None
    fits_blocks: bool  # first, in the time that the training will leave

    def __call__(self, repaired: Repaired) -> Repaired:
        config, analysis, done = self.config, self.baseline.analysis, self.steps_done
        macs, whole = (count_macs(each, analysis.call) for each in (repaired.model, analysis.model))
        schedule = self.schedule or ("rounds" if macs < _DEEP * whole else "once")
        if schedule == "rounds":
            if again := self._in_two_rounds(repaired, config.steps // 4):
                repaired, done = again, config.steps // 4
            else:
                schedule = "once"
        figures = TrainingFigures(done, schedule, tuple(each.name for each in config.recipes))
        if done < config.steps:
            phase, folder = (
                Phase(range(done, config.steps), repaired.plan, analysis.protected),
                self.workdir.folder,
            )
            if self.fits_blocks and not done:
                repaired = self._with_fitted_blocks(repaired, config, phase)
            if self.rollouts:
                result = train_on_rollouts(
                    repaired.model, self.rollouts, config, phase, self.baseline.progress, folder
                )
            else:
                result, _ = self.train(phase, student=repaired.model, folder=folder)
            figures = replace(
                figures,
                steps=done + result.steps,
                loss_before=result.loss_before,
                loss_after=result.loss_after,
            )
        return replace(repaired, figures=merged(repaired.figures, Figures(training=figures)))

    def _with_fitted_blocks(
        self, repaired: Repaired, config: TrainConfig, phase: Phase
    ) -> Repaired:
        """The weights depend on the clock, so training can resume only if they are remembered."""
        teacher, clock = self.baseline.analysis.model, self.baseline.progress.clock
        calibration = self.baseline.calibration

        def fit() -> Repaired:
            seconds = phase_seconds(repaired.model, teacher, config, phase, clock)
            more = config.data.besides(chain(calibration.batches, calibration.validation))
            return reconstructed(self.baseline, repaired, more, _SLOWER_TRAINING * seconds)

        def pack(fitted: Repaired) -> dict:
            return {"weights": snapshot(fitted.model), "notes": fitted.figures.notes}

        def unpack(stored: dict) -> Repaired:
            restore(repaired.model, stored["weights"])
            return replace(repaired, figures=replace(repaired.figures, notes=stored["notes"]))

        weights = self.workdir.folder and fingerprint([repaired.model])[:12]
        return self.workdir.remember(f"blocks-{weights}", fit, pack, unpack)

    def _in_two_rounds(self, repaired: Repaired, steps: int) -> Repaired | None:
        """Make the same cut with training halfway. Return None if the model does not allow it."""
        if not steps or (first := first_round(repaired.edit)) is None:
            return None
        calibration, progress = self.baseline.calibration, self.baseline.progress
        middle = repair(first, self.baseline.statistics, calibration, self.workdir, progress)
        attach(middle.model, middle.plan)
        phase = Phase(range(steps), middle.plan, self.baseline.analysis.protected)
        self.train(phase, student=middle.model, folder=self.workdir.folder)
        if (second := second_round(middle.model, first, repaired.edit)) is None:
            return None
        statistics = shared_statistics(second.analysis, calibration, 0, progress)
        final = repair(second, statistics, calibration, self.workdir, progress)
        return replace(repaired, model=final.model, plan=final.plan)
