"""SQuAD's F1 and exact match, for models that answer a question with a span of its context."""

import re
import string
from collections import Counter
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secateurs._audit.metrics.paired import paired_means, paired_outcomes
from secateurs._audit.task_metrics.interface import (
    BatchOutputs,
    MetricDefinition,
    Prediction,
    TaskContext,
    TaskScore,
)
from secateurs._errors import SecateursError

_LONGEST_ANSWER = 30  # tokens, as in SQuAD's usual evaluation
_CHANCE = 0.1  # the F1 that random spans stay below


def _require_questions(context: TaskContext) -> None:
    if not context.windows:
        raise SecateursError(
            "squad_f1 and exact_match need the raw texts. Pass pairs of a question and its context "
            "as the data, and the model's tokenizer as tokenizer=."
        )


def _read(outputs: BatchOutputs, context: TaskContext) -> list[Prediction]:
    """Each row is one window of a context. Its answer is the best span in that window."""
    assert outputs.batch.index is not None
    sides, found = [*map(_span_logits, (outputs.original, outputs.candidate))], []
    for row, index in enumerate(outputs.batch.index.tolist()):
        question, text, answers = context.windows[index]
        tokens = context.tokenizer(question, text, truncation=True, max_length=context.longest)
        length, pads_left = len(tokens["input_ids"]), context.tokenizer.padding_side == "left"
        read = slice(-length, None) if pads_left else slice(length)
        old, new = (_best_span(x[0][row, read], x[1][row, read], tokens, text) for x in sides)
        found.append(Prediction(answers, old, new))
    return found


def _span_logits(outputs: dict[str, Tensor]) -> list[Tensor]:
    named = [outputs[name] for name in ("start_logits", "end_logits") if name in outputs]
    logits = (named or [*outputs.values()])[:2]
    if [each.ndim for each in logits] != [2, 2]:
        raise SecateursError(
            "A model that answers questions returns start_logits and end_logits, each of shape "
            f"(examples, tokens), but this one returned {[[*x.shape] for x in outputs.values()]}."
        )
    return logits


def _best_span(start: Tensor, end: Tensor, tokens: Any, text: str) -> tuple[float, str, float]:
    """The span's score and its text, and the first token's score, which stands for no answer."""
    in_context = torch.tensor([each == 1 for each in tokens.sequence_ids()])
    allowed = (in_context[:, None] & in_context).triu().tril(_LONGEST_ANSWER - 1)
    scores = (start[:, None].float() + end.float()).masked_fill(~allowed, -torch.inf)
    # Several tokens may stand for one of the candidate's, so a tie goes to the longest span.
    first, from_last = divmod(int(scores.flip(1).argmax()), len(end))
    last, offsets = len(end) - 1 - from_last, tokens.encodings[0].offsets
    span = text[offsets[first][0] : offsets[last][1]] if allowed.any() else ""
    return float(scores[first, last]), span, float(start[0] + end[0])


def _words(answer: str) -> list[str]:
    """SQuAD compares answers in lower case, without punctuation and articles."""
    bare = answer.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(a|an|the)\b", " ", bare).split()


def _marks(answer: str, references: list[str]) -> tuple[float, bool]:
    """An answer's F1 against its closest reference, and whether it matches one exactly."""
    words = _words(answer)
    expected = [*filter(None, map(_words, references))] or [[]]
    if words in expected:
        return 1.0, True
    shared = [((Counter(words) & Counter(each)).total(), len(each)) for each in expected]
    return max(2 * common / (len(words) + length) for common, length in shared), False


def _score(name: str, predictions: list[Prediction], context: TaskContext) -> TaskScore:
    assert context.queries is not None
    questions: dict[int, list[Prediction]] = {}
    for each in predictions:
        questions.setdefault(context.queries[each.index], []).append(each)
    # A model may decline to answer only if the data has questions without an answer.
    may_decline = any(answers == [] for *_, answers in context.windows)

    def answer(spans: list[tuple[float, str, float]]) -> str:
        score, text, _ = max(spans, key=lambda span: span[0])
        return "" if may_decline and min(span[2] for span in spans) > score else text

    marks = []
    for windows in questions.values():
        old, new = answer([x.original for x in windows]), answer([x.candidate for x in windows])
        references = [old] if windows[0].label is None else windows[0].label
        marks.append([_marks(old, references), _marks(new, references)])
    f1, exact = np.array(marks).T
    both = {
        "squad_f1": paired_means(f1[0], f1[1], trials=len(marks)),
        "exact_match": paired_outcomes(exact[0], exact[1]),
    }
    return TaskScore(both[name], at_chance=f1[0].mean() < _CHANCE, others=both)


SQUAD_F1, EXACT_MATCH = (
    MetricDefinition(
        name,
        "question_answering",
        "questions",
        _read,
        partial(_score, name),
        require=_require_questions,
    )
    for name in ("squad_f1", "exact_match")
)
