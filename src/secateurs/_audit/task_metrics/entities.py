"""Entity F1 for token classification: an entity counts only if its span and its type are right."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from secateurs._audit.metrics.paired import paired_sums
from secateurs._audit.task_metrics.interface import (
    BatchOutputs,
    MetricDefinition,
    Prediction,
    TaskContext,
    TaskScore,
)
from secateurs._data import trees
from secateurs._data.calls import Call
from secateurs._errors import SecateursError
from secateurs._fit.output_loss import without_padding

_TAG = re.compile(r"O|[BIES](-.+)?")
_WORD_STARTS = ("Ġ", "▁")  # the marks of byte-level BPE and of SentencePiece


def are_entity_tags(names: Sequence[str]) -> bool:
    """Whether class names follow the IOB or IOBES scheme, as "O", "B-PER" and "I-PER" do."""
    return "O" in names and len(names) > 1 and all(map(_TAG.fullmatch, names))


def _require_tags(context: TaskContext) -> None:
    if not are_entity_tags(context.class_names):
        found = (
            f"they are {list(context.class_names[:6])}" if context.class_names else "it has none"
        )
        raise SecateursError(
            "metric='entity_f1' needs the classes' names in the IOB or IOBES scheme, such as 'O', "
            f"'B-PER' and 'I-PER', but {found}. Set id2label on the model or its config, or pass "
            "class_names= to audit."
        )


def _read(outputs: BatchOutputs, context: TaskContext) -> list[Prediction]:
    tags, labels = np.array(context.class_names), outputs.batch.labels
    old, new = (_tag_ids(each, len(tags)) for each in outputs.main())
    if labels is None:
        counted = _first_tokens_of_words(outputs.batch.call, old.shape, context.tokenizer)
    elif labels.shape != old.shape or labels.max() >= len(tags):
        raise SecateursError(
            f"metric='entity_f1' needs a class from 0 to {len(tags) - 1} for each token, or -100 "
            f"to skip it. The outputs are for {list(old.shape)} tokens, but the labels are "
            f"{list(labels.shape)} and reach {labels.max().item()}."
        )
    else:
        counted = (labels >= 0) & _unpadded(outputs.batch.call, old.shape)

    def sentence(ids: Tensor, row: int) -> list[str]:
        return tags[ids[row][counted[row]].long().numpy()].tolist()

    return [
        Prediction(
            None if labels is None else sentence(labels, row),
            sentence(old, row),
            sentence(new, row),
        )
        for row in range(len(old))
    ]


def _tag_ids(output: Tensor, tags: int) -> Tensor:
    if output.ndim == 2 and not output.is_floating_point() and output.max() < tags:
        return output
    if output.ndim != 3 or tags not in output.shape[1:]:
        raise SecateursError(
            f"metric='entity_f1' needs logits of shape (sentences, tokens, {tags}), but the model "
            f"returned {list(output.shape)}."
        )
    return output.argmax(2 if output.shape[2] == tags else 1)


def _unpadded(call: Call, shape: torch.Size) -> Tensor:
    return without_padding(torch.ones(*shape, 1, dtype=torch.bool), call)[..., 0]


def _first_tokens_of_words(call: Call, shape: torch.Size, tokenizer: Any) -> Tensor:
    """Without a tokenizer to tell words from their pieces, every token but the padding counts."""
    counted = _unpadded(call, shape)
    ids = call.kwargs.get("input_ids", trees.tensors(call)[0])
    if tokenizer is None or ids.shape != shape:
        return counted
    special = set(tokenizer.all_special_tokens) - {tokenizer.unk_token}
    marks_starts = tokenizer.tokenize("a a")[-1].startswith(_WORD_STARTS)

    def starts_word(previous: str, token: str) -> bool:
        if marks_starts:
            return token.startswith(_WORD_STARTS) or not previous or previous in special
        return not token.startswith("##")

    for row, sentence in enumerate(ids.tolist()):
        pairs = pairwise(["", *tokenizer.convert_ids_to_tokens(sentence)])
        counted[row] &= torch.tensor([t not in special and starts_word(p, t) for p, t in pairs])
    return counted


def _score(predictions: list[Prediction], context: TaskContext) -> TaskScore:
    from seqeval.metrics.sequence_labeling import get_entities

    expected = [set(get_entities(p.original if p.label is None else p.label)) for p in predictions]
    entities = sum(map(len, expected))
    if not entities:
        source = "The original finds" if predictions[0].label is None else "The labels hold"
        raise SecateursError(f"{source} no entity in these sentences, so F1 is undefined.")

    def counts(sentences: list[list[str]]) -> list[np.ndarray]:
        pairs = [(set(get_entities(s)), e) for s, e in zip(sentences, expected, strict=True)]
        return [
            np.array([2.0 * len(found & true) for found, true in pairs]),
            np.array([float(len(found) + len(true)) for found, true in pairs]),
        ]

    before = counts([each.original for each in predictions])
    after = counts([each.candidate for each in predictions])
    paired = paired_sums(np.divide, before, after, trials=entities)
    # Tags that are numbered in another order still match a few spans by accident.
    return TaskScore(paired, at_chance=paired.original < 0.05)


ENTITY_F1 = MetricDefinition(
    "entity_f1",
    "token_classification",
    "sentences",
    _read,
    _score,
    library="seqeval",
    require=_require_tags,
    shares_labels=True,
)
