"""Which columns hold the inputs, and which the labels."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from secateurs._errors import SecateursError
from secateurs._inputs.examples.images import is_image_file
from secateurs._inputs.files import table as usual
from secateurs._inputs.files.table import DataFile, listed, name_key, parse_number
from secateurs._inputs.models.preprocessing import Preprocessing
from secateurs._inputs.options import ReadOptions

_NO_FEATURES = ("id", "idx", "index", "unnamed:_0")


@dataclass(frozen=True)
class Columns:
    inputs: list[str]
    label: str | None
    subgroup: str | None


def find_columns(
    table: DataFile, known: Preprocessing, arguments: list[str], given: ReadOptions
) -> Columns:
    """`arguments` are the names that the model has for its inputs."""
    inputs = [_named(table, name) for name in given.input_column or ()]
    subgroup = given.subgroup_column and _named(table, given.subgroup_column)
    label = given.label_column and _named(table, given.label_column)
    rest = [name for name in table.columns if name not in (*inputs, label)]
    labels = _matching(rest, [*usual.LABELS, "arr_1"])
    wanted = known.takes_labels and not given.no_labels
    if wanted and not label and labels:
        label = _only(
            table, _matching(labels, usual.LABELS[:2]) or labels, "labels", "--label-column"
        )
    rest = [name for name in rest if name not in (label, subgroup, *labels)]
    inputs = inputs or _inputs(table, rest, known, arguments)
    if len(inputs) > (2 if known.takes_text else 1 if known.takes_images else len(inputs)):
        raise SecateursError(f"The model cannot read all of {listed(inputs)}. Name fewer columns.")
    return Columns(inputs, label if wanted else None, subgroup)


def _inputs(
    table: DataFile, rest: list[str], known: Preprocessing, arguments: list[str]
) -> list[str]:
    if table.of_arrays:
        if by_argument := [name for name in arguments if name in rest]:
            return by_argument
        names = _matching(rest, usual.TEXTS if known.takes_text else usual.ARRAYS) or rest
        return [_only(table, names, "inputs", "--input-column")]
    first = first_row(table, rest)
    if known.takes_text:
        for pair in usual.TEXT_PAIRS:
            if len(found := [name for part in pair for name in _matching(rest, [part])]) == 2:
                return found
        texts = [
            n for n, cell in first.items() if isinstance(cell, str) and parse_number(cell) is None
        ]
        return [_only(table, _matching(rest, usual.TEXTS) or texts, "text", "--text-column")]
    images = [name for name, cell in first.items() if is_image_file(cell)]
    if images or known.takes_images:
        names = _matching(images, usual.IMAGES[:3]) or images or _matching(rest, usual.IMAGES)
        return [_only(table, names, "images", "--image-column")]
    names = [name for name in arguments if isinstance(first.get(name), list)]
    names = names or [name for name in rest if name_key(name) not in _NO_FEATURES]
    return names or [_only(table, [], "inputs", "--input-column")]


def first_row(table: DataFile, columns: list[str]) -> dict[str, Any]:
    for _, cells in table.rows(columns or table.columns):
        return dict(zip(columns, cells, strict=False))
    raise usual.no_examples(table.path)


def _matching(columns: list[str], names: Iterable[str]) -> list[str]:
    wanted = set(map(name_key, names))
    return [column for column in columns if name_key(column) in wanted]


def _named(table: DataFile, name: str) -> str:
    found = [name] if name in table.columns else _matching(table.columns, [name])
    if len(found) != 1:
        raise SecateursError(
            f"'{table.path}' has no one column '{name}'. It has {listed(table.columns)}."
        )
    return found[0]


def _only(table: DataFile, candidates: list[str], role: str, option: str) -> str:
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        cause = f"any of {listed(candidates)} could hold the {role}"
    else:
        cause = f"none of {listed(table.columns) or 'its columns'} seems to hold the {role}"
    raise SecateursError(f"In '{table.path}', {cause}. Name the column with {option}.")
