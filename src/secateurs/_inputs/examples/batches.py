"""The dataset that reads a data file as batches for one model."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np

from secateurs._audit.own_inputs import Example
from secateurs._data import trees
from secateurs._inputs.examples import images, numbers, texts
from secateurs._inputs.examples.columns import Columns
from secateurs._inputs.examples.labels import LabelEncoder
from secateurs._inputs.files.table import Row, Table, no_examples
from secateurs._inputs.models.preprocessing import Preprocessing

RawBatch = tuple[Any, Any]  # inputs and labels, as a user would pass them

_BATCH_SIZE = 32


@dataclass(frozen=True)
class FileDataset:
    """Batches of `(inputs, labels)`. Each pass reads the file again, one batch at a time."""

    table: Table
    columns: Columns
    preprocessing: Preprocessing
    encode: Callable[[list[Row]], Any]
    encode_label: LabelEncoder | None = None
    sampled: frozenset[int] | None = None  # the numbers of the rows to use, if not all
    is_raw: bool = True  # whether it holds texts, images or audio, and not the model's own numbers
    for_candidate: "FileDataset | None" = None  # the same file, as another model reads it

    def __iter__(self) -> Iterator[RawBatch]:
        if self.sampled is None:
            return self._batches(self._rows())
        # Single examples, so that those held out for the report are not a run of one class.
        return (one for batch in self._batches(self._used_rows()) for one in _one_by_one(batch))

    def sample(self, most: int, seed: int) -> "FileDataset":
        """Draw rows from the whole file, which may be sorted. Only these are decoded."""
        if self.preprocessing.kind == "language_model":
            most = max(1, 2 * most // texts.WINDOWS_PER_PASSAGE)
        count = sum(1 for _ in self._rows())
        chosen = np.random.default_rng(seed).choice(count, min(most, count), replace=False)
        return replace(self, sampled=frozenset(chosen.tolist()))

    @property
    def count(self) -> int | None:
        """The number of sampled examples. A language model's windows are not its rows."""
        has_one_each = self.sampled and self.preprocessing.kind != "language_model"
        return len(self.sampled or ()) if has_one_each else None

    def fetch(self, index: np.ndarray) -> Iterator[tuple[np.ndarray, RawBatch]]:
        """Decode the examples with these ascending numbers, and yield each batch with its own."""
        wanted = {*index.tolist()}
        for batch in self._batches(x for n, x in enumerate(self._used_rows()) if n in wanted):
            own, index = np.split(index, [len(trees.tensors(batch)[0])])
            yield own, batch

    def first(self, count: int) -> Any:
        """Return the inputs of the first examples."""
        for inputs, _ in self._batches(islice(self._rows(), count), count):
            return inputs
        raise no_examples(self.table.path)

    def subgroups(self) -> list[str] | None:
        if self.columns.subgroup is None:
            return None
        groups = self.table.groups(self.columns.subgroup)
        return groups if self.sampled is None else [groups[n] for n, _ in self._sampled_rows()]

    def example(self, index: int) -> Example:
        location, cells = self._listed_rows[index]
        encoded = self.encode([(location, cells[: len(self.columns.inputs)])])
        return Example.of(self._taken(encoded), encoded, cells[0])

    def with_tokenizer(self, tokenizer: Any) -> "FileDataset | None":
        """Return None unless each example is a raw text. A language model's windows are not."""
        own = replace(self.preprocessing, processor=tokenizer)
        if not (self.is_raw and own.takes_text) or own.kind == "language_model":
            return None
        return replace(self, preprocessing=own, encode=partial(texts.tokenize, own))

    @cached_property
    def _listed_rows(self) -> list[Row]:
        return [*self._used_rows()]

    def _used_rows(self) -> Iterable[Row]:
        return self._rows() if self.sampled is None else (row for _, row in self._sampled_rows())

    def _sampled_rows(self) -> Iterable[tuple[int, Row]]:
        rows = ((n, row) for n, row in enumerate(self._rows()) if n in (self.sampled or ()))
        if self.preprocessing.takes_text and self.preprocessing.kind != "language_model":
            inputs = len(self.columns.inputs)  # texts of similar length need little padding
            return sorted(rows, key=lambda each: len(str(each[1][1][:inputs])))
        return rows

    def _rows(self) -> Iterator[Row]:
        label = [self.columns.label] if self.encode_label and self.columns.label else []
        rows = self.table.rows(self.columns.inputs + label)
        is_running_text = self.preprocessing.kind == "language_model"
        return texts.passages(self.preprocessing, rows) if is_running_text else rows

    def _batches(self, rows: Iterable[Row], size: int = _BATCH_SIZE) -> Iterator[RawBatch]:
        if self.preprocessing.kind == "language_model":
            return texts.windows(self.preprocessing, rows)
        remaining = iter(rows)
        return map(self._batch, iter(lambda: list(islice(remaining, size)), []))

    def _batch(self, full_rows: list[Row]) -> RawBatch:
        rows = [(location, cells[: len(self.columns.inputs)]) for location, cells in full_rows]
        inputs, labels = self.encode(rows), None
        if self.encode_label:
            cells = [(at, self.encode_label(at, cells[-1])) for at, cells in full_rows]
            if self.preprocessing.kind == "tokens":
                labels = texts.token_labels(inputs, rows, [label for _, label in cells])
            else:
                labels = numbers.stack_column(cells, str(self.columns.label))
                labels = labels if labels.is_floating_point() else labels.long()
        return self._taken(inputs), labels

    def _taken(self, inputs: Any) -> Any:
        """Leave out those of a tokenizer's outputs that the model does not take."""
        if (names := self.preprocessing.token_inputs) and not isinstance(inputs, tuple):
            return {name: inputs[name] for name in names if name in inputs}
        return inputs


def data_notes(data: Any) -> list[str]:
    """Return the report's warning, if a file's images reach the model without a normalisation."""
    if not isinstance(data, FileDataset):
        return []
    image, column = data.preprocessing.image, data.columns.inputs[0]
    if data.is_raw and image and not (image.mean or image.std):
        given = "The images were given to the model as pixels from 0 to 1, without --mean or --std"
    elif not data.is_raw and (
        data.preprocessing.takes_images
        or images.is_image_array(data.table.first_row([column])[column])
    ):
        given = "The arrays were given to the model as they are, without scaling or normalisation"
    else:
        return []
    return [f"{given}. If it was trained on other inputs, these figures do not hold."]


def _one_by_one(batch: RawBatch) -> Iterator[RawBatch]:
    for rows in zip(*(tensor.split(1) for tensor in trees.tensors(batch)), strict=True):
        yield trees.refilled(batch, rows)
