"""Saying, before the long work, how much time a cut could save at all."""

import numpy as np

from secateurs._costs.latency import Latency, measure_latency
from secateurs._costs.steps import width_choices
from secateurs._graph.analysis import Analysis
from secateurs._pipeline.budget import Budget
from secateurs._pipeline.job import Job
from secateurs._pipeline.precision import Precision


def survey_time(job: Job, unquantized: Precision) -> tuple[Latency | None, list[str]]:
    """The layers' times if the budget needs them, with any note that the report must make."""
    if not job.methods.cuts or not (job.budget.is_timed or job.budget.is_open):
        return None, []
    latency = layer_times(job, unquantized)
    only_prunes = not (job.methods.lowrank or job.methods.quantizes)
    if warning := only_prunes and _warning(job.analysis, latency, job.budget):
        job.progress.say(warning)
    return latency, [warning] if warning else []


def layer_times(job: Job, precision: Precision) -> Latency:
    job.progress.say("Timing the layers")
    if precision.forecast:
        return precision.forecast.there
    total_ms = precision.timings[1].latency_ms
    return measure_latency(job.analysis, job.original, total_ms, precision.in_int8)


def _warning(analysis: Analysis, latency: Latency, budget: Budget) -> str | None:
    """If most of the time is beyond any cut, or if the budget seems to be."""
    narrowest = np.zeros_like(analysis.sizes)
    for number, group in enumerate(analysis.coupling.groups):
        narrowest[number] = width_choices(group, latency.table.step)[0]
    floor = latency.cost(analysis)(narrowest) / latency.total_ms
    wanted = min(1 / (budget.speedup or 1), (budget.latency_ms or np.inf) / latency.total_ms)
    if floor < min(0.5, wanted) or wanted >= 1:
        return None
    return (
        f"About {floor:.0%} of the original's {latency.total_ms:.3g} ms is spent where no cut "
        f"reaches, so the best speed-up within reach is about {1 / floor:.2f}x."
    )
