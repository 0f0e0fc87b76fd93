"""The data of `audit` and `shrink`, prepared for the task's own metric."""

from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import Dataset, IterableDataset, default_collate

from secateurs._audit.findings.quality import AuditOptions
from secateurs._audit.findings.subgroups import require_one_each
from secateurs._audit.task_metrics.choice import TaskScoring, choose_scoring, task_context
from secateurs._audit.task_metrics.interface import TaskContext
from secateurs._audit.task_metrics.label_tensors import as_label_tensor
from secateurs._audit.task_metrics.pair_scores import are_embeddings
from secateurs._audit.task_metrics.recorder import readable_outputs
from secateurs._data.batches import Reader, Unpack
from secateurs._data.calls import Forward, as_call, checked_outputs
from secateurs._data.models import throwaway
from secateurs._data.sources import is_shuffled
from secateurs._errors import SecateursError
from secateurs._inputs.decoder_inputs import adding_decoder_inputs
from secateurs._inputs.questions import answers_questions, question_windows
from secateurs._inputs.tokenized import TokenizedTexts, for_model, tokenized

PAIR_METRICS = ("spearman", "mrr", "ndcg@10")


@dataclass(frozen=True)
class TaskData:
    """The user's arguments, with texts tokenized and with transcripts and boxes as tensors."""

    data: Any
    eval_data: Any
    unpack: Unpack | None
    scoring: TaskScoring | None
    rows: int | list[int] = 1  # that each of the user's examples became

    def for_rows(self, asked: AuditOptions) -> AuditOptions:
        """Repeat what the user gave for each example, so that it aligns with the rows."""
        if isinstance(self.rows, list):
            require_one_each(asked.subgroups, len(self.rows))
        groups = {name: np.repeat(each, self.rows) for name, each in asked.subgroups.items()}
        shown = asked.shown
        if isinstance(shown, list):
            shown = np.repeat(np.array([*map(str, shown)], object), self.rows).tolist()
        return replace(asked, subgroups=groups, shown=shown)


def read_task_data(
    read: Reader,
    data: Any,
    eval_data: Any,
    metric: Any,
    queries: Any,
    tokenizer: Any,
    class_names: Mapping[int, str] | None = None,
) -> TaskData:
    """Choose the task metric, and convert the texts and labels to the tensors that it needs."""
    model, forward, unpack = read.model, read.forward, read.unpack
    context = task_context(
        model, _query_numbers(queries), checked_tokenizer(tokenizer), class_names or {}
    )
    if queries is not None and is_shuffled(data if eval_data is None else eval_data):
        raise SecateursError(
            "A DataLoader that shuffles cannot be matched with queries. Pass its .dataset, or a "
            "loader with shuffle=False."
        )
    if tokenizer is not None and answers_questions(model, metric):
        return _question_data(read, data, eval_data, metric, context)
    parts = [tokenized(each, model, forward, context) for each in (data, eval_data)]
    halved = [_are_embedded_pairs(each, model, forward, metric) for each in parts]
    parts = [part.halves() if halve else part for part, halve in zip(parts, halved, strict=True)]
    rows = 2 if halved[0 if eval_data is None else 1] else 1
    if context.queries is not None:
        context = replace(context, queries=np.repeat(context.queries, rows))
    scoring = choose_scoring(metric, model, context, embeds_pairs=rows == 2)
    # A metric function gets the data as the user gave it.
    if scoring and scoring.definition.name in ("map", "wer") and not callable(metric):
        if unpack is None:
            parts = [_with_label_tensors(each) for each in parts]
        unpack = partial(_unpack_with_label_tensor, read)
        if scoring.definition.name == "wer" and tokenizer is not None:
            unpack = adding_decoder_inputs(replace(read, unpack=unpack))
    return TaskData(parts[0], parts[1], unpack, scoring, rows)


def _question_data(
    read: Reader, data: Any, eval_data: Any, metric: Any, context: TaskContext
) -> TaskData:
    """Each window of a context becomes an example, and those of one question stay together."""
    if context.queries is not None:
        raise SecateursError("Queries are for ranking, but this model answers questions.")
    parts, judged = [], None
    for each in (data, eval_data):
        judged = judged if each is None else question_windows(each, context)
        pairs = [window[:2] for own in judged or () for window in own] if each is not None else []
        parts.append(for_model(pairs, None, read.model, read.forward, context) if pairs else each)
    rows = [*map(len, judged or ())]
    if judged:
        windows = [window for own in judged for window in own]
        context = replace(context, queries=np.arange(len(rows)).repeat(rows), windows=windows)
    scoring = choose_scoring(metric, read.model, context, embeds_pairs=False)
    return TaskData(parts[0], parts[1], read.unpack, scoring, rows or 1)


def checked_tokenizer(given: Any) -> Any:
    tokenizer = getattr(given, "tokenizer", given)  # a speech processor holds one
    if given is not None and not (callable(tokenizer) and hasattr(tokenizer, "all_special_ids")):
        raise SecateursError(
            f"tokenizer must be a Hugging Face tokenizer, but got a {type(given).__name__}. "
            "Load one with transformers.AutoTokenizer.from_pretrained."
        )
    return tokenizer


def _query_numbers(given: Any) -> np.ndarray | None:
    """Number the queries in the order in which they first appear. Any values may name them."""
    if given is None:
        return None
    values = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(values, list | tuple | range):
        raise SecateursError(
            "queries must be a list or an array with one value for each example, but got a "
            f"{type(given).__name__}."
        )
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(str(value), len(numbers)) for value in values], int)


def _are_embedded_pairs(data: Any, model: nn.Module, forward: Forward | None, metric: Any) -> bool:
    """Whether the data is pairs of texts, and the model embeds one text and scores no pair."""
    if not (isinstance(data, TokenizedTexts) and isinstance(data.texts[0], tuple)):
        return False
    call = as_call(default_collate([replace(data, labels=None)[0]]), model, forward)
    outputs = readable_outputs(checked_outputs(call, throwaway(model)))
    is_wide = "logits" not in outputs and next(iter(outputs.values())).numel() > 2
    return are_embeddings(outputs) or (is_wide and metric in PAIR_METRICS)


def _unpack_with_label_tensor(read: Reader, batch: Any) -> tuple[Any, Any]:
    inputs, labels = read.inputs_and_labels(batch)
    return inputs, as_label_tensor(labels)


def _with_label_tensors(data: Any) -> Any:
    """Convert the labels of a dataset or a table, which is batched before `unpack` sees it."""
    if isinstance(data, IterableDataset):
        return _ConvertedStream(data)
    if isinstance(data, Dataset) and isinstance(data, Sized):
        return _ConvertedDataset(data)
    return _converted(data, as_label_tensor) if isinstance(data, Mapping | tuple) else data


def _converted(batch: Any, convert: Any) -> Any:
    if isinstance(batch, Mapping) and "labels" in batch:
        return {**batch, "labels": convert(batch["labels"])}
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return batch[0], convert(batch[1])
    return batch


def _one_label(label: Any) -> Any:
    return as_label_tensor([label])[0]


@dataclass(frozen=True)
class _ConvertedDataset(Dataset):
    examples: Any

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Any:
        return _converted(self.examples[index], _one_label)


@dataclass(frozen=True)
class _ConvertedStream(IterableDataset):
    examples: Any

    def __iter__(self) -> Iterator[Any]:
        return (_converted(example, _one_label) for example in self.examples)
