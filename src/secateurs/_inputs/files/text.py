"""Plain text files, with one example on each line."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from secateurs._inputs.files.table import Row, Table, at_line, lines


def open_text(path: Path) -> Table:
    def read(columns: Sequence[str]) -> Iterator[Row]:
        for number, line in enumerate(lines(path), 1):
            if line.strip():
                yield at_line(path, number), [line.rstrip("\n")] * len(columns)

    return Table(path, ["text"], read)
