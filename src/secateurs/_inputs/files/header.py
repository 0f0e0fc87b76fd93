"""The header row of a CSV file or a sheet, and the column names that need no option."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path

from secateurs._errors import SecateursError
from secateurs._inputs.files.table import Row, Table, listed, name_key, parse_number
from secateurs._inputs.files.totals import without_totals

LABELS = ("label", "labels", "class", "target", "targets", "y", "category", "sentiment", "ner_tags")
TEXTS = ("text", "sentence", "review", "content", "comment", "document", "tokens", "words")
TEXT_PAIRS = (
    ("sentence1", "sentence2"),
    ("text1", "text2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
)
IMAGES = ("image", "images", "img", "image_path", "path", "file", "filename", "file_name")
ARRAYS = ("x", "input", "inputs", "features", "data", "image", "images", "arr_0")

ROWS_SEARCHED = 30  # for the header, which may stand below a title
_USUAL_NAMES = {*LABELS, *TEXTS, *IMAGES, *chain(*TEXT_PAIRS)}


def has_usual_name(cells: Sequence[str]) -> bool:
    return any(name_key(cell) in _USUAL_NAMES for cell in cells)


def header_of_two_rows(header: list[str], below: list[list[str]]) -> list[str] | None:
    """Return the columns' names if the first row below the header is still part of it.

    That row holds either units, or the names under a row of group headings.
    """
    if len(below) < 2 or any(map(_is_number, below[0])):
        return None
    columns = [*zip_longest(header, *below, fillvalue="")]
    over_numbers = [
        bool(lower) and any(data) and all(map(_is_number, filter(None, data)))
        for _, lower, *data in columns
    ]
    upper, lower = ([column[row] for column in columns] for row in (0, 1))
    has_groups = any(lower[n] and upper[n] in ("", upper[n - 1]) for n in range(1, len(upper)))
    has_names = has_usual_name([name for name in lower if len(name) > 1])  # "y" may mean years
    # Each of these signs alone also occurs in a first example.
    if has_groups + has_names + any(over_numbers) > 1:
        return [name or group for group, name in zip(upper, lower, strict=True)]
    are_units = (fits or cell in ("", "-") for cell, fits in zip(lower, over_numbers, strict=True))
    return header if any(over_numbers) and all(are_units) else None


def _is_number(cell: str) -> bool:
    return parse_number(cell.replace(",", ".")) is not None


def table_with_header(
    path: Path, header: list[str], header_location: str, rows: Callable[[], Iterator[Row]]
) -> Table:
    """Return the table that a header names. `rows` yields the whole rows below it."""
    names = [name for name in header if name]
    if all(parse_number(name) is not None for name in names):
        raise SecateursError(
            f"{header_location} holds numbers where the header should be. "
            "Add a line that names the columns."
        )

    totals: list[str] = []

    def warn_once(location: str) -> None:
        if not totals:
            totals.append(location)
            warnings.warn(f"{location} holds totals. Such rows are left out.", stacklevel=2)

    def read(columns: Sequence[str]) -> Iterator[Row]:
        if repeated := [name for name in columns if header.count(name) > 1]:
            raise SecateursError(f"'{path}' has several columns named {listed(repeated)}.")
        positions = [header.index(name) for name in columns]
        for location, cells in without_totals(rows(), warn_once):
            yield location, [cells[position] for position in positions]

    return Table(path, names, read)
