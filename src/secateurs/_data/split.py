"""Dividing the user's data in two, each part in the form in which it came."""

from collections.abc import Iterable, Mapping, Sized
from os import PathLike
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from secateurs._data import trees
from secateurs._errors import SecateursError, option

_ARRAYS = Tensor | np.ndarray


def split(data: Any, share: float, seed: int) -> tuple[Any, Any]:
    """A seeded `share` of the examples, and the rest. Neither is empty.

    An iterable of batches is divided by whole batches, into two lists.
    """
    if isinstance(data, IterableDataset):
        first, second = split(list(data), share, seed)
        return _Examples(first), _Examples(second)
    if isinstance(data, Dataset) and isinstance(data, Sized):
        return _parts(len(data), share, seed, lambda rows: Subset(data, rows.tolist()))
    if isinstance(data, DataLoader) and _covers_its_dataset(data):
        options = {name: getattr(data, name) for name in ("batch_size", "collate_fn")}
        first, second = split(data.dataset, share, seed)
        return DataLoader(first, **options), DataLoader(second, **options)
    if _is_table(data):
        count = next((len(a) for _, a in trees.located(data, _ARRAYS) if a.ndim), 0)
        return _parts(count, share, seed, lambda rows: _rows(data, rows, count))
    if isinstance(data, str | bytes | PathLike) or not isinstance(data, Iterable):
        raise SecateursError(
            f"A {type(data).__name__} cannot be split in two. Pass {option('eval_data')}."
        )
    items = list(data)
    if len(items) == 1 and trees.tensors(items):
        first, second = split(tuple(items[0]) if type(items[0]) is list else items[0], share, seed)
        return [first], [second]
    return _parts(len(items), share, seed, lambda rows: [items[row] for row in rows])


def _parts(count: int, share: float, seed: int, take: Any) -> tuple[Any, Any]:
    if count < 2:
        raise SecateursError(
            f"The data is too small to split in two. Pass more, or {option('eval_data')}."
        )
    order = np.random.default_rng(seed).permutation(count)
    size = min(max(round(share * count), 1), count - 1)
    return take(np.sort(order[:size])), take(np.sort(order[size:]))


def _covers_its_dataset(loader: DataLoader) -> bool:
    dataset, sampler = loader.dataset, loader.sampler
    if loader.batch_size is None or isinstance(dataset, IterableDataset):
        return False
    return (
        isinstance(dataset, Sized) and isinstance(sampler, Sized) and len(dataset) == len(sampler)
    )


def _is_table(data: Any) -> bool:
    if not (isinstance(data, tuple) and data):
        return isinstance(data, _ARRAYS | Mapping)
    if isinstance(data[0], _ARRAYS):
        # Batches of inputs, as from `Tensor.split`, are alike beyond their first axis.
        return len(data) == 2 or len({np.shape(each)[1:] for each in data}) > 1
    return len(data) == 2 and not isinstance(data[1], tuple | list | Mapping)


def _rows(table: Any, rows: np.ndarray, count: int) -> Any:
    def take(column: Any) -> Any:
        if isinstance(column, _ARRAYS):
            return column[rows] if column.shape[:1] == (count,) else column
        if hasattr(column, "iloc"):
            return column.iloc[rows]
        if len(column) == count and not trees.tensors(column):
            return [column[row] for row in rows]
        return [_rows(each, rows, count) for each in column]

    if isinstance(table, tuple):
        return tuple(_rows(each, rows, count) for each in table)
    return take(table) if hasattr(table, "iloc") else trees.mapped(take, table, _ARRAYS | list)


class _Examples(IterableDataset):
    def __init__(self, examples: list[Any]) -> None:
        self._examples = examples

    def __iter__(self) -> Any:
        return iter(self._examples)

    def __len__(self) -> int:
        return len(self._examples)
