"""A data file whose examples differ in size, and are therefore read one at a time."""

from collections.abc import Iterable, Iterator
from typing import Any

from secateurs._data import trees
from secateurs._inputs.examples.batches import FileDataset, RawBatch
from secateurs._inputs.files.table import Row


class SingleExamples(FileDataset):
    """Batches of one example, since padding would change what the model hears or sees."""

    def first(self, count: int) -> Any:
        return trees.mapped(lambda tensor: tensor[[0] * count], super().first(1))

    def _batches(self, rows: Iterable[Row], size: int = 1) -> Iterator[RawBatch]:
        for location, cells in rows:
            labels = [self.encode_label(location, cells[-1])] if self.encode_label else None
            yield self.encode([(location, cells[:1])]), labels
