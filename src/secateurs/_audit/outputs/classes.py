"""A batch of predicted classes, reduced to a few numbers for each example."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from secateurs._audit.metrics.calibration import tempered_sums
from secateurs._audit.metrics.named import Columns
from secateurs._audit.outputs.logits import ClassLogits
from secateurs._audit.outputs.pairing import CHUNK
from secateurs._audit.outputs.tasks import Task

_SAMPLED_EACH = 64  # predictions of one example that the calibration error uses, on average
_LARGE_VOCABULARY, _SHARE_OF_LARGE = 5000, 1 / 32
_LOWEST_LOGIT = -1e4  # in place of -inf, which masks classes
_RARE, _LEAST_FOUND = 0.05, 5  # a share of the predictions, and a number of right ones


def reduce_classes(task: Task, scores: ClassLogits) -> tuple[Columns, Columns]:
    """Each model's sums over each example's predictions, in all and for each class."""
    examples, each = scores.truth.shape
    classes = scores.channels or scores.logits[0].shape[2:].numel()
    places = (scores.truth.flatten() >= 0).nonzero().flatten()
    owners, truth = places.numpy() // each, scores.truth.flatten()[places]
    predictions = _predictions(task, scores, places, truth)
    before = predictions[0]["answer"]
    labels = truth.numpy() if task.labelled else before
    was_right, everywhere = before == labels, np.ones(len(labels), bool)
    is_single = task.name == "classification" and each == 1
    has_vocabulary = task.name == "language_modelling" or (
        not is_single and classes > _LARGE_VOCABULARY
    )

    def counts(answer: np.ndarray, where: np.ndarray) -> sparse.csr_array:
        if scores.channels:
            answer, where = places.numpy() % each // (each // classes), where & (answer == 1)
        width = max(classes, answer.max(initial=0) + 1)
        cells = owners[where] * width + answer[where].clip(0)
        return sparse.csr_array(np.bincount(cells, None, examples * width).reshape(examples, width))

    def side(found: dict[str, np.ndarray]) -> Columns:
        answer = found.pop("answer")
        right = answer == labels
        found |= {
            "count": everywhere,
            "right": right,
            "agreed": answer == before,
            "lost": was_right & ~right,
            "gained": ~was_right & right,
        }
        if is_single:
            found |= {"answer": answer, "label": labels}
        columns = {name: np.bincount(owners, values, examples) for name, values in found.items()}
        if has_vocabulary:
            return columns
        by_class = {"found": counts(labels, right), "predicted": counts(answer, everywhere)}
        return columns | by_class | {"present": counts(labels, everywhere)}

    return side(predictions[0]), side(predictions[1])


def _predictions(
    task: Task, scores: ClassLogits, places: Tensor, truth: Tensor
) -> list[dict[str, np.ndarray]]:
    """Each model's class, confidence and losses, for every prediction that counts."""
    if scores.logits[0].ndim == 2:
        return [{"answer": each.flatten()[places].numpy()} for each in scores.logits]
    rows = [each.flatten(0, 1) for each in scores.logits]
    step = max(1, CHUNK // rows[0].shape[1])
    parts: list[list[dict[str, Tensor]]] = [[], []]
    for chunk, labels in zip(places.split(step), truth.split(step), strict=True):
        logs = [
            each.index_select(0, chunk).log_softmax(1).clamp_(min=_LOWEST_LOGIT) for each in rows
        ]
        divergences = logs[0].new_zeros(len(chunk)), (logs[0] - logs[1]).mul_(logs[0].exp()).sum(1)
        for part, log, divergence in zip(parts, logs, divergences, strict=True):
            best, answer = log.max(1)
            found = {"answer": answer, "confidence": best.exp(), "divergence": divergence.clamp(0)}
            if task.labelled:
                true = log.gather(1, labels[:, None])
                found["nll"] = -true[:, 0]
                if task.name.endswith("classification"):
                    found["in_top5"] = (log >= true).sum(1) <= 5
            part.append(found)
    return [
        {name: torch.cat([each[name] for each in part]).numpy() for name in part[0]}
        for part in parts
    ]


def has_lost_rare_classes(task: Task, original: Columns, candidate: Columns) -> bool:
    """Whether the candidate always predicts one class, where the original finds rare others.

    Accuracy and agreement hardly move when that happens.
    """
    if "predicted" not in original:
        return False
    remaining = candidate["predicted"].sum(0)
    # Independent outputs count only their positive predictions.
    if np.count_nonzero(remaining) != (0 if task.independent else 1):
        return False
    found, predicted = (original[n].sum(0)[remaining == 0].sum() for n in ("found", "predicted"))
    return bool(found >= _LEAST_FOUND and predicted < _RARE * original["count"].sum())


def sample_confidence(scores: ClassLogits, random: np.random.Generator) -> tuple[Columns, Columns]:
    """The columns for the calibration error. Where an example has many predictions, a sample."""
    _, each, classes = scores.logits[0].shape
    share = _SAMPLED_EACH / each
    if each > 1 and classes > _LARGE_VOCABULARY:
        share = min(share, _SHARE_OF_LARGE)
    chosen = (scores.truth >= 0) & torch.from_numpy(random.random(scores.truth.shape) < share)
    truth = scores.truth[chosen][:, None]

    def side(logits: Tensor) -> Columns:
        best, answer = logits.max(1, keepdim=True)
        margins = (logits - best).clamp_(min=_LOWEST_LOGIT)
        probabilities = margins.softmax(1)
        true = probabilities.gather(1, truth)[:, 0]
        # For two classes the usual Brier score counts one of them.
        brier = (probabilities.square().sum(1) - 2 * true + 1) / (2 if classes == 2 else 1)
        columns = {
            "confidence": probabilities.gather(1, answer)[:, 0],
            "right": (answer == truth)[:, 0],
            "brier": brier,
            "true_margin": margins.gather(1, truth)[:, 0],
            "sums": tempered_sums(margins),
        }
        return {name: values.float().numpy() for name, values in columns.items()}

    return side(scores.logits[0][chosen]), side(scores.logits[1][chosen])
