"""The public `Frontier`: the results of `explore`, and how one of them is picked."""

import math
import warnings
from dataclasses import replace
from os import PathLike
from pathlib import Path

from scipy.special import ndtri

from secateurs._audit.metrics.paired import Paired, verdict
from secateurs._errors import BudgetError, SecateursError
from secateurs._report.figures import Figures, merged
from secateurs._report.frontier import frontier_page, frontier_text
from secateurs._report.numbers import verdict_format
from secateurs._report.page import in_frame
from secateurs._report.report import Report
from secateurs._report.worst_group import worst_group
from secateurs._search.budget import Budget
from secateurs._store.frontier_folder import FrontierFolder, copy_frontier
from secateurs._store.result import Result
from secateurs._store.stored_result import Origin, StoredResult


class Frontier:
    """The trade-off between time, size and quality. It prints as a table, and a notebook plots it.

    Attributes:
        results: The results that no other beats on time, size and quality together, the slowest
            first. Each lies on disk until its `model` is read.
    """

    def __init__(self, stored: FrontierFolder, origin: Origin) -> None:
        self._stored, self._origin = stored, origin
        self.results: list[Result] = [StoredResult(stored.path / x, origin) for x in stored.points]

    def __repr__(self) -> str:
        return frontier_text(self._stored.points, self._stored.notes)

    def _repr_html_(self) -> str:
        return in_frame(frontier_page(self._stored.points, self._stored.notes, False), "Frontier")

    def pick(
        self,
        *,
        speedup: float | None = None,
        latency_ms: float | None = None,
        macs: float | None = None,
        params: float | None = None,
        size_mb: float | None = None,
        max_drop: float | None = None,
    ) -> Result:
        """Return the result with the least drop that meets a budget, which is as in `shrink`.

        Under `max_drop` alone it is the fastest. The best of several measurements has probably
        been lucky, so each drop is first raised by the luck to be expected among so many. The
        result's verdict is by this `max_drop`.

        Raises:
            BudgetError: No result meets the budget. Its `best` is the closest one.
        """
        budget, points = (
            Budget(speedup, latency_ms, macs, params, size_mb, max_drop),
            self._stored.points,
        )
        if budget.is_empty:
            raise SecateursError(
                "There is no budget. Give one, such as speedup=2 or max_drop=0.01."
            )
        drops = {name: _allowing_for_luck(each, len(points)) for name, each in points.items()}
        limited = {
            x: max(drops[x], (worst_group(points[x].subgroups) or ("", -math.inf))[1])
            for x in points
        }
        misses = {x: budget.misses(_costs(points[x]) | {"max_drop": limited[x]}) for x in points}
        if not (meeting := [name for name in points if not misses[name]]):
            name = min(points, key=lambda each: _distance(budget, misses[each]))
        elif budget.wants_fastest:
            name = meeting[-1]
        else:
            name = min(
                meeting, key=lambda each: (_drop(points[each]), -(points[each].speedup or 0))
            )
        figures = points[name] if max_drop is None else _judged_by(points[name], float(max_drop))
        notes = []
        if len(points) > 1 and math.isfinite(drops[name]):
            counted = verdict_format(figures).with_unit(drops[name])
            notes.append(
                f"This result was picked among {len(points)} by their figures on these examples. "
                f"Allowing for that, its drop counts as {counted}."
            )
        asked = Figures(budget=budget.given, budget_met=not misses[name], notes=(*notes,))
        result = StoredResult(
            self._stored.path / name, self._origin, Report(merged(figures, asked))
        )
        if misses[name]:
            gaps = (
                f"{key.removeprefix('max_')}={x:.4g} where {key}={budget.given[key]:g} was asked"
                for key, x in misses[name].items()
            )
            raise BudgetError(
                "No result meets the budget. The closest is this error's `best`, which has "
                f"{' and '.join(gaps)}. To search for this very budget, pass it to shrink.",
                result,
            )
        return result

    def save(self, path: str | PathLike[str]) -> None:
        """Write an ordinary result folder for each result, and `frontier.html`, into a folder.

        An earlier frontier there is replaced once the new files are whole. Your own files, and a
        README that you have edited, are left as they are.
        """
        if Path(path).resolve() == self._stored.path.resolve():
            return
        problems: list[str] = []
        try:
            copy_frontier(self._stored, Path(path), problems.append)
        except OSError as error:
            raise SecateursError(f"The frontier could not be saved to '{path}': {error}") from error
        for problem in problems:
            warnings.warn(problem, stacklevel=2)


def _judged_by(figures: Figures, max_drop: float) -> Figures:
    """Give the verdict for another limit. Harm that the metric misses counts under any limit."""
    outcome = figures.verdict
    if figures.drop is not None and not _fails_anyway(figures):
        exact = (figures.drop, figures.drop) if figures.metric_is_function else None
        paired = Paired(0, 0, figures.drop, 0, bounds=figures.drop_bounds or exact)
        outcome = verdict(paired, max_drop)
    if outcome == "pass" and (figures.best_verdict or figures.original_at_chance):
        outcome = "undecided"
    needed = figures.examples_needed if max_drop == figures.max_drop else None
    return replace(figures, verdict=outcome, max_drop=max_drop, examples_needed=needed)


def _fails_anyway(figures: Figures) -> bool:
    is_blind = figures.verdict == "fail" and (figures.drop or 0) <= (figures.max_drop or 0)
    return is_blind or figures.best_verdict == "fail" or bool(figures.destroyed_outputs)


def _costs(figures: Figures) -> dict[str, float]:
    old, new = figures.original, figures.candidate
    return {
        "speedup": figures.speedup or 0,
        "latency_ms": new.latency_ms or math.inf,
        "size_mb": new.size_mb or math.inf,
        "macs": (new.macs or 0) / (old.macs or 1),
        "params": (new.params or 0) / (old.params or 1),
    }


def _drop(figures: Figures) -> float:
    """A drop that is unknown, or that misses some harm, is infinite."""
    if figures.drop is None or _fails_anyway(figures) or figures.original_at_chance:
        return math.inf
    return figures.drop


def _allowing_for_luck(figures: Figures, count: int) -> float:
    """Add the expected largest of `count` standard errors, by Blom's approximation."""
    drop, interval = _drop(figures), figures.drop_interval
    errors = float(ndtri((count - 0.375) / (count + 0.25)) / ndtri(0.975))
    counted = drop + errors * max(interval[1] - drop, 0) if interval else drop
    if figures.expected_drop is None or not figures.expected_drop_interval or math.isinf(drop):
        return counted
    # The expected drop is the steadier of the two, but may not undercut what was counted.
    margin = figures.expected_drop_interval[1] - figures.expected_drop
    return max(figures.expected_drop + errors * margin, drop)


def _distance(budget: Budget, misses: dict[str, float]) -> float:
    floor = 1e-4  # since a limit on the drop may be 0
    ratios = ((reached + floor) / (budget.given[name] + floor) for name, reached in misses.items())
    return sum(abs(math.log(each)) for each in ratios)
