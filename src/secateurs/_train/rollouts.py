"""`data` as a function of a model: the examples that the model meets as it acts.

A policy's mistakes lead it to states that the original never sees. So the function is called again
with the changed model, and what it returns is added (DAgger; Ross et al., 2011).
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import Dataset

from secateurs._data.batches import Batch, Reader
from secateurs._data.isolation import isolated
from secateurs._data.models import own_copy
from secateurs._data.sampling import draw_sample
from secateurs._data.sources import Source, joined, open_source
from secateurs._data.spool import Spool
from secateurs._errors import SecateursError, summarise
from secateurs._methods.repair import Repaired, calibration_of, repair
from secateurs._progress import Progress
from secateurs._store.workdir import Workdir
from secateurs._train.data import ExamplePool
from secateurs._train.loop import TrainResult
from secateurs._train.phase import Phase, train_phase
from secateurs._train.rendezvous import process_count
from secateurs._train.shared_statistics import shared_statistics
from secateurs._train.state import TrainConfig

Collector = Callable[[nn.Module], Any]

_PHASES = 3
_NAME = "What data(model) returned"


def as_collector(data: Any) -> Collector | None:
    if not callable(data) or isinstance(data, Iterable | Dataset | nn.Module):
        return None
    if process_count() > 1:
        raise SecateursError("data can be a function only in one process. Pass the examples.")
    return data


def collected(collect: Collector, model: nn.Module, seed: int) -> Any:
    """Call the function on a copy of the model, and return data that can be read many times."""
    disposable = own_copy(model)
    try:
        with isolated(seed):
            found = collect(disposable)
            return list(found) if isinstance(found, Iterator) else found
    except Exception as error:
        raise SecateursError(
            f"The data function failed with {summarise(error)}\nIt is called as data(model)."
        ) from error


@dataclass(frozen=True)
class Rollouts:
    collect: Collector
    read: Reader
    seed: int
    parts: tuple[Any, ...]  # the original's examples, and then those of each later model

    def with_those_of(self, model: nn.Module) -> "Rollouts":
        more = collected(self.collect, model, self.seed + len(self.parts))
        return replace(self, parts=(*self.parts, more))

    def source(self) -> Source:
        return joined([open_source(part, self.read, _NAME) for part in self.parts])


def repaired_on_rollouts(
    rollouts: Rollouts, max_examples: int, batch_size: int, progress: Progress, repaired: Repaired
) -> Repaired:
    """Repair the same cut again, with the cut model's own examples among the original's."""
    source, edit = rollouts.with_those_of(repaired.model).source(), repaired.edit
    sample = draw_sample(source, max_examples, False, batch_size, rollouts.seed)
    calibration = calibration_of(sample.calibration, source.divisible, batch_size)
    statistics = shared_statistics(edit.analysis, calibration, rollouts.seed, progress)
    again = repair(edit, statistics, calibration, Workdir(None, "", progress), progress)
    return replace(again, figures=repaired.figures)


def train_on_rollouts(
    student: nn.Module,
    rollouts: Rollouts,
    config: TrainConfig,
    phase: Phase,
    progress: Progress,
    folder: Path | None,
    held_out: Spool[Batch] | None = None,
) -> TrainResult:
    """Train in a few phases, before each of which the student's own examples are added."""
    marks = np.linspace(phase.steps.start, phase.steps.stop, _PHASES + 1).astype(int)
    outcomes = []
    for start, stop in pairwise(np.unique(marks).tolist()):
        rollouts = rollouts.with_those_of(student)
        pool = ExamplePool(rollouts.source(), stop - start, config.seed)
        pool.fill()
        data = pool.split(hold_out=held_out is None)
        config = replace(config, data=replace(data, held_out=held_out or data.held_out))
        part = replace(phase, steps=range(start, stop))
        outcomes.append(
            train_phase(student, rollouts.read.model, config, part, progress, folder)[0]
        )
    steps = sum(each.steps for each in outcomes)
    return TrainResult(steps, outcomes[0].loss_before, outcomes[-1].loss_after)
