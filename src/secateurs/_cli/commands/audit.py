"""secateurs audit"""

import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from secateurs._api.audit import audit
from secateurs._cli.arguments import AuditArguments
from secateurs._cli.commands.common import metric_of, names_in, read_options
from secateurs._cli.console import CommandOutput, Exit
from secateurs._cli.settings import target_of
from secateurs._errors import SecateursError
from secateurs._inputs.examples.batches import FileDataset
from secateurs._inputs.examples.opening import open_examples, require_applicable, with_candidate
from secateurs._inputs.generation_files import read_for_generation
from secateurs._inputs.models import Models, open_models
from secateurs._inputs.models.preprocessing import Preprocessing, same_preprocessing
from secateurs._inputs.options import ReadOptions
from secateurs._inputs.rereading import own_preprocessing
from secateurs._inputs.task_files import as_data, task_arguments
from secateurs._progress import Progress
from secateurs._report.report import figures_of
from secateurs._runtimes.registry import default_target

_CODES = {"pass": Exit.OK, "fail": Exit.AUDIT_FAILED}
_TASKS = {"language_model": "language_modelling", "tokens": "token_classification"}


def run(given: AuditArguments) -> CommandOutput:
    specs, progress = [given.original, given.candidate], Progress(not given.quiet)
    if given.output:
        _require_report_file(given.output)
    models = open_models(specs, reading := read_options(given, specs), given.runtime)
    read = _generation_options if reading.generates else _call_options
    report = audit(
        models.first,
        models.each[1],
        metric=metric_of(given),
        max_drop=given.max_drop,
        checks=names_in(given.checks),
        target=default_target(models.each, target_of(given)),
        show_examples=given.show_examples,
        work_device=given.work_device,
        seed=given.seed,
        progress=not given.quiet,
        **read(given, models, reading, progress),
    )
    figures = report.to_dict()
    code = _CODES.get(figures_of(report).verdict or "", Exit.AUDIT_UNDECIDED)
    try:
        if given.output:
            report.save(given.output)
    except SecateursError as error:
        return CommandOutput(str(report), figures, Exit.ERROR, str(error))
    return CommandOutput(str(report), figures, code)


def _generation_options(
    given: AuditArguments, models: Models, reading: ReadOptions, progress: Progress
) -> dict[str, Any]:
    """Return the arguments for an audit of generation, also those that it must refuse."""
    return {
        "data": read_for_generation(given.data, models, reading, progress),
        "tokenizer": models.own[0].processor or models.preprocessing.processor,
        "task": given.task,
        "subgroups": given.subgroup_column,
        "ood_data": given.ood_data,
    }


def _call_options(
    given: AuditArguments, models: Models, reading: ReadOptions, progress: Progress
) -> dict[str, Any]:
    usual, own = own_preprocessing(models, given.candidate, reading)
    data = open_examples(given.data, models.first, usual, reading, progress)
    preprocessing = data.preprocessing
    unlabelled = replace(reading, no_labels=True, subgroup_column=None, query_column=None)
    ood = None
    if given.ood_data:
        ood = open_examples(given.ood_data, models.first, preprocessing, unlabelled, progress)
    require_applicable(reading, [data, ood])
    arguments = task_arguments(data) | {"data": as_data(data)}
    is_shared = usual.kind in ("speech", "detection") and not same_preprocessing(usual, own)
    if is_shared or (usual.classes and own.classes and usual.classes != own.classes):
        warnings.warn(
            f"'{given.candidate}' has preprocessing or classes of its own, but gets those of "
            f"'{given.original}'. That may lower its accuracy.",
            stacklevel=1,
        )
    if own != usual:
        arguments |= _for_candidate(data, arguments, models, own)
        ood = ood and with_candidate(ood, models.each[1], own)
    return arguments | {
        "task": given.task or _TASKS.get(preprocessing.kind or ""),
        "subgroups": data.subgroups(),
        "class_names": preprocessing.classes,
        "ood_data": ood,
    }


def _for_candidate(
    data: FileDataset, arguments: dict[str, Any], models: Models, own: Preprocessing
) -> dict[str, Any]:
    """Return the arguments that make the candidate read the data with its own preprocessing."""
    if arguments["data"] is not data:  # It is left as text.
        tokenizer = task_arguments(replace(data, preprocessing=own))["tokenizer"]
        return {"tokenizer": (arguments["tokenizer"], tokenizer)}
    if own.kind == "language_model":  # Its windows are cut from tokens, and become texts again.
        old, new = data.preprocessing.processor, own.processor
        texts = [old.decode(ids[0], skip_special_tokens=True) for _, ids in data]
        is_alike = all(old(text)["input_ids"] == new(text)["input_ids"] for text in texts)
        return {} if is_alike else {"data": texts, "tokenizer": (old, new)}
    return {"data": with_candidate(data, models.each[1], own)}


def _require_report_file(file: Path) -> None:
    if file.suffix.lower() not in (".html", ".json") or file.is_dir():
        raise SecateursError(f"-o takes a file that ends in .html or .json, but got '{file}'.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=file.parent).close()
    except OSError as error:
        raise SecateursError(f"'{file}' cannot be written: {error.strerror}.") from error
