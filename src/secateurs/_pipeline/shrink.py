"""The main job: choose, cut, repair, measure and report."""

from typing import Any

from torch import nn

from secateurs._audit.report import Report
from secateurs._data.batches import Unpack
from secateurs._data.calls import Forward
from secateurs._data.isolation import isolated
from secateurs._errors import BudgetError, require_integer
from secateurs._pipeline.budget import Budget
from secateurs._pipeline.choices import Chooser
from secateurs._pipeline.common import final_cut, warn_about_config
from secateurs._pipeline.figures import cost_figures, with_quality
from secateurs._pipeline.job import Examples, deploy_original, read_examples
from secateurs._pipeline.outlook import survey_time
from secateurs._pipeline.repair import cut_and_repair
from secateurs._pipeline.search import Search
from secateurs._progress import Progress
from secateurs._recover.refit import refittable
from secateurs._runtimes.target import Target, as_target
from secateurs._scores.statistics import collect
from secateurs._store.result import Result
from secateurs._structure.analysis import Analysis
from secateurs._structure.protection import Protect
from secateurs._structure.replay import Programs
from secateurs._structure.uniform import with_knobs

_ATTEMPTS = 4


def shrink(
    model: nn.Module,
    data: Any,
    *,
    speedup: float | None = None,
    latency_ms: float | None = None,
    macs: float | None = None,
    params: float | None = None,
    size_mb: float | None = None,
    target: Target | None = None,
    eval_data: Any = None,
    max_examples: int = 1024,
    forward: Forward | None = None,
    unpack: Unpack | None = None,
    protect: Protect = None,
    uniform: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> Result:
    """Cut a trained model to a budget, and repair it without training.

    Give at least one budget. All that are given must hold.

    Args:
        model: Any module. It is not changed.
        data: A `Dataset`, an iterable of batches, a tensor or array of examples, or a tuple
            `(examples, labels)`. Labels are optional, and serve only the report.
        speedup: How many times as fast as the original, measured on `target`.
        latency_ms: The most time for one call, measured on `target`.
        macs: The share of multiply-adds to keep.
        params: The share of parameters to keep.
        size_mb: The most that the deployed file may take, in 10^6 bytes.
        target: Where time is measured. By default ONNX Runtime on the CPU, one example a call.
        eval_data: Held-out data for the report. Without it, part of `data` is set aside.
        max_examples: The most examples that choose and repair the cut.
        forward: A function of the model and the inputs, which returns the outputs that matter.
        unpack: A function from a batch to `(inputs, labels)`, or the two keys that hold them.
        protect: Modules, or patterns of their names, whose tensors stay whole.
        uniform: For a Hugging Face model, cut only in ways that its config can describe, so that
            `save_pretrained` and `from_pretrained` work.
        seed: For the sample of examples and all other random choices.
        progress: Whether to show progress on standard error.

    Raises:
        BudgetError: No cut meets the budget. Its `best` is the closest result.
    """
    budget = Budget(speedup, latency_ms, macs, params, size_mb)
    require_integer("max_examples", max_examples, 1)
    require_integer("seed", seed, 0)
    as_target(target)
    shown = Progress(progress)
    with isolated(seed):
        analysis, examples = read_examples(
            model, data, eval_data, forward, unpack, protect, max_examples, seed, shown
        )
    # Seeded anew, because a loader draws random numbers as it likes.
    with isolated(seed):
        result, misses = _shrink(with_knobs(analysis, uniform), examples, budget, target, shown)
    if misses:
        raise BudgetError(budget.explain(misses), result)
    warn_about_config(result.report.to_dict()["notes"])
    return result


def _shrink(
    analysis: Analysis,
    examples: Examples,
    budget: Budget,
    target: Target | None,
    progress: Progress,
) -> tuple[Result, dict[str, float]]:
    original, notes = deploy_original(analysis, examples, target, budget, progress)
    latency, time_notes = survey_time(analysis, original, budget, progress)
    batches = progress.over(examples.calibration, "Collecting statistics")
    statistics = collect(
        Programs(analysis.plain_model), batches, examples.count, refittable(analysis)
    )
    progress.say("Choosing the widths")
    calls = [original.call, examples.calibration[0].call]
    choose = Chooser(analysis, statistics, budget, latency, calls)
    search = Search(choose, original, latency, budget, progress)

    for _ in range(_ATTEMPTS):
        choice = search.best()
        cut, cut_notes = final_cut(choice.analysis, choice.kept, choice.stand_ins)
        small, plan = cut_and_repair(choice, cut, statistics, examples, progress)
        progress.say("Measuring the result")
        candidate = original.of(small)
        timings = candidate.against(original)
        figures = cost_figures(choice, original, candidate, timings)
        misses = budget.misses(figures)
        if not misses or not search.revise(choice, candidate, timings[1]):
            break

    notes += time_notes + cut_notes + budget.doubts(timings[1])
    figures |= {"budget": budget.given, "budget_met": not misses, "notes": notes}
    report = Report(with_quality(figures, original, candidate, examples, progress))
    return Result(small, plan, report, original.call, candidate.exported), misses
