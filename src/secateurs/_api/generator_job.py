"""The job of a model that generates. It is too large to trace, so the work goes by blocks."""

from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any

from torch import nn

from secateurs._api.generator_texts import GeneratorTexts, generator_methods
from secateurs._api.job import Options
from secateurs._api.work_device import chosen_device
from secateurs._audit.drop import Drop
from secateurs._audit.generation import (
    require_faithful,
)
from secateurs._audit.tokenizers import token_faults
from secateurs._data.calls import Call
from secateurs._data.decoders import has_encoder, matrix_of, require_generator, token_count
from secateurs._data.devices import device_of
from secateurs._data.fingerprint import fingerprint
from secateurs._data.models import count_parameters, require_finite_weights, throwaway, unwrapped
from secateurs._data.scratch import require_disk
from secateurs._errors import SecateursError, no_data
from secateurs._fit.decoder.sensitivity import Sensitivity, measure_sensitivity
from secateurs._fit.decoder.stack import Stack
from secateurs._fit.precision import rounded_products
from secateurs._graph.protection import protected_names
from secateurs._inputs.own_samples import sample_module
from secateurs._inputs.task_data import checked_tokenizer
from secateurs._methods.generator.cutting import vocabularies, with_own_weights
from secateurs._methods.generator.decisions import Allowed, DecoderEdit
from secateurs._methods.generator.rounding import RoundedWeights, Rounder
from secateurs._methods.generator.space import GeneratorSpace
from secateurs._methods.vocabulary.pieces import edited_tokenizer, require_editable
from secateurs._process_group import ProcessGroup
from secateurs._report.figures import Figures
from secateurs._report.report import Report
from secateurs._runtimes.generation import GeneratorArtifact
from secateurs._runtimes.registry import open_generating_runtime
from secateurs._runtimes.target import as_target
from secateurs._runtimes.workload import Workload
from secateurs._search.space import Candidate
from secateurs._search.trials import Trials
from secateurs._store.result import Result
from secateurs._store.workdir import Workdir, writable_folder
from secateurs._train.coordinator import Coordinator
from secateurs._train.rendezvous import join_processes, process_count

_ENCODER_RUNS = 6  # for each passage, with the cross-attention that reads its outputs
# The rounded weights, a draft, the finished file and the float module, beside the float file.
_BYTES_EACH_WEIGHT = 7
_KERNEL_ROWS = 32


class GeneratorJob:
    report_examples: int | None = None

    def __init__(self, given: nn.Module, data: Any, options: Options) -> None:
        """Refuse what cannot work, and divide the data."""
        self.options, self._tokenizer = options, checked_tokenizer(options.tokenizer)
        self._runtime = open_generating_runtime(as_target(options.target))
        self._model = self._checked_copy(given)
        self._protected = protected_names(options.protect, given, self._model)
        tokens = self._runtime.vocabulary_of(self._model, self._tokenizer)
        self._parameters = count_parameters(self._model)
        if data is None and has_encoder(self._model):
            raise no_data("the texts or recordings that its encoder reads")
        sample = partial(sample_module, self._model)
        self._texts = GeneratorTexts(tokens, self._model, sample, self._parameters, data, options)
        self._tokens, self._split = tokens, self._texts.split
        example = self._split.calibration[0]
        self._types = self._methods.types(self._runtime.types, self._parameters)
        is_checkpoint = self._runtime.is_checkpoint
        device = chosen_device(options.work_device, self._model) or device_of(self._model)
        self._runtime.work_device = device
        example = replace(example, ids=example.ids[:8])
        self._stack = Stack(self._model, example, device, is_checkpoint)
        self._protected |= self._in_float_for_a_server() if is_checkpoint else set()
        self._require_disk()

    def digest(self) -> str:
        return fingerprint([*self._job(), *self._texts.settings])

    def start(self, report_examples: int | None = None) -> Coordinator:
        passages, progress = self._split.calibration, self.options.progress
        start = progress.clock.elapsed
        self._stack.enter(passages[0])
        encoder = _ENCODER_RUNS * (progress.clock.elapsed - start) * has_encoder(self._model)
        self._pace = self._texts.pace(encoder)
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
        sizes = {
            key: matrix_of(x).numel()
            for x, key in self._stack.keys.items()
            if key not in self._protected
        }
        width, weights = matrix_of(self._stack.table).shape[1], sum(sizes.values())
        self._space = GeneratorSpace(
            original,
            self._stack,
            budget := self._methods.budget(
                original.size, width, {runtime.float_type.bits: weights}
            ),
            self._predict,
            self._coordinator.shared("round"),
            self._texts.for_loss,
            self._workdir,
            progress,
        )
        return Trials(self._space, runtime, budget, self._pace, self._workdir, progress)

    def halve_batches(self) -> bool:
        return False  # Texts run one at a time.

    def drop(self, candidate: Candidate) -> Drop:
        return self._texts.drop(self._stack, self._original, candidate.artifact)

    def audit(self, candidate: Candidate) -> Figures:
        faults = self._token_faults(candidate.artifact)
        return self._texts.figures(self._stack, self._original, candidate.artifact, faults)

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
        types, progress = self._types, self.options.progress
        step = methods.width_step(stack, types)

        def measure() -> Sensitivity:
            with rounded_products(count_parameters(self._model)):
                sampled = self._split.for_sensitivity
                return measure_sensitivity(stack, passages, sampled, types, step, progress)

        found = self._workdir.remember("sensitivity", measure, vars, lambda x: Sensitivity(**x))
        smaller = []
        if "vocabulary" in methods.names:
            assert found.probabilities is not None
            smaller = [*vocabularies(stack, self._tokenizer, passages, found.probabilities)]
        is_uneven = self._original.writer.holds_uneven_widths
        removes = step is not None and not has_encoder(self._model)
        return found, Allowed(
            types,
            self._runtime.float_type,
            self._protected,
            is_uneven,
            removes,
            smaller,
            self._runtime.is_checkpoint,
        )

    def _in_float_for_a_server(self) -> set[str]:
        """Return the tables, the layers that are too narrow for its kernels, and such experts."""
        stack = self._stack
        if stack.experts and any(each.with_activations == "int8" for each in self._types):
            raise SecateursError(
                "transformers cannot read experts in W8A8, so the result could not be judged. Use "
                "the method 'float8', or 'auto'."
            )
        keys = {key for x, key in stack.keys.items() if len(matrix_of(x)) % _KERNEL_ROWS}
        if any(key.rsplit(".", 2)[0] in self._protected or key in keys for key in stack.experts):
            keys.update(stack.experts)
        return keys | {stack.keys[stack.table], stack.keys[stack.head]}

    def _checked_copy(self, given: Any) -> Any:
        self._methods = generator_methods(
            self.options, self._runtime, not self._runtime.is_checkpoint
        )
        require_generator(unwrapped(given) if isinstance(given, nn.Module) else given)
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
        stack = self._stack
        states = (8 + len(stack.blocks)) * token_count(self._split.calibration)
        needed = 4.0 * matrix_of(stack.table).shape[1] * states
        needed += count_parameters(self._model) * (
            self._runtime.float_type.bits / 8 + _BYTES_EACH_WEIGHT
        )
        require_disk(needed)
