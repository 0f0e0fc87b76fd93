"""`shrink`: from a model, data and a budget to a measured result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

from torch import nn

from secateurs._api.preparation import planned, prepare_search
from secateurs._api.shrink_generator import shrink_generator
from secateurs._api.shrink_inputs import InputOptions, Inputs, read_inputs
from secateurs._api.shrink_report import Reporter
from secateurs._audit.own_metric import MetricFunction
from secateurs._clock import Clock
from secateurs._costs.budget import Budget
from secateurs._data.batches import Unpack
from secateurs._data.calls import Forward
from secateurs._data.isolation import isolated
from secateurs._errors import SecateursError
from secateurs._generation.inputs import Methods
from secateurs._graph.onnx.graph import as_module
from secateurs._graph.protection import Protect
from secateurs._inputs.task_data import checked_tokenizer
from secateurs._inputs.user_data import UserData
from secateurs._methods.registry import read_methods
from secateurs._papers.options import read_train_options
from secateurs._progress import Progress
from secateurs._runtimes.target import Target, as_target
from secateurs._search.pace import Job, estimate_in_words
from secateurs._search.search import search
from secateurs._store.result import Result
from secateurs._train.state import Augment


class _Unnamed(tuple):
    """The default of `methods`, which can be told from the same names given by the user."""


_ONLY_PRUNING = _Unnamed(["prune"])


def shrink(
    model: nn.Module | str | PathLike[str],
    data: Any,
    *,
    speedup: float | None = None,
    latency_ms: float | None = None,
    macs: float | None = None,
    params: float | None = None,
    size_mb: float | None = None,
    max_drop: float | None = None,
    methods: Sequence[str] = _ONLY_PRUNING,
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
    workdir: str | PathLike[str] | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Result:
    """Return the model that meets a budget, as measured, with the least loss.

    Give at least one budget. All that are given must hold.

    Args:
        model: Any module, or the path of an ONNX file. It is not changed.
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
            usually loses least. Or any of "prune", "lowrank", "int8", "int4", "float16",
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
        workdir: A folder for the finished stages, from which the same call resumes.
        seed: For the sample of examples and all other random choices.
        progress: Whether to show progress on standard error.

    Raises:
        BudgetError: No candidate meets the budget. Its `best` is the closest result.
    """
    shown = Progress(progress, Clock(minutes))
    budget = Budget(speedup, latency_ms, macs, params, size_mb, max_drop)
    training = read_train_options(steps, augment, recipes, criterion, schedule)
    options = InputOptions(
        forward, unpack, protect, uniform, metric, queries, tokenizer, max_examples, seed, subgroups
    )
    module = as_module(model)

    if target is not None and as_target(target).new_tokens:
        if steps or recipes or criterion or schedule:
            raise SecateursError(
                "Training and the published pruning methods do not go with a target that "
                "generates. "
                "Use them in a first call without it, and then pass that result's model."
            )
        options = replace(options, tokenizer=checked_tokenizer(tokenizer))
        request = Methods(read_methods(methods), budget, uniform)
        with shown.never_silent(), isolated(seed):
            return shrink_generator(
                module, UserData(data, eval_data), options, request, target, workdir, shown
            )

    def stages(inputs: Inputs, job: Job) -> Result:
        # 2. Build the original on its runtime.
        allocator, evaluator, notes = prepare_search(inputs, job, workdir)

        # 3. Search: the allocator proposes from predictions, and the evaluator measures.
        found = search(allocator, evaluator, budget)

        # 4. Audit the best candidate on the held-out examples.
        return Reporter(evaluator, inputs.held_out, methods is _ONLY_PRUNING).result(found, notes)

    with shown.never_silent():
        # 1. Find the coupled channels, and divide the data into calibration and held-out examples.
        given = UserData(data, eval_data)
        inputs = read_inputs(module, given, options, methods, budget, training, target, shown)
        with isolated(seed):  # Seeded anew, because a data loader draws random numbers as it likes.
            inputs, job = planned(inputs)
            extensions = inputs.extensions
            shown.tell(estimate_in_words(job, shown.clock, extensions.fits_blocks(budget)))
            extensions.start(inputs.analysis, inputs.calibration, inputs.held_out, inputs.settings)
            return extensions.run(partial(stages, inputs, job))
