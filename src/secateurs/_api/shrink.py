"""`shrink`: from a model, data and a budget to a measured result."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any

import torch
from torch import nn

from secateurs._api.generator_job import GeneratorJob
from secateurs._api.job import Job, Options
from secateurs._api.results import best_result
from secateurs._api.stored_job import StoredJob, opened
from secateurs._api.traced_job import TracedJob
from secateurs._api.work_device import in_smaller_batches
from secateurs._audit.own_metric import MetricFunction
from secateurs._data.batches import Unpack
from secateurs._data.calls import Forward
from secateurs._data.isolation import isolated
from secateurs._graph.protection import Protect
from secateurs._methods.edit import STALE_CONFIG
from secateurs._report.report import figures_of
from secateurs._report.sentences import ruin
from secateurs._runtimes.stored import ModelInFile
from secateurs._runtimes.target import Target
from secateurs._search.budget import Budget
from secateurs._search.search import search
from secateurs._store.libraries import is_pipeline
from secateurs._store.result import Result
from secateurs._train.state import Augment


def shrink(
    model: nn.Module | str | PathLike[str],
    data: Any = None,
    *,
    speedup: float | None = None,
    latency_ms: float | None = None,
    macs: float | None = None,
    params: float | None = None,
    size_mb: float | None = None,
    max_drop: float | None = None,
    methods: Sequence[str] = "auto",
    minutes: float | None = None,
    metric: str | MetricFunction | None = None,
    queries: Any = None,
    subgroups: Any = None,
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
    show_examples: bool = False,
    workdir: str | PathLike[str] | None = None,
    work_device: str | torch.device | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Result:
    """Return the model that meets a budget, as measured, with the least loss.

    All the budgets that are given must hold. Without one, it returns the fastest model whose
    outputs hardly move, or for a target that generates a file of about the size of Q4_K_M.

    Args:
        model: Any module, or the path of an ONNX or a GGUF file. It is not changed.
        data: A `Dataset`, an iterable of batches, a tensor or array of examples, or a tuple
            `(examples, labels)`. Labels are optional, and never choose or repair the cut. Or a
            function of a model that returns such data, which also gets the cut model. Without it,
            a language model that generates is calibrated on its own samples.
        speedup: How many times as fast as the original, measured on `target`.
        latency_ms: The most time for one call, measured on `target`.
        macs: The share of multiply-adds to keep.
        params: The share of parameters to keep.
        size_mb: The most that the deployed file may take, in 10^6 bytes.
        max_drop: The most that the metric may fall, in its own units. Alone, it asks for the
            fastest model within that. Without labels, the metric is agreement with the original.
        methods: "auto" for every method that suits the model, the budget and the target. Or any
            of "prune", "lowrank", "int8", "int4", "float16", "bfloat16", "float8", "compile",
            "resolution", "tokens" and "vocabulary". "auto" leaves out the last, but can stand
            beside it.
        minutes: The time that the call may take. It uses fewer examples and tries less, so as to
            end by then with the best so far. Time that is left goes into a better repair.
        metric: A name such as "accuracy", or a function of a model and the held-out data that
            returns a number, or one for each example. For a function, higher is better.
        queries: Each example's query, for the ranking metrics "mrr" and "ndcg@10". They align with
            `eval_data` if it is given, and otherwise with `data`.
        subgroups: Each example's group, or a mapping or data frame of such columns, which align
            likewise. `max_drop` then holds for each group, and the report shows each.
        tokenizer: A Hugging Face tokenizer. The data may then be texts, pairs of texts, or
            `(texts, labels)`. It is saved with the result, "vocabulary" needs it, and the metric
            "wer" decodes with it.
        steps: How many batches of distillation follow the repair, as in `distill`.
        augment: For training, a function of the model's arguments, which returns varied ones.
            "auto" crops and flips images, and splices texts.
        recipes: Names of changes to plain distillation, or a mapping from names to options.
        criterion: The name of a published way to rank each group's units.
        schedule: The name of a way to cut during training.
        target: Where time is measured. By default ONNX Runtime on the CPU, one example a call.
            With llama.cpp or `new_tokens`, the result is a file that generates with a KV cache,
            and `data` may also hold chats.
        eval_data: Held-out data for the report. Without it, part of `data` is set aside.
        max_examples: The most examples that choose and repair the cut.
        forward: A function of the model and the inputs, which returns the outputs that matter.
        unpack: A function from a batch to `(inputs, labels)`, or the two keys that hold them.
        protect: Modules, or patterns of their names, whose tensors stay whole.
        uniform: For a Hugging Face model, cut only in ways that its config can describe, so that
            `save_pretrained` and `from_pretrained` work.
        show_examples: Whether the report holds some of the held-out examples: those that are
            harmed most, or a generator's prompts with both models' answers.
        workdir: A folder for the finished stages, from which the same call resumes.
        work_device: Where statistics, repair, rounding and training run, such as "cpu" or
            "cuda:1". By default a GPU if there is one, unless a function of yours would get the
            model or its inputs there. The result comes back on the model's own device.
        seed: For the sample of examples and all other random choices.
        progress: Whether to show progress on standard error.

    Raises:
        BudgetError: No candidate meets the budget. Its `best` is the closest result.

    Warns:
        UserWarning: Without `max_drop`, the result has surely lost over 10 points, or the like.
    """
    options = Options.of(locals(), Budget(speedup, latency_ms, macs, params, size_mb, max_drop))
    result = run_shrink(opened(model), data, options)
    figures = figures_of(result.report)
    for message in (ruin(figures), STALE_CONFIG * (STALE_CONFIG in figures.notes)):
        if message:
            warnings.warn(message, stacklevel=2)
    return result


def run_shrink(model: nn.Module, data: Any, options: Options) -> Result:
    def work() -> Result:
        trials = job.trials()  # 2. Build and time the original.
        found = search(trials, job.drop)  # 3. Predictions propose, and measurements decide.
        return best_result(job, trials, found)  # 4. Audit the best on the held-out examples.

    with options.progress.never_silent():
        job = read_job(model, data, options)  # 1. Read the model, and divide the data.
        # Seeded anew, since a loader draws random numbers as it likes.
        with isolated(options.seed):
            return in_smaller_batches(lambda: job.start().run(work), job.halve_batches)


def read_job(model: nn.Module, data: Any, options: Options) -> Job:
    generates = options.target is not None and options.target.new_tokens
    options = _for_pipeline(model, options) if is_pipeline(model) else options
    with isolated(options.seed):
        if isinstance(model, ModelInFile):
            return StoredJob(model, data, options)
        return GeneratorJob(model, data, options) if generates else TracedJob(model, data, options)


def _for_pipeline(model: Any, options: Options) -> Options:
    """sentence-transformers builds the modules after the encoder itself, so they stay whole."""
    own = options.protect or []
    own = [*own] if isinstance(own, Iterable) and not isinstance(own, nn.Module | str) else [own]
    protect = [*own, *[*model.children()][1:]]
    return replace(options, tokenizer=options.tokenizer or model.tokenizer, protect=protect)
