"""The job of a model that generates. It is too large to trace, so the work goes by blocks."""

import shutil
import tempfile
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from torch import nn

from secateurs._api.job import Options
from secateurs._audit.drop import Drop, as_drop
from secateurs._audit.findings.quality import MAX_DROP
from secateurs._audit.generation import (
    METRICS,
    Comparison,
    read_metric,
    require_faithful,
    score_tokens,
)
from secateurs._audit.tokenizers import token_faults
from secateurs._clock import in_words
from secateurs._data.calls import Call
from secateurs._data.decoders import Passage, has_encoder, matrix_of, require_generator
from secateurs._data.models import count_parameters, require_finite_weights, throwaway, unwrapped
from secateurs._errors import SecateursError, option
from secateurs._fit.decoder.sensitivity import Sensitivity, measure_sensitivity
from secateurs._fit.decoder.stack import Stack
from secateurs._fit.precision import rounded_products
from secateurs._graph.protection import protected_names
from secateurs._inputs import generation_data
from secateurs._inputs.passages import take, token_count
from secateurs._inputs.task_data import checked_tokenizer
from secateurs._methods.generator.cutting import vocabularies, with_own_weights
from secateurs._methods.generator.decisions import Allowed, DecoderEdit
from secateurs._methods.generator.request import GeneratorMethods
from secateurs._methods.generator.rounding import RoundedWeights, Rounder
from secateurs._methods.generator.space import GeneratorSpace
from secateurs._methods.vocabulary.pieces import edited_tokenizer, require_editable
from secateurs._process_group import ProcessGroup
from secateurs._report.figures import Figures, merged
from secateurs._report.report import Report
from secateurs._runtimes.generation import GeneratorArtifact
from secateurs._runtimes.registry import open_generating_runtime
from secateurs._runtimes.target import as_target
from secateurs._runtimes.workload import Workload
from secateurs._search.pace import Pace, Work
from secateurs._search.space import Candidate
from secateurs._search.trials import Trials
from secateurs._store.fingerprint import fingerprint
from secateurs._store.result import Result
from secateurs._store.workdir import Workdir, writable_folder
from secateurs._train.coordinator import Coordinator
from secateurs._train.rendezvous import join_processes, process_count

_TOKENS_FOR_THE_REST = 4096  # The other stages take about as long as rounding on so many tokens.
_VALIDATION_TOKENS = 512
# The rounded weights, a draft, the finished file and the float module, beside the float file.
_BYTES_EACH_WEIGHT = 7


class GeneratorJob:
    report_examples: int | None = None

    def __init__(self, given: nn.Module, data: Any, options: Options) -> None:
        """Refuse what cannot work, and divide the data."""
        self.options, self._tokenizer = options, checked_tokenizer(options.tokenizer)
        self._runtime = open_generating_runtime(target := as_target(options.target))
        self._model = self._checked_copy(given)
        self._protected = protected_names(options.protect, given, self._model)
        self._tokens = self._runtime.vocabulary_of(self._model, self._tokenizer)
        self._reader = generation_data.reader_for(self._tokens, self._model, target)
        self._metric = read_metric(options.metric, self._reader.transcribes)
        options.progress.say("Sampling the texts")
        tokens = generation_data.token_limit(
            self._model, options.max_examples, options.progress.clock
        )
        self._split = generation_data.split_data(
            self._reader,
            data,
            options.eval_data,
            options.budget,
            target,
            tokens,
            options.max_examples,
            options.seed,
        )
        example = self._split.calibration[0]
        self._stack = Stack(self._model, replace(example, ids=example.ids[:8]))
        self._require_disk()

    def digest(self) -> str:
        return fingerprint(
            [*self._job(), self._split.held_out, self._metric, self.options.show_examples]
        )

    def start(self, report_examples: int | None = None) -> Coordinator:
        passages, progress = self._split.calibration, self.options.progress
        each_token = generation_data.seconds_each_token(self._model)
        rounding, rest = each_token * token_count(passages), each_token * _TOKENS_FOR_THE_REST
        progress.tell(f"Estimated time: about {in_words(rounding + rest)} for a result.")
        self._pace = Pace({Work.REPAIRED: rounding, Work.REPORT: rest / 2}, progress.clock)
        is_shared = len(passages) >= process_count()
        group = join_processes(self._model, self._job()) if is_shared else ProcessGroup()
        folder = writable_folder(self.options.workdir)
        self._workdir = Workdir(
            folder, fingerprint([*self._job(), group.size]) if folder else "", progress
        )

        def round_blocks(sensitivity: Sensitivity, edit: DecoderEdit) -> RoundedWeights:
            return Rounder(self._stack, sensitivity, passages, self._workdir, group, progress)(edit)

        self._coordinator = Coordinator(
            group, self._model, self._workload.calls[0], {"round": round_blocks}
        )
        return self._coordinator

    def trials(self) -> Trials:
        runtime, progress, split = self._runtime, self.options.progress, self._split
        progress.say(f"Writing the original in {runtime.float_type.name}")
        self._original = original = runtime.build(self._model, self._workload, self._tokenizer)
        longest = max(split.calibration[:8], key=lambda each: len(each.ids))
        require_faithful(original, self._stack, longest)
        if faults := self._token_faults(original):
            raise SecateursError(
                f"{original.file_name} cannot express this model: {'; and '.join(faults)}. Use "
                "ONNX Runtime with new_tokens instead."
            )
        self._space = GeneratorSpace(
            original,
            self._stack,
            budget := self._methods.budget(self._stack, original.size, runtime.float_type.bits),
            self._predict,
            self._coordinator.shared("round"),
            take(iter(split.validation), _VALIDATION_TOKENS),
            self._workdir,
            progress,
        )
        return Trials(self._space, runtime, budget, self._pace, self._workdir, progress)

    def drop(self, candidate: Candidate) -> Drop:
        generator, progress = candidate.artifact.generator(), self.options.progress
        if self._metric in METRICS:
            scores = score_tokens(self._stack, generator, self._split.validation, progress)
            return as_drop(self._metric, scores.compared(self._metric))
        sides = self._original.generator(), generator
        score = self._comparison(self._split.validation).word_errors(sides, progress)
        return as_drop(self._metric, score.paired, at_chance=score.at_chance)

    def audit(self, candidate: Candidate) -> Figures:
        split, artifact = self._split, candidate.artifact
        generators = self._original.generator(), artifact.generator()
        settings = self._runtime.target, self.options.progress, self._token_faults(artifact)
        return merged(
            self._comparison(split.held_out).figures(self._stack, generators, *settings),
            Figures(
                evaluated_on=split.origin,
                calibration_examples=len(split.calibration),
                notes=split.notes,
            ),
        )

    def result(self, candidate: Candidate, figures: Figures) -> Result:
        # A speech processor is saved whole, since the README's code needs its features too.
        tokenizer = self.options.tokenizer if has_encoder(self._model) else self._tokens.tokenizer
        kept = self._space.edit(candidate.config).tokens
        tokenizer = edited_tokenizer(tokenizer, kept.ids, renumbered=False) if kept else tokenizer
        model = with_own_weights(throwaway(candidate.artifact.model))
        return Result(
            model, self._space.plans[candidate], Report(figures), candidate.artifact, tokenizer
        )

    def advice_on_size(self) -> str:
        return ""

    @property
    def _workload(self) -> Workload:
        return Workload([Call((), dict(self._split.calibration[0].source))])

    def _comparison(self, passages: list[Passage]) -> Comparison:
        limit, reader = self.options.budget.max_drop, self._reader
        return Comparison(
            passages,
            self._tokens,
            reader.window,
            self._metric,
            MAX_DROP if limit is None else limit,
            self.options.show_examples,
            reader.transcribes,
        )

    def _token_faults(self, artifact: GeneratorArtifact) -> list[str]:
        if not self._runtime.needs_tokenizer:  # The tokenizer's own files are saved beside it.
            return []
        own = self._runtime.vocabulary(artifact.folder.path / artifact.file_name)
        return token_faults(self._tokens, own, self._split.held_out)

    def _job(self) -> list[Any]:
        settings = self._methods, vars(self._runtime.target), self._protected, self.options.seed
        return [self._model, self._split.calibration, *settings, version("secateurs")]

    def _predict(self) -> tuple[Sensitivity, Allowed]:
        stack, passages, methods = self._stack, self._split.calibration, self._methods
        types, progress = methods.types(self._runtime.types), self.options.progress
        step = methods.width_step(stack, types)

        def measure() -> Sensitivity:
            with rounded_products(count_parameters(self._model)):
                return measure_sensitivity(
                    stack, self._split.for_sensitivity, types, step, progress
                )

        found = self._workdir.remember("sensitivity", measure, vars, lambda x: Sensitivity(**x))
        smaller = []
        if "vocabulary" in methods.names:
            assert found.probabilities is not None
            smaller = [*vocabularies(stack, self._tokenizer, passages, found.probabilities)]
        is_uneven = self._original.writer.holds_uneven_widths
        removes = step is not None and not has_encoder(self._model)
        return found, Allowed(
            types, self._runtime.float_type, self._protected, is_uneven, removes, smaller
        )

    def _checked_copy(self, given: Any) -> Any:
        options, training = self.options, self.options.training
        if training.steps or training.criterion:
            raise SecateursError(
                "Training and the published pruning methods do not go with a target that "
                "generates. Use them in a first call without it, and then pass that result's model."
            )
        self._methods = GeneratorMethods(options.method_names, options.budget, options.uniform)
        require_generator(unwrapped(given) if isinstance(given, nn.Module) else given)
        for name in ("forward", "unpack", "queries", "subgroups"):
            if getattr(options, name) is not None:
                raise SecateursError(
                    f"A target that generates calls the model itself, so leave out {option(name)}."
                )
        if self._tokenizer is None and self._runtime.needs_tokenizer:
            raise SecateursError(
                f"{self._runtime.file_names[0]} holds the model's tokenizer. Pass "
                "tokenizer=AutoTokenizer.from_pretrained(...)."
            )
        model: Any = throwaway(unwrapped(given)).eval()
        require_finite_weights(model)
        if "vocabulary" in self._methods.names:
            require_editable(self._tokenizer)
            if has_encoder(model) or hasattr(model.get_output_embeddings(), "column_of_token"):
                raise SecateursError(
                    "With a KV cache, the method 'vocabulary' is for a model without an encoder, "
                    "whose vocabulary is still whole."
                )
        return model

    def _require_disk(self) -> None:
        stack, split = self._stack, self._split
        states = 8 * token_count(split.calibration) + len(stack.blocks) * token_count(
            split.for_sensitivity
        )
        needed = 4.0 * matrix_of(stack.table).shape[1] * states
        needed += count_parameters(self._model) * (
            self._runtime.float_type.bits / 8 + _BYTES_EACH_WEIGHT
        )
        if (free := shutil.disk_usage(folder := tempfile.gettempdir()).free) < needed:
            raise SecateursError(
                f"This job needs about {needed / 1e9:.3g} GB of temporary files, but '{folder}' "
                f"has {free / 1e9:.3g} GB free. Free some space, or set TMPDIR to a folder with "
                "more room."
            )
