"""The comparison again, for each group of examples that the user names."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from secateurs._errors import SecateursError
from secateurs._evaluate.measurements import Measurements, loss
from secateurs._evaluate.metrics.fairness import between_group_index
from secateurs._evaluate.metrics.named import Columns, Metric
from secateurs._evaluate.metrics.significance import LEVEL, harm_p_value, holm

MOST_GROUPS = 1000

Subgroups = dict[str, np.ndarray]  # by attribute: each example's group, as text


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


def subgroup_figures(
    evidence: Measurements, subgroups: Subgroups, name: str, metric: Metric
) -> list[dict[str, Any]]:
    require_one_each(subgroups, int(evidence.index.max()) + 1)
    return [
        {"name": attribute, "metric_name": name}
        | _attribute(evidence, groups[evidence.index], metric)
        for attribute, groups in subgroups.items()
    ]


def _attribute(evidence: Measurements, groups: np.ndarray, metric: Metric) -> dict[str, Any]:
    sides = {"original": evidence.original, "candidate": evidence.candidate}
    counted = evidence.original[metric.weight] > 0
    harm = loss(evidence.candidate) - loss(evidence.original)
    rows, tests = [], []
    for group in np.unique(groups[counted]):
        members = np.flatnonzero(counted & (groups == group))
        old, new = ({name: column[members] for name, column in s.items()} for s in sides.values())
        paired = metric.compare(old, new)
        tests.append(harm_p_value((harm[members] > 0).sum(), (harm[members] < 0).sum()))
        rows.append(
            {
                "group": str(group),
                "examples": len(members),
                "original": {"metric": paired.original} | _rates(evidence, old),
                "candidate": {"metric": paired.candidate} | _rates(evidence, new),
                "drop": paired.drop,
                "drop_interval": paired.interval,
            }
        )
    if evidence.task.labelled:
        for row, p_value in zip(rows, holm(np.array(tests)), strict=True):
            row |= {"p_value": p_value, "harmed": p_value <= LEVEL and row["drop"] > 0}  # type: ignore[operator]
    if not (evidence.task.labelled and "answer" in evidence.original):
        return {"groups": rows}

    def benefits(side: Columns) -> np.ndarray:
        return side["answer"] - side["label"] + 1 if evidence.is_binary else side["right"]

    index = {
        n: between_group_index(benefits(s)[counted], groups[counted]) for n, s in sides.items()
    }
    return {"groups": rows, "between_group_index": index}


def _rates(evidence: Measurements, side: Columns) -> dict[str, float]:
    if not (evidence.task.labelled and evidence.task.has_classes):
        return {}
    accuracy = side["right"].sum() / side["count"].sum()
    rates = {"accuracy": accuracy, "error_rate": 1 - accuracy}
    if evidence.is_binary:
        for label, name in enumerate(("false_positive_rate", "false_negative_rate")):
            if (members := side["label"] == label).any():
                rates[name] = 1 - side["right"][members].mean()
    return rates
