"""The figures before and after a cut."""

import copy
import json
import math
from os import PathLike
from pathlib import Path
from typing import Any

from secateurs._errors import SecateursError
from secateurs._render.summary import summary

_VERSION = 1


class Report:
    """What a cut saved and what it cost. It prints as a summary."""

    def __init__(self, figures: dict[str, Any]) -> None:
        self._figures = _without_gaps({"version": _VERSION, **figures})

    def to_dict(self) -> dict[str, Any]:
        """What `report.json` holds. A figure that does not apply is left out."""
        return copy.deepcopy(self._figures)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the report to a `.json` file."""
        if Path(path).suffix.lower() != ".json":
            raise SecateursError(f"A report is saved as a .json file, but got '{path}'.")
        try:
            Path(path).write_text(json.dumps(self._figures, indent=2) + "\n", encoding="utf-8")
        except OSError as error:
            raise SecateursError(f"The report could not be written: {error}") from error

    def __repr__(self) -> str:
        return summary(self._figures)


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


def _without_gaps(figures: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _without_gaps(value) if isinstance(value, dict) else value
        for name, value in figures.items()
        if value is not None and not (isinstance(value, float) and not math.isfinite(value))
    }
