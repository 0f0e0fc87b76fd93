"""Opening `data`, in any of its accepted forms, as a source of batches."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as loading
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from secateurs._data import trees
from secateurs._data.batches import Batch, Reader, rebatched
from secateurs._data.calls import checked_outputs
from secateurs._data.closeness import close
from secateurs._data.devices import on_device
from secateurs._data.isolation import seeded
from secateurs._data.models import throwaway
from secateurs._data.padding import without_padding
from secateurs._data.parts import is_list_of_examples
from secateurs._errors import SecateursError, summarise

_ROWS_AT_ONCE = 64
_MAX_VALUES_COMPARED = 2**20
_RANDOM_SAMPLERS = loading.RandomSampler, loading.SubsetRandomSampler, loading.WeightedRandomSampler

Fetched = Iterator[tuple[np.ndarray, Any]]  # indices, and the raw batch that holds them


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
    most_values: float = math.inf  # in the inputs of a regrouped batch
    decodes: bool = False  # whether each fetch reads a file again, which is too slow for training

    def regrouped(self, pieces: Iterable[Batch], size: int) -> Iterable[Batch]:
        return rebatched(pieces, size, self.most_values) if self.divisible else pieces

    def on(self, device: torch.device) -> "Source":
        """Follow a model that has been moved since the first examples were read."""

        def move(batch: Batch) -> Batch:
            return replace(batch, call=on_device(batch.call, device))

        return replace(self, example=move(self.example), stream=map(move, self.stream))


@runtime_checkable
class _ExampleFile(Protocol):
    """An iterable of batches that can also decode only some of its examples."""

    @property
    def count(self) -> int | None:
        """The number of examples, if it is known without decoding them."""

    def fetch(self, index: np.ndarray) -> Fetched: ...


def open_source(data: Any, read: Reader, name: str) -> Source:
    """Open the data, and run its first examples so that data that does not fit fails early."""
    if isinstance(data, IterableDataset):
        return _streamed(
            (_collated(each) for each in data), read, name, not hasattr(data, "__len__")
        )
    if isinstance(data, Dataset):
        if not isinstance(data, Sized):
            raise SecateursError(f"{name} is a Dataset without __len__, so it cannot be sampled.")
        return _indexed(
            len(data),
            lambda index: ((i, _collated(data[i.item()])) for i in index[:, None]),
            read,
            name,
        )
    if _is_one_table(data, read):
        return _table(data, read, name)
    if isinstance(data, str | bytes | PathLike) or not isinstance(data, Iterable):
        raise SecateursError(
            f"{name} must be a Dataset, an iterable of batches, a tensor or array of examples, "
            f"or a tuple (examples, labels), but got {type(data).__name__}."
        )
    source = _streamed(data, read, name, not isinstance(data, Sized))
    if source.divisible and isinstance(data, _ExampleFile) and data.count:
        fetch = partial(_fetch, data.fetch, read)
        return replace(source, count=data.count, fetch=fetch, decodes=True)
    return source


def joined(sources: list[Source]) -> Source:
    """Concatenate the sources, and number their examples consecutively."""
    example, divisible = sources[0].example, all(each.divisible for each in sources)
    stream = _numbered(batch for each in sources for batch in each.stream)
    if not all(each.fetch for each in sources):
        may_be_endless = any(each.may_be_endless for each in sources)
        return Source(example, divisible, stream, may_be_endless=may_be_endless)
    ends = [0, *itertools.accumulate(each.count or 0 for each in sources)]

    def fetch(index: np.ndarray) -> Iterator[Batch]:
        for source, (start, end) in zip(sources, itertools.pairwise(ends), strict=True):
            assert source.fetch is not None
            for batch in source.fetch(index[(start <= index) & (index < end)] - start):
                assert batch.index is not None
                yield replace(batch, index=batch.index + start)

    return Source(example, divisible, stream, ends[-1], fetch)


def is_shuffled(data: Any) -> bool:
    if not isinstance(data, DataLoader):
        return False
    sampler = getattr(data.batch_sampler, "sampler", data.sampler)
    return isinstance(sampler, _RANDOM_SAMPLERS) or getattr(sampler, "shuffle", False) is True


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

    def fetch(index: np.ndarray) -> Fetched:
        for start in range(0, len(index), _ROWS_AT_ONCE):
            rows = index[start : start + _ROWS_AT_ONCE]
            yield rows, trees.mapped(lambda a, rows=rows: a[rows] if a.ndim else a, data, kinds)  # type: ignore[misc]

    return _indexed(lengths[0] if lengths else 0, fetch, read, name)


def _fetch(
    fetch_raw: Callable[[np.ndarray], Fetched], read: Reader, index: np.ndarray
) -> Iterator[Batch]:
    for rows, raw in fetch_raw(index):
        batch = read(raw)
        # `unpack` may make several rows of one example.
        places = np.arange(batch.size) * len(rows) // max(batch.size, 1)
        yield from _fitted(replace(batch, index=torch.from_numpy(rows[places])), read)


def _indexed(
    count: int, fetch_raw: Callable[[np.ndarray], Fetched], read: Reader, name: str
) -> Source:
    fetch = partial(_fetch, fetch_raw, read)
    if count == 0:
        raise _empty_error(name)
    first = list(fetch(np.arange(min(count, 2))))
    divisible = first[0].has_one_row_each and not only_batch_size(read.model)
    example = next(rebatched(first, 2)) if divisible else first[0]
    checked_outputs(example.call, throwaway(read.model))
    return Source(example, divisible, fetch(np.arange(count)), count, fetch)


def _streamed(raw: Iterable[Any], read: Reader, name: str, may_be_endless: bool) -> Source:
    batches = _numbered(x for batch in map(read, raw) if batch.size for x in _fitted(batch, read))
    first = next(batches, None)
    if first is None:
        raise _empty_error(name)
    divisible = _examples_are_rows(first, read)
    if not divisible and is_list_of_examples(read.model, first.call):
        batches = itertools.chain([first], batches)
        batches = _numbered(replace(x, call=replace(x.call, is_list=True)) for x in batches)
        first = next(batches)
    example = first.rows(range(min(first.size, 2))) if divisible else first
    stream = itertools.chain([first], batches)
    return Source(example, divisible, stream, may_be_endless=may_be_endless)


def only_batch_size(model: Any) -> int:
    """Return the size of all calls, for a file such as a detector for one image, and else 0."""
    return getattr(model, "only_batch_size", 0)


def _fitted(batch: Batch, read: Reader) -> Iterator[Batch]:
    """Divide the batch if the model takes only one size. Examples repeat to fill the last part."""
    if (size := only_batch_size(read.model)) in (0, batch.size):
        yield batch
        return
    for start in range(0, batch.size, size):
        rows = [(start + each) % batch.size for each in range(size)]
        yield trees.mapped(lambda x, at=rows: x[at] if x.shape[:1] == (batch.size,) else x, batch)  # type: ignore[misc]


def _numbered(batches: Iterable[Batch]) -> Iterator[Batch]:
    seen = 0
    for batch in batches:
        yield replace(batch, index=torch.arange(seen, seen + batch.size))
        seen += batch.size


def _examples_are_rows(batch: Batch, read: Reader) -> bool:
    """Test whether the first axis counts independent examples, by running one row alone.

    For time-major sequences and for graphs it does not.
    """
    model = throwaway(read.model)

    def last_row(rows: list[int]) -> list[Tensor]:
        with seeded(0):
            outputs = (call := batch.rows(rows).call).outputs(model)
        if not outputs or any(len(each) != len(rows) for each in outputs):
            raise ValueError("the outputs do not have a row for each example")
        flat = [without_padding(each, call)[-1].flatten() for each in outputs]
        return [each[:: 1 + len(each) // _MAX_VALUES_COMPARED].clone() for each in flat]

    with suppress(Exception):
        if batch.has_one_row_each and not only_batch_size(model):
            pairs = zip(last_row([batch.size - 1]), last_row([0, batch.size - 1]), strict=True)
            if all(close(alone, together) for alone, together in pairs):
                return True
    checked_outputs(batch.call, model)
    return False


def _collated(example: Any) -> Any:
    try:
        return default_collate([example])
    except TypeError as error:
        raise SecateursError(
            f"An example of the Dataset cannot be made into a batch ({summarise(error)}). Give "
            "it a transform that returns tensors, or pass a DataLoader with your own collate_fn."
        ) from error


def _empty_error(name: str) -> SecateursError:
    return SecateursError(
        f"{name} is empty: it holds no examples. If it is a generator, it may be used up."
    )
