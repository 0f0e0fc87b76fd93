"""The header row of a CSV file or a sheet, and the column names that need no option."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from secateurs._errors import SecateursError
from secateurs._inputs.files.table import Row, Table, listed, name_key, parse_number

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

    def read(columns: Sequence[str]) -> Iterator[Row]:
        if repeated := [name for name in columns if header.count(name) > 1]:
            raise SecateursError(f"'{path}' has several columns named {listed(repeated)}.")
        positions = [header.index(name) for name in columns]
        for location, cells in rows():
            yield location, [cells[position] for position in positions]

    return Table(path, names, read)
