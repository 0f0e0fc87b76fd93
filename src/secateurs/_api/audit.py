"""Comparing any two models on the same examples."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

import torch
from torch import nn

from secateurs._api.audit_generators import audit_generators
from secateurs._api.work_device import chosen_device, move_for_work
from secateurs._audit.audit_data import AuditData, open_audit_data
from secateurs._audit.batch_size import fix_batch_size
from secateurs._audit.checks import CheckContext, read_checks, run_checks
from secateurs._audit.comparison import compare_leniently, compare_strictly, function_figures
from secateurs._audit.costs.timed import audit_costs
from secateurs._audit.drop import check_metric
from secateurs._audit.findings.examples import read_shown
from secateurs._audit.findings.per_class import read_class_names
from secateurs._audit.findings.quality import MAX_DROP, AuditOptions
from secateurs._audit.findings.subgroups import read_subgroups, require_one_each
from secateurs._audit.metrics.calibration import ESTIMATORS
from secateurs._audit.outputs.tasks import task_named
from secateurs._audit.own_metric import MetricFunction
from secateurs._audit.subjects import Subject, open_subjects
from secateurs._audit.task_metrics.reporting import compare_with_task_metric
from secateurs._data.batches import Reader, Unpack
from secateurs._data.calls import Call, Forward, as_call
from secateurs._data.devices import read_work_device
from secateurs._data.isolation import isolated
from secateurs._data.models import throwaway
from secateurs._data.sources import is_shuffled
from secateurs._errors import SecateursError, can_pass, option, require_integer, require_number
from secateurs._inputs.examples.batches import data_notes
from secateurs._inputs.rereading import for_candidate, rereader, saved_tokenizer
from secateurs._inputs.task_data import checked_tokenizer, read_task_data
from secateurs._inputs.tokenized import TokenizedTexts
from secateurs._progress import Progress
from secateurs._report.figures import Figures, merged
from secateurs._report.report import Report
from secateurs._runtimes.registry import generating_target
from secateurs._runtimes.target import Target, as_own_target, require_no_prompt
from secateurs._store.libraries import pipeline_tokenizer

_SHARE_FOR_TIMING = 0.03  # of the time that the comparison took


def audit(
    original: nn.Module | str | PathLike[str],
    candidate: nn.Module | str | PathLike[str],
    data: Any,
    *,
    metric: str | MetricFunction | None = None,
    task: str | None = None,
    max_drop: float = MAX_DROP,
    queries: Any = None,
    tokenizer: Any = None,
    subgroups: Any = None,
    class_names: Sequence[str] | Mapping[int, str] | None = None,
    ood_data: Any = None,
    checks: Sequence[str] | Mapping[str, Mapping[str, float]] = (),
    ece: str = "adaptive",
    target: Target | None = None,
    forward: Forward | None = None,
    unpack: Unpack | None = None,
    show_examples: bool | Sequence[str] = False,
    work_device: str | torch.device | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Report:
    """Run two models on the same examples, and report what the second one loses and saves.

    Args:
        original: A module, or the path of an ONNX, LiteRT or GGUF file from any tool. It is not
            changed. GGUF files and cached decoders get the audit for generation.
        candidate: The same, for the model that might replace it.
        data: Examples that chose neither model, in any form that `shrink` takes. Without labels,
            the candidate is judged by its agreement with the original.
        metric: A name such as "accuracy", "f1", "perplexity", "iou", "rmse" or "recall@10"; or a
            function of a model and `data`, higher being better, which returns one number or one
            for each example. By default the task's usual metric.
        task: "classification", "multilabel", "token_classification", "language_modelling",
            "segmentation", "regression", "embeddings" or "unknown". By default it is inferred from
            the outputs and labels. An unknown task is judged by the metric "output_error".
        max_drop: The most that the metric may worsen for the verdict "pass", in its own units.
        queries: Each example's query, for the ranking metrics "mrr" and "ndcg@10".
        tokenizer: A Hugging Face tokenizer. `data` may then be texts, pairs of texts, or
            `(texts, labels)`. The metric "wer" decodes with it. The candidate reads the texts with
            the second of a pair of tokenizers, or else with the one in its saved folder.
        subgroups: One value for each example, or a mapping or data frame of such columns.
        class_names: A list in the order of the classes, or a mapping from their numbers.
        ood_data: Inputs of a kind that the models were not made for, to see if they can tell.
        checks: Any of "noise", "universal", "jacobian", "lipschitz" and "laca", or a mapping
            from those to their options, such as `{"noise": {"size": 0.05}}`.
        ece: The estimator of the calibration error: "adaptive", "uniform", "convex",
            "adaptive-convex" or "kernel".
        target: Where to time the models with care. By default they are timed briefly.
        forward: A function of a module and the inputs, which returns the outputs that matter.
        unpack: A function from a batch to `(inputs, labels)`, or the two keys that hold them.
        show_examples: Whether the report shows the inputs of the most harmed examples; or a text
            for each example, to show in their place.
        work_device: Where modules are compared and checked, such as "cpu" or "cuda:1". By default
            a GPU if there is one. They are timed, and given to a metric function, where they are.
        seed: For all random choices.
        progress: Whether to show progress on standard error.
    """
    require_number("max_drop", max_drop, lambda drop: drop >= 0, "a number, at least 0")
    require_integer("seed", seed, 0)
    as_own_target(target)
    device = read_work_device(work_device)
    if generating := generating_target((original, candidate), target):
        unsuited = {"task": task, "queries": queries, "subgroups": subgroups, "ood_data": ood_data}
        unsuited |= {"checks": checks or None, "forward": forward, "unpack": unpack}
        if name := next((name for name, value in unsuited.items() if value is not None), None):
            raise SecateursError(f"An audit of generation does not take {option(name)}.")
        shown = Progress(progress)
        with shown.never_silent(), isolated(seed):
            models, tokenizer = (original, candidate), checked_tokenizer(tokenizer)
            return audit_generators(
                models,
                data,
                tokenizer,
                metric,
                max_drop,
                generating,
                bool(show_examples),
                seed,
                shown,
                device,
            )
    check_metric(metric)
    require_no_prompt(target)
    is_pair = isinstance(tokenizer, tuple) and len(tokenizer) == 2
    tokenizer, own_tokenizer = tokenizer if is_pair else (tokenizer, None)
    tokenizer = tokenizer or pipeline_tokenizer(original)
    if ece not in ESTIMATORS:
        raise SecateursError(f"ece must be one of {', '.join(ESTIMATORS)}, but got {ece!r}.")
    task, wanted = task_named(task), read_checks(checks, ood_data is not None)
    asked = AuditOptions(
        metric if isinstance(metric, str) else None,
        float(max_drop),
        read_subgroups(subgroups),
        read_class_names(class_names),
        ece,
        read_shown(show_examples),
        seed,
    )
    notes = [*_check_order(data, asked), *data_notes(data)]
    shown = Progress(progress)
    with shown.never_silent(), isolated(seed):
        subjects = open_subjects(original, candidate, forward, target)
        task_data = read_task_data(
            Reader(subjects[0].module, subjects[0].forward, unpack),
            data,
            None,
            metric,
            queries,
            tokenizer,
            asked.class_names,
        )
        if asked.shown and task_data.scoring:
            task_data.scoring.require_examples_to_show()
        data, unpack, asked = task_data.data, task_data.unpack, task_data.for_rows(asked)
        if callable(metric):
            data = list(data) if isinstance(data, Iterator) else data
        if isinstance(data, TokenizedTexts):
            own_tokenizer = checked_tokenizer(own_tokenizer) or saved_tokenizer(candidate)
        elif own_tokenizer:
            raise SecateursError("Two tokenizers need the raw texts as data, not their ids.")
        own_data = for_candidate(data, own_tokenizer, subjects[1])
        reread = None if unpack else rereader(data, own_data)
        try:
            feed = open_audit_data(data, subjects, unpack, "data", bool(wanted), seed, reread)
        except SecateursError as error:
            if not callable(metric) or asked.subgroups or wanted:
                raise
            note = f"Only your metric was measured, because the models could not read data. {error}"
            own = _by_function(metric, subjects, data, None, asked, shown, own_data)
            return Report(merged(own, Figures(harmed_classes=(), notes=(note,))))
        if feed.count is not None:
            require_one_each(asked.subgroups, feed.count)
            if task_data.scoring:
                task_data.scoring.require_queries_for(feed.count)
        ood_batches = None
        if ood_data is not None:
            reread = rereader(ood_data, for_candidate(ood_data))
            ood_batches = open_audit_data(
                ood_data, subjects, unpack, "ood_data", True, seed, reread
            )
        timed = feed.example(target.batch_size if target else 1)
        if target is not None and target.inputs is not None:
            timed = as_call(target.inputs, subjects[0].module, forward)
            subjects[0](timed), subjects[1](timed)

        working = [_for_work(each, feed.example(1), device, shown) for each in subjects]
        start = time.perf_counter()
        batches = feed.batches
        if feed.source.divisible:
            batches, batch_notes = fix_batch_size(working, batches, timed.size)
            notes += batch_notes
        batches = shown.over(batches, "Comparing the two models")
        is_lenient = callable(metric) and not asked.subgroups
        compare = partial(compare_leniently if is_lenient else compare_strictly, task=task)
        quality, measurements = compare_with_task_metric(
            task_data.scoring, working[0], working[1], batches, asked, compare
        )
        _require_used(asked, quality)
        seconds = _SHARE_FOR_TIMING * (time.perf_counter() - start)
        parts = [quality, Figures(notes=tuple(notes))]
        if callable(metric):
            parts.append(_by_function(metric, subjects, data, feed, asked, shown, own_data))
        shown.say("Measuring the costs")
        parts.append(audit_costs(subjects, timed, target, seconds))
        setting = CheckContext(
            working, measurements.task if measurements else None, feed, ood_batches, seed
        )
        return Report(merged(*parts, run_checks(wanted, setting, shown)))


def _for_work(
    subject: Subject, call: Call, device: torch.device | None, progress: Progress
) -> Subject:
    if subject.is_file or chosen_device(device, subject.module) in (None, subject.placement[0]):
        return subject
    move_for_work([copy := throwaway(subject.module)], subject.adapted(call), device, (), progress)
    return replace(subject, module=copy)


def _check_order(data: Any, asked: AuditOptions) -> list[str]:
    if not is_shuffled(data):
        return []
    if asked.subgroups or isinstance(asked.shown, list):
        raise SecateursError(
            "data is a DataLoader that shuffles, so its examples cannot be matched with subgroups "
            "or texts. Pass its .dataset, or a loader with shuffle=False."
        )
    return ["The loader shuffles, so an example's index is only its place in this one reading."]


def _require_used(asked: AuditOptions, quality: Figures) -> None:
    if asked.ece != AuditOptions.ece and not quality.calibration:
        raise SecateursError("ece= needs scores of classes and their labels. Leave it out.")
    # The command line passes a model's own class names, which the user did not ask for.
    has_no_classes = quality.task in ("regression", "embeddings")
    if asked.class_names and has_no_classes and can_pass("class_names"):
        raise SecateursError(f"class_names= does not apply to {quality.task}. Leave it out.")


def _by_function(
    metric: MetricFunction,
    subjects: list[Subject],
    data: Any,
    feed: AuditData | None,
    asked: AuditOptions,
    progress: Progress,
    own_data: Any,
) -> Figures:
    progress.say("Calling the metric function")
    like = None
    if feed is not None and subjects[0].is_file != subjects[1].is_file:
        module = next(each for each in subjects if not each.is_file)
        like = module.adapted(feed.example(1)).fresh().apply(module.module)
    models = [partial(each.disposable, like) for each in subjects]
    return function_figures(metric, models, data, asked, own_data=own_data)
