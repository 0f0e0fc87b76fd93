"""What `secateurs shrink` and `secateurs explore` share: their inputs, and their workdir."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from secateurs._api.job import Options
from secateurs._audit.findings.subgroups import examples_for_groups, read_subgroups
from secateurs._cli.arguments import ShrinkArguments
from secateurs._cli.commands.common import metric_of, names_in, read_options
from secateurs._cli.settings import target_of
from secateurs._clock import Clock
from secateurs._data.devices import read_work_device
from secateurs._errors import SecateursError, no_data
from secateurs._inputs.examples.opening import open_examples, require_applicable
from secateurs._inputs.generation_files import read_for_generation
from secateurs._inputs.models import open_models, open_module
from secateurs._inputs.models.preprocessing import Preprocessing, save_preprocessing
from secateurs._inputs.models.source_files import copy_source_files, source_files
from secateurs._inputs.task_files import as_data, for_calibration, task_arguments
from secateurs._papers.options import read_train_options
from secateurs._progress import Progress
from secateurs._runtimes.registry import rewriting_runtime_of
from secateurs._runtimes.stored import ModelInFile
from secateurs._runtimes.target import Target
from secateurs._search.budget import Budget
from secateurs._store import folder
from secateurs._store.workdir import STAGE_FILES
from secateurs._train.data import BATCH_SIZE
from secateurs._train.rendezvous import process_count

_MIN_HELD_OUT = 256


def options_of(given: ShrinkArguments, budget: Budget) -> Options:
    """The minutes count from the start of the command, before torch is imported."""
    target = target_of(given)
    return Options(
        budget,
        Progress(not given.quiet, Clock(given.minutes, given.context.meta["started"])),
        names_in(given.methods),
        read_train_options(
            given.steps, given.augment, names_in(given.recipes), given.criterion, given.schedule
        ),
        metric_of(given),
        # Without a target, a model that does not export can still be measured in PyTorch.
        target=None if vars(target) == vars(Target()) else target,
        max_examples=given.max_examples,
        protect=given.protect or None,
        uniform=given.uniform,
        show_examples=given.show_examples,
        workdir=workdir_of(given),
        work_device=read_work_device(given.work_device),
        seed=given.seed,
    )


def open_inputs(
    given: ShrinkArguments, options: Options
) -> tuple[nn.Module, Any, Options, Callable[[Path], None]]:
    """Return the model, its data, the options with what the files add, and a writer of the
    files that a result gets from its source."""
    model, data, options, preprocessing = _read_inputs(given, options)
    files = source_files(given.model, (given.data, given.eval_data, given.annotations))

    def add_files(result: Path) -> None:
        save_preprocessing(preprocessing, result)
        copy_source_files(files, preprocessing.processor, result)

    return model, data, options, add_files


def _read_inputs(
    given: ShrinkArguments, options: Options
) -> tuple[nn.Module, Any, Options, Preprocessing]:
    progress = options.progress
    if given.data is None and not read_options(given, [given.model]).generates:
        raise no_data()
    progress.say("Loading the model and the data")
    if is_stored := rewriting_runtime_of(Path(given.model)):
        models = open_models([given.model], reading := read_options(given, [given.model]))
        model: nn.Module = ModelInFile(Path(given.model))
        models = replace(models, preprocessing=Preprocessing())  # The file has its own tokenizer.
    else:
        model, models = open_module(given.model, reading := read_options(given))
    if reading.generates:
        if (tokenizer := models.preprocessing.processor) is None and not is_stored:
            raise SecateursError(
                "Generation needs the model's tokenizer, so name the model with hf:."
            )
        texts, more = (
            path and read_for_generation(path, models, reading, progress)
            for path in (given.data, given.eval_data)
        )
        return (
            model,
            texts,
            replace(options, tokenizer=tokenizer, eval_data=more),
            models.preprocessing,
        )

    assert given.data
    for_data = for_calibration(reading, given.data) if given.eval_data else reading
    data = open_examples(given.data, model, models.preprocessing, for_data, progress)
    eval_data = None
    if given.eval_data:
        eval_data = open_examples(given.eval_data, model, data.preprocessing, reading, progress)
        # The report reads it last, when a corrupt example would waste the whole run.
        for _ in progress.over(eval_data, f"Checking every example of '{given.eval_data}'"):
            pass
    require_applicable(reading, [data, eval_data])
    # Enough for calibration, the held-out examples and training. The rest is never decoded.
    most = given.max_examples + max(given.max_examples, _MIN_HELD_OUT)
    if not eval_data:  # At most half are held out.
        most = max(most, 2 * examples_for_groups(read_subgroups(data.subgroups())))
    data = data.sample(most + given.steps * BATCH_SIZE * process_count(), given.seed)
    judged = eval_data or data
    options = replace(
        options,
        eval_data=as_data(eval_data),
        subgroups=judged.subgroups(),
        **task_arguments(judged),
    )
    if "vocabulary" in options.method_names and judged.preprocessing.takes_text:
        options = replace(options, tokenizer=options.tokenizer or judged.preprocessing.processor)
    return model, as_data(data), options, judged.preprocessing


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
