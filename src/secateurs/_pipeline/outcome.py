"""The long work of `shrink`, from a checked job to its result."""

from dataclasses import replace

import torch

from secateurs._calibrate.statistics import Statistics
from secateurs._data.isolation import seeded
from secateurs._evaluate.figures import Figures, merged
from secateurs._evaluate.report import Report
from secateurs._pipeline.choices import Chooser
from secateurs._pipeline.figures import with_quality
from secateurs._pipeline.frontier import Point, too_few_examples, trace_frontier
from secateurs._pipeline.gathering import Gathering, gather
from secateurs._pipeline.job import Job
from secateurs._pipeline.meeting import meet_budget
from secateurs._pipeline.outlook import survey_time
from secateurs._pipeline.precision import survey_precisions, unquantized
from secateurs._pipeline.sample import rounding_statistics
from secateurs._pipeline.trial_data import UserData, judge_on, split_examples
from secateurs._pipeline.workshop import Candidate
from secateurs._store.result import Result
from secateurs._store.stages import kept_statistics

_STEERED = (
    "The metric gave the search and the report the very same drop, so it seems to ignore its data "
    "and the random seed. This figure then steered the search, and is likely too good."
)
_ONLY_FOR_THE_METRIC = (
    "The model cannot read eval_data, so only your metric did. The other figures are from "
    "examples that were set aside from data."
)


def best_result(job: Job, own: UserData, notes: list[str]) -> tuple[Result, dict[str, float]]:
    """With the parts of the budget that it misses."""
    judge = None
    notes = notes if own.are_examples else [*notes, _ONLY_FOR_THE_METRIC]
    if job.budget.is_open:
        search, examples = split_examples(job.examples, halved=not callable(job.metric))
        job = replace(job, examples=examples)
        judge = judge_on(job, own.search if callable(job.metric) else search)
    precisions = [unquantized(job)]
    latency, time_notes = survey_time(job, precisions[0])
    statistics = _statistics(job)
    if job.methods.quantizes:
        found, quantization_notes = survey_precisions(job, statistics, judge)
        precisions, notes = precisions + found, notes + quantization_notes
    choose = None
    if job.methods.cuts:
        job.progress.say("Choosing the widths")
        choose = Chooser(job, statistics, latency)

    if judge:
        points = trace_frontier(job, statistics, choose, precisions, judge)
        candidate, figures = _fastest_confirmed(job, own, points, notes + time_notes)
    else:
        candidate = meet_budget(job, statistics, choose, precisions)
        figures = _audited(job, own, candidate, notes + time_notes)
    misses = job.budget.misses(figures)
    report = Report(replace(figures, budget=job.budget.given, budget_met=not misses))
    exported = candidate.deployment.exported
    return Result(candidate.model, candidate.plan, report, job.original.call, exported), misses


def _statistics(job: Job) -> Statistics:
    order = Gathering(int(torch.randint(2**31, ())))

    def fresh() -> Statistics:
        with seeded(order.seed):
            if not job.methods.cuts:
                return rounding_statistics(job, job.original)
            with job.crew.sharing(order):
                return gather(order, job.crew.processes, job.analysis, job.examples, job.progress)

    return kept_statistics(job.workdir, fresh)


def _audited(job: Job, own: UserData, candidate: Candidate, notes: list[str]) -> Figures:
    notes = notes + candidate.notes + job.budget.doubts(candidate.timings[1])
    figures = replace(candidate.figures(job.original), notes=tuple(notes))
    if job.profile and figures.target:
        there = replace(
            figures.target,
            cpu=job.profile.machine,
            cpu_features=(),
            threads=job.profile.threads,
            predicted=True,
        )
        figures = replace(figures, target=there)
    return with_quality(
        figures,
        job.original,
        candidate.deployment,
        job.examples,
        job.progress,
        metric=job.metric,
        max_drop=job.budget.max_drop,
        metric_data=own.report,
    )


def _fastest_confirmed(
    job: Job, own: UserData, points: list[Point], notes: list[str]
) -> tuple[Candidate, Figures]:
    """The fastest that passed the search, and that the report's examples do not refute."""
    notes = notes + too_few_examples(points, job.budget.max_drop or 0)
    for point in points:
        if not (candidate := point.candidate):
            continue
        figures = _audited(job, own, candidate, notes)
        if not job.budget.misses(figures) or not candidate.methods:
            if callable(job.metric) and figures.drop == point.drop.drop != 0:
                figures = merged(figures, Figures(notes=(_STEERED,)))
            frontier = tuple(replace(each.figures, chosen=each is point) for each in points)
            return candidate, replace(figures, frontier=frontier)
        notes = [
            *notes,
            f"A candidate at {point.figures.speedup:.2f}x passed the search but had a drop of "
            f"{figures.drop:.3g} on the report's examples, which so took part in the choice.",
        ]
    raise AssertionError("the unchanged model is always among the points")
