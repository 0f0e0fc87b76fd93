"""Leaving out a spreadsheet's rows of totals, but not the examples that only resemble one."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise

from secateurs._inputs.files.table import Row, parse_number

_CAPTION = re.compile(r"((.{1,30} )?(sub-?)?totals?|sum|average|avg|mean)\W*", re.IGNORECASE)
_COLUMNS_AT_EACH_END = 8  # Adding up all columns of a wide table would be slow.
_ROUNDING = 0.01  # An export to CSV rounds numbers as the sheet shows them.
_ENOUGH_ROWS = 5  # Among fewer, one number may well be over twice as large as the others.


class _Column:
    """The numbers that a column has held so far."""

    count = 0
    total = 0.0
    subtotal = largest = 0.0  # since the last row of totals

    def add(self, number: float) -> None:
        self.count += 1
        self.total += number
        self.subtotal += number
        self.largest = max(self.largest, abs(number))

    def is_summed_by(self, number: float) -> bool:
        """Whether the number is the column's total, its subtotal or its mean."""
        pairs = (number, self.total), (number, self.subtotal), (number * self.count, self.total)
        error = _ROUNDING * self.largest
        return any(math.isclose(*pair, rel_tol=_ROUNDING, abs_tol=error) for pair in pairs)


def without_totals(rows: Iterable[Row], left_out: Callable[[str], None]) -> Iterator[Row]:
    """`left_out` gets the location of each row of totals."""
    columns, count = defaultdict[int, _Column](_Column), 0
    for (location, cells), (following, _) in pairwise(chain(rows, [("", [])])):
        ends = cells[:_COLUMNS_AT_EACH_END] + cells[_COLUMNS_AT_EACH_END:][-_COLUMNS_AT_EACH_END:]
        numbers, words = [], []
        for index, cell in enumerate(ends):
            if (number := parse_number(cell)) is not None:
                numbers.append((columns[index], number))
            elif cell:
                words.append((columns[index], cell))
        is_last = not following and count >= _ENOUGH_ROWS
        if count < 2 or len(cells) < 2 or not _is_total(numbers, words, count, is_last):
            count += 1
            for column, number in numbers:
                column.add(number)
            yield location, cells
            continue
        for column in columns.values():
            column.subtotal = column.largest = 0
        left_out(location)


def _is_total(
    numbers: list[tuple[_Column, float]],
    words: list[tuple[_Column, str]],
    count: int,
    is_last: bool,
) -> bool:
    """A review may read "Average", and a label may equal a sum. So one sign is never enough."""
    captions = [column for column, word in words if _CAPTION.fullmatch(word)]
    if not (captions or is_last):
        return False
    adds_up = all(column.is_summed_by(number) for column, number in numbers)
    if is_last and any(abs(number) > 2 * max(column.largest, 1) for column, number in numbers):
        return adds_up or bool(captions)
    if not captions:
        return False
    is_alone = not numbers and len(words) == 1  # as when formulas have no values yet
    is_among_numbers = any(column.count == count for column in captions)
    is_no_coincidence = any(
        abs(number) > column.largest or (number % 1 and len(numbers) > 1)
        for column, number in numbers
    )
    return is_alone or is_among_numbers or (adds_up and is_no_coincidence)
