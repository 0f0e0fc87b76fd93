"""secateurs audit"""

import tempfile
from dataclasses import replace
from pathlib import Path

from secateurs._api.audit import audit
from secateurs._cli.arguments import AuditArguments
from secateurs._cli.commands.common import metric_of, names_in, read_options, target_of
from secateurs._cli.console import CommandOutput, Exit
from secateurs._errors import SecateursError
from secateurs._evaluate.report import figures_of
from secateurs._inputs.examples.opening import open_examples
from secateurs._inputs.models import open_models
from secateurs._inputs.task_files import as_data, task_arguments
from secateurs._progress import Progress

_CODES = {"pass": Exit.OK, "fail": Exit.AUDIT_FAILED}
_TASKS = {"language_model": "language_modelling", "tokens": "token_classification"}


def run(given: AuditArguments) -> CommandOutput:
    reading, progress = read_options(given), Progress(not given.quiet)
    if given.output:
        _require_report_file(given.output)
    models = open_models([given.original, given.candidate], reading)
    data = open_examples(given.data, models.first, models.preprocessing, reading, progress)
    preprocessing = data.preprocessing
    unlabelled = replace(reading, no_labels=True, subgroup_column=None, query_column=None)
    ood = given.ood_data and open_examples(
        given.ood_data, models.first, preprocessing, unlabelled, progress
    )
    report = audit(
        models.first,
        models.each[1],
        as_data(data),
        metric=metric_of(given),
        task=given.task or _TASKS.get(preprocessing.kind or ""),
        max_drop=given.max_drop,
        subgroups=data.subgroups(),
        class_names=preprocessing.classes,
        ood_data=ood,
        checks=names_in(given.checks),
        target=target_of(given),
        show_examples=given.show_examples,
        seed=given.seed,
        progress=not given.quiet,
        **task_arguments(data),
    )
    figures = report.to_dict()
    code = _CODES.get(figures_of(report).verdict or "", Exit.AUDIT_UNDECIDED)
    try:
        if given.output:
            report.save(given.output)
    except SecateursError as error:
        return CommandOutput(str(report), figures, Exit.ERROR, str(error))
    return CommandOutput(str(report), figures, code)


def _require_report_file(file: Path) -> None:
    if file.suffix.lower() not in (".html", ".json") or file.is_dir():
        raise SecateursError(f"-o takes a file that ends in .html or .json, but got '{file}'.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=file.parent).close()
    except OSError as error:
        raise SecateursError(f"'{file}' cannot be written: {error.strerror}.") from error
