"""CSV and TSV files as people and spreadsheets save them."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

from secateurs._errors import SecateursError
from secateurs._inputs.files import table
from secateurs._inputs.files.table import (
    DataFile,
    Row,
    at_line,
    lines,
    listed,
    name_key,
    parse_number,
)

_SEPARATORS = "\t,;|"
_LINES_SEARCHED = 30  # for the header
_LONGEST_CELL = 10_000_000
_KNOWN = {*table.LABELS, *table.TEXTS, *table.IMAGES, *chain(*table.TEXT_PAIRS)}
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(?:[eE][-+]?\d+)?")


@dataclass(frozen=True)
class _Layout:
    above: int  # the lines above the header
    separator: str
    header: list[str]
    quotes_are_text: bool = False


def open_delimited(path: Path) -> DataFile:
    csv.field_size_limit(_LONGEST_CELL)
    layout = _find_header(path)
    names = [name for name in layout.header if name]
    if all(parse_number(name) is not None for name in names):
        raise SecateursError(
            f"{at_line(path, layout.above + 1)} holds numbers where the header should be. "
            "Add a line that names the columns."
        )
    if layout.separator == "\t":
        layout = replace(layout, quotes_are_text=_quotes_are_text(path, layout))

    def read(columns: Sequence[str]) -> Iterator[Row]:
        if twice := [name for name in columns if names.count(name) > 1]:
            raise SecateursError(f"'{path}' has several columns named {listed(twice)}.")
        places = [layout.header.index(name) for name in columns]
        for where, cells in _rows(path, layout):
            yield where, [cells[place] for place in places]

    return DataFile(path, names, read)


def _find_header(path: Path) -> _Layout:
    """The first line that has as many names as the lines below it have cells."""
    start = list(islice(lines(path), _LINES_SEARCHED))
    fitting, others = [], []
    for separator in _SEPARATORS:
        rows = [(n, _cells(line, separator)) for n, line in enumerate(start)]
        rows = [(n, cells) for n, cells in rows if any(cells) and not _is_remark(start[n])]
        for place, (number, cells) in enumerate(rows):
            below = [len(each) == len(cells) for _, each in rows[place + 1 :]]
            names, layout = [*filter(None, cells)], _Layout(number, separator, cells)
            is_known = any(name_key(name) in _KNOWN for name in names)
            if is_known or (len(names) > 1 and 2 * sum(below) > len(below)):
                fitting.append(((number, len(names) < 2, not is_known, -len(names)), layout))
            others.append(((number, -len(names)), layout))
    if not others:
        raise table.no_examples(path)
    return min(fitting or others, key=lambda each: each[0])[1]


def _is_remark(line: str) -> bool:
    return line.startswith(("# ", "sep="))


def _cells(line: str, separator: str) -> list[str]:
    return [c.strip() for c in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _quotes_are_text(path: Path, layout: _Layout) -> bool:
    """Some programs quote the cells of a TSV file. Others write a text's own quotes as they are."""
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
    width = max(place + 1 for place, name in enumerate(layout.header) if name)
    while True:
        where = at_line(path, layout.above + 2 + reader.line_num)
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise SecateursError(
                f"{where} has a stray quote or an overlong cell ({error}). "
                'Within a quoted cell, write a quote as "".'
            ) from error
        if not any(cells) or cells == layout.header:
            continue
        if len(cells) < width or any(cells[width:]):
            raise SecateursError(
                f"{where} has {len(cells)} cells, but the header has {width}: "
                f"{listed(layout.header[:width])}. Put quotes around a cell that holds the "
                f"separator {layout.separator!r}."
            )
        if layout.separator == ";":
            cells = [c.replace(",", ".") if _DECIMAL_COMMA.fullmatch(c) else c for c in cells]
        yield where, cells
