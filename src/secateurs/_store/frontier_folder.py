"""A frontier on disk: a result folder for each point, frontier.json, and frontier.html."""

import json
import math
import re
import shutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from pathlib import Path

from secateurs._errors import SecateursError, summarise, worded
from secateurs._report.figures import Figures
from secateurs._report.figures_json import from_json
from secateurs._report.frontier import frontier_page
from secateurs._runtimes.registry import file_names
from secateurs._store import folder
from secateurs._store.file_list import damaged_file, own_files, remove_files, require_whole
from secateurs._store.replace import replacing

INDEX, PAGE = "frontier.json", "frontier.html"
_KIND, _FORMAT = "secateurs frontier", 1
_SAME_SIZE = 1.01  # or a few bytes of headers would keep a result that is slower and worse
_MALFORMED = (AttributeError, LookupError, RecursionError, TypeError, ValueError)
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
    rungs: dict[str, str] = field(default_factory=dict)  # each point's `Visit.key`
    outdated: list[str] = field(default_factory=list)  # to remove once the index has new points
    lost: list[Visit] = field(default_factory=list)  # those of damaged points, to be made again

    def add(self, figures: Figures, rung: str, save: Callable[[Path], None]) -> str | None:
        """Save a point and remove those that it beats. Return its name, or None if it is beaten."""
        original = Figures(speedup=1, drop=0, candidate=figures.original)
        if any(_is_as_good(each, figures) for each in (original, *self.points.values())):
            return None
        save(self.path / (name := self.name_for(figures)))
        beaten = [key for key, each in self.points.items() if _is_as_good(figures, each)]
        points = {key: each for key, each in self.points.items() if key not in beaten}
        points[name] = _saved_figures(self.path / name)
        self.points = dict(sorted(points.items(), key=lambda point: point[1].speedup or 0))
        self.rungs[name] = rung
        self.outdated += beaten
        self.write()
        return name

    def name_for(self, figures: Figures) -> str:
        """Name a new point's folder, which may be that of an outdated result."""

        def is_free(name: str) -> bool:
            is_replaceable = name in self.outdated and not damaged_file(self.path / name)
            return name not in self.points and (is_replaceable or not (self.path / name).exists())

        stem = f"{figures.speedup:.2f}x-{figures.candidate.size_mb:.3g}MB"
        return next(filter(is_free, (f"{stem}-{n}" if n > 1 else stem for n in range(1, 1000))))

    def write(self) -> None:
        """Write the index, and only then remove the outdated points."""
        if self.outdated and not self.points:
            return
        content = {
            "kind": _KIND,
            "format": _FORMAT,
            "points": [*self.points],
            "notes": self.notes,
            "job": self.job,
            "report_examples": self.report_examples,
            "rungs": {name: key for name, key in self.rungs.items() if name in self.points},
            "trials": [asdict(x) | {"divergence": min(x.divergence, 1e9)} for x in self.visits],
        }
        files = {INDEX: json.dumps(content, indent=2) + "\n"}
        files |= {PAGE: frontier_page(self.points, self.notes)} if self.points else {}
        self.path.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            new = self.path / f"{folder.HIDDEN_PREFIX}{name}"
            new.write_text(text, encoding="utf-8", errors="replace")
            new.replace(self.path / name)
        while self.outdated:
            if (name := self.outdated.pop()) not in self.points:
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
        visits, rungs = [Visit(**each) for each in content["trials"]], content.get("rungs", {})
        frontier = FrontierFolder(
            path,
            content["job"],
            content["report_examples"],
            visits,
            content["notes"],
            {},
            {**rungs},
        )
    except _MALFORMED as error:
        raise SecateursError(f"'{file}' is damaged ({summarise(error)}).") from error
    for name in content["points"]:
        try:
            frontier.points[name] = _saved_figures(path / name)
        except (OSError, *_MALFORMED):  # damaged, or the user has moved a chosen point away
            frontier.outdated.append(name)
    return frontier


def resumed(frontier: FrontierFolder, job: str, overwrite: bool) -> FrontierFolder:
    """Go on from the whole points of the same job. Another job's are replaced only on request."""
    if frontier.points and frontier.job != job and not overwrite:
        remedy = worded(python="Choose another folder.", command_line="Pass --force to replace it.")
        raise folder.FolderInUseError(
            f"'{frontier.path}' holds the frontier of another model, data or options. {remedy}"
        )
    if frontier.job != job:
        outdated = [*frontier.outdated, *frontier.points]
        frontier = FrontierFolder(frontier.path, job, outdated=outdated)
    for name in [name for name in frontier.points if damaged_file(frontier.path / name)]:
        del frontier.points[name]
        frontier.outdated.append(name)
    keys = {frontier.rungs.get(name) for name in frontier.outdated}
    frontier.lost = [each for each in frontier.visits if each.key in keys]
    frontier.visits = [each for each in frontier.visits if each.key not in keys]
    frontier.write()
    return frontier


def copy_frontier(source: FrontierFolder, path: Path, warn: Callable[[str], None]) -> None:
    """Copy every point to a hidden folder first, and only then replace the frontier at `path`."""
    earlier = open_frontier(path)
    if not (path / INDEX).is_file():
        earlier.write()  # or the next save would refuse the folder, if this one is killed
    outdated = [*earlier.outdated, *earlier.points]
    copy = replace(source, path=path, points={}, rungs={}, outdated=outdated)
    with ExitStack() as saves:
        for name, figures in source.points.items():
            require_whole(source.path / name)
            new = copy.name_for(figures)
            staging = saves.enter_context(replacing(path / new, warn=warn))
            shutil.copytree(source.path / name, staging, dirs_exist_ok=True)
            copy.points[new], copy.rungs[new] = figures, source.rungs.get(name, "")
    copy.write()


def _is_as_good(first: Figures, second: Figures) -> bool:
    def merits(figures: Figures) -> tuple[float, float, float]:
        drop = math.inf if figures.drop is None or figures.destroyed_outputs else figures.drop
        return figures.speedup or 0, figures.candidate.size_mb or 0, drop

    (speed, size, drop), (other_speed, other_size, other_drop) = merits(first), merits(second)
    return speed >= other_speed and size <= other_size * _SAME_SIZE and drop <= other_drop


def _saved_figures(point: Path) -> Figures:
    return from_json(json.loads((point / folder.REPORT).read_bytes()))


def _remove_point(point: Path) -> None:
    """Remove our files. Those that a user has put among them stay."""
    names = own_files(point := point.resolve())
    if damaged_file(point) == point / folder.PLAN:  # so the list of the others is lost
        names |= {folder.WEIGHTS, folder.REPORT, folder.PAGE, *chain(*file_names())}
    remove_files(point, names)
    with suppress(OSError):
        point.rmdir()
