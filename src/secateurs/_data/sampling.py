"""A seeded sample of all the data, split into calibration and held-out examples.

Every example draws a random key and the smallest keys win, so the same examples in the same
order give the same sample, whatever form they come in.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from secateurs._data import trees
from secateurs._data.batches import Batch
from secateurs._data.sources import Source
from secateurs._data.spool import Spool
from secateurs._errors import SecateursError

# An iterable without a length may never end.
MOST_EXAMPLES_READ = 200_000


@dataclass(frozen=True)
class Sample:
    calibration: Spool[Batch]
    held_out: Spool[Batch]
    stopped_early: bool


def draw_sample(source: Source, most: int, hold_out: bool, batch_size: int, seed: int) -> Sample:
    random = np.random.default_rng(seed)
    most_held = max(most, 256) if hold_out else 0
    stopped_early = False
    if source.count is None:
        reservoir = Reservoir(most + most_held + 1)
        for batch in source.stream:
            keys = random.random(batch.size if source.divisible else 1)
            reservoir.offer(batch, np.broadcast_to(keys, batch.size))
            if source.may_be_endless and reservoir.seen >= max(MOST_EXAMPLES_READ, 10 * most):
                stopped_early = True
                break
        count, keys = reservoir.seen, reservoir.smallest
    else:
        count, keys = source.count, random.random(source.count)

    held = min(most_held, max(count // 5, count - most))
    ordered = np.append(np.sort(keys), np.inf)
    first_end = max(ordered[min(most, count - held)], np.nextafter(ordered[0], 1))
    second_end = ordered[min(most, count - held) + held]

    def between(low: float, high: float) -> Spool[Batch]:
        if source.fetch is None:
            pieces = reservoir.between(low, high)
        else:
            pieces = source.fetch(np.flatnonzero((low <= keys) & (keys < high)))
        return _spooled(source.regrouped(pieces, batch_size))

    return Sample(between(0, first_end), between(first_end, second_end), stopped_early)


def _spooled(batches: Iterable[Batch]) -> Spool[Batch]:
    spool: Spool[Batch] = Spool()
    for batch in batches:
        if any(tensor.isnan().any() for tensor in trees.tensors(batch.call)):
            raise SecateursError("The data holds NaN. Remove those examples or fill the gaps.")
        spool.append(batch)
    return spool


class Reservoir:
    """The examples with the smallest keys so far."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._pieces: Spool[Batch] = Spool()
        self._keys: dict[int, np.ndarray] = {}
        self.smallest = np.empty(0)
        self.seen = 0

    def offer(self, batch: Batch, keys: np.ndarray) -> None:
        self.seen += len(keys)
        if len(self.smallest) == self._capacity and keys.min() > self.smallest[-1]:
            return
        self.smallest = np.sort(np.append(self.smallest, keys), kind="stable")[: self._capacity]
        wanted = keys <= self.smallest[-1]
        self._keys[self.seen] = keys[wanted]
        self._pieces[self.seen] = _where(batch, wanted)
        if len(self._keys) > 2 * self._capacity:
            for number in [n for n, old in self._keys.items() if old.min() > self.smallest[-1]]:
                del self._keys[number], self._pieces[number]

    def between(self, low: float, high: float) -> Iterator[Batch]:
        for number, keys in self._keys.items():
            wanted = (low <= keys) & (keys < high)
            if wanted.any():
                yield _where(self._pieces[number], wanted)


def _where(batch: Batch, wanted: np.ndarray) -> Batch:
    # Always a copy, because a loader may reuse its buffers.
    if wanted.all():
        return trees.mapped(lambda tensor: tensor.clone(), batch)
    return batch.rows(np.flatnonzero(wanted))
