"""Finding the columns that hold the inputs, the labels and the subgroups."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from secateurs._errors import SecateursError
from secateurs._inputs.examples.images import is_image_file
from secateurs._inputs.files import header as usual
from secateurs._inputs.files.table import Table, listed, name_key, parse_number
from secateurs._inputs.models.preprocessing import Preprocessing
from secateurs._inputs.options import ReadOptions

_ROW_IDS = ("id", "idx", "index", "unnamed:_0")


@dataclass(frozen=True)
class Columns:
    inputs: list[str]
    label: str | None
    subgroup: str | None


def find_columns(
    table: Table, preprocessing: Preprocessing, arguments: list[str], options: ReadOptions
) -> Columns:
    """Choose columns by the options, else as in the data read earlier, else by name and content.

    `arguments` are the model's names for its inputs.
    """
    inputs = [require_column(table, name) for name in options.input_column or ()]
    subgroup = options.subgroup_column and require_column(table, options.subgroup_column)
    label = options.label_column and require_column(table, options.label_column)
    inputs = inputs or _as_before(table, preprocessing, label)

    unused = [name for name in table.columns if name not in (*inputs, label)]
    label_like = _matching(unused, [*usual.LABELS, "arr_1"])
    wants_labels = preprocessing.takes_labels and not options.no_labels
    if wants_labels and not label and label_like:
        candidates = _matching(label_like, usual.LABELS[:2]) or label_like
        label = _only(table, candidates, "labels", "--label-column")
    if not inputs:
        unused = [name for name in unused if name not in (label, subgroup, *label_like)]
        inputs = _infer_inputs(table, unused, preprocessing, arguments)
        _require_same_inputs(table, inputs, preprocessing)

    most = 2 if preprocessing.takes_text else 1 if preprocessing.takes_images else len(inputs)
    if len(inputs) > most:
        raise SecateursError(f"The model cannot read all of {listed(inputs)}. Name fewer columns.")
    return Columns(inputs, label if wants_labels else None, subgroup)


def _as_before(table: Table, preprocessing: Preprocessing, label: str | None) -> list[str]:
    """Return the input columns of the data read earlier, in their order, if this file has all."""
    earlier = preprocessing.columns or []
    if len(earlier) == 1 and not preprocessing.takes_text:
        return []  # an array named "x" is not a table's feature named "x"
    found = [column for name in earlier if (column := _column_named(table, name))]
    return found if len(found) == len(earlier) and label not in found else []


def _infer_inputs(
    table: Table, unused: list[str], preprocessing: Preprocessing, arguments: list[str]
) -> list[str]:
    if table.of_arrays:
        if any(name in unused for name in arguments):
            return [name for name in arguments if name in (*unused, *table.scalars)]
        names = _matching(unused, usual.TEXTS if preprocessing.takes_text else usual.ARRAYS)
        return [_only(table, names or unused, "inputs", "--input-column")]
    first = table.first_row(unused)
    if preprocessing.takes_text:
        return _infer_texts(table, first)
    images = [name for name, cell in first.items() if is_image_file(cell)]
    if images or preprocessing.takes_images:
        names = _matching(images, usual.IMAGES[:3]) or images or _matching(unused, usual.IMAGES)
        return [_only(table, names, "images", "--image-column")]
    names = [name for name in arguments if isinstance(first.get(name), list)]
    names = names or [name for name in unused if name_key(name) not in _ROW_IDS]
    return names or [_only(table, [], "inputs", "--input-column")]


def _infer_texts(table: Table, first: dict[str, Any]) -> list[str]:
    for pair in usual.TEXT_PAIRS:
        if len(found := [name for part in pair for name in _matching(first, [part])]) == 2:
            return found
    candidates = _matching(first, usual.TEXTS) or text_columns(first)
    if len(candidates) > 1:
        both = " ".join(f"--text-column {name!r}" for name in candidates[:2])
        raise SecateursError(
            f"In '{table.path}', any of {listed(candidates)} could hold the text. Name one with "
            f"--text-column. If the model reads pairs of texts, give both, as in {both}."
        )
    return [_only(table, candidates, "text", "--text-column")]


def text_columns(row: dict[str, Any]) -> list[str]:
    strings = (name for name, cell in row.items() if isinstance(cell, str))
    return [name for name in strings if parse_number(row[name]) is None]


def _require_same_inputs(table: Table, inputs: list[str], preprocessing: Preprocessing) -> None:
    """Refuse a file that lacks some of the columns that the model was given before.

    One array may replace several columns, and a pair of texts may have other usual names.
    """
    earlier = preprocessing.columns or []
    missing = [name for name in earlier if _column_named(table, name) is None]
    replaces_all = len(inputs) == (2 if preprocessing.takes_text else 1)
    if len(earlier) > 1 and missing and not replaces_all:
        raise SecateursError(
            f"'{table.path}' has no column {listed(missing)}. Columns are matched by name, and "
            f"the model's inputs are {listed(earlier)}. This file has {listed(table.columns)}."
        )


def _matching(columns: Iterable[str], names: Iterable[str]) -> list[str]:
    """The columns that have one of these names, whatever their letter case and spacing."""
    wanted = set(map(name_key, names))
    return [column for column in columns if name_key(column) in wanted]


def _column_named(table: Table, name: str) -> str | None:
    found = [name] if name in (*table.columns, *table.scalars) else _matching(table.columns, [name])
    return found[0] if len(found) == 1 else None


def require_column(table: Table, name: str) -> str:
    if (column := _column_named(table, name)) is None:
        fault = "several columns" if table.find(name) else "no column"
        raise SecateursError(f"'{table.path}' has {fault} '{name}' among {listed(table.columns)}.")
    return column


def _only(table: Table, candidates: list[str], content: str, flag: str) -> str:
    """Return the single candidate, or ask the user to name the column with `flag`."""
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        cause = f"any of {listed(candidates)} could hold the {content}"
    else:
        cause = f"none of {listed(table.columns) or 'its columns'} seems to hold the {content}"
    raise SecateursError(f"In '{table.path}', {cause}. Name the column with {flag}.")
