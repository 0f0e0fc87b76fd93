"""Questions with their contexts, in SQuAD's own JSON or in a flat table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from secateurs._errors import SecateursError
from secateurs._inputs.examples import texts
from secateurs._inputs.examples.batches import FileDataset
from secateurs._inputs.examples.columns import find_columns
from secateurs._inputs.files.table import Row, Table, listed, no_examples
from secateurs._inputs.models.preprocessing import Preprocessing
from secateurs._inputs.options import ReadOptions
from secateurs._inputs.questions import read_answers
from secateurs._progress import Progress


@dataclass(frozen=True)
class Questions(FileDataset):
    """A file of questions, left as text since the metric needs that to read the answers."""

    def texts_and_labels(self) -> Any:
        rows = [*self._used_rows()]
        pairs = [tuple(texts.text_in(at, cell) for cell in cells[:2]) for at, cells in rows]
        return pairs, [read_answers(at, cells[2:]) for at, cells in rows]

    def _rows(self) -> Iterator[Row]:
        return self.table.rows([*self.columns.inputs, *filter(None, [self.columns.label])])


def open_questions(
    table: Table, preprocessing: Preprocessing, options: ReadOptions, progress: Progress
) -> Questions:
    for nested in ("paragraphs", "qas"):
        table = _flattened(table, nested) if nested in table.columns else table
    usual = table.find("question", "query"), table.find("context", "passage", "paragraph", "text")
    if len(inputs := options.input_column or [*filter(None, usual)]) != 2 or options.query_column:
        raise SecateursError(
            f"This model answers questions, so '{table.path}' needs the columns 'question' and "
            f"'context', but has {listed(table.columns)}. Name those two by giving --text-column "
            "twice, without --query-column."
        )
    label = options.label_column or table.find("answers", "answer", "answer_text")
    chosen = replace(
        options, input_column=inputs, label_column=label, no_labels=options.no_labels or not label
    )
    columns = find_columns(table, preprocessing, [], chosen)
    answers = f"answers from '{columns.label}'" if columns.label else "no answers"
    progress.say(f"Reading '{table.path}': questions from {listed(columns.inputs)}, {answers}")
    preprocessing = replace(preprocessing, columns=columns.inputs)
    return Questions(table, columns, preprocessing, partial(texts.tokenize, preprocessing))


def _flattened(table: Table, nested: str) -> Table:
    """Make a row of each object in the column `nested`, together with its own row's cells."""

    def records() -> Iterator[tuple[str, dict[str, Any]]]:
        for location, cells in table.rows(table.columns):
            outer = dict(zip(table.columns, cells, strict=True))
            inner = outer.pop(nested)
            if not (isinstance(inner, list) and all(isinstance(each, dict) for each in inner)):
                raise SecateursError(f"{location} needs a list of objects as '{nested}'.")
            yield from ((f"{location}, {nested}[{n}]", outer | x) for n, x in enumerate(inner))

    def read(columns: Sequence[str]) -> Iterator[Row]:
        return ((location, [*map(record.get, columns)]) for location, record in records())

    for _, first in records():
        return Table(table.path, [*first], read)
    raise no_examples(table.path)
