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
from secateurs._structure.plan import Plan

_GUARD_EXAMPLES = 64


def cut_and_repair(
    choice: Choice, statistics: Statistics, examples: Examples, progress: Progress
) -> tuple[nn.Module, Plan]:
    small, plan = operate(choice.analysis, choice.kept)
    if choice.kept.all():
        return small, plan
    refit(small, choice.analysis, choice.kept, statistics, examples.calibration, progress)

    def error(model: nn.Module) -> float:
        runs = (
            partial(Call.outputs, model=throwaway(each)) for each in (choice.analysis.model, model)
        )
        batches = islice(examples.calibration, 0, None, max(1, examples.count // _GUARD_EXAMPLES))
        return compare_outputs(*runs, batches).output_error or 0.0

    is_finite = not any(tensor.isnan().any() for tensor in named_tensors(small).values())
    if is_finite and error(small) <= error(choice.analysis.sketch(choice.kept)):
        return small, plan
    return operate(choice.analysis, choice.kept)
