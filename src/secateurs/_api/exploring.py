"""The stages of `explore`, which writes each result to a frontier's folder once it is finished."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from secateurs._api.frontier import Frontier
from secateurs._api.preparation import planned, prepare_search
from secateurs._api.shrink_inputs import InputOptions, Inputs, read_inputs
from secateurs._api.shrink_report import Reporter
from secateurs._costs.budget import NoBudget
from secateurs._data.devices import to_users_device
from secateurs._data.isolation import isolated
from secateurs._data.scratch import Scratch
from secateurs._errors import SecateursError
from secateurs._inputs.user_data import UserData
from secateurs._papers.options import TrainOptions
from secateurs._progress import Progress
from secateurs._report.figures import Figures
from secateurs._report.numbers import verdict_format
from secateurs._report.report import figures_of
from secateurs._runtimes.target import Target
from secateurs._search.along_frontier import AlongFrontier
from secateurs._search.evaluator import Candidate
from secateurs._search.pace import Step, exploring_in_words
from secateurs._store.fingerprint import fingerprint
from secateurs._store.frontier_folder import FrontierFolder, Trial, open_frontier, resumed
from secateurs._store.libraries import Pooling
from secateurs._store.result import save_with
from secateurs._store.stored_result import Origin
from secateurs._store.workdir import job_key, writable_folder
from secateurs._train.rendezvous import process_count

_PLANNED_RESULTS = 6  # that the numbers of examples leave time for
_USELESS_DROP, _USELESS_DIVERGENCE = 0.2, 0.3  # Beyond either, no deeper cut is tried.


@dataclass(frozen=True)
class Destination:
    """Where the results go. By default that is the workdir, or else a temporary folder."""

    workdir: str | PathLike[str] | None = None
    folder: Path | None = None
    overwrite: bool = False
    add_files: Callable[[Path], None] = lambda _: None
    most_results: int | None = None
    pooling: Pooling | None = None  # of an embedder that was loaded as a plain encoder


def run_explore(
    model: nn.Module,
    given: UserData,
    options: InputOptions,
    methods: Sequence[str],
    training: TrainOptions,
    target: Target | None,
    progress: Progress,
    destination: Destination,
) -> tuple[Frontier, bool]:
    """Return the frontier, and whether Ctrl-C stopped the search before its end."""
    if training.has_gates or process_count() > 1:
        cause = (
            "several processes" if process_count() > 1 else f"the schedule '{training.schedule}'"
        )
        raise SecateursError(f"explore does not work with {cause}. Use shrink, with a budget.")
    with progress.never_silent():
        inputs = read_inputs(model, given, options, methods, NoBudget(), training, target, progress)
        with isolated(options.seed):
            stored, scratch = _open_folder(inputs, training, destination)
            inputs, job = planned(inputs, _PLANNED_RESULTS, stored.report_examples)
            stored.report_examples = job.report_examples
            progress.tell(exploring_in_words(job, progress.clock))
            if stored.points:
                progress.tell(f"Resuming: {len(stored.points)} results are done")
            inputs.extensions.start(inputs.analysis, inputs.calibration, inputs.held_out, {})
            allocator, evaluator, notes = prepare_search(inputs, job, destination.workdir)
            reporter = Reporter(evaluator, inputs.held_out, suggests_auto=False)
            results = _SavedResults(stored, reporter, notes, destination)
            search = AlongFrontier(allocator, evaluator, results, destination.most_results)
            was_stopped = _run(search, stored)
    stored.notes = [*allocator.notes, *search.notes]
    stored.write()
    if not stored.points:
        raise SecateursError(
            " ".join(["No result was faster or smaller than the original.", *stored.notes])
        )
    original, place = evaluator.baseline.artifact, partial(to_users_device, original=model)
    made_from = original.model, original.call, original.exported, options.tokenizer
    return Frontier(stored, Origin(*made_from, place, scratch)), was_stopped


def _run(search: AlongFrontier, stored: FrontierFolder) -> bool:
    try:
        search.run()
    except KeyboardInterrupt:
        if not stored.points:
            raise
        return True
    return False


def _open_folder(
    inputs: Inputs, training: TrainOptions, destination: Destination
) -> tuple[FrontierFolder, Scratch | None]:
    if destination.folder is None and destination.workdir is None:
        return FrontierFolder((scratch := Scratch()).path), scratch
    held_out: Any = inputs.held_out
    target = vars(inputs.runtime.target)
    settings = inputs.settings | {"target": target, "training": training, "metric": held_out.metric}
    key = job_key(inputs.analysis.model, inputs.calibration.batches, settings)
    key = fingerprint([key, fingerprint(held_out.batches), *filter(None, [held_out.subgroups])])
    workdir = writable_folder(destination.workdir)
    folder = destination.folder or (workdir or Path()) / f"frontier-{key[:12]}"
    return resumed(open_frontier(folder), key, destination.overwrite), None


@dataclass(frozen=True)
class _SavedResults:
    stored: FrontierFolder
    reporter: Reporter
    notes: list[str]
    destination: Destination

    @property
    def trials(self) -> list[Trial]:
        return self.stored.trials

    def add(self, candidate: Candidate | None, trial: Trial) -> None:
        if candidate is not None:
            evaluator = self.reporter.evaluator
            with evaluator.pace.timing(Step.REPORT), warnings.catch_warnings(action="ignore"):
                result = self.reporter.point(candidate, self.notes)  # Warnings are in its notes.
                evaluator.progress.say("Saving the result")
                result._pooling = result._pooling or self.destination.pooling
                save = partial(save_with, result, add_files=self.destination.add_files)
                name = self.stored.add(figures := figures_of(result.report), save)
            evaluator.progress.tell(_in_words(figures, name))
            is_useless = trial.divergence > _USELESS_DIVERGENCE or (
                verdict_format(figures).is_percent and (figures.drop or 0) > _USELESS_DROP
            )
            trial = replace(trial, is_last=trial.is_last or is_useless)
        self.stored.trials.append(trial)
        self.stored.write()


def _in_words(figures: Figures, name: str | None) -> str:
    if name is None:
        return "That result is no better than an earlier one, so it is not kept"
    metric = verdict_format(figures)
    drop = "unknown" if figures.drop is None else metric.with_unit(figures.drop)
    return f"Finished the result {name}. {metric.title}: the drop is {drop}"
