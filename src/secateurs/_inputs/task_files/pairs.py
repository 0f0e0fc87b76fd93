"""Tables of pairs of texts, for similarity and for ranking."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from secateurs._errors import SecateursError
from secateurs._inputs.examples import texts
from secateurs._inputs.examples.batches import FileDataset
from secateurs._inputs.examples.columns import find_columns, require_column, text_columns
from secateurs._inputs.files import header
from secateurs._inputs.files.table import Table, listed, name_key, parse_label
from secateurs._inputs.models.preprocessing import Preprocessing
from secateurs._inputs.options import ReadOptions
from secateurs._inputs.prompts import prompted
from secateurs._inputs.task_data import PAIR_METRICS
from secateurs._progress import Progress

_CANDIDATES = ("passage", "document", "answer", "candidate", "sentence", "text")
_PAIRS = (*header.TEXT_PAIRS, *((q, c) for q in ("query", "question") for c in _CANDIDATES))
_SCORES = ("label", "labels", "score", "similarity", "relevance", "relevant")


@dataclass(frozen=True)
class TextPairs(FileDataset):
    """A file of pairs of texts, left as text since only the model shows how to tokenize them."""

    query: str | None = None  # the column

    def sample(self, most: int, seed: int) -> FileDataset:
        return self  # a sample of rows would tear the queries apart

    def queries(self) -> list[str] | None:
        if self.query is None:
            return None
        self.table.groups(self.columns.inputs[0])  # The query's text may not be blank either.
        return self.table.groups(self.query)

    def texts_and_labels(self) -> Any:
        rows = self.table.rows(self.columns.inputs)
        pairs = [tuple(texts.text_in(location, cell) for cell in cells) for location, cells in rows]
        pairs = [prompted(pair, self.preprocessing.prompts) for pair in pairs]
        if self.columns.label is None:
            return pairs
        return pairs, [_score(*row) for row in self.table.rows([self.columns.label])]


def open_pairs(
    table: Table, preprocessing: Preprocessing, options: ReadOptions, progress: Progress
) -> TextPairs | None:
    """Open a table as pairs, if the options ask for them or an embedding model is given some."""
    is_asked = bool(options.query_column) or options.metric in PAIR_METRICS
    embeds, classifies = preprocessing.kind == "text_without_labels", preprocessing.kind == "text"
    if not (embeds or (classifies and is_asked)):
        return None
    query = options.query_column and require_column(table, options.query_column)
    inputs = options.input_column or _pair_columns(table, query, is_asked)
    if len(inputs) != 2:
        if options.query_column:
            raise SecateursError(
                f"Name the two texts of each pair in '{table.path}' by giving --text-column twice. "
                f"Its columns are {listed(table.columns)}."
            )
        return None
    label = options.label_column or table.find(*_SCORES)
    chosen = replace(options, input_column=inputs, label_column=label)
    columns = find_columns(table, replace(preprocessing, kind="text"), [], chosen)
    # An embedding model's pairs may be labelled with classes, which say nothing about it.
    if not (is_asked or options.label_column or name_key(label or "") in _SCORES[2:]):
        columns = replace(columns, label=None)
    labels = f"labels from '{columns.label}'" if columns.label else "no labels"
    progress.say(f"Reading '{table.path}': pairs from {listed(columns.inputs)}, {labels}")
    preprocessing = replace(preprocessing, columns=columns.inputs)
    encode = partial(texts.tokenize, preprocessing)
    return TextPairs(table, columns, preprocessing, encode, query=query)


def _pair_columns(table: Table, query: str | None, is_asked: bool) -> list[str]:
    """Find a usual pair of names. If pairs were asked for, any two columns of text will do."""
    for pair in _PAIRS:
        if len(found := [*filter(None, map(table.find, pair))]) == 2:
            return found
    found = text_columns(table.first_row(table.columns)) if is_asked else []
    return found if len(found) == 2 else [name for name in found if name != query]


def _score(location: str, cells: list[Any]) -> float:
    number = parse_label(cells[0])
    if number is None:
        raise SecateursError(
            f"{location} has the label {str(cells[0])[:60]!r}, but a pair's label must be a "
            "number. Name another column with --label-column, or pass --no-labels."
        )
    return number
