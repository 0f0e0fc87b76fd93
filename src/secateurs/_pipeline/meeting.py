"""Meeting a budget of time, size or counts with the least loss."""

import math
from functools import partial

from secateurs._calibrate.statistics import Statistics
from secateurs._pipeline.choices import Allowance, Chooser, whole_choice
from secateurs._pipeline.criteria import repicked
from secateurs._pipeline.job import Job
from secateurs._pipeline.outlook import layer_times
from secateurs._pipeline.precision import Precision
from secateurs._pipeline.search import MARGINS, Search
from secateurs._pipeline.training import trained, under_schedule
from secateurs._pipeline.workshop import Candidate, finished, sketched

_ATTEMPTS = 4
_TOLERABLE_ERROR = 0.04  # of a quantization that no budget calls for


def meet_budget(
    job: Job, statistics: Statistics, choose: Chooser | None, precisions: list[Precision]
) -> Candidate:
    """The first precision is float. Without a chooser, nothing may be cut."""
    precision = _most_promising(job, choose, precisions)
    finish = partial(finished, job, statistics, precision)
    if choose is None:
        return finish(whole_choice(job.analysis))
    if precision.recipe and job.budget.is_timed:
        choose.retime(layer_times(job, precision))
    new_search = partial(Search, job, choose, precision, partial(sketched, job, precision.recipe))
    search = new_search()
    first, ranking = repicked(job, search.best()) if job.approach.masks else (None, None)
    if first and not first.is_whole:
        cost_targets = choose.cost_targets(search.allowance_of(first), first)
        masked, scores = under_schedule(job, first.analysis, cost_targets)
        choose.rescore(scores)
        search, finish = new_search(), partial(finish, masked=masked, ranking=ranking)
    for _ in range(_ATTEMPTS):
        candidate = finish(search.best())
        if not job.budget.misses(candidate.figures(job.original)):
            break
        if not search.revise(candidate.choice, candidate.deployment, candidate.timings[1]):
            break
    return trained(job, statistics, candidate)


def _most_promising(job: Job, choose: Chooser | None, precisions: list[Precision]) -> Precision:
    """The one whose own error, plus the loss of the cut that it still needs, is least."""
    if len(precisions) == 1:
        return precisions[0]
    if not job.budget.is_measured:
        tolerable = (each for each in precisions if each.error <= _TOLERABLE_ERROR)
        return max(tolerable, key=lambda each: each.timings[1].speedup)

    def outlook(precision: Precision) -> tuple[float, float]:
        slack = job.budget.slack(precision.deployment.size, precision.timings[1])
        shares = {name: min(1, each / MARGINS[name][0]) for name, each in slack.items()}
        if choose:
            loss = choose.loss(Allowance(**shares)) / job.examples.count
        else:
            loss = 0 if min(shares.values()) == 1 else math.inf
        return precision.error + loss, -min(slack.values())

    return min(precisions, key=outlook)
