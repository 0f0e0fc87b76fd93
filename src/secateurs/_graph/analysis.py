"""From a model and one call to its groups, and from a choice of units to a checked model."""

import bisect
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import Tensor, nn

from secateurs._data.calls import Call
from secateurs._data.models import named_tensors, throwaway
from secateurs._errors import SecateursError, summarise
from secateurs._graph.branches import Branch, find_branches
from secateurs._graph.protection import Protect, protected_names
from secateurs._graph.rules.flow import Flow, follow_labels
from secateurs._graph.rules.groups import Constraint, Coupling, couple
from secateurs._graph.rules.labels import Pin
from secateurs._graph.surgery.apply import apply_cut, plain
from secateurs._graph.surgery.configs import Knob
from secateurs._graph.surgery.plan import Cut, Placeholders
from secateurs._graph.trace.nodes import Node, Trace, Value
from secateurs._graph.trace.record import record
from secateurs._graph.trace.sites import Site, find_layers
from secateurs._graph.verify.bindings import Binding, edits, find_bindings, norm_bindings
from secateurs._graph.verify.check import Fault, Verdict, check
from secateurs._graph.verify.constraints import narrowest_pin, ties
from secateurs._graph.verify.copies import require_faithful_copy
from secateurs._graph.verify.generation import with_padding
from secateurs._graph.verify.smoke_test import smoke_test_failure

# The density of a layer that is not factored. It is large, so that any rank's is a whole number.
DENSE = 2**40


@dataclass(frozen=True, eq=False)
class Analysis:
    model: nn.Module  # our own copy of the user's
    plain_model: nn.Module  # the form that is recorded
    example: Call  # as the user gave it
    call: Call  # as it was recorded
    protected: set[str]
    flow: Flow
    layers: dict[str, list[Site]]
    bindings: tuple[Binding, ...] = ()
    pins: tuple[Constraint, ...] = ()
    ties: tuple[tuple[Node, list[Constraint]], ...] = ()  # the first of each list is in force
    knobs: tuple[Knob, ...] = ()
    uniform: bool = False
    factorable: tuple[str, ...] = ()  # the keys of the layers whose rank may be lowered

    @property
    def trace(self) -> Trace:
        return self.flow.trace

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return named_tensors(self.plain_model)

    @cached_property
    def coupling(self) -> Coupling:
        in_force = [options[0] for _, options in self.ties if options]
        return couple(self.flow, self.layers, [*in_force, *self.pins])

    @cached_property
    def branches(self) -> list[Branch]:
        if self.uniform:
            return []
        return find_branches(self.plain_model, self.trace, self.layers, self.protected)

    @cached_property
    def branch_of(self) -> dict[Node, int]:
        return {node: n for n, branch in enumerate(self.branches) for node in branch.nodes}

    @property
    def sizes(self) -> np.ndarray:
        """Of the uncut model: each group's width, 1 for each branch, then each density."""
        others = [1] * len(self.branches) + [DENSE] * len(self.factorable)
        return np.append(self.coupling.widths, np.array(others, np.int64))

    @cached_property
    def density_of(self) -> dict[Node | Value, int]:
        """Where in `sizes` it stands, for the nodes and the weight of a factorable layer."""
        first = len(self.sizes) - len(self.factorable)
        weights = {name: value for value, name in self.trace.weights.items()}
        places: dict[Node | Value, int] = {}
        for place, key in enumerate(self.factorable, first):
            places[weights[key]] = place
            places.update({site.node: place for site in self.layers[key]})
        return places

    def pinning(self, groups: Iterable[int], pin: Pin) -> "Analysis":
        labels = np.flatnonzero(np.isin(self.coupling.group_of_label, list(groups)))
        return replace(self, pins=(*self.pins, Constraint(pins=[(labels, pin)])))

    def cut(self, kept: np.ndarray, placeholders: Placeholders | None = None) -> Cut:
        indices = {}
        for value, name in self.trace.weights.items():
            masks = {dim: kept[a] for dim, a in enumerate(self.flow.axes[value]) if a is not None}
            if axes := {d: np.flatnonzero(m).tolist() for d, m in masks.items() if not m.all()}:
                indices[name] = axes
        return Cut(indices, edits(self.bindings, kept), placeholders or {})

    def unrepaired(self, kept: np.ndarray, placeholders: Placeholders | None = None) -> nn.Module:
        """The cut model, unchecked, and sharing the uncut tensors with the original."""
        small = throwaway(self.model)
        apply_cut(small, self.cut(kept, placeholders))
        return small


def analyse(
    model: nn.Module, example: Call, protect: Protect = None, given: nn.Module | None = None
) -> Analysis:
    """Find the groups, and try a cut of all of them to see what the model's code can follow.

    `model` is our own copy of `given`, to whose modules `protect` may refer.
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
    flow = follow_labels(trace, dict(plain_model.named_parameters()), protected)
    analysis = Analysis(model, plain_model, example, call, protected, flow, find_layers(trace))
    analysis = replace(analysis, bindings=norm_bindings(plain_model, flow))
    while analysis.coupling.groups:
        kept = _trial(analysis.coupling)
        analysis, faults = _bind(analysis, kept)
        if not faults:
            break
        analysis = _concede(analysis, kept, faults)
    return analysis


def verify(
    analysis: Analysis, kept: np.ndarray, calls: Sequence[Call] = ()
) -> tuple[Analysis, bool]:
    """Whether a cut is sound. If not, the new analysis has other groups, which avoid the fault."""
    if kept.all():
        return analysis, True
    calls = [*calls, *([analysis.example] if analysis.example is not analysis.call else [])]
    verdict = _check(analysis, plain(analysis.unrepaired(kept)), kept, thorough=True)
    if verdict.faults:
        analysis, faults = _bind(analysis, kept)
        verdict = _check(analysis, plain(analysis.unrepaired(kept)), kept, thorough=True)
        if faults := faults or verdict.faults[:1]:
            return _concede(analysis, kept, faults), False

    def failure(kept: np.ndarray, expected: list[Tensor] | None = None) -> str | None:
        return smoke_test_failure(
            analysis.model, analysis.unrepaired(kept), analysis.call, calls, expected
        )

    if (reason := failure(kept, verdict.outputs)) is None:
        return analysis, True
    group_of = analysis.coupling.group_of_label
    cut_groups = np.unique(group_of[~kept])

    def fails_up_to(group: int) -> bool:
        partly = kept | (group_of > group)
        return bool(
            failure(
                partly, _check(analysis, plain(analysis.unrepaired(partly)), partly, True).outputs
            )
        )

    guilty = cut_groups[bisect.bisect_left(cut_groups[:-1], True, key=fails_up_to)]
    return analysis.pinning([guilty], Pin(reason)), False


def _trial(coupling: Coupling) -> np.ndarray:
    """A small cut in which groups of equal width differ, to show up code that equates them."""
    seen: Counter[int] = Counter()
    widths = []
    for width in coupling.widths.tolist():
        widths.append(width - 1 - seen[width] % max(1, width // 2))
        seen[width] += 1
    random = np.random.default_rng(0)
    return coupling.keeping([random.permutation(width) for width in coupling.widths], widths)


def _check(analysis: Analysis, small: nn.Module, kept: np.ndarray, thorough: bool) -> Verdict:
    return check(small, analysis.call, analysis.flow, kept, analysis.tensors, thorough)


def _bind(analysis: Analysis, kept: np.ndarray) -> tuple[Analysis, list[Fault]]:
    sliced = throwaway(analysis.plain_model)
    apply_cut(sliced, Cut(kept=analysis.cut(kept).kept))

    def try_out(bindings: tuple[Binding, ...]) -> Verdict:
        small = throwaway(sliced)
        apply_cut(small, Cut(integers=edits(bindings, kept)))
        return _check(analysis, small, kept, thorough=False)

    bindings, faults = find_bindings(
        analysis.plain_model, analysis.flow, kept, analysis.bindings, try_out
    )
    return replace(analysis, bindings=bindings), faults


def _concede(analysis: Analysis, kept: np.ndarray, faults: list[Fault]) -> Analysis:
    """Try each fault's next tie. When none is left, pin."""
    options, pins = dict(analysis.ties), list(analysis.pins)
    context = analysis.flow, analysis.coupling, kept, analysis.bindings
    for fault in faults:
        had_tie = bool(options.get(fault.node))
        options[fault.node] = (
            options[fault.node][1:] if fault.node in options else ties(fault, *context)
        )
        # Pin only under the plain coupling, or the pin would take in the tied channels too.
        if not options[fault.node] and not had_tie:
            pins.append(narrowest_pin(fault, *context))
    return replace(analysis, ties=tuple(options.items()), pins=tuple(pins))
