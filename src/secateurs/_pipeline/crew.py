"""`shrink` in several processes. The first decides; the others collect and train when told to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from secateurs._data.models import named_tensors, own_copy
from secateurs._errors import SecateursError, summarise
from secateurs._graph.surgery.apply import apply_cut
from secateurs._graph.surgery.plan import Plan
from secateurs._store.plan_file import attached
from secateurs._store.result import Result
from secateurs._train.process_group import ProcessGroup

Misses = dict[str, float]


@dataclass(frozen=True)
class Finished:
    plan: Plan
    weights: dict[str, Tensor]
    figures: dict[str, Any]
    misses: Misses


class Crew:
    """The first process's side."""

    def __init__(self, processes: ProcessGroup) -> None:
        self.processes, self._is_listening = processes, True

    @contextmanager
    def sharing(self, order: object) -> Iterator[None]:
        self.processes.broadcast(order)
        self._is_listening = False
        yield
        self._is_listening = True

    def lead(self, work: Callable[[], tuple[Result, Misses]]) -> tuple[Result, Misses]:
        """The others get its result, or its error."""
        try:
            result, misses = work()
        except Exception as error:
            if self._is_listening:
                cause = str(error) if isinstance(error, SecateursError) else summarise(error)
                self.processes.broadcast(SecateursError(cause))
            raise
        weights = named_tensors(result.model)
        self.processes.broadcast(Finished(result.plan, weights, result.report.to_dict(), misses))
        return result, misses


def cut_like(model: nn.Module, plan: Plan | None) -> nn.Module:
    """A copy with the plan's shapes. The model may have been cut before."""
    small, earlier = own_copy(model), attached(model)
    for cut in plan._cuts[len(earlier._cuts) if earlier else 0 :] if plan else ():
        apply_cut(small, cut)
    return small
