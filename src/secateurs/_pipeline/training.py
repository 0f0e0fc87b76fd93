"""Training within `shrink`: before the cut under a schedule, between two cuts, and after."""

from dataclasses import replace

import numpy as np
from torch import nn

from secateurs._calibrate.statistics import Statistics
from secateurs._data.models import own_copy
from secateurs._evaluate.figures import TrainingFigures
from secateurs._graph.analysis import Analysis
from secateurs._graph.surgery.plan import Plan
from secateurs._papers.schedules import SCHEDULES
from secateurs._papers.schedules.cost_targets import CostTargets
from secateurs._papers.units import find_units
from secateurs._pipeline.choices import Choice
from secateurs._pipeline.common import final_cut
from secateurs._pipeline.gathering import Gathering, gather
from secateurs._pipeline.job import Job, resampled
from secateurs._pipeline.repair import cut_and_repair
from secateurs._pipeline.rounds import halfway, rest_of_the_way
from secateurs._pipeline.visits import Visits, teach_where_it_goes
from secateurs._pipeline.workshop import Candidate, redeployed
from secateurs._store.plan_file import attach
from secateurs._train.loop import TrainResult
from secateurs._train.phase import Phase, train_phase
from secateurs._train.process_group import ProcessGroup
from secateurs._train.state import RecipeSpec

_DEEP = 0.15  # the share of MACs below which a cut is made in two rounds


def under_schedule(
    job: Job, analysis: Analysis, cost_targets: CostTargets
) -> tuple[nn.Module, np.ndarray]:
    """The whole model after the first half of the steps, and a score for every label."""
    model, approach = own_copy(analysis.model), job.approach
    phase = Phase(
        range(approach.masked_steps),
        schedule=RecipeSpec(
            approach.schedule,
            SCHEDULES[approach.schedule],
            approach.schedule_options,
            (find_units(analysis), cost_targets),
        ),
    )
    scores = _teach(job, model, phase)[1]
    assert scores is not None
    return model, np.append(scores, 0)[analysis.coupling.unit_of]


def trained(job: Job, statistics: Statistics, candidate: Candidate) -> Candidate:
    approach, model, plan = job.approach, candidate.model, candidate.plan
    if candidate.choice.is_whole:
        return candidate
    if not approach.steps:
        return _repaired_where_it_goes(job, job.visits, candidate) if job.visits else candidate
    schedule, done = approach.schedule or _default_schedule(job, candidate), 0
    if approach.masks:
        done = approach.masked_steps
    elif schedule == "rounds":
        halfway_steps = approach.steps // 4
        if found := _in_two_rounds(job, statistics, candidate.choice, halfway_steps):
            (model, plan), done = found, halfway_steps
        else:
            schedule = "once"
    figures = TrainingFigures(done, schedule, tuple(approach.recipes))
    if done < approach.steps:
        phase = Phase(range(done, approach.steps), plan, job.analysis.protected)
        if job.visits and job.config:
            rest = job.config, phase, job.progress, job.workdir.folder
            outcome = teach_where_it_goes(model, job.visits, *rest)
        else:
            outcome, _ = _teach(job, model, phase)
        figures = replace(
            figures,
            steps=done + outcome.steps,
            loss_before=outcome.loss_before,
            loss_after=outcome.loss_after,
        )
    details = replace(candidate.details, training=figures)
    return redeployed(job, replace(candidate, model=model, plan=plan, details=details))


def _repaired_where_it_goes(job: Job, visits: Visits, candidate: Candidate) -> Candidate:
    """The same cut, repaired again with its own examples among the original's."""
    examples = resampled(job, visits.with_those_of(candidate.model))
    job = replace(job, examples=examples, workdir=replace(job.workdir, folder=None))
    choice = candidate.choice
    statistics = gather(
        Gathering(visits.seed), ProcessGroup(), job.analysis, examples, job.progress
    )
    cut, _ = final_cut(choice.analysis, choice.kept, choice.placeholders, bool(choice.ranks))
    model, plan = cut_and_repair(job, statistics, choice, cut)
    return redeployed(job, replace(candidate, model=model, plan=plan))


def _default_schedule(job: Job, candidate: Candidate) -> str:
    figures = candidate.figures(job.original)
    is_deep = (figures.candidate.macs or 0) < _DEEP * (figures.original.macs or 0)
    return "rounds" if is_deep else "once"


def _in_two_rounds(
    job: Job, statistics: Statistics, choice: Choice, steps: int
) -> tuple[nn.Module, Plan] | None:
    """The same cut, with training halfway. None if the model's code cannot follow."""
    if not steps or (first := halfway(choice)) is None:
        return None
    middle, plan = cut_and_repair(job, statistics, first, first.analysis.cut(first.kept))
    attach(middle, plan)
    _teach(job, middle, Phase(range(steps), plan))
    if (found := rest_of_the_way(job, middle, first, choice)) is None:
        return None
    second, statistics = found
    cut, _ = final_cut(second.analysis, second.kept, second.placeholders, bool(second.ranks))
    return cut_and_repair(replace(job, analysis=second.analysis), statistics, second, cut)


def _teach(job: Job, model: nn.Module, phase: Phase) -> tuple[TrainResult, np.ndarray | None]:
    assert job.config is not None
    phase = replace(phase, protected=job.analysis.protected)
    with job.crew.sharing(phase):
        teacher, folder = job.analysis.model, job.workdir.folder
        return train_phase(model, teacher, job.config, phase, job.progress, folder)
