"""The figures of two generators: their quality on held-out passages, and their times."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from secateurs._audit.costs.timed import BUSY
from secateurs._data.decoders import Passage
from secateurs._generation.audit import answer_prompts, quality_figures, score_tokens
from secateurs._progress import Progress
from secateurs._report.figures import Figures, ModelFigures, TargetFigures, merged
from secateurs._runtimes.generation import Generator, Scorer, Source, time_first_token
from secateurs._runtimes.machine import local_machine
from secateurs._runtimes.target import Target
from secateurs._runtimes.timing import TimingPair

_FIRST_TOKEN_SECONDS = 1.5


@dataclass(frozen=True)
class Comparison:
    """What two generators are compared on."""

    passages: Sequence[Passage]
    tokenizer: Any
    ends: Collection[int]
    window: int
    metric: str
    max_drop: float

    def figures(
        self, scored: Scorer, writing: Generator, candidate: Generator, progress: Progress
    ) -> Figures:
        """`scored` and `writing` are the original: for the texts, and for its own answers."""
        scores = score_tokens(scored, candidate, self.passages, progress)
        arguments = self.passages, self.tokenizer, self.ends, self.window, progress
        answers = [*answer_prompts((writing, candidate), *arguments)]
        return quality_figures(scores, answers, self.metric, self.max_drop)


def time_figures(
    timing: TimingPair, generators: Sequence[Generator], target: Target, source: Source
) -> Figures:
    machine, first = (
        local_machine(target),
        time_first_token(generators, target, source, _FIRST_TOKEN_SECONDS),
    )
    # The ratios are medians over paired rounds, so the original's times are derived from them.
    latency, waited = timing.candidate.latency_ms, first[1].latency_ms
    before, after = (
        ModelFigures(latency_ms=ms, tokens_per_second=1e3 / ms, first_token_ms=first_ms)
        for ms, first_ms in (
            (latency * timing.speedup, waited * first[1].speedup),
            (latency, waited),
        )
    )
    where = TargetFigures(
        runtime=target.runtime,
        device=target.device,
        batch_size=1,
        threads=machine.threads,
        cpu=machine.cpu,
        cpu_features=machine.cpu_features,
        prompt_tokens=target.prompt_tokens,
        new_tokens=target.new_tokens,
    )
    figures = Figures(
        speedup=timing.speedup, speedup_interval=timing.candidate.speedup_interval, target=where
    )
    return merged(
        figures, Figures(original=before, candidate=after, notes=(BUSY,) * timing.was_busy)
    )
