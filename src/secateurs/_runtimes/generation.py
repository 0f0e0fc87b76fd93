"""A runtime that generates tokens with a KV cache, its files, and their timing."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor, nn

from secateurs._data.decoders import context_length, end_tokens, has_encoder
from secateurs._data.devices import CPU
from secateurs._data.scratch import Scratch
from secateurs._fit.weight_types import Rounded, WeightType
from secateurs._runtimes.protocol import Artifact, ExportError, Runtime
from secateurs._runtimes.saving import Saved, SaveOptions, Usage, copy_files
from secateurs._runtimes.target import Target
from secateurs._runtimes.timing import Timing, time_briefly
from secateurs._runtimes.tokenization import as_trained
from secateurs._runtimes.turns import Run
from secateurs._runtimes.workload import Workload

_FIRST_TOKEN_SECONDS = 1.5
CHAT = '[{"role": "user", "content": prompt}]'  # as the README's code writes it

Source = Mapping[str, Tensor]
Weights = Callable[[str], Rounded | None]  # by a weight's name. None keeps the model's own.


class Scorer(Protocol):
    def logits(self, ids: Sequence[int], source: Source) -> Tensor:
        """Return the logits after every token."""


class Generator(Scorer, Protocol):
    """An opened model with its cache. Logits are a vector over the vocabulary."""

    def start(self, ids: Sequence[int], source: Source, room: int) -> Tensor:
        """Empty the cache and read a prompt, with `room` for so many further tokens."""

    def step(self, token: int) -> Tensor: ...

    def rewind(self, length: int) -> None:
        """Keep only so many tokens in the cache."""

    def logits(self, ids: Sequence[int], source: Source) -> Tensor:
        first = self.start(ids[:1], source, len(ids))
        return torch.stack([first, *map(self.step, ids[1:])])


class Writer(Protocol):
    """Writes one model and its cuts. Creating one refuses a model that the format cannot hold."""

    holds_uneven_widths: bool

    def write(self, model: Any, tokenizer: Any, weights: Weights, folder: Path) -> None: ...


@dataclass(frozen=True)
class TokenSettings:
    """What a file says about the texts that it reads."""

    tokenizer: Any
    size: int
    context_length: int | None
    end_tokens: list[int]
    suppressed: Sequence[Sequence[int]] = ((), ())  # never generated, and never the first


@dataclass(frozen=True)
class GeneratorFile:
    """A generating model's file from any tool."""

    open: Callable[[], Generator]
    size: int
    parameters: int | None = None


class GeneratorRuntime(Runtime):
    """An encoder's inputs are the keywords of the workload's one call."""

    float_type: ClassVar[WeightType]
    types: ClassVar[Sequence[WeightType]]
    renumbers_tokens: ClassVar[bool] = False  # whether a cut vocabulary is written without its gaps
    needs_tokenizer: ClassVar[bool] = False
    # A checkpoint is built from its config, so nothing is cut. Its tables stay in float, and layers
    # that read one input get one type, since a server fuses them.
    is_checkpoint: ClassVar[bool] = False
    work_device = CPU  # where its files are judged, if it does not run them itself

    def writer(self, model: Any, tokenizer: Any, source: Source) -> Writer:
        raise NotImplementedError

    def generator(self, file: Path, tokens: TokenSettings | None) -> Generator:
        """It takes the ids of `tokens`, and gives logits over those."""
        raise NotImplementedError

    def require_runnable(self, file: Path) -> None:
        """Refuse a user's file before `open` or `vocabulary` reads it."""
        raise NotImplementedError

    def open(self, file: Path, tokens: TokenSettings | None = None) -> GeneratorFile:
        raise NotImplementedError

    def vocabulary(self, file: Path) -> TokenSettings:
        raise NotImplementedError

    def has_encoder(self, file: Path) -> bool:
        return False

    def install(self, written: Path, folder: Path) -> None:
        """Put what a writer wrote into a result's folder."""
        copy_files(written.iterdir(), folder)

    def usage(self, model: Any, tokens: TokenSettings, folder: Path) -> Usage:
        raise NotImplementedError

    def context_length(self, model: Any) -> int | None:
        return context_length(model)

    def vocabulary_of(self, model: Any, tokenizer: Any) -> TokenSettings:
        head, config = model.get_output_embeddings(), model.generation_config
        size = len(getattr(head, "column_of_token", head.weight))
        lists = config.suppress_tokens, config.begin_suppress_tokens
        return TokenSettings(
            tokenizer if has_encoder(model) else as_trained(tokenizer),
            size,
            self.context_length(model),
            end_tokens(model, tokenizer),
            [[token for token in each or () if token < size] for each in lists],
        )

    def build(self, model: Any, workload: Workload, tokenizer: Any = None) -> "GeneratorArtifact":
        tokens = self.vocabulary_of(model, tokenizer)
        writer = self.writer(model, tokens.tokenizer, workload.calls[0].kwargs)
        writer.write(model, tokens.tokenizer, lambda _: None, (folder := Scratch()).path)
        return GeneratorArtifact(
            model=model,
            workload=workload,
            target=self.target,
            runtime=self,
            writer=writer,
            folder=folder,
            tokens=tokens,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class GeneratorArtifact(Artifact):
    """The files that a generating runtime loads. They are deleted with this object."""

    runtime: GeneratorRuntime
    writer: Writer
    folder: Scratch
    tokens: TokenSettings  # the original's

    @property
    def size(self) -> int:
        return sum(each.stat().st_size for each in self.folder.path.iterdir())

    @property
    def file_name(self) -> str:
        return self.runtime.file_names[0]

    @property
    def replaces_weights(self) -> bool:
        return self.runtime.is_checkpoint

    def generator(self) -> Generator:
        return self.runtime.generator(self.folder.path / self.file_name, self.tokens)

    def runs(self, workload: Workload, at_its_best: bool = False) -> list[Run]:
        return decoding(self.generator, self.target, self.call.kwargs)

    def with_weights(self, model: nn.Module, weights: Weights, tokenizer: Any) -> Self:
        self.writer.write(model, tokenizer, weights, (folder := Scratch()).path)
        return replace(self, model=model, folder=folder)

    def with_model(self, model: nn.Module) -> Self:
        raise ExportError(
            "The weights changed after the cut, so the runtime's files no longer match them. "
            "Shrink the trained model again, and save that result."
        )

    def save(self, folder: Path, options: SaveOptions) -> Saved:
        options.require_none()
        self.runtime.install(self.folder.path, folder)
        return Saved(self.size, [self.runtime.usage(self.model, self.tokens, folder)])

    def saved_in(self, folder: Path, model: nn.Module, precision: str | None) -> Self:
        files = filter(Path.is_file, (folder / name for name in self.runtime.file_names))
        copy_files(files, (own := Scratch()).path)
        return replace(self, model=model, folder=own)


def example_prompts(context: int) -> list[dict[str, str]]:
    """Return a short and a longer text, with which to try the README's code."""
    return [{"prompt": "Hi"}, {"prompt": ("Name a long river. " * 20)[: context // 4]}]


def greedy(
    generator: Generator,
    prompt: Sequence[int],
    source: Source,
    count: int,
    ends: Collection[int],
    suppressed: Sequence[Sequence[int]] = ((), ()),
) -> list[int]:
    def best(logits: Tensor, banned: Sequence[int]) -> int:
        return int(logits.index_fill(0, torch.tensor(banned).long(), -torch.inf).argmax())

    tokens = [best(generator.start(prompt, source, count), [*suppressed[0], *suppressed[1]])]
    while len(tokens) < count and tokens[-1] not in ends:
        tokens.append(best(generator.step(tokens[-1]), suppressed[0]))
    return tokens


def _prompt(length: int) -> list[int]:
    """No kernel's time depends on the tokens."""
    return [1] * length


def decoding(open_model: Callable[[], Generator], target: Target, source: Source) -> list[Run]:
    """Return a function that decodes one token, halfway through the target's generation."""
    generator, length = open_model(), target.prompt_tokens + (target.new_tokens or 0) // 2
    generator.start(_prompt(length), source, 1)

    def run() -> None:
        generator.step(1)
        generator.rewind(length)

    return [run]


def time_first_token(
    generators: Sequence[Generator], target: Target, source: Source
) -> list[Timing]:
    def opener(generator: Generator) -> list[Run]:
        return [partial(generator.start, _prompt(target.prompt_tokens), source, 1)]

    return time_briefly([partial(opener, each) for each in generators], _FIRST_TOKEN_SECONDS)
