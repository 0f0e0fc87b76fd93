"""The group whose drop decides `max_drop`."""

import math
from collections.abc import Iterable

from secateurs._report.figures import GroupFigures, SubgroupFigures

ENOUGH_TO_COUNT = 200  # examples of a group, below which its drop is mostly noise


def worst_group(columns: Iterable[SubgroupFigures] | None) -> tuple[str, float] | None:
    """Return the group with the largest drop, and that drop.

    A small group counts only with the low end of its interval, or noise would rule out every model.
    """

    def drop(group: GroupFigures) -> float | None:
        if group.examples >= ENOUGH_TO_COUNT:
            return group.drop
        return group.drop_interval[0] if group.drop_interval else None

    drops = {f"{x.name} {group.group}": drop(group) for x in columns or () for group in x.groups}
    known = [
        (name, each) for name, each in drops.items() if each is not None and not math.isnan(each)
    ]
    return max(known, key=lambda pair: pair[1], default=None)
