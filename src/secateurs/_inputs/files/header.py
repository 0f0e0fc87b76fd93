"""The header row of a CSV file or a sheet, and the column names that need no option."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from secateurs._errors import SecateursError
from secateurs._inputs.files.table import listed, name_key, parse_number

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


def require_names(header: Sequence[str], location: str) -> list[str]:
    """Return the header's names. Refuse a row of numbers, which is data without a header."""
    names = [name for name in header if name]
    if all(parse_number(name) is not None for name in names):
        raise SecateursError(
            f"{location} holds numbers where the header should be. "
            "Add a line that names the columns."
        )
    return names


def column_positions(path: Path, header: list[str], columns: Sequence[str]) -> list[int]:
    if repeated := [name for name in columns if header.count(name) > 1]:
        raise SecateursError(f"'{path}' has several columns named {listed(repeated)}.")
    return [header.index(name) for name in columns]
