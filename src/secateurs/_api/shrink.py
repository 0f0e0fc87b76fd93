"""The main job: choose, cut, repair, measure and report."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from os import PathLike
from typing import Any

from torch import nn

from secateurs._data.batches import Reader, Unpack
from secateurs._data.calls import Forward
from secateurs._data.isolation import isolated
from secateurs._data.split import split
from secateurs._errors import BudgetError, require_integer
from secateurs._evaluate.drop import check_metric
from secateurs._evaluate.own_metric import MetricFunction
from secateurs._evaluate.report import figures_of
from secateurs._graph.protection import Protect
from secateurs._pipeline.approach import read_approach, require_compatible
from secateurs._pipeline.budget import Budget
from secateurs._pipeline.common import sound_copy, warn_about_config
from secateurs._pipeline.crew import Crew
from secateurs._pipeline.factoring import open_to
from secateurs._pipeline.following import follow
from secateurs._pipeline.job import Job, deploy_original, read_examples
from secateurs._pipeline.methods import read_methods, require_runnable
from secateurs._pipeline.outcome import best_result
from secateurs._pipeline.stand_in import open_profile
from secateurs._pipeline.trial_data import (
    HELD_OUT,
    UserData,
    split_for_function,
    with_examples_known,
)
from secateurs._pipeline.visits import Visits, as_collector, collected
from secateurs._progress import Progress
from secateurs._runtimes.target import Target, as_target
from secateurs._store.result import Result
from secateurs._store.workdir import open_workdir
from secateurs._train.phase import require_trainable
from secateurs._train.rendezvous import join_processes, process_count
from secateurs._train.state import Augment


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
    methods: Sequence[str] = ("prune",),
    metric: str | MetricFunction | None = None,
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
    """Cut a trained model to a budget, repair it and, on request, train it.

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
        methods: What may be used, out of "prune", "lowrank", "int8" and "int4".
        metric: A name such as "accuracy", or a function of a model and the held-out data that
            returns a number, or one for each example. For a function, higher is better.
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
        BudgetError: No cut meets the budget. Its `best` is the closest result.
    """
    budget = Budget(speedup, latency_ms, macs, params, size_mb, max_drop)
    allowed, shown = read_methods(methods), Progress(progress)
    approach = read_approach(steps, augment, recipes, criterion, schedule)
    require_compatible(approach, allowed, budget)
    require_runnable(allowed, as_target(target), budget.is_counted)
    profile = open_profile(as_target(target), allowed)
    require_integer("max_examples", max_examples, 1)
    require_integer("seed", seed, 0)
    check_metric(metric)
    with isolated(seed):
        own = UserData()
        if collect := as_collector(data):
            data = collected(collect, model, seed)
        if callable(metric):
            data, own = split_for_function(data, eval_data, budget.is_open, seed)
            own = with_examples_known(own, metric, Reader(sound_copy(model), forward, unpack), seed)
            eval_data = own.report if own.are_examples else None
        if collect and eval_data is None:
            eval_data, data = split(data, HELD_OUT, seed)
        analysis, examples = read_examples(
            model,
            data,
            eval_data,
            forward,
            unpack,
            protect,
            max_examples,
            steps * process_count(),
            seed,
            shown,
        )
    # Seeded anew, because a loader draws random numbers as it likes.
    with isolated(seed):
        analysis, allowed = open_to(analysis, allowed, uniform)
        settings = {"budget": budget.given, "methods": vars(allowed), "uniform": uniform}
        settings |= {"protect": sorted(analysis.protected), "seed": seed}
        shared = analysis.model, settings, replace(approach, augment=None)
        crew = Crew(join_processes(analysis.model, chain(shared, examples.calibration)))
        config = approach.config(examples.feed, seed, crew.processes) if examples.feed else None
        if config:
            require_trainable(analysis.model, config, analysis.protected)
        read = Reader(analysis.model, forward, unpack)
        visits = Visits(collect, read, seed, (data,)) if collect else None

        def lead() -> tuple[Result, dict[str, float]]:
            original, notes = deploy_original(
                analysis, examples, target, profile, budget, allowed, shown
            )
            timed = {"timed": original.call, "target": vars(replace(original.target, inputs=None))}
            stages = open_workdir(
                workdir, analysis.model, examples.calibration, settings | timed, shown
            )
            parts = analysis, examples, original, budget, allowed, metric, shown, stages
            return best_result(Job(*parts, approach, config, crew, profile, visits), own, notes)

        result, misses = (
            crew.lead(lead)
            if crew.processes.is_leader
            else follow(crew.processes, analysis, examples, config)
        )
    if misses:
        raise BudgetError(budget.explain(misses), result)
    warn_about_config(list(figures_of(result.report).notes))
    return result
