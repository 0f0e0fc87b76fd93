"""Options and results that several commands have."""

from dataclasses import fields, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from secateurs._inputs.examples.fitting import open_examples
from secateurs._inputs.models import Models
from secateurs._inputs.models.code import named_callable
from secateurs._inputs.models.made_up import made_up_inputs
from secateurs._inputs.options import ReadOptions
from secateurs._progress import Progress
from secateurs._runtimes.target import Target
from secateurs._store.result import Result


def target_of(given: SimpleNamespace) -> Target:
    names = {each.name for each in fields(Target)}
    return Target(**{name: value for name, value in vars(given).items() if name in names})


def metric_of(given: SimpleNamespace) -> Any:
    return named_callable(given.metric) if ":" in (given.metric or "") else given.metric


def names_in(text: str | None) -> tuple[str, ...]:
    return tuple(name.strip().lower() for name in (text or "").split(",") if name.strip())


def example_inputs(models: Models, given: SimpleNamespace, batch_size: int) -> Any:
    if given.data is None:
        return made_up_inputs(models, given.input_shape, batch_size)
    reading, progress = replace(ReadOptions.among(given), no_labels=True), Progress(not given.quiet)
    examples = open_examples(given.data, models.first, models.preprocessing, reading, progress)
    return examples.first(batch_size)


def saved_text(result: Result, folder: Path) -> str:
    files = ", ".join(sorted(file.name for file in folder.iterdir()))
    return f"{result.report}\n\nSaved in {folder}: {files}"
