"""Splitting the user's data in two parts, which keep the form that the data came in."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Sized
from os import PathLike
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from secateurs._data import trees
from secateurs._data.calls import as_tensor
from secateurs._data.overlap import MIN_DISTINCT_EXAMPLES, digest
from secateurs._errors import SecateursError, option

_ARRAYS = Tensor | np.ndarray


def split(data: Any, share: float, seed: int, arguments: int = 1) -> tuple[Any, Any]:
    """Return a seeded `share` of the examples, and the rest. Neither part is empty.

    An iterable of batches is divided by whole batches, into two lists. Copies of one row, batch or
    text stay in one part. The examples of a `Dataset` are not read to look for copies.
    `arguments` is how many the model requires, which tells a tuple of inputs from one of batches.
    """
    if isinstance(data, IterableDataset):
        first, second = split(list(data), share, seed)
        return _ListDataset(first), _ListDataset(second)
    if isinstance(data, Dataset) and isinstance(data, Sized):
        return _parts(len(data), share, seed, lambda rows: Subset(data, rows.tolist()), _keys(data))
    if isinstance(data, DataLoader) and _covers_its_dataset(data):
        options = {name: getattr(data, name) for name in ("batch_size", "collate_fn")}
        first, second = split(data.dataset, share, seed)
        return DataLoader(first, **options), DataLoader(second, **options)
    if _is_table(data, arguments):
        count = next((len(a) for _, a in trees.located(data, _ARRAYS) if a.ndim), 0)
        return _parts(count, share, seed, lambda rows: _rows(data, rows, count), _keys(data))
    if isinstance(data, str | bytes | PathLike) or not isinstance(data, Iterable):
        raise SecateursError(
            f"A {type(data).__name__} cannot be split in two. Pass {option('eval_data')}."
        )
    items = list(data)
    if len(items) == 1 and trees.tensors(items):
        batch = tuple(items[0]) if type(items[0]) is list else items[0]
        first, second = split(batch, share, seed, arguments=2)  # Its parts are never batches.
        return [first], [second]
    return _parts(len(items), share, seed, lambda rows: [items[row] for row in rows], _keys(items))


def _parts(
    count: int, share: float, seed: int, take: Callable[[np.ndarray], Any], keys: Sequence[Hashable]
) -> tuple[Any, Any]:
    if count < 2:
        raise SecateursError(
            f"The data is too small to split in two. Pass more, or {option('eval_data')}."
        )
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    if len(keys) == count and len(numbers) >= MIN_DISTINCT_EXAMPLES:
        groups, count = np.array([numbers[key] for key in keys]), len(numbers)
    else:
        groups = np.arange(count)
    order = np.random.default_rng(seed).permutation(count)
    is_first = np.isin(groups, order[: min(max(round(share * count), 1), count - 1)])
    return take(np.flatnonzero(is_first)), take(np.flatnonzero(~is_first))


def _keys(data: Any) -> Sequence[Hashable]:
    """Return a key for each example that is equal for its copies, or none if that is unknown."""
    if isinstance(data, Subset):
        inner = _keys(data.dataset)
        return [inner[index] if inner else int(index) for index in data.indices]
    if isinstance(data, TensorDataset):
        return _keys(data.tensors)
    if isinstance(data, list):
        return [*map(_item_key, data)]
    arrays = (array for _, array in trees.located(data, _ARRAYS) if array.ndim)
    columns = [each for each in map(as_tensor, arrays) if isinstance(each, Tensor)]
    # A vector may be the labels, which many different examples share.
    columns = [each for each in columns if each.ndim > 1]
    return [digest(row) for row in zip(*columns, strict=False)]


def _item_key(item: Any) -> Hashable:
    texts = [text for _, text in trees.located(item, str)]
    found = (as_tensor(array) for _, array in trees.located(item, _ARRAYS))
    tensors = [each for each in found if isinstance(each, Tensor)]
    return (*texts, digest(tensors)) if texts or tensors else object()


def _covers_its_dataset(loader: DataLoader) -> bool:
    """Return whether the loader draws from all of its dataset, which can then be split."""
    dataset, sampler = loader.dataset, loader.sampler
    if loader.batch_size is None or isinstance(dataset, IterableDataset):
        return False
    if getattr(sampler, "replacement", False):
        return isinstance(dataset, Sized) and all(getattr(sampler, "weights", ()))
    return (
        isinstance(dataset, Sized) and isinstance(sampler, Sized) and len(dataset) == len(sampler)
    )


def _is_table(data: Any, arguments: int) -> bool:
    """Return whether the data is columns with one row for each example, and not batches."""
    if not (isinstance(data, tuple) and data):
        return isinstance(data, _ARRAYS | Mapping)
    if isinstance(data[0], _ARRAYS):
        # Batches of inputs, as from `Tensor.split`, are alike beyond their first axis.
        shapes = {tuple(np.shape(each)) for each in data}
        are_columns = len(shapes) > len({shape[:1] for shape in shapes}) == 1
        return len(data) == 2 or arguments > 1 or are_columns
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


class _ListDataset(IterableDataset):
    def __init__(self, examples: list[Any]) -> None:
        self._examples = examples

    def __iter__(self) -> Any:
        return iter(self._examples)

    def __len__(self) -> int:
        return len(self._examples)
