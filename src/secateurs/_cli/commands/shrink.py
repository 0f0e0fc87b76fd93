"""secateurs shrink"""

import shutil
from contextlib import suppress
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
from secateurs._progress import Progress
from secateurs._runtimes.target import Target
from secateurs._store import folder
from secateurs._store.result import save_with
from secateurs._store.workdir import STAGE_FILES
from secateurs._train.feed import BATCH_SIZE
from secateurs._train.rendezvous import process_count

_BUDGETS = ("speedup", "latency_ms", "macs", "params", "size_mb", "max_drop")
_CLOSEST = "closest"
_LEAST_SET_ASIDE = 256


def run(given: ShrinkArguments) -> CommandOutput:
    output: Path = given.output
    _require_output(output, given.force, given.workdir)
    workdir: Path = given.workdir or Path(f"{output.resolve()}.work")
    options = _options(given)
    model, models = open_module(given.model, read_options(given))
    data, eval_data = _data(model, models.preprocessing, given)
    add_files = partial(save_preprocessing, (eval_data or data).preprocessing)
    try:
        result = shrink(model, data, eval_data=eval_data, workdir=workdir, **options)
        save_with(result, output, add_files)
        if not given.workdir:
            _clear(workdir)
    except BudgetError as error:
        if error.best is None:
            return CommandOutput("", None, Exit.BUDGET_UNREACHABLE, str(error))
        # Not in the output folder, where a script could take it for what was asked.
        save_with(error.best, workdir / _CLOSEST, add_files)
        text, figures = saved_text(error.best, workdir / _CLOSEST), error.best.report.to_dict()
        message = f"{error}\nThe closest result is in '{workdir / _CLOSEST}'."
        return CommandOutput(text, figures, Exit.BUDGET_UNREACHABLE, message)
    finally:
        if not given.workdir:
            with suppress(OSError):
                workdir.rmdir()  # only if nothing is left to resume from
    return CommandOutput(saved_text(result, output), result.report.to_dict())


def _require_output(output: Path, force: bool, workdir: Path | None) -> None:
    folder.require_writable(output)
    if folder.is_result(folder.current(output)) and not force:
        raise SecateursError(f"'{output}' already holds a result. Pass --force to replace it.")
    if workdir and workdir.resolve().is_relative_to(output.resolve()):
        raise SecateursError("--workdir must lie outside the output folder, which is replaced.")


def _options(given: ShrinkArguments) -> dict[str, Any]:
    budgets = {name: value for name in _BUDGETS if (value := getattr(given, name)) is not None}
    if not budgets:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in _BUDGETS)
        raise SecateursError(f"There is no budget. Give one or more of {flags}.")
    # Without a target, a model that does not export can still be cut to a budget that is counted.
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
    model: nn.Module, known: Preprocessing, given: ShrinkArguments
) -> tuple[FileDataset, FileDataset | None]:
    reading, progress = read_options(given), Progress(not given.quiet)
    data, eval_data = open_examples(given.data, model, known, reading, progress), None
    if given.eval_data:
        eval_data = open_examples(given.eval_data, model, data.preprocessing, reading, progress)
        # It is needed last, when a corrupt example would cost the whole run.
        for _ in progress.over(eval_data, f"Checking every example of '{given.eval_data}'"):
            pass
    most = given.max_examples + max(given.max_examples, _LEAST_SET_ASIDE)
    most += given.steps * BATCH_SIZE * process_count()
    return data.sample(most, given.seed), eval_data


def _clear(workdir: Path) -> None:
    for file in workdir.glob(STAGE_FILES):
        file.unlink(missing_ok=True)
    if folder.is_result(workdir / _CLOSEST):
        shutil.rmtree(workdir / _CLOSEST, ignore_errors=True)
