"""secateurs shrink"""

import os
import uuid
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from secateurs._api.shrink import shrink
from secateurs._cli.arguments import ShrinkArguments
from secateurs._cli.commands import searching
from secateurs._cli.commands.common import metric_of, names_in, read_options, saved_text
from secateurs._cli.console import CommandOutput, Exit
from secateurs._errors import BudgetError, SecateursError
from secateurs._inputs.generation_files import read_for_generation
from secateurs._inputs.models import open_module
from secateurs._inputs.models.pooling import saved_pooling
from secateurs._inputs.models.preprocessing import Preprocessing, save_preprocessing
from secateurs._inputs.task_files import as_data
from secateurs._progress import Progress
from secateurs._store import folder
from secateurs._store.file_list import own_files, remove_files
from secateurs._store.locks import reserved
from secateurs._store.result import Result, save_with
from secateurs._train.rendezvous import process_count

_CLOSEST = "closest"
_SAVING = 1  # the seconds of --minutes that are kept for it
# The model, its data, its preprocessing, and further options of `shrink`.
_Opened = tuple[nn.Module, Any, Preprocessing, dict[str, Any]]


def run(given: ShrinkArguments) -> CommandOutput:
    output: Path = given.output
    folder.require_writable(output, given.force)
    progress, workdir = searching.progress_of(given), searching.workdir_of(given)
    # Every process of one torchrun gets the same arguments, and only the first one saves.
    is_first = process_count() == 1 or os.environ.get("RANK") == "0"
    with reserved(output, given.force) if is_first else nullcontext():
        folder.require_replaceable(output, given.force)
        try:
            with progress.never_silent():
                result = _shrink_and_save(given, workdir, progress)
        except BudgetError as error:
            return _budget_missed(error, workdir / _CLOSEST)
        finally:
            if not given.workdir:
                with suppress(OSError):
                    workdir.rmdir()  # only if nothing is left to resume from
    return CommandOutput(_summary(result, output), result.report.to_dict())


def _shrink_and_save(given: ShrinkArguments, workdir: Path, progress: Progress) -> Result:
    options = _options(given)
    is_generating = read_options(given).generates
    model, data, preprocessing, more = (_for_generation if is_generating else _for_calls)(
        given, progress
    )
    if progress.clock.is_limited:
        options["minutes"] = max(round((progress.clock.left - _SAVING) / 60, 3), 0.001)
    add_files = partial(save_preprocessing, preprocessing)
    try:
        result = shrink(model, data, workdir=workdir, **options, **more)
    except BudgetError as error:
        if error.best is not None:
            # Not in the output folder, where a script could take it for what was asked.
            save_with(error.best, workdir / _CLOSEST, add_files)
        raise
    progress.say("Saving the result")
    result._pooling = result._pooling or saved_pooling(given.model)
    try:
        save_with(result, given.output, add_files, overwrite=given.force)
    except folder.FolderInUseError as error:
        elsewhere = workdir / f"result-{uuid.uuid4().hex[:8]}"
        save_with(result, elsewhere, add_files)
        raise SecateursError(
            f"While this run worked, something else wrote to '{given.output}'. That was left as "
            f"it is, and this run's result is in '{elsewhere}'."
        ) from error
    if not (given.workdir or result._is_saved_elsewhere):
        _clear(workdir)
    return result


def _for_calls(given: ShrinkArguments, progress: Progress) -> _Opened:
    model, data, eval_data = searching.open_model_and_data(given, progress)
    options = searching.task_options(eval_data or data, given) | {"eval_data": as_data(eval_data)}
    return model, as_data(data), (eval_data or data).preprocessing, options


def _for_generation(given: ShrinkArguments, progress: Progress) -> _Opened:
    progress.say("Loading the model and the data")
    model, models = open_module(given.model, reading := read_options(given))
    if (tokenizer := models.preprocessing.processor) is None:
        raise SecateursError("Generation needs the model's tokenizer, so name the model with hf:.")
    data, eval_data = (
        path and read_for_generation(path, models, reading, progress)
        for path in (given.data, given.eval_data)
    )
    return model, data, models.preprocessing, {"tokenizer": tokenizer, "eval_data": eval_data}


def _budget_missed(error: BudgetError, closest: Path) -> CommandOutput:
    if error.best is None:
        return CommandOutput("", None, Exit.BUDGET_UNREACHABLE, str(error))
    text, figures = _summary(error.best, closest), error.best.report.to_dict()
    message = f"{error}\nThe closest result is in '{closest}'."
    return CommandOutput(text, figures, Exit.BUDGET_UNREACHABLE, message)


def _summary(result: Result, saved_in: Path) -> str:
    return str(result.report) if result._is_saved_elsewhere else saved_text(result, saved_in)


def _options(given: ShrinkArguments) -> dict[str, Any]:
    if not (budgets := searching.budgets(given)):
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in searching.BUDGETS)
        raise SecateursError(f"There is no budget. Give one or more of {flags}.")
    # The summary suggests "auto" only to a caller who named no methods.
    methods = {"methods": names_in(given.methods)} if given.was_typed("methods") else {}
    return {
        **budgets,
        **methods,
        "steps": given.steps,
        "recipes": names_in(given.recipes) if given.recipes else (),
        "criterion": given.criterion,
        "schedule": given.schedule,
        "augment": given.augment,
        "metric": metric_of(given),
        "target": searching.named_target(given),
        "max_examples": given.max_examples,
        "protect": given.protect or None,
        "uniform": given.uniform,
        "seed": given.seed,
        "progress": not given.quiet,
    }


def _clear(workdir: Path) -> None:
    """Remove the stages, and the closest result of an earlier run that missed its budget."""
    searching.clear_stages(workdir)
    with suppress(OSError):
        closest = (workdir / _CLOSEST).resolve()
        remove_files(closest, own_files(closest))
        closest.rmdir()
