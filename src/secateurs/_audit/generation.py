"""Comparing two generators: token by token on given texts, and by what they write themselves."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secateurs._audit.findings.quality import no_pass_at_chance, verdict_figures
from secateurs._audit.metrics.paired import Paired, paired_sums
from secateurs._audit.task_metrics.interface import Prediction, TaskContext, TaskScore
from secateurs._audit.task_metrics.speech import WER
from secateurs._data.decoders import Passage
from secateurs._errors import SecateursError, option, summarise
from secateurs._extras import optional
from secateurs._progress import Progress
from secateurs._report.figures import (
    Answers,
    Figures,
    GenerationFigures,
    ModelFigures,
    TaskMetric,
    Verdict,
    merged,
)
from secateurs._runtimes.generation import (
    Generator,
    GeneratorArtifact,
    Scorer,
    TokenSettings,
    greedy,
    time_first_token,
)
from secateurs._runtimes.target import Target

METRICS = "divergence", "perplexity", "agreement"
MOST_TOKENS = 8192  # that are compared
_PROMPTS, _ANSWER_TOKENS = 6, 64
_SHOWN_CHARACTERS = 200
_GRAM, _LOOPING_SHARE = 4, 0.5  # An answer loops if this share of its runs of tokens came before.
_ROWS_AT_ONCE = 64
_AT_CHANCE = (
    "The original gets no word right, so the transcripts are probably not those of the audio."
)
_UNTIMED = "It was not timed, since its runtime does not run here. transformers gave these figures."
_CHECKED_TOKENS, _FAITHFUL = 24, 2e-3  # a mean KL divergence that 16-bit arithmetic stays below


def read_metric(metric: Any, transcribes: bool) -> str:
    if metric == WER.name and transcribes:
        optional("jiwer")
    elif metric not in (None, *METRICS):
        raise SecateursError(
            f"Generation is judged by one of {METRICS}, or for speech with a tokenizer by "
            f"'{WER.name}', but got {option('metric', metric)}."
        )
    return metric or METRICS[0]


@dataclass(frozen=True)
class TokenScores:
    """For each passage, an array with a value for each token."""

    divergences: list[np.ndarray]
    agreements: list[np.ndarray]
    losses: tuple[list[np.ndarray], list[np.ndarray]]  # of both models, on the text's next token

    @property
    def divergence(self) -> float:
        return float(np.concatenate(self.divergences).mean())

    def compared(self, metric: str) -> Paired:
        def sums(arrays: list[np.ndarray]) -> list[np.ndarray]:
            return [np.array([each.sum() for each in arrays]), np.array([*map(len, arrays)], float)]

        if metric == "perplexity":
            before, after = map(sums, self.losses)
            return paired_sums(lambda x, n: np.exp(x / n), before, after, lower_is_better=True)
        if metric == "divergence":
            after = sums(self.divergences)
            return paired_sums(np.divide, [0 * after[0], after[1]], after, lower_is_better=True)
        after = sums(self.agreements)
        return paired_sums(np.divide, [after[1], after[1]], after, trials=after[1].sum())


def score_tokens(
    original: Scorer, candidate: Scorer, passages: Sequence[Passage], progress: Progress
) -> TokenScores:
    columns: list[list[np.ndarray]] = [[], [], [], []]
    for passage in progress.over(passages, "Comparing the predictions of each token"):
        old, new = (
            each.logits(passage.ids[:-1].tolist(), passage.source) for each in (original, candidate)
        )
        if old.shape != new.shape:
            raise SecateursError(
                f"The original has {old.shape[1]:,} tokens and the candidate {new.shape[1]:,}, so "
                "their predictions cannot be compared."
            )
        parts = (each.split(_ROWS_AT_ONCE) for each in (old, new, passage.ids[1:]))
        scores = torch.cat([_scores(*each) for each in zip(*parts, strict=True)], 1)
        for column, values in zip(columns, scores.double().numpy(), strict=True):
            column.append(values)
    return TokenScores(columns[0], columns[1], (columns[2], columns[3]))


def _scores(old: Tensor, new: Tensor, following: Tensor) -> Tensor:
    old, new = old.float().log_softmax(1), new.float().log_softmax(1)
    divergence = (old.exp() * (old - new).masked_fill(old.isinf(), 0)).sum(1).clamp(min=0)
    losses = (-each.gather(1, following[:, None])[:, 0] for each in (old, new))
    return torch.stack([divergence, (old.argmax(1) == new.argmax(1)).float(), *losses])


def quality_figures(
    scores: TokenScores,
    answers: Sequence[Answers],
    metric: str,
    max_drop: float,
    paired: Paired | None = None,
) -> Figures:
    """`paired` holds the metric, if that is not one of the tokens' scores."""
    divergences, perplexity = np.concatenate(scores.divergences), scores.compared("perplexity")
    figures = merged(
        verdict_figures(metric, paired or scores.compared(metric), max_drop),
        Figures(
            task="generation",
            examples=len(scores.divergences),
            predictions=len(divergences),
            churn=1 - scores.compared("agreement").candidate,
            divergence=scores.divergence,
            original=ModelFigures(metrics={"perplexity": perplexity.original}),
            candidate=ModelFigures(metrics={"perplexity": perplexity.candidate}),
        ),
    )
    if not np.isfinite(divergences).all():
        note = "A model's logits hold NaN or infinity."
        return replace(figures, verdict="fail", best_verdict="fail", notes=(note,))
    tail = np.quantile(divergences, [0.99, 1]).tolist()
    generation = GenerationFigures(
        tokens=len(divergences), divergence_p99=tail[0], divergence_max=tail[1], answers=(*answers,)
    )
    return _unless_it_loops(replace(figures, generation=generation), answers)


def _unless_it_loops(figures: Figures, answers: Sequence[Answers]) -> Figures:
    """Small models loop now and then, so one more such answer than the original's is no proof."""
    before, after = (
        sum(getattr(x, f"{side}_loops") for x in answers) for side in ("original", "candidate")
    )
    if after <= before:
        return figures
    best: Verdict = "fail" if 2 * (after - before) >= len(answers) else "undecided"
    figures, fails = replace(figures, best_verdict=best), "fail" in (figures.verdict, best)
    note = (
        f"The candidate repeats itself in {after} of {len(answers)} answers, and the original in "
        f"{before}, so it {'fails' if fails else 'cannot pass'} whatever its metric."
    )
    verdict: Verdict = "fail" if fails else "undecided"
    return replace(figures, verdict=verdict, examples_needed=None, notes=(*figures.notes, note))


def loops(tokens: Sequence[int]) -> bool:
    runs = [tuple(tokens[n : n + _GRAM]) for n in range(len(tokens) - _GRAM + 1)]
    return len(runs) > 2 * _GRAM and len({*runs}) <= (1 - _LOOPING_SHARE) * len(runs)


@dataclass(frozen=True)
class Comparison:
    """What two generators are compared on."""

    passages: Sequence[Passage]
    tokens: TokenSettings
    window: int
    metric: str
    max_drop: float
    show_examples: bool  # The answers quote the user's texts.
    transcribes: bool

    def figures(
        self,
        scored: Scorer,
        generators: tuple[Generator, Generator],
        target: Target | None,
        progress: Progress,
        faults: Sequence[str],
    ) -> Figures:
        """`scored` is the original too, in the form that predicts the texts most exactly.

        `faults` are those of the candidate's tokenizer, end tokens and chat templates. Without
        a target, nothing is timed.
        """
        scores = score_tokens(scored, generators[1], self.passages, progress)
        answers = [*answer_prompts(generators, self.passages, self.tokens, self.window, progress)]
        if self.metric == WER.name:
            score = self.word_errors(generators, progress)
            figures = quality_figures(scores, answers, self.metric, self.max_drop, score.paired)
            figures = replace(figures, labelled=self._has_transcripts)
            figures = no_pass_at_chance(figures, _AT_CHANCE if score.at_chance else None)
        else:
            figures = quality_figures(scores, answers, self.metric, self.max_drop)
            if self.transcribes:
                figures = merged(figures, self._word_error_figures(generators, progress))
        if faults:
            note = f"The candidate fails whatever its metric, because {'; and '.join(faults)}."
            figures = replace(figures, verdict="fail", best_verdict="fail", examples_needed=None)
            figures = replace(figures, notes=(note, *figures.notes))
        if figures.generation and not self.show_examples:
            figures = replace(figures, generation=replace(figures.generation, answers=()))
        if target is None:
            return merged(figures, Figures(notes=(_UNTIMED,)))
        progress.say("Timing the first token")
        first = time_first_token(generators, target, self.passages[0].source)[1]
        # The ratio is a median over paired rounds, so the original's time is derived from it.
        before, after = (
            ModelFigures(first_token_ms=first.latency_ms * x) for x in (first.speedup, 1)
        )
        return merged(figures, Figures(original=before, candidate=after))

    def word_errors(self, generators: tuple[Generator, Generator], progress: Progress) -> TaskScore:
        """Where no recording has a transcript, the original's own count as right."""
        optional("jiwer")
        tokens, predictions = self.tokens, []
        judged = [each for each in self.passages if each.transcript is not None] or self.passages
        for passage in progress.over(judged, "Transcribing the recordings with both models"):
            prompt = passage.ids[: passage.prompt].tolist()
            settings = self.window - len(prompt), tokens.end_tokens, tokens.suppressed
            heard = (greedy(each, prompt, passage.source, *settings) for each in generators)
            old, new = (tokens.tokenizer.decode(x, skip_special_tokens=True) for x in heard)
            predictions.append(Prediction(passage.transcript, old, new))
        return WER.score(predictions, TaskContext())

    @property
    def _has_transcripts(self) -> bool:
        return any(each.transcript is not None for each in self.passages)

    def _word_error_figures(
        self, generators: tuple[Generator, Generator], progress: Progress
    ) -> Figures:
        try:
            paired = self.word_errors(generators, progress).paired
        except SecateursError as error:
            return Figures(notes=(f"The word error rate was not measured. {error}",))
        figures = paired.original, paired.candidate, paired.drop, paired.interval
        return Figures(task_metric=TaskMetric(WER.name, *figures, self._has_transcripts))


def require_faithful(artifact: GeneratorArtifact, reference: Scorer, passage: Passage) -> None:
    """Compare the float file with PyTorch: on a prompt, and then on tokens that use the cache."""
    ids, generator = passage.ids[:_CHECKED_TOKENS].tolist(), artifact.generator()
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
            f"{artifact.file_name} cannot express this model: in float, its "
            f"predictions diverge from PyTorch's by {divergence:.3g} nats. The model has a step "
            "that the format lacks. Use ONNX Runtime without new_tokens, which exports any "
            "forward pass."
        )


def answer_prompts(
    generators: tuple[Generator, Generator],
    passages: Sequence[Passage],
    tokens: TokenSettings,
    window: int,
    progress: Progress,
) -> Iterator[Answers]:
    tokenizer, ends = tokens.tokenizer, tokens.end_tokens

    def text(ids: Sequence[int]) -> str:
        return (
            tokenizer.decode(ids, skip_special_tokens=True)
            if tokenizer
            else " ".join(map(str, ids))
        )

    with_room = [each for each in passages if each.prompt < window][:_PROMPTS]
    for passage in progress.over(with_room, "Generating answers with both models"):
        prompt, count = (
            passage.ids[: passage.prompt].tolist(),
            min(_ANSWER_TOKENS, window - passage.prompt),
        )
        old, new = (
            greedy(each, prompt, passage.source, count, ends, tokens.suppressed)
            for each in generators
        )
        shown = passage.source["input_ids"][0].tolist() if "input_ids" in passage.source else prompt
        yield Answers(
            text(shown).strip()[-_SHOWN_CHARACTERS:], text(old), text(new), loops(old), loops(new)
        )
