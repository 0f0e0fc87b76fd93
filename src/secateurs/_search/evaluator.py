"""Measurements: from a proposal to a candidate that is repaired, built, timed and scored."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import nn

from secateurs._audit.costs.timed import count_macs
from secateurs._audit.drop import Drop
from secateurs._costs.budget import MACS, PARAMS, SIZE, Budget
from secateurs._data.models import count_parameters
from secateurs._methods.baseline import Baseline
from secateurs._methods.edit import Edit
from secateurs._methods.repair import Repaired
from secateurs._progress import Progress
from secateurs._runtimes.protocol import Artifact, Quantization, QuantizationError
from secateurs._runtimes.timing import TimingPair
from secateurs._search.allocator import Allocation, Allocator, Proposal, Request
from secateurs._search.pace import Pace, Step
from secateurs._search.timings import Readings, Timer
from secateurs._search.validation import Validation

LEAST_SPEEDUP = 1.02


@dataclass(frozen=True)
class Hooks:
    """The steps that training and the published methods may add or replace."""

    repair: Callable[[Edit], Repaired]
    refine: Callable[[Repaired], Repaired] | None = None  # changes weights, but no shapes
    # Given the first proposal that fits, returns an allocator that replaces the search's own.
    reallocate: Callable[[Allocator, Request, Proposal], Allocator] | None = None


@dataclass(frozen=True, eq=False)
class Candidate:
    allocation: Allocation
    edit: Edit
    artifact: Artifact
    readings: Readings
    repaired: Repaired | None = None  # None if the module is the original's
    divergence: float = 0.0  # from the original, for each validation example
    drop: Drop | None = None  # if the budget is max_drop alone
    notes: tuple[str, ...] = ()

    @property
    def timing(self) -> TimingPair:
        return self.readings.timing

    def describe(self) -> str:
        quantization = self.artifact.quantization
        form = quantization.precision if quantization else "float"
        if quantization and quantization.float_layers:
            form += f" with {len(quantization.float_layers)} layers in float"
        return (
            f"{form} the {'cut ' * self.edit.is_cut}model ran {self.timing.speedup:.2f}x as fast, "
            f"with outputs that moved by {self.divergence**0.5:.1%}"
        )


def step_for(edit: Edit) -> Step:
    return Step.REPAIRED if edit.needs_repair else Step.ADAPTED if edit.is_cut else Step.QUANTIZED


@dataclass(frozen=True)
class Evaluator:
    baseline: Baseline
    budget: Budget
    timer: Timer
    validation: Validation
    hooks: Hooks
    pace: Pace
    progress: Progress
    # The float drafts of edits without a repair, which are already the finished files.
    _exports: dict[str, Artifact] = field(default_factory=dict)

    def evaluate(self, proposal: Proposal) -> Candidate:
        if not proposal.edit.methods:
            return self._evaluate(proposal)
        with self.pace.timing(step_for(proposal.edit)):
            return self._evaluate(proposal)

    def _evaluate(self, proposal: Proposal) -> Candidate:
        edit, artifact, repaired = proposal.edit, self.baseline.artifact, None
        notes: tuple[str, ...] = ()
        if edit.is_cut:
            repaired = self.hooks.repair(edit)
            self.progress.say("Building the cut model")
            artifact, notes = self._built(repaired.model, edit)
            edit = replace(repaired.edit, quantization=artifact.quantization)
        elif edit.quantization:
            self.progress.say(f"Quantizing to {edit.quantization.precision}")
            artifact = self.baseline.quantizer(edit.quantization)
        self.progress.say("Measuring the result" if edit.methods else "Timing the original")
        readings = self.timer.time(artifact, edit.key)
        candidate = Candidate(proposal.allocation, edit, artifact, readings, repaired, notes=notes)
        # Whether a drop is small enough can be told only after training.
        candidate = self.refined(candidate) if self.budget.wants_fastest else candidate
        return self._scored(candidate) if edit.methods else self._with_drop(candidate)

    def draft(self, edit: Edit) -> Artifact:
        """Build the edit without repair or careful rounding, which change neither time nor size."""
        original, model, artifact = self.baseline.artifact, edit.unrepaired(), None
        if SIZE not in self.budget.costs and self._is_large:
            artifact = original.quick_draft(model)
        if artifact is None:
            artifact = original.with_model(model)
            if not edit.needs_repair:
                self._exports[edit.key] = artifact
        if not (wanted := edit.quantization):
            return artifact
        # The finished file uses up whatever room is left, so a draft is made as small as can be.
        smallest = replace(wanted, most_bytes=wanted.most_bytes and 0)
        try:
            return self.baseline.runtime.quantizer(artifact, [artifact.call], {})(smallest)
        except QuantizationError:
            return artifact

    def refined(self, candidate: Candidate) -> Candidate:
        """Train the candidate, or fit its blocks, if asked. Its timing stands, as its shapes do."""
        if not (self.hooks.refine and candidate.repaired):
            return candidate
        if (repaired := self.hooks.refine(candidate.repaired)) is candidate.repaired:
            return candidate
        artifact = self.baseline.artifact.with_model(repaired.model)
        if candidate.edit.quantization:
            artifact = self._quantized(artifact, candidate.edit.quantization)
        return replace(candidate, artifact=artifact, repaired=repaired)

    def counts(self, model: nn.Module) -> dict[str, int]:
        macs = count_macs(model, self.baseline.analysis.call)
        return {MACS: macs, PARAMS: count_parameters(model)}

    @cached_property
    def original_counts(self) -> dict[str, int]:
        return self.counts(self.baseline.analysis.model)

    def counted_shares(self, model: nn.Module) -> dict[str, float]:
        """Return the model's share of each count that the budget limits."""
        found = self.counts(model) if self.budget.counted else {}
        return {n: found[n] / max(self.original_counts[n], 1) for n in self.budget.counted}

    def misses(self, candidate: Candidate) -> dict[str, float]:
        """Return the figure that was reached, for each cost that is over its budget."""
        timing = candidate.timing.candidate
        return self.budget.misses(
            speedup=timing.speedup,
            latency_ms=timing.latency_ms,
            size_mb=candidate.artifact.size / 1e6,
            **self.counted_shares(candidate.artifact.model),
        )

    def saves_anything(self, candidate: Candidate) -> bool:
        is_smaller = candidate.artifact.size < self.baseline.artifact.size
        return candidate.timing.speedup > LEAST_SPEEDUP or (
            is_smaller and SIZE in self.budget.costs
        )

    def _built(self, model: nn.Module, edit: Edit) -> tuple[Artifact, tuple[str, ...]]:
        """Leave the model in float, with a note, if quantizing it fails or makes it slower."""
        # A schedule trains the model before it is cut, so its drafts have other weights.
        is_untouched = not (edit.needs_repair or self.hooks.reallocate)
        artifact = self._exports.get(edit.key) if is_untouched else None
        artifact = artifact or self.baseline.artifact.with_model(model)
        self._exports.clear()
        if (quantization := edit.quantization) is None:
            return artifact, ()
        try:
            quantized = self._quantized(artifact, quantization, is_untouched)
        except QuantizationError as error:
            return artifact, (str(error),)
        # Only a small model's layers can become so small that quantizing them costs time.
        if SIZE in self.budget.costs or self._is_large:
            return quantized, ()
        if self.baseline.runtime.time(artifact, quantized).speedup >= 1:
            return quantized, ()
        return artifact, (
            f"Once cut, the model is slower in {quantization.precision} than in float.",
        )

    @property
    def _is_large(self) -> bool:
        return self.baseline.calibration.is_large(self.baseline.analysis)

    def _quantized(
        self, artifact: Artifact, quantization: Quantization, is_untouched: bool = False
    ) -> Artifact:
        self.progress.say(f"Quantizing to {quantization.precision}")
        return self.baseline.quantizer_for(artifact, is_untouched)(quantization)

    def _scored(self, candidate: Candidate) -> Candidate:
        found = self.validation.divergence(candidate.artifact) + candidate.edit.unseen_loss
        candidate = replace(candidate, divergence=math.inf if math.isnan(found) else found)
        self.progress.tell(f"In {candidate.describe()}, at {candidate.artifact.size / 1e6:.3g} MB")
        return self._with_drop(candidate)

    def _with_drop(self, candidate: Candidate) -> Candidate:
        if not self.budget.wants_fastest:
            return candidate
        drop = self.validation.drop(candidate.artifact)
        self.progress.tell(
            f"At {candidate.timing.speedup:.2f}x, the drop in {drop.name} is {drop.drop:.3g}"
        )
        return replace(candidate, drop=drop)
