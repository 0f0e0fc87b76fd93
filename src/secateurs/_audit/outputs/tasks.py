"""The task that a model performs, inferred from its first outputs and their labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from secateurs._audit.outputs.alignment import OutputPair
from secateurs._audit.outputs.channel_runs import find_runs
from secateurs._audit.outputs.labels import (
    VOID,
    LabelCoding,
    are_distributions,
    find_coding,
    known_values,
)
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
    "unknown": ("output_error",),
}
_WITHOUT_CLASSES = ("regression", "embeddings", "unknown")
_SPELLINGS = {
    "binary": "classification",
    "multiclass": "classification",
    "languagemodeling": "language_modelling",
    "embedding": "embeddings",
} | {name.replace("_", ""): name for name in TASKS}
EMBEDDING_NAME = re.compile("embed|hidden|pool|feature", re.IGNORECASE)
_CLASSES_NAME = re.compile("logit|prob|class", re.IGNORECASE)
_QUANTITY_NAME = re.compile("action|regress|forecast|coord|keypoint|landmark", re.IGNORECASE)


@dataclass(frozen=True)
class PairedOutputs:
    """A batch, with each model's main output and with all the outputs that could be paired."""

    batch: Batch
    original: Tensor
    candidate: Tensor
    name: str  # of the main output
    pairs: tuple[OutputPair, ...] = ()
    is_ragged: bool = False  # the main output is a list of items, such as detections, per example


@dataclass(frozen=True)
class Task:
    """How a model's main output and the labels are to be read."""

    name: str
    labelled: bool
    probabilities: tuple[bool, bool] = (False, False)  # rather than logits, for each model
    independent: bool = False  # each output is a yes or a no of its own
    shifted: bool = False  # a position is judged by the label of the next
    coding: LabelCoding | None = None  # where the labels write 0 and 1 in another way
    axis: int = -1  # of the output, which holds the classes
    is_guess: bool = False  # nothing shows that the outputs are scores of classes, not quantities

    @property
    def has_classes(self) -> bool:
        return self.name not in _WITHOUT_CLASSES

    def decoded(self, labels: Tensor) -> Tensor:
        """The labels with their classes counted from 0."""
        return self.coding.decode(labels) if self.coding else labels


def task_named(given: object) -> str | None:
    """The canonical name of the task that the user gave, if any."""
    name = _SPELLINGS.get(re.sub("[-_ ]", "", given.lower())) if isinstance(given, str) else None
    if name is None and given is not None:
        raise SecateursError(f"task must be one of {', '.join(TASKS)}, but got {given!r}.")
    return name


def infer_task(
    first: Sequence[PairedOutputs], original: Predictor, given: str | None, metric: str | None
) -> Task:
    """Infer the task from the first batches. Without evidence for any, it is "unknown"."""
    name = given or _task_name(first, original, metric)
    output, labels = first[0].original, first[0].batch.labels
    if name in _WITHOUT_CLASSES or first[0].is_ragged or not output.numel():
        return Task(name, labels is not None and name == "regression")
    if name == "language_modelling":
        tokens = token_ids(first[0].batch.call, output)
        shifted = labels is None or (tokens is not None and _repeats(labels, tokens))
        return Task(name, True, _return_probabilities(first, -1), shifted=shifted)
    axis = _class_axis(name, first)
    probabilities = _return_probabilities(first, axis)
    bounded = all(((each.original >= 0) & (each.original <= 1)).all() for each in first)
    # Read as logits, the outputs of sigmoids would hardly diverge whatever happened to them.
    are_sigmoids = metric == "divergence" and labels is None and bounded and not probabilities[0]
    has_masks = name == "segmentation" and axis == 1 and _has_masks(output, labels)
    independent = name == "multilabel" or has_masks or (are_sigmoids and output.is_floating_point())
    if is_yes_or_no := independent or output.shape[1:].numel() == 1:
        probabilities = bounded, bounded
    coding = None
    if labels is not None and output.is_floating_point():
        has_two_classes = is_yes_or_no or output.shape[axis] == 2 or labels.shape == output.shape
        coding = find_coding(_all_labels(first)) if has_two_classes else None
    is_named = given or metric or _CLASSES_NAME.search(first[0].name)
    is_shown = labels is not None or probabilities[1] or _are_normalised(output, axis)
    is_guess = not (is_named or is_shown)
    return Task(name, labels is not None, probabilities, independent, False, coding, axis, is_guess)


def _class_axis(task: str, first: Sequence[PairedOutputs]) -> int:
    """The axis that the labels lack, or along which the outputs sum to 1, or else the usual one."""
    output = first[0].original
    if output.ndim < 3:
        return -1
    if task == "classification":
        return max(range(1, output.ndim), key=output.size)
    usual, other = (1, -1) if task == "segmentation" else (-1, 1)

    def fits(axis: int, each: PairedOutputs) -> bool:
        if (labels := each.batch.labels) is None:
            return _are_normalised(each.original, axis)
        return each.original.select(axis, 0).shape == labels.shape

    return other if any(fits(other, each) and not fits(usual, each) for each in first) else usual


def token_ids(call: Call, output: Tensor) -> Tensor | None:
    """The integer input for which the output has a prediction at each position."""
    inputs = [call.kwargs["input_ids"]] if "input_ids" in call.kwargs else trees.tensors(call)
    fitting = (t for t in inputs if t.shape == output.shape[:2] and not t.is_floating_point())
    return next(fitting, None) if output.ndim == 3 else None


def _task_name(first: Sequence[PairedOutputs], original: Predictor, metric: str | None) -> str:
    """The task by the outputs and labels, unless the metric that was asked for implies another."""
    fitting = [name for name, metrics in TASKS.items() if metric in metrics]
    if len(fitting) == 1:
        return fitting[0]
    if any(each.is_ragged for each in first) or not first[0].original.numel():
        return "unknown"
    name = _from_outputs(first, original)
    if fitting and name == "unknown":
        name = _by_shape(first[0].original)
    is_unlabelled = first[0].batch.labels is None
    return fitting[0] if fitting and name not in fitting and is_unlabelled else name


def _from_outputs(first: Sequence[PairedOutputs], original: Predictor) -> str:
    output, labels = first[0].original, first[0].batch.labels
    if not output.is_floating_point():
        return _by_positions(output.shape[1:])
    if (labels is None or labels.shape != output.shape) and _are_embeddings(first):
        return "embeddings"
    if _predicts_tokens(first[0], original):
        return "language_modelling"
    if labels is None:
        return _without_labels(first)
    if labels.squeeze().shape == output.squeeze().shape:
        return _from_labels_in_output_shape(first)
    by_shape = _by_shape(output)
    if by_shape == "classification" or _labels_each_position(output, labels):
        return by_shape
    # The labels are of something else, such as a detector's boxes, unless the outputs are classes.
    return by_shape if _without_labels(first) == by_shape else "unknown"


def _without_labels(first: Sequence[PairedOutputs]) -> str:
    output, name = first[0].original, first[0].name
    by_shape = _by_shape(output)
    is_alone = len({p.name for p in first[0].pairs if p.original.is_floating_point()}) <= 1
    if output.shape[1:].numel() == 1:
        return "regression" if is_alone else "unknown"
    axis = _class_axis(by_shape, first)
    if output.shape[axis] == 1 or find_runs([each.original for each in first]).mixes_scores:
        return "unknown"
    if _are_normalised(output, axis):
        return by_shape if is_alone or by_shape == "classification" else "unknown"
    if _QUANTITY_NAME.search(name) and not _CLASSES_NAME.search(name):
        return "regression" if is_alone else "unknown"
    if by_shape == "classification" or token_ids(first[0].batch.call, output) is not None:
        return by_shape if is_alone or name == "logits" else "unknown"
    return by_shape if is_alone and name == "logits" else "unknown"


def _from_labels_in_output_shape(first: Sequence[PairedOutputs]) -> str:
    """Tell quantities from binary labels, masks, one-hot rows and multi-label rows."""
    output, labels = first[0].original, _all_labels(first)
    width, by_shape = output.shape[1:].numel(), _by_positions(output.shape[2:])
    coding = find_coding(labels)
    if coding == LabelCoding(1, 2) and _approximates_labels(first):
        return "regression"
    labels = coding.decode(labels) if coding else labels
    values = known_values(labels)
    is_yes_or_no = (values == 0) | (values == 1)
    if output.ndim > 3 and not labels.is_floating_point():
        is_yes_or_no |= (values == VOID) | (values < 0)
    sums_to_one = output.ndim == 2 and width > 1 and are_distributions(labels.view(-1, width), 1)
    if not is_yes_or_no.all():
        return "classification" if sums_to_one and not _approximates_labels(first) else "regression"
    if width == 1 or output.ndim > 3:
        return by_shape
    return "classification" if sums_to_one else "multilabel"


def _all_labels(first: Sequence[PairedOutputs]) -> Tensor:
    batches = [each.batch for each in first]
    return torch.cat([each.labels.flatten().cpu() for each in batches if each.labels is not None])


def _approximates_labels(first: Sequence[PairedOutputs]) -> bool:
    """Whether the outputs are closer to the labels than their mean is, which logits are not."""
    labels = _all_labels(first).double()
    outputs = torch.cat([each.original.flatten() for each in first])
    if len(outputs) != len(labels):
        return False
    return bool((outputs - labels).square().mean() < labels.var(correction=0))


def _labels_each_position(output: Tensor, labels: Tensor) -> bool:
    """Whether the labels could be a class for each token or pixel."""
    if labels.is_floating_point() and not torch.equal(
        labels.nan_to_num(), labels.nan_to_num().round()
    ):
        return False
    is_mask = output.ndim == 4 and labels.ndim in (3, 4)  # it may have another resolution
    return is_mask or labels.numel() in (output[:, 0].numel(), output[..., 0].numel())


def _has_masks(output: Tensor, labels: Tensor | None) -> bool:
    """Whether each channel is a binary mask of its own."""
    channels = labels.shape[1] if labels is not None and labels.ndim == output.ndim > 3 else 1
    return output.ndim > 3 and output.shape[1] in (1, channels)


def _by_shape(scores: Tensor) -> str:
    """The task with classes that returns such scores. A map of one pixel is a classification."""
    is_one_pixel = scores.ndim > 3 and scores.shape[1:-1].numel() == 1
    return "classification" if is_one_pixel else _by_positions(scores.shape[2:])


def _by_positions(positions: torch.Size) -> str:
    """The task with classes that makes a prediction at each of these positions."""
    if positions.numel() == 1:
        return "classification"
    return "token_classification" if len(positions) == 1 else "segmentation"


def _are_embeddings(first: Sequence[PairedOutputs]) -> bool:
    output = first[0].original
    if EMBEDDING_NAME.search(first[0].name):
        return True
    if output.ndim != 2 or output.shape[1] == 1 or _return_probabilities(first, -1)[0]:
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
    # A causal language model's earlier outputs stay the same when the later tokens change.
    mask = call.kwargs.get("attention_mask")
    used = torch.arange(tokens.shape[1]) if mask is None else mask[0].cpu().nonzero().flatten()
    start, middle = int(used[0]), int(used[len(used) // 2])
    changed = tokens.clone()
    changed[0, middle:] = torch.where(tokens[0, middle:] == 1, 2, 1)
    probe = original(trees.mapped(lambda t: changed if t is tokens else t, call))
    after = next((each for each in probe if each.shape == output.shape), None)
    earlier = slice(start, min(middle, start + 8))
    return after is not None and close(after[0, earlier].cpu(), output[0, earlier], slack=0.01)


def _repeats(labels: Tensor, tokens: Tensor) -> bool:
    """Whether the labels are the tokens, wherever they are not ignored."""
    return labels.shape == tokens.shape and bool(((labels == tokens.cpu()) | (labels < 0)).all())


def _return_probabilities(first: Sequence[PairedOutputs], axis: int) -> tuple[bool, bool]:
    """For each model, whether its outputs sum to 1 along the axis."""
    return (
        all(are_distributions(each.original, axis) for each in first),
        all(are_distributions(each.candidate, axis) for each in first),
    )


def _are_normalised(output: Tensor, axis: int) -> bool:
    """Whether the output holds probabilities along the axis, or their logarithms."""
    return are_distributions(output.exp() if output.max() <= 0 else output, axis)
