"""The stages of `explore`, which writes each result to a frontier's folder once it is finished."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from secateurs._api.frontier import Frontier
from secateurs._api.job import Job, Options
from secateurs._api.results import audited
from secateurs._api.shrink import read_job
from secateurs._api.work_device import in_smaller_batches
from secateurs._data.devices import device_of
from secateurs._data.isolation import isolated
from secateurs._data.scratch import Scratch
from secateurs._errors import SecateursError
from secateurs._report.figures import Figures, merged
from secateurs._report.numbers import verdict_format
from secateurs._report.report import figures_of
from secateurs._search.along_frontier import along_frontier
from secateurs._search.pace import Work
from secateurs._search.trials import Trial, Trials
from secateurs._store.frontier_folder import FrontierFolder, open_frontier, resumed
from secateurs._store.result import save_with
from secateurs._store.stored_result import Origin
from secateurs._store.workdir import writable_folder
from secateurs._train.rendezvous import process_count

_MOST_RESULTS = 12
_USELESS_DROP, _USELESS_LOSS = 0.2, 0.3  # Beyond either, no deeper cut is tried.


@dataclass(frozen=True)
class Destination:
    """Where the results go. By default that is the workdir, or else a temporary folder."""

    folder: Path | None = None
    overwrite: bool = False
    add_files: Callable[[Path], None] = lambda _: None
    most_results: int | None = None


def run_explore(
    model: nn.Module, data: Any, options: Options, destination: Destination
) -> tuple[Frontier, bool]:
    """Return the frontier, and whether Ctrl-C stopped the search before its end."""
    training, progress = options.training, options.progress
    if training.has_gates or process_count() > 1:
        cause = (
            "several processes" if process_count() > 1 else f"the schedule '{training.schedule}'"
        )
        raise SecateursError(f"explore does not work with {cause}. Use shrink, with a budget.")
    with progress.never_silent():
        job = read_job(model, data, options)
        with isolated(options.seed):
            stored, scratch = _open_folder(job, destination)
            search = partial(_search, job, stored, destination)
            trials, was_stopped = in_smaller_batches(search, job.halve_batches)
    stored.notes = trials.all_notes()
    stored.write()
    if not stored.points:
        raise SecateursError(
            " ".join(["No result was faster or smaller than the original.", *stored.notes])
        )
    assert trials.original.artifact is not None
    origin = Origin(trials.original.artifact, options.tokenizer, device_of(model), scratch)
    return Frontier(stored, origin), was_stopped


def _search(job: Job, stored: FrontierFolder, destination: Destination) -> tuple[Trials, bool]:
    job.start(stored.report_examples)
    stored.report_examples, progress = job.report_examples, job.options.progress
    if stored.points:
        progress.tell(f"Resuming: {len(stored.points)} results are done")
    if stored.lost:
        progress.tell("Some results are missing or damaged, and are made again")
    trials = job.trials()
    keep = partial(_keep, job, trials, stored, destination, [*trials.notes])
    try:
        most = destination.most_results or _MOST_RESULTS
        for visit in along_frontier(trials, stored.visits, stored.lost, keep, most):
            stored.visits.append(visit)
            stored.write()
    except KeyboardInterrupt:
        if not stored.points:
            raise
        return trials, True
    return trials, False


def _open_folder(job: Job, destination: Destination) -> tuple[FrontierFolder, Scratch | None]:
    if destination.folder is None and job.options.workdir is None:
        return FrontierFolder((scratch := Scratch()).path), scratch
    key, workdir = job.digest(), writable_folder(job.options.workdir)
    folder = destination.folder or (workdir or Path()) / f"frontier-{key[:12]}"
    return resumed(open_frontier(folder), key, destination.overwrite), None


def _keep(
    job: Job,
    trials: Trials,
    stored: FrontierFolder,
    destination: Destination,
    notes: list[str],
    trial: Trial,
) -> bool:
    """Audit and save a finished trial. Return whether a deeper cut could still be of use."""
    assert trial.candidate is not None
    with trials.pace.timing(Work.REPORT), warnings.catch_warnings(action="ignore"):
        result = job.result(
            trial.candidate, merged(audited(job, trials, trial), Figures(notes=(*notes,)))
        )
        trials.progress.say("Saving the result")
        save = partial(save_with, result, add_files=destination.add_files)
        name = stored.add(figures := figures_of(result.report), trial.rung.name, save)
    metric = verdict_format(figures)
    drop = "unknown" if figures.drop is None else metric.with_unit(figures.drop)
    trials.progress.tell(
        f"Finished the result {name}. {metric.title}: the drop is {drop}"
        if name
        else "That result is no better than an earlier one, so it is not kept"
    )
    is_ruined = metric.is_percent and (figures.drop or 0) > _USELESS_DROP
    return trial.loss <= _USELESS_LOSS and not is_ruined
