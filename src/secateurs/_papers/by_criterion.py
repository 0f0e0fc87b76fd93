"""Keeping an edit's widths, but picking the units by a published criterion."""

from collections.abc import Callable, Collection
from dataclasses import replace
from itertools import islice

import numpy as np

from secateurs._data.calls import Call
from secateurs._fit.calibration import Calibration
from secateurs._fit.output_loss import output_loss
from secateurs._graph.analysis import Analysis, verify
from secateurs._methods.edit import Edit
from secateurs._methods.repair import Repaired
from secateurs._papers.criteria import CRITERIA
from secateurs._papers.criteria.activations import BY_ACTIVATIONS, activation_scores
from secateurs._papers.criteria.blend import agreement, blend
from secateurs._papers.criteria.taylor import BY_GRADIENTS, gradient_scores
from secateurs._papers.criteria.weights import BY_WEIGHTS, l2
from secateurs._papers.options import TrainOptions
from secateurs._papers.units import Units, find_units
from secateurs._progress import Progress
from secateurs._report.figures import CriteriaAgreement, Figures
from secateurs._train.norms import reestimate

_SCORING_BATCHES = 8
_JUDGING_BATCHES = 2  # of a blend, and as many again for its BatchNorm statistics


def repaired_by_criterion(
    options: TrainOptions,
    calibration: Calibration,
    progress: Progress,
    repair: Callable[[Edit], Repaired],
    edit: Edit,
) -> Repaired:
    edit, figures = by_criterion(edit, options, calibration, progress)
    return replace(repair(edit), figures=figures)


def by_criterion(
    edit: Edit, options: TrainOptions, calibration: Calibration, progress: Progress
) -> tuple[Edit, Figures]:
    """Return the edit with the criterion's units, and what the report says about that."""
    name, analysis = options.criterion, edit.analysis
    if edit.kept.all():
        return edit, Figures()
    progress.say(f"Ranking the units by {name}")
    batches, units = calibration.batches, find_units(analysis)
    every = max(1, len(batches) // _SCORING_BATCHES)
    calls = [batch.call for batch in islice(batches, 0, None, every)]
    scores = _scores(analysis, units, calls, CRITERIA if name == "blend" else [name])
    norms, widths = l2(units, analysis.tensors), analysis.coupling.widths_kept(edit.kept)
    figures = Figures(criterion=name)

    def by(scores: np.ndarray) -> Edit:
        orders = units.orders(scores, norms)
        return replace(edit, kept=analysis.coupling.keeping(orders, widths), orders=orders)

    if name == "blend":
        groups = [each.T for each in units.by_group(np.array([scores[n] for n in CRITERIA]).T)]
        matrix = tuple(map(tuple, np.mean([*map(agreement, groups)], axis=0).tolist()))
        figures = replace(figures, criteria_agreement=CriteriaAgreement(CRITERIA, matrix))
        judged = [(call, call.outputs(analysis.model)) for call in calls[-_JUDGING_BATCHES:]]

        def loss_of(scores: np.ndarray) -> float:
            reestimate(small := by(scores).unrepaired(), calls[:_JUDGING_BATCHES])
            return sum(output_loss(wanted, call.outputs(small), call) for call, wanted in judged)

        scores[name] = blend(groups, loss_of, **options.criterion_options)
    picked = by(scores[name])
    if verify(analysis, picked.kept, calls[:1])[1]:
        return picked, figures
    note = f"The model's code cannot follow the units that '{name}' picks, so it was not used."
    return edit, Figures(notes=(note,))


def _scores(
    analysis: Analysis, units: Units, calls: list[Call], names: Collection[str]
) -> dict[str, np.ndarray]:
    scores = {n: BY_WEIGHTS[n](units, analysis.tensors) for n in names if n in BY_WEIGHTS}
    for family, score in ((BY_ACTIVATIONS, activation_scores), (BY_GRADIENTS, gradient_scores)):
        if any(name in family for name in names):
            scores |= score(analysis, units, calls)
    return scores
