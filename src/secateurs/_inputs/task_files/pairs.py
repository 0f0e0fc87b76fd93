"""Tables of pairs of texts, for similarity and for ranking."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from secateurs._errors import SecateursError
from secateurs._inputs.examples import texts
from secateurs._inputs.examples.batches import FileDataset
from secateurs._inputs.examples.columns import find_columns, first_row
from secateurs._inputs.files import header, open_table
from secateurs._inputs.files.table import Table, listed, name_key, parse_number
from secateurs._inputs.models.preprocessing import Preprocessing
from secateurs._inputs.models.signature import Runnable, input_names
from secateurs._inputs.options import ReadOptions
from secateurs._inputs.task_data import PAIR_METRICS
from secateurs._progress import Progress

_CANDIDATES = ("passage", "document", "answer", "candidate", "sentence", "text")
_PAIRS = (*header.TEXT_PAIRS, *((q, c) for q in ("query", "question") for c in _CANDIDATES))
_SCORES = ("label", "labels", "score", "similarity", "relevance", "relevant")
_TRUTH = {"true": 1.0, "false": 0.0}


@dataclass(frozen=True)
class TextPairs(FileDataset):
    """The pairs are handed on as text, because only the model shows how they must be tokenized."""

    query: str | None = None  # the column

    def sample(self, most: int, seed: int) -> FileDataset:
        return self  # a sample of rows would tear the queries apart

    def queries(self) -> list[str] | None:
        return [str(cell) for _, (cell,) in self.table.rows([self.query])] if self.query else None

    def texts_and_labels(self) -> Any:
        pairs = []
        for location, cells in self.table.rows(self.columns.inputs):
            if not all(isinstance(cell, str | int | float) for cell in cells):
                raise SecateursError(f"{location} has {str(cells)[:60]} where two texts should be.")
            pairs.append(tuple(map(str, cells)))
        if self.columns.label is None:
            return pairs
        return pairs, [_score(*row) for row in self.table.rows([self.columns.label])]


def open_pairs(
    path: Path,
    model: Runnable,
    preprocessing: Preprocessing,
    options: ReadOptions,
    progress: Progress,
) -> TextPairs | None:
    """Return None unless the options ask for pairs, or an embedding model is given some."""
    is_asked = bool(options.query_column) or options.metric in PAIR_METRICS
    if path.is_dir() or not (is_asked or preprocessing.kind == "text_without_labels"):
        return None
    table = open_table(path)
    names = {name_key(column): column for column in table.columns}
    query = options.query_column and names.get(name_key(options.query_column))
    if options.query_column and not query:
        raise SecateursError(
            f"'{path}' has no column '{options.query_column}'. It has {listed(table.columns)}."
        )
    inputs = options.input_column or _pair_columns(table, names, query, is_asked)
    if len(inputs) != 2:
        if options.query_column:
            raise SecateursError(
                f"Name the two texts of each pair in '{path}' by giving --text-column twice. "
                f"Its columns are {listed(table.columns)}."
            )
        return None
    label = options.label_column or next((names[key] for key in _SCORES if key in names), None)
    chosen = replace(options, input_column=inputs, label_column=label)
    columns = find_columns(table, replace(preprocessing, kind="text"), input_names(model), chosen)
    # An embedding model's pairs may be labelled with classes, which say nothing about it.
    if (
        columns.label
        and not (is_asked or options.label_column)
        and name_key(columns.label) not in _SCORES[2:]
    ):
        columns = replace(columns, label=None)
    labels = f"labels from '{columns.label}'" if columns.label else "no labels"
    progress.say(f"Reading '{path}': pairs from {listed(columns.inputs)}, {labels}")
    preprocessing = replace(preprocessing, columns=columns.inputs)
    encode = partial(texts.tokenize, preprocessing)
    return TextPairs(table, columns, preprocessing, encode, query=query)


def _pair_columns(
    table: Table, names: dict[str, str], query: str | None, is_asked: bool
) -> list[str]:
    """Find a usual pair of names. If pairs were asked for, any two columns of text will do."""
    for pair in _PAIRS:
        if all(name in names for name in pair):
            return [names[name] for name in pair]
    cells = first_row(table, table.columns) if is_asked else {}
    found = [n for n, cell in cells.items() if isinstance(cell, str) and parse_number(cell) is None]
    return found if len(found) == 2 else [name for name in found if name != query]


def _score(location: str, cells: list[Any]) -> float:
    number = _TRUTH.get(str(cells[0]).strip().lower(), parse_number(cells[0]))
    if number is None:
        raise SecateursError(
            f"{location} has the label {str(cells[0])[:60]!r}, but a pair's label must be a "
            "number. Name another column with --label-column, or pass --no-labels."
        )
    return number
