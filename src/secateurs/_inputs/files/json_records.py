"""JSON files: one object on each line, or one document that holds all the examples."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from secateurs._errors import SecateursError
from secateurs._inputs.files.table import Row, Table, at_line, lines, listed, no_examples
from secateurs._inputs.files.text import open_text

_RECORDS_SEARCHED = 30  # for the names of the columns


def open_json(path: Path) -> Table:
    """Open JSON Lines or a JSON document. The content decides, since `.json` names both."""
    examples = None if _is_json_lines(path) else _examples_in(read_json(path), path)

    def records() -> Iterator[tuple[str, dict[str, Any]]]:
        found = _parsed_lines(path) if examples is None else _located(path, examples)
        for location, record in found:
            if not isinstance(record, dict):
                raise SecateursError(f"{location} is not a JSON object with a key for each column.")
            yield location, record

    def read(columns: Sequence[str]) -> Iterator[Row]:
        for location, record in records():
            if missing := [name for name in columns if name not in record]:
                raise SecateursError(f"{location} has no {listed(missing)}.")
            yield location, [record[name] for name in columns]

    first_records = [record for _, record in islice(records(), _RECORDS_SEARCHED)]
    if not first_records:
        raise no_examples(path)
    # A key that only the first record lacks is a missing value, not an absent column.
    counts = Counter(key for record in first_records for key in record)
    half = len(first_records) / 2
    names = [key for key, count in counts.items() if key in first_records[0] or count > half]
    return Table(path, names, read)


def _is_json_lines(path: Path) -> bool:
    may_be_document = ".json" in (suffix.lower() for suffix in path.suffixes)
    every_line = lines(path, longest=None) if may_be_document else lines(path)
    start = [line.strip() for line in islice(filter(str.strip, every_line), 2)]
    if not start:
        raise no_examples(path)
    if len(start) == 1 and may_be_document:
        return False
    return start[0].startswith("{") and (start[0].endswith("}") or start[-1].endswith("}"))


def _parsed_lines(path: Path) -> Iterator[tuple[str, Any]]:
    for location, (line,) in open_text(path).rows(["text"]):
        try:
            yield location, json.loads(line)
        except (json.JSONDecodeError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise SecateursError(f"{location} is not a whole JSON object ({reason}).") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads("".join(lines(path, longest=None)))
    except json.JSONDecodeError as error:
        location = f"{at_line(path, error.lineno)}, column {error.colno}"
        raise SecateursError(f"{location} is not valid JSON ({error.msg}).") from error
    except RecursionError as error:
        raise SecateursError(f"'{path}' is nested too deeply to read.") from error


def _examples_in(document: Any, path: Path) -> list[Any]:
    """Find the examples in the layouts that `json.dump` and pandas' `to_json` usually write."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict):
        raise SecateursError(f"'{path}' holds a single value, not an array of examples.")
    members = list(document.values())
    arrays = [key for key, member in document.items() if _is_array_of(member, dict)]
    if len(arrays) == 1:  # {"data": [{...}, {...}]}
        return document[arrays[0]]
    if arrays:
        raise SecateursError(
            f"'{path}' holds the arrays {listed(arrays)}. Save the one to use as a file of its own."
        )
    if _is_array_of(document.get("columns"), str) and _is_array_of(document.get("data"), list):
        return [dict(zip(document["columns"], row, strict=True)) for row in document["data"]]
    if _is_array_of(members, list):  # {"text": [...], "label": [...]}
        if len(set(map(len, members))) > 1:
            lengths = ", ".join(f"'{name}' has {len(cells)}" for name, cells in document.items())
            raise SecateursError(f"In '{path}', the columns differ in length: {lengths}.")
        return [dict(zip(document, row, strict=True)) for row in zip(*members, strict=True)]
    if _is_array_of(members, dict):
        if all(key.isdigit() for key in document):  # {"0": {"text": ...}}
            return members
        if all(key.isdigit() for key in members[0]):  # {"text": {"0": ...}}
            return [
                {name: cells.get(row) for name, cells in document.items()} for row in members[0]
            ]
        raise SecateursError(
            f"In '{path}', the keys {listed(document, 4)} could name columns or examples. "
            "Save it as an array with one object for each example."
        )
    return [document]


def _is_array_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, kind) for v in value)


def _located(path: Path, examples: list[Any]) -> Iterator[tuple[str, Any]]:
    for index, example in enumerate(examples):
        yield f"'{path}', index {index}", {"text": example} if isinstance(example, str) else example
