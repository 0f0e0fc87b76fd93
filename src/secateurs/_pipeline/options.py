"""The allocator's problem, put together from the structure, the scores and the costs."""

import math
from dataclasses import dataclass, replace

import numpy as np

from secateurs._allocate.widths import Menu
from secateurs._costs import counts
from secateurs._costs.latency import Latency
from secateurs._costs.polynomial import Cost
from secateurs._costs.steps import width_choices
from secateurs._recover.refit import refittable
from secateurs._scores.statistics import Statistics
from secateurs._scores.surgeon import Curve, loss_curves, removal_loss
from secateurs._structure.analysis import Analysis
from secateurs._structure.branches import Branch
from secateurs._structure.contractions import Convolution
from secateurs._structure.groups import Group
from secateurs._structure.trace import Value


@dataclass(frozen=True)
class Options:
    """One menu for each set of linked groups, then one for each branch."""

    analysis: Analysis
    links: list[list[int]]
    orders: list[np.ndarray]  # by group
    menus: list[Menu]
    spread: np.ndarray  # from the menus' widths to the sizes of the groups and branches
    costs: dict[str, Cost]  # of the menus' widths

    def menus_keeping(self, last_layers: set[str]) -> list[Menu]:
        """The menus, without the option of removing the branches that end in these layers."""
        branches = zip(self.analysis.branches, self.menus[len(self.links) :], strict=True)
        return self.menus[: len(self.links)] + [
            menu.fixed_at(-1) if branch.last_layer in last_layers else menu
            for branch, menu in branches
        ]


def list_options(
    analysis: Analysis,
    links: list[list[int]],
    statistics: Statistics,
    latency: Latency | None,
) -> Options:
    coupling, branches = analysis.coupling, analysis.branches
    curves = loss_curves(analysis, statistics.layers, refittable(analysis))
    spread = np.zeros((len(analysis.sizes), len(links) + len(branches)), np.int64)
    spread[len(coupling.groups) :, len(links) :] = np.eye(len(branches))
    menus, charged = [], {}
    step, convolved = latency.table.step if latency else None, _convolved_groups(analysis)
    for number, link in enumerate(links):
        steps = math.gcd(*coupling.widths[link])
        spread[link, number] = coupling.widths[link] // steps
        leader = replace(coupling.groups[link[0]], width=steps)
        widths = width_choices(leader, step)
        if latency and link[0] in convolved:
            charged[number] = _charged(latency, leader)
        menus.append(_menu(widths, [curves[group] for group in link], spread[link, number]))
    for branch in branches:
        own = _inner_groups(analysis, branch)
        inner = tuple(number for number, link in enumerate(links) if own.issuperset(link))
        loss = removal_loss(analysis, statistics.layers, branch)
        menu = Menu(np.array([0, 1]), np.array([loss, 0]), inner)
        menus.append(menu if math.isfinite(loss) else menu.fixed_at(-1))

    costs = {
        "macs": counts.macs(analysis),
        "params": counts.parameters(analysis),
        "weight_bytes": counts.weight_bytes(analysis),
    }
    orders = [
        curve.order if curve else np.arange(n)
        for curve, n in zip(curves, coupling.widths, strict=True)
    ]
    costs = {name: cost.in_terms_of(spread, {}) for name, cost in costs.items()}
    if latency:
        costs["time"] = latency.cost(analysis).in_terms_of(spread, charged)
    return Options(analysis, links, orders, menus, spread, costs)


def _charged(latency: Latency, group: Group) -> np.ndarray:
    """For each width, in units. The whole group costs what it was measured to."""
    channels = latency.table.charged(np.arange(group.width + 1) * group.channels / group.width)
    return np.minimum.accumulate(channels[::-1])[::-1] * group.width / channels[-1]


def _menu(widths: np.ndarray, curves: list[Curve | None], units: np.ndarray) -> Menu:
    """A group of which nothing is known stays whole."""
    losses = [
        curve.losses[widths * each] for curve, each in zip(curves, units, strict=True) if curve
    ]
    if len(losses) < len(curves):
        return Menu(widths[-1:], np.zeros(1))
    return Menu(widths, np.sum(losses, axis=0))


def _inner_groups(analysis: Analysis, branch: Branch) -> set[int]:
    """Those that exist only inside the branch."""
    makers = analysis.trace.makers
    inside = [value for node in branch.nodes for value in node.outputs]
    border = [v for v in inside if not branch.nodes.issuperset(analysis.trace.users.get(v, ()))]
    border += [
        value
        for node in branch.nodes
        for value in node.inputs
        if value in makers and makers[value] not in branch.nodes
    ]

    return _groups_on(analysis, inside) - _groups_on(analysis, border)


def _convolved_groups(analysis: Analysis) -> set[int]:
    sites = (site for site, *_ in analysis.layers.values() if isinstance(site.form, Convolution))
    return _groups_on(analysis, [site.output for site in sites])


def _groups_on(analysis: Analysis, values: list[Value]) -> set[int]:
    labels = [np.empty(0, np.int64), *analysis.flow.labels_of(values)]
    return set(analysis.coupling.group_of_label[np.concatenate(labels)].tolist())
