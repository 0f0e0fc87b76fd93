"""`shrink` for a target that generates text with a KV cache."""

import math
from dataclasses import dataclass, replace
from importlib.metadata import version
from os import PathLike
from typing import Any

import torch
from torch import nn

from secateurs._api.shrink_inputs import InputOptions
from secateurs._api.shrink_report import explanation
from secateurs._audit.findings.quality import MAX_DROP
from secateurs._clock import in_words
from secateurs._costs.budget import MACS, SIZE, TIME
from secateurs._data.calls import Call
from secateurs._data.decoders import end_tokens, has_encoder, matrix_of, require_generator
from secateurs._data.models import count_parameters, require_finite_weights, throwaway, unwrapped
from secateurs._errors import BudgetError, SecateursError, option, option_name, require_integer
from secateurs._fit.precision import rounded_products
from secateurs._fit.weight_types import WeightType
from secateurs._generation import inputs
from secateurs._generation.audit import read_metric
from secateurs._generation.choices import Allowed, Choice, TypeAllocator
from secateurs._generation.cutting import vocabularies, with_own_weights
from secateurs._generation.files import Builder, open_format, require_disk, require_faithful
from secateurs._generation.inputs import Methods, Split
from secateurs._generation.passages import token_count
from secateurs._generation.report import Comparison, time_figures
from secateurs._generation.rounding import Rounder
from secateurs._generation.search import Candidate, Search
from secateurs._generation.sensitivity import Sensitivity, measure_sensitivity
from secateurs._generation.stack import Stack
from secateurs._graph.protection import protected_names
from secateurs._inputs.user_data import UserData
from secateurs._methods.vocabulary.pieces import edited_tokenizer, require_editable
from secateurs._progress import Progress
from secateurs._report.figures import Compression, Figures, ModelFigures, merged
from secateurs._report.report import Report
from secateurs._runtimes.target import LLAMA_CPP, Target
from secateurs._store.fingerprint import fingerprint
from secateurs._store.result import Result
from secateurs._store.workdir import Workdir, writable_folder
from secateurs._train.process_group import ProcessGroup
from secateurs._train.rendezvous import join_processes, process_count

_SMALL_BITS = 4.5  # Under a size budget that allows so many bits a weight, no cut can pay.
_FLOAT_STEP = 16
_TOKENS_FOR_THE_REST = 4096  # The other stages take about as long as rounding on so many tokens.


def shrink_generator(
    given: nn.Module,
    data: UserData,
    options: InputOptions,
    methods: Methods,
    target: Target,
    workdir: str | PathLike[str] | None,
    progress: Progress,
) -> Result:
    # 1. Refuse what cannot work, and divide the data.
    metric, model = (
        read_metric(options.metric),
        _checked_copy(given, options, methods, target, progress),
    )
    protected, tokenizer = protected_names(options.protect, given, model), options.tokenizer
    reader = inputs.reader_for(model, tokenizer, target)
    progress.say("Sampling the texts")
    tokens = inputs.token_limit(model, options.max_examples, progress.clock)
    given_data = data.calibration, data.evaluation
    split = inputs.split_data(
        reader, *given_data, methods.budget, target, tokens, options.max_examples, options.seed
    )
    example = split.calibration[0]
    form = open_format(model, tokenizer, example.source, target)
    stack = Stack(model, replace(example, ids=example.ids[:8]))
    width, count = matrix_of(stack.table).shape[1], token_count(split.calibration)
    require_disk(
        model,
        form,
        4 * width * (8 * count + len(stack.blocks) * token_count(split.for_sensitivity)),
    )
    seconds = inputs.seconds_each_token(model) * (count + _TOKENS_FOR_THE_REST)
    progress.tell(f"Estimated time: about {in_words(seconds)}.")

    # 2. Write the original for the runtime, and check it against PyTorch.
    builder = Builder(form, model, tokenizer, example.source, target, progress)
    require_faithful(
        builder.original, stack, max(split.calibration[:8], key=lambda each: len(each.ids))
    )

    # 3. Predict the losses and the times, and search.
    job = _Job(builder, stack, split, methods, protected)
    rounder, allocator = job.prepared(workdir, options.seed)
    search = Search(methods.budget, allocator, builder, rounder, split.validation, metric)
    candidate = search.run()

    # 4. Audit the files on the held-out texts.
    limit = MAX_DROP if methods.budget.max_drop is None else methods.budget.max_drop
    comparison = Comparison(
        split.held_out, tokenizer, end_tokens(model, tokenizer), reader.window, metric, limit
    )
    return _result(search, candidate, comparison, split)


def _checked_copy(
    given: Any, options: InputOptions, methods: Methods, target: Target, progress: Progress
) -> Any:
    require_generator(unwrapped(given) if isinstance(given, nn.Module) else given)
    require_integer("max_examples", options.max_examples, 1)
    require_integer("seed", options.seed, 0)
    for name in ("forward", "unpack", "queries", "subgroups"):
        if getattr(options, name) is not None:
            raise SecateursError(
                f"A target that generates calls the model itself, so leave out {option(name)}."
            )
    if progress.clock.is_limited and process_count() > 1:
        raise SecateursError(f"{option_name('minutes')} works only in a single process.")
    if options.tokenizer is None and target.runtime == LLAMA_CPP:
        raise SecateursError(
            "A GGUF file holds the model's tokenizer. Pass "
            "tokenizer=AutoTokenizer.from_pretrained(...)."
        )
    model: Any = throwaway(unwrapped(given)).eval()
    require_finite_weights(model)
    if "vocabulary" in methods.names:
        require_editable(options.tokenizer)
        if has_encoder(model) or hasattr(model.get_output_embeddings(), "column_of_token"):
            raise SecateursError(
                "With a KV cache, the method 'vocabulary' is for a model without an encoder, whose "
                "vocabulary is still whole."
            )
    return model


@dataclass(frozen=True)
class _Job:
    builder: Builder
    stack: Stack
    split: Split
    methods: Methods
    protected: set[str]

    def prepared(
        self, path: str | PathLike[str] | None, seed: int
    ) -> tuple[Rounder, TypeAllocator]:
        builder, stack, methods, passages = (
            self.builder,
            self.stack,
            self.methods,
            self.split.calibration,
        )
        types, progress = methods.types(builder.format.types), builder.progress
        job = (
            builder.model,
            passages,
            methods,
            vars(builder.target),
            self.protected,
            seed,
            version("secateurs"),
        )
        group = (
            join_processes(builder.model, job)
            if len(passages) >= process_count()
            else ProcessGroup()
        )
        folder = writable_folder(path)
        workdir = Workdir(folder, fingerprint([*job, group.size]) if folder else "", progress)
        step = self._width_step(types)

        def sensitivity() -> Sensitivity:
            with rounded_products(count_parameters(builder.model) * token_count(passages)):
                return measure_sensitivity(stack, self.split.for_sensitivity, types, step, progress)

        def predictions() -> tuple[Sensitivity, dict[str, float]]:
            found = workdir.remember(
                "sensitivity", sensitivity, vars, lambda fields: Sensitivity(**fields)
            )
            if TIME not in methods.budget.costs:
                return found, {}
            return found, workdir.remember(
                "types", lambda: builder.type_times(stack, types), dict, dict
            )

        found, times = group.broadcast(predictions() if group.is_leader else None)
        smaller = []
        if "vocabulary" in methods.names:
            assert found.probabilities is not None
            smaller = [*vocabularies(stack, builder.tokenizer, passages, found.probabilities)]
        removes = step is not None and not has_encoder(builder.model)
        form = builder.format
        allowed = Allowed(
            types, form.float_type, self.protected, form.holds_uneven_widths, removes, smaller
        )
        return Rounder(stack, found, passages, workdir, group, progress), TypeAllocator(
            stack, found, allowed, times
        )

    def _width_step(self, types: list[WeightType]) -> int | None:
        """Return what widths must be multiples of, or None if nothing is to be pruned."""
        budget, bits = self.methods.budget, min((each.bits for each in types), default=math.inf)
        roomy = count_parameters(self.builder.model) * max(bits, _SMALL_BITS) / 8e6
        if not self.methods.prunes or (budget.costs == {SIZE} and (budget.size_mb or 0) > roomy):
            return None
        width = matrix_of(self.stack.table).shape[1]
        return max((each.tile for each in types if width % each.tile == 0), default=_FLOAT_STEP)


def _result(search: Search, candidate: Candidate, comparison: Comparison, split: Split) -> Result:
    builder, budget, group = search.builder, search.budget, search.rounder.group
    figures = group.broadcast(
        _figures(search, candidate, comparison, split) if group.is_leader else None
    )
    drop = (
        math.nan if figures.verdict == "fail" and figures.drop <= figures.max_drop else figures.drop
    )
    misses = search.misses(candidate) | budget.misses(max_drop=drop)
    report = Report(merged(figures, Figures(budget=budget.given, budget_met=not misses)))
    tokenizer, kept = builder.tokenizer, candidate.choice.tokens
    tokenizer = edited_tokenizer(tokenizer, kept.ids, renumbered=False) if kept else tokenizer
    call = Call((), {"input_ids": torch.ones(1, 2, dtype=torch.long)})
    result = Result(
        with_own_weights(candidate.model), candidate.plan, report, call, None, tokenizer
    )
    result._runtime_files = candidate.files.folder if candidate.files else None
    result._is_saved_elsewhere = not group.is_leader
    if misses:
        raise BudgetError(explanation(budget, misses), result)
    return result


def _figures(search: Search, candidate: Candidate, comparison: Comparison, split: Split) -> Figures:
    builder, choice, files = search.builder, candidate.choice, candidate.files
    assert files is not None
    original, generator = builder.original.open(), files.open()
    quality = comparison.figures(search.rounder.stack, original, generator, builder.progress)
    builder.progress.say("Timing the first token")
    before, after = (
        ModelFigures(params=count_parameters(model), macs=round(own.cost(MACS)), size_mb=size / 1e6)
        for model, own, size in (
            (builder.model, search.allocator.whole, builder.original.size),
            (candidate.model, choice, candidate.size),
        )
    )
    return merged(
        quality,
        time_figures(candidate.timing, [original, generator], builder.target, builder.source),
        Figures(
            original=before,
            candidate=after,
            compression=_compression(choice, search.rounder.stack),
            evaluated_on=split.origin,
            calibration_examples=len(split.calibration),
            notes=split.notes,
        ),
    )


def _compression(choice: Choice, stack: Stack) -> Compression:
    bits = min((each.bits for each in choice.types.values()), default=None)
    methods = ["prune"] * bool(choice.widths or choice.removed) + ["vocabulary"] * bool(
        choice.tokens
    )
    methods += ["int4" if bits < 8 else "int8"] if bits else []
    changes = []
    if choice.widths:
        ends = sorted({min(choice.widths.values()), max(choice.widths.values())})
        widths = " to ".join(f"{each:,}" for each in ends)
        changes.append(f"{len(choice.widths)} feed-forward layers keep {widths} units.")
    if choice.removed:
        changes.append(f"{len(choice.removed)} of {len(stack.blocks)} blocks are removed.")
    if choice.tokens:
        rows = len(matrix_of(stack.table))
        changes.append(f"The vocabulary keeps {len(choice.tokens.ids):,} of {rows:,} tokens.")
    types = {key: kind.name for key, kind in sorted(choice.types.items())}
    return Compression(
        (*methods,),
        quantization="block-wise" if types else None,
        changes=(*changes,) or None,
        weight_types=types or None,
    )
