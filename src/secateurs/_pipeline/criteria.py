"""Keeping a choice's widths, but picking the units by a published criterion."""

from collections.abc import Collection
from dataclasses import replace
from itertools import islice

import numpy as np

from secateurs._calibrate.divergence import divergence
from secateurs._data.calls import Call
from secateurs._evaluate.figures import CriteriaAgreement, Figures
from secateurs._graph.analysis import Analysis, verify
from secateurs._papers.criteria import CRITERIA
from secateurs._papers.criteria.activations import BY_ACTIVATIONS, activation_scores
from secateurs._papers.criteria.blend import agreement, blend
from secateurs._papers.criteria.taylor import BY_GRADIENTS, gradient_scores
from secateurs._papers.criteria.weights import BY_WEIGHTS, l2
from secateurs._papers.units import Units, find_units
from secateurs._pipeline.choices import Choice
from secateurs._pipeline.job import Job
from secateurs._train.norms import reestimate

_SCORING_BATCHES = 8
_JUDGING_BATCHES = 2  # of a blend, and as many again for its BatchNorm statistics


def repicked(job: Job, choice: Choice) -> tuple[Choice, Figures]:
    """With what the report says of it."""
    name, analysis = job.approach.criterion, choice.analysis
    if not name or choice.kept.all():
        return choice, Figures()
    job.progress.say(f"Ranking the units by {name}")
    batches, units = job.examples.calibration, find_units(analysis)
    every = max(1, len(batches) // _SCORING_BATCHES)
    calls = [batch.call for batch in islice(batches, 0, None, every)]
    scores = _scores(analysis, units, calls, CRITERIA if name == "blend" else [name])
    norms, figures = l2(units, analysis.tensors), Figures(criterion=name)

    def by(scores: np.ndarray) -> Choice:
        orders = units.orders(scores, norms)
        kept = analysis.coupling.keeping(orders, choice.sizes[: len(orders)])
        return replace(choice, kept=kept, orders=orders)

    if name == "blend":
        groups = [each.T for each in units.by_group(np.array([scores[n] for n in CRITERIA]).T)]
        matrix = np.mean([*map(agreement, groups)], axis=0).tolist()
        figures = replace(figures, criteria_agreement=CriteriaAgreement(CRITERIA, matrix))
        judged = [(call, call.outputs(analysis.model)) for call in calls[-_JUDGING_BATCHES:]]

        def loss_of(scores: np.ndarray) -> float:
            reestimate(small := by(scores).unrepaired(), calls[:_JUDGING_BATCHES])
            return sum(divergence(wanted, call.outputs(small), call) for call, wanted in judged)

        scores[name] = blend(groups, loss_of, **job.approach.criterion_options)
    picked = by(scores[name])
    if verify(analysis, picked.kept, calls[:1])[1]:
        return picked, figures
    note = f"The model's code cannot follow the units that '{name}' picks, so it was not used."
    return choice, Figures(notes=(note,))


def _scores(
    analysis: Analysis, units: Units, calls: list[Call], names: Collection[str]
) -> dict[str, np.ndarray]:
    scores = {n: BY_WEIGHTS[n](units, analysis.tensors) for n in names if n in BY_WEIGHTS}
    for family, score in ((BY_ACTIVATIONS, activation_scores), (BY_GRADIENTS, gradient_scores)):
        if any(name in family for name in names):
            scores |= score(analysis, units, calls)
    return scores
