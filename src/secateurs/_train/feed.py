"""The examples of every step, which follow from the seed and the step's number alone."""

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

BATCH_SIZE = 32
_MOST_HELD_OUT = 512


@dataclass(frozen=True)
class Feed:
    batch: Callable[[int], list[Batch]]  # by number; in pieces if its examples differ in shape
    held_out: Spool[Batch]
    length: int  # of an epoch, in batches

    def in_float(self) -> "Feed":
        def convert(tree: Any) -> Any:
            return trees.mapped(lambda x: x.float() if x.is_floating_point() else x, tree)

        held_out = Spool.of(map(convert, self.held_out))
        return Feed(lambda number: convert(self.batch(number)), held_out, self.length)


class Pool:
    """All the data that can be fetched by index. Of a stream, as much as training could use."""

    def __init__(self, source: Source, batches: int, seed: int) -> None:
        self._seed, self._kept = seed, Spool[Batch]()
        self._size = BATCH_SIZE if source.divisible else 1
        self._room = batches * self._size + _MOST_HELD_OUT
        self._about: dict[int, tuple[int, str]] = {}  # a kept item's index in the data, and shape
        self.source = source if source.fetch else replace(source, stream=self._tap(source.stream))

    def _tap(self, stream: Iterable[Batch]) -> Iterator[Batch]:
        random, seen = np.random.default_rng(self._seed), 0
        for batch in stream:
            for row in range(batch.size if self.source.divisible else 1):
                place = seen if seen < self._room else int(random.integers(seen + 1))
                seen += 1
                if place < self._room:
                    whole = not self.source.divisible
                    item = trees.mapped(Tensor.clone, batch) if whole else batch.rows([row])
                    self._kept[place] = item
                    self._about[place] = _indices([item])[0], item.call.outline()
            yield batch

    def read_through(self) -> None:
        seen = 0
        for batch in () if self.source.fetch else self.source.stream:
            seen += batch.size
            if self.source.may_be_endless and seen >= max(MOST_EXAMPLES_READ, self._room):
                break

    def feed(
        self, unseen: Iterable[Batch] = (), fitted: Iterable[Batch] = (), hold_out: bool = True
    ) -> Feed:
        """Once the stream has been read. `fitted` examples are the last to be held out."""
        about = self._about or {n: (n, "") for n in range(self.source.count or 0)}
        barred, known = set(_indices(unseen)), set(_indices(fitted))
        places = np.random.default_rng(self._seed).permutation(len(about)).tolist()
        places = [place for place in places if about[place][0] not in barred]
        places.sort(key=lambda place: about[place][0] in known)
        held = min(_MOST_HELD_OUT, max(1, len(places) // 10)) if hold_out else 0
        held_out, rest = Spool.of(self._fetch(places[:held])), places[held:] or places

        @lru_cache(1)
        def epoch(number: int) -> list[np.ndarray]:
            random, alike = np.random.default_rng([self._seed, number]), defaultdict(list)
            for place in random.permutation(rest):
                alike[about[place][1]].append(place)
            parts = [
                part
                for each in alike.values()
                for part in np.array_split(each, -(-len(each) // self._size))
            ]
            return [parts[n] for n in random.permutation(len(parts))]

        length = len(epoch(0))
        return Feed(lambda n: [*self._fetch(epoch(n // length)[n % length])], held_out, length)

    def _fetch(self, places: Collection[int]) -> Iterable[Batch]:
        fetch = self.source.fetch
        pieces = fetch(np.array(places, int)) if fetch else map(self._kept.__getitem__, places)
        return self.source.regrouped(pieces, self._size)


def _indices(batches: Iterable[Batch]) -> list[int]:
    return [n for batch in batches if batch.index is not None for n in batch.index.tolist()]
