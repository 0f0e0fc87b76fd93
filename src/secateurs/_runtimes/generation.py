"""What the search needs from a runtime that generates tokens with a KV cache, and its timing."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from secateurs._fit.weight_types import Rounded, WeightType
from secateurs._runtimes.machine import CpuLoad
from secateurs._runtimes.target import Target
from secateurs._runtimes.timing import Run, Timing, TimingPair, time_side_by_side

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


class GeneratorFormat(Protocol):
    """Writes one model's files for a runtime. Creating one refuses a model that it cannot hold."""

    file_name: str
    float_type: WeightType
    types: Sequence[WeightType]
    holds_uneven_widths: bool
    renumbers_tokens: bool  # whether a cut vocabulary is written without its gaps

    def write(self, model: Any, tokenizer: Any, weights: Weights, folder: Path) -> None:
        """`model` is the original or a cut of it."""

    def open(self, folder: Path) -> Generator:
        """The generator takes the original's ids, and gives logits over its vocabulary."""


def greedy(
    generator: Generator, prompt: Sequence[int], source: Source, count: int, ends: Collection[int]
) -> list[int]:
    tokens = [int(generator.start(prompt, source, count).argmax())]
    while len(tokens) < count and tokens[-1] not in ends:
        tokens.append(int(generator.step(tokens[-1]).argmax()))
    return tokens


def _prompt(length: int) -> list[int]:
    """No kernel's time depends on the tokens."""
    return [1] * length


def decoding(open_model: Callable[[], Generator], target: Target, source: Source) -> Run:
    """Return a function that decodes one token, halfway through the target's generation."""
    generator, length = open_model(), target.prompt_tokens + (target.new_tokens or 0) // 2
    generator.start(_prompt(length), source, 1)

    def run() -> None:
        generator.step(1)
        generator.rewind(length)

    return run


def time_decoding(
    models: Sequence[Callable[[], Generator]],
    target: Target,
    source: Source,
    seconds: float | None = None,
) -> TimingPair:
    load = CpuLoad(target)
    timings = time_side_by_side([partial(decoding, x, target, source) for x in models], seconds)
    return TimingPair(timings[0], timings[-1], was_busy=load.was_high())


def time_first_token(
    generators: Sequence[Generator], target: Target, source: Source, seconds: float
) -> list[Timing]:
    def opener(generator: Generator) -> Run:
        return partial(generator.start, _prompt(target.prompt_tokens), source, 1)

    return time_side_by_side([partial(opener, each) for each in generators], seconds)
