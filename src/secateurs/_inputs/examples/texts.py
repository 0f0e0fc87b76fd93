"""Tokenizing texts, pairs of texts, lists of words and a language model's running text."""

from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from secateurs._errors import SecateursError
from secateurs._inputs.files.table import Row
from secateurs._inputs.models.preprocessing import Preprocessing
from secateurs._inputs.prompts import prompted

IGNORED_LABEL = -100
WINDOWS_PER_PASSAGE = 4
_CHARACTERS_PER_TOKEN, _MOST_CHARACTERS_PER_TOKEN = 4, 100


def tokenize(preprocessing: Preprocessing, rows: list[Row]) -> Any:
    """Tokenize a batch of rows. Each holds a text, a pair of texts, or a list of words."""
    tokenizer = preprocessing.processor
    is_split = isinstance(rows[0][1][0], list)
    prefix = " " if is_split and needs_prefix_space(tokenizer) else ""

    def read(location: str, cell: Any) -> Any:
        if is_split:
            return _words(location, cell, prefix)
        text = clipped(text_in(location, cell), tokenizer, preprocessing.max_length)
        return prompted(text, preprocessing.prompts)

    texts = ([read(location, cell) for cell in cells] for location, cells in rows)
    return tokenizer(
        *map(list, zip(*texts, strict=True)),
        is_split_into_words=is_split,
        padding=True,
        truncation=True,
        max_length=preprocessing.max_length,
        return_tensors="pt",
    )


def clipped(text: str, tokenizer: Any, max_length: int | None) -> str:
    """Cut off what truncation is sure to drop. A tokenizer takes over 100 bytes a character."""
    most = _MOST_CHARACTERS_PER_TOKEN * (max_length or tokenizer.model_max_length)
    return text[-most:] if tokenizer.truncation_side == "left" else text[:most]


def needs_prefix_space(tokenizer: Any) -> bool:
    """Whether a word needs a space in front to get the tokens that it has within a sentence.

    Byte-level tokenizers do, such as RoBERTa's. Their `add_prefix_space` setting has the same
    effect, but the generic tokenizer class ignores it.
    """
    probes = ["a b", "a", "b", " b"]
    joined, first, bare, spaced = tokenizer(probes, add_special_tokens=False)["input_ids"]
    return joined != first + bare and joined == first + spaced


def token_labels(tokens: Any, rows: list[Row], labels: list[Any]) -> Tensor:
    """Give each word's label to its first token, and mark the other tokens as ignored."""
    aligned = torch.full_like(tokens["input_ids"], IGNORED_LABEL)
    for row, ((location, (words, *_)), tags) in enumerate(zip(rows, labels, strict=True)):
        if not (isinstance(words, list) and isinstance(tags, list) and len(words) == len(tags)):
            raise SecateursError(f"{location} needs a list of words, and a label for each of them.")
        word_ids = tokens.word_ids(row)
        for word in set(word_ids) - {None}:
            aligned[row, word_ids.index(word)] = tags[word]
    return aligned


def passages(preprocessing: Preprocessing, rows: Iterable[Row]) -> Iterator[Row]:
    """Cut running text into pieces of a few windows, which can be sampled before tokenizing."""
    assert preprocessing.max_length is not None
    size = WINDOWS_PER_PASSAGE * _CHARACTERS_PER_TOKEN * preprocessing.max_length
    text = location = ""
    for location, cells in rows:
        text += "".join(f"{text_in(location, cell)}\n" for cell in cells)
        start = 0
        while len(text) - start >= size:
            space = text.rfind(" ", start + size // 2, start + size)
            end = space if space > 0 else start + size
            yield location, [text[start:end]]
            start = end
        text = text[start:]
    if text:
        yield location, [text]


def windows(preprocessing: Preprocessing, rows: Iterable[Row]) -> Iterator[tuple[Any, Tensor]]:
    """Yield a language model's windows of `max_length` tokens, which are also its labels."""
    assert preprocessing.max_length is not None
    tokenizer = preprocessing.processor
    start = _start_tokens(tokenizer)
    length = max(1, preprocessing.max_length - len(start))
    pending: list[int] = []

    def next_window() -> tuple[Any, Tensor]:
        window = torch.tensor([start + pending[:length]])
        del pending[:length]
        return {"input_ids": window}, window

    for _, (text,) in rows:
        pending += tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        while len(pending) >= length:
            yield next_window()
    if pending and len(start + pending) > 1:
        yield next_window()


def _start_tokens(tokenizer: Any) -> list[int]:
    """The tokens, such as BOS, that the tokenizer puts in front of every text."""
    encoded = tokenizer("a b", return_special_tokens_mask=True)
    return encoded["input_ids"][: len([*takewhile(bool, encoded["special_tokens_mask"])])]


def text_in(location: str, cell: Any) -> str:
    if not isinstance(cell, str | int | float):
        raise SecateursError(f"{location} has {str(cell)[:60]} where a text should be.")
    return str(cell)


def _words(location: str, cell: Any, prefix: str) -> list[str]:
    if not isinstance(cell, list):
        raise SecateursError(f"{location} has {str(cell)[:60]!r} where a list of words should be.")
    words = (text_in(location, word) for word in cell)
    return [word if word.startswith(prefix) else prefix + word for word in words]
