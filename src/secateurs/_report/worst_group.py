"""Holding each group of examples to `max_drop`."""

import math
from collections.abc import Iterable
from dataclasses import replace

from secateurs._report.figures import Figures, GroupFigures, SubgroupFigures
from secateurs._report.numbers import metric_format
from secateurs._report.sentences import listed

_ENOUGH_TO_COUNT = 200  # examples of a group, below which its drop is mostly noise


def worst_group(columns: Iterable[SubgroupFigures] | None) -> tuple[str, float] | None:
    """Return the group with the largest drop, and that drop."""
    drops = {f"{x.name} {group.group}": group.drop for x in columns or () for group in x.groups}
    known = [
        (name, each) for name, each in drops.items() if each is not None and not math.isnan(each)
    ]
    return max(known, key=lambda pair: pair[1], default=None)


def with_group_budget(figures: Figures, max_drop: float | None) -> Figures:
    """Call the budget met, and the verdict a pass, only if that was shown for every group."""
    if max_drop is None or not (worst := worst_group(figures.subgroups)):
        return figures
    note = f"The budget's drop also applies to each group. The worst is {worst[0]}."
    if undecided := _undecided_groups(figures.subgroups or (), max_drop):
        note += (
            f" The budget cannot be called met, since too few examples were held out of "
            f"{listed(undecided)}. Give more examples of those groups, or merge them with others."
        )
    figures = replace(figures, notes=(*figures.notes, note))
    if not undecided and worst[1] <= max_drop:
        return figures
    verdict = "undecided" if figures.verdict == "pass" else figures.verdict
    return replace(figures, verdict=verdict, budget_met=False)


def _undecided_groups(columns: Iterable[SubgroupFigures], max_drop: float) -> list[str]:
    """Name the groups with too few examples to show that their drop is within the limit."""

    def is_decided(group: GroupFigures, is_share: bool) -> bool:
        if group.drop_interval and group.drop_interval[1] <= max_drop:
            return True
        # By the rule of three, a drop as large as the limit could then go unseen.
        is_blind = is_share and 0 < group.examples * max_drop < 3
        return group.examples >= _ENOUGH_TO_COUNT and not is_blind

    return [
        f"{column.name} {group.group} ({group.examples:,})"
        for column in columns
        for group in column.groups
        if not is_decided(group, metric_format(column.metric_name).is_percent)
    ]
