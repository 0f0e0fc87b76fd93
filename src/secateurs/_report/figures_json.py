"""Converting a report's figures to and from the dictionary that report.json holds."""

import math
from collections.abc import Mapping
from dataclasses import Field, fields, is_dataclass
from types import UnionType
from typing import Any, get_args, get_origin

import numpy as np

from secateurs._report.figures import Figures


def to_json(value: Any) -> Any:
    """Convert figures to plain values. None, NaN and infinity are left out of a dictionary, and
    so is a list that holds one."""
    if isinstance(value, np.generic):
        value = value.item()
    if is_dataclass(value):
        entries: dict[str, Any] = {}
        for field in fields(value):
            entry = getattr(value, field.name)
            entries |= entry if field.metadata.get("rest") else {_key(field): entry}
        value = entries
    if isinstance(value, Mapping):
        entries = {str(name): to_json(entry) for name, entry in value.items()}
        return {name: entry for name, entry in entries.items() if entry is not None}
    if isinstance(value, list | tuple):
        items = [to_json(item) for item in value]
        return None if None in items else items
    return None if isinstance(value, float) and not math.isfinite(value) else value


def from_json(plain: Mapping[str, Any]) -> Figures:
    """Read what `to_json` wrote. Keys without a field are kept."""
    return _read(Figures, plain)


def _read(kind: Any, value: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:  # always `something | None`
        return _read(arguments[0], value)
    if origin is tuple:
        return tuple(_read(arguments[0], item) for item in value)
    if origin in (dict, Mapping):
        return {name: _read(arguments[1], entry) for name, entry in value.items()}
    if not (isinstance(kind, type) and is_dataclass(kind)):
        return value
    known = {_key(field): field for field in fields(kind) if not field.metadata.get("rest")}
    rest = next(field.name for field in fields(kind) if field.metadata.get("rest"))
    given = {known[key].name: _read(known[key].type, value[key]) for key in known.keys() & value}
    return kind(**given, **{rest: {key: value[key] for key in value if key not in known}})


def _key(field: Field[Any]) -> str:
    return field.metadata.get("key", field.name)
