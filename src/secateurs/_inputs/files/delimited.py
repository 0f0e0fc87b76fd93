"""CSV and TSV files as people and spreadsheets save them."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from secateurs._errors import SecateursError
from secateurs._inputs.files.header import (
    ROWS_SEARCHED,
    has_usual_name,
    header_of_two_rows,
    table_with_header,
)
from secateurs._inputs.files.table import Row, Table, at_line, lines, listed, no_examples

_SEPARATORS = "\t,;|"
_LONGEST_CELL = 10_000_000
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(?:[eE][-+]?\d+)?")
_THOUSANDS_POINTS = re.compile(r"[-+]?[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?")


@dataclass(frozen=True)
class _Layout:
    above: int  # the number of lines above the header's last
    separator: str
    header: list[str]
    quotes_are_text: bool = False


def open_delimited(path: Path) -> Table:
    csv.field_size_limit(_LONGEST_CELL)
    layout = _find_header(path)
    if layout.separator == "\t":
        layout = replace(layout, quotes_are_text=_quotes_are_text(path, layout))
    location = at_line(path, layout.above + 1)
    return table_with_header(path, layout.header, location, lambda: _rows(path, layout))


def _find_header(path: Path) -> _Layout:
    """Find the separator, and the first line with as many names as those below it have cells."""
    start = list(islice(lines(path, _LONGEST_CELL), ROWS_SEARCHED))
    likely, fallbacks = [], []  # each layout behind a key by which the best sorts first
    for separator in _SEPARATORS:
        rows = _filled_rows(start, separator)
        for index, (number, cells) in enumerate(rows):
            same_width = [len(each) == len(cells) for _, each in rows[index + 1 :]]
            names, layout = [*filter(None, cells)], _Layout(number, separator, cells)
            is_usual = has_usual_name(names)
            if is_usual or (len(names) > 1 and 2 * sum(same_width) > len(same_width)):
                likely.append(((number, len(names) < 2, not is_usual, -len(names)), layout))
            fallbacks.append(((number, -len(names)), layout))
    if not fallbacks:
        raise no_examples(path)
    best = min(likely or fallbacks, key=lambda each: each[0])[1]
    below = [row for row in _filled_rows(start, best.separator) if row[0] > best.above]
    joined = header_of_two_rows(best.header, [cells for _, cells in below])
    return _Layout(below[0][0], best.separator, joined) if joined else best


def _filled_rows(start: list[str], separator: str) -> list[tuple[int, list[str]]]:
    """Split the file's first lines, and return all but comments and empty ones, by index."""
    rows = ((n, _split(line, separator)) for n, line in enumerate(start))
    return [
        (n, cells) for n, cells in rows if any(cells) and not start[n].startswith(("# ", "sep="))
    ]


def _split(line: str, separator: str) -> list[str]:
    reader = csv.reader([line], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(reader)]


def _quotes_are_text(path: Path, layout: _Layout) -> bool:
    """Whether a TSV file's quotes belong to its texts, instead of enclosing its cells."""
    stray = False
    for line in islice(lines(path), layout.above, None):
        cells = line.rstrip("\n").split("\t")
        if line.strip() and len(cells) < len(layout.header):
            return False  # a quoted cell that goes on in the next line
        if any(cells[len(layout.header) :]):
            return False  # a quoted cell that holds a tab
        stray = stray or any('"' in c and not _QUOTED.fullmatch(c.strip()) for c in cells)
    return stray


def _rows(path: Path, layout: _Layout) -> Iterator[Row]:
    reader = csv.reader(
        islice(lines(path), layout.above + 1, None),
        delimiter=layout.separator,
        quoting=csv.QUOTE_NONE if layout.quotes_are_text else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )
    width = max(index + 1 for index, name in enumerate(layout.header) if name)
    has_decimal_commas, unclear = False, None
    while True:
        location = at_line(path, layout.above + 2 + reader.line_num)
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise SecateursError(
                f"{location} has a stray quote or a cell of over {_LONGEST_CELL:,} characters "
                f'({error}). Within a quoted cell, write a quote as "".'
            ) from error
        if not any(cells) or cells == layout.header:
            continue
        if len(cells) < width or any(cells[width:]):
            raise SecateursError(
                f"{location} has {len(cells)} cells, but the header has {width}: "
                f"{listed(layout.header[:width])}. Put quotes around a cell that holds the "
                f"separator {layout.separator!r}."
            )
        if layout.separator == ";":
            if grouped := next(filter(_THOUSANDS_POINTS.fullmatch, cells), None):
                unclear = unclear or f"{location} has {grouped}"
            pointed = [c.replace(",", ".") if _DECIMAL_COMMA.fullmatch(c) else c for c in cells]
            has_decimal_commas, cells = has_decimal_commas or pointed != cells, pointed
            if has_decimal_commas and unclear:
                raise SecateursError(
                    f"{unclear}, but other numbers have a decimal comma, so its point may separate "
                    "thousands. Save the numbers without thousands separators."
                )
        yield location, cells[:width]
