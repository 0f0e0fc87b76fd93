"""Removing channels, heads and other units: one decision for each group's width."""

import math
from dataclasses import dataclass, replace

import numpy as np

from secateurs._errors import worded
from secateurs._fit.repair.refit import refittable
from secateurs._graph.analysis import Analysis
from secateurs._graph.rules.groups import Group
from secateurs._graph.trace.contractions import Convolution
from secateurs._graph.verify.uniform import linked_groups, verify_linked
from secateurs._methods.channels.obs import UnitRanking, rank_units
from secateurs._methods.costs.latency import LatencyModel
from secateurs._methods.costs.steps import LEAST_STEP, in_units, width_choices
from secateurs._methods.costs.terms import Effect, groups_on
from secateurs._methods.edit import Edit
from secateurs._methods.protocol import Decision, EditRejected, Method
from secateurs._search.allocator import Config


@dataclass(frozen=True)
class _Linked:
    """Groups that keep the same share of their units. Only `uniform=True` links several."""

    units: dict[int, int]  # of each group, for each step of the option
    orders: dict[int, np.ndarray]
    first: Group  # with its width counted in steps
    is_convolved: bool


class Channels(Method):
    name, subject = "prune", "removing channels"

    @classmethod
    def obstacle(cls, analysis: Analysis) -> str | None:
        if analysis.coupling.groups:
            return None
        pinned = analysis.coupling.pinned
        lines = {f"\n  {g.name}: {g.pin.reason} ({g.pin.source})": None for g in pinned if g.pin}
        reasons = "".join([*lines][:5])
        cause = f"all its channels are pinned.{reasons}" if pinned else "no layer with weights ran."
        call = worded(python="secateurs.inspect(model, inputs)", command_line="`secateurs inspect`")
        return f"{cause}\n{call} lists the channels, and why each stays."

    def rankings(self, analysis: Analysis) -> list[UnitRanking | None]:
        """Rank each group's units. A group that no layer with weights reads gets None."""
        return rank_units(analysis, self.baseline.statistics.layers, refittable(analysis))

    def decisions(self, analysis: Analysis) -> list[Decision]:
        coupling, rankings, decisions = analysis.coupling, self.rankings(analysis), []
        sites = [
            site for site, *_ in analysis.layers.values() if isinstance(site.form, Convolution)
        ]
        convolved = groups_on(analysis, [site.output for site in sites])
        for link in linked_groups(analysis)[1]:
            whole = math.gcd(*coupling.widths[link])
            units = {group: int(coupling.widths[group]) // whole for group in link}
            known = {group: found for group in link if (found := rankings[group])}
            options = np.arange(1 if len(known) == len(link) else whole, whole + 1)
            losses = np.zeros(len(options)) + sum(
                each.losses[options * units[group]] for group, each in known.items()
            )
            first = replace(coupling.groups[link[0]], width=whole)
            orders = {group: each.order for group, each in known.items()}
            linked = _Linked(units, orders, first, link[0] in convolved)
            key = f"channels/{link[0]}/{first.name}"
            decisions.append(Decision(key, options, losses, Effect(whole, units), linked))
        return decisions

    def for_target(self, decision: Decision, latency: LatencyModel | None) -> Decision:
        linked: _Linked = decision.detail
        wanted = np.isin(
            decision.options, width_choices(linked.first, latency.table.step if latency else None)
        )
        decision = replace(
            decision, options=decision.options[wanted], losses=decision.losses[wanted]
        )
        if not linked.is_convolved:
            return decision
        if latency is None:
            return replace(decision, step=in_units(linked.first, LEAST_STEP))
        width = linked.first.width
        channels = latency.table.charged(np.arange(width + 1) * linked.first.channels / width)
        # No width is charged more than a wider one, and the whole group costs what was measured.
        charged = np.minimum.accumulate(channels[::-1])[::-1] * width / channels[-1]
        return replace(decision, charged=charged)

    def edit(self, edit: Edit, decisions: list[Decision], config: Config) -> Edit:
        widths = edit.analysis.coupling.widths.copy()
        orders = [np.arange(width) for width in widths]
        for decision in decisions:
            linked: _Linked = decision.detail
            for group, units in linked.units.items():
                widths[group] = units * config.get(decision.key, linked.first.width)
                orders[group] = linked.orders.get(group, orders[group])
        kept = edit.analysis.coupling.keeping(orders, widths)
        links = [[*each.detail.units] for each in decisions]
        analysis, is_sound = verify_linked(edit.analysis, kept, links, self.baseline.calls)
        if not is_sound:
            raise EditRejected(linked_groups(analysis)[0])
        return replace(edit, analysis=analysis, kept=kept, orders=orders)
