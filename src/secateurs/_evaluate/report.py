"""The figures before and after a cut."""

import copy
import json
import math
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from secateurs._errors import SecateursError
from secateurs._evaluate.render.page import framed, page
from secateurs._evaluate.render.summary import summary

_VERSION = 1


class Report:
    """What a cut saved and what it cost. It prints as a summary, and a notebook shows its page."""

    def __init__(self, figures: dict[str, Any]) -> None:
        self._figures = _plain({"version": _VERSION, **figures})

    def to_dict(self) -> dict[str, Any]:
        """What `report.json` holds. A figure that does not apply is left out."""
        return copy.deepcopy(self._figures)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the report as a `.json` file, or as a `.html` page that needs no other file."""
        suffix = Path(path).suffix.lower()
        if suffix not in (".html", ".json"):
            raise SecateursError(f"A report is saved as a .html or .json file, but got '{path}'.")
        as_json = suffix == ".json"
        text = json.dumps(self._figures, indent=2) + "\n" if as_json else page(self._figures)
        try:
            Path(path).write_text(text, encoding="utf-8", errors="replace")
        except OSError as error:
            raise SecateursError(f"The report could not be written: {error}") from error

    def __repr__(self) -> str:
        return summary(self._figures)

    def _repr_html_(self) -> str:
        return framed(self._figures)


def with_note(report: Report, note: str) -> Report:
    figures = report.to_dict()
    return Report(figures | {"notes": [*figures["notes"], note]})


def without_measurements(report: Report) -> Report:
    """What is still true after the weights have changed."""
    figures = report.to_dict()
    counts = {
        side: {name: figures[side][name] for name in ("macs", "params")}
        for side in ("original", "candidate")
    }
    note = "The weights changed after the cut, so what was measured then has been dropped."
    return Report(counts | {"notes": [note]})


def _plain(value: Any) -> Any:
    """As JSON holds it. None, NaN and infinity are gaps, which a mapping leaves out."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, dict):
        entries = {str(name): _plain(entry) for name, entry in value.items()}
        return {name: entry for name, entry in entries.items() if entry is not None}
    if isinstance(value, list | tuple):
        items = [_plain(item) for item in value]
        return None if None in items else items
    return None if isinstance(value, float) and not math.isfinite(value) else value
