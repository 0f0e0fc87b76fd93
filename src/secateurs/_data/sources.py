"""`data` in any of its forms, as one source of batches."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, default_collate

from secateurs._data import trees
from secateurs._data.batches import Batch, Reader, rebatched
from secateurs._data.calls import checked_outputs
from secateurs._data.isolation import seeded
from secateurs._data.models import throwaway
from secateurs._errors import SecateursError, summarise
from secateurs._metrics.closeness import close

_ROWS_AT_ONCE = 64


@dataclass(frozen=True)
class Source:
    """Examples that can be fetched by index (`count`, `fetch`), or else only read in order.

    `stream` can be read once. `divisible` says that the first axis of every tensor counts
    independent examples, so that batches may be split and joined.
    """

    example: Batch
    divisible: bool
    stream: Iterator[Batch]
    count: int | None = None
    fetch: Callable[[np.ndarray], Iterator[Batch]] | None = None
    may_be_endless: bool = False

    def regrouped(self, pieces: Iterable[Batch], size: int) -> Iterable[Batch]:
        return rebatched(pieces, size) if self.divisible else pieces


def open_source(data: Any, read: Reader, name: str) -> Source:
    """Look at the first examples, and refuse at once what the model cannot take."""
    if isinstance(data, IterableDataset):
        return _streamed(
            (_collated(each) for each in data), read, name, not hasattr(data, "__len__")
        )
    if isinstance(data, Dataset):
        if not isinstance(data, Sized):
            raise SecateursError(f"{name} is a Dataset without __len__, so it cannot be sampled.")
        return _indexed(
            len(data), lambda index: (_collated(data[int(i)]) for i in index), read, name
        )
    if _is_one_table(data, read):
        return _table(data, read, name)
    if isinstance(data, str | bytes | PathLike) or not isinstance(data, Iterable):
        raise SecateursError(
            f"{name} must be a Dataset, an iterable of batches, a tensor or array of examples, "
            f"or a tuple (examples, labels), but got {type(data).__name__}."
        )
    return _streamed(data, read, name, not isinstance(data, Sized))


def _is_one_table(data: Any, read: Reader) -> bool:
    if isinstance(data, Tensor | np.ndarray | Mapping):
        return True
    if not (isinstance(data, tuple) and data):
        return False
    if isinstance(data[0], Tensor | np.ndarray):
        return len(data) == 2 or read.required_arguments() > 1
    return len(data) == 2 and not isinstance(data[1], tuple | list | Mapping)


def _table(data: Any, read: Reader, name: str) -> Source:
    kinds = Tensor | np.ndarray
    if isinstance(data, tuple) and hasattr(data[-1], "__len__") and not trees.tensors(data[-1]):
        data = (*data[:-1], np.asarray(data[-1]))
    lengths = [len(array) for _, array in trees.located(data, kinds) if array.ndim]
    if len(set(lengths)) > 1:
        raise SecateursError(
            f"The parts of {name} must hold one row for each example, but have {lengths} rows."
        )

    def fetch(index: np.ndarray) -> Iterator[Any]:
        for start in range(0, len(index), _ROWS_AT_ONCE):
            rows = index[start : start + _ROWS_AT_ONCE]
            yield trees.mapped(lambda a, rows=rows: a[rows] if a.ndim else a, data, kinds)  # type: ignore[misc]

    return _indexed(lengths[0] if lengths else 0, fetch, read, name)


def _indexed(
    count: int, fetch_raw: Callable[[np.ndarray], Iterator[Any]], read: Reader, name: str
) -> Source:
    def fetch(index: np.ndarray) -> Iterator[Batch]:
        return map(read, fetch_raw(index))

    if count == 0:
        raise _empty(name)
    first = list(fetch(np.arange(min(count, 2))))
    divisible = first[0].has_one_row_each
    example = next(rebatched(first, 2)) if divisible else first[0]
    checked_outputs(example.call, throwaway(read.model))
    return Source(example, divisible, fetch(np.arange(count)), count, fetch)


def _streamed(raw: Iterable[Any], read: Reader, name: str, may_be_endless: bool) -> Source:
    batches = (batch for batch in map(read, raw) if batch.size)
    first = next(batches, None)
    if first is None:
        raise _empty(name)
    divisible = _examples_are_rows(first, read)
    example = first.rows(range(min(first.size, 2))) if divisible else first
    stream = itertools.chain([first], batches)
    return Source(example, divisible, stream, may_be_endless=may_be_endless)


def _examples_are_rows(batch: Batch, read: Reader) -> bool:
    """Try it: time-major sequences and graphs have a first axis that does not count examples."""
    model = throwaway(read.model)
    with seeded(0):
        whole = checked_outputs(batch.call, model)
    if not batch.has_one_row_each:
        return False
    probe = [batch.size - 1] if batch.size > 1 else [0, 0]
    try:
        with seeded(0):
            alone = batch.rows(probe).call.outputs(model)
        return all(
            len(part) == len(probe) and close(part[-1], full[-1])
            for part, full in zip(alone, whole, strict=True)
        )
    except Exception:
        return False


def _collated(example: Any) -> Any:
    try:
        return default_collate([example])
    except TypeError as error:
        raise SecateursError(
            f"An example of the Dataset cannot be made into a batch ({summarise(error)}). Give "
            "it a transform that returns tensors, or pass a DataLoader with your own collate_fn."
        ) from error


def _empty(name: str) -> SecateursError:
    return SecateursError(
        f"{name} is empty: it holds no examples. If it is a generator, it may be used up."
    )
