"""secateurs shrink"""

import os
import uuid
import warnings
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from secateurs._api.job import Options
from secateurs._api.shrink import run_shrink
from secateurs._cli.arguments import ShrinkArguments
from secateurs._cli.commands import searching
from secateurs._cli.commands.common import saved_text
from secateurs._cli.console import CommandOutput, Exit
from secateurs._cli.settings import budget_of, target_of
from secateurs._errors import BudgetError, SecateursError
from secateurs._methods.edit import STALE_CONFIG
from secateurs._report.report import figures_of
from secateurs._report.sentences import ruin
from secateurs._store import folder
from secateurs._store.file_list import own_files, remove_files
from secateurs._store.locks import reserved
from secateurs._store.result import Result, require_deployed_file, save_with
from secateurs._train.rendezvous import process_count

_CLOSEST = "closest"


def run(given: ShrinkArguments) -> CommandOutput:
    output: Path = given.output
    folder.require_writable(output, given.force)
    options = searching.options_of(given, budget_of(given))
    if given.deploy_only:  # With a target, the search cannot fall back to PyTorch.
        require_deployed_file(target := target_of(given))
        options = replace(options, target=target)
    workdir = searching.workdir_of(given)
    # Every process of one torchrun gets the same arguments, and only the first one saves.
    is_first = process_count() == 1 or os.environ.get("RANK") == "0"
    with reserved(output, given.force) if is_first else nullcontext():
        folder.require_replaceable(output, given.force)
        try:
            with options.progress.never_silent():
                result = _shrink_and_save(given, options, workdir)
        except BudgetError as error:
            return _budget_missed(error, workdir / _CLOSEST)
        finally:
            if not given.workdir:
                with suppress(OSError):
                    workdir.rmdir()  # only if nothing is left to resume from
    figures = figures_of(result.report)
    if STALE_CONFIG in figures.notes:
        warnings.warn(STALE_CONFIG, stacklevel=1)
    code = Exit.AUDIT_FAILED if figures.ruinous else Exit.OK
    return CommandOutput(_summary(result, output), result.report.to_dict(), code, ruin(figures))


def _shrink_and_save(given: ShrinkArguments, options: Options, workdir: Path) -> Result:
    model, data, options, add_files = searching.open_inputs(given, options)
    save = partial(save_with, add_files=add_files, deploy_only=given.deploy_only)
    try:
        result = run_shrink(model, data, options)
    except BudgetError as error:
        if error.best is not None:
            # Not in the output folder, where a script could take it for what was asked.
            save(error.best, workdir / _CLOSEST)
        raise
    options.progress.say("Saving the result")
    try:
        save(result, given.output, overwrite=given.force)
    except folder.FolderInUseError as error:
        elsewhere = workdir / f"result-{uuid.uuid4().hex[:8]}"
        save(result, elsewhere)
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


def _clear(workdir: Path) -> None:
    """Remove the stages, and the closest result of an earlier run that missed its budget."""
    searching.clear_stages(workdir)
    with suppress(OSError):
        closest = (workdir / _CLOSEST).resolve()
        remove_files(closest, own_files(closest))
        closest.rmdir()
