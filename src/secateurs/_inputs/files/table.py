"""The one shape in which every kind of file is read."""

import gzip
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from secateurs._errors import SecateursError, summarise

Row = tuple[str, list[Any]]  # where it is, as an error would say it, and its cells

# Columns that are found without being named.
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

IMAGE_ENDINGS = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".avif",
    ".tif",
    ".tiff",
)


@dataclass(frozen=True)
class DataFile:
    path: Path
    columns: list[str]
    read: Callable[[Sequence[str]], Iterator[Row]]
    # Where the file says what the numbers in a column stand for.
    value_names: dict[str, list[str]] = field(default_factory=dict)
    of_arrays: bool = False

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        with reading(self.path):
            yield from self.read(columns)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise SecateursError(f"'{path}' cannot be read ({summarise(error)}).") from error


def lines(path: Path) -> Iterator[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if re.search("[\0\udc80-\udcff]", line):
                raise SecateursError(f"{at_line(path, number)} is not UTF-8. Save it as UTF-8.")
            yield line


def at_line(path: Path, number: int) -> str:
    return f"'{path}', line {number}"


def name_key(name: str) -> str:
    """The same for names that differ in letter case, or in spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def listed(names: Iterable[Any], most: int = 12) -> str:
    shown = [repr(str(name)[:60]) for name in names]
    more = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more


def parse_number(cell: Any) -> float | None:
    try:
        return float(cell)
    except (TypeError, ValueError):
        return None


def no_examples(path: Path) -> SecateursError:
    return SecateursError(f"'{path}' holds no examples.")
