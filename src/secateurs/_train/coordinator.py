"""A search in several processes. The first searches, and the others do their share of the tasks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from secateurs._data.calls import Call
from secateurs._data.models import named_tensors, own_copy
from secateurs._errors import BudgetError, SecateursError, summarise
from secateurs._graph.surgery.apply import apply_cut
from secateurs._graph.surgery.plan import Plan
from secateurs._process_group import ProcessGroup
from secateurs._report.report import Report
from secateurs._store.plan_file import attached
from secateurs._store.result import Result, unmeasured_result
from secateurs._train.best_checkpoint import restore


@dataclass(frozen=True)
class _Finished:
    plan: Plan
    changed_weights: dict[str, Tensor]
    report: Report
    budget_error: str | None


@dataclass
class Coordinator:
    processes: ProcessGroup
    original: nn.Module
    example: Call
    tasks: Mapping[str, Callable[..., Any]]  # that all the processes must run together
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

    def shared(self, task: str) -> Callable[..., Any]:
        """Return the task as a function. Only its positional arguments reach the others."""

        def run(*arguments: Any, **own: Any) -> Any:
            self.processes.broadcast((task, arguments))
            self._workers_wait = False
            found = self.tasks[task](*arguments, **own)
            self._workers_wait = True
            return found

        return run

    def _announce(self, result: Result, budget_error: str | None) -> None:
        if self.processes.size > 1:
            before, after = map(named_tensors, (self.original, result.model))
            changed = {k: x for k, x in after.items() if k not in before or not x.equal(before[k])}
            self.processes.broadcast(_Finished(result.plan, changed, result.report, budget_error))

    def _serve(self) -> Result:
        while not isinstance(request := self.processes.broadcast(), _Finished):
            if isinstance(request, SecateursError):
                raise request
            task, arguments = request
            self.tasks[task](*arguments)
        restore(small := shaped_by(request.plan, self.original), request.changed_weights)
        result = unmeasured_result(small, request.plan, request.report, self.example)
        result._is_saved_elsewhere = True
        if request.budget_error:
            raise BudgetError(request.budget_error, result)
        return result


def shaped_by(plan: Plan | None, original: nn.Module) -> nn.Module:
    """Return a copy of the original with the plan's shapes. It may have been cut before."""
    small, earlier = own_copy(original), attached(original)
    for cut in plan._cuts[len(earlier._cuts) if earlier else 0 :] if plan else ():
        apply_cut(small, cut)
    return small
