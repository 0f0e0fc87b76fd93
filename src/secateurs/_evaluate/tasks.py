"""What a model's outputs mean, told from the first of them and their labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from secateurs._data import trees
from secateurs._data.batches import Batch
from secateurs._data.calls import Call, Predictor
from secateurs._data.closeness import close
from secateurs._errors import SecateursError

# Each task's metrics. The first is its default.
_OF_CLASSES = ("accuracy", "balanced_accuracy", "f1", "top5", "nll", "agreement", "divergence")
TASKS = {
    "classification": _OF_CLASSES,
    "multilabel": ("accuracy", "f1", "nll", "agreement", "divergence"),
    "token_classification": _OF_CLASSES,
    "language_modelling": ("perplexity", "nll", "accuracy", "agreement", "divergence"),
    "segmentation": ("iou", "accuracy", "f1", "nll", "agreement", "divergence"),
    "regression": ("r2", "rmse", "mae", "mse"),
    "embeddings": ("cosine", "recall@10"),
}
_SPELLINGS = {
    "binary": "classification",
    "multiclass": "classification",
    "languagemodeling": "language_modelling",
    "embedding": "embeddings",
} | {name.replace("_", ""): name for name in TASKS}
VOID = 255  # the usual mark of pixels without a label
_VECTOR_NAME = re.compile("embed|hidden|pool|feature", re.IGNORECASE)


@dataclass(frozen=True)
class PairedOutputs:
    """A batch, with each model's main output."""

    batch: Batch
    original: Tensor
    candidate: Tensor
    name: str  # of the output


@dataclass(frozen=True)
class Task:
    name: str
    labelled: bool
    probabilities: tuple[bool, bool] = (False, False)  # rather than logits, for each model
    independent: bool = False  # each output is a yes or a no of its own
    shifted: bool = False  # a position is judged by the label of the next

    @property
    def has_classes(self) -> bool:
        return self.name not in ("regression", "embeddings")


def task_named(given: object) -> str | None:
    name = _SPELLINGS.get(re.sub("[-_ ]", "", given.lower())) if isinstance(given, str) else None
    if name is None and given is not None:
        raise SecateursError(f"task must be one of {', '.join(TASKS)}, but got {given!r}.")
    return name


def infer_task(
    first: Sequence[PairedOutputs], original: Predictor, given: str | None, metric: str | None
) -> Task:
    fitting = [name for name, metrics in TASKS.items() if metric in metrics]
    name = given or (fitting[0] if len(fitting) == 1 else _guess(first, original))
    if not given and fitting and name not in fitting and first[0].batch.labels is None:
        name = fitting[0]
    output, labels = first[0].original, first[0].batch.labels
    if name in ("regression", "embeddings"):
        return Task(name, labels is not None and name == "regression")
    if name == "language_modelling":
        tokens = token_ids(first[0].batch.call, output)
        shifted = labels is None or (tokens is not None and _repeats(labels, tokens))
        return Task(name, True, _are_distributions(first, -1), shifted=shifted)
    independent = name == "multilabel" or (name == "segmentation" and _has_masks(output, labels))
    if independent or output.shape[1:].numel() == 1:
        bounded = all(((a.original >= 0) & (a.original <= 1)).all() for a in first)
        return Task(name, labels is not None, (bounded, bounded), independent)
    return Task(
        name, labels is not None, _are_distributions(first, class_axis(name, output, labels))
    )


def class_axis(task: str, output: Tensor, labels: Tensor | None) -> int:
    if task == "segmentation":
        return 1
    follows_channels = (
        labels is not None and output.shape[2:] == labels.shape[1:] != output.shape[1:-1]
    )
    return 1 if follows_channels else -1


def token_ids(call: Call, output: Tensor) -> Tensor | None:
    """The input that the output has a prediction for at each position."""
    inputs = [call.kwargs["input_ids"]] if "input_ids" in call.kwargs else trees.tensors(call)
    fitting = (t for t in inputs if t.shape == output.shape[:2] and not t.is_floating_point())
    return next(fitting, None) if output.ndim == 3 else None


def _has_masks(output: Tensor, labels: Tensor | None) -> bool:
    """Whether each channel is a mask of its own."""
    channels = labels.shape[1] if labels is not None and labels.ndim == output.ndim > 3 else 1
    return output.ndim > 3 and output.shape[1] in (1, channels)


def _guess(first: Sequence[PairedOutputs], original: Predictor) -> str:
    output, labels = first[0].original, first[0].batch.labels
    if not output.is_floating_point():
        return _by_positions(output.shape[1:])
    if (labels is None or labels.shape != output.shape) and _are_vectors(first):
        return "embeddings"
    if _predicts_tokens(first[0], original):
        return "language_modelling"
    width, by_shape = output.shape[1:].numel(), _by_positions(output.shape[2:])
    if labels is None:
        shapes = [each.shape for each in trees.tensors(first[0].batch.call)]
        is_restored = output.ndim > 2 and output.shape in shapes  # as a denoised image is
        has_no_choice = width == 1 or output.shape[class_axis(by_shape, output, None)] == 1
        return "regression" if has_no_choice or is_restored else by_shape
    if labels.squeeze().shape != output.squeeze().shape:
        return by_shape
    every = torch.cat([a.batch.labels.flatten() for a in first if a.batch.labels is not None])
    is_yes_or_no = (every == 0) | (every == 1)
    if output.ndim > 3 and not every.is_floating_point():
        is_yes_or_no |= (every == VOID) | (every < 0)
    if not is_yes_or_no.all():
        return "regression"
    if width == 1 or output.ndim > 3:
        return by_shape
    one_hot = output.ndim == 2 and (every.reshape(-1, width).sum(1) == 1).all()
    return "classification" if one_hot else "multilabel"


def _by_positions(positions: torch.Size) -> str:
    if positions.numel() == 1:
        return "classification"
    return "token_classification" if len(positions) == 1 else "segmentation"


def _are_vectors(first: Sequence[PairedOutputs]) -> bool:
    output = first[0].original
    if _VECTOR_NAME.search(first[0].name):
        return True
    if output.ndim != 2 or output.shape[1] == 1 or _are_distributions(first, -1)[0]:
        return False
    return close(output.new_ones(len(output)), output.norm(dim=1))


def _predicts_tokens(first: PairedOutputs, original: Predictor) -> bool:
    call, labels, output = first.batch.call, first.batch.labels, first.original
    tokens = token_ids(call, output)
    if tokens is None or tokens.shape[1] < 2 or not 1 < int(tokens.max()) < output.shape[2]:
        return False
    if labels is not None:
        return labels.shape == tokens.shape and (
            _repeats(labels, tokens) or _repeats(labels[:, :-1], tokens[:, 1:])
        )
    # A language model cannot see ahead: changing the later tokens leaves the earlier outputs.
    mask = call.kwargs.get("attention_mask")
    used = torch.arange(tokens.shape[1]) if mask is None else mask[0].cpu().nonzero().flatten()
    start, middle = int(used[0]), int(used[len(used) // 2])
    changed = tokens.clone()
    changed[0, middle:] = torch.where(tokens[0, middle:] == 1, 2, 1)
    probe = original(trees.mapped(lambda t: changed if t is tokens else t, call))
    after = next(each for each in probe if each.shape == output.shape)
    earlier = slice(start, min(middle, start + 8))
    return close(after[0, earlier].cpu(), output[0, earlier], slack=0.01)


def _repeats(labels: Tensor, tokens: Tensor) -> bool:
    return labels.shape == tokens.shape and bool(((labels == tokens.cpu()) | (labels < 0)).all())


def _are_distributions(first: Sequence[PairedOutputs], axis: int) -> tuple[bool, bool]:
    def sums_to_one(output: Tensor) -> bool:
        return bool(output.min() >= 0 and (output.sum(axis) - 1).abs().max() < 0.02)

    return all(sums_to_one(a.original) for a in first), all(sums_to_one(a.candidate) for a in first)
