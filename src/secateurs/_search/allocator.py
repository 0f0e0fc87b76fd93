"""Predictions: from limits on the costs to the config that should lose least, and its edit."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from secateurs._allocate.polynomial import Cost
from secateurs._allocate.widths import Limits, LossCurve, choose_in_steps, losses_at
from secateurs._costs import counts
from secateurs._costs.budget import MACS, PARAMS, SIZE, TIME
from secateurs._costs.latency import LatencyModel
from secateurs._costs.terms import CostTerms
from secateurs._graph.analysis import Analysis
from secateurs._methods.baseline import Baseline
from secateurs._methods.edit import Edit
from secateurs._methods.protocol import Config, Decision, EditRejected, Method
from secateurs._methods.registry import applicable

Shares = Mapping[str, float]  # of the uncut model's costs, by the cost's name
_USUAL_ERROR = 2.0  # a measured divergence over the one that the statistics predict


@dataclass(frozen=True)
class Request:
    """What to allocate for."""

    base: Config  # the options of the measured decisions
    limits: Shares
    latency: LatencyModel | None  # if time is to be saved
    # By the method's name, a factor on its predicted losses. Infinity leaves the method out.
    corrections: Mapping[str, float] = field(default_factory=dict)
    at_most: Config = field(default_factory=dict)  # the largest options that may be chosen

    @property
    def left_out(self) -> frozenset[str]:
        return frozenset(name for name, factor in self.corrections.items() if math.isinf(factor))


@dataclass(frozen=True)
class Allocation:
    config: Config
    losses: Mapping[str, float] = field(default_factory=dict)  # by method, before any correction
    shares: Shares = field(default_factory=lambda: {TIME: 1.0, SIZE: 1.0})
    fits: bool = True
    is_smallest: bool = False  # No other config would lower a measured cost any further.


@dataclass(frozen=True)
class Proposal:
    allocation: Allocation
    edit: Edit


@dataclass(frozen=True)
class Problem:
    """The decisions as the solver sees them: one loss curve each, and costs that depend on all."""

    decisions: list[Decision]
    names: list[str]  # of each decision's method
    curves: list[LossCurve]
    costs: dict[str, Cost]
    whole: np.ndarray

    def limits(self, shares: Shares) -> Limits:
        pairs = [(self.costs[name], share) for name, share in shares.items() if share < 1]
        return [(cost, share * cost(self.whole) * (1 - 1e-12)) for cost, share in pairs]


class Allocator:
    """Holds every method's decisions, and narrows them whenever a method rejects an edit."""

    def __init__(self, methods: Sequence[Method], baseline: Baseline, is_thorough: bool) -> None:
        """`is_thorough` says that the user has asked for the slow methods by name."""
        self.methods, self.analysis = methods, baseline.analysis
        self.cutting_methods = [*{each.name: None for each in methods if each.cuts}]
        # These need the layers' statistics and a repair, which take most of a search's time.
        self.slow_methods = frozenset(x.name for x in methods if x.cuts and not x.adapts)
        self._examples, self._progress = baseline.calibration.count, baseline.progress
        self.is_thorough = is_thorough or not baseline.calibration.is_large(baseline.analysis)
        self._decisions: dict[Method, list[Decision]] = {}
        self._locked: set[str] = set()
        self._problems: dict[tuple[LatencyModel | None, frozenset[str]], Problem] = {}

    @property
    def measured_decisions(self) -> list[Decision]:
        return [x for each in self.methods if not each.cuts for x in self.decisions_of(each)]

    @property
    def first_corrections(self) -> dict[str, float]:
        """The factors on each method's losses, before any cut has been measured."""
        return {n: _USUAL_ERROR if n in self.slow_methods else 1 for n in self.cutting_methods}

    @property
    def has_quick_methods(self) -> bool:
        return len(self.cutting_methods) > len(self.slow_methods)

    def corrections(self, left_out: frozenset[str]) -> dict[str, float]:
        return self.first_corrections | dict.fromkeys(left_out, math.inf)

    @property
    def notes(self) -> list[str]:
        return [note for each in self.methods for note in each.notes]

    def uncut(self, config: Config) -> Proposal:
        return Proposal(Allocation(config), self._edit(config))

    def propose(self, request: Request) -> Proposal:
        """Allocate until every method has accepted its part of the edit."""
        while True:
            allocation = self.allocate(request)
            try:
                edit = self._edit(allocation.config)
            except EditRejected as rejection:
                self._locked.update(rejection.keys)
                if rejection.analysis:
                    self._start_over(rejection.analysis)
            else:
                self.analysis = edit.analysis
                return Proposal(allocation, edit)

    def allocate(self, request: Request) -> Allocation:
        fits = all(share >= 1 for share in request.limits.values())
        if fits or not (problem := self.problem(request.latency, request.left_out)).decisions:
            return Allocation(request.base, fits=fits, is_smallest=not fits)
        curves, limits = self._corrected(problem, request), problem.limits(request.limits)
        steps = {n: each.step for n, each in enumerate(problem.decisions) if each.step > 1}
        picked, least = choose_in_steps(curves, limits, steps), [x.widths[0] for x in curves]
        measured = {name: problem.costs[name] for name in (TIME, SIZE) if name in problem.costs}
        losses = [
            *zip(problem.names, losses_at(problem.curves, picked) / self._examples, strict=True)
        ]
        options = zip(problem.decisions, picked.tolist(), strict=True)
        return Allocation(
            {**request.base, **{decision.key: option for decision, option in options}},
            {name: sum(x for n, x in losses if n == name) for name in self.cutting_methods},
            {name: cost(picked) / cost(problem.whole) for name, cost in measured.items()},
            fits=all(cost(picked) <= limit for cost, limit in limits),
            is_smallest=any(
                request.limits.get(name, 1) < 1 and cost(picked) <= cost(np.array(least))
                for name, cost in measured.items()
            ),
        )

    def problem(
        self, latency: LatencyModel | None, left_out: frozenset[str] = frozenset()
    ) -> Problem:
        """The methods that are left out are not asked for their decisions."""
        if (key := (latency, left_out)) not in self._problems:
            used = [each for each in self.methods if each.cuts and each.name not in left_out]
            if not (owned := [(m, each) for m in used for each in self.decisions_of(m)]):
                return Problem([], [], [], {}, np.zeros(0, np.int64))
            decisions = [method.for_target(each, latency) for method, each in owned]
            effects = [each.effect for each in decisions if each.effect]
            terms = CostTerms(self.analysis, effects)
            costs = {MACS: counts.macs, PARAMS: counts.parameters, SIZE: counts.weight_bytes}
            found = {name: cost(terms) for name, cost in costs.items()}
            if latency:
                charged = {n: d.charged for n, d in enumerate(decisions) if d.charged is not None}
                found[TIME] = latency.cost(terms).with_charges(charged)
            inner = [tuple(n for n, x in enumerate(effects) if e.encloses(x)) for e in effects]
            curves = [
                LossCurve(d.options, d.losses, n) for d, n in zip(decisions, inner, strict=True)
            ]
            names = [method.name for method, _ in owned]
            self._problems[key] = Problem(decisions, names, curves, found, terms.whole)
        return self._problems[key]

    def _corrected(self, problem: Problem, request: Request) -> list[LossCurve]:
        curves = []
        for decision, name, curve in zip(
            problem.decisions, problem.names, problem.curves, strict=True
        ):
            losses = curve.losses * request.corrections.get(name, 1)
            allowed = replace(curve, losses=losses).up_to(
                request.at_most.get(decision.key, math.inf)
            )
            curves.append(curve.fixed_at(-1) if decision.key in self._locked else allowed)
        return curves

    def _edit(self, config: Config) -> Edit:
        edit = Edit.nothing(self.analysis)
        for method in self.methods:
            decisions = self._decisions.get(method, [])
            if any(each.is_changed(config) for each in decisions):
                edit = method.edit(edit, decisions, config)
        return edit

    def _start_over(self, analysis: Analysis) -> None:
        applicable([type(each) for each in self.methods], analysis)
        self.analysis, self._problems = analysis, {}
        self._decisions = {each: own for each, own in self._decisions.items() if not each.cuts}

    def decisions_of(self, method: Method) -> list[Decision]:
        """List them on first use, since ranking units is slow and only a cut needs it."""
        if method not in self._decisions:
            self._progress.say(f"Predicting the losses of {method.subject}")
            self._decisions[method] = method.decisions(self.analysis)
        return self._decisions[method]
