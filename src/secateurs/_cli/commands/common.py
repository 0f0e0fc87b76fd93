"""Turning the arguments that several commands share into the library's objects."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from secateurs._cli.arguments import (
    Arguments,
    AuditArguments,
    InspectArguments,
    MeasureArguments,
    ProbeArguments,
    ShrinkArguments,
)
from secateurs._cli.settings import target_of, values_for
from secateurs._inputs.examples.opening import open_examples
from secateurs._inputs.models import Models, names_a_generator
from secateurs._inputs.models.code import named_callable
from secateurs._inputs.models.dummy_inputs import dummy_inputs
from secateurs._inputs.options import ReadOptions
from secateurs._progress import Progress
from secateurs._store.result import Result


def read_options(given: Arguments, specs: Sequence[str] = ()) -> ReadOptions:
    """`specs` names the models, if files among them can make this a job that generates."""
    generates = bool(target_of(given).new_tokens) or any(map(names_a_generator, specs))
    return ReadOptions(**values_for(ReadOptions, given), generates=generates)


def metric_of(given: ShrinkArguments | AuditArguments) -> Any:
    return named_callable(given.metric) if given.metric and ":" in given.metric else given.metric


def names_in(text: str | None) -> tuple[str, ...]:
    return tuple(name.strip().lower() for name in (text or "").split(",") if name.strip())


def example_inputs(
    models: Models, given: InspectArguments | MeasureArguments | ProbeArguments, batch_size: int
) -> Any:
    if given.data is None:
        return dummy_inputs(models, given.input_shape, batch_size)
    reading, progress = replace(read_options(given), no_labels=True), Progress(not given.quiet)
    examples = open_examples(given.data, models.first, models.preprocessing, reading, progress)
    return examples.first(batch_size)


def saved_text(result: Result, folder: Path) -> str:
    files = ", ".join(sorted(file.name for file in folder.iterdir()))
    return f"{result.report}\n\nSaved in {folder}: {files}"
