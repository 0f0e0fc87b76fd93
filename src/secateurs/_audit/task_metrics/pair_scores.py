"""One score for each pair of texts, from a cross-encoder's logits or a bi-encoder's embeddings."""

from dataclasses import replace

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from secateurs._audit.outputs.pairing import POOLED
from secateurs._audit.outputs.quantities import unit_vectors
from secateurs._audit.outputs.tasks import EMBEDDING_NAME
from secateurs._audit.task_metrics.interface import BatchOutputs, Prediction, TaskContext
from secateurs._data.calls import Call
from secateurs._errors import SecateursError


def are_embeddings(outputs: dict[str, Tensor]) -> bool:
    """Whether the outputs' names say that they are embeddings."""
    return "logits" not in outputs and any(map(EMBEDDING_NAME.search, outputs))


def read_pairs(outputs: BatchOutputs, context: TaskContext) -> list[Prediction]:
    """Each example's score, or its unit embedding if the example is one half of a pair."""
    old, new = (_scores(side, outputs.batch.call) for side in (outputs.original, outputs.candidate))
    labels = outputs.batch.labels
    if labels is not None and labels.numel() != len(old):
        raise SecateursError(
            f"This metric needs one number as each example's label, but {len(old)} examples have "
            f"labels of shape {list(labels.shape)}."
        )
    given = [None] * len(old) if labels is None else labels.flatten().double().tolist()
    return [Prediction(*each) for each in zip(given, old.numpy(), new.numpy(), strict=True)]


def _scores(outputs: dict[str, Tensor], call: Call) -> Tensor:
    named = outputs.get("logits", outputs.get(POOLED))
    first, *others = [each.float() for each in outputs.values()] if named is None else [named]
    width = first.shape[1:].numel()
    if width <= 2:
        logits = first.double().reshape(len(first), width)
        return logits[:, 0] if width == 1 else logits[:, 1] - logits[:, 0]
    if "logits" in outputs:
        raise SecateursError(
            f"This metric needs one score for each pair, but the logits are {list(first.shape)}. "
            "Choose one with forward=, as in forward=lambda model, **x: model(**x).logits[:, 0]."
        )
    if first.ndim == 2 and [each.shape for each in others] == [first.shape]:
        return F.cosine_similarity(first.double(), others[0].double())
    return unit_vectors(first.float(), call)


def scored_pairs(predictions: list[Prediction]) -> list[Prediction]:
    """One score for each pair. The embeddings of examples 2i and 2i + 1 give their cosine."""
    if np.ndim(predictions[0].original):
        by_index = {each.index: each for each in predictions}
        predictions = [
            _cosines(first, by_index[index + 1])
            for index, first in by_index.items()
            if index % 2 == 0 and index + 1 in by_index
        ]
    # A label of NaN is missing.
    return [each for each in predictions if each.label is None or np.isfinite(each.label)]


def _cosines(first: Prediction, second: Prediction) -> Prediction:
    if first.label is not None and not np.array_equal(first.label, second.label, equal_nan=True):
        raise SecateursError(
            "The model returns embeddings, so examples 2i and 2i + 1 are read as one pair, but "
            f"examples {first.index} and {second.index} have different labels. Give both the "
            "pair's label, or pass pairs of texts with tokenizer=."
        )
    return replace(
        first,
        original=first.original @ second.original,
        candidate=first.candidate @ second.candidate,
    )
