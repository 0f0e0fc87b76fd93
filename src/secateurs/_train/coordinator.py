"""`shrink` in several processes. The first searches, and the others collect and train for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from secateurs._data.models import named_tensors, own_copy
from secateurs._errors import BudgetError, SecateursError, summarise
from secateurs._fit.calibration import Calibration
from secateurs._fit.statistics import Statistics
from secateurs._graph.analysis import Analysis
from secateurs._graph.surgery.apply import apply_cut
from secateurs._graph.surgery.plan import Plan
from secateurs._progress import Progress
from secateurs._report.report import Report
from secateurs._store.plan_file import attached
from secateurs._store.result import Result
from secateurs._train.best_checkpoint import restore
from secateurs._train.loop import TrainResult
from secateurs._train.phase import Phase, train_phase
from secateurs._train.process_group import ProcessGroup
from secateurs._train.shared_statistics import shared_statistics
from secateurs._train.state import TrainConfig


@dataclass(frozen=True)
class _StatisticsRequest:
    seed: int


@dataclass(frozen=True)
class _Finished:
    plan: Plan
    weights: dict[str, Tensor]
    report: Report
    budget_error: str | None


@dataclass
class Coordinator:
    processes: ProcessGroup
    analysis: Analysis
    calibration: Calibration
    config: TrainConfig | None  # None without training
    progress: Progress
    _workers_wait: bool = True  # and so can be told of an error

    def run(self, work: Callable[[], Result]) -> Result:
        """Return the work's result, or raise its error, in every process."""
        if not self.processes.is_leader:
            return self._serve()
        try:
            result = work()
        except BudgetError as error:
            self._announce(error.best, str(error))
            raise
        except Exception as error:
            if self._workers_wait:
                cause = str(error) if isinstance(error, SecateursError) else summarise(error)
                self.processes.broadcast(SecateursError(cause))
            raise
        self._announce(result, None)
        return result

    def collect_statistics(self, seed: int) -> Statistics:
        with self._shared(_StatisticsRequest(seed)):
            return shared_statistics(
                self.analysis, self.calibration, seed, self.progress, self.processes
            )

    def train(
        self, model: nn.Module, phase: Phase, folder: Path | None
    ) -> tuple[TrainResult, np.ndarray | None]:
        assert self.config is not None
        with self._shared(phase := replace(phase, protected=self.analysis.protected)):
            return train_phase(
                model, self.analysis.model, self.config, phase, self.progress, folder
            )

    @contextmanager
    def _shared(self, request: object) -> Iterator[None]:
        self.processes.broadcast(request)
        self._workers_wait = False
        yield
        self._workers_wait = True

    def _announce(self, result: Result, budget_error: str | None) -> None:
        weights = named_tensors(result.model)
        self.processes.broadcast(_Finished(result.plan, weights, result.report, budget_error))

    def _serve(self) -> Result:
        silent = Progress(shown=False)
        while not isinstance(request := self.processes.broadcast(), _Finished):
            if isinstance(request, _StatisticsRequest):
                shared_statistics(
                    self.analysis, self.calibration, request.seed, silent, self.processes
                )
            elif isinstance(request, Phase) and self.config:
                student = self._shaped_by(request.plan)
                train_phase(student, self.analysis.model, self.config, request, silent, None)
            else:
                raise request
        restore(small := self._shaped_by(request.plan), request.weights)
        result = Result(small, request.plan, request.report, self.analysis.example, None)
        result._is_saved_elsewhere = True
        if request.budget_error:
            raise BudgetError(request.budget_error, result)
        return result

    def _shaped_by(self, plan: Plan | None) -> nn.Module:
        """Return a copy of the original with the plan's shapes. It may have been cut before."""
        small, earlier = own_copy(self.analysis.model), attached(self.analysis.model)
        for cut in plan._cuts[len(earlier._cuts) if earlier else 0 :] if plan else ():
            apply_cut(small, cut)
        return small
