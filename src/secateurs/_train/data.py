"""The training batches, each determined by the seed and its number alone."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from torch import Tensor

from secateurs._data import trees
from secateurs._data.batches import Batch
from secateurs._data.sampling import MOST_EXAMPLES_READ
from secateurs._data.sources import Source
from secateurs._data.spool import Spool
from secateurs._fit.calibration import Calibration

BATCH_SIZE = 32
_MOST_HELD_OUT = 512


@dataclass(frozen=True)
class TrainData:
    """Random access to the training batches, and the examples held out for validation."""

    batch: Callable[[int], list[Batch]]  # by number; split if its examples differ in shape
    held_out: Spool[Batch]
    length: int  # of an epoch, in batches

    def as_float32(self) -> "TrainData":
        """Return the same batches with their float tensors in float32."""

        def convert(tree: Any) -> Any:
            return trees.mapped(lambda x: x.float() if x.is_floating_point() else x, tree)

        held_out = Spool.of(map(convert, self.held_out))
        return TrainData(lambda number: convert(self.batch(number)), held_out, self.length)

    def besides(self, known: Iterable[Batch]) -> Iterator[Batch]:
        """Yield the examples of one epoch that are not among the `known` ones."""
        indices = _indices(known)
        for number in range(self.length):
            for batch in self.batch(number):
                is_new = ~np.isin(_indices([batch]), indices)
                if is_new.any():
                    yield batch if is_new.all() else batch.rows(np.flatnonzero(is_new))


class ExamplePool:
    """The examples that training may draw on.

    Data that can be indexed is used whole. Of a stream, a uniform sample is kept, as large as
    training could use.
    """

    def __init__(self, source: Source, batches: int, seed: int) -> None:
        self._seed, self._kept = seed, Spool[Batch]()
        self._batch_size = BATCH_SIZE if source.divisible else 1
        self.piece_size = self._batch_size  # of the parts of a batch whose gradients are added up
        self._capacity = batches * self._batch_size + _MOST_HELD_OUT
        self._index_and_shape: dict[int, tuple[int, str]] = {}  # by slot of `_kept`
        self.source = source
        if source.decodes or not source.fetch:
            stream = self._sample_stream(source.stream)
            self.source = replace(source, stream=stream, count=None, fetch=None)

    def _sample_stream(self, stream: Iterable[Batch]) -> Iterator[Batch]:
        """Pass the stream through, and keep a reservoir sample of it."""
        random, seen = np.random.default_rng(self._seed), 0
        for batch in stream:
            for row in range(batch.size if self.source.divisible else 1):
                slot = seen if seen < self._capacity else int(random.integers(seen + 1))
                seen += 1
                if slot < self._capacity:
                    whole = not self.source.divisible
                    item = trees.mapped(Tensor.clone, batch) if whole else batch.rows([row])
                    self._kept[slot] = item
                    self._index_and_shape[slot] = _indices([item])[0], item.call.outline()
            yield batch

    def halve_pieces(self) -> bool:
        """Make the next `split` need less memory, and return whether that is possible."""
        size, self.piece_size = self.piece_size, max(self.piece_size // 2, 1)
        return size > 1

    def fill(self) -> None:
        """Read a stream to its end, or far enough if it may be endless, to fill the sample."""
        seen = 0
        for batch in () if self.source.fetch else self.source.stream:
            seen += batch.size
            if self.source.may_be_endless and seen >= max(MOST_EXAMPLES_READ, self._capacity):
                break

    def split(
        self,
        unseen: Iterable[Batch] = (),
        calibration: Calibration | None = None,
        hold_out: bool = True,
    ) -> TrainData:
        """Split the examples into training and validation. A stream must have been read first.

        `unseen` examples are left out altogether. Those that the repair fits are held out only if
        there are too few others, since on those it would seem better than any training.
        """
        items = self._index_and_shape or {n: (n, "") for n in range(self.source.count or 0)}
        excluded, fitted = set(_indices(unseen)), set[int]()
        if calibration:
            fitted = {*_indices(calibration.batches)} - {*_indices(calibration.validation)}
        slots = np.random.default_rng(self._seed).permutation(len(items)).tolist()
        slots = [slot for slot in slots if items[slot][0] not in excluded]
        slots.sort(key=lambda slot: items[slot][0] in fitted)
        held = min(_MOST_HELD_OUT, max(1, len(slots) // 10)) if hold_out else 0
        held_out, rest = Spool.of(self._fetch(slots[:held])), slots[held:] or slots

        @lru_cache(1)
        def epoch(number: int) -> list[np.ndarray]:
            random, by_shape = np.random.default_rng([self._seed, number]), defaultdict(list)
            for slot in random.permutation(rest):
                by_shape[items[slot][1]].append(slot)
            parts = [
                part
                for each in by_shape.values()
                for part in np.array_split(each, -(-len(each) // self._batch_size))
            ]
            return [parts[n] for n in random.permutation(len(parts))]

        length = len(epoch(0))
        return TrainData(lambda n: [*self._fetch(epoch(n // length)[n % length])], held_out, length)

    def _fetch(self, slots: Collection[int]) -> Iterable[Batch]:
        fetch = self.source.fetch
        pieces = fetch(np.array(slots, int)) if fetch else map(self._kept.__getitem__, slots)
        return self.source.regrouped(pieces, self.piece_size)


def _indices(batches: Iterable[Batch]) -> list[int]:
    return [n for batch in batches if batch.index is not None for n in batch.index.tolist()]
