"""Analysing a model into groups of channels, and verifying a choice of channels to keep."""

import bisect
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from torch import Tensor, nn

from secateurs._data.calls import Call
from secateurs._data.models import named_tensors, throwaway
from secateurs._errors import SecateursError, summarise
from secateurs._graph.branches import Branch, find_branches
from secateurs._graph.protection import Protect, protected_names
from secateurs._graph.rules.experts import idle_experts, with_idle_weights
from secateurs._graph.rules.flow import Flow, follow_labels
from secateurs._graph.rules.groups import Constraint, Coupling, couple
from secateurs._graph.rules.labels import Labels, Pin
from secateurs._graph.surgery.apply import apply_cut, plain
from secateurs._graph.surgery.configs import SizeField
from secateurs._graph.surgery.placeholders import REMOVED
from secateurs._graph.surgery.plan import Cut, Placeholders
from secateurs._graph.trace.mixtures import Mixture, find_mixtures
from secateurs._graph.trace.nodes import Node, Trace
from secateurs._graph.trace.record import record
from secateurs._graph.trace.sites import Site, find_layers
from secateurs._graph.verify.bindings import Binding, edits, find_bindings, norm_bindings
from secateurs._graph.verify.check import CheckResult, Mismatch, check
from secateurs._graph.verify.constraints import narrowest_pin, ties
from secateurs._graph.verify.copies import require_faithful_copy
from secateurs._graph.verify.experts import equals_masked
from secateurs._graph.verify.generation import with_padding
from secateurs._graph.verify.smoke_test import smoke_test_failure

_NEEDS_ALL_EXPERTS = Pin("without some experts the model fails, or its outputs change their form")


@dataclass(frozen=True, eq=False)
class Analysis:
    """All that one recorded call shows about how a model can be cut."""

    model: nn.Module  # our own copy of the user's
    plain_model: nn.Module  # the form that is recorded
    example: Call  # as the user gave it
    call: Call  # as it was recorded
    protected: set[str]
    flow: Flow
    layers: dict[str, list[Site]]
    bindings: tuple[Binding, ...] = ()
    pins: tuple[Constraint, ...] = ()
    ties: tuple[tuple[Node, list[Constraint]], ...] = ()  # the first of each list applies
    size_fields: tuple[SizeField, ...] = ()  # the fields of a Hugging Face config that set sizes
    uniform: bool = False
    mixtures: tuple[Mixture, ...] = ()
    idle: dict[str, str] = field(default_factory=dict)  # experts that did not run, and one that did

    @property
    def trace(self) -> Trace:
        return self.flow.trace

    @property
    def experts(self) -> tuple[tuple[Mixture, Labels], ...]:
        return self.flow.experts

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return named_tensors(self.plain_model)

    @cached_property
    def coupling(self) -> Coupling:
        return couple(self.flow, self.layers, self._constraints)

    @property
    def _constraints(self) -> list[Constraint]:
        return [*(options[0] for _, options in self.ties if options), *self.pins]

    @cached_property
    def _unaligned(self) -> Coupling:
        return couple(self.flow, self.layers, self._constraints, align=False)

    def channels_in(self, group: int) -> np.ndarray:
        """Number a group's channels, by label, without the runs that a kernel's alignment adds."""
        inside = self.coupling.group_of_label == group
        groups = np.unique(self._unaligned.group_of_label[inside])
        coupling = self._unaligned if len(groups) == 1 and groups[0] >= 0 else self.coupling
        channels = np.full(len(inside), -1)
        channels[inside] = np.unique(coupling.unit_of[inside], return_inverse=True)[1]
        return channels

    @cached_property
    def routed(self) -> set[str]:
        """Return the keys of the layers that run after a router, in its block."""
        return {
            key
            for key, sites in self.layers.items()
            if any(each.follows_router(site.node) for each in self.mixtures for site in sites)
        }

    @cached_property
    def branches(self) -> list[Branch]:
        if self.uniform:
            return []
        found = find_branches(self.plain_model, self.trace, self.layers, self.protected)
        return [branch for branch in found if branch.last_layer not in self.routed]

    def pinning(self, groups: Iterable[int], pin: Pin) -> "Analysis":
        """Return an analysis in which these groups stay whole, for the given reason."""
        labels = np.flatnonzero(np.isin(self.coupling.group_of_label, list(groups)))
        return replace(self, pins=(*self.pins, (labels, pin)))

    def cut(self, kept: np.ndarray, placeholders: Placeholders | None = None) -> Cut:
        """Return the edits that leave only the labels that are true in `kept`."""
        indices = {}
        for value, name in self.trace.weights.items():
            if axes := self.flow.kept_indices(value, kept):
                indices[name] = {dim: each.tolist() for dim, each in axes.items()}
        integers = edits(self.bindings, kept)
        for path, sibling in self.idle.items():
            own = [address for address in integers if address.startswith(f"{sibling}.")]
            integers |= {path + each.removeprefix(sibling): integers[each] for each in own}
        removed = {
            path: (REMOVED, 0)
            for mixture, labels in self.experts
            for path, stays in zip(mixture.members, kept[labels], strict=False)
            if not stays
        }
        return Cut(indices, integers, removed | (placeholders or {}))

    def unrepaired(self, kept: np.ndarray, placeholders: Placeholders | None = None) -> nn.Module:
        """Return the cut model without any check. Its uncut tensors are the original's."""
        small = throwaway(self.model)
        apply_cut(small, self.cut(kept, placeholders))
        return small


def analyse(
    model: nn.Module,
    example: Call,
    protect: Protect = None,
    given: nn.Module | None = None,
    prunes: bool = True,
) -> Analysis:
    """Find the model's groups, and cut all of them once to see what its code can follow.

    `model` is our own copy of `given`, to whose modules `protect` may refer. A job that `prunes`
    no channel needs no trial cut.
    """
    if given is not None:
        require_faithful_copy(given, example)
    plain_model, call = plain(model), with_padding(model, example)
    protected = protected_names(protect, model if given is None else given, plain_model)
    try:
        trace = record(plain_model, call)
    except Exception as error:
        raise SecateursError(
            f"The model runs, but not while it is recorded ({summarise(error)}). A forward pass "
            "that needs gradients cannot be recorded: choose a part of it with forward=."
        ) from error
    layers = find_layers(trace)
    mixtures = find_mixtures(trace, layers)
    idle = idle_experts(plain_model, trace, mixtures)
    trace, twins = with_idle_weights(trace, idle)
    flow = follow_labels(trace, dict(plain_model.named_parameters()), protected, twins)
    analysis = Analysis(model, plain_model, example, call, protected, flow, layers)
    bindings = norm_bindings(plain_model, flow)
    analysis = replace(analysis, bindings=bindings, mixtures=tuple(mixtures), idle=idle)
    while prunes and analysis.coupling.groups:
        kept = _trial(analysis.coupling)
        analysis, mismatches = _bind(analysis, kept)
        if not mismatches:
            break
        analysis = _constrain(analysis, kept, mismatches)
    return analysis


def verify(
    analysis: Analysis, kept: np.ndarray, calls: Sequence[Call] = ()
) -> tuple[Analysis, bool]:
    """Check a cut, and return an analysis and whether the cut is valid.

    If it is not, the returned analysis has other groups, and the cut must be chosen again.
    """
    calls = [*calls, *([analysis.example] if analysis.example is not analysis.call else [])]
    with_all_experts = kept.copy()
    for _, labels in analysis.experts:
        with_all_experts[labels] = True
    analysis, valid = _verify_channels(analysis, with_all_experts, calls)
    if not valid or (kept == with_all_experts).all():
        return analysis, valid
    narrowed, small = analysis.unrepaired(with_all_experts), analysis.unrepaired(kept)
    masks = [(mixture, kept[labels]) for mixture, labels in analysis.experts]
    runs = smoke_test_failure(narrowed, small, analysis.call, calls, None) is None
    if runs and equals_masked(plain(small), plain(narrowed), analysis.call, masks):
        return analysis, True
    groups = analysis.coupling.group_of_label[kept != with_all_experts]
    return analysis.pinning(groups, _NEEDS_ALL_EXPERTS), False


def _verify_channels(
    analysis: Analysis, kept: np.ndarray, calls: Sequence[Call]
) -> tuple[Analysis, bool]:
    """Verify a cut that removes no whole expert."""
    if kept.all():
        return analysis, True
    result = _check_thoroughly(analysis, kept)
    if result.mismatches:
        analysis, mismatches = _bind(analysis, kept)
        result = _check_thoroughly(analysis, kept)
        if mismatches := mismatches or result.mismatches[:1]:
            return _constrain(analysis, kept, mismatches), False

    def failure(kept: np.ndarray, expected: list[Tensor] | None) -> str | None:
        small = analysis.unrepaired(kept)
        return smoke_test_failure(analysis.model, small, analysis.call, calls, expected)

    if (reason := failure(kept, result.outputs)) is None:
        return analysis, True
    group_of = analysis.coupling.group_of_label
    cut_groups = np.unique(group_of[~kept])

    def fails_up_to(group: int) -> bool:
        partly = kept | (group_of > group)
        return failure(partly, _check_thoroughly(analysis, partly).outputs) is not None

    failing = cut_groups[bisect.bisect_left(cut_groups[:-1], True, key=fails_up_to)]
    return analysis.pinning([failing], Pin(reason)), False


def _trial(coupling: Coupling) -> np.ndarray:
    """Choose a small cut that makes equal widths differ, to expose code that equates them."""
    seen: Counter[int] = Counter()
    widths = []
    for width in coupling.widths.tolist():
        widths.append(width - 1 - seen[width] % max(1, width // 2))
        seen[width] += 1
    random = np.random.default_rng(0)
    return coupling.keeping([random.permutation(width) for width in coupling.widths], widths)


def _check_thoroughly(analysis: Analysis, kept: np.ndarray) -> CheckResult:
    small = plain(analysis.unrepaired(kept))
    return check(small, analysis.call, analysis.flow, kept, analysis.tensors, thorough=True)


def _bind(analysis: Analysis, kept: np.ndarray) -> tuple[Analysis, list[Mismatch]]:
    """Find the integers that must follow a cut, and return the mismatches that remain."""
    sliced = throwaway(analysis.plain_model)
    apply_cut(sliced, Cut(kept=analysis.cut(kept).kept))

    def run_check(bindings: tuple[Binding, ...]) -> CheckResult:
        small = throwaway(sliced)
        apply_cut(small, Cut(integers=edits(bindings, kept)))
        return check(small, analysis.call, analysis.flow, kept, analysis.tensors, thorough=False)

    bindings, mismatches = find_bindings(
        analysis.plain_model, analysis.flow, kept, analysis.bindings, run_check
    )
    return replace(analysis, bindings=bindings), mismatches


def _constrain(analysis: Analysis, kept: np.ndarray, mismatches: list[Mismatch]) -> Analysis:
    """Try the next way to tie channels at each mismatch, and pin them when none is left."""
    options, pins = dict(analysis.ties), list(analysis.pins)
    context = analysis.flow, analysis.coupling, kept, analysis.bindings
    for mismatch in mismatches:
        had_tie = bool(options.get(mismatch.node))
        options[mismatch.node] = (
            options[mismatch.node][1:] if mismatch.node in options else ties(mismatch, *context)
        )
        # Pin only when no tie applies, or the pin would spread to the tied channels.
        if not options[mismatch.node] and not had_tie:
            pins += narrowest_pin(mismatch, *context)
    return replace(analysis, ties=tuple(options.items()), pins=tuple(pins))
