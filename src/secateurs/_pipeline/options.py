"""The allocator's problem, put together from the structure, the scores and the costs."""

import math
from dataclasses import dataclass, replace

import numpy as np

from secateurs._allocate.polynomial import Cost
from secateurs._allocate.widths import LossCurve
from secateurs._calibrate.statistics import Statistics
from secateurs._costs import counts
from secateurs._costs.latency import Latency
from secateurs._costs.steps import LEAST_STEP, in_units, width_choices
from secateurs._graph.analysis import DENSE, Analysis
from secateurs._graph.branches import Branch
from secateurs._graph.rules.groups import Group
from secateurs._graph.trace.contractions import Convolution
from secateurs._graph.trace.nodes import Value
from secateurs._methods.channels.obs import UnitRanking, rank_units, removal_loss
from secateurs._papers.schedules.cost_targets import losses_by_width
from secateurs._pipeline.factoring import DENSITY_STEPS, density_menu
from secateurs._repair.refit import refittable


@dataclass(frozen=True)
class Losses:
    """What the data says of the options, whatever they cost."""

    curves: list[UnitRanking | None]  # by group
    removals: list[float]  # by branch
    densities: list[LossCurve]  # by factorable layer


@dataclass(frozen=True)
class Options:
    """One menu for each set of linked groups, then for each branch, then for each density."""

    analysis: Analysis
    links: list[list[int]]
    losses: Losses
    menus: list[LossCurve]
    spread: np.ndarray  # from the menus' widths to `Analysis.sizes`
    costs: dict[str, Cost]  # of the menus' widths
    steps: dict[int, int]  # by menu: what kernels are quick at, where no timing says more

    @property
    def orders(self) -> list[np.ndarray]:
        pairs = zip(self.losses.curves, self.analysis.coupling.widths, strict=True)
        return [curve.order if curve else np.arange(width) for curve, width in pairs]

    def menus_keeping(self, last_layers: set[str]) -> list[LossCurve]:
        """The menus, without the option of removing the branches that end in these layers."""
        menus = list(self.menus)
        for number, branch in enumerate(self.analysis.branches, len(self.links)):
            if branch.last_layer in last_layers:
                menus[number] = menus[number].fixed_at(-1)
        return menus


def estimate_losses(analysis: Analysis, statistics: Statistics, prunes: bool) -> Losses:
    layers = statistics.layers if prunes else {}
    return Losses(
        rank_units(analysis, layers, refittable(analysis)),
        [removal_loss(analysis, layers, branch) for branch in analysis.branches],
        [density_menu(analysis, statistics, key) for key in analysis.factorable],
    )


def scored_curves(
    analysis: Analysis, by_label: np.ndarray, curves: list[UnitRanking | None]
) -> list[UnitRanking | None]:
    """In place of these curves. Scores go by label, which outlasts a change of the groups."""
    coupling, scores = analysis.coupling, np.zeros(analysis.coupling.widths.sum() + 1)
    np.maximum.at(scores, coupling.unit_of, by_label)
    groups = np.split(scores[:-1], coupling.starts[1:])
    return [
        curve and UnitRanking(np.argsort(-each, kind="stable"), losses_by_width(each))
        for curve, each in zip(curves, groups, strict=False)
    ]


def list_options(
    analysis: Analysis, links: list[list[int]], losses: Losses, latency: Latency | None
) -> Options:
    coupling = analysis.coupling
    others = [1] * len(losses.removals) + [DENSE // DENSITY_STEPS] * len(losses.densities)
    spread = np.zeros((len(analysis.sizes), len(links) + len(others)), np.int64)
    spread[len(coupling.groups) :, len(links) :] = np.diag(others)
    menus, charged, preferred = [], {}, {}
    step, convolved = latency.table.step if latency else None, _convolved_groups(analysis)
    for number, link in enumerate(links):
        steps = math.gcd(*coupling.widths[link])
        spread[link, number] = coupling.widths[link] // steps
        leader = replace(coupling.groups[link[0]], width=steps)
        widths = width_choices(leader, step)
        if latency and link[0] in convolved:
            charged[number] = _charged(latency, leader)
        elif link[0] in convolved:
            preferred[number] = in_units(leader, LEAST_STEP)
        menus.append(_menu(widths, [losses.curves[group] for group in link], spread[link, number]))
    for branch, loss in zip(analysis.branches, losses.removals, strict=True):
        own = _inner_groups(analysis, branch)
        inner = [number for number, link in enumerate(links) if own.issuperset(link)]
        ranked = {analysis.density_of[node] for node in branch.nodes & analysis.density_of.keys()}
        inner += [place - len(coupling.groups) + len(links) for place in sorted(ranked)]
        menu = LossCurve(np.array([0, 1]), np.array([loss, 0]), tuple(inner))
        menus.append(menu if math.isfinite(loss) else menu.fixed_at(-1))
    for key, menu in zip(analysis.factorable, losses.densities, strict=True):
        if latency:
            menu, charged[len(menus)] = _where_faster(menu, latency.factoring_overhead(key))
        menus.append(menu)

    costs = {
        "macs": counts.macs(analysis),
        "params": counts.parameters(analysis),
        "weight_bytes": counts.weight_bytes(analysis),
    }
    costs = {name: cost.in_terms_of(spread, {}) for name, cost in costs.items()}
    if latency:
        costs["time"] = latency.cost(analysis).in_terms_of(spread, charged)
    return Options(analysis, links, losses, menus, spread, costs, preferred)


def _where_faster(menu: LossCurve, overhead: float) -> tuple[LossCurve, np.ndarray]:
    """The densities at which two layers beat the one, and what each density is charged."""
    charged = np.minimum(np.arange(DENSITY_STEPS + 1) + DENSITY_STEPS * overhead, DENSITY_STEPS)
    useful = (charged[menu.widths] < DENSITY_STEPS) | (menu.widths == DENSITY_STEPS)
    return LossCurve(menu.widths[useful], menu.losses[useful]), charged


def _charged(latency: Latency, group: Group) -> np.ndarray:
    """For each width, in units. The whole group costs what it was measured to."""
    channels = latency.table.charged(np.arange(group.width + 1) * group.channels / group.width)
    return np.minimum.accumulate(channels[::-1])[::-1] * group.width / channels[-1]


def _menu(widths: np.ndarray, curves: list[UnitRanking | None], units: np.ndarray) -> LossCurve:
    """A group of which nothing is known stays whole."""
    losses = [
        curve.losses[widths * each] for curve, each in zip(curves, units, strict=True) if curve
    ]
    if len(losses) < len(curves):
        return LossCurve(widths[-1:], np.zeros(1))
    return LossCurve(widths, np.sum(losses, axis=0))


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
