"""Cutting and repairing, with a guard against a repair that makes things worse."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import nn

from secateurs._calibrate.divergence import divergence
from secateurs._calibrate.statistics import Statistics
from secateurs._data.calls import Call
from secateurs._data.models import named_tensors, throwaway
from secateurs._graph.surgery.plan import Cut, Plan
from secateurs._pipeline.choices import Choice
from secateurs._pipeline.common import operate
from secateurs._pipeline.factoring import factor
from secateurs._pipeline.job import Job
from secateurs._repair.refit import only_checks, refit
from secateurs._store.fingerprint import fingerprint
from secateurs._store.stages import digest, keep_weights

_GUARD_CALLS = 32
# A fit that gives every example the same answer passes the check, if these few happen to be alike.
_TOO_FEW_EXAMPLES = 3


def cut_and_repair(
    job: Job, statistics: Statistics, choice: Choice, cut: Cut
) -> tuple[nn.Module, Plan]:
    analysis, batches, ranks = choice.analysis, job.examples.calibration, choice.ranks
    small, plan = operate(analysis, cut)
    if job.examples.count <= _TOO_FEW_EXAMPLES:
        return small, factor(small, plan, ranks)

    # Training may have gone before, of which the job's own key knows nothing.
    start = job.config and job.workdir.folder and fingerprint([analysis.model])

    def repair() -> None:
        refit(
            small, analysis, choice.kept, choice.removed, statistics, batches, job.progress, ranks
        )

    keep_weights(job.workdir, digest(choice.sizes, choice.kept, start), small, repair)
    if not any(tensor.isnan().any() for tensor in named_tensors(small).values()):
        plan = factor(small, plan, ranks)
        if _is_closer(job, small, choice.unrepaired()):
            return small, plan
    small, plan = operate(analysis, cut)
    return small, factor(small, plan, ranks)


def _is_closer(job: Job, repaired: nn.Module, unrepaired: nn.Module) -> bool:
    """To the original's outputs. The fewer examples can tell, the clearer the gain must be."""
    original, *others = map(throwaway, (job.analysis.model, repaired, unrepaired))
    totals, count = np.zeros(2), 0
    for call in islice(_never_fitted(job), _GUARD_CALLS):
        expected, count = call.outputs(original), count + call.size
        totals += [divergence(expected, call.outputs(each), call) for each in others]
    return totals[0] * (count + 1) <= totals[1] * count


def _never_fitted(job: Job) -> Iterator[Call]:
    first = 0
    for batch in job.examples.calibration:
        numbers = torch.arange(first, first := first + batch.size)
        if rows := only_checks(numbers).nonzero()[:, 0].tolist():
            yield batch.call.rows(rows) if job.examples.divisible else batch.call
