"""`shrink`: from a model, data and a budget to a measured result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

import torch
from torch import nn

from secateurs._api.analysed import checked_copy
from secateurs._api.extensions import Extensions
from secateurs._api.shrink_inputs import (
    UserData,
    build_original,
    open_sources,
    sample_examples,
    split_for_max_drop,
    split_for_metric,
)
from secateurs._api.shrink_report import Reporter, require_measurable_drop
from secateurs._api.shrink_task import hold_out_for_task, prepare_for_task
from secateurs._costs.budget import Budget
from secateurs._costs.latency_floor import warn_of_latency_floor
from secateurs._data.batches import Reader, Unpack
from secateurs._data.calls import Forward
from secateurs._data.devices import to_users_device
from secateurs._data.isolation import isolated
from secateurs._errors import BudgetError, require_integer
from secateurs._evaluate.drop import check_metric
from secateurs._evaluate.own_metric import MetricFunction
from secateurs._graph.analysis import analyse
from secateurs._graph.experts import with_experts
from secateurs._graph.protection import Protect
from secateurs._graph.verify.uniform import linked_groups, with_knobs
from secateurs._methods.baseline import Baseline, rounding_statistics
from secateurs._methods.registry import AUTO, applicable, read_methods, select_methods
from secateurs._papers.options import read_train_options, require_compatible
from secateurs._progress import Progress
from secateurs._runtimes.registry import open_runtime
from secateurs._runtimes.target import Target, as_target
from secateurs._search.allocator import Allocator
from secateurs._search.evaluator import Evaluator
from secateurs._search.search import search
from secateurs._search.timings import Timer
from secateurs._search.validation import Validation
from secateurs._store.result import Result
from secateurs._store.stages import cached_statistics
from secateurs._store.workdir import open_workdir
from secateurs._train.state import Augment


class _Unnamed(tuple):
    """The default of `methods`, which can be told from the same names given by the user."""


_ONLY_PRUNING = _Unnamed(["prune"])
_CUTTING = {AUTO, "prune", "lowrank"}


def shrink(
    model: nn.Module,
    data: Any,
    *,
    speedup: float | None = None,
    latency_ms: float | None = None,
    macs: float | None = None,
    params: float | None = None,
    size_mb: float | None = None,
    max_drop: float | None = None,
    methods: Sequence[str] = _ONLY_PRUNING,
    metric: str | MetricFunction | None = None,
    queries: Any = None,
    tokenizer: Any = None,
    steps: int = 0,
    augment: Augment | None = None,
    recipes: Sequence[str] | Mapping[str, Mapping[str, float]] = (),
    criterion: str | Mapping[str, Mapping[str, float]] | None = None,
    schedule: str | Mapping[str, Mapping[str, float]] | None = None,
    target: Target | None = None,
    eval_data: Any = None,
    max_examples: int = 1024,
    forward: Forward | None = None,
    unpack: Unpack | None = None,
    protect: Protect = None,
    uniform: bool = False,
    workdir: str | PathLike[str] | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Result:
    """Return the model that meets a budget, as measured, with the least loss.

    Give at least one budget. All that are given must hold.

    Args:
        model: Any module. It is not changed.
        data: A `Dataset`, an iterable of batches, a tensor or array of examples, or a tuple
            `(examples, labels)`. Labels are optional, and never choose or repair the cut. Or a
            function of a model that returns such data, which also gets the cut model.
        speedup: How many times as fast as the original, measured on `target`.
        latency_ms: The most time for one call, measured on `target`.
        macs: The share of multiply-adds to keep.
        params: The share of parameters to keep.
        size_mb: The most that the deployed file may take, in 10^6 bytes.
        max_drop: The most that the metric may fall, in its own units. Alone, it asks for the
            fastest model within that. Without labels, the metric is agreement with the original.
        methods: "auto" for every method that suits the model, the budget and the target, which
            usually loses least. Or any of "prune", "lowrank", "int8" and "int4".
        metric: A name such as "accuracy", or a function of a model and the held-out data that
            returns a number, or one for each example. For a function, higher is better.
        queries: Each example's query, for the ranking metrics "mrr" and "ndcg@10". They align with
            `eval_data` if it is given, and otherwise with `data`.
        tokenizer: A Hugging Face tokenizer. The data may then be texts, pairs of texts, or
            `(texts, labels)`. The metric "wer" decodes with it.
        steps: How many batches of distillation follow the repair, as in `distill`.
        augment: For training, a function of the model's arguments, which returns varied ones.
        recipes: Names of changes to plain distillation, or a mapping from names to options.
        criterion: The name of a published way to rank each group's units.
        schedule: The name of a way to cut during training.
        target: Where time is measured. By default ONNX Runtime on the CPU, one example a call.
        eval_data: Held-out data for the report. Without it, part of `data` is set aside.
        max_examples: The most examples that choose and repair the cut.
        forward: A function of the model and the inputs, which returns the outputs that matter.
        unpack: A function from a batch to `(inputs, labels)`, or the two keys that hold them.
        protect: Modules, or patterns of their names, whose tensors stay whole.
        uniform: For a Hugging Face model, cut only in ways that its config can describe, so that
            `save_pretrained` and `from_pretrained` work.
        workdir: A folder for the finished stages, from which the same call resumes.
        seed: For the sample of examples and all other random choices.
        progress: Whether to show progress on standard error.

    Raises:
        BudgetError: No candidate meets the budget. Its `best` is the closest result.
    """
    budget, names = (
        Budget(speedup, latency_ms, macs, params, size_mb, max_drop),
        read_methods(methods),
    )
    training, shown = (
        read_train_options(steps, augment, recipes, criterion, schedule),
        Progress(progress),
    )
    require_compatible(training, names, budget)
    wanted_runtime = open_runtime(as_target(target))
    select_methods(names, budget, wanted_runtime, uniform)
    require_integer("max_examples", max_examples, 1)
    require_integer("seed", seed, 0)
    check_metric(metric)
    extensions = Extensions(training, data, max_examples, seed, shown)

    with isolated(seed):
        # 1. Open the data, find the coupled channels, and sample the examples.
        read = Reader(checked_copy(model), forward, unpack)
        given = UserData(extensions.examples_in(data, model), eval_data)
        given, read = prepare_for_task(given, read, metric, queries, tokenizer)
        if callable(metric):
            given = split_for_metric(given, metric, read, budget, seed)
        given = extensions.start_rollouts(given, read)
        source, evaluation = open_sources(given, read)
        given, source, evaluation = hold_out_for_task(
            given, source, evaluation, read, max_examples, seed
        )
        shown.say("Finding the coupled channels")
        analysis = analyse(read.model, source.example.call.fresh(), protect, model)
        # The published criteria and schedules rank channels, and not whole experts.
        if not (training.criterion or training.has_gates):
            analysis = with_experts(analysis)
        analysis, _ = linked_groups(with_knobs(analysis, uniform))
        shown.say("Sampling the examples")
        source = extensions.keep_for_training(source)
        calibration, held_out = sample_examples(
            analysis, source, evaluation, given, max_examples, seed, trains=steps > 0
        )
        held_out = split_for_max_drop(held_out, budget, calibration.divisible)
    settings = {"budget": budget.given, "methods": names, "uniform": uniform}
    settings |= {"protect": analysis.protected, "seed": seed}

    def search_and_report() -> Result:
        # 2. Build the original on the runtime, and refuse what would fail later.
        applicable(select_methods(names, budget, wanted_runtime, uniform), analysis)
        may_fall_back = target is None and budget.costs == {*budget.counted} and names <= _CUTTING
        runtime, original, notes = build_original(
            wanted_runtime, analysis, calibration, may_fall_back, shown
        )
        selected = select_methods(names, budget, runtime, uniform, original)
        usable = applicable(extensions.allowed(selected), analysis)
        judged = held_out.scoring if held_out.scoring and held_out.scoring.decides else metric
        validation = Validation(original, calibration, judged, held_out.for_search, max_drop)
        if max_drop is not None:
            require_measurable_drop(original, validation, held_out, judged)
        timed = {"timed": original.call, "target": vars(replace(runtime.target, inputs=None))}
        stages = open_workdir(workdir, analysis.model, calibration.batches, settings | timed, shown)
        timer = Timer(runtime, original, stages, shown)
        if budget.is_timed and {each.name for each in usable} == {"prune"}:
            notes += warn_of_latency_floor(analysis, timer.latency(timer.original), budget, shown)

        # 3. Collect the statistics from which the methods predict their losses.
        if any(each.cuts for each in usable):
            statistics = cached_statistics(
                stages, partial(extensions.collect_statistics, int(torch.randint(2**31, ())))
            )
        else:
            statistics = cached_statistics(
                stages, partial(rounding_statistics, original, analysis, calibration)
            )
        baseline = Baseline(analysis, calibration, statistics, runtime, original)

        # 4. Search. The allocator proposes from predictions, and the evaluator measures.
        shown.say("Predicting the losses")
        allocator = Allocator(
            [each(baseline, budget) for each in usable], analysis, calibration.count
        )
        hooks = extensions.hooks(baseline, stages)
        evaluator = Evaluator(baseline, budget, timer, validation, hooks, shown)
        found = search(allocator, evaluator, budget)

        # 5. Audit the best candidate on the held-out examples.
        return Reporter(evaluator, held_out, metric, methods is _ONLY_PRUNING).result(found, notes)

    # Seeded anew, because a data loader draws as many random numbers as it likes.
    with isolated(seed):
        try:
            result = extensions.run(search_and_report, analysis, calibration, held_out, settings)
        except BudgetError as error:
            if error.best is not None:
                to_users_device(error.best.model, model)
            raise
    to_users_device(result.model, model)
    return result
