"""Reading a batch in any of the accepted forms as a call of the model and its labels."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from secateurs._data import trees
from secateurs._data.calls import Call, Forward, as_call, as_tensor, positional_parameters
from secateurs._errors import SecateursError, summarise

Unpack = Callable[[Any], tuple[Any, Any]] | Sequence[Any]

_MAX_PENDING_SHAPES = 64


@dataclass(frozen=True)
class Batch:
    """The model's inputs for some examples, and their labels if they have any."""

    call: Call
    labels: Tensor | None
    index: Tensor | None = None  # each example's position in the user's data

    @property
    def size(self) -> int:
        return self.call.size

    @property
    def has_one_row_each(self) -> bool:
        return all(tensor.shape[:1] == (self.size,) for tensor in trees.tensors(self))

    def rows(self, index: Any) -> "Batch":
        chosen = torch.as_tensor(index)
        return trees.mapped(lambda tensor: tensor[chosen], self)


@dataclass(frozen=True)
class Reader:
    """Converts the user's raw batches to `Batch`es for one model."""

    model: nn.Module
    forward: Forward | None
    unpack: Unpack | None

    def __post_init__(self) -> None:
        two_keys = isinstance(self.unpack, tuple | list) and len(self.unpack) == 2
        if not (self.unpack is None or callable(self.unpack) or two_keys):
            raise SecateursError(
                "unpack must be a function from a batch to (inputs, labels), or two keys such as "
                f"('image', 'mask'), but got {self.unpack!r}."
            )

    def __call__(self, batch: Any) -> Batch:
        inputs, labels = self.inputs_and_labels(batch)
        return Batch(as_call(inputs, self.model, self.forward), _as_labels(labels))

    def inputs_and_labels(self, batch: Any) -> tuple[Any, Any]:
        return self._split(batch) if self.unpack is None else self._unpacked(batch)

    def required_arguments(self) -> int:
        parameters = positional_parameters(self.model, self.forward)
        return sum(p.default is p.empty and p.kind != p.VAR_POSITIONAL for p in parameters)

    def _split(self, batch: Any) -> tuple[Any, Any]:
        if isinstance(batch, Mapping):
            return {key: batch[key] for key in batch if key != "labels"}, batch.get("labels")
        if not isinstance(batch, tuple | list) or isinstance(batch, PackedSequence):
            return batch, None
        required = self.required_arguments()
        # A nested first item already holds all the arguments, as in ((a, b), labels).
        if len(batch) == 2 and (required != 2 or isinstance(batch[0], tuple | list | Mapping)):
            inputs, labels = batch
            return (self._split(inputs)[0] if isinstance(inputs, Mapping) else inputs), labels
        accepted = len(positional_parameters(self.model, self.forward))
        if len(batch) - 1 == required == accepted > 1:
            return batch[:-1], batch[-1]
        return batch, None

    def _unpacked(self, batch: Any) -> tuple[Any, Any]:
        assert self.unpack is not None
        try:
            if callable(self.unpack):
                pair: Any = self.unpack(batch)
            else:
                pair = tuple(None if key is None else batch[key] for key in self.unpack)
        except SecateursError:  # from one of our own functions, which the user did not pass
            raise
        except Exception as error:
            keys = f" with the keys {list(batch)}" if isinstance(batch, Mapping) else ""
            raise SecateursError(
                f"unpack= failed on a {type(batch).__name__}{keys}: {summarise(error)}"
            ) from error
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise SecateursError(
                f"unpack= must return (inputs, labels), but returned a {type(pair).__name__}. "
                "Without labels, return (inputs, None)."
            )
        return pair[0], pair[1]


def _as_labels(labels: Any) -> Tensor | None:
    """Return the labels as a CPU tensor, or None if they are not an array of numbers."""
    if isinstance(labels, tuple | list) and all(isinstance(each, Number) for each in labels):
        labels = np.asarray(labels)
    if isinstance(labels, Tensor | np.ndarray):
        labels = as_tensor(labels)
    return labels.cpu() if isinstance(labels, Tensor) else None


def rebatched(pieces: Iterable[Batch], most: int, most_values: float = math.inf) -> Iterator[Batch]:
    """Yield the same examples in batches of `most`. Only examples of equal shape are joined.

    Where a batch's inputs would have more than `most_values`, it is halved until they do not.
    """
    waiting: dict[str, list[Batch]] = {}
    for piece in pieces:
        size, values = most, count_values(piece.call)
        while size > 1 and size * values > most_values * piece.size:
            size //= 2
        labels = None if piece.labels is None else piece.labels.shape[1:]
        outline = f"{piece.call.outline(first_axis=1)} {labels}"
        queue = waiting.setdefault(outline, [])
        queue.append(piece)
        if sum(each.size for each in queue) >= size:
            joined = _concatenated(waiting.pop(outline))
            for index in torch.arange(joined.size).split(size):
                if len(index) == size:
                    yield joined.rows(index)
                else:
                    waiting[outline] = [joined.rows(index)]
        if len(waiting) > _MAX_PENDING_SHAPES:
            yield _concatenated(waiting.pop(next(iter(waiting))))
    yield from map(_concatenated, waiting.values())


def count_values(call: Call) -> int:
    return sum(each.numel() for each in trees.tensors(call))


def _concatenated(pieces: list[Batch]) -> Batch:
    columns = zip(*map(trees.tensors, pieces), strict=True)
    return trees.refilled(pieces[0], map(torch.cat, columns))
