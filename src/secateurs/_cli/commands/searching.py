"""What `secateurs shrink` and `secateurs explore` share: their inputs, and their workdir."""

import os
from pathlib import Path
from typing import Any

from torch import nn

from secateurs._cli.arguments import ShrinkArguments
from secateurs._cli.commands.common import names_in, read_options, target_of
from secateurs._clock import Clock
from secateurs._errors import SecateursError
from secateurs._inputs.examples.batches import FileDataset
from secateurs._inputs.examples.opening import open_examples
from secateurs._inputs.models import open_module
from secateurs._inputs.task_files import for_calibration, task_arguments
from secateurs._progress import Progress
from secateurs._runtimes.target import Target
from secateurs._store import folder
from secateurs._store.workdir import STAGE_FILES
from secateurs._train.data import BATCH_SIZE
from secateurs._train.rendezvous import process_count

BUDGETS = ("speedup", "latency_ms", "macs", "params", "size_mb", "max_drop")
_MIN_HELD_OUT = 256


def budgets(given: ShrinkArguments) -> dict[str, float]:
    return {name: value for name in BUDGETS if (value := getattr(given, name)) is not None}


def progress_of(given: ShrinkArguments) -> Progress:
    """The minutes count from the start of the command, before torch is imported."""
    return Progress(not given.quiet, Clock(given.minutes, given.context.meta["started"]))


def named_target(given: ShrinkArguments) -> Target | None:
    """Without a target, a model that does not export can still be measured in PyTorch."""
    return None if vars(target := target_of(given)) == vars(Target()) else target


def open_model_and_data(
    given: ShrinkArguments, progress: Progress
) -> tuple[nn.Module, FileDataset, FileDataset | None]:
    progress.say("Loading the model and the data")
    model, models = open_module(given.model, reading := read_options(given))
    for_data = for_calibration(reading, given.data) if given.eval_data else reading
    data = open_examples(given.data, model, models.preprocessing, for_data, progress)
    eval_data = None
    if given.eval_data:
        eval_data = open_examples(given.eval_data, model, data.preprocessing, reading, progress)
        # The report reads it last, when a corrupt example would waste the whole run.
        for _ in progress.over(eval_data, f"Checking every example of '{given.eval_data}'"):
            pass
    # Enough for calibration, the held-out examples and training. The rest is never decoded.
    most = given.max_examples + max(given.max_examples, _MIN_HELD_OUT)
    most += given.steps * BATCH_SIZE * process_count()
    return model, data.sample(most, given.seed), eval_data


def task_options(dataset: FileDataset, given: ShrinkArguments) -> dict[str, Any]:
    """Return `queries=`, `subgroups=` and `tokenizer=`, where the task or a method needs them."""
    options, preprocessing = task_arguments(dataset), dataset.preprocessing
    is_needed = "vocabulary" in names_in(given.methods) and preprocessing.takes_text
    if is_needed and options["tokenizer"] is None:
        options["tokenizer"] = preprocessing.processor
    return options | {"subgroups": dataset.subgroups()}


def workdir_of(given: ShrinkArguments) -> Path:
    """By default OUTPUT.work, or a hidden folder inside OUTPUT if its parent cannot be written."""
    output = given.output.resolve()
    if given.workdir and given.workdir.resolve().is_relative_to(output):
        raise SecateursError("--workdir must lie outside the output folder, which is for results.")
    beside = Path(f"{output}.work")
    is_inside = output.is_dir() and not beside.is_dir() and not os.access(output.parent, os.W_OK)
    return given.workdir or (folder.hidden_path(output, "work") if is_inside else beside)


def clear_stages(workdir: Path) -> None:
    for file in workdir.glob(STAGE_FILES):
        file.unlink(missing_ok=True)
