"""Comparing the two models on each group of examples that the user names."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from secateurs._audit.metrics.fairness import between_group_index
from secateurs._audit.metrics.named import Columns
from secateurs._audit.metrics.significance import LEVEL, harm_p_value, holm
from secateurs._audit.outputs.measurements import Measurements, loss
from secateurs._errors import SecateursError
from secateurs._report.figures import BetweenGroupIndex, GroupFigures, GroupRates, SubgroupFigures

MOST_GROUPS = 1000
_WANTED_EACH, _MOST_HELD_OUT = 1000, 20_000  # examples, of each group and in all

Subgroups = dict[str, np.ndarray]  # by column: each example's group, as text


def read_subgroups(given: Any) -> Subgroups:
    if given is None:
        return {}
    if isinstance(given, Mapping) or hasattr(given, "columns"):
        return {str(name): _as_groups(values) for name, values in given.items()}
    return {str(getattr(given, "name", None) or "group"): _as_groups(given)}


def _as_groups(values: Any) -> np.ndarray:
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple | range):
        raise SecateursError(
            "subgroups must hold one value for each example, or map names to such lists, "
            f"but got a {type(values).__name__}."
        )

    def text(value: Any) -> str:
        value = value.tolist() if hasattr(value, "tolist") else value
        return ", ".join(map(text, value)) if isinstance(value, list | tuple) else str(value)

    groups = np.array([text(value) for value in values])
    if (count := len(np.unique(groups))) > MOST_GROUPS:
        raise SecateursError(
            f"subgroups has {count:,} different values, and at most {MOST_GROUPS:,} are compared. "
            "Put a quantity such as age into bands first."
        )
    return groups


def require_one_each(subgroups: Subgroups, examples: int) -> None:
    for name, groups in subgroups.items():
        if len(groups) != examples:
            raise SecateursError(
                f"subgroups must hold one value for each example, but '{name}' has "
                f"{len(groups):,} values and the data has {examples:,} examples."
            )


def examples_for_groups(subgroups: Subgroups) -> int:
    """How large a random sample must be to judge even the smallest group."""
    shares = (
        np.unique(x, return_counts=True)[1].min() / len(x) for x in subgroups.values() if len(x)
    )
    return int(min(_WANTED_EACH / min(shares, default=np.inf), _MOST_HELD_OUT))


def subgroup_figures(
    measurements: Measurements, subgroups: Subgroups, name: str, on_a_part: bool
) -> tuple[SubgroupFigures, ...]:
    """Compare the two models by the metric `name` on each group of each column."""
    seen = int(measurements.index.max()) + 1
    require_one_each(
        {x: own[:seen] for x, own in subgroups.items()} if on_a_part else subgroups, seen
    )
    counted = measurements.original[measurements.metric(name).weight] > 0

    def missing(groups: np.ndarray) -> list[GroupFigures]:
        names = np.setdiff1d(groups, groups[measurements.index]) if on_a_part else ()
        return [GroupFigures(str(each), 0) for each in names]

    return tuple(
        SubgroupFigures(
            column,
            name,
            (
                *_group_figures(measurements, groups[measurements.index], counted, name),
                *missing(groups),
            ),
            _inequality(measurements, groups[measurements.index], counted),
        )
        for column, groups in subgroups.items()
    )


def _group_figures(
    measurements: Measurements, groups: np.ndarray, counted: np.ndarray, metric: str
) -> tuple[GroupFigures, ...]:
    sides = measurements.original, measurements.candidate
    harm = loss(measurements.candidate) - loss(measurements.original)
    rows, tests = [], []
    for group in np.unique(groups[counted]):
        members = np.flatnonzero(counted & (groups == group))
        old, new = ({name: column[members] for name, column in side.items()} for side in sides)
        paired = measurements.metric(metric).compare(old, new).within_range(metric)
        tests.append(harm_p_value((harm[members] > 0).sum(), (harm[members] < 0).sum()))
        rates = (
            _rates(measurements, old, paired.original),
            _rates(measurements, new, paired.candidate),
        )
        rows.append(GroupFigures(str(group), len(members), *rates, paired.drop, paired.interval))
    if not measurements.task.labelled:
        return tuple(rows)
    return tuple(
        replace(row, p_value=p_value, harmed=p_value <= LEVEL and (row.drop or 0) > 0)
        for row, p_value in zip(rows, holm(np.array(tests)), strict=True)
    )


def _inequality(
    measurements: Measurements, groups: np.ndarray, counted: np.ndarray
) -> BetweenGroupIndex | None:
    if not (measurements.task.labelled and "answer" in measurements.original):
        return None

    def index(side: Columns) -> float:
        benefits = side["answer"] - side["label"] + 1 if measurements.is_binary else side["right"]
        return between_group_index(benefits[counted], groups[counted])

    return BetweenGroupIndex(index(measurements.original), index(measurements.candidate))


def _rates(measurements: Measurements, side: Columns, metric: float) -> GroupRates:
    if not (measurements.task.labelled and measurements.task.has_classes):
        return GroupRates(metric)
    accuracy = side["right"].sum() / side["count"].sum()

    def error_rate(label: int) -> float | None:
        if measurements.is_binary and (members := side["label"] == label).any():
            return 1 - side["right"][members].mean()
        return None

    return GroupRates(metric, accuracy, 1 - accuracy, error_rate(0), error_rate(1))
