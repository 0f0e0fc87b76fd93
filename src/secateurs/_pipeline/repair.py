"""Cutting and repairing, with a guard against a repair that makes things worse."""

from functools import partial
from itertools import islice

from torch import nn

from secateurs._audit.quality import compare_outputs
from secateurs._data.calls import Call
from secateurs._data.models import named_tensors, throwaway
from secateurs._pipeline.choices import Choice
from secateurs._pipeline.common import operate
from secateurs._pipeline.job import Examples
from secateurs._progress import Progress
from secateurs._recover.refit import refit
from secateurs._scores.statistics import Statistics
from secateurs._structure.plan import Cut, Plan

_GUARD_EXAMPLES = 64


def cut_and_repair(
    choice: Choice, cut: Cut, statistics: Statistics, examples: Examples, progress: Progress
) -> tuple[nn.Module, Plan]:
    analysis, batches = choice.analysis, examples.calibration
    small, plan = operate(analysis, cut)
    if choice.is_whole:
        return small, plan
    refit(small, analysis, choice.kept, choice.removed, statistics, batches, progress)

    def error(model: nn.Module) -> float:
        before, after = (partial(Call.outputs, model=throwaway(m)) for m in (analysis.model, model))
        some = islice(batches, 0, None, max(1, examples.count // _GUARD_EXAMPLES))
        return compare_outputs(before, after, some).output_error or 0.0

    is_finite = not any(tensor.isnan().any() for tensor in named_tensors(small).values())
    if is_finite and error(small) <= error(choice.sketch()):
        return small, plan
    return operate(analysis, cut)
