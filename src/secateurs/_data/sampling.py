"""A seeded sample of all the data, split into calibration and held-out examples.

Every example draws a random key and the smallest keys win, so the same examples in the same
order give the same sample, whatever form they come in.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from secateurs._data import trees
from secateurs._data.batches import Batch
from secateurs._data.overlap import MIN_DISTINCT_EXAMPLES, example_digests
from secateurs._data.sources import Source
from secateurs._data.spool import Spool
from secateurs._errors import SecateursError

# An iterable without a length may never end.
MOST_EXAMPLES_READ = 200_000
_LEAST_HELD_OUT = 256  # the cap on the held-out examples is never below this


@dataclass(frozen=True)
class Sample:
    calibration: Spool[Batch]
    held_out: Spool[Batch]
    stopped_early: bool  # the data has no length, and was not read to its end
    has_repeats: bool = False  # the data repeats examples, so the rest may hold held-out ones


def held_out_count(count: int, most: int, wanted: int = 0) -> int:
    """Return how many of `count` examples to hold out: a fifth, or all that calibration spares.

    If more are `wanted`, they may be up to half.
    """
    usual = min(max(most, _LEAST_HELD_OUT), max(count // 5, count - most))
    return max(usual, min(wanted, count // 2))


def draw_sample(
    source: Source,
    most: int,
    hold_out: bool,
    batch_size: int,
    seed: int,
    wanted: int = 0,
    needed: int = sys.maxsize,
) -> Sample:
    """Draw at most `most` calibration examples and, if `hold_out`, others for the report.

    If fewer are `needed`, the rest are not read. That does not change which are held out.
    """
    random = np.random.default_rng(seed)
    most_held = max(most, _LEAST_HELD_OUT, wanted) if hold_out else 0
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

    held = held_out_count(count, most, wanted) if hold_out else 0
    ordered = np.append(np.sort(keys), np.inf)
    first_end = max(ordered[min(most, count - held)], np.nextafter(ordered[0], 1))
    second_end = ordered[min(most, count - held) + held]

    def between(low: float, high: float) -> Spool[Batch]:
        if source.fetch is None:
            pieces = reservoir.between(low, high)
        else:
            pieces = source.fetch(np.flatnonzero((low <= keys) & (keys < high)))
        return _spooled(source.regrouped(pieces, batch_size))

    is_thinned = source.divisible and needed < min(most, count - held)
    calibration = between(0, ordered[needed] if is_thinned else first_end)
    sample = Sample(calibration, between(first_end, second_end), stopped_early)
    return _with_repeats_apart(sample, source, most, batch_size, random) if held else sample


def _with_repeats_apart(
    sample: Sample, source: Source, most: int, batch_size: int, random: np.random.Generator
) -> Sample:
    """Divide the sample again so that no held-out example has a copy on either side.

    A sample without repeats is returned as it is, and so is one with few distinct examples.
    """
    parts = sample.calibration, sample.held_out
    digests = [[example_digests(batch, source.divisible) for batch in part] for part in parts]
    calibration, held_out = ([key for batch in part for key in batch] for part in digests)
    distinct, total = len({*calibration, *held_out}), len(calibration) + len(held_out)
    if distinct == total or not all(chain(*digests)):
        return sample
    if distinct < MIN_DISTINCT_EXAMPLES:
        return replace(sample, has_repeats=True)

    # Calibration keeps its examples, unless less than a fifth would then be held out.
    calibrated = list(dict.fromkeys(calibration))
    chosen = set(held_out).difference(calibrated)
    missing = max(0, min(len(held_out), distinct // 5) - len(chosen))
    chosen.update(calibrated[number] for number in random.permutation(len(calibrated))[:missing])

    def selected(wanted: Callable[[bytes], bool], limit: int) -> Iterator[Batch]:
        for batch, keys in zip(chain(*parts), chain(*digests), strict=True):
            rows = [row for row, key in enumerate(keys) if wanted(key)][: max(limit, 0)]
            if rows:
                yield (piece := batch.rows(rows) if source.divisible else batch)
                limit -= piece.size

    # One copy of each: more would make the report's intervals too narrow.
    waiting = dict.fromkeys(chosen, True)
    pieces = (
        selected(lambda key: key not in chosen, most),
        selected(lambda key: waiting.pop(key, False), sys.maxsize),
    )
    first, second = (Spool.of(source.regrouped(each, batch_size)) for each in pieces)
    return Sample(first, second, sample.stopped_early, has_repeats=True)


def _spooled(batches: Iterable[Batch]) -> Spool[Batch]:
    spool: Spool[Batch] = Spool()
    for batch in batches:
        if any(tensor.isnan().any() for tensor in trees.tensors(batch.call)):
            raise SecateursError("The data holds NaN. Remove those examples or fill the gaps.")
        spool.append(batch)
    return spool


class Reservoir:
    """A reservoir sample of a stream: it keeps the examples with the smallest keys so far."""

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
        self._pieces[self.seen] = _copy_of_rows(batch, wanted)
        if len(self._keys) > 2 * self._capacity:
            for number in [n for n, old in self._keys.items() if old.min() > self.smallest[-1]]:
                del self._keys[number], self._pieces[number]

    def between(self, low: float, high: float) -> Iterator[Batch]:
        for number, keys in self._keys.items():
            wanted = (low <= keys) & (keys < high)
            if wanted.any():
                yield _copy_of_rows(self._pieces[number], wanted)


def _copy_of_rows(batch: Batch, wanted: np.ndarray) -> Batch:
    # Always a copy, because a loader may reuse its buffers.
    if wanted.all():
        return trees.mapped(lambda tensor: tensor.clone(), batch)
    return batch.rows(np.flatnonzero(wanted))
