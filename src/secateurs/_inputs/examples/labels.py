"""Matching a file's labels with the model's classes."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from secateurs._errors import SecateursError
from secateurs._extras import optional
from secateurs._inputs.files.table import Table, listed, name_key, parse_label, parse_number

_MOST_CLASSES = 100_000

LabelEncoder = Callable[[str, Any], Any]  # takes a location and its cell


def match_labels(
    table: Table, column: str, classes: list[str] | None, outputs: int, per_word: bool
) -> tuple[LabelEncoder, list[str] | None]:
    """Return a function from a cell to its label, and the class names if any are known.

    Labels are read as class names, else as class folders in alphabetical order, else as class
    numbers, else as the targets of a model with one output.
    """
    if classes and len(classes) not in (outputs, max(outputs, 2)):
        raise SecateursError(f"The model has {outputs} outputs, but {len(classes)} class names.")
    found = _distinct(table, column, per_word)
    if not found:  # each is an array: a mask, several targets or several labels
        return lambda _, cell: cell, classes
    names = {text: text for text in found}
    if classes and (in_file := table.value_names.get(column)):
        names |= {str(number): name for number, name in enumerate(in_file) if str(number) in found}
    numbers = {text: parse_label(name) for text, name in names.items()}

    index: dict[str, Any]
    if by_name := _by_name(names, classes or []):
        index = by_name
    elif not classes and table.path.is_dir() and _in_folder_order(list(found), outputs):
        classes = sorted(found)
        index = {name: number for number, name in enumerate(classes)}
    elif all(n is not None and n % 1 == 0 and 0 <= n < max(outputs, 2) for n in numbers.values()):
        if not classes and table.path.is_dir() and sorted(found) != sorted(found, key=float):
            raise _mismatch(table, found, names, classes, outputs)
        index = {text: int(number or 0) for text, number in numbers.items()}
    elif outputs == 1 and not per_word and None not in numbers.values():
        return lambda _, cell: cell if isinstance(cell, str) else float(_scalar(cell)), None
    else:
        raise _mismatch(table, found, names, classes, outputs)

    def encode_label(_: str, cell: Any) -> Any:
        if per_word and isinstance(cell, list):
            return [index[_as_text(each)] for each in cell]
        return index[_as_text(_scalar(cell))]

    return encode_label, classes


def _distinct(table: Table, column: str, per_word: bool) -> dict[str, str]:
    """Map each distinct label to the location where it first occurs."""
    found: dict[str, str] = {}
    for location, (cell,) in table.rows([column]):
        for value in cell if per_word and isinstance(cell, list) else [_scalar(cell)]:
            if isinstance(value, list | np.ndarray) and not found:
                return {}
            if value is None or _as_text(value).lower() in ("", "nan"):
                raise SecateursError(f"{location} has no label. Give it one, or pass --no-labels.")
            if len(found) < _MOST_CLASSES or parse_number(value) is None:
                found.setdefault(_as_text(value), location)
        if len(found) > _MOST_CLASSES:
            break
    return found


def _scalar(cell: Any) -> Any:
    return cell.item() if isinstance(cell, np.ndarray | np.generic) and cell.size == 1 else cell


def _as_text(value: Any) -> str:
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()


def _by_name(names: dict[str, str], classes: list[str]) -> dict[str, int] | None:
    """Map labels to classes by exact name, else by spelling variant or synonym.

    Return None unless every label matches exactly one class.
    """
    exact, loose = defaultdict(set), defaultdict(set)
    for number, name in enumerate(classes):
        exact[name].add(number)
        for synonym in (name, *name.split(", ")):
            loose[name_key(synonym)].add(number)
    is_imagenet = len(classes) == 1000 and classes[0].startswith("tench")
    if is_imagenet and all(re.fullmatch(r"n\d{8}", name) for name in names.values()):
        for number, synset in enumerate(optional("timm.data").ImageNetInfo().label_names()):
            exact[synset].add(number)
    matches = {text: exact[name] or loose[name_key(name)] for text, name in names.items()}
    if any(len(numbers) != 1 for numbers in matches.values()):
        return None
    return {text: min(numbers) for text, numbers in matches.items()}


def _in_folder_order(folders: list[str], outputs: int) -> bool:
    """Whether to number the class folders alphabetically, as torchvision's ImageFolder does."""
    return len(folders) == max(outputs, 2) and any(parse_number(name) is None for name in folders)


def _mismatch(
    table: Table,
    found: dict[str, str],
    names: dict[str, str],
    classes: list[str] | None,
    outputs: int,
) -> SecateursError:
    allowed = set(map(str, range(outputs)))
    unmatched = (
        t for t, n in names.items() if n not in allowed and not _by_name({t: n}, classes or [])
    )
    example = next(
        (f"\n  For example, {found[text]} has {listed([names[text]])}" for text in unmatched), ""
    )
    expected = listed(classes) if classes else f"{outputs} without names, numbered from 0"
    return SecateursError(
        f"The labels in '{table.path}' cannot all be matched with the model's classes.\n"
        f"  The labels: {listed(sorted(names.values()))}\n"
        f"  The model's classes: {expected}{example}\n"
        "Give the labels in the order of the model's outputs with --classes, or pass --no-labels."
    )
