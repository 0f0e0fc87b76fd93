"""Questions with their contexts and answers, cut into windows that fit the model."""

import ast
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from secateurs._audit.task_metrics.interface import TaskContext, Window
from secateurs._data.calls import output_names
from secateurs._errors import SecateursError
from secateurs._inputs.examples.texts import text_in
from secateurs._inputs.tokenized import texts_and_labels

METRICS = ("squad_f1", "exact_match")
_OVERLAP = 128  # tokens that two windows share, so that one of them holds the whole answer
_MOST_CHARACTERS = 1_000_000  # of one context


def answers_questions(model: nn.Module, metric: Any) -> bool:
    has_head = any("ForQuestionAnswering" in type(each).__name__ for each in model.modules())
    return has_head or "start_logits" in output_names(model) or metric in METRICS


def question_windows(data: Any, context: TaskContext) -> list[list[Window]] | None:
    """Return each question's windows, or None if the data is not questions with their contexts."""
    is_table = isinstance(data, list) or hasattr(data, "column_names")  # as of `datasets`
    if is_table and len(data) and isinstance(data[0], Mapping) and "question" in data[0]:
        pairs = [(each.get("question"), each.get("context")) for each in data]
        labels = [each.get("answers", each.get("answer")) for each in data]
    elif found := texts_and_labels(data, has_word_labels=False):
        pairs, labels = found[0], found[1] or [None] * len(found[0])
    else:
        return None
    answers: list[Any] = [read_answers(f"Example {n}", each) for n, each in enumerate(labels)]
    answers = answers if any(answers) else [None] * len(pairs)
    return [
        [*_windows(f"Example {number}", pair, own, context)]
        for number, (pair, own) in enumerate(zip(pairs, answers, strict=True))
    ]


def read_answers(location: str, cell: Any) -> list[str]:
    """Read a text, a list of texts, or either of SQuAD's two forms. None of them is no answer."""
    if isinstance(cell, str) and cell.startswith(("{", "[")):
        # A CSV file holds such a cell as Python printed it, perhaps with NumPy's arrays.
        printed = re.sub(r"array\((?=\[)|(?<=\]),\s+dtype=\w+\)|(?<=\])\)(?=[,}])", "", cell)
        with suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
            cell = ast.literal_eval(printed)
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, Mapping) and "text" in cell:
        return read_answers(location, cell["text"])
    if isinstance(cell, list | tuple):
        return [text for each in cell for text in read_answers(location, each)]
    is_missing = cell is None or cell != cell  # pandas marks it with NaN
    return [] if is_missing or not text_in(location, cell).strip() else [str(cell)]


def _windows(
    location: str, pair: Any, answers: list[str] | None, context: TaskContext
) -> Iterator[Window]:
    if not isinstance(pair, tuple):
        raise SecateursError(f"{location} must be a pair of a question and its context.")
    question, text = (text_in(location, each) for each in pair)
    if len(question) + len(text) > _MOST_CHARACTERS:
        raise SecateursError(
            f"{location} has over {_MOST_CHARACTERS:,} characters. Give each question the passage "
            "that it is about."
        )
    tokenizer = context.tokenizer
    if not tokenizer.is_fast:
        raise SecateursError("Finding answers in a text takes a fast tokenizer, which has offsets.")
    asked, offsets = tokenizer(
        [question, text], add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )["offset_mapping"]
    if len(asked) > (most := context.longest // 2):
        question, asked = question[: asked[most][0]], asked[:most]
    room = max(context.longest - len(asked) - tokenizer.num_special_tokens_to_add(pair=True), 1)
    if len(offsets) <= room:
        yield Window(question, text, answers)
        return
    overlap = min(_OVERLAP, room // 2)
    for start in range(0, len(offsets) - overlap, room - overlap):
        inside = offsets[start : start + room]
        yield Window(question, text[inside[0][0] : inside[-1][1]], answers)
