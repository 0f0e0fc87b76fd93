"""The table that every reader returns, and the helpers that readers share."""

import gzip
import io
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from secateurs._errors import SecateursError, summarise

Row = tuple[str, list[Any]]  # its location for error messages, and its cells

IMAGE_ENDINGS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".png", ".bmp", ".gif", ".webp", ".avif"),
    *(".tif", ".tiff", ".tga", ".ppm", ".pgm", ".pbm", ".pnm"),
)
_LONGEST_LINE = 100_000_000


@dataclass(frozen=True)
class Table:
    """A data file as named columns. Each call of `rows` reads it again, one row at a time."""

    path: Path
    columns: list[str]
    read: Callable[[Sequence[str]], Iterator[Row]]
    # By column, the class names that the file itself gives for numeric labels.
    value_names: dict[str, list[str]] = field(default_factory=dict)
    of_arrays: bool = False  # whether each column is a NumPy array
    scalars: Sequence[str] = ()  # arrays without an axis, which `rows` repeats if asked for them

    def rows(self, columns: Sequence[str]) -> Iterator[Row]:
        with reading(self.path):
            yield from self.read(columns)

    def first_row(self, columns: Sequence[str]) -> dict[str, Any]:
        for _, cells in self.rows(columns or self.columns):
            return dict(zip(columns, cells, strict=False))
        raise no_examples(self.path)

    def groups(self, column: str) -> list[str]:
        """Return each row's group or query. Blank cells would become one group of their own."""
        found = []
        for location, (cell,) in self.rows([column]):
            is_missing = cell is None or (isinstance(cell, float) and math.isnan(cell))
            if is_missing or not str(cell).strip():
                raise SecateursError(
                    f"{location} has nothing in '{column}', which says what the row belongs to. "
                    "Give every row a value there, also where it repeats the one above."
                )
            found.append(str(cell))
        return found

    def find(self, *names: str) -> str | None:
        """Return the column with the first of these names that occurs, in any spelling."""
        by_key = {name_key(column): column for column in self.columns}
        return next((by_key[key] for key in map(name_key, names) if key in by_key), None)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the errors of reading this file into a `SecateursError` that names it."""
    try:
        yield
    except (OSError, ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise SecateursError(f"'{path}' cannot be read ({summarise(error)}).") from error


def lines(path: Path, longest: int | None = _LONGEST_LINE) -> Iterator[str]:
    """Yield a text file's lines, and refuse an overlong one before all of it is in memory."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
        read_line = partial(file.readline, longest + 2 if longest else -1)
        for number, line in enumerate(iter(read_line, ""), 1):
            if longest and len(line) - line.endswith("\n") > longest:
                raise SecateursError(
                    f"{at_line(path, number)} has over {longest:,} characters. Break it into "
                    "several lines or examples, or save the data as Parquet or NumPy arrays."
                )
            if re.search("[\0\udc80-\udcff]", line):
                raise SecateursError(f"{at_line(path, number)} is not UTF-8. Save it as UTF-8.")
            yield line


def at_line(path: Path, number: int) -> str:
    return f"'{path}', line {number}"


def name_key(name: str) -> str:
    """Normalise a name's letter case, spaces, hyphens and underscores, for comparing names."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def listed(names: Iterable[Any], most: int = 12) -> str:
    """Quote the first few names for a message, and count the rest."""
    shown = [repr(str(name)[:60]) for name in names]
    more = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + more


def parse_number(cell: Any) -> float | None:
    try:
        return float(cell)
    except (OverflowError, TypeError, ValueError):
        return None


def parse_label(cell: Any) -> float | None:
    """Read a label as a number. "true" and "false" are 1 and 0."""
    return {"false": 0.0, "true": 1.0}.get(str(cell).strip().lower(), parse_number(cell))


def file_in(cell: Any, folder: Path) -> Any:
    """Return the image or recording in a cell as a path or a stream. Paths count from `folder`."""
    if isinstance(cell, dict):  # as the `datasets` library stores a file
        cell = cell.get("bytes") or cell.get("path")
    if isinstance(cell, str):
        return folder / cell.replace("\\", "/")
    return io.BytesIO(cell) if isinstance(cell, bytes) else cell


def no_examples(path: Path) -> SecateursError:
    return SecateursError(f"'{path}' holds no examples.")
