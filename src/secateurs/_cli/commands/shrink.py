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
from secateurs._cli.commands.common import metric_of, names_in, read_options, saved_text, target_of
from secateurs._cli.console import CommandOutput, Exit
from secateurs._errors import BudgetError, SecateursError
from secateurs._inputs.examples.batches import FileDataset
from secateurs._inputs.examples.opening import open_examples
from secateurs._inputs.models import open_module
from secateurs._inputs.models.preprocessing import Preprocessing, save_preprocessing
from secateurs._inputs.task_files import as_data, for_calibration, task_arguments
from secateurs._progress import Progress
from secateurs._runtimes.target import Target
from secateurs._store import folder
from secateurs._store.file_list import own_files, remove_files
from secateurs._store.locks import reserved
from secateurs._store.result import Result, save_with
from secateurs._store.workdir import STAGE_FILES
from secateurs._train.data import BATCH_SIZE
from secateurs._train.rendezvous import process_count

_BUDGETS = ("speedup", "latency_ms", "macs", "params", "size_mb", "max_drop")
_CLOSEST = "closest"
_MIN_HELD_OUT = 256


def run(given: ShrinkArguments) -> CommandOutput:
    output: Path = given.output
    _require_output(output, given.force, given.workdir)
    workdir = given.workdir or _default_workdir(output.resolve())
    # Every process of one torchrun gets the same arguments, and only the first one saves.
    is_first = process_count() == 1 or os.environ.get("RANK") == "0"
    with reserved(output, given.force) if is_first else nullcontext():
        folder.require_replaceable(output, given.force)
        try:
            result = _shrink_and_save(given, workdir)
        except BudgetError as error:
            return _budget_missed(error, workdir / _CLOSEST)
        finally:
            if not given.workdir:
                with suppress(OSError):
                    workdir.rmdir()  # only if nothing is left to resume from
    return CommandOutput(_summary(result, output), result.report.to_dict())


def _shrink_and_save(given: ShrinkArguments, workdir: Path) -> Result:
    options = _options(given)
    model, models = open_module(given.model, read_options(given))
    data, eval_data = _data(model, models.preprocessing, given)
    add_files = partial(save_preprocessing, (eval_data or data).preprocessing)
    try:
        options |= task_arguments(eval_data or data) | {"eval_data": as_data(eval_data)}
        result = shrink(model, as_data(data), workdir=workdir, **options)
    except BudgetError as error:
        if error.best is not None:
            # Not in the output folder, where a script could take it for what was asked.
            save_with(error.best, workdir / _CLOSEST, add_files)
        raise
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


def _budget_missed(error: BudgetError, closest: Path) -> CommandOutput:
    if error.best is None:
        return CommandOutput("", None, Exit.BUDGET_UNREACHABLE, str(error))
    text, figures = _summary(error.best, closest), error.best.report.to_dict()
    message = f"{error}\nThe closest result is in '{closest}'."
    return CommandOutput(text, figures, Exit.BUDGET_UNREACHABLE, message)


def _summary(result: Result, saved_in: Path) -> str:
    return str(result.report) if result._is_saved_elsewhere else saved_text(result, saved_in)


def _require_output(output: Path, force: bool, workdir: Path | None) -> None:
    folder.require_writable(output, force)
    if workdir and workdir.resolve().is_relative_to(output.resolve()):
        raise SecateursError("--workdir must lie outside the output folder, which is for results.")


def _default_workdir(output: Path) -> Path:
    """Return OUTPUT.work, or a hidden folder inside OUTPUT if its parent cannot be written."""
    beside = Path(f"{output}.work")
    if output.is_dir() and not beside.is_dir() and not os.access(output.parent, os.W_OK):
        return folder.hidden_path(output, "work")
    return beside


def _options(given: ShrinkArguments) -> dict[str, Any]:
    budgets = {name: value for name in _BUDGETS if (value := getattr(given, name)) is not None}
    if not budgets:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in _BUDGETS)
        raise SecateursError(f"There is no budget. Give one or more of {flags}.")
    # Without a target, a model that does not export can still meet a budget of MACs or params.
    target = target_of(given)
    # The summary suggests "auto" only to a caller who named no methods.
    methods = {"methods": names_in(given.methods)} if given.was_typed("methods") else {}
    return {
        **budgets,
        **methods,
        "steps": given.steps,
        "recipes": names_in(given.recipes) if given.recipes else (),
        "criterion": given.criterion,
        "schedule": given.schedule,
        "metric": metric_of(given),
        "target": None if vars(target) == vars(Target()) else target,
        "max_examples": given.max_examples,
        "protect": given.protect or None,
        "uniform": given.uniform,
        "seed": given.seed,
        "progress": not given.quiet,
    }


def _data(
    model: nn.Module, preprocessing: Preprocessing, given: ShrinkArguments
) -> tuple[FileDataset, FileDataset | None]:
    reading, progress = read_options(given), Progress(not given.quiet)
    for_data = for_calibration(reading, given.data) if given.eval_data else reading
    data, eval_data = open_examples(given.data, model, preprocessing, for_data, progress), None
    if given.eval_data:
        eval_data = open_examples(given.eval_data, model, data.preprocessing, reading, progress)
        # The report reads it last, when a corrupt example would waste the whole run.
        for _ in progress.over(eval_data, f"Checking every example of '{given.eval_data}'"):
            pass
    # Enough for calibration, the held-out examples and training. The rest is never decoded.
    most = given.max_examples + max(given.max_examples, _MIN_HELD_OUT)
    most += given.steps * BATCH_SIZE * process_count()
    return data.sample(most, given.seed), eval_data


def _clear(workdir: Path) -> None:
    """Remove the stages, and the closest result of an earlier run that missed its budget."""
    for file in workdir.glob(STAGE_FILES):
        file.unlink(missing_ok=True)
    with suppress(OSError):
        closest = (workdir / _CLOSEST).resolve()
        remove_files(closest, own_files(closest))
        closest.rmdir()
