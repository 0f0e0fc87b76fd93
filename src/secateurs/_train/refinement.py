"""Training a repaired candidate of `shrink`: after its cut, and for a deep cut also halfway."""

from dataclasses import dataclass, replace

from secateurs._evaluate.costs import count_macs
from secateurs._evaluate.figures import Figures, TrainingFigures, merged
from secateurs._methods.baseline import Baseline
from secateurs._methods.repair import Repaired, repair
from secateurs._store.plan_file import attach
from secateurs._store.workdir import Workdir
from secateurs._train.coordinator import Coordinator
from secateurs._train.phase import Phase
from secateurs._train.rollouts import Rollouts, train_on_rollouts
from secateurs._train.rounds import first_round, second_round
from secateurs._train.shared_statistics import shared_statistics

_DEEP = 0.15  # the share of MACs below which a cut is made in two rounds


@dataclass(frozen=True)
class Refinement:
    coordinator: Coordinator
    baseline: Baseline
    workdir: Workdir
    schedule: str  # empty for the default
    steps_done: int  # before the cut
    rollouts: Rollouts | None

    def __call__(self, repaired: Repaired) -> Repaired:
        config, analysis, done = self.coordinator.config, self.baseline.analysis, self.steps_done
        assert config is not None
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
            if self.rollouts:
                result = train_on_rollouts(
                    repaired.model, self.rollouts, config, phase, self.coordinator.progress, folder
                )
            else:
                result, _ = self.coordinator.train(repaired.model, phase, folder)
            figures = replace(
                figures,
                steps=done + result.steps,
                loss_before=result.loss_before,
                loss_after=result.loss_after,
            )
        return replace(repaired, figures=merged(repaired.figures, Figures(training=figures)))

    def _in_two_rounds(self, repaired: Repaired, steps: int) -> Repaired | None:
        """Make the same cut with training halfway. Return None if the model does not allow it."""
        if not steps or (first := first_round(repaired.edit)) is None:
            return None
        calibration, progress = self.baseline.calibration, self.coordinator.progress
        middle = repair(first, self.baseline.statistics, calibration, self.workdir, progress)
        attach(middle.model, middle.plan)
        self.coordinator.train(middle.model, Phase(range(steps), middle.plan), self.workdir.folder)
        if (second := second_round(middle.model, first, repaired.edit)) is None:
            return None
        statistics = shared_statistics(second.analysis, calibration, 0, progress)
        final = repair(second, statistics, calibration, self.workdir, progress)
        return replace(repaired, model=final.model, plan=final.plan)
