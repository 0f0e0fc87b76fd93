"""A collection of nested tensors that spills to disk when it exceeds its memory limit."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from secateurs._data import trees
from secateurs._data.devices import has_room
from secateurs._data.scratch import Scratch
from secateurs._errors import SecateursError, option_name, summarise

MEMORY_BYTES = 48 * 2**20

Item = TypeVar("Item")


@dataclass(frozen=True)
class _View:
    """A tensor's position in a storage. Views that share memory still do after being read back."""

    storage: int
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]

    def of(self, storages: list[Tensor]) -> Tensor:
        whole = storages[self.storage]
        empty = whole.new_empty(0, dtype=self.dtype)
        return empty.set_(whole.untyped_storage(), self.offset, self.shape, self.strides)


@dataclass(frozen=True)
class _Spilled:
    """An item whose tensors are in a file."""

    outline: Any  # the item, with a `_View` for each tensor
    storages: list[tuple[int, torch.device]]  # their bytes follow each other in the file
    file: Path

    def read(self) -> Any:
        storages = []
        with self.file.open("rb") as file:
            for size, device in self.storages:
                file.readinto((data := torch.empty(size, dtype=torch.uint8)).numpy().data)
                storages.append(data.to(device))
        return trees.mapped(lambda view: view.of(storages), self.outline, _View)


class Spool(Generic[Item]):
    """Numbered items in insertion order. Those beyond `most_bytes` are kept on disk.

    Tensors on a GPU do not count while that has room.
    """

    def __init__(self, most_bytes: float | None = None) -> None:
        self._most_bytes = MEMORY_BYTES if most_bytes is None else most_bytes
        self._items: dict[int, Item | _Spilled] = {}
        self._bytes: dict[int, int] = {}
        self._used = 0
        self._folder: Scratch | None = None

    @staticmethod
    def of(items: Iterable[Item]) -> "Spool[Item]":
        spool = Spool[Item]()
        for item in items:
            spool.append(item)
        return spool

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[Item]:
        return (self[key] for key in self._items)

    def __getitem__(self, key: int) -> Item:
        item = self._items[key]
        return item.read() if isinstance(item, _Spilled) else item

    def __setitem__(self, key: int, item: Item) -> None:
        self._used -= self._bytes.pop(key, 0)
        tensors = trees.tensors(item)
        strided = [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
        storages = {storage.data_ptr(): storage for storage in strided}
        roomy = {*filter(has_room, {each.device for each in storages.values()})}
        size = sum(each.nbytes() for each in storages.values() if each.device not in roomy)
        if self._used + size <= self._most_bytes or len(strided) < len(tensors):
            self._items[key], self._bytes[key] = item, size
            self._used += size
        else:
            self._items[key] = self._spill(key, item, storages)

    def __delitem__(self, key: int) -> None:
        self._used -= self._bytes.pop(key, 0)
        if isinstance(item := self._items.pop(key), _Spilled):
            item.file.unlink()

    def has(self, key: int) -> bool:
        return key in self._items

    def append(self, item: Item) -> None:
        self[len(self)] = item

    def close(self) -> None:
        self._items.clear()
        if self._folder is not None:
            self._folder.close()

    def _spill(self, key: int, item: Item, storages: dict[int, torch.UntypedStorage]) -> _Spilled:
        try:
            self._folder = self._folder or Scratch()
            path = self._folder.path / str(key)
            # Not emptied first: pages that are overwritten in place need never reach the disk.
            flags = os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0)
            with os.fdopen(os.open(path, flags), "wb") as file:
                for storage in storages.values():
                    file.write(torch.empty(0, dtype=torch.uint8).set_(storage.cpu()).numpy().data)
        except OSError as error:
            raise SecateursError(
                f"Activations could not be cached in '{tempfile.gettempdir()}' "
                f"({summarise(error)}). Free some space, set TMPDIR, or lower "
                f"{option_name('max_examples')}."
            ) from error

        def view(tensor: Tensor) -> _View:
            number = [*storages].index(tensor.untyped_storage().data_ptr())
            offset = int(tensor.storage_offset())
            return _View(number, tensor.dtype, offset, tensor.shape, tensor.stride())

        sizes = [(storage.nbytes(), storage.device) for storage in storages.values()]
        return _Spilled(trees.mapped(view, item), sizes, path)
