"""A frontier on disk: a result folder for each point, frontier.json, and frontier.html."""

import json
import math
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from secateurs._errors import SecateursError, summarise, worded
from secateurs._report.figures import Figures
from secateurs._report.figures_json import from_json
from secateurs._report.frontier import frontier_page
from secateurs._store import folder
from secateurs._store.file_list import own_files, remove_files

INDEX, PAGE = "frontier.json", "frontier.html"
_KIND, _FORMAT = "secateurs frontier", 1
_SAME_SIZE = 1.01  # or a few bytes of headers would keep a result that is slower and worse
_POINT_NAME = re.compile(r"[\d.]+x-[\d.e+-]+MB(-\d+)?")


@dataclass(frozen=True)
class Visit:
    """What the search remembers of a rung, also of one that others have beaten."""

    key: str  # of its config
    curve: str  # the cost that it lowers
    share: float  # of the curve's cost
    divergence: float
    is_last: bool = False  # No deeper cut on its curve is possible, or worth trying.


@dataclass
class FrontierFolder:
    """The index is rewritten after each change, so a killed run loses at most one point."""

    path: Path
    job: str = ""  # a digest of the model, the data and the options
    report_examples: int | None = None
    visits: list[Visit] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    points: dict[str, Figures] = field(default_factory=dict)  # by folder, the slowest first

    def add(self, figures: Figures, save: Callable[[Path], None]) -> str | None:
        """Save a point and remove those that it beats. Return its name, or None if it is beaten."""
        original = Figures(speedup=1, drop=0, candidate=figures.original)
        if any(_is_as_good(each, figures) for each in (original, *self.points.values())):
            return None
        stem = f"{figures.speedup:.2f}x-{figures.candidate.size_mb:.3g}MB"
        names = (f"{stem}-{number}" if number > 1 else stem for number in range(1, 1000))
        save(self.path / (name := next(x for x in names if not (self.path / x).exists())))
        beaten = [key for key, each in self.points.items() if _is_as_good(figures, each)]
        points = {key: each for key, each in self.points.items() if key not in beaten}
        points[name] = _saved_figures(self.path / name)
        self.points = dict(sorted(points.items(), key=lambda point: point[1].speedup or 0))
        self.write()
        for each in beaten:
            _remove_point(self.path / each)
        return name

    def write(self) -> None:
        content = {
            "kind": _KIND,
            "format": _FORMAT,
            "points": [*self.points],
            "notes": self.notes,
            "job": self.job,
            "report_examples": self.report_examples,
            "trials": [asdict(x) | {"divergence": min(x.divergence, 1e9)} for x in self.visits],
        }
        files = {INDEX: json.dumps(content, indent=2) + "\n"}
        files |= {PAGE: frontier_page(self.points, self.notes)} if self.points else {}
        self.path.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            new = self.path / f"{folder.HIDDEN_PREFIX}{name}"
            new.write_text(text, encoding="utf-8", errors="replace")
            new.replace(self.path / name)

    def clear(self) -> None:
        """Remove our files. Those that a user has put among them stay."""
        names, self.points, self.visits, self.notes = [*self.points], {}, [], []
        self.write()
        (self.path / PAGE).unlink(missing_ok=True)
        for name in names:
            _remove_point(self.path / name)


def open_frontier(path: Path) -> FrontierFolder:
    """Read the frontier in a folder, which may also be new or empty."""
    if not (file := path / INDEX).is_file():
        if path.exists() and not folder.is_empty(path):
            raise folder.FolderInUseError(
                f"'{path}' exists and is not a saved frontier. Choose a new or an empty folder."
            )
        return FrontierFolder(path)
    try:
        content = json.loads(file.read_bytes())
        if content["kind"] != _KIND or not all(map(_POINT_NAME.fullmatch, content["points"])):
            raise ValueError("it was written by another program")
        if content["format"] > _FORMAT:
            raise SecateursError(f"'{file}' is from a newer version. Upgrade secateurs.")
        # The user may have moved a chosen point away.
        names = [name for name in content["points"] if (path / name / folder.REPORT).is_file()]
        points = {name: _saved_figures(path / name) for name in names}
        visits = [Visit(**each) for each in content["trials"]]
        return FrontierFolder(
            path, content["job"], content["report_examples"], visits, content["notes"], points
        )
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise SecateursError(f"'{file}' is damaged ({summarise(error)}).") from error


def resumed(frontier: FrontierFolder, job: str, overwrite: bool) -> FrontierFolder:
    """Go on from the points of the same job. Those of another are replaced only on request."""
    if frontier.points and frontier.job != job and not overwrite:
        remedy = worded(python="Choose another folder.", command_line="Pass --force to replace it.")
        raise folder.FolderInUseError(
            f"'{frontier.path}' holds the frontier of another model, data or options. {remedy}"
        )
    if frontier.job != job:
        frontier.job, frontier.report_examples = job, None
        frontier.clear()
    return frontier


def copy_point(source: Path, destination: Path) -> None:
    """Copy under a hidden name first, so that a folder with a point's name is always whole."""
    hidden = destination.with_name(f"{folder.HIDDEN_PREFIX}{os.getpid()}-{destination.name}")
    try:
        shutil.copytree(source, hidden)
        hidden.rename(destination)
    finally:
        shutil.rmtree(hidden, ignore_errors=True)


def _is_as_good(first: Figures, second: Figures) -> bool:
    def merits(figures: Figures) -> tuple[float, float, float]:
        drop = math.inf if figures.drop is None or figures.destroyed_outputs else figures.drop
        return figures.speedup or 0, figures.candidate.size_mb or 0, drop

    (speed, size, drop), (other_speed, other_size, other_drop) = merits(first), merits(second)
    return speed >= other_speed and size <= other_size * _SAME_SIZE and drop <= other_drop


def _saved_figures(point: Path) -> Figures:
    return from_json(json.loads((point / folder.REPORT).read_bytes()))


def _remove_point(point: Path) -> None:
    remove_files(point := point.resolve(), own_files(point))
    with suppress(OSError):
        point.rmdir()
