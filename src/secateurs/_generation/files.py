"""Writing a choice for the target's runtime, and timing the files."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from secateurs._data.decoders import Passage, matrix_of, weight_keys
from secateurs._data.models import count_parameters
from secateurs._data.scratch import Scratch
from secateurs._errors import SecateursError, summarise
from secateurs._fit.weight_types import Rounded, WeightType
from secateurs._generation.choices import per_token_keys
from secateurs._generation.stack import Stack
from secateurs._methods.vocabulary.pieces import edited_tokenizer
from secateurs._progress import Progress
from secateurs._runtimes.generation import (
    Generator,
    GeneratorFormat,
    Scorer,
    Source,
    Weights,
    time_decoding,
)
from secateurs._runtimes.llamacpp.format import GgufFormat
from secateurs._runtimes.onnxruntime.cached.format import CachedOnnxFormat
from secateurs._runtimes.target import LLAMA_CPP, Target
from secateurs._runtimes.timing import TimingPair

_SECONDS_EACH_TYPE = 0.7
_LEAST_TO_TIME = 0.2  # the share of the weights that a type must suit
_CHECKED_TOKENS, _FAITHFUL = 24, 2e-3  # a mean KL divergence that 16-bit arithmetic stays below
# The rounded weights, a draft, the finished file and the float module, beside the float file.
_BYTES_EACH_WEIGHT = 7


def open_format(model: Any, tokenizer: Any, source: Source, target: Target) -> GeneratorFormat:
    if target.runtime == LLAMA_CPP:
        return GgufFormat(model, tokenizer, target)
    return CachedOnnxFormat(model, source, target)


@dataclass(frozen=True, eq=False)
class Files:
    """What a runtime loads. It is deleted with this object."""

    format: GeneratorFormat
    folder: Scratch

    @staticmethod
    def of(
        form: GeneratorFormat, model: Any, tokenizer: Any, weights: Weights = lambda _: None
    ) -> "Files":
        form.write(model, tokenizer, weights, (folder := Scratch()).path)
        return Files(form, folder)

    @cached_property
    def size(self) -> int:
        return sum(each.stat().st_size for each in self.folder.path.iterdir())

    def open(self) -> Generator:
        return self.format.open(self.folder.path)


@dataclass(frozen=True)
class Builder:
    format: GeneratorFormat
    model: nn.Module
    tokenizer: Any
    source: Source
    target: Target
    progress: Progress

    @cached_property
    def original(self) -> Files:
        self.progress.say(f"Writing the original in {self.format.float_type.name}")
        return Files.of(self.format, self.model, self.tokenizer)

    def build(self, model: nn.Module, weights: Weights, kept: tuple[int, ...] | None) -> Files:
        """`kept` holds the tokens of a cut vocabulary."""
        tokenizer = self.tokenizer
        if kept and self.format.renumbers_tokens:
            tokenizer = edited_tokenizer(tokenizer, kept, renumbered=True)
        return Files.of(self.format, model, tokenizer, weights)

    def draft(
        self,
        model: nn.Module,
        type_of: Callable[[str], WeightType | None],
        kept: tuple[int, ...] | None = None,
    ) -> Files:
        """Build files that have the right size and speed, but no meaningful weights."""
        shapes = {key: matrix_of(module).shape for module, key in weight_keys(model).items()}

        def weights(key: str) -> Rounded | None:
            if (kind := type_of(key)) is None:
                return None
            rows, columns = shapes[key]
            return Rounded.blank(kind, rows, columns, seed=[*shapes].index(key))

        return self.build(model, weights, kept)

    def time(
        self, files: Files, seconds: float | None = None, beside: Files | None = None
    ) -> TimingPair:
        openers = [(beside or self.original).open, files.open]
        return time_decoding(openers, self.target, self.source, seconds)

    def type_times(self, stack: Stack, types: list[WeightType]) -> dict[str, float]:
        """Return the share of the original's time for a token that one weight of each type takes.

        Each type is timed as a whole model, since a few layers would stay in the CPU's cache.
        """
        shapes = {key: matrix_of(module).shape for module, key in stack.keys.items()}
        counts = {key: shapes[key].numel() for key in per_token_keys(stack)}
        total, float_name = sum(counts.values()), self.format.float_type.name
        times, base = {float_name: 1 / total}, None

        def suits(kind: WeightType, key: str) -> WeightType | None:
            return kind if key in counts and shapes[key][1] % kind.tile == 0 else None

        # The others are timed beside the first, which opens sooner than the original does.
        for kind in self.progress.over(
            sorted(types, key=lambda x: (x.tile, -x.bits)), "Timing the types"
        ):
            count = sum(counts[key] for key in counts if suits(kind, key))
            if count < _LEAST_TO_TIME * total:
                continue
            first = base[0] if base else kind
            files = self.draft(self.model, lambda key: suits(kind, key) or suits(first, key))  # noqa: B023
            share = (
                1
                / self.time(files, _SECONDS_EACH_TYPE, base and base[1]).speedup
                * (base[2] if base else 1)
            )
            before = (base[2], times[first.name]) if base else (1, times[float_name])
            times[kind.name] = max(before[1] + (share - before[0]) / count, 0.02 / total)
            base = base or (kind, files, share)
        timed = [each for each in (*types, self.format.float_type) if each.name in times]
        known = np.array(sorted((each.bits, times[each.name]) for each in timed)).T
        return {x.name: float(np.interp(x.bits, *known)) for x in types} | times


def require_faithful(files: Files, reference: Scorer, passage: Passage) -> None:
    """Compare the float file with PyTorch: on a prompt, and then on tokens that use the cache."""
    ids, generator = passage.ids[:_CHECKED_TOKENS].tolist(), files.open()
    first = (len(ids) + 1) // 2
    try:
        found = [
            generator.start(ids[:first], passage.source, len(ids)),
            *map(generator.step, ids[first:]),
        ]
    except Exception as error:  # the runtime's errors have no common base
        raise SecateursError(f"The runtime cannot run this model ({summarise(error)}).") from error
    expected = reference.logits(ids, passage.source)[first - 1 :].log_softmax(1)
    divergence = (expected.exp() * (expected - torch.stack(found).log_softmax(1))).sum(1).mean()
    if not divergence <= _FAITHFUL:
        raise SecateursError(
            f"{files.format.file_name} cannot express this model: in float, its predictions "
            "diverge "
            f"from PyTorch's by {divergence:.3g} nats. The model has a step that the format lacks. "
            "Use ONNX Runtime without new_tokens, which exports any forward pass."
        )


def require_disk(model: nn.Module, form: GeneratorFormat, activation_bytes: float) -> None:
    needed = (
        count_parameters(model) * (form.float_type.bits / 8 + _BYTES_EACH_WEIGHT) + activation_bytes
    )
    if (free := shutil.disk_usage(folder := tempfile.gettempdir()).free) < needed:
        raise SecateursError(
            f"This job needs about {needed / 1e9:.3g} GB of temporary files, but '{folder}' has "
            f"{free / 1e9:.3g} GB free. Free some space, or set TMPDIR to a folder with more room."
        )
