"""What the two opinion examples share: parsed sentences, word vectors and choosing an epoch."""

import copy
import json
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.utils import rnn
from transformers import AutoModel, AutoTokenizer

from examples.comparison import jackknifed

VECTORS, WIDTH = "sentence-transformers/all-MiniLM-L6-v2", 384


def word_vectors(words: list[str]) -> Tensor:
    """The mean of each word's pieces in a pretrained input table, standardised."""
    table = AutoModel.from_pretrained(VECTORS).get_input_embeddings().weight.detach()
    tokenizer = AutoTokenizer.from_pretrained(VECTORS)
    pieces = tokenizer(words, add_special_tokens=False).input_ids
    vectors = torch.stack([table[each or [tokenizer.unk_token_id]].mean(0) for each in pieces])
    return (vectors - vectors.mean(0)) / vectors.std(0)


def splits(data: Path | None, generated: Callable[[], list[dict]]) -> list[list[dict]]:
    """Rows with their `vectors`: for training, for validation and for testing."""
    rows = [*map(json.loads, data.read_text("utf-8").splitlines())] if data else generated()
    words = sorted({word for row in rows for word in row["words"]})
    vectors = word_vectors(words) if data else torch.randn(len(words), WIDTH)
    vector_of, parts = dict(zip(words, vectors, strict=True)), [[], [], []]
    # A sentence has a row for each of its targets, and is held out with all of them.
    numbers = pd.Series([row["sentence_id"] for row in rows]).factorize()[0]
    for row, number in zip(rows, numbers, strict=True):
        row["vectors"] = torch.stack([vector_of[word] for word in row["words"]])
        parts[2 if row["split"] == "test" else int(number % 5 == 0)].append(row)
    return parts


def batches(rows: list[dict], size: int) -> list[list[dict]]:
    """In a random order, and each of about one length."""
    order = np.argsort([len(row["words"]) + 4 * np.random.rand() for row in rows])
    starts = np.random.permutation(range(0, len(rows), size))
    return [[rows[n] for n in order[start : start + size]] for start in starts]


def padded(sequences: Iterable, value: float = 0) -> Tensor:
    return rnn.pad_sequence([*map(torch.as_tensor, sequences)], True, value)


def word_inputs(rows: list[dict]) -> tuple[Tensor, Tensor]:
    """The vectors, and a mask of the places that hold a word."""
    is_word = padded(torch.ones(len(row["words"]), dtype=torch.bool) for row in rows)
    return padded(row["vectors"] for row in rows), is_word


def without_padding(layer: nn.RNNBase, x: Tensor, is_word: Tensor) -> Tensor:
    packed = rnn.pack_padded_sequence(x, is_word.sum(1), True, enforce_sorted=False)
    return rnn.pad_packed_sequence(layer(packed)[0], True, total_length=x.shape[1])[0]


def best_epoch(model: nn.Module, epochs: Iterable, score: Callable) -> nn.Module:
    """A copy of the model as it was when it scored best. `epochs` yields after each."""
    versions = [copy.deepcopy(model).eval() for _ in epochs]
    return max(versions, key=lambda each: np.mean(score(each)))


def f1_by_sentence(rows: list[dict], counts: np.ndarray) -> np.ndarray:
    """Values whose mean is the F1, from each row's counts of right, found and wanted answers.

    With a count for each class, it is the macro F1.
    """
    numbers = pd.Series([row["sentence_id"] for row in rows]).factorize()[0]
    sums = np.zeros((numbers.max() + 1, *counts.shape[1:]))
    np.add.at(sums, numbers, counts)
    return jackknifed(sums, lambda total: np.mean(2 * total[0] / (total[1] + total[2])))
