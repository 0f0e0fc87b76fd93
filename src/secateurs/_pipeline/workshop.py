"""From a choice and a precision to a finished, measured candidate."""

from dataclasses import dataclass, field, replace
from functools import partial

from torch import nn

from secateurs._calibrate.statistics import Statistics
from secateurs._evaluate.figures import Compression, Figures, merged
from secateurs._graph.surgery.plan import Plan
from secateurs._pipeline.choices import Choice
from secateurs._pipeline.common import final_cut, operate
from secateurs._pipeline.criteria import repicked
from secateurs._pipeline.figures import cost_figures
from secateurs._pipeline.job import Job
from secateurs._pipeline.precision import Precision, unquantized
from secateurs._pipeline.repair import cut_and_repair
from secateurs._pipeline.sample import range_calls, rounding_statistics
from secateurs._runtimes.deployment import Deployment
from secateurs._runtimes.onnxruntime.quantize.quantizer import (
    PACKED,
    Quantization,
    QuantizationError,
    Quantizer,
)
from secateurs._runtimes.timing import Timing
from secateurs._store.stages import digest, kept_timings


@dataclass(frozen=True)
class Candidate:
    choice: Choice
    recipe: Quantization | None
    model: nn.Module
    plan: Plan
    deployment: Deployment
    timings: list[Timing]  # the original's, then its own
    notes: list[str]
    details: Figures = field(default_factory=Figures)  # more figures for the report

    @property
    def methods(self) -> list[str]:
        used = {"prune": self.choice.is_pruned, "lowrank": bool(self.choice.ranks)}
        if self.recipe:
            used["int4" if self.recipe.kind == PACKED else "int8"] = True
        return [name for name in used if used[name]]

    def figures(self, original: Deployment) -> Figures:
        compression = Compression(tuple(self.methods), self.choice.ranks or None)
        if recipe := self.recipe:
            compression = replace(
                compression,
                quantization=recipe.kind,
                float_layers=tuple(sorted(recipe.floats)),
                weight_bits=None if recipe.kind == PACKED else recipe.weight_bits,
            )
        costs = cost_figures(self.choice, original, self.deployment, self.timings)
        return merged(costs, Figures(compression=compression), self.details)


def sketched(job: Job, recipe: Quantization | None, choice: Choice) -> Deployment:
    """As fast and as large as the finished candidate will be, but neither repaired nor rounded."""
    deployment = job.original.of(choice.unrepaired())
    if recipe is None:
        return deployment
    # The finished file uses up whatever room is left, so a unrepaired is made as small as can be.
    smallest = replace(recipe, most_bytes=recipe.most_bytes and 0)
    try:
        return Quantizer(deployment, [deployment.call], {})(smallest)
    except QuantizationError:
        return deployment


def finished(
    job: Job,
    statistics: Statistics,
    precision: Precision,
    choice: Choice,
    masked: nn.Module | None = None,
    ranking: Figures | None = None,
) -> Candidate:
    """`masked` is the whole model as a schedule has left it, which needs no repair.

    `ranking` is what `repicked` said of the choice that the schedule started from.
    """
    choice, details = repicked(job, choice) if masked is None else (choice, ranking or Figures())
    cut, notes = final_cut(choice.analysis, choice.kept, choice.placeholders, bool(choice.ranks))
    recipe, notes = precision.recipe, [*notes, *details.notes]
    if choice.is_whole:
        small, plan = operate(choice.analysis, cut)
        deployment = replace(precision.deployment, model=small)
        timings = precision.timings
        if recipe:
            timings = precision.on_target(deployment.against(job.original))
        return Candidate(choice, recipe, small, plan, deployment, timings, notes)

    if masked is None:
        small, plan = cut_and_repair(job, statistics, choice, cut)
    else:
        small, plan = operate(replace(choice.analysis, model=masked), cut)
    deployment = job.original.of(small)
    if recipe:
        try:
            deployment = _quantized_if_faster(job, deployment, precision)
        except QuantizationError as error:
            precision, recipe, notes = unquantized(job), None, [*notes, str(error)]
    job.progress.say("Measuring the result")
    name = digest("finished", choice.sizes, deployment.is_quantized)
    here = kept_timings(job.workdir, name, partial(deployment.against, job.original))
    timings = precision.on_target(here, choice)
    return Candidate(choice, recipe, small, plan, deployment, timings, notes, details)


def redeployed(job: Job, candidate: Candidate) -> Candidate:
    """With its present weights. Time does not depend on those, so its timing stands."""
    deployment = job.original.of(candidate.model)
    if candidate.recipe:
        deployment = _quantized(job, deployment, candidate.recipe)
    return replace(candidate, deployment=deployment)


def _quantized(job: Job, deployment: Deployment, recipe: Quantization) -> Deployment:
    statistics = rounding_statistics(job, deployment)
    job.progress.say(f"Quantizing to {recipe.kind}")
    return Quantizer(deployment, range_calls(job, deployment), statistics.layers)(recipe)


def _quantized_if_faster(job: Job, deployment: Deployment, precision: Precision) -> Deployment:
    recipe = precision.recipe
    assert recipe is not None
    quantized = _quantized(job, deployment, recipe)
    if job.budget.size_mb is not None:
        return quantized
    if precision.on_target(quantized.against(deployment))[1].speedup < 1:
        raise QuantizationError(f"Once cut, the model is slower in {recipe.kind} than in float.")
    return quantized
