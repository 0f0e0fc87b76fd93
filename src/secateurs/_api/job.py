"""A job: the user's model, data and options, read and ready for the search."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from os import PathLike
from typing import Any, Protocol

import torch

from secateurs._audit.drop import Drop
from secateurs._audit.own_metric import MetricFunction
from secateurs._clock import Clock
from secateurs._data.batches import Unpack
from secateurs._data.calls import Forward
from secateurs._data.devices import read_work_device
from secateurs._errors import SecateursError, option_name, require_integer
from secateurs._graph.protection import Protect
from secateurs._methods.registry import read_methods
from secateurs._papers.options import TrainOptions, read_train_options
from secateurs._progress import Progress
from secateurs._report.figures import Figures
from secateurs._runtimes.target import Target, as_target
from secateurs._search.budget import Budget
from secateurs._search.space import Candidate
from secateurs._search.trials import Trials
from secateurs._store.result import Result
from secateurs._train.coordinator import Coordinator
from secateurs._train.rendezvous import process_count


@dataclass(frozen=True)
class Options:
    """The options that `shrink` and `explore` share. `shrink` describes them."""

    budget: Budget
    progress: Progress
    methods: Sequence[str] = "auto"
    training: TrainOptions = field(default_factory=lambda: read_train_options(0, None, ()))
    metric: str | MetricFunction | None = None
    queries: Any = None
    subgroups: Any = None
    tokenizer: Any = None
    target: Target | None = None
    eval_data: Any = None
    max_examples: int = 1024
    forward: Forward | None = None
    unpack: Unpack | None = None
    protect: Protect = None
    uniform: bool = False
    show_examples: bool = False
    workdir: str | PathLike[str] | None = None
    work_device: torch.device | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        read_methods(self.methods), as_target(self.target)
        require_integer("max_examples", self.max_examples, 1)
        require_integer("seed", self.seed, 0)
        object.__setattr__(self, "work_device", read_work_device(self.work_device))
        if self.progress.clock.is_limited and process_count() > 1:
            raise SecateursError(f"{option_name('minutes')} works only in a single process.")

    @property
    def method_names(self) -> frozenset[str]:
        return read_methods(self.methods)

    @staticmethod
    def of(arguments: Mapping[str, Any], budget: Budget) -> "Options":
        """Read the arguments of a public call, by their names."""
        progress = Progress(arguments["progress"], Clock(arguments["minutes"]))
        names = "steps", "augment", "recipes", "criterion", "schedule"
        training = read_train_options(*(arguments[name] for name in names))
        same: dict[str, Any] = {
            x.name: arguments[x.name] for x in fields(Options) if x.name in arguments
        }
        same.update(budget=budget, progress=progress, training=training)
        return Options(**same)


class Job(Protocol):
    """What differs between a traced model and a generator. The calls come in this order."""

    options: Options
    report_examples: int | None  # that `start` has kept, to end in time

    def digest(self) -> str:
        """Return a fingerprint of the model, the data and the options."""

    def start(self, report_examples: int | None = None) -> Coordinator:
        """Fit the work to the time, and join any other processes."""

    def trials(self) -> Trials:
        """Build and time the original, and refuse now what would fail later."""

    def halve_batches(self) -> bool:
        """Prepare to `start` again with less memory, and return whether that is possible."""

    def drop(self, candidate: Candidate) -> Drop:
        """Measure the metric's drop, on the held-out examples that steer `max_drop`."""

    def audit(self, candidate: Candidate) -> Figures:
        """Compare the candidate's files with the original, on the report's examples."""

    def result(self, candidate: Candidate, figures: Figures) -> Result:
        """Hand the candidate over, with a module that shares nothing with the original."""

    def advice_on_size(self) -> str:
        """Return a further sentence for a budget in size that is out of reach, or none."""
