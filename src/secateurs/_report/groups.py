"""Tables of a model's channel groups, for `inspect`."""

from collections.abc import Sequence

from secateurs._graph.rules.groups import Group
from secateurs._report.tables import count, table


def groups_table(groups: Sequence[Group], savings: Sequence[tuple[float, float]]) -> str:
    """Tabulate the groups that can be cut. `savings` has the MACs and parameters of one unit."""
    rows = [
        (
            group.name,
            _width(group),
            count(macs * group.width),
            count(params * group.width),
            _layers(group),
        )
        for group, (macs, params) in zip(groups, savings, strict=True)
    ]
    return table(("Can be cut", "Width", "MACs", "Parameters", "Layers"), rows, numeric=(1, 2, 3))


def pinned_table(groups: Sequence[Group]) -> str:
    rows = [(g.name, str(g.channels), g.pin.reason, g.pin.source) for g in groups if g.pin]
    return table(("Pinned", "Width", "Because", "At"), rows, numeric=(1,))


def _width(group: Group) -> str:
    if group.channels == group.width:
        return str(group.width)
    return f"{group.channels} ({group.width} x {group.channels // group.width})"


def _layers(group: Group) -> str:
    return " -> ".join(", ".join(names) for names in (group.makers, group.readers) if names)
