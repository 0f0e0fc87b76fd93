"""The job of a generator that is given as a runtime's file, whatever its architecture."""

from collections import Counter
from dataclasses import replace
from fnmatch import fnmatchcase
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

from secateurs._api.generator_texts import GeneratorTexts, generator_methods
from secateurs._api.job import Options
from secateurs._audit.drop import Drop
from secateurs._audit.tokenizers import token_faults
from secateurs._data.calls import Call
from secateurs._data.devices import default_work_device
from secateurs._data.fingerprint import fingerprint
from secateurs._data.scratch import require_disk
from secateurs._errors import BudgetError, SecateursError, option, option_name
from secateurs._fit.weight_types import WeightType
from secateurs._graph.onnx.graph import as_module
from secateurs._graph.surgery.plan import Plan
from secateurs._methods.stored.sensitivity import suited
from secateurs._methods.stored.space import StoredSpace
from secateurs._process_group import ProcessGroup
from secateurs._report.figures import Figures
from secateurs._report.report import Report
from secateurs._runtimes.registry import open_rewriting_runtime, rewriting_runtime_of
from secateurs._runtimes.stored import ModelInFile, StoredArtifact
from secateurs._runtimes.target import as_target
from secateurs._runtimes.workload import Workload
from secateurs._search.space import Candidate
from secateurs._search.trials import Trials
from secateurs._store.result import Result
from secateurs._store.workdir import Workdir, writable_folder
from secateurs._train.coordinator import Coordinator
from secateurs._train.rendezvous import process_count

_BYTES_EACH_WEIGHT, _WAITING_ROWS = 4, 2560  # the rounded weights and two files; the inputs


def opened(model: Any) -> Any:
    """Open the path of an ONNX or a GGUF file. Anything else is returned as it is."""
    if isinstance(model, str | PathLike) and rewriting_runtime_of(Path(model)):
        return ModelInFile(Path(model))
    return as_module(model)


class StoredJob:
    report_examples: int | None = None

    def __init__(self, model: ModelInFile, data: Any, options: Options) -> None:
        """Refuse what cannot work, and divide the data."""
        runtime = open_rewriting_runtime(model.file, as_target(options.target))
        self.options = options = replace(options, target=runtime.target)
        self._methods = generator_methods(options, runtime, can_cut=False)
        _require_suitable(options)
        runtime.require_runnable(model.file)
        options.progress.say("Finding the file's matrices")
        weights, tokens = runtime.stored_weights(model.file), runtime.vocabulary(model.file)
        self._original = StoredArtifact(
            model=model,
            workload=Workload([Call((), {})]),
            target=runtime.target,
            runtime=runtime,
            weights=weights,
            tokens=tokens,
        )
        offered = self._methods.types(runtime.types, weights.parameters)
        keys = _unprotected(options.protect, [*weights.matrices])
        self._types = {key: own for key in keys if (own := suited(weights.matrices[key], offered))}
        self._require_room(self._types)
        self._texts = GeneratorTexts(
            tokens, None, weights.sample, weights.parameters, data, options
        )

    def digest(self) -> str:
        return fingerprint([*self._job(), *self._texts.settings])

    def start(self, report_examples: int | None = None) -> Coordinator:
        self._pace = self._texts.pace()
        return Coordinator(ProcessGroup(), self._original.model, self._original.call, {})

    def trials(self) -> Trials:
        original, progress, by_bits = self._original, self.options.progress, Counter[float]()
        for matrix in map(original.weights.matrices.__getitem__, self._types):
            by_bits[matrix.type.bits] += matrix.count
        width = min(
            (each.columns for each in original.weights.matrices.values() if each.is_table),
            default=1,
        )
        budget = self._methods.budget(original.size, width, by_bits)
        folder = writable_folder(self.options.workdir)
        workdir = Workdir(folder, fingerprint(self._job()) if folder else "", progress)
        passages = self._texts.split.calibration, self._texts.for_loss
        device = self.options.work_device or default_work_device()
        space = StoredSpace(original, self._types, budget, *passages, workdir, progress, device)
        if types := sorted(
            {x.type.name for x in original.weights.matrices.values() if x.type.bits < 16}
        ):
            space.notes.append(
                f"The original is quantized already ({', '.join(types)}), and is the reference. "
                "The figures leave out what it had lost."
            )
        return Trials(space, original.runtime, budget, self._pace, workdir, progress)

    def halve_batches(self) -> bool:
        return False  # Texts run one at a time.

    def drop(self, candidate: Candidate) -> Drop:
        return self._texts.drop(self._original.generator(), self._original, candidate.artifact)

    def audit(self, candidate: Candidate) -> Figures:
        original, own = self._original, self._original.runtime.vocabulary(candidate.artifact.file)
        faults = token_faults(original.tokens, own, self._texts.split.held_out)
        return self._texts.figures(None, original, candidate.artifact, faults)

    def result(self, candidate: Candidate, figures: Figures) -> Result:
        model = ModelInFile(self._original.weights.file)
        return Result(model, Plan({}, [], {}, ()), Report(figures), candidate.artifact)

    def advice_on_size(self) -> str:
        return ""

    def _job(self) -> list[Any]:
        settings = self._types, vars(self._original.target), self.options.seed, self._methods
        texts = self._texts.split.calibration
        return [self._original.weights.digest(), texts, *settings, version("secateurs")]

    def _require_room(self, types: dict[str, list[WeightType]]) -> None:
        weights, limit = self._original.weights, self.options.budget.size_mb
        smallest = weights.size - sum(
            weights.matrices[key].count
            * (weights.matrices[key].type.bits - min(x.bits for x in own))
            / 8
            for key, own in types.items()
        )
        if limit and limit * 1e6 < smallest:
            raise BudgetError(
                f"The budget is out of reach: {option('size_mb', limit)} was asked, but with the "
                f"smallest types that suit its rows the file takes {smallest / 1e6:.4g} MB. Ask "
                "for more, or start from the model in PyTorch, which can also be pruned."
            )
        sources = [x for key, x in weights.matrices.items() if x.source == key]
        grams = sum(
            4 * x.experts * x.columns**2 + 4 * _WAITING_ROWS * x.used * x.columns for x in sources
        )
        require_disk(grams + _BYTES_EACH_WEIGHT * weights.parameters)


def _require_suitable(options: Options) -> None:
    if options.tokenizer is not None:
        raise SecateursError(
            f"A GGUF file has its own tokenizer. Leave out {option_name('tokenizer')}."
        )
    if process_count() > 1:
        raise SecateursError("A GGUF file is shrunk in a single process.")


def _unprotected(protect: Any, keys: list[str]) -> list[str]:
    """`protect` holds patterns of the names of tensors, or of what they are in."""
    protected = set[str]()
    for pattern in [protect] if isinstance(protect, str) else protect or ():
        named = [x for x in keys if any(fnmatchcase(x, f"{pattern}{end}") for end in ("", ".*"))]
        if not named:
            raise SecateursError(
                f"{option('protect', pattern)} names none of the file's matrices, such as "
                f"'{keys[0]}'."
            )
        protected.update(named)
    return [each for each in keys if each not in protected]
