"""The public `Report`, which holds the figures of two models and renders them."""

import copy
import json
from os import PathLike
from pathlib import Path
from typing import Any

from secateurs._errors import SecateursError
from secateurs._report.figures import Figures, ModelFigures, merged
from secateurs._report.figures_json import from_json, to_json
from secateurs._report.page import framed, page
from secateurs._report.summary import summary

_VERSION = 1


class Report:
    """What a smaller model saves and loses. It prints as a summary, and a notebook shows a page."""

    def __init__(self, figures: dict[str, Any] | Figures) -> None:
        self._json: dict[str, Any] = {"version": _VERSION, **to_json(figures)}

    def to_dict(self) -> dict[str, Any]:
        """Return what `report.json` holds. A figure that does not apply is left out."""
        return copy.deepcopy(self._json)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the report as a `.json` file, or as a `.html` page that needs no other file."""
        suffix = Path(path).suffix.lower()
        if suffix not in (".html", ".json"):
            raise SecateursError(f"A report is saved as a .html or .json file, but got '{path}'.")
        as_json = suffix == ".json"
        text = json.dumps(self._json, indent=2) + "\n" if as_json else page(figures_of(self))
        try:
            Path(path).write_text(text, encoding="utf-8", errors="replace")
        except OSError as error:
            raise SecateursError(f"The report could not be written: {error}") from error

    def __repr__(self) -> str:
        return summary(figures_of(self))

    def _repr_html_(self) -> str:
        return framed(figures_of(self))


def figures_of(report: Report) -> Figures:
    """Return a report's typed figures. One that was NaN or infinite is None here."""
    return from_json(report._json)


def with_note(report: Report, note: str) -> Report:
    return Report(merged(figures_of(report), Figures(notes=(note,))))


def without_measurements(report: Report) -> Report:
    """Keep only the counts, which are still true after the weights have changed."""
    figures = figures_of(report)
    original, candidate = (
        ModelFigures(macs=each.macs, params=each.params)
        for each in (figures.original, figures.candidate)
    )
    note = "The weights changed after the cut, so what was measured then has been dropped."
    return Report(Figures(original=original, candidate=candidate, notes=(note,)))
