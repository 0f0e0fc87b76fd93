"""Excel workbooks. A sheet gives the same cells as its export to CSV, but for merged ones."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

from secateurs._errors import SecateursError, summarise
from secateurs._extras import optional
from secateurs._inputs.files.header import (
    ROWS_SEARCHED,
    has_usual_name,
    header_of_two_rows,
    table_with_header,
)
from secateurs._inputs.files.table import Row, Table, listed, no_examples


@dataclass(frozen=True)
class _SheetHeader:
    sheet: str
    row_number: int
    cells: list[str]


def open_workbook(path: Path) -> Table:
    header = _choose_sheet(path)
    location = f"'{path}', sheet '{header.sheet}', row"
    with _opened(path) as workbook:
        merges, width = _merged_ranges(workbook[header.sheet]), len(header.cells)

    def rows() -> Iterator[Row]:
        merged: list[tuple[Any, str]] = []  # the ranges that reach this row, and their values
        with _opened(path) as workbook:
            for number, cells in _filled_rows(workbook[header.sheet]):
                if number <= header.row_number or cells == header.cells:
                    continue
                cells = (cells + [""] * width)[:width]
                merged = [(area, value) for area, value in merged if area.max_row >= number]
                starting = (area for area in merges.get(number, ()) if area.min_col <= width)
                merged += [(area, cells[area.min_col - 1]) for area in starting]
                for area, value in merged:
                    for column in range(area.min_col - 1, min(area.max_col, width)):
                        cells[column] = value
                yield f"{location} {number}", cells

    return table_with_header(path, header.cells, f"{location} {header.row_number}", rows)


def _merged_ranges(sheet: Any) -> dict[int, list[Any]]:
    """List them by their first row. openpyxl does so only for a sheet that it holds in memory."""
    ranges, cell_range = defaultdict(list), optional("openpyxl.worksheet.cell_range")
    with sheet._get_source() as xml:
        for _, element in iterparse(xml):
            if element.tag.endswith("}mergeCell"):
                area = cell_range.CellRange(element.get("ref"))
                ranges[area.min_row].append(area)
            element.clear()
    return ranges


def _choose_sheet(path: Path) -> _SheetHeader:
    """Take the first visible sheet with a table, preferring one whose columns have usual names."""
    with _opened(path) as workbook:
        visible = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
        headers = [header for sheet in visible if (header := _find_header(sheet))]
    if not headers:
        raise no_examples(path)
    chosen = min(headers, key=lambda each: (not has_usual_name(each.cells), len(each.cells) < 2))
    if skipped := [each.sheet for each in headers if each is not chosen]:
        warnings.warn(
            f"Only the sheet '{chosen.sheet}' of '{path}' is read, not {listed(skipped)}. "
            "To use another, save it as a file of its own.",
            stacklevel=2,
        )
    return chosen


def _find_header(sheet: Any) -> _SheetHeader | None:
    """Find the first row with a usual column name, or else as wide as most of those below it."""
    rows = list(islice(_filled_rows(sheet), ROWS_SEARCHED))
    for index, (number, cells) in enumerate(rows[:-1]):
        widths = [len(below) for _, below in rows[index + 1 :]]
        covers_most = 2 * sum(width <= len(cells) for width in widths) > len(widths)
        is_title = sum(map(bool, cells)) == 1 and sum(map(bool, rows[index + 1][1])) > 1
        if has_usual_name(cells) or (covers_most and not is_title):
            if joined := header_of_two_rows(cells, [below for _, below in rows[index + 1 :]]):
                return _SheetHeader(sheet.title, rows[index + 1][0], joined)
            return _SheetHeader(sheet.title, number, cells)
    return None


def _filled_rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is not empty, with its number and without its trailing empty cells."""
    sheet.reset_dimensions()  # some programs write a range that is too small
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        cells = ["" if value is None else str(value).strip() for value in values]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield number, cells


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    openpyxl = optional("openpyxl")
    try:
        with path.open("rb") as file:
            yield openpyxl.load_workbook(file, read_only=True, data_only=True)
    except (LookupError, SyntaxError, TypeError) as error:  # a missing part, or malformed XML
        raise SecateursError(f"'{path}' cannot be read ({summarise(error)}).") from error
