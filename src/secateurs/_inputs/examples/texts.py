"""Texts as a model's tokens."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from secateurs._errors import SecateursError
from secateurs._inputs.files.table import Row
from secateurs._inputs.models.preprocessing import Preprocessing

IGNORED = -100
WINDOWS_EACH_PASSAGE = 4
_CHARACTERS_EACH_TOKEN = 4


def encoded(known: Preprocessing, rows: list[Row]) -> Any:
    """A row holds a text, a pair of texts, or a list of words."""
    as_words = isinstance(rows[0][1][0], list)
    read = _words if as_words else _text
    columns = zip(*([read(where, cell) for cell in cells] for where, cells in rows), strict=True)
    return known.processor(
        *map(list, columns),
        is_split_into_words=as_words,
        padding=True,
        truncation=True,
        max_length=known.max_length,
        return_tensors="pt",
    )


def token_labels(tokens: Any, rows: list[Row], labels: list[Any]) -> Tensor:
    """A word's label goes to its first token."""
    spread = torch.full_like(tokens["input_ids"], IGNORED)
    for number, ((where, (words, *_)), own) in enumerate(zip(rows, labels, strict=True)):
        if not (isinstance(words, list) and isinstance(own, list) and len(words) == len(own)):
            raise SecateursError(f"{where} needs a list of words, and a label for each of them.")
        word_ids = tokens.word_ids(number)
        for word in set(word_ids) - {None}:
            spread[number, word_ids.index(word)] = own[word]
    return spread


def passages(known: Preprocessing, rows: Iterable[Row]) -> Iterator[Row]:
    """The running text in pieces of a few windows, which can be sampled before any is tokenised."""
    assert known.max_length is not None
    size = WINDOWS_EACH_PASSAGE * _CHARACTERS_EACH_TOKEN * known.max_length
    text = where = ""
    for where, cells in rows:
        text += "".join(f"{_text(where, cell)}\n" for cell in cells)
        start = 0
        while len(text) - start >= size:
            space = text.rfind(" ", start + size // 2, start + size)
            end = space if space > 0 else start + size
            yield where, [text[start:end]]
            start = end
        text = text[start:]
    if text:
        yield where, [text]


def windows(known: Preprocessing, rows: Iterable[Row]) -> Iterator[tuple[Any, Tensor]]:
    """For a language model, whose labels are its inputs."""
    length = known.max_length
    assert length is not None
    waiting: list[int] = []

    def taken() -> tuple[Any, Tensor]:
        window = torch.tensor([waiting[:length]])
        del waiting[:length]
        return {"input_ids": window}, window

    for _, (text,) in rows:
        waiting += known.processor(text, add_special_tokens=False, verbose=False)["input_ids"]
        while len(waiting) >= length:
            yield taken()
    if len(waiting) > 1:
        yield taken()


def _text(where: str, cell: Any) -> str:
    if not isinstance(cell, str | int | float):
        raise SecateursError(f"{where} has {str(cell)[:60]} where a text should be.")
    return str(cell)


def _words(where: str, cell: Any) -> list[str]:
    if not isinstance(cell, list):
        raise SecateursError(f"{where} has {str(cell)[:60]!r} where a list of words should be.")
    return [_text(where, word) for word in cell]
