"""A store of nested tensors that moves to disk once it has used its share of memory."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from secateurs._data import trees
from secateurs._data.scratch import Scratch
from secateurs._errors import SecateursError, summarise

MEMORY_BYTES = 256 * 2**20

Item = TypeVar("Item")


class _Hole:
    """Marks the place of a tensor that is on disk."""


@dataclass(frozen=True)
class _Spilled:
    outline: Any
    file: Path


class Spool(Generic[Item]):
    """Items by number, in the order of their first insertion."""

    def __init__(self) -> None:
        self._items: dict[int, Item | _Spilled] = {}
        self._bytes: dict[int, int] = {}
        self._used = 0
        self._folder: Scratch | None = None

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Item]:
        return (self[key] for key in self._items)

    def __getitem__(self, key: int) -> Item:
        item = self._items[key]
        if isinstance(item, _Spilled):
            return trees.refilled(item.outline, torch.load(item.file, weights_only=True), _Hole)
        return item

    def __setitem__(self, key: int, item: Item) -> None:
        self._release(key)
        storages = [tensor.untyped_storage() for tensor in trees.tensors(item)]
        size = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        if self._used + size <= MEMORY_BYTES:
            self._items[key], self._bytes[key] = item, size
            self._used += size
        else:
            self._items[key] = self._spill(key, item)

    def __delitem__(self, key: int) -> None:
        self._release(key)
        del self._items[key]

    def append(self, item: Item) -> None:
        self[len(self)] = item

    def close(self) -> None:
        self._items.clear()
        if self._folder is not None:
            self._folder.close()

    def _release(self, key: int) -> None:
        self._used -= self._bytes.pop(key, 0)
        if isinstance(item := self._items.get(key), _Spilled):
            item.file.unlink()

    def _spill(self, key: int, item: Item) -> _Spilled:
        try:
            self._folder = self._folder or Scratch()
            file = self._folder.path / str(key)
            # Unlike safetensors, this format keeps views of one tensor as views.
            # The old form of it has no checksums, which would take most of the time.
            torch.save(trees.tensors(item), file, _use_new_zipfile_serialization=False)
        except (OSError, RuntimeError) as error:
            raise SecateursError(
                f"Activations could not be cached in {tempfile.gettempdir()} "
                f"({summarise(error)}). Free some space, set TMPDIR, or lower max_examples."
            ) from error
        return _Spilled(trees.mapped(lambda _: _Hole(), item), file)
